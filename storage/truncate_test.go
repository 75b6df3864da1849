package storage

import "testing"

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
