package badgerfile

import (
	"log/slog"
	"path/filepath"
	"reflect"
	"syscall"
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

func TestMemoryThatFollowsAnEndedValueLogsMappingIsLeftAlone(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	db, err := Open(t.TempDir(), false, slog.New(slog.DiscardHandler))
	must(err)
	defer func() { must(db.Close()) }()
	l, err := OpenValueLog(db)
	must(err)
	value := make([]byte, valueLogSize/2)
	commit := func(number uint64) {
		txn := db.NewTransactionAt(number-1, true)
		must(txn.Set(make([]byte, KeySize), value))
		must(txn.CommitAt(number, nil))
		must(l.Sync(LoggedSize(len(value)), 0))
	}
	commit(1)

	// It stands for what the kernel puts where the mapping was, once the next commit has ended the file.
	other, err := syscall.Mmap(-1, 0, 2*valueLogSize, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	must(err)
	defer func() { must(syscall.Munmap(other)) }()
	other[valueLogSize] = 1
	start := reflect.ValueOf(other).Pointer()
	l.mappings = []mapping{{start, start + uintptr(len(other))}}
	commit(2)
	must(l.File.Close())
	if l.Number != 2 || other[valueLogSize] != 1 {
		t.Errorf("value log %d is being written, and the other memory holds %d", l.Number, other[valueLogSize])
	}
}
