package dispatch

import (
	"math"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// Schedule knows when a subscription's delayed entries are due, in Unix
// milliseconds, without reading them. A *storage.Cursor is one.
type Schedule interface {
	// Due returns the unacked entries in [from, end) whose time is in (after, until], or nil.
	Due(from, end, after, until int64) *roaring64.Bitmap
	// NextDue returns the first time after the given one at which an entry may be due.
	NextDue(after int64) int64
	// KeepUnacked removes the acked entries from a set.
	KeepUnacked(*roaring64.Bitmap)
}

// delayedEntries are the entries that a Shared or Key_Shared subscription holds back
// until their time. The times stay in the log's schedule, so an entry costs a
// subscription about a bit, and nothing here needs saving.
type delayedEntries struct {
	waiting roaring64.Bitmap // unacked, below known, and due after clock
	known   int64
	clock   int64
	nextDue int64 // nothing in waiting is due sooner
}

// delaying reports whether entries are held back. Until a consumer says otherwise they are taken to
// be, so that a subscription that has just been loaded does not show them as a backlog that is due.
func (c *core) delaying() bool { return c.mode.IsShared() || !c.modeKnown }

// updateDelayed releases the delayed entries that are due by now, and finds the new ones up to end. No entry beyond
// that end may be sent.
func (c *core) updateDelayed(now, end int64) {
	d := &c.delayed
	if c.schedule == nil || !c.delaying() {
		return
	}
	if c.ignoreDelays {
		c.releaseDelayed(d.waiting.Clone())
		d.known = 0
		return
	}
	if now >= d.nextDue && !d.waiting.IsEmpty() {
		c.releaseDelayed(c.schedule.Due(0, d.known, d.clock, now))
		d.nextDue = c.schedule.NextDue(now)
	}
	d.clock = max(d.clock, now)
	if end <= d.known {
		return
	}
	if fresh := c.schedule.Due(max(d.known, c.next), end, d.clock, math.MaxInt64); fresh != nil {
		d.waiting.Or(fresh)
		d.nextDue = c.schedule.NextDue(d.clock)
	}
	d.known = end
}

// delayRestored holds back the current entry if it is a new one that is not yet due, and reports whether it did.
// updateDelayed misses such an entry if it was lost, since the schedule has its time only once it is restored.
func (c *core) delayRestored(index, due int64) bool {
	d := &c.delayed
	if due <= d.clock || index != c.next || index >= d.known || c.schedule == nil || !c.delaying() || c.ignoreDelays {
		return false
	}
	if c.schedule.Due(index, index+1, d.clock, math.MaxInt64) == nil {
		return false
	}
	d.waiting.Add(uint64(index))
	d.nextDue = c.schedule.NextDue(d.clock)
	return true
}

func (c *core) releaseDelayed(entries *roaring64.Bitmap) {
	if entries == nil || entries.IsEmpty() {
		return
	}
	entries.And(&c.delayed.waiting)
	c.delayed.waiting.AndNot(entries)
	entries.RemoveRange(uint64(c.next), math.MaxInt64) // their turn is yet to come
	c.replay.Or(entries)
}

// longestSleep bounds how late a step of the wall clock can make a delivery.
const longestSleep = time.Minute

// delayTimer wakes a subscription when a delayed entry is due. It is set only while
// there is such an entry and a consumer to take it.
type delayTimer struct {
	timer     *time.Timer
	at        int64 // when it is set for, or zero
	lastFired int64
	tick      time.Duration // the least time between two firings
}

func (t *delayTimer) stop() {
	if t.at != 0 {
		t.timer.Stop()
		t.at = 0
	}
}

// resetDelayTimer sets the timer for the next delayed entry. It follows updateDelayed. s.mu is held.
func (s *Subscription) resetDelayTimer() {
	t, d := &s.delayTimer, &s.core.delayed
	if d.waiting.IsEmpty() {
		t.stop()
		return
	}
	at := max(d.nextDue, t.lastFired+t.tick.Milliseconds())
	if at == t.at {
		return
	}
	t.at = at
	sleep := time.Duration(min(at-time.Now().UnixMilli(), longestSleep.Milliseconds())) * time.Millisecond
	if t.timer == nil {
		t.timer = time.AfterFunc(sleep, s.onDelayTimer)
	} else {
		t.timer.Reset(sleep)
	}
}

func (s *Subscription) onDelayTimer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now := time.Now().UnixMilli(); now >= s.delayTimer.at {
		s.delayTimer.lastFired = now
	}
	s.delayTimer.stop()
	s.wakePump()
}

// Cause is the policy that drops entries from a subscription.
type Cause int

const (
	// Expired entries have outlived their time to live.
	Expired Cause = iota
	// Evicted entries were beyond a backlog quota.
	Evicted
)

// Drop takes the entries below an index off the backlog, and counts those that were not acked.
func (s *Subscription) Drop(below int64, cause Cause) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || below <= s.Cursor.Floor() {
		return
	}
	before := s.Cursor.Floor() + s.Cursor.Holes()
	s.Cursor.Drop(below)
	s.dropped[cause].Add(time.Now(), s.Cursor.Floor()+s.Cursor.Holes()-before, 0)
	s.reconcile()
}

// expiryProgress is how far ExpireFromDue has come, so that each call looks only at what is new.
type expiryProgress struct {
	below  int64 // the unacked entries before this one are all delayed
	cutoff int64 // and due at or after this time
}

// ExpiryScanEnd returns the index up to which the backlog holds only entries that ExpireFromDue has spared.
func (s *Subscription) ExpiryScanEnd() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Cursor.NextUnacked(s.expiry.below)
}

// ExpireFromDue is Drop for a time to live that starts when an entry is due. The
// entries below an index were published before cutoff, and those of them that
// are due from cutoff on stay.
func (s *Subscription) ExpireFromDue(below, cutoff int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.core.schedule == nil {
		return
	}
	schedule, expired := s.core.schedule, roaring64.New()
	if from := max(s.expiry.below, s.Cursor.Floor()); from < below {
		expired.AddRange(uint64(from), uint64(below))
		if spared := schedule.Due(from, below, cutoff-1, math.MaxInt64); spared != nil {
			expired.AndNot(spared)
		}
		schedule.KeepUnacked(expired)
	}
	if overdue := schedule.Due(0, s.expiry.below, s.expiry.cutoff-1, cutoff-1); overdue != nil {
		expired.Or(overdue)
	}
	s.expiry = expiryProgress{below: max(below, s.expiry.below), cutoff: cutoff}
	if expired.IsEmpty() {
		return
	}
	for indexes := expired.Iterator(); indexes.HasNext(); {
		s.Cursor.DropEach(int64(indexes.Next()))
	}
	s.dropped[Expired].Add(time.Now(), int64(expired.GetCardinality()), 0)
	s.reconcile()
}
