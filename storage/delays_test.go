package storage

import (
	"cmp"
	"math"
	"slices"
	"testing"
)

func TestDueTimesOutliveACrashInTheSnapshotAndAfterIt(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	c := newCursor(t, l, "c")
	due := func(at int64) Entry { return Entry{Count: 1, Due: at, Data: []byte("later")} }
	must(t, cmp.Or(appendAll(l, due(300), message(1), due(100), due(400))...))
	housekeepNow(t, l)
	must(t, cmp.Or(appendAll(l, due(200), message(5))...))
	c.Ack(3)
	syncCursor(t, c)
	crash(l)

	c = openLog(t, s).Cursors()[0]
	if got := c.Due(0, 6, 100, math.MaxInt64).ToArray(); !slices.Equal(got, []uint64{0, 4}) || c.NextDue(0) != 100 {
		t.Errorf("%v are due after 100, and the first at %d", got, c.NextDue(0))
	}
}
