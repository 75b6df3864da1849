package storage

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

func (b *bookies) restartWithCopies(i, copies int) {
	b.closeStorage(i)
	b.opts.Copies = copies
	b.openStorage(i)
}

func TestLedgersGetMoreCopiesWhenOneNodeIsSetToKeepMore(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "")
	for i := range b.services {
		b.restartWithCopies(i, 1)
	}
	s := b.services[0]
	wanted := func(copies int) {
		regiontest.Eventually(t, "the first node follows the others", func() bool {
			return s.bookieWatcher.WantedCopies(ledger.Ledger{}) == copies
		})
	}
	wanted(1)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 500)
	cursor.Ack(7)
	syncCursor(t, cursor)
	// A state of this size is kept in a closed ledger, as a large snapshot is.
	state := bytes.Repeat([]byte("state"), smallState)
	must(t, l.Tombstones.Save(t.Context(), state))

	b.restartWithCopies(2, 3)
	wanted(3)
	if s.Shortfall(t.Context()).TooFewMembers == 0 || !b.underReplicated(0) {
		t.Errorf("with one copy of three, the ledgers are %+v", ledgersOf(t, s))
	}

	stop := s.ExtendLedgers(func(context.Context, names.Topic) (Placement, bool, error) { return Placement{}, true, nil })
	defer stop()
	b.awaitRepair(0)
	stop()
	if slices.ContainsFunc(ledgersOf(t, s), func(info LedgerInfo) bool { return len(info.Members) != 3 }) {
		t.Errorf("the ledgers are %+v", ledgersOf(t, s))
	}
	crash(l)
	b.stop(0)
	l = openLog(t, b.services[1])
	wantFilled(t, l, 500)
	if !l.Cursors()[0].Acked(7) || !bytes.Equal(l.Tombstones.Get(), state) {
		t.Error("the ack or the saved state is gone")
	}
}
