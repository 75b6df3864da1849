package storage

import (
	"sync"
	"testing"
)

func TestWhatWasTruncatedGoesEvenIfTheLogIsOpenedAgainFirst(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	l.Trimmer.SetRetention(Retention{Time: -1, Size: -1})
	newCursor(t, l, "holds")
	fill(t, l, 10)
	must(t, l.Truncate(t.Context(), 10))
	wantFirst(t, l, 0, "the cursor needs them")

	crash(l)
	l = openLog(t, s)
	l.Trimmer.SetRetention(Retention{Time: -1, Size: -1})
	l.Replication.SetPeers(nil)
	must(t, l.Cursors()[0].Delete(t.Context()))
	wantFirst(t, l, 10, "they were truncated, whatever the retention")
}

func TestTruncationsAtOnceKeepTheHighest(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	fill(t, l, 16)
	var truncating sync.WaitGroup
	for below := range int64(16) {
		truncating.Go(func() {
			if err := l.Truncate(t.Context(), 16-below); err != nil {
				t.Error(err)
			}
		})
	}
	truncating.Wait()
	must(t, l.Close(t.Context()))
	if below := openLog(t, s).Trimmer.Truncated(); below != 16 {
		t.Errorf("the next owner has it truncated below %d, want 16", below)
	}
}
