package storage

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestCursorOfAnySizeSurvives(t *testing.T) {
	const entries = 60_000
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, entries)

	// Random masks do not compress, so this is far more than the metadata store would take.
	random := rand.New(rand.NewPCG(1, 2))
	masks := make([][]uint64, entries)
	for i := range masks {
		if i%3 == 1 {
			cursor.Ack(int64(i))
		} else {
			masks[i] = []uint64{random.Uint64(), random.Uint64(), random.Uint64(), random.Uint64(), random.Uint64(), random.Uint64() | 1}
			cursor.AckPart(int64(i), masks[i])
		}
		if i%5000 == 0 {
			syncCursor(t, cursor)
		}
	}
	syncCursor(t, cursor)

	for _, stop := range []func(){
		func() { crash(l) },
		func() {
			cursor.AckPart(0, masks[0]) // so that closing has to write it all again
			must(t, l.Close(t.Context()))
		},
	} {
		stop()
		l = openLog(t, s)
		cursor = l.Cursors()[0]
		for i, mask := range masks {
			if cursor.Acked(int64(i)) != (mask == nil) || !slices.Equal(cursor.Remaining(int64(i)), mask) {
				t.Fatalf("entry %d: acked %v, remaining %x, want %x", i, cursor.Acked(int64(i)), cursor.Remaining(int64(i)), mask)
			}
		}
	}
}

func TestAcksAreSavedWithoutBeingAskedTo(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 5)
	cursor.Ack(0, 3, 99)
	regiontest.Eventually(t, "the acks are saved", func() bool {
		cursor.mu.Lock()
		defer cursor.mu.Unlock()
		return !cursor.saveScheduled
	})
	crash(l)
	if c := openLog(t, s).Cursors()[0]; c.Floor() != 1 || c.Holes() != 1 {
		t.Errorf("floor %d with %d holes, want 1 with 1", c.Floor(), c.Holes())
	}
}

func TestOnlyDurableCursorsOutliveTheLog(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	newCursor(t, l, "kept/with a slash")
	gone := newCursor(t, l, "gone")
	if _, err := l.NewCursor(t.Context(), "gone", 0, false); !errors.Is(err, ErrCursorExists) {
		t.Errorf("a second cursor of the same name: %v", err)
	}
	_, err := l.NewCursor(t.Context(), "reader", 0, false)
	must(t, err)
	fill(t, l, 2)
	gone.Ack(1)
	syncCursor(t, gone)
	must(t, gone.Delete(t.Context()))
	gone.Ack(0)
	must(t, l.Close(t.Context()))

	if cursors := openLog(t, s).Cursors(); len(cursors) != 1 || cursors[0].Name() != "kept/with a slash" || len(ledgersOf(t, s)) != 1 {
		t.Errorf("there are %d cursors and %d ledgers, want one of each", len(cursors), len(ledgersOf(t, s)))
	}
}

func TestIdleLogClosesItsLedgers(t *testing.T) {
	timing := quickTiming
	timing.ledgerIdle, timing.cursorIdle = 20*time.Millisecond, 20*time.Millisecond
	s := startService(t, Options{}, timing)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 3)
	cursor.Ack(1)
	syncCursor(t, cursor)
	regiontest.Eventually(t, "no ledger is open", func() bool {
		return !slices.ContainsFunc(ledgersOf(t, s), func(info LedgerInfo) bool { return info.State != "CLOSED" })
	})
	fill(t, l, 1)
	crash(l)
	if c := openLog(t, s).Cursors()[0]; c.Backlog() != 3 || !c.Acked(1) {
		t.Errorf("the backlog is %d, want 3", c.Backlog())
	}
}
