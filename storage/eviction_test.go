package storage

import (
	"math"
	"testing"
	"time"
)

func unsubscribedLog(t *testing.T) (*Service, *Log) {
	timing := quickTiming
	timing.unsubscribedRetention = time.Hour
	s, l := tenLedgers(t, timing)
	l.Replication.SetPeers(nil)
	l.Trimmer.SetRetention(Retention{Unset: true})
	return s, l
}

func TestEvictionTakesOnlyWhatNobodyHasAClaimOn(t *testing.T) {
	s, l := unsubscribedLog(t)
	evictAll := func(want int64, why string) {
		t.Helper()
		s.evictor.Evict(t.Context(), func(int64) bool { return true }, math.MaxInt64)
		wantFirst(t, l, want, why)
	}
	s.evictor.Evict(t.Context(), func(int64) bool { return false }, math.MaxInt64)
	wantFirst(t, l, 0, "for a bookie that holds none of it")

	l.Trimmer.SetRetention(Retention{Time: time.Hour, Size: -1})
	evictAll(0, "under a retention policy")
	l.Trimmer.SetRetention(Retention{Unset: true})

	subscription := newCursor(t, l, "sub")
	evictAll(0, "with a subscription")
	must(t, subscription.Delete(t.Context()))
	wantFirst(t, l, 0, "once its last subscription is removed")

	l.Replication.SetPeers([]string{"east"})
	l.Replication.SetPeer("east", Peer{Marks: MarkOf(l.Origin(), 25)})
	evictAll(20, "with a peer at 25")
	l.Replication.SetPeers(nil)

	reader, err := l.NewCursor(t.Context(), "reader", 45, false)
	must(t, err)
	evictAll(40, "with a reader at 45")
	must(t, reader.Delete(t.Context()))
	wantFirst(t, l, 40, "once the eviction is over")

	l.Trimmer.SetRetention(Retention{})
	wantFirst(t, l, 100, "under a retention of 0")
	must(t, l.Close(t.Context()))
	if evictions := openLog(t, s).Trimmer.Evictions(); evictions.Entries != 40 || evictions.Bytes == 0 || evictions.Last == 0 {
		t.Errorf("the next owner counts %+v, want 40 entries", evictions)
	}
}

func TestUnsubscribedEntriesExpireWithoutCountingAsEvicted(t *testing.T) {
	_, l := unsubscribedLog(t)
	later := time.Now().Add(time.Hour)
	if !l.Trimmer.AwaitsSubscription(time.Now()) || l.Trimmer.AwaitsSubscription(later) {
		t.Error("the log does not wait for a subscription for just an hour")
	}
	wantFirst(t, l, 0, "within the hour")
	l.housekeeping.Lock()
	defer l.housekeeping.Unlock()
	must(t, l.Trimmer.trim(t.Context(), later))
	if first, _ := l.Bounds(); first != 100 || l.Trimmer.Evictions() != (Evictions{}) {
		t.Errorf("after an hour the log starts at %d, and counts %+v", first, l.Trimmer.Evictions())
	}
}
