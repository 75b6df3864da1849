package storage

import (
	"bytes"
	"slices"
	"testing"
)

// draft starts a compaction of the whole log, and adds the entries that keep wants.
func draft(t *testing.T, l *Log, keep func(index int64) bool) (*Compaction, []Entry) {
	t.Helper()
	c, err := l.Compactor.NewCompaction()
	must(t, err)
	_, end := l.Bounds()
	kept := slices.DeleteFunc(readView(t, l.Compacted()), func(e Entry) bool { return !keep(e.Index) })
	must(t, c.Begin(t.Context(), end, map[string]string{"component": "compacted-ledger"}))
	for i := range kept {
		must(t, c.Add(t.Context(), &kept[i]))
	}
	return c, kept
}

func compact(t *testing.T, l *Log, keep func(index int64) bool) []Entry {
	t.Helper()
	c, kept := draft(t, l, keep)
	defer c.Close()
	must(t, c.Commit(t.Context()))
	return kept
}

func readView(t *testing.T, v CompactedView) (all []Entry) {
	t.Helper()
	for next, end := v.Bounds(); next < end; next = v.Next(all[len(all)-1].Index + 1) {
		run, err := v.Read(t.Context(), next, 1000, 1<<20)
		must(t, err)
		all = append(all, run...)
	}
	return all
}

func expectView(t *testing.T, v CompactedView, want []Entry) {
	t.Helper()
	got := readView(t, v)
	if !slices.EqualFunc(got, want, func(a, b Entry) bool {
		return a.Index == b.Index && a.Position == b.Position && bytes.Equal(a.Data, b.Data)
	}) {
		t.Fatalf("the view has %d entries, which are not the %d that it should", len(got), len(want))
	}
	for _, e := range want {
		if index, match := v.IndexOf(e.Position); index != e.Index || match != Exact || v.PositionOf(index) != e.Position {
			t.Fatalf("entry %d at %v is found at %d (%v)", e.Index, e.Position, index, match)
		}
	}
}

func compactedLedgers(t *testing.T, s *Service) int {
	return len(slices.DeleteFunc(ledgersOf(t, s), func(l LedgerInfo) bool { return l.Metadata["component"] != "compacted-ledger" }))
}

func keepNothing(l *Log) {
	l.Replication.SetPeers(nil)
	l.Trimmer.SetRetention(Retention{})
}

func TestSurvivorsOutliveTheirLedgersAndACrash(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{LedgerSize: 64 << 10}, quickTiming)
	l := openLog(t, s)
	l.Compactor.KeepUncompacted(true)
	keepNothing(l)
	// So many, and so scattered, that the directory does not fit in the record.
	for range 10 {
		fill(t, l, 1500)
	}
	if first := housekeepNow(t, l); first != 0 {
		t.Fatalf("%d entries were trimmed before they were compacted", first)
	}
	kept := compact(t, l, func(index int64) bool { return index%3 == 1 })
	if housekeepNow(t, l) == 0 || l.chain.compacted.Load().Pieces == 0 {
		t.Fatal("nothing was trimmed, or the directory is small")
	}
	expectView(t, l.Compacted(), kept)
	cursor, err := l.Compacted().NewCursor(t.Context(), "sub", 0, true)
	must(t, err)
	cursor.AckThrough(1)
	syncCursor(t, cursor)

	draft(t, l, func(int64) bool { return false })
	if n := compactedLedgers(t, s); n != 2 {
		t.Fatalf("there are %d compacted ledgers during a compaction", n)
	}
	crash(l)
	l = openLog(t, s)
	expectView(t, l.Compacted(), kept)
	if n, floor := compactedLedgers(t, s), l.Cursors()[0].Floor(); n != 1 || floor != 2 {
		t.Fatalf("after a crash there are %d compacted ledgers, and the cursor is at %d", n, floor)
	}

	unfinished, _ := draft(t, l, func(int64) bool { return false })
	must(t, l.Delete(t.Context()))
	if unfinished.Commit(t.Context()) == nil {
		t.Fatal("a deleted log was compacted")
	}
	unfinished.Close()
	if left := ledgersOf(t, s); len(left) > 0 {
		t.Fatalf("the log has left %v", left)
	}
}

func TestAViewKeepsItsHorizon(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	fill(t, l, 4)
	compact(t, l, func(index int64) bool { return index != 0 })
	early := l.Compacted()
	fill(t, l, 2)
	all := readAll(t, l)
	// As if entry 4 were a tombstone for entry 1, which a reader of the early view may have had.
	kept := compact(t, l, func(index int64) bool { return index == 2 || index == 3 })
	expectView(t, early, all[2:])
	expectView(t, l.Compacted(), kept)
	if last, _ := l.Compacted().LastMessage(); last != 3 || compactedLedgers(t, s) != 1 {
		t.Fatalf("the last message is %d, and there are %d compacted ledgers", last, compactedLedgers(t, s))
	}

	abandoned, _ := draft(t, l, func(int64) bool { return true })
	abandoned.Close()
	must(t, l.Compactor.Drop())
	expectView(t, early, all)
	if n := compactedLedgers(t, s); n != 0 {
		t.Fatalf("%d compacted ledgers are left", n)
	}
}
