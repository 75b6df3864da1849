package storage

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/sequence"
)

// Some clients show only one sequence id of a batch. The log opens such a batch late or never: when its
// ids are asked for, or before it is trimmed while it is still among its producer's latest.

const (
	// batchReadTimeout keeps an entry that cannot be read from holding up its producer, or trimming.
	batchReadTimeout = 10 * time.Second
	// enoughMessages are opened of one producer's batches, from the latest back.
	enoughMessages = 16 << 10
	// flushMillis is about how far apart the batches of one flush arrive.
	flushMillis = 20
)

var errStaleIDs = errors.New("another connection has published under the producer's name meanwhile")

// ProducerFormat tells a log what it needs to know of its producers' names and bytes.
type ProducerFormat interface {
	// SequenceIDs returns the ids of an entry's messages.
	SequenceIDs(ctx context.Context, e *Entry) (*sequence.Set, error)
	// Digests stands for an entry's messages, in their order.
	Digests(ctx context.Context, e *Entry) ([]Digest, error)
	// PublishTime returns when an entry's producer says that it was published, in Unix milliseconds.
	PublishTime(e *Entry) int64
	// Generated reports whether a name was made up for one producer, rather than chosen by an application.
	Generated(name string) bool
}

// deduplication is the state of a Log about its producers that does not follow from its entries. l.mu guards it.
type deduplication struct {
	format ProducerFormat
	// unsaved says that the snapshot lacks the ids of a batch that has been opened.
	unsaved      bool
	index        messageIndex
	recentWrites recentWrites
	// receiptsWait says that a message which no other region holds has had no receipt.
	receiptsWait bool

	swept                     time.Time
	namesAfterSweep, finished int
	forgottenEarly            int64
}

func (d *deduplication) generated(name string) bool {
	return d.format != nil && d.format.Generated(name)
}

// SetProducerFormat is to be called before SetRetention. Without one, no batch is opened.
func (l *Log) SetProducerFormat(format ProducerFormat) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dedup.format = format
}

// StoredIDs is what a log knows of one producer's sequence ids, those of appends under way included.
type StoredIDs struct {
	sequence.Set
	// Last is the ProducerLast of its latest entry, or -1.
	Last int64
	// Replayed says that the producer may have been told a last id below the highest.
	Replayed bool
	// Revision changes with each of its appends, and is never zero.
	Revision int64
}

// StoredIDs returns a producer's sequence ids. It may have to read and open its latest batches.
func (l *Log) StoredIDs(ctx context.Context, name string) (StoredIDs, error) {
	l.mu.Lock()
	for p := l.summary.producers[name]; p != nil && len(p.unopened) > 0; p = l.summary.producers[name] {
		end := l.chain.end
		l.mu.Unlock()
		if err := l.openBatches(ctx, name, end); err != nil {
			return StoredIDs{}, err
		}
		l.mu.Lock()
	}
	ids, format := StoredIDs{Last: -1, Revision: l.revisionOf(name)}, l.dedup.format
	if p := l.summary.producers[name]; p != nil {
		ids.Set, ids.Last, ids.Replayed = p.ids.Clone(), p.last, p.replayed
	}
	var unopened []Entry
	queue := l.queue.items()
	for i := range queue {
		e := &queue[i].entry
		if e.Producer != name || !l.StartedHere(e) {
			continue
		}
		ids.Last = e.ProducerLast
		if header, all := headerIDs(e); e.SequenceIDs != nil {
			ids.Merge(e.SequenceIDs)
		} else if all {
			ids.Add(header)
		} else if format != nil {
			unopened = append(unopened, *e)
		}
	}
	l.mu.Unlock()

	for i := range unopened {
		inside, err := format.SequenceIDs(ctx, &unopened[i])
		if err != nil {
			return StoredIDs{}, err
		}
		ids.Merge(inside)
	}
	return ids, nil
}

// revisionOf counts a producer's appends from one, those under way included. l.mu is held.
func (l *Log) revisionOf(name string) int64 {
	revision, queue := int64(1), l.queue.items()
	if p := l.summary.producers[name]; p != nil {
		revision += p.appends
	}
	for i := range queue {
		if e := &queue[i].entry; e.Producer == name && l.StartedHere(e) {
			revision++
		}
	}
	return revision
}

// AwaitProducer returns once the appends under way in a producer's name have their outcomes.
func (l *Log) AwaitProducer(ctx context.Context, name string) error {
	l.mu.Lock()
	if _, ahead := l.pendingProducers[name]; !ahead || l.queue.len() == 0 {
		l.mu.Unlock()
		return nil
	}
	settled := make(chan struct{})
	l.queue.push(pendingAppend{appender: l.NewAppender(), done: func(Position, error) { close(settled) }})
	l.advanceAndUnlock()
	select {
	case <-settled:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// openBatches learns the ids of a producer's unopened batches below an index. It fails only if ctx ends.
func (l *Log) openBatches(ctx context.Context, name string, below int64) error {
	for messages := 0; ; {
		l.mu.Lock()
		p, format, count := l.summary.producers[name], l.dedup.format, 0
		for p != nil && count < len(p.unopened) && p.unopened[count].index < below {
			count++
		}
		if count == 0 {
			l.mu.Unlock()
			return nil
		}
		batch, lastTime := p.unopened[count-1], p.time
		l.mu.Unlock()

		var ids *sequence.Set
		if format != nil && messages < enoughMessages {
			read, opened, err := l.readIDs(ctx, format, name, batch.index, lastTime)
			if ctx.Err() != nil {
				return ctx.Err()
			} else if err != nil {
				l.service.logger.Warn("a producer's last batch cannot be read, so its messages are stored again if it resends them",
					"log", l.records.name, "producer", name, "error", err)
			}
			ids, messages = read, messages+opened
		}
		l.recordBatchIDs(name, batch, ids)
	}
}

// recordBatchIDs takes in the ids of a batch. With none, that batch and those before it are forgotten.
func (l *Log) recordBatchIDs(name string, batch unopenedBatch, ids *sequence.Set) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.summary.producers[name] == nil {
		return
	}
	l.summary.changeProducer(name, func(p *producerState, keep int) {
		at := slices.Index(p.unopened, batch)
		if at < 0 {
			return
		}
		l.dedup.unsaved = true
		if ids == nil {
			p.forgetUnopened(at + 1)
			return
		}
		p.unopened = slices.Delete(p.unopened, at, at+1)
		if len(p.unopened) == 0 {
			p.unopened = nil
		}
		p.ids.Merge(ids)
		p.ids.Keep(keep)
	})
}

// readIDs returns no ids for a batch that has been trimmed.
func (l *Log) readIDs(ctx context.Context, format ProducerFormat, name string, index, lastTime int64) (ids *sequence.Set, messages int, err error) {
	ctx, cancel := context.WithTimeout(ctx, batchReadTimeout)
	defer cancel()
	take := func(e *Entry) error {
		if e.Producer != name || !e.HasMessages() || !l.StartedHere(e) {
			return nil
		}
		inside, err := format.SequenceIDs(ctx, e)
		if err == nil {
			ids, messages = cmp.Or(ids, &sequence.Set{}), messages+int(e.Count)
			ids.Merge(inside)
		}
		return err
	}
	if index == unknownIndex {
		err = l.eachOwnBetween(ctx, lastTime-flushMillis, lastTime, take)
	} else if entries, failure := l.Read(ctx, index, 1, 1); len(entries) > 0 && entries[0].Index == index {
		err = take(&entries[0])
	} else {
		err = failure
	}
	return ids, messages, err
}

// eachOwnBetween visits the entries that producers appended to this log from one time to another.
func (l *Log) eachOwnBetween(ctx context.Context, from, through int64, visit func(*Entry) error) error {
	own := func(e *Entry) bool { return e.Local || e.Origin.Region == l.service.node.Region() }
	low := l.IndexSince(from)
	_, end := l.Bounds()
	for high := end; low < high; {
		middle := low + (high-low)/2
		entries, err := l.Read(ctx, middle, 1, 1)
		if len(entries) == 0 {
			return err
		}
		// A copy keeps its origin's time, which says nothing of the entries before it.
		if e := &entries[0]; e.Index > middle || own(e) && e.Time < from {
			low = middle + 1
		} else {
			high = middle
		}
	}
	for count := 8; low < end; count = min(2*count, manyRanges) {
		entries, err := l.Read(ctx, low, count, replayBytes)
		if len(entries) == 0 {
			return err
		}
		for i := range entries {
			if e := &entries[i]; own(e) && e.Time > through {
				return nil
			} else if own(e) && e.Time >= from {
				if err := visit(e); err != nil {
					return err
				}
			}
		}
		low = entries[len(entries)-1].Index + 1
	}
	return nil
}

// saveIDsOfExpired puts in the snapshot the ids of the unopened batches that are about to
// be trimmed. It returns the index up to which they may be. l.housekeeping is held.
func (l *Log) saveIDsOfExpired(ctx context.Context, now time.Time) (below int64, err error) {
	var names []string
	l.mu.Lock()
	if expired := l.expired(now); expired > 0 {
		below = l.chain.segments[expired-1].end()
		for name, p := range l.summary.producers {
			if len(p.unopened) > 0 && p.unopened[0].index < below {
				names = append(names, name)
			}
		}
	}
	l.mu.Unlock()
	for _, name := range names {
		if err := l.openBatches(ctx, name, below); err != nil {
			return 0, err
		}
	}
	l.mu.Lock()
	unsaved := l.dedup.unsaved
	l.mu.Unlock()
	if below > 0 && unsaved {
		err = l.saveSnapshot(ctx)
	}
	return below, err
}

// HighestSequenceIDs returns the highest sequence id of each producer for which that is above
// what LastSequenceIDs has. If ctx ends first, it leaves out those that have been silent for longest.
func (l *Log) HighestSequenceIDs(ctx context.Context) map[string]int64 {
	l.mu.Lock()
	times := make(map[string]int64, len(l.summary.producers))
	for name, p := range l.summary.producers {
		times[name] = p.time
	}
	l.mu.Unlock()
	highest := map[string]int64{}
	for _, name := range slices.SortedFunc(maps.Keys(times), func(a, b string) int { return cmp.Compare(times[b], times[a]) }) {
		if ids, err := l.StoredIDs(ctx, name); err == nil && ids.Highest() > ids.Last {
			highest[name] = ids.Highest()
		}
	}
	return highest
}
