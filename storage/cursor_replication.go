package storage

import (
	"context"
	"math"
	"sync"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// ReplicatedState is the replicator's side of a replicated subscription. It keeps the cursor's acks by origin and
// sequence number, which mean the same in every region. It is saved in the same writes as the cursor, so that no crash
// leaves one of them ahead of the other.
//
// Its lock comes after a cursor's saving and before the log's.
type ReplicatedState interface {
	sync.Locker
	// CursorChanged says that the cursor has acks to take, or has moved. It must not block, or call the log.
	CursorChanged()
	// Encode returns the whole state, or the changes since it was last called. The lock is held.
	Encode(whole bool) []byte
	// Seeking says that the cursor is being moved. The lock is held.
	Seeking(to GlobalPosition)
	// Acked returns all that any region has acked or started after. The lock is held while that is used.
	Acked() SequenceSet
}

// GlobalPosition is a point of a log in terms of origins and sequence numbers, so that other regions can use it.
type GlobalPosition struct {
	// Through has, for each origin, the last sequence number before the point.
	Through Marks
	// Seen has those of the numbers before the point whose messages this region is known to have held.
	Seen SequenceSet
}

// cursorReplication is the part of a Cursor that a replicated subscription needs. The cursor's mu guards it.
type cursorReplication struct {
	// replicated is nil unless the subscription is replicated. Changing it takes the cursor's saving too.
	replicated ReplicatedState
	// savedState is what was loaded of the replicated state, until AttachReplicatedState.
	savedState [][]byte
	// newAcks has what was acked here since the last TakeAcks, or is nil.
	newAcks *acks.Set
	// earlyAcks has the acks that came from other regions before their entries did. lastEarlyAcks has the highest of
	// each origin, so that they can be dropped once that entry has arrived.
	earlyAcks     SequenceSet
	lastEarlyAcks Marks
	// skippedThrough is how far the cursor was moved by its start, a seek or a policy. Those entries were not acked by
	// anybody, so other regions must not be told that they were.
	skippedThrough Marks
	// savedFloor is the floor as it was last written.
	savedFloor int64
}

// NewReplicatedCursor adds a durable cursor at the log's first entry, in one write with its replicated state.
func (l *Log) NewReplicatedCursor(ctx context.Context, name string, state ReplicatedState, attributes ...*Attributes) (*Cursor, error) {
	c := l.newCursor(name, true, attributes...)
	c.replicated = state
	return l.addCursor(ctx, c, 0, false)
}

// SavedReplicatedState returns the replicated state as it was when the log was opened: a whole state, and then
// changes.
func (c *Cursor) SavedReplicatedState() [][]byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.savedState
}

// AttachReplicatedState gives the cursor of a log that has just been opened the state that was decoded from
// SavedReplicatedState. It writes nothing.
func (c *Cursor) AttachReplicatedState(state ReplicatedState) {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.replicated, c.savedState = state, nil
}

// SetReplicated attaches a replicated state, runs change under the state's lock, and saves the cursor and the state
// whole.
func (c *Cursor) SetReplicated(ctx context.Context, state ReplicatedState, change func()) error {
	return c.changeAndSave(ctx, func() {
		state.Lock()
		defer state.Unlock()
		c.mu.Lock()
		c.replicated, c.savedState = state, nil
		c.readCompacted = c.readCompacted && c.hadConsumer // one that comes later can have its acks taken back
		c.mu.Unlock()
		change()
		c.mu.Lock()
		c.unsaved = true // so that a Sync from now on waits
		c.mu.Unlock()
	})
}

// StopReplicating durably removes the cursor's replicated state.
func (c *Cursor) StopReplicating(ctx context.Context) error {
	return c.changeAndSave(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.cursorReplication = cursorReplication{skippedThrough: c.skippedThrough}
	})
}

func (c *Cursor) IsReplicated() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.replicated != nil
}

// MarkDirty has the cursor saved, because its replicated state has changed.
func (c *Cursor) MarkDirty() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.markDirty()
}

// acksToReplicate returns the set that collects acks for TakeAcks, or nil if the cursor is not replicated. c.mu is
// held.
func (c *Cursor) acksToReplicate() *acks.Set {
	if c.replicated != nil && c.newAcks == nil {
		c.newAcks = acks.From(0)
		c.replicated.CursorChanged()
	}
	return c.newAcks
}

// TakeAcks returns what consumers and operators have acked since it was last called. It leaves out entries that are
// local or no messages, those that a policy dropped, and acks that came through ApplyRemoteAcks.
func (c *Cursor) TakeAcks() SequenceSet {
	c.mu.Lock()
	newAcks := c.newAcks
	c.newAcks = nil
	c.mu.Unlock()
	if newAcks == nil {
		return SequenceSet{}
	}
	return c.sequencesOf(newAcks)
}

// Consumed returns the messages that the cursor is known to have passed by their being acked.
func (c *Cursor) Consumed() SequenceSet {
	c.mu.Lock()
	acked, skipped := c.acks.Clone(), c.skippedThrough
	c.mu.Unlock()
	passed := c.log.Sequences.GlobalPositionOf(acked.Floor()).Seen.With(c.sequencesOf(acked))
	for origin, mark := range skipped.All() {
		if set := passed.sets[origin]; set != nil {
			set.Unack(indexRange(firstSequence, int64(mark)+1))
		}
	}
	return SequenceSet{}.With(passed)
}

// ConsumedThrough returns, for each origin, the number up to which the cursor has nothing to deliver.
func (c *Cursor) ConsumedThrough() Marks { return c.log.Sequences.MarksBefore(c.Floor()) }

// ApplyRemoteAcks acks what was acked in another region, and reports whether that changed the cursor. Entries that
// have yet to arrive are acked as they do. The cursor does not save those acks, since the replicated state has them.
func (c *Cursor) ApplyRemoteAcks(numbers SequenceSet) bool {
	c.lockWithLog()
	v := c.log.Sequences.view()
	first, marks := max(v.first, c.acks.Floor()), SequencesThrough(c.log.summary.marks)
	c.earlyAcks.AddAll(numbers.Beyond(marks))
	if !c.earlyAcks.Empty() {
		c.earlyAcks = c.earlyAcks.Beyond(marks)
		c.lastEarlyAcks = c.earlyAcks.Highest()
		c.log.cursors.hasEarlyAcks = true
	}
	var duplicates duplicateCopies
	if !c.readCompacted {
		duplicates = c.log.summary.duplicateCopies.from(first)
	}
	c.unlockWithLog()

	indexes := v.toIndexes(numbers, first)
	for i := range duplicates {
		duplicates[i].shareAcks(numbers, indexes)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	news := indexes.Beyond(c.acks, 0)
	if news != nil {
		c.acks.UnionTracked(news)
		c.markDirty()
	}
	return news != nil
}

// onEntryAppended acks a new entry if it is no message, or was acked in another region. That need not be saved, since
// it follows from the log or the replicated state. It reports whether early acks still wait for their entries.
func (c *Cursor) onEntryAppended(e *Entry) (expects bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.DuplicateOf != nil && !c.readCompacted && duplicateCopyOf(e).shareAcks(c.earlyAcks, c.acks) {
		c.markDirty()
	}
	if delivered := e.Kind == Message || e.Kind == DuplicateCopy && c.readCompacted; !delivered || c.earlyAcks.Has(e.Origin, e.Sequence) {
		c.acks.Ack(e.Index)
		if c.replicated != nil {
			c.replicated.CursorChanged()
		}
	} else if remaining := c.earlyAcks.Remaining(e.Origin, e.Sequence); remaining != nil {
		c.acks.AckPart(e.Index, remaining)
	}
	if e.Sequence >= c.lastEarlyAcks.Of(e.Origin) {
		delete(c.earlyAcks.sets, e.Origin)
	}
	return !c.earlyAcks.Empty()
}

// ResetAcks replaces the cursor's acks of numbered entries, even with fewer. Local entries stay as they are. It is to
// be called from the change that is passed to SetReplicated.
func (c *Cursor) ResetAcks(acked SequenceSet) {
	c.lockWithLog()
	v := c.log.Sequences.view()
	c.earlyAcks = SequenceSet{}
	c.unlockWithLog()
	// Entries that arrive from here on are not acked until ApplyRemoteAcks says so.
	var due SequenceSet
	for origin, trimmed := range v.through(v.first).All() {
		due.put(origin, acks.Of(acked.of(origin).Unacked(int64(trimmed)+1, int64(v.forOrigin(origin).mark)+1)))
	}
	indexes := v.toIndexes(due, v.first)

	c.lockWithLog()
	indexes.Unack(c.undelivered())
	c.acks.Unack(indexes.Bitmap(c.log.chain.first))
	c.unlockWithLog()
	c.ApplyRemoteAcks(acked)
}

// HasBacklogBesides reports whether the cursor has any message to deliver that is not of the given origin.
func (c *Cursor) HasBacklogBesides(besides Origin) bool {
	c.lockWithLog()
	v, acked := c.log.Sequences.view(), c.acks.Clone()
	c.unlockWithLog()
	acked.AckBelow(v.first)
	acked.Union(v.toIndexes(SequencesThrough(MarkOf(besides, math.MaxInt64-1)), acked.Floor()))
	return acked.Floor() < v.end
}

// MessagesAckedAhead returns the indexes of the messages that a replicated subscription has wholly acked beyond its floor.
func (c *Cursor) MessagesAckedAhead() *roaring64.Bitmap {
	l := c.log
	c.lockWithLog()
	defer c.unlockWithLog()
	if c.replicated == nil || c.acks.Holes() == 0 {
		return roaring64.New()
	}
	from := max(c.acks.Floor(), l.chain.first)
	acked := indexRange(from, l.chain.end)
	acked.AndNot(c.acks.Unacked(from, l.chain.end))
	acked.AndNot(c.undelivered())
	return acked
}

// StartPosition returns the position from which other regions are to start the subscription. It is that of the floor,
// but Through goes only as far as the cursor was moved or the log trimmed. The floor also passes placeholders, and
// those stand for messages which other regions have yet to deliver.
func (c *Cursor) StartPosition() GlobalPosition {
	c.mu.Lock()
	floor, skipped := c.acks.Floor(), c.skippedThrough
	c.mu.Unlock()
	p, released := c.log.Sequences.GlobalPositionOf(floor), c.log.Sequences.TrimmedThrough()
	for origin, through := range p.Through.All() {
		p.Through.Set(origin, min(through, max(skipped.Of(origin), released.Of(origin))))
	}
	return p
}
