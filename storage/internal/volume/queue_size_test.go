package volume

import (
	"errors"
	"testing"
)

func TestTheQueueTakesNoMoreThanItsSizeButAnyOneBatch(t *testing.T) {
	s, err := Open(Options{Dir: t.TempDir(), QueueSize: 1 << 10})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	first, second := make(chan error, 1), make(chan error, 1)
	entries := [][]byte{make([]byte, 2<<10)}
	s.writeMu.Lock() // a disk that lags
	s.Append(Batch{Ledger: 1, Entries: entries}, func(err error) { first <- err })
	s.Append(Batch{Ledger: 1, First: 1, Entries: entries}, func(err error) { second <- err })
	refusal := <-second
	s.writeMu.Unlock()
	if err := <-first; err != nil || !errors.Is(refusal, ErrBusy) {
		t.Errorf("the first batch got %v, and the second %v", err, refusal)
	}
}
