package storage

import (
	"math"
	"slices"
	"testing"
)

func TestALogKeepsWhatAPeerKeeps(t *testing.T) {
	s, l := tenLedgers(t, quickTiming)
	origin := l.Origin()
	hear := func(h RetentionReport) {
		l.Replication.SetPeer("east", Peer{Incarnation: 1, Marks: MarkOf(origin, 100), RetentionReport: &h})
	}
	open := func() {
		l.Replication.SetPeers([]string{"east"})
		l.Trimmer.SetRetention(Retention{})
	}
	newCursor(t, l, "sub").AckThrough(74)
	hear(RetentionReport{Unneeded: MarkOf(origin, 25)})
	open()
	wantFirst(t, l, 20, "with a peer that is done with 25")
	if h := l.Trimmer.RetentionReport(); h.Unneeded.Of(origin) != 70 || !slices.Equal(h.Missing, []Span{{origin, 1, 20}}) {
		t.Fatalf("it tells %+v", h)
	}

	// The peer may trim on that word, so it holds for the next owner too.
	crash(l)
	l = openLog(t, s)
	open()
	wantFirst(t, l, 20, "after a crash")
	late, sub := newCursor(t, l, "late"), l.Cursors()[1]
	sub.AckThrough(74)
	must(t, sub.Seek(t.Context(), 0))
	reader, err := l.NewCursor(t.Context(), "reader", 0, false)
	must(t, err)
	if late.Floor() != 70 || sub.Floor() != 70 || reader.Floor() != 20 {
		t.Errorf("a new subscription starts at %d, a seek goes to %d, and a reader starts at %d", late.Floor(), sub.Floor(), reader.Floor())
	}
	must(t, reader.Delete(t.Context()))

	l.Replication.SkipBelow(30)
	wantFirst(t, l, 30, "once a policy has dropped 30")
	ledger := l.Stats().Ledgers[0].Ledger
	s.evictor.Evict(t.Context(), func(id int64) bool { return id == ledger }, math.MaxInt64)
	wantFirst(t, l, 40, "once a disk is nearly full")
	hear(RetentionReport{Independent: true})
	wantFirst(t, l, 70, "with a peer that has a retention of its own")
}

func TestSurvivorsOfCompactionAreNeverUnneeded(t *testing.T) {
	_, l := tenLedgers(t, quickTiming)
	compact(t, l, func(index int64) bool { return index%10 == 5 })
	l.Replication.SetPeer("east", Peer{Incarnation: 1, Marks: l.Sequences.Marks(), RetentionReport: &RetentionReport{}})
	l.Replication.SetPeers([]string{"east"})
	l.Trimmer.SetRetention(Retention{})
	wantFirst(t, l, 0, "with a peer that keeps all")
	c, err := l.Compacted().NewCursor(t.Context(), "sub", 0, true)
	must(t, err)
	if c.Floor() != 5 || l.Trimmer.RetentionReport().Unneeded.Of(l.Origin()) != 100 {
		t.Errorf("a subscription starts at %d, and the log tells %+v", c.Floor(), l.Trimmer.RetentionReport())
	}
}

func TestOriginListsOutlastACrash(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l, origin := openLog(t, s), Origin{Region: "east", Incarnation: math.MaxUint64}
	must(t, l.Replication.SetOriginLists(t.Context(), OriginLists{origin: {"east", "west"}}))
	crash(l)
	l = openLog(t, s)
	if !l.Replication.ShouldReplicate("west", origin) || l.Replication.ShouldReplicate("north", origin) || !l.Replication.ShouldReplicate("north", Origin{Region: "east", Incarnation: 1}) {
		t.Errorf("the next owner goes by %v", l.Replication.OriginLists())
	}
}
