package storage

import (
	"math"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// The times of delayed entries are part of a log's summary. So they outlive a
// crash with no write of their own, and nobody reads the backlog to find them.

const (
	// deliveryTimeRetention is how long a retained entry's time is kept once it has passed and every cursor has acked it.
	deliveryTimeRetention = 24 * time.Hour
	// replayPerDelayed is how much further the log may get ahead of its snapshot for
	// each delayed entry in that. It keeps the writing of snapshots to a fixed share of all writes.
	replayPerDelayed = 16
)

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

// KeepUnacked removes the acked entries from a set.
func (c *Cursor) KeepUnacked(indexes *roaring64.Bitmap) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.acks.KeepUnacked(indexes)
}

// FirstDueAfter returns the first entry in [from, end) whose Due is after a time, or else end.
func (l *Log) FirstDueAfter(from, end, after int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.schedule.First(max(from, l.chain.first), end, after)
}

// forgetDue drops the times that nobody will ask for. l.mu is held.
func (l *Log) forgetDue(now time.Time) {
	floor := l.chain.end
	for _, c := range l.cursors {
		floor = min(floor, c.Floor())
	}
	l.summary.schedule.Forget(l.chain.first, math.MaxInt64)
	l.summary.schedule.Forget(floor, now.Add(-deliveryTimeRetention).UnixMilli())
}
