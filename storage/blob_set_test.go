package storage

import (
	"errors"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
)

func TestABlobSetLeavesNoLedgerBehind(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), startService(t, Options{}, defaultTiming)
	write := func(text string) PendingBlob {
		d, err := s.WriteBlob(ctx, []byte(text), nil, Placement{})
		must(t, err)
		return d
	}
	save := func(before BlobSet, d PendingBlob) (BlobSet, error) {
		return s.SaveBlobSet(ctx, before, []byte("{}"), []int64{d.Ledger()}, []PendingBlob{d})
	}
	wantLedgers := func(count int) {
		t.Helper()
		if ledgers := ledgersOf(t, s); len(ledgers) != count {
			t.Fatalf("got %+v, want %d ledgers", ledgers, count)
		}
	}
	winner, loser := write("winner"), write("loser")
	set, err := save(BlobSet{Name: "s"}, winner)
	must(t, err)
	if _, err := save(BlobSet{Name: "s"}, loser); !errors.Is(err, cluster.ErrConflict) {
		t.Fatalf("saving over another's change: %v", err)
	}

	// A writer that lost the reply to its save discards a pending blob that is in the set.
	s.DiscardBlob(ctx, winner)
	must(t, s.SweepBlobSets(ctx, time.Now()))
	wantLedgers(2)
	must(t, s.SweepBlobSets(ctx, time.Now().Add(2*pendingBlobTTL)))
	wantLedgers(1)
	if _, err := save(set, loser); !errors.Is(err, cluster.ErrConflict) {
		t.Fatalf("saving a blob that was swept: %v", err)
	}
	if blob, err := s.ReadBlob(ctx, winner.Ledger()); string(blob) != "winner" {
		t.Fatalf("got %q, %v", blob, err)
	}

	_, err = s.SaveBlobSet(ctx, set, nil, nil, nil)
	must(t, err)
	wantLedgers(0)
}
