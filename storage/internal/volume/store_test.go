package volume

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

func TestReadKeepsToItsLimits(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 300)
	f.write(1, 310, 320)
	for _, c := range []struct {
		first, end     int64
		maxBytes, want int
	}{
		{0, 300, 1 << 20, 300},
		{120, 140, 1 << 20, 20},
		{5, 300, 2999, 2},
		{5, 300, 0, 1},
		{295, 320, 1 << 20, 5},
	} {
		entries, err := f.Read(1, c.first, c.end, c.maxBytes)
		if err != nil || len(entries) != c.want {
			t.Errorf("%+v: got %d entries, %v", c, len(entries), err)
		}
	}
	f.wantUnreadable(1, 305, ErrAbsent)
	f.wantUnreadable(2, 0, ErrAbsent)
}

func TestBatchesOfAnyShapeSurviveARestart(t *testing.T) {
	f := closedFixture(t, t.TempDir(), 0)
	f.capacity = 16 << 30
	f.size = func(ledger, _ int64) int { return []int{0, 7, 200 << 10, 5 << 20}[ledger] }
	f.open()
	ends := []int64{5000, 5000, 50, 14} // the last crosses into a second value log
	for ledger, end := range ends {
		f.write(int64(ledger), 0, end)
	}
	f.must(f.send(Batch{Ledger: 1, First: 5000, Confirmed: Point{5000, 35000}}))
	if len(f.paths("00000001/*.vlog")) != 2 || f.active.valueLog.Number != 2 {
		t.Fatalf("the writer is at value log %d of %v", f.active.valueLog.Number, f.paths("*/*.vlog"))
	}
	f.crash()
	f.open()
	for ledger, end := range ends {
		f.wantContents(int64(ledger), false, Range{0, end})
		f.wantEntries(int64(ledger), 0, end)
	}
	if got := f.Contents(1).Confirmed; got != (Point{5000, 35000}) {
		t.Errorf("confirmed %v", got)
	}
}

// Prefilling overwrites whatever lies past the end that the store computes, so that must be exact.
func TestValueLogEndsWhereExpected(t *testing.T) {
	f := newFixture(t, 0)
	const overhead = packHeaderSize + lengthSize
	for i, size := range []int{overhead, 1<<7 - 1, 1 << 7, 1<<14 - 1, 1 << 14, 1<<21 - 1, 1 << 21} {
		f.must(f.send(Batch{First: int64(i), Entries: [][]byte{make([]byte, size-overhead)}}))
	}
	// The same pack twice in one commit, as two recoverers may send it.
	f.writeMu.Lock()
	for range 4 { // the committer may take the first alone
		f.Append(f.batch(1, 0, 10), func(error) {})
	}
	f.writeMu.Unlock()
	f.must(f.barrier())

	expected := f.active.valueLog
	f.close()
	info, err := os.Stat(expected.File.Name())
	f.must(err)
	if info.Size() != expected.End {
		t.Errorf("the value log ends at %d, not %d", info.Size(), expected.End)
	}
}

func TestQueuedBatchesShareACommitAndCompleteInOrder(t *testing.T) {
	f := newFixture(t, 0)
	var order []int64
	f.writeMu.Lock()
	for i := range int64(1000) {
		f.Append(f.batch(i%4, i/4, i/4+1), func(err error) {
			if err == nil {
				order = append(order, i)
			}
		})
	}
	f.writeMu.Unlock()
	f.must(f.barrier())
	if len(order) != 1000 || !slices.IsSorted(order) {
		t.Errorf("completed %v", order)
	}
	if f.active.commits > 2 {
		t.Errorf("took %d commits", f.active.commits)
	}
	f.wantEntries(3, 0, 250)
}

func TestCompletionMayUseTheStore(t *testing.T) {
	f := newFixture(t, 0)
	done := make(chan error, 1)
	f.Append(f.batch(1, 0, 1), func(first error) {
		_, read := f.Read(1, 0, 1, 0)
		f.Append(f.batch(1, 1, 2), func(second error) { done <- errors.Join(first, read, second) })
	})
	f.must(<-done)
}

func TestQueueIsBounded(t *testing.T) {
	f := newFixture(t, 0)
	f.leave(0) // so that the accepted batches need not be written
	entry := make([]byte, 50<<20)
	results := make(chan error, 6)
	f.writeMu.Lock()
	for i := range int64(6) {
		f.Append(Batch{Ledger: 1, First: i, Entries: [][]byte{entry}}, func(err error) { results <- err })
	}
	refusal := <-results
	f.writeMu.Unlock()
	f.wantError(refusal, ErrBusy)
	f.must(f.barrier())
	if queued := f.queued.Load(); queued != 0 || len(results) != 5 {
		t.Errorf("%d bytes are queued and %d batches complete", queued, len(results))
	}
}

func TestBadBatchesAreRefused(t *testing.T) {
	f := newFixture(t, 0)
	for want, b := range map[string]Batch{
		"out of range":   {Ledger: 1, First: -1},
		"over the limit": {Ledger: 1, Entries: [][]byte{make([]byte, maxEntrySize+1)}},
	} {
		if err := f.send(b); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	f.write(1, 0, 1)
}

func TestCloseCompletesBatchesAndSeals(t *testing.T) {
	f := newFixture(t, 0)
	var completed int64
	for i := range int64(100) {
		f.Append(f.batch(1, i, i+1), func(err error) {
			if err == nil {
				completed++
			}
		})
	}
	f.close()
	if completed != 100 || len(f.paths("*.seal")) != 1 || len(f.paths("*/*.mem")) != 0 {
		t.Errorf("%d batches completed, leaving %v", completed, f.paths("*/*"))
	}
	f.wantError(f.send(f.batch(1, 100, 101)), ErrClosed)
	f.wantError(f.barrier(), ErrClosed)
	f.wantError(f.Writable(), ErrClosed)
	f.wantUnreadable(1, 0, ErrClosed)
	f.open()
	f.wantEntries(1, 0, 100)
}

func TestFolderInUseIsRefused(t *testing.T) {
	f := newFixture(t, 0)
	if _, err := Open(f.opts); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Errorf("got %v", err)
	}
}

func TestVolumeThatCannotBeMadeDoesNotEndWriting(t *testing.T) {
	f := newFixture(t, 0)
	f.must(os.WriteFile(filepath.Join(f.opts.Dir, "00000001"), nil, 0o600))
	f.wantError(f.send(f.batch(1, 0, 1)), ErrFailed)
	f.write(1, 0, 1)
}

func TestReadsGoOnWhileVolumesAreSealedAndCopied(t *testing.T) {
	f := newFixture(t, 256<<10)
	f.write(1, 0, 20)
	stop := make(chan struct{})
	var readers sync.WaitGroup
	repeat := func(work func() error) {
		readers.Go(func() {
			for {
				select {
				case <-stop:
					return
				default:
				}
				if err := work(); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	repeat(func() error { _, err := f.Read(1, 10, 20, 1<<20); return err })
	repeat(func() error { return f.Scrub(t.Context()) })
	for ledger := range int64(10) {
		f.write(100+ledger, 0, 300)
		f.Drop(100 + ledger)
		f.settle()
	}
	close(stop)
	readers.Wait()
	f.wantContents(1, false, Range{0, 20})
}

func TestMetricsCanBeRegisteredAgainAfterClose(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	f := closedFixture(t, t.TempDir(), 0)
	f.opts.Metrics = registry
	f.open()
	f.write(1, 0, 10)
	f.reopen()
	families, err := registry.Gather()
	f.must(err)
	live := 0.0
	for _, family := range families {
		if family.GetName() == "geminga_volume_live_bytes" {
			live = family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	if want := float64(packHeaderSize + 10*1004); live != want {
		t.Errorf("live bytes: got %v, want %v", live, want)
	}
}
