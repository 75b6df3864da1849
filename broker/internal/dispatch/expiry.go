package dispatch

import (
	"math"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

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
	if s.closed || below <= s.cursor.Floor() {
		return
	}
	before := s.cursor.Floor() + s.cursor.Holes()
	s.cursor.Drop(below)
	s.dropped[cause].Add(time.Now(), s.cursor.Floor()+s.cursor.Holes()-before, 0)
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
	return s.cursor.NextUnacked(s.expiry.below)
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
	if from := max(s.expiry.below, s.cursor.Floor()); from < below {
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
		s.cursor.DropEach(int64(indexes.Next()))
	}
	s.dropped[Expired].Add(time.Now(), int64(expired.GetCardinality()), 0)
	s.reconcile()
}
