package storage

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/wire"
)

const (
	// maxRunNames and maxRuns bound what a log remembers. Beyond them the oldest go, whose resends may then be stored twice.
	maxRunNames, maxRuns = 32 << 10, 16
	// Two runs of a name that publish within so many milliseconds of each other may be two applications.
	concurrentMillis = 60_000
)

// producerRun is a stretch of the entries of one producer name and one origin, in which the sequence ids rise. A new
// one begins when the ids go down, or the producer has published in another region meanwhile.
type producerRun struct {
	// origin is zero for local entries. own says that the entries started in this log.
	origin Origin
	own    bool
	// first and last are the indexes of its first and last entry, firstID and lastID their ProducerLast, and time the last one's Time.
	first, last, firstID, lastID, time int64
	// lowest is at most its first entry's lowest id, if those are consecutive or the entry showed it.
	lowest int64
	// earliest and latest are publish times, by the client's clock. So is resent: the latest of an entry that is Resent.
	earliest, latest, resent int64
	// stamp is its last entry's.
	stamp int64
	// trailing says that another region's run of the name, at the same time, was ahead of its last entry.
	trailing bool
	// followsUnknownRun says that the region had sequence ids under the name before its first entry, for which there is no run.
	followsUnknownRun bool

	// The others are not saved. highest is the highest id in the last entry, if highestKnown.
	highest      int64
	highestKnown bool
	// conflictingOrigin has used the run's ids for other messages, or ids that lie between them. conflictSeen is when
	// that was last seen.
	conflictingOrigin Origin
	conflictSeen      time.Time
	// conflictExplicit is whether the name was then known to choose its ids. Until it is, a resend looks like another message.
	conflictExplicit bool
	// misses counts the entries in a row that were searched for in it in vain.
	misses int
	// unreadable is when its entries could last not be read.
	unreadable time.Time
}

func (r *producerRun) overlaps(other *producerRun) bool {
	return other != r && other.firstID <= r.lastID && r.firstID <= other.lastID
}

// nameRuns is the runs of one name, in the order in which they began.
type nameRuns struct {
	runs     []*producerRun
	explicit bool
	// resetTime is the Time of the last SequenceResetEntry, and resetPublished the publish time in it, or zero.
	resetTime, resetPublished int64
	// lastUnreplicated is when the name last had an entry that some peer lacked, in Unix milliseconds. It is not saved.
	lastUnreplicated int64
}

// producerRuns says where in a log each deduplicated producer's entries lie, whichever region took them. It only guides
// the search for a message. Sequence ids alone never make a duplicate of another region's message, since two
// applications may share a name, and a client that is cut off may be told an id that is in use.
type producerRuns struct {
	names map[string]*nameRuns
	// off is set for a topic that only one region serves.
	off bool
}

func publishTimeOf(e *Entry) int64 {
	if millis, ok := wire.PublishTime(e.Data); ok {
		return millis
	}
	return e.Time
}

// lowestID allows for a SEND showing the first id of a batch, the last, or both.
func lowestID(e *Entry) int64 { return min(e.ProducerFirst, e.ProducerLast-int64(e.Count)+1) }

func (t *producerRuns) name(name string) *nameRuns {
	n := t.names[name]
	if n == nil {
		if len(t.names) >= maxRunNames {
			t.forgetOldest(maxRunNames / 4)
		}
		n = &nameRuns{}
		setKey(&t.names, name, n)
	}
	return n
}

// add takes in a deduplicated entry that has been stored. before is what the log has known of the name's own entries.
func (t *producerRuns) add(e *Entry, own bool, before *producerState) {
	if t.off {
		return
	}
	if !e.HasMessages() {
		if fields := stored.Read(e.Data); e.Kind == ControlEntry {
			n := t.name(e.Producer)
			n.resetTime, n.resetPublished = e.Time, fields.Int()
		}
		return
	}
	n, published := t.name(e.Producer), publishTimeOf(e)
	n.explicit = n.explicit || e.ExplicitIDs
	r := n.continuedBy(e, published)
	if r == nil || r.own != own {
		r = &producerRun{origin: e.Origin, own: own, first: e.Index, firstID: e.ProducerLast, lowest: lowestID(e), earliest: published, latest: published}
		r.followsUnknownRun = own && before != nil && before.last >= 0 && !slices.ContainsFunc(n.runs, func(r *producerRun) bool { return r.own })
		n.runs = append(slices.Delete(n.runs, 0, max(len(n.runs)+1-maxRuns, 0)), r)
	}
	r.last, r.lastID, r.time, r.stamp = e.Index, e.ProducerLast, e.Time, e.Stamp
	if e.ProducerFirst > e.ProducerLast {
		r.lowest = -1 // its ids may lie anywhere below the one that it shows
	}
	r.earliest, r.latest = min(r.earliest, published), max(r.latest, published)
	r.highest, r.highestKnown = e.ProducerLast, e.Count == 1 && e.ProducerFirst == e.ProducerLast || e.ProducerFirst < e.ProducerLast
	if e.Resent {
		r.resent = max(r.resent, published)
	} else if own {
		r.trailing = slices.ContainsFunc(n.runs, func(other *producerRun) bool {
			return !other.own && other.lastID >= r.lastID && other.latest > published-concurrentMillis
		})
	}
}

func (n *nameRuns) latestOf(origin Origin) *producerRun {
	if n == nil {
		return nil
	}
	for _, r := range slices.Backward(n.runs) {
		if r.origin == origin {
			return r
		}
	}
	return nil
}

// continuedBy returns the run that an entry belongs to, or nil if it begins one.
func (n *nameRuns) continuedBy(e *Entry, published int64) *producerRun {
	r := n.latestOf(e.Origin)
	if r == nil || e.ProducerLast < r.lastID {
		return nil
	}
	for _, other := range n.runs {
		between := r.latest < other.earliest && other.latest < published
		if between && r.firstID < other.firstID && other.firstID < e.ProducerLast {
			return nil
		}
	}
	return r
}

// active returns when the name was last of use, in Unix milliseconds.
func (n *nameRuns) active() int64 {
	active := max(n.lastUnreplicated, n.resetTime)
	for _, r := range n.runs {
		active = max(active, r.time)
	}
	return active
}

func (t *producerRuns) forgetOldest(count int) {
	names := slices.SortedFunc(maps.Keys(t.names), func(a, b string) int { return cmp.Compare(t.names[a].active(), t.names[b].active()) })
	for _, name := range names[:count] {
		delete(t.names, name)
	}
}

// sweep forgets the names that have long been silent. It keeps one that has an entry from firstUnreplicated on,
// because the peer that lacks the entry may return with the same messages.
func (t *producerRuns) sweep(now time.Time, firstUnreplicated int64) {
	maps.DeleteFunc(t.names, func(_ string, n *nameRuns) bool {
		if slices.ContainsFunc(n.runs, func(r *producerRun) bool { return r.last >= firstUnreplicated }) {
			n.lastUnreplicated = now.UnixMilli()
		}
		return now.Sub(time.UnixMilli(n.active())) > producerRetention
	})
}

const (
	ownRunFlag = 1 << iota
	trailingRunFlag
	followsUnknownRunFlag
)

// encode returns a snapshot's section, which is empty if there are no names.
//
//	name:  text | u8 explicit | time of the last reset | its publish time | list of runs
//	run:   region | u64 incarnation | u8 flags | first | last | first id | last id | lowest | time | earliest | latest | resent | stamp
func (t *producerRuns) encode() (dst []byte) {
	for name, n := range t.names {
		dst = stored.AppendBool(stored.AppendBytes(dst, name), n.explicit)
		dst = stored.AppendInts(dst, n.resetTime, n.resetPublished, int64(len(n.runs)))
		for _, r := range n.runs {
			dst = append(r.origin.append(dst), byte(flagIf(r.own, ownRunFlag)|flagIf(r.trailing, trailingRunFlag)|flagIf(r.followsUnknownRun, followsUnknownRunFlag)))
			dst = stored.AppendInts(dst, r.first, r.last, r.firstID, r.lastID, r.lowest, r.time, r.earliest, r.latest, r.resent, r.stamp)
		}
	}
	return dst
}

func flagIf(set bool, flag uint64) uint64 {
	if set {
		return flag
	}
	return 0
}

func (t *producerRuns) decode(section []byte) error {
	fields := stored.Read(section)
	for len(fields.Rest()) > 0 {
		n := t.name(fields.Text())
		n.explicit, n.resetTime, n.resetPublished = fields.Bool(), fields.Int(), fields.Int()
		for range fields.Count() {
			origin, flags := readOrigin(&fields), fields.Byte()
			n.runs = append(n.runs, &producerRun{
				origin: origin, own: flags&ownRunFlag != 0, trailing: flags&trailingRunFlag != 0, followsUnknownRun: flags&followsUnknownRunFlag != 0,
				first: fields.Int(), last: fields.Int(), firstID: fields.Int(), lastID: fields.Int(), lowest: fields.Int(), time: fields.Int(),
				earliest: fields.Int(), latest: fields.Int(), resent: fields.Int(), stamp: fields.Int(),
			})
		}
	}
	return fields.Err()
}

// An application that starts again in another region may go on from the very id that it is told, and then looks like one whose
// library numbers its messages. If the region that it left had stored more, the same ids and content arrive from both.
// They are taken for one message only where receipts wait for other regions, so that the first very likely had none, and
// only if one run took over from the other: it began once that one had ended, and not from its start.

// runSuccession is two runs of which one may have taken over from the other.
type runSuccession struct {
	// other is the one that is not the new entry's.
	other *producerRun
	// earlierFirstID is the firstID of the earlier. later is nil if the later begins with the new entry.
	earlierFirstID int64
	later          *producerRun
}

func (dd *Duplicates) SetReceiptsWait(wait bool) {
	dd.mu.Lock()
	defer dd.mu.Unlock()
	dd.receiptsWait = wait
}

// takeover relates a run to that of a new entry, by their times.
func (n *nameRuns) takeover(e *Entry, other *producerRun) (s runSuccession, is bool) {
	published := publishTimeOf(e)
	mine, began := n.continuedBy(e, published), published
	if mine != nil {
		if max(published, mine.latest) < other.earliest {
			return runSuccession{other, mine.firstID, other}, true
		}
		began = mine.earliest
	}
	return runSuccession{other, other.firstID, mine}, other.latest < began
}

// takesOver reports whether the later run began beyond the earlier one's first id. digests are the new entry's.
func (dd *Duplicates) takesOver(ctx context.Context, s runSuccession, format ProducerFormat, digests []Digest) bool {
	if s.later != nil {
		dd.mu.Lock()
		first, lowest := s.later.first, s.later.lowest
		dd.mu.Unlock()
		if lowest > s.earlierFirstID {
			return true
		}
		e, _ := dd.entryAt(ctx, first)
		if e == nil {
			return false
		}
		digests, _ = format.Digests(ctx, e) // none, if it fails
	}
	return len(digests) > 0 && lowestOf(digests) > s.earlierFirstID
}

// ProducerHistory says in which region a producer name last published, as far as a log knows. Publish times decide,
// and not the order in which entries arrived, because a region that returns brings old ones.
type ProducerHistory struct {
	// Published is the latest publish time that StoredIDs stands for, or zero.
	Published int64
	// Inherited says that StoredIDs does not follow from the log's own entries, so it may stand for other regions'.
	// HandedOver says that a move has given it those of another region.
	Inherited, HandedOver bool
	// Copies says that the log has taken entries of the name from other regions, and Elsewhere that one is the latest.
	Copies, Elsewhere bool
	// Overruled says that StoredIDs has been set by a SequenceResetEntry, so that it may leave out messages which the log holds.
	Overruled bool
	// Resumes says that a producer is to go on from LastID, which is another region's, and not from StoredIDs.
	Resumes bool
	LastID  int64
	// Explicit says that the name's application has been seen to choose its sequence ids.
	Explicit bool
}

// SequenceResetEntry returns an entry that holds no message and sets a name's sequence ids, even to lower ones. last is the last that
// a SEND showed and highest the highest, or both are -1. published, unless zero, is the publish time of their message.
func SequenceResetEntry(name string, last, highest, published int64) Entry {
	entry := Entry{Kind: ControlEntry, Local: true, Producer: name, ProducerFirst: highest, ProducerLast: last}
	if published != 0 {
		entry.Data = stored.AppendInt(nil, published)
	}
	return entry
}

// TrackProducerRuns says whether the log's producers may also publish in other regions, so that it must remember their
// runs. It does so until it is told otherwise, and again once it has peers.
func (dd *Duplicates) TrackProducerRuns(follow bool) {
	dd.mu.Lock()
	defer dd.mu.Unlock()
	dd.summary.runs.off = !follow
	if !follow {
		dd.summary.runs.names = nil
	}
}

// ProducerHistory returns where a name last ran. It may have to open a batch.
func (dd *Duplicates) ProducerHistory(ctx context.Context, name string) ProducerHistory {
	dd.mu.Lock()
	place, _, latest := dd.producerHistory(name, time.Now())
	dd.mu.Unlock()
	if place.Resumes {
		place.LastID = dd.highestID(ctx, latest)
	}
	return place
}

// producerHistory also returns the run that StoredIDs describes, and the latest of another region. mu is held.
func (dd *Duplicates) producerHistory(name string, now time.Time) (place ProducerHistory, own, latest *producerRun) {
	p, n := dd.summary.producers.byName[name], dd.summary.runs.names[name]
	if p != nil && p.time != 0 {
		place.Published, place.Inherited = p.time, true
	}
	if n == nil {
		return place, nil, nil
	}
	if p != nil && p.time == n.resetTime && n.resetPublished != 0 {
		place.Published, place.HandedOver = n.resetPublished, true
	}
	for _, r := range n.runs {
		switch {
		case r.own:
			if p != nil && r.time == p.time && r.lastID == p.last {
				own, place.Published, place.Inherited = r, r.latest, false
			}
		case now.Sub(time.UnixMilli(r.time)) > producerRetention:
		case latest == nil || r.latest > latest.latest || r.latest == latest.latest && r.lastID > latest.lastID:
			latest = r
		}
	}
	place.Explicit, place.Copies, place.Overruled = n.explicit, latest != nil, n.resetTime != 0
	if latest != nil {
		place.Elsewhere = latest.latest > place.Published || latest.latest == place.Published && (p == nil || latest.lastID > p.last)
		// An application that shares its name would skip messages if it went on from the other's id.
		place.Resumes = place.Elsewhere && (own == nil || !own.trailing)
	}
	return place, own, latest
}

// retriedRun returns the run that a client which has reconnected, and whose ids are not beyond it, has most likely
// written itself. That is the latest, unless a region may have told some client an id without knowing of it. mu is held.
func (dd *Duplicates) retriedRun(name string) *producerRun {
	place, own, latest := dd.producerHistory(name, time.Now())
	if !place.Elsewhere {
		peers := dd.replication.view()
		if own == nil || len(peers.Regions) == 0 {
			return nil
		}
		written := dd.summary.sequenceIndex.through(max(own.last+1, dd.chain.first)).Of(own.origin)
		if slices.ContainsFunc(peers.Regions, func(peer string) bool { return peers.Reports[peer].Marks.Of(own.origin) < written }) {
			return nil
		}
		latest = own
	}
	if slices.ContainsFunc(dd.summary.runs.names[name].runs, latest.overlaps) {
		return nil
	}
	return latest
}

// highestID returns the highest sequence id in a run's last entry, or the one that it showed if it cannot be opened.
func (dd *Duplicates) highestID(ctx context.Context, r *producerRun) int64 {
	dd.mu.Lock()
	seen, format := *r, dd.format
	dd.mu.Unlock()
	if seen.highestKnown {
		return seen.highest
	}
	highest := seen.lastID
	if e, _ := dd.entryAt(ctx, seen.last); format != nil && e != nil {
		if ids, err := format.SequenceIDs(ctx, e); err == nil && !ids.Estimated {
			highest = max(highest, ids.Highest())
		}
	}
	dd.mu.Lock()
	defer dd.mu.Unlock()
	if r.last == seen.last && ctx.Err() == nil {
		r.highest, r.highestKnown = highest, true
	}
	return highest
}

// RecordExplicitIDs records that a name's application chooses its sequence ids. It saves that, since the application may
// send nothing but duplicates for long, and those leave no entry.
func (dd *Duplicates) RecordExplicitIDs(ctx context.Context, name string) error {
	dd.mu.Lock()
	if dd.summary.runs.off || dd.nonPersistent {
		dd.mu.Unlock()
		return nil
	}
	n := dd.summary.runs.name(name)
	n.explicit, n.lastUnreplicated, dd.summary.stale = true, time.Now().UnixMilli(), true
	dd.mu.Unlock()
	return dd.whileOpen(ctx, dd.snapshots.save)
}

// PublishTimes returns the Published of each name in LastSequenceIDs.
func (dd *Duplicates) PublishTimes() map[string]int64 {
	dd.mu.Lock()
	defer dd.mu.Unlock()
	times, now := make(map[string]int64, len(dd.summary.producers.byName)), time.Now()
	for name, p := range dd.summary.producers.byName {
		if p.time != 0 {
			place, _, _ := dd.producerHistory(name, now)
			times[name] = place.Published
		}
	}
	return times
}
