package storage

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// stallingStore holds up one commit, until the test says whether it is to fail.
type stallingStore struct {
	Metadata
	wanted  atomic.Pointer[func(cluster.Record) bool]
	stalled chan struct{}
	outcome chan error
}

func startWithStallingStore(t *testing.T, opts Options) (*Service, *stallingStore) {
	opts.Node, opts.Dir = regiontest.Node(t), t.TempDir()
	store := &stallingStore{Metadata: opts.Node.Store(), stalled: make(chan struct{}, 1), outcome: make(chan error)}
	opts.Metadata = store
	return startService(t, opts, quickTiming), store
}

// stallNext chooses the next commit that puts such a record.
func (s *stallingStore) stallNext(wanted func(cluster.Record) bool) { s.wanted.Store(&wanted) }

func (s *stallingStore) Commit(ctx context.Context, change cluster.Change) (int64, error) {
	if wanted := s.wanted.Load(); wanted != nil && slices.ContainsFunc(change.Puts, *wanted) && s.wanted.CompareAndSwap(wanted, nil) {
		s.stalled <- struct{}{}
		select {
		case err := <-s.outcome:
			if err != nil {
				return 0, err
			}
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
	return s.Metadata.Commit(ctx, change)
}

func TestAppendsWaitForALedgersEndToBeOnRecord(t *testing.T) {
	t.Parallel()
	for name, failure := range map[string]error{"it is recorded": nil, "the commit fails": errors.New("the store is away")} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, store := startWithStallingStore(t, Options{LedgerSize: 1})
			l := openLog(t, s)
			store.stallNext(func(r cluster.Record) bool { return strings.Contains(string(r.Value), `"sealed":true`) })
			fill(t, l, 1)
			<-store.stalled

			outcome := make(chan error, 1)
			l.NewAppender().Append(message(1), func(_ Position, err error) { outcome <- err })
			if ledgers := ledgersOf(t, s); len(ledgers) != 1 || len(outcome) > 0 {
				t.Fatalf("while the first ledger's end is not on record, there are %d ledgers and %d outcomes", len(ledgers), len(outcome))
			}
			store.outcome <- failure
			if err := <-outcome; (err == nil) != (failure == nil) {
				t.Fatalf("the append's outcome is %v", err)
			}

			crash(l)
			want := 2
			if failure != nil {
				want = 1
			}
			if entries := readAll(t, openLog(t, s)); len(entries) != want {
				t.Errorf("the next owner finds %d entries, not %d", len(entries), want)
			}
		})
	}
}

// startNearlyFull returns a log whose first ledger one more message fills, once it has made the next.
func startNearlyFull(t *testing.T) (*Service, *stallingStore, *Log) {
	s, store := startWithStallingStore(t, Options{LedgerSize: 1000})
	l := openLog(t, s)
	must(t, l.NewAppender().AppendAndWait(t.Context(), Entry{Count: 1, Data: make([]byte, 900)}))
	regiontest.Eventually(t, "the next ledger is made", func() bool { return len(ledgersOf(t, s)) == 2 })
	wantNoOrphans(t, s)
	return s, store, l
}

func wantNoOrphans(t *testing.T, s *Service) {
	t.Helper()
	if o, err := s.Orphans(t.Context()); err != nil || len(o.Unreferenced)+len(o.Dangling) > 0 {
		t.Fatalf("the orphans are %+v: %v", o, err)
	}
}

func TestALedgerMadeAheadIsWrittenAtOnceAndConfirmedOnceItIsInTheChain(t *testing.T) {
	t.Parallel()
	for name, failure := range map[string]error{"it is recorded": nil, "the commit fails": errors.New("the store is away")} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, store, l := startNearlyFull(t)
			store.stallNext(func(r cluster.Record) bool { return strings.Contains(string(r.Value), `"sealed":true`) })
			fill(t, l, 1)
			<-store.stalled

			outcome := make(chan error, 1)
			l.NewAppender().Append(message(2), func(_ Position, err error) { outcome <- err })
			regiontest.Eventually(t, "the next ledger has synced the entry", func() bool { return ledgersOf(t, s)[1].Entries == 1 })
			if _, end := l.Bounds(); end != 2 || len(outcome) > 0 {
				t.Fatalf("while the ledger is not in the chain, there are %d entries and %d outcomes", end, len(outcome))
			}
			store.outcome <- failure
			if err := <-outcome; (err == nil) != (failure == nil) {
				t.Fatalf("the append's outcome is %v", err)
			}

			crash(l)
			wantEntries, wantLedgers := 3, 2
			if failure != nil {
				wantEntries, wantLedgers = 2, 1
			}
			if entries, ledgers := readAll(t, openLog(t, s)), ledgersOf(t, s); len(entries) != wantEntries || len(ledgers) != wantLedgers {
				t.Errorf("the next owner finds %d entries in %d ledgers, not %d in %d", len(entries), len(ledgers), wantEntries, wantLedgers)
			}
			wantNoOrphans(t, s)
		})
	}
}

func TestALedgerMadeAheadGoesIfItIsNotUsed(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		end     func(*Log) error
		ledgers int
	}{
		"the log is closed":  {func(l *Log) error { return l.Close(t.Context()) }, 1},
		"the log is deleted": {func(l *Log) error { return l.Delete(t.Context()) }, 0},
		"it is deleted after a crash": {func(l *Log) error {
			crash(l)
			return l.service.DeleteLog(t.Context(), testLog, cluster.Guard{}, func(DeletedLogInfo) error { return nil })
		}, 0},
		"higher ids are wanted": {func(l *Log) error {
			l.SkipLedgerNumbers(LedgerNumberAt(time.Now().Add(time.Hour)))
			return nil
		}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, _, l := startNearlyFull(t)
			must(t, c.end(l))
			regiontest.Eventually(t, "the ledger is gone", func() bool { return len(ledgersOf(t, s)) == c.ledgers })
			wantNoOrphans(t, s)
		})
	}
}

func TestAPlacementHoldsForALedgerThatWasBeingMadeWhenItWasSet(t *testing.T) {
	t.Parallel()
	s, store := startWithStallingStore(t, Options{})
	l := openLog(t, s)
	store.stallNext(func(r cluster.Record) bool { return strings.HasPrefix(r.Key, l.records.partKey(segmentPart)) })
	l.NewAppender().Append(message(0), func(Position, error) {})
	<-store.stalled

	l.SetPlacement(Placement{Policy: "elsewhere", Bookies: func(string) bool { return false }})
	outcome := make(chan error, 1)
	l.NewAppender().Append(message(1), func(_ Position, err error) { outcome <- err })
	store.outcome <- nil
	if err := <-outcome; err == nil {
		t.Error("an entry was stored on a bookie that its placement bars")
	}
	wantNoOrphans(t, s)
}

func TestASeekThatIsBeingSavedOutlastsItsCaller(t *testing.T) {
	t.Parallel()
	s, store := startWithStallingStore(t, Options{})
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 10)

	store.stallNext(func(r cluster.Record) bool { return r.Key == l.records.partKey(cursor.stateLog.part) })
	ctx, hangUp := context.WithCancel(t.Context())
	sought := make(chan error, 1)
	go func() { sought <- cursor.Seek(ctx, 7) }()
	<-store.stalled
	hangUp()
	store.outcome <- nil
	must(t, <-sought)

	crash(l)
	if floor := openLog(t, s).Cursors()[0].Floor(); floor != 7 {
		t.Errorf("the next owner finds the cursor at %d", floor)
	}
}

func TestAWriteThatWaitedForADeletionDoesNotBringTheLogBack(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	// Delete stops the log's tasks only after this, so one that waits for the metadata gets its turn in between.
	must(t, l.records.delete(t.Context()))
	if err := l.Properties.Set(t.Context(), "late", "write"); err == nil {
		t.Error("a deleted log has taken a property")
	}
	if exists, err := s.HasLog(t.Context(), testLog); err != nil || exists {
		t.Errorf("the log exists: %v, %v", exists, err)
	}
}
