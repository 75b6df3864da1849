package storage

import (
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// tenLedgers returns a log of 100 entries, in closed ledgers of ten.
func tenLedgers(t *testing.T, timing timing) (*Service, *Log) {
	t.Helper()
	s := startService(t, Options{}, timing)
	for range 10 {
		l := openLog(t, s)
		fill(t, l, 10)
		must(t, l.Close(t.Context()))
	}
	return s, openLog(t, s)
}

func wantFirst(t *testing.T, l *Log, want int64, why string) {
	t.Helper()
	if first := housekeepNow(t, l); first != want {
		t.Fatalf("%s: the log starts at %d, want %d", why, first, want)
	}
}

func TestTrimmingWaitsForCursorsAndPeers(t *testing.T) {
	s, l := tenLedgers(t, quickTiming)
	fast, slow := newCursor(t, l, "fast"), newCursor(t, l, "slow")
	fast.AckThrough(99)
	slow.AckThrough(44)
	slow.Ack(46, 47, 48, 49)
	wantFirst(t, l, 0, "before it knows its policies")
	l.Trimmer.SetRetention(Retention{})
	wantFirst(t, l, 0, "before it knows its peers")
	l.Replication.SetPeers([]string{"east", "west"})
	l.Replication.SetPeer("east", Peer{Marks: MarkOf(l.Origin(), 100)})
	wantFirst(t, l, 0, "with a peer that has not reported")
	l.Replication.SetPeer("west", Peer{Marks: MarkOf(l.Origin(), 29)})
	wantFirst(t, l, 20, "with a peer at 29")
	if after := l.Replication.ReadStartAfter(l.Origin(), 30); after != 30 {
		t.Errorf("the entries above 30 start at %d", after)
	}

	crash(l)
	l = openLog(t, s)
	l.Replication.SetPeers([]string{"east"})
	l.Trimmer.SetRetention(Retention{})
	for _, c := range l.Cursors() {
		c.AckThrough(44)
	}
	wantFirst(t, l, 40, "with a hole at 45")
	for _, c := range l.Cursors() {
		c.AckThrough(99)
	}
	regiontest.Eventually(t, "the log trims itself", func() bool { return l.Stats().Size == 0 })

	crash(l)
	l = openLog(t, s)
	fill(t, l, 1)
	if e := readAll(t, l); len(e) != 1 || e[0].Index != 100 || e[0].Sequence != 101 {
		t.Errorf("after all was trimmed, the log goes on with %+v", e)
	}
}

func TestRetention(t *testing.T) {
	_, l := tenLedgers(t, quickTiming)
	ledgerSize := l.Stats().Ledgers[0].Bytes
	l.Replication.SetPeers(nil)
	newCursor(t, l, "sub").AckThrough(89)
	for _, step := range []struct {
		retention Retention
		first     int64
	}{
		{Retention{Time: -1, Size: -1}, 0},
		{Retention{Time: time.Hour, Size: -1}, 0},
		{Retention{Time: time.Hour, Size: 5*ledgerSize + 1}, 30},
		{Retention{Time: -1, Size: 2 * ledgerSize}, 70},
		{Retention{Time: time.Nanosecond, Size: -1}, 90},
	} {
		l.Trimmer.SetRetention(step.retention)
		wantFirst(t, l, step.first, "under retention")
	}
}

func TestUnsubscribedLogKeepsEntriesForLateConsumers(t *testing.T) {
	timing := quickTiming
	timing.unsubscribedRetention = time.Hour
	_, l := tenLedgers(t, timing)
	l.Replication.SetPeers(nil)
	l.Trimmer.SetRetention(Retention{Unset: true})
	wantFirst(t, l, 0, "with no subscription")

	reader, err := l.NewCursor(t.Context(), "reader", 35, false)
	must(t, err)
	newCursor(t, l, "sub").AckThrough(99)
	wantFirst(t, l, 30, "with a reader at 35")
	l.Trimmer.Hold("test", 59)
	must(t, reader.Delete(t.Context()))
	wantFirst(t, l, 50, "with a hold at 59")
	l.Trimmer.Hold("other", 75)
	l.Trimmer.Hold("test", 100)
	wantFirst(t, l, 70, "with another hold at 75")
	l.Trimmer.Hold("other", 100)
	wantFirst(t, l, 100, "with everything acked")
}

func TestTrickleDoesNotKeepAckedEntries(t *testing.T) {
	timing := quickTiming
	timing.trimDelay = 500 * time.Millisecond
	l := openLog(t, startService(t, Options{}, timing))
	cursor := newCursor(t, l, "sub")
	l.Replication.SetPeers(nil)
	l.Trimmer.SetRetention(Retention{})
	fill(t, l, 5000)
	regiontest.Eventually(t, "the bulk is trimmed", func() bool {
		_, end := l.Bounds()
		cursor.AckThrough(end - 1)
		fill(t, l, 1) // so that the newest is never acked
		first, _ := l.Bounds()
		return first >= 5000
	})
}

func TestDrainedLedgerIsClosedAndDeleted(t *testing.T) {
	timing := quickTiming
	timing.trimDelay = 10 * time.Millisecond
	s := startService(t, Options{}, timing)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	l.Replication.SetPeers(nil)
	l.Trimmer.SetRetention(Retention{})
	fill(t, l, 10)
	cursor.AckThrough(9)
	regiontest.Eventually(t, "the ledger is gone", func() bool { return len(l.Stats().Ledgers) == 0 })
}
