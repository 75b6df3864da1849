package storage

import (
	"maps"
	"testing"
)

func TestRedeliveryCountsOutliveACrashUntilTheyAreForgotten(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	fill(t, l, 5)
	c := newCursor(t, l, "s")
	reopen := func(want map[int64]uint32) {
		t.Helper()
		syncCursor(t, c)
		crash(l)
		l = openLog(t, s)
		c = l.Cursors()[0]
		if !maps.Equal(c.Redeliveries(), want) {
			t.Fatalf("the counts are %v, want %v", c.Redeliveries(), want)
		}
	}
	for count := range uint32(3) {
		c.SetRedeliveries(1, count+1)
		c.SetRedeliveries(2+int64(count), 1)
		syncCursor(t, c)
	}
	c.Ack(3)
	reopen(map[int64]uint32{1: 3, 2: 1, 4: 1})

	c.SetRedeliveries(2, 2)
	syncCursor(t, c)
	c.ForgetRedeliveries()
	c.SetRedeliveries(0, 1)
	reopen(map[int64]uint32{0: 1})
}
