package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/storage/internal/acks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

var ErrCursorExists = errors.New("the cursor already exists")

// Cursor records which entries of a log a subscription has acked. The log keeps
// every entry from the cursor's floor on. No ack is ever dropped for its size.
type Cursor struct {
	log  *Log
	name string

	// saving lets one write to the state log run at a time. stateLog is nil unless the cursor is durable.
	saving   sync.Mutex
	stateLog *stateLog
	// attributes are replaced under mu.
	attributes atomic.Pointer[Attributes]

	mu      sync.Mutex
	acks    *acks.Set
	unsaved bool
	// inFlight says that the whole state is being written.
	inFlight bool
	// saveScheduled says that a task is saving acks, or waiting to.
	saveScheduled bool
	// saveNow hurries that task. It is made along with the first.
	saveNow chan struct{}
	waiters []func(error)
	// writer is the state log's, while it has an open ledger; savedAt is when it was last written.
	writer  *ledger.BlockingWriter
	savedAt time.Time
	// deleted changes under saving too.
	deleted bool
	// readCompacted says that its last consumer did, or that its first may. See SetReadCompacted.
	// hadConsumer says that it is the former. It is not saved.
	readCompacted, hadConsumer bool
	// missed counts the entries that a non-persistent log lost before they were acked.
	missed       int64
	redeliveries redeliveries
	cursorReplication
}

// cursorSet is a log's cursors. The log's mu guards it.
type cursorSet struct {
	byName map[string]*Cursor
	// hasEarlyAcks says that a cursor may hold acks for entries that have yet to arrive.
	hasEarlyAcks bool
}

func (cs *cursorSet) add(c *Cursor) { setKey(&cs.byName, c.name, c) }

func (cs *cursorSet) named(name string) *Cursor { return cs.byName[name] }

func (cs *cursorSet) all() []*Cursor {
	return slices.SortedFunc(maps.Values(cs.byName), func(a, b *Cursor) int { return cmp.Compare(a.name, b.name) })
}

// firstNeeded is the hold of the cursors.
func (cs *cursorSet) firstNeeded() int64 {
	needed := int64(math.MaxInt64)
	for _, c := range cs.byName {
		needed = min(needed, c.firstNeeded())
	}
	return needed
}

func (cs *cursorSet) anyDurable() bool {
	for _, c := range cs.byName {
		if c.Durable() {
			return true
		}
	}
	return false
}

func (cs *cursorSet) onEntryAppended(e *Entry) {
	if e.Kind != Message || e.DuplicateOf != nil || cs.hasEarlyAcks {
		cs.hasEarlyAcks = false
		for _, c := range cs.byName {
			cs.hasEarlyAcks = c.onEntryAppended(e) || cs.hasEarlyAcks
		}
	}
}

func (l *Log) newCursor(name string, durable bool, attributes ...*Attributes) *Cursor {
	c := &Cursor{log: l, name: name, acks: acks.From(0)}
	for _, a := range attributes {
		c.attributes.Store(c.Attributes().merge(a))
	}
	if durable {
		c.stateLog = l.newStateLog(cursorPart+name, name)
	}
	return c
}

func (l *Log) loadCursor(ctx context.Context, name string, record []byte) error {
	c := l.newCursor(name, true)
	l.cursors.add(c)
	err := l.loadStateLog(ctx, c.stateLog, record, c.replay,
		fmt.Sprintf("some acks of subscription %q had no sound copy, so their messages are delivered again", name))
	c.attributes.Store(c.stateLog.record.Attributes)
	return err
}

// NewCursor adds a cursor whose first unacked entry is start, or the nearest that the log has. Any attributes are
// saved in the same write.
func (l *Log) NewCursor(ctx context.Context, name string, start int64, durable bool, attributes ...*Attributes) (*Cursor, error) {
	return l.addCursor(ctx, l.newCursor(name, durable, attributes...), start, false)
}

func (l *Log) addCursor(ctx context.Context, c *Cursor, start int64, compacted bool) (*Cursor, error) {
	l.mu.Lock()
	err := l.err
	if l.cursors.named(c.name) != nil {
		err = ErrCursorExists
	}
	if err == nil {
		c.resetTo(start, compacted)
		l.cursors.add(c)
	}
	l.mu.Unlock()
	if err == nil && c.Durable() {
		// Were ctx to cut this short, there would be a cursor that the caller does not know of.
		err = l.runTask(context.WithoutCancel(ctx), c.checkpointAndClose)
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (l *Log) removeCursor(c *Cursor) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cursors.named(c.name) == c {
		delete(l.cursors.byName, c.name)
	}
}

// lockWithLog takes the log's mu and the cursor's, in that order.
func (c *Cursor) lockWithLog() {
	c.log.mu.Lock()
	c.mu.Lock()
}

func (c *Cursor) unlockWithLog() {
	c.mu.Unlock()
	c.log.mu.Unlock()
}

// resetTo makes start the first unacked entry, or the nearest that the log has. The log's mu is held,
// and c.mu unless the cursor is new.
func (c *Cursor) resetTo(start int64, compacted bool) {
	l := c.log
	start = min(max(start, l.lowestIndexFor(c, compacted)), l.chain.end)
	c.acks, c.unsaved = acks.From(start), c.Durable()
	c.acks.AckAll(c.undelivered())
	c.skippedThrough, c.newAcks, c.earlyAcks = l.summary.sequenceIndex.through(start), nil, SequenceSet{}
}

// Cursors returns the log's cursors, by name.
func (l *Log) Cursors() []*Cursor {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cursors.all()
}

func (c *Cursor) Name() string { return c.name }

// Durable reports whether the cursor outlives its log being closed.
func (c *Cursor) Durable() bool { return c.stateLog != nil }

func (c *Cursor) Floor() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Floor()
}

func (c *Cursor) NextUnacked(from int64) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.NextUnacked(from)
}

func (c *Cursor) Acked(index int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Acked(index)
}

// Remaining returns a 1 for each unacked message of a batch that is partly acked, or else nil.
func (c *Cursor) Remaining(index int64) []uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Remaining(index)
}

// Backlog returns the number of entries that are not acked.
func (c *Cursor) Backlog() int64 {
	var first int64
	compacted := c.log.chain.compacted.Load()
	if compacted.exists() {
		first, _ = c.log.Bounds()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	backlog := c.log.chain.readable.Load() - c.acks.Floor() - c.acks.Holes()
	if c.acks.Floor() < first { // leave out what neither the log nor its compacted ledger has
		gone := indexRange(c.acks.Floor(), first)
		gone.AndNot(&compacted.indexes)
		c.acks.KeepUnacked(gone)
		backlog -= int64(gone.GetCardinality())
	}
	return max(backlog, 0)
}

func (c *Cursor) Holes() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Holes()
}

// AckedRanges counts the runs of acked entries beyond the floor, and the bytes that saving them takes. Its time goes by
// their number.
func (c *Cursor) AckedRanges() (ranges, bytes int64) {
	c.mu.Lock()
	acked := c.acks.Clone()
	c.mu.Unlock()
	for range acked.Runs(acked.Floor()) {
		ranges++
	}
	if ranges > 0 {
		bytes = int64(len(acked.Whole()))
	}
	return ranges, bytes
}

// Ack acks entries one by one, for a consumer or an operator. An index beyond the log's end is ignored.
func (c *Cursor) Ack(indexes ...int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, index := range indexes {
		if index < 0 || index >= c.log.chain.readable.Load() {
			continue
		}
		// An entry that a policy dropped while a consumer had it is still news to other regions.
		newAcks := c.acksToReplicate()
		if noted := newAcks != nil && newAcks.Ack(index); c.acks.Ack(index) || noted {
			c.markDirty()
		}
	}
}

// AckPart acks the messages of a batch that have a 0 in remaining, and reports whether none is left.
func (c *Cursor) AckPart(index int64, remaining []uint64) (whole bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if index < c.log.chain.readable.Load() && !c.acks.Acked(index) {
		if newAcks := c.acksToReplicate(); newAcks != nil {
			newAcks.AckPart(index, remaining)
		}
		c.acks.AckPart(index, remaining)
		c.markDirty()
	}
	return c.acks.Acked(index)
}

// AckRange acks the entries from one index up to another, which is exclusive.
func (c *Cursor) AckRange(from, end int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	end = min(end, c.log.chain.readable.Load())
	if newAcks := c.acksToReplicate(); newAcks != nil {
		newAcks.AckRange(from, end)
	}
	c.acks.AckRange(from, end)
	c.markDirty()
}

// AckThrough acks an entry and all before it.
func (c *Cursor) AckThrough(index int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	from, to := c.acks.Floor(), min(index, c.log.chain.readable.Load()-1)+1
	if c.acks.AckBelow(to) {
		if newAcks := c.acksToReplicate(); newAcks != nil {
			newAcks.AckRange(from, to)
		}
		c.markDirty()
	}
}

// Drop passes the entries below an index for a policy. Unlike an ack, that concerns no other region.
func (c *Cursor) Drop(below int64) {
	c.drop(below, func(end int64) bool { return c.acks.AckBelow(min(below, end)) })
}

// DropEach is Drop for single entries.
func (c *Cursor) DropEach(indexes ...int64) {
	if len(indexes) == 0 {
		return
	}
	c.drop(slices.Max(indexes)+1, func(end int64) (news bool) {
		for _, index := range indexes {
			news = (index < end && c.acks.Ack(index)) || news
		}
		return news
	})
}

func (c *Cursor) drop(below int64, pass func(end int64) (news bool)) {
	l := c.log
	c.lockWithLog()
	defer c.unlockWithLog()
	if !pass(l.chain.end) {
		return
	}
	skipped := l.summary.sequenceIndex.through(max(below, l.chain.first))
	for origin, mark := range c.skippedThrough.All() {
		skipped.Raise(origin, mark)
	}
	c.skippedThrough = skipped
	if c.replicated != nil {
		c.replicated.CursorChanged()
	}
	c.markDirty()
}

// Seek makes index the first unacked entry, and forgets every ack from there on.
func (c *Cursor) Seek(ctx context.Context, index int64) error {
	return c.changeAndSave(ctx, func() { c.move(index, false) })
}

func (c *Cursor) move(index int64, compacted bool) {
	index = min(index, c.log.chain.readable.Load())
	if c.replicated != nil {
		c.replicated.Lock()
		defer c.replicated.Unlock()
		c.lockWithLog()
		index = max(index, c.log.lowestIndexFor(c, compacted))
		c.unlockWithLog()
		c.replicated.Seeking(c.log.Sequences.GlobalPositionOf(index))
	}
	c.lockWithLog()
	defer c.unlockWithLog()
	c.resetTo(index, compacted)
	c.redeliveries = redeliveries{}
}

// Delete removes the cursor, so that it holds no entries in the log.
func (c *Cursor) Delete(ctx context.Context) error {
	if !c.Durable() {
		c.log.removeCursor(c)
		return nil
	}
	// Were ctx to cut the wait short, the caller would go on using a cursor that saves nothing and holds nothing.
	return c.log.runTask(context.WithoutCancel(ctx), func(ctx context.Context) error {
		if !c.markDeleted() {
			return nil
		}
		defer c.log.removeCursor(c)
		c.saving.Lock()
		defer c.saving.Unlock()
		return c.stateLog.remove(ctx)
	})
}

// NthUnacked returns the index of the nth entry that is not acked, counting from 1.
func (c *Cursor) NthUnacked(n int64) (index int64, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	end := c.log.chain.readable.Load()
	if n < 1 || n > end-c.acks.Floor()-c.acks.Holes() {
		return end, false
	}
	return c.acks.NthUnacked(n), true
}

// The times of delayed entries are part of a log's summary. So they outlive a
// crash with no write of their own, and nobody reads the backlog to find them.

// Due returns the unacked entries in [from, end) whose Due is in (after, until], or nil if there are none.
func (c *Cursor) Due(from, end, after, until int64) *roaring64.Bitmap {
	from = max(from, c.Floor())
	c.log.mu.Lock()
	found := c.log.summary.schedule.Due(from, end, after, until)
	c.log.mu.Unlock()
	if found != nil {
		c.KeepUnacked(found)
		if !found.IsEmpty() {
			return found
		}
	}
	return nil
}

// NextDue returns the first Due of the log's entries that is after a time, or the largest int64.
func (c *Cursor) NextDue(after int64) int64 {
	c.log.mu.Lock()
	defer c.log.mu.Unlock()
	return c.log.summary.schedule.Next(after)
}

func (c *Cursor) KeepUnacked(indexes *roaring64.Bitmap) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.acks.KeepUnacked(indexes)
}

func (c *Cursor) unacked(from, end int64) *roaring64.Bitmap {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Unacked(from, end)
}

// lowestIndexFor returns the first index to which a cursor may be put. The log's mu is held, and the cursor's unless it is new.
func (l *Log) lowestIndexFor(c *Cursor, compacted bool) int64 {
	lowest, promised := l.chain.lowestIndex(compacted), l.Trimmer.unneededBelow()
	if ledger := l.chain.compacted.Load(); compacted && ledger.Entries > 0 {
		promised = min(promised, ledger.nth(0)) // every region keeps its own survivors
	}
	switch {
	case !c.Durable():
		return lowest
	case l.cursors.named(c.name) == c:
		return max(lowest, min(promised, c.acks.Floor()))
	case c.replicated != nil: // it comes from a peer, which has kept the entries too
		return lowest
	}
	return max(lowest, promised)
}

// Missed returns how many entries a non-persistent log has lost that the cursor had not acked.
func (c *Cursor) Missed() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.missed
}
