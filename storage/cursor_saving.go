package storage

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// saveDelay lets acks gather when nobody waits for them. A crash forgets at
// most this much of them, and their messages are delivered again.
const saveDelay = 100 * time.Millisecond

// Sync calls done once every ack so far is durable, perhaps before it returns. done must not block.
func (c *Cursor) Sync(done func(error)) {
	c.mu.Lock()
	unsaved := c.unsaved || c.inFlight
	if unsaved {
		c.startSaving()
	}
	busy := c.saveScheduled
	if busy {
		c.waiters = append(c.waiters, done)
	}
	c.mu.Unlock()
	switch {
	case busy:
		tasks.Signal(c.saveNow)
	case unsaved:
		done(errClosed)
	default:
		done(nil)
	}
}

// markDirty schedules a save of the acks. c.mu is held.
func (c *Cursor) markDirty() {
	if !c.Durable() || c.deleted {
		return
	}
	c.unsaved = true
	c.log.scanHandle.MarkActive()
	c.startSaving()
}

func (c *Cursor) startSaving() {
	if c.saveNow == nil {
		c.saveNow = make(chan struct{}, 1)
	}
	if !c.saveScheduled {
		c.saveScheduled = c.log.tasks.Go(c.saveLoop)
	}
}

func (c *Cursor) saveLoop(ctx context.Context) {
	for more := true; more; {
		tasks.AwaitAtMost(ctx, c.saveNow, saveDelay)
		c.mu.Lock()
		waiters := c.waiters
		c.waiters = nil
		c.mu.Unlock()

		err := c.save(ctx)
		for _, done := range waiters {
			done(err)
		}
		if pause := c.inlinePause(); pause > 0 {
			tasks.Sleep(ctx, pause)
		}

		c.mu.Lock()
		more = len(c.waiters) > 0 || (c.unsaved && ctx.Err() == nil)
		c.saveScheduled = more
		c.mu.Unlock()
	}
}

func (c *Cursor) save(ctx context.Context) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	unsaved, forgotten := c.unsaved, c.redeliveries.forgotten
	c.mu.Unlock()
	if !unsaved {
		return nil
	}
	if c.attributesUnsaved() && c.stateLog.writer == nil {
		return c.saveWhole(ctx, (*stateLog).checkpointAndClose) // no ack need follow
	}
	if c.stateLog.takesChanges() && !forgotten && !c.attributesUnsaved() {
		if changes, floor := c.encodeState(false); c.stateLog.appendChanges(ctx, changes) == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.savedAt, c.savedFloor = time.Now(), floor
			return nil
		}
	}
	return c.saveWhole(ctx, (*stateLog).checkpoint)
}

// checkpointAndClose saves the acks whole, and leaves no ledger open.
func (c *Cursor) checkpointAndClose(ctx context.Context) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	done := c.writer == nil && !c.unsaved
	c.mu.Unlock()
	if done {
		return nil
	}
	return c.saveWhole(ctx, (*stateLog).checkpointAndClose)
}

// changeAndSave makes a change under c.saving, and saves the cursor whole. Were ctx to cut the wait short, the change
// would come later, for instance under a consumer that had attached meanwhile.
func (c *Cursor) changeAndSave(ctx context.Context, change func()) error {
	return c.log.runTask(context.WithoutCancel(ctx), func(ctx context.Context) error {
		c.saving.Lock()
		defer c.saving.Unlock()
		change()
		return c.saveWhole(ctx, (*stateLog).checkpointAndClose)
	})
}

// saveWhole writes all the acks in the given way. c.saving is held.
func (c *Cursor) saveWhole(ctx context.Context, write func(*stateLog, context.Context, []byte) error) error {
	if !c.Durable() || c.deleted {
		return nil
	}
	c.stateLog.attributes = c.attributes.Load()
	whole, floor := c.encodeState(true)
	err := write(c.stateLog, ctx, whole)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.inFlight, c.writer, c.savedAt = false, c.stateLog.writer, time.Now()
	if err != nil {
		c.markDirty()
		return err
	}
	c.savedFloor = floor
	return nil
}

// markDeleted stops the cursor from saving anything more, and reports whether it was still in use.
func (c *Cursor) markDeleted() bool {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	inUse := !c.deleted
	c.deleted, c.unsaved, c.writer = true, false, nil
	return inUse
}

// shouldCloseLedger reports whether the cursor's open ledger is idle, or on bookies that it should leave.
func (c *Cursor) shouldCloseLedger(now time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.writer != nil && (now.Sub(c.savedAt) > c.log.service.timing.cursorIdle || c.log.shouldLeave(c.writer.Writer))
}

// firstNeeded returns the first index that the cursor keeps from being trimmed. A replicated cursor keeps its entries
// until their acks are saved: after a crash they are acked again, and an ack can be translated to a sequence number
// only while its entry is in the log.
func (c *Cursor) firstNeeded() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.replicated != nil && (c.saveScheduled || c.unsaved || c.inFlight) {
		return min(c.savedFloor, c.acks.Floor())
	}
	return c.acks.Floor()
}

// encodeState returns the cursor's next write, and the floor in it. c.saving is held.
//
//	size, acks | skipped-through marks | list of the replicated state's records, each with its size | redelivery counts, if any
//	| if it is read compacted: an empty list unless there are counts, u8 1
func (c *Cursor) encodeState(whole bool) (data []byte, floor int64) {
	if c.replicated != nil {
		c.replicated.Lock()
		defer c.replicated.Unlock()
	}
	c.mu.Lock()
	var records [][]byte
	if whole {
		data, records, c.inFlight = c.acks.Whole(), c.savedState, true
	} else {
		data = c.acks.Changes()
	}
	counts := c.redeliveries.append(nil, whole)
	if c.readCompacted {
		if len(counts) == 0 {
			counts = stored.AppendInt(counts, 0)
		}
		counts = append(counts, 1)
	}
	data = c.skippedThrough.append(stored.AppendBytes(nil, data))
	floor = c.acks.Floor()
	c.unsaved = c.redeliveries.forgotten || c.Durable() && c.stateLog.attributes != c.attributes.Load()
	c.mu.Unlock()
	// The replicated state is encoded second, so it has every ack that is written for the cursor.
	if c.replicated != nil {
		records = [][]byte{c.replicated.Encode(whole)}
	}
	data = stored.AppendList(data, records, stored.AppendBytes)
	return append(data, counts...), floor
}

// replay takes in what encodeState returned.
func (c *Cursor) replay(whole bool, data []byte) error {
	if whole {
		c.acks, c.savedState = acks.From(0), nil
	}
	fields := stored.Read(data)
	err := c.acks.Merge(fields.Bytes())
	c.skippedThrough, c.savedFloor = readMarks(&fields), c.acks.Floor()
	c.savedState = append(c.savedState, stored.ReadList(&fields, fields.Bytes)...)
	c.redeliveries.replay(whole, &fields)
	c.readCompacted = len(fields.Rest()) > 0 && fields.Bool()
	if err := cmp.Or(err, fields.Err()); err != nil {
		return fmt.Errorf("its acks are damaged: %w", err)
	}
	return nil
}

// inlineRate is how many bytes of a large state a cursor that has no ledger may write to the metadata store in a second.
const inlineRate = 128 << 10

// inlinePause returns how long the cursor's next save must wait. While it can get no ledger each
// save writes all its acks, and the metadata store keeps every version until it is compacted.
func (c *Cursor) inlinePause() time.Duration {
	c.saving.Lock()
	defer c.saving.Unlock()
	size := len(c.stateLog.record.Inline)
	if size <= smallState {
		return 0
	}
	return time.Duration(size) * time.Second / inlineRate
}

// redeliveries has how often each unacked entry has been sent again. It is saved at the end of a cursor's
// writes, where a node of version 1 does not look. The cursor's mu guards it.
type redeliveries struct {
	counts map[int64]uint32
	raised map[int64]uint32 // since the last write
	// forgotten says that a whole write is due, since changes can only raise a count.
	forgotten bool
}

// append encodes all counts, or those that were raised, as a list of: index, less the one before it | count.
func (r *redeliveries) append(dst []byte, whole bool) []byte {
	counts := r.raised
	r.raised = nil
	if whole {
		counts, r.forgotten = r.counts, false
	}
	if len(counts) == 0 {
		return dst
	}
	dst = stored.AppendInt(dst, int64(len(counts)))
	var last int64
	for _, index := range slices.Sorted(maps.Keys(counts)) {
		dst, last = stored.AppendInts(dst, index-last, int64(counts[index])), index
	}
	return dst
}

// replay takes in the rest of a write.
func (r *redeliveries) replay(whole bool, fields *stored.Fields) {
	if whole {
		r.counts = nil
	}
	if len(fields.Rest()) == 0 {
		return
	}
	var index int64
	for range fields.Count() {
		index += fields.Int()
		raise(&r.counts, index, uint32(fields.Uint()))
	}
}

// Redeliveries returns the counts of the unacked entries that have one, by index.
func (c *Cursor) Redeliveries() map[int64]uint32 {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.redeliveries.counts, func(index int64, _ uint32) bool { return c.acks.Acked(index) })
	return maps.Clone(c.redeliveries.counts)
}

// SetRedeliveries raises an entry's count, which is saved as an ack is. Zero says that the entry is acked.
func (c *Cursor) SetRedeliveries(index int64, count uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &c.redeliveries
	if count == 0 {
		delete(r.counts, index)
		if len(r.counts) == 0 {
			r.counts = nil // a map never shrinks
		}
		return
	}
	raise(&r.counts, index, count)
	if c.Durable() {
		raise(&r.raised, index, count)
		c.markDirty()
	}
}

func raise(counts *map[int64]uint32, index int64, count uint32) {
	setKey(counts, index, max((*counts)[index], count))
}

// ForgetRedeliveries sets every count to zero, as a seek does.
func (c *Cursor) ForgetRedeliveries() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.redeliveries.counts) > 0 {
		c.redeliveries = redeliveries{forgotten: true}
		c.markDirty()
	}
}
