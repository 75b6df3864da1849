package storage

import (
	"cmp"
	"math/rand/v2"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestCountingPassesOverNotesAndAcks(t *testing.T) {
	t.Parallel()
	l := openLog(t, startService(t, Options{}, defaultTiming))
	const size = 150
	entries, random := make([]Entry, size), rand.New(rand.NewPCG(1, 2))
	for i := range entries {
		entries[i] = message(int64(i))
		if random.IntN(3) == 0 {
			entries[i].Kind = ControlEntry
		}
	}
	must(t, cmp.Or(appendAll(l, entries...)...))
	rapid.Check(t, func(t *rapid.T) {
		c, err := l.NewCursor(t.Context(), "c", 0, false)
		must(t, err)
		defer func() { must(t, c.Delete(t.Context())) }()
		c.Ack(rapid.SliceOf(rapid.Int64Range(0, size-1)).Draw(t, "acks")...)
		from, n := rapid.Int64Range(0, size).Draw(t, "from"), rapid.Int64Range(1, size).Draw(t, "n")
		agrees := func(start, step int64, counts func(int64) bool, got int64, found bool) {
			left := n
			for i := start; 0 <= i && i < size; i += step {
				if counts(i) {
					left--
					if left == 0 && (!found || got != i) {
						t.Fatalf("got %d, %v, want %d", got, found, i)
					}
				}
			}
			if left > 0 && found {
				t.Fatalf("got %d, want none", got)
			}
		}
		isMessage := func(i int64) bool { return entries[i].Kind == Message }
		got, found := l.NthMessage(from, n)
		agrees(from, 1, isMessage, got, found)
		got, found = l.NthMessage(from, -n)
		agrees(from-1, -1, isMessage, got, found)
		got, found = c.NthUnacked(n)
		agrees(0, 1, func(i int64) bool { return !c.Acked(i) }, got, found)
	})
}

func TestNonPersistentLogLosesWhatTheCacheDrops(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{CacheSize: 64 << 10}, defaultTiming)
	l, err := s.OpenLog(t.Context(), testLog, LogOptions{Create: true, NonPersistent: true})
	must(t, err)
	defer func() { must(t, l.Close(t.Context())) }()
	c, err := l.NewCursor(t.Context(), "c", 0, false)
	must(t, err)
	fill(t, l, 1000)
	if first, end := l.Bounds(); first == 0 || end != 1000 || c.Floor() < first {
		t.Errorf("it holds %d to %d, with a cursor at %d", first, end, c.Floor())
	}
	s.cache.evict(time.Now().Add(cacheTTL))
	if left, err := l.Read(t.Context(), 0, 10, 1<<20); err != nil || len(left) > 0 || c.Backlog() > 0 || len(ledgersOf(t, s)) > 0 {
		t.Errorf("%d entries are left, with a backlog of %d: %v", len(left), c.Backlog(), err)
	}
}
