package storage

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Batching by key, and messages that overtake a batch, store ids out of order by up to about so many entries or bytes.
	disorderEntries, disorderBytes = 1024, 8 << 20
	// A search reads on for so many entries, since a resend is followed by the next.
	aheadEntries, aheadBytes = 256, 1 << 20
	maxIndexedMessages       = 256 << 10
	// neighbours is how many ids on each side of a message show whether its content is peculiar to it.
	neighbours = 16
	// indexIdle is how long an index outlasts its last use, and how long a search that was in vain is not repeated.
	indexIdle = time.Minute
)

// Digest stands for one message of an entry, for one chunk, or for all of an entry that cannot be opened.
type Digest struct {
	ID int64
	// Chunk is which of how many Chunks it is. Both are zero for a whole message.
	Chunk, Chunks int32
	// Sum covers what the application gave, and not the publish time. It holds only within the process.
	Sum uint64
	// Opaque says that the same message may have another Sum if the application sends it again.
	Opaque bool
}

func lowestOf(digests []Digest) int64 {
	lowest := int64(math.MaxInt64)
	for _, d := range digests {
		lowest = min(lowest, d.ID)
	}
	return lowest
}

// Original is a message that a log holds and delivers.
type Original struct {
	// Found is false for a message of which the log holds none.
	Found bool
	Index int64
	// Origin and Sequence are zero unless its entry is a copy from another region.
	Origin   Origin
	Sequence uint64
	// It is message number place of the entry's count.
	place, count int32
	// stamp is its entry's, and recognisable says that every log takes a further copy for a duplicate.
	stamp        int64
	recognisable bool
}

// Comparison is what a log holds of the messages of an entry.
type Comparison struct {
	// Originals has an item for each digest.
	Originals []Original
	// Differs says that the log has another message under one of the sequence ids, and not this one.
	Differs bool
	// alike is how many messages come before the first that differs.
	alike int
	// Unsure says that the log may have taken the entry from the producer, and can no longer tell.
	Unsure bool
}

// duplicateSearch asks for the originals of an entry's messages.
type duplicateSearch struct {
	name      string
	digests   []Digest
	published int64
	// explicit says that the application chooses its ids, so that an id and the content make a message.
	// Otherwise only a client library sends one twice, with the same publish time, and resent says that this may be such a one.
	explicit, resent bool
	// retried are runs whose application may have sent a message anew after a failure, though it is not known
	// to choose its ids. That is believed only of a message which is unlike its neighbours.
	retried []*producerRun
}

type indexKey struct {
	run   *producerRun
	id    int64
	chunk int32
}

type indexedMessage struct {
	sum, sequence     uint64
	index, published  int64
	stamp             int64
	place, count      int32
	resent, duplicate bool
}

// messageIndex has the digests of the parts of a log that have lately been searched. Its lock is
// held while the log is read, and comes before the log's.
type messageIndex struct {
	mu       sync.Mutex
	messages map[indexKey][]indexedMessage
	entries  map[int64]bool // by their indexes
	// starts has the lowest id in each run's first entry, and searched where each was last searched in vain.
	starts   map[*producerRun]int64
	searched map[*producerRun]searchedPart
	used     time.Time
	// size is that of messages after the last search, for those who cannot wait for one.
	size atomic.Int64
}

// searchedPart is the entries around an index, at a time when their run had some end.
type searchedPart struct{ around, end int64 }

// forgetIfIdle does not wait for a search, so mu may be held.
func (x *messageIndex) forgetIfIdle(now time.Time) {
	if x.mu.TryLock() {
		defer x.mu.Unlock()
		if now.Sub(x.used) > indexIdle {
			x.messages, x.entries, x.starts, x.searched = nil, nil, nil, nil
			x.size.Store(0)
		}
	}
}

// footprint returns about how much memory the log spends on finding what is sent to more than one region. mu is held.
func (dd *Duplicates) footprint() int64 {
	const nameCost, duplicateCost, indexedCost = 480, 96, 128 // a name is taken to have two runs
	return nameCost*int64(len(dd.summary.runs.names)) + duplicateCost*int64(len(dd.summary.duplicateCopies)) + indexedCost*dd.index.size.Load()
}

// SequenceIDSource is what is known of who chooses a producer's sequence ids.
type SequenceIDSource int

const (
	// UnknownIDSource may be a client library's, which sends a message again only with the same publish time.
	UnknownIDSource SequenceIDSource = iota
	// LikelyExplicit is that of a producer which has not gone on from the id that it was told.
	LikelyExplicit
	// Explicit is an application's.
	Explicit
)

// Compare looks in all of a name's runs for the messages of an entry that a producer sends. What cannot be read is not found.
//
// Nor is a copy that came after the producer's earlier messages were stored here, and ranks below them. Compaction
// would keep those in its place, so the message has to be stored again, as a duplicate copy of a higher rank.
func (dd *Duplicates) Compare(ctx context.Context, e *Entry, digests []Digest, by SequenceIDSource) Comparison {
	s := duplicateSearch{name: e.Producer, digests: digests, published: publishTimeOf(e), explicit: by == Explicit, resent: true}
	var runs []*producerRun
	dd.mu.Lock()
	if n := dd.summary.runs.names[s.name]; n != nil {
		runs, s.retried = slices.Clone(n.runs), []*producerRun{dd.retriedRun(s.name)}
	}
	dd.mu.Unlock()
	if by == LikelyExplicit {
		s.retried = runs
	}
	c, _ := dd.compare(ctx, &s, runs)
	dd.mu.Lock()
	defer dd.mu.Unlock()
	for i, o := range c.Originals {
		outranks := func(r *producerRun) bool { return r.own && r.stamp >= o.stamp && r.highest < digests[i].ID }
		if o.Sequence != 0 && o.stamp != 0 && o.recognisable && digests[i].Chunks == 0 && slices.ContainsFunc(runs, outranks) {
			c.Originals[i] = Original{}
		}
	}
	c.Unsure = len(digests) == 0 || slices.ContainsFunc(runs, func(r *producerRun) bool {
		gone := r.first < dd.chain.first || time.Since(r.unreadable) < indexIdle
		return r.own && s.published <= r.latest && (gone && s.published >= r.earliest || r.followsUnknownRun && s.published <= r.earliest)
	})
	return c
}

// compare also returns the runs that have other messages under the ids.
func (dd *Duplicates) compare(ctx context.Context, s *duplicateSearch, runs []*producerRun) (c Comparison, differing []*producerRun) {
	x := &dd.index
	x.mu.Lock()
	defer x.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, batchReadTimeout)
	defer cancel()
	x.used = time.Now()
	if x.messages == nil || len(x.messages) > maxIndexedMessages {
		x.messages, x.entries = map[indexKey][]indexedMessage{}, map[int64]bool{}
		x.starts, x.searched = map[*producerRun]int64{}, map[*producerRun]searchedPart{}
	}
	defer func() { x.size.Store(int64(len(x.messages))) }()
	c.Originals = make([]Original, len(s.digests))
	taken := make([]bool, len(s.digests))
	for _, r := range slices.Backward(runs) {
		if !slices.ContainsFunc(c.Originals, func(o Original) bool { return !o.Found }) {
			break
		}
		if err := dd.indexRun(ctx, s, r); err != nil {
			dd.service.logger.Warn("a producer's earlier messages cannot be read, so those that it resends may be stored twice",
				"log", dd.records.name, "producer", s.name, "error", err)
			dd.mu.Lock()
			r.unreadable = time.Now()
			dd.mu.Unlock()
		}
		differs := false
		for i, d := range s.digests {
			original, other := x.find(s, r, d)
			taken[i], differs = taken[i] || other, differs || other
			if original.Found {
				c.Originals[i] = original
			}
		}
		if differs {
			differing = append(differing, r)
		}
	}
	for c.alike < len(taken) && (!taken[c.alike] || c.Originals[c.alike].Found) {
		c.alike++
	}
	c.Differs = c.alike < len(taken)
	return c, differing
}

// find returns a message's original in a run, or else whether the run has another message under its id.
func (x *messageIndex) find(s *duplicateSearch, r *producerRun, d Digest) (original Original, other bool) {
	for _, m := range x.messages[indexKey{r, d.ID, d.Chunk}] {
		same := m.sum == d.Sum
		switch {
		case same && m.duplicate:
			continue
		case same && m.published == s.published && (s.explicit || s.resent || m.resent):
		case same && (s.explicit || slices.Contains(s.retried, r) && x.unlikeNeighbours(r, d)):
			// Consumers give up on a message whose last chunk is long in coming, so one that is not whole has to start again.
			if d.Chunks > 0 && x.messages[indexKey{r, d.ID, d.Chunks - 1}] == nil {
				continue
			}
		default:
			other = other || !s.explicit || !d.Opaque
			continue
		}
		original = Original{Found: true, Index: m.index, place: m.place, count: m.count, stamp: m.stamp}
		original.recognisable = s.explicit || m.published == s.published
		if !r.own {
			original.Origin, original.Sequence = r.origin, m.sequence
		}
		return original, false
	}
	return Original{}, other
}

// unlikeNeighbours reports whether a message is known to have some in a run, and none of them has its content.
// One that says "on" or "off" may well be like another that happens to have its id.
func (x *messageIndex) unlikeNeighbours(r *producerRun, d Digest) (unlike bool) {
	for distance := int64(1); distance <= neighbours && d.Chunks == 0; distance++ {
		for _, id := range [...]int64{d.ID - distance, d.ID + distance} {
			for _, m := range x.messages[indexKey{r, id, 0}] {
				unlike = true
				if m.sum == d.Sum {
					return false
				}
			}
		}
	}
	return unlike
}

// indexRun reads the part of a run that may have the messages' ids, unless they are in the index.
func (dd *Duplicates) indexRun(ctx context.Context, s *duplicateSearch, r *producerRun) error {
	// lacking returns the span of the ids up to highest for which the index has nothing that fits.
	lacking := func(highest int64, fits func(Digest, indexedMessage) bool) (low, high int64, lacks bool) {
		low, high = math.MaxInt64, math.MinInt64
		for _, d := range s.digests {
			messages := dd.index.messages
			indexed := slices.ContainsFunc(messages[indexKey{r, d.ID, d.Chunk}], func(m indexedMessage) bool { return fits(d, m) })
			if d.ID <= highest && (!indexed || messages[indexKey{r, d.ID, max(d.Chunks-1, 0)}] == nil) {
				low, high = min(low, d.ID), max(high, d.ID)
			}
		}
		return low, high, low <= high
	}
	last := dd.highestID(ctx, r)
	highest := last
	dd.mu.Lock()
	reader := runReader{logEnv: dd.logEnv, messages: &dd.index, name: s.name, run: r, format: dd.format, first: max(r.first, dd.chain.first), end: r.last + 1}
	reader.lowest = r.lowest
	during := r.earliest <= s.published && s.published <= r.latest
	dd.mu.Unlock()
	// The highest id need not be in the run's last entry, if it batches by key or ends within a message's chunks.
	if during {
		highest = math.MaxInt64
	} else if s.explicit {
		highest = max(highest, highest+disorderEntries)
	}
	// Another message under the id is not enough: the run may have used the id again since it was read.
	low, high, lacks := lacking(highest, func(d Digest, m indexedMessage) bool {
		return m.sum == d.Sum && (s.explicit || m.published == s.published)
	})
	if endSearched := dd.index.searched[r] == (searchedPart{reader.end - 1, reader.end}); !lacks || reader.format == nil || low > last && endSearched {
		return nil
	}
	if s.digests[0].Chunks > 0 {
		low-- // all chunks but the last show the id before their own
	}
	if after, err := reader.startsAfter(ctx, high); after || err != nil {
		return err
	}
	from, err := reader.seek(ctx, low)
	if err == nil {
		err = reader.index(ctx, from, high, aheadEntries, aheadBytes)
	}
	_, _, lacks = lacking(highest, func(Digest, indexedMessage) bool { return true })
	part := searchedPart{from, reader.end}
	if err != nil || !lacks || dd.index.searched[r] == part {
		return err
	}
	dd.index.searched[r] = part
	back := int64(disorderEntries)
	for back > 1 && dd.reader.BytesFrom(max(from-back, reader.first))-dd.reader.BytesFrom(from) > disorderBytes {
		back /= 2
	}
	return reader.index(ctx, max(from-back, reader.first), high, disorderEntries, disorderBytes)
}

// runReader reads the entries of one run, which lie among others from the index first up to end.
type runReader struct {
	*logEnv
	messages   *messageIndex
	name       string
	run        *producerRun
	format     ProducerFormat
	first, end int64
	lowest     int64 // the run's
}

func (r *runReader) has(e *Entry) bool {
	return e.Producer == r.name && e.Origin == r.run.origin && e.HasMessages()
}

// startsAfter reports whether what is left of the run is well beyond an id, as when that has been trimmed.
func (r *runReader) startsAfter(ctx context.Context, id int64) (after bool, err error) {
	if r.lowest < 0 {
		return false, nil
	}
	start, known := r.messages.starts[r.run]
	if !known {
		err = r.forEachEntry(ctx, r.first, min(r.end, r.first+aheadEntries), func(e *Entry) bool {
			if !r.has(e) {
				return true
			}
			if digests, _ := r.format.Digests(ctx, e); len(digests) > 0 {
				start = lowestOf(digests)
			}
			return false
		})
		r.messages.starts[r.run] = start
	}
	return start-disorderEntries > id, err
}

// seek returns the index of the run's last entry that showed only ids below one, or else where the run starts.
// It begins near the end, where most resends are.
func (r *runReader) seek(ctx context.Context, id int64) (int64, error) {
	low, high := r.first, r.end
	for step := int64(16); high-low > 1; step = min(4*step, high-low) {
		middle, below := max(low+(high-low)/2, high-step), false
		err := r.forEachEntry(ctx, middle, high, func(e *Entry) bool {
			below = r.has(e) && e.ProducerLast < id
			if below {
				low = e.Index
			}
			return !r.has(e)
		})
		if err != nil {
			return 0, err
		}
		if !below {
			high = middle
		}
	}
	return low, nil
}

// index adds the run's entries from an index to the first that showed an id above one, and some beyond that.
func (r *runReader) index(ctx context.Context, from, id int64, moreEntries, moreBytes int) error {
	var failure error
	beyond := false
	err := r.forEachEntry(ctx, from, r.end, func(e *Entry) bool {
		if r.has(e) {
			failure, beyond = r.add(ctx, e), beyond || e.ProducerLast > id
		}
		if beyond {
			moreEntries, moreBytes = moreEntries-1, moreBytes-len(e.Data)
		}
		return failure == nil && moreEntries > 0 && moreBytes > 0
	})
	return cmp.Or(failure, err)
}

func (r *runReader) add(ctx context.Context, e *Entry) error {
	x := r.messages
	if x.entries[e.Index] {
		return nil
	}
	digests, err := r.format.Digests(ctx, e)
	x.entries[e.Index] = err == nil
	published := publishTimeOf(e)
	for i, d := range digests {
		duplicate := e.Kind == DuplicateCopy || e.Surviving != nil && !batchMask(e.Surviving).has(int32(i))
		key := indexKey{r.run, d.ID, d.Chunk}
		x.messages[key] = append(x.messages[key], indexedMessage{
			sum: d.Sum, sequence: e.Sequence, index: e.Index, published: published, stamp: e.Stamp,
			place: int32(i), count: int32(len(digests)), resent: e.Resent, duplicate: duplicate,
		})
	}
	return err
}
