package storage

import (
	"testing"
	"time"
)

func TestAPeersReportIsSavedOnlyOnceItHasStayedBehind(t *testing.T) {
	timing := quickTiming
	timing.peerStall = time.Hour
	l := openLog(t, startService(t, Options{}, timing))
	l.Replication.SetPeers([]string{"east"})
	far, now := Origin{Region: "far", Incarnation: 1}, time.Now()
	want := func(saved bool, after time.Duration, when string) {
		t.Helper()
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.Replication.wantsSaving(now.Add(after), false) != saved {
			t.Errorf("%s, saving is due: %v", when, !saved)
		}
	}
	wantOutcomes(t, appendAll(l, Entry{Origin: far, Sequence: 1, Count: 1}), nil)
	l.Replication.SetPeer("east", Peer{Incarnation: 1, Marks: MarkOf(far, 1)})
	want(false, 100*time.Hour, "while the peer has everything")

	wantOutcomes(t, appendAll(l, Entry{Origin: far, Sequence: 2, Count: 1}), nil)
	want(false, 0, "as an entry comes after a long pause")
	want(false, 2*time.Hour, "while the peer is yet to be asked about another region's entry")
	want(true, 5*time.Hour, "once that is overdue")

	wantOutcomes(t, appendAll(l, Entry{Count: 1}), nil)
	want(true, 2*time.Hour, "when it has long lacked an entry of this region")
}
