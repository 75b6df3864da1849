package badgerfile

import (
	"log/slog"
	"path/filepath"
	"testing"
)

// The first instance stands for one whose Close has timed out, and may end at any moment.
func TestAnotherInstancesMappingsAreLeftAlone(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(err)
	logger := slog.New(slog.DiscardHandler)
	written, err := Open(dir, false, logger)
	must(err)
	txn := written.NewTransactionAt(0, true)
	must(txn.Set(make([]byte, KeySize), make([]byte, MinValueSize)))
	must(txn.CommitAt(1, nil))
	must(written.Close())

	for _, want := range []int{1, 0} {
		db, err := Open(dir, true, logger)
		must(err)
		t.Cleanup(func() { must(db.Close()) })
		if len(db.finished) != want {
			t.Fatalf("it would advise on %d mappings, want %d", len(db.finished), want)
		}
	}
}
