package storage

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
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

// Producers deduplicates what a log's own producers send, by their names and sequence ids. mu guards it.
type Producers struct {
	*logEnv
	writer      *logWriter
	snapshots   *snapshots
	origins     *Origins
	replication *Replication

	// pending has the last ids of the appends under way.
	pending map[string]int64

	swept                     time.Time
	namesAfterSweep, finished int
	forgottenEarly            int64
}

// admit returns why an entry that starts in the log is refused for its sequence ids, if it is. mu is held.
func (ps *Producers) admit(e *Entry) error {
	if e.Producer == "" {
		return nil
	}
	if e.ProducerRevision != 0 && e.ProducerRevision != ps.revisionOf(e.Producer) {
		return errStaleIDs
	}
	last, known := ps.pending[e.Producer]
	if stored := ps.summary.producers.byName[e.Producer]; !known && stored != nil && stored.time != 0 {
		last, known = stored.last, true
	}
	// A control entry sets the id, even to a lower one.
	if known && e.ProducerFirst <= last && e.Kind != ControlEntry {
		return ErrDuplicate
	}
	setKey(&ps.pending, e.Producer, e.ProducerLast)
	return nil
}

// forgetPending follows the last append under way having its outcome, and shrink a log's having become idle.
func (ps *Producers) forgetPending() { clear(ps.pending) }
func (ps *Producers) shrink()        { ps.pending = nil }

func (ps *Producers) generated(name string) bool {
	return ps.format != nil && ps.format.Generated(name)
}

// SetFormat is to be called before SetRetention. Without one, no batch is opened.
func (ps *Producers) SetFormat(format ProducerFormat) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.format = format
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
func (ps *Producers) StoredIDs(ctx context.Context, name string) (StoredIDs, error) {
	ps.mu.Lock()
	for p := ps.summary.producers.byName[name]; p != nil && len(p.unopened) > 0; p = ps.summary.producers.byName[name] {
		end := ps.chain.end
		ps.mu.Unlock()
		if err := ps.openBatches(ctx, name, end); err != nil {
			return StoredIDs{}, err
		}
		ps.mu.Lock()
	}
	ids, format := StoredIDs{Last: -1, Revision: ps.revisionOf(name)}, ps.format
	if p := ps.summary.producers.byName[name]; p != nil {
		ids.Set, ids.Last, ids.Replayed = p.ids.Clone(), p.last, p.replayed
	}
	var unopened []Entry
	queue := ps.writer.pending()
	for i := range queue {
		e := &queue[i].Value.entry
		if e.Producer != name || !ps.origins.StartedHere(e) {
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
	ps.mu.Unlock()

	for i := range unopened {
		inside, err := format.SequenceIDs(ctx, &unopened[i])
		if err != nil {
			return StoredIDs{}, err
		}
		ids.Merge(inside)
	}
	return ids, nil
}

// revisionOf counts a producer's appends from one, those under way included. mu is held.
func (ps *Producers) revisionOf(name string) int64 {
	revision, queue := int64(1), ps.writer.pending()
	if p := ps.summary.producers.byName[name]; p != nil {
		revision += p.appends
	}
	for i := range queue {
		if e := &queue[i].Value.entry; e.Producer == name && ps.origins.StartedHere(e) {
			revision++
		}
	}
	return revision
}

// Await returns once the appends under way in a producer's name have their outcomes.
func (ps *Producers) Await(ctx context.Context, name string) error {
	pending := func() bool {
		_, ahead := ps.pending[name]
		return ahead && len(ps.writer.pending()) > 0
	}
	if ps.writer.awaitPending(ctx, pending) != nil {
		return ctx.Err() // a failure is an outcome too
	}
	return nil
}

// openBatches learns the ids of a producer's unopened batches below an index. It fails only if ctx ends.
func (ps *Producers) openBatches(ctx context.Context, name string, below int64) error {
	for messages := 0; ; {
		ps.mu.Lock()
		p, format, count := ps.summary.producers.byName[name], ps.format, 0
		for p != nil && count < len(p.unopened) && p.unopened[count].index < below {
			count++
		}
		if count == 0 {
			ps.mu.Unlock()
			return nil
		}
		batch, lastTime := p.unopened[count-1], p.time
		ps.mu.Unlock()

		var ids *sequence.Set
		if format != nil && messages < enoughMessages {
			read, opened, err := ps.readIDs(ctx, format, name, batch.index, lastTime)
			if ctx.Err() != nil {
				return ctx.Err()
			} else if err != nil {
				ps.service.logger.Warn("a producer's last batch cannot be read, so its messages are stored again if it resends them",
					"log", ps.records.name, "producer", name, "error", err)
			}
			ids, messages = read, messages+opened
		}
		ps.recordBatchIDs(name, batch, ids)
	}
}

// recordBatchIDs takes in the ids of a batch. With none, that batch and those before it are forgotten.
func (ps *Producers) recordBatchIDs(name string, batch unopenedBatch, ids *sequence.Set) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.summary.producers.byName[name] == nil {
		return
	}
	ps.summary.producers.change(name, func(p *producerState, keep int) {
		at := slices.Index(p.unopened, batch)
		if at < 0 {
			return
		}
		ps.summary.stale = true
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

// readIDs returns no ids for a batch that has been trimmed. One whose index is unknown is found by its time.
func (ps *Producers) readIDs(ctx context.Context, format ProducerFormat, name string, index, lastTime int64) (ids *sequence.Set, messages int, err error) {
	ctx, cancel := context.WithTimeout(ctx, batchReadTimeout)
	defer cancel()
	from, end, earliest, latest := index, index+1, int64(math.MinInt64), int64(math.MaxInt64)
	if index == unknownIndex {
		earliest, latest = lastTime-flushMillis, lastTime
		from, end, err = ps.indexesSince(ctx, earliest)
		if err != nil {
			return nil, 0, err
		}
	}
	var failure error
	err = ps.forEachEntry(ctx, from, end, func(e *Entry) bool {
		if ps.appendedHere(e) && e.Time > latest {
			return false
		}
		if e.Producer != name || e.Time < earliest || !e.HasMessages() || !ps.origins.StartedHere(e) {
			return true
		}
		var inside *sequence.Set
		inside, failure = format.SequenceIDs(ctx, e)
		if failure == nil {
			ids, messages = cmp.Or(ids, &sequence.Set{}), messages+int(e.Count)
			ids.Merge(inside)
		}
		return failure == nil
	})
	return ids, messages, cmp.Or(failure, err)
}

func (ps *Producers) appendedHere(e *Entry) bool {
	return e.Local || e.Origin.Region == ps.service.node.Region()
}

// indexesSince returns a range that has all the entries which producers have appended to this log from a time on.
func (ps *Producers) indexesSince(ctx context.Context, millis int64) (low, end int64, err error) {
	low = ps.reader.indexSince(millis)
	_, end = ps.reader.Bounds()
	for high := end; low < high; {
		middle := low + (high-low)/2
		e, err := ps.entryAt(ctx, middle)
		if err != nil {
			return 0, 0, err
		}
		// A copy keeps its origin's time, which says nothing of the entries before it.
		if e == nil || ps.appendedHere(e) && e.Time < millis {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low, end, nil
}

// saveIDsBelow puts in the snapshot the ids of the unopened batches below an index, which are about to be trimmed.
// housekeeping is held.
func (ps *Producers) saveIDsBelow(ctx context.Context, below int64) error {
	var names []string
	ps.mu.Lock()
	for name, p := range ps.summary.producers.byName {
		if len(p.unopened) > 0 && p.unopened[0].index < below {
			names = append(names, name)
		}
	}
	ps.mu.Unlock()
	for _, name := range names {
		if err := ps.openBatches(ctx, name, below); err != nil {
			return err
		}
	}
	ps.mu.Lock()
	stale := ps.summary.stale
	ps.mu.Unlock()
	if !stale {
		return nil
	}
	return ps.snapshots.save(ctx)
}

// HighestSequenceIDs returns the highest sequence id of each producer for which that is above
// what LastSequenceIDs has. If ctx ends first, it leaves out those that have been silent for longest.
func (ps *Producers) HighestSequenceIDs(ctx context.Context) map[string]int64 {
	ps.mu.Lock()
	times := make(map[string]int64, len(ps.summary.producers.byName))
	for name, p := range ps.summary.producers.byName {
		times[name] = p.time
	}
	ps.mu.Unlock()
	highest := map[string]int64{}
	for _, name := range slices.SortedFunc(maps.Keys(times), func(a, b string) int { return cmp.Compare(times[b], times[a]) }) {
		if ids, err := ps.StoredIDs(ctx, name); err == nil && ids.Highest() > ids.Last {
			highest[name] = ids.Highest()
		}
	}
	return highest
}

// LastSequenceID returns a producer's highest stored sequence id, or -1.
func (ps *Producers) LastSequenceID(producer string) int64 {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if p, ok := ps.summary.producers.byName[producer]; ok {
		return p.last
	}
	return -1
}

// LastSequenceIDs returns the highest stored sequence id of each producer that is deduplicated.
func (ps *Producers) LastSequenceIDs() map[string]int64 {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	last := make(map[string]int64, len(ps.summary.producers.byName))
	for name, p := range ps.summary.producers.byName {
		if p.time != 0 {
			last[name] = p.last
		}
	}
	return last
}

const (
	// producerRetention is how long the sequence ids of a producer that is silent and not attached are kept.
	producerRetention = 6 * time.Hour
	// generatedNameRetention is how long they are kept at least, if the name is generated and its room is needed.
	// It is well beyond a stock client's longest pause between attempts to connect.
	generatedNameRetention = 5 * time.Minute

	// Names are looked through once their number has doubled beyond fewNames, and every nameSweep.
	// A log that has no room does so every crowdedSweep.
	fewNames     = 256
	nameSweep    = 10 * time.Minute
	crowdedSweep = 100 * time.Millisecond
)

var ErrTooManyProducers = errors.New("the log remembers too many producer names")

type ProducerNames struct {
	Count int
	// Bytes is about the memory that they and their sequence ids take.
	Bytes int64
	// ForgottenEarly counts the generated names that made room for others, since the log was opened.
	ForgottenEarly int64
}

func (ps *Producers) Names() ProducerNames {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ProducerNames{Count: len(ps.summary.producers.byName), Bytes: ps.summary.producers.bytes, ForgottenEarly: ps.forgottenEarly}
}

// Attach has the log remember a name until Detach at least. A name
// that is new is refused if the log would then remember more than limit.
func (ps *Producers) Attach(name string, limit int, now time.Time) error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.summary.producers.byName[name] == nil {
		crowded := len(ps.summary.producers.byName) >= limit
		if crowded && now.Sub(ps.swept) > crowdedSweep || len(ps.summary.producers.byName) >= 2*max(ps.namesAfterSweep, fewNames/2) {
			ps.sweepNames(now, crowded)
		}
		if len(ps.summary.producers.byName) >= limit && ps.finished > 0 {
			ps.sweepNames(now, false)
		}
		if len(ps.summary.producers.byName) >= limit {
			return ErrTooManyProducers
		}
	}
	ps.summary.producers.change(name, func(p *producerState, _ int) { p.attached, p.finished = p.attached+1, false })
	return nil
}

// Detach follows Attach, once the producer's appends have their outcomes.
// finished says that its client will send nothing again.
func (ps *Producers) Detach(name string, finished bool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.summary.producers.byName[name]
	p.attached--
	p.finished = finished && ps.generated(name)
	if p.finished {
		ps.finished++
	}
	if p.attached == 0 && p.time == 0 {
		ps.summary.producers.bytes -= p.size(name)
		delete(ps.summary.producers.byName, name)
	}
}

// sweepNames forgets the names that nobody will use again, and if the log is
// crowded the generated ones that probably nobody will. mu is held.
func (ps *Producers) sweepNames(now time.Time, crowded bool) {
	ps.summary.producers.remove(func(_ string, p *producerState) bool { return p.finished || p.silentFor(now) > producerRetention })
	if crowded {
		ps.forgottenEarly += int64(ps.summary.producers.remove(func(name string, p *producerState) bool {
			return p.silentFor(now) > generatedNameRetention && ps.generated(name)
		}))
	}
	if len(ps.summary.runs.names) > 0 {
		ps.summary.runs.sweep(now, ps.replication.firstUnreplicated())
	}
	ps.swept, ps.namesAfterSweep, ps.finished = now, len(ps.summary.producers.byName), 0
}

// checkNames frees the names of a log that is idle. mu is held.
func (ps *Producers) checkNames(now time.Time) {
	if len(ps.summary.producers.byName)+len(ps.summary.runs.names) > 0 && now.Sub(ps.swept) > nameSweep {
		ps.sweepNames(now, false)
	}
}

func (p *producerState) silentFor(now time.Time) time.Duration {
	return now.Sub(time.UnixMilli(p.time))
}

// Knows reports whether deduplication has a producer's name already.
func (ps *Producers) Knows(producer string) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.summary.producers.byName[producer] != nil
}
