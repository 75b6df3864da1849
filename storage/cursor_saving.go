package storage

import (
	"context"
	"fmt"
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
	busy := c.busy
	if busy {
		c.waiters = append(c.waiters, done)
	}
	c.mu.Unlock()
	switch {
	case busy:
		select {
		case c.hurry <- struct{}{}:
		default:
		}
	case unsaved:
		done(errClosed)
	default:
		done(nil)
	}
}

// changed sees to it that the acks are saved. c.mu is held.
func (c *Cursor) changed() {
	if !c.Durable() || c.deleted {
		return
	}
	c.unsaved = true
	c.log.seat.Stir()
	c.startSaving()
}

func (c *Cursor) startSaving() {
	if !c.busy {
		c.busy = c.log.tasks.Go(c.keepSaving)
	}
}

func (c *Cursor) keepSaving(ctx context.Context) {
	for more := true; more; {
		select {
		case <-c.hurry:
		case <-time.After(saveDelay):
		case <-ctx.Done():
		}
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
		c.busy = more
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
	if c.journal.takesChanges() && !forgotten {
		if changes, floor := c.record(false); c.journal.appendChanges(ctx, changes) == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.savedAt, c.savedFloor = time.Now(), floor
			return nil
		}
	}
	return c.saveWhole(ctx, (*journal).restart)
}

// park saves the acks and leaves no ledger open.
func (c *Cursor) park(ctx context.Context) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	done := c.writer == nil && !c.unsaved
	c.mu.Unlock()
	if done {
		return nil
	}
	return c.saveWhole(ctx, (*journal).park)
}

// saveWhole writes all the acks in the given way. c.saving is held.
func (c *Cursor) saveWhole(ctx context.Context, write func(*journal, context.Context, []byte) error) error {
	c.mu.Lock()
	if !c.Durable() || c.deleted {
		c.mu.Unlock()
		return nil
	}
	c.mu.Unlock()

	whole, floor := c.record(true)
	err := write(c.journal, ctx, whole)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.inFlight, c.writer, c.savedAt = false, c.journal.writer, time.Now()
	if err != nil {
		c.changed()
		return err
	}
	c.savedFloor = floor
	return nil
}

// retire stops the cursor from saving anything more, and reports whether it was still in use.
func (c *Cursor) retire() bool {
	c.saving.Lock()
	defer c.saving.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	inUse := !c.deleted
	c.deleted, c.unsaved, c.writer = true, false, nil
	return inUse
}

// wantsParking reports whether the cursor has an open ledger that it would be better without.
func (c *Cursor) wantsParking(now time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	service := c.log.service
	return c.writer != nil && (now.Sub(c.savedAt) > service.timing.cursorIdle || service.roster.ShouldRoll(c.writer, c.log.placement()))
}

// keeps returns the first index that the cursor holds in the log. An ack can be translated only while its
// entry is there, so one that a crash would have to deliver again must not let that entry go.
func (c *Cursor) keeps() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.companion != nil && (c.busy || c.unsaved || c.inFlight) {
		return min(c.savedFloor, c.acks.Floor())
	}
	return c.acks.Floor()
}

// record returns the cursor's next write, and the floor in it. c.saving is held.
//
//	size, acks | placed marks | list of the companion's records, each with its size | redelivery counts, if any
func (c *Cursor) record(whole bool) (data []byte, floor int64) {
	if c.companion != nil {
		c.companion.Lock()
		defer c.companion.Unlock()
	}
	c.mu.Lock()
	var records [][]byte
	if whole {
		data, records, c.inFlight = c.acks.Whole(), c.records, true
	} else {
		data = c.acks.Changes()
	}
	counts := c.redeliveries.append(nil, whole)
	data, floor, c.unsaved = c.placed.append(stored.AppendBytes(nil, data)), c.acks.Floor(), c.redeliveries.forgotten
	c.mu.Unlock()
	// Being second, the companion has every ack that is written for the cursor.
	if c.companion != nil {
		records = [][]byte{c.companion.Encode(whole)}
	}
	data = stored.AppendInt(data, int64(len(records)))
	for _, record := range records {
		data = stored.AppendBytes(data, record)
	}
	return append(data, counts...), floor
}

// replay takes in what record returned.
func (c *Cursor) replay(whole bool, data []byte) error {
	if whole {
		c.acks, c.records = acks.From(0), nil
	}
	fields := stored.Read(data)
	err := c.acks.Merge(fields.Bytes())
	c.placed, c.savedFloor = readMarks(&fields), c.acks.Floor()
	for range fields.Count() {
		c.records = append(c.records, fields.Bytes())
	}
	c.redeliveries.replay(whole, &fields)
	if err == nil {
		err = fields.Err()
	}
	if err != nil {
		return fmt.Errorf("its acks are damaged: %w", err)
	}
	return nil
}
