package storage

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

func TestOrphansAreFoundAndBusyLogsAreNone(t *testing.T) {
	s, l := tenLedgers(t, quickTiming)
	ctx, stop := context.WithCancel(t.Context())
	var busy sync.WaitGroup
	l.Trimmer.SetRetention(Retention{})
	cursor := newCursor(t, l, "c")
	busy.Go(func() {
		for n := int64(0); ctx.Err() == nil; n++ {
			appendAll(l, message(n), message(n), message(n), message(n))
			_, end := l.Bounds()
			cursor.AckRange(0, end)
		}
	})
	for range 50 {
		if o, err := s.Orphans(t.Context()); err != nil || len(o.Unreferenced)+len(o.Dangling)+len(o.Silent) > 0 {
			t.Errorf("a sound log: %+v, %v", o, err)
		}
	}
	stop()
	busy.Wait()
	fill(t, l, 1)
	must(t, l.Close(t.Context()))

	unreferenced, err := s.ledgers.Prepare(t.Context(), nil, ledger.Placement{}, false)
	must(t, err)
	_, end := l.Bounds()
	change, dangling := unreferenced.Save(), l.PositionOf(end-1).Ledger
	change.Deletes = []string{ledger.Key(dangling)}
	s.ledgers.Close() // so that the bookie does not hear of it, and keeps the data
	_, err = s.node.Store().Commit(t.Context(), change)
	must(t, err)
	o, err := s.Orphans(t.Context())
	must(t, err)
	isDangling := func(at LedgerAt) bool { return at.Ledger == dangling }
	if !slices.Equal(o.Unreferenced, []int64{unreferenced.ID}) || len(o.Dangling) != 1 || !isDangling(o.Dangling[0]) || !slices.ContainsFunc(o.Stray, isDangling) {
		t.Errorf("got %+v, want %d unreferenced, and %d dangling and stray", o, unreferenced.ID, dangling)
	}
}

func TestCopiesTellMissingFromDamaged(t *testing.T) {
	record := ledger.Ledger{State: ledger.Closed, Entries: 10}
	copies := []ledger.Copy{{Account: volume.Account{Intact: []volume.Range{{End: 2}, {First: 8, End: 12}}, Damaged: []volume.Range{{First: 2, End: 5}}}}}
	d := detailOf(record, record.Extent(copies), copies)
	if c := d.Copies[0]; !d.UnderReplicated || c.Entries != 4 || !slices.Equal(c.Damaged, []EntryRange{{2, 4}}) || !slices.Equal(c.Missing, []EntryRange{{5, 7}}) {
		t.Errorf("got %+v", d)
	}
}
