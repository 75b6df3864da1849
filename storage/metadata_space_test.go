package storage

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
)

func TestCursorWithNoLedgerDoesNotFloodTheMetadataStore(t *testing.T) {
	const entries = 2000
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, entries)
	l.SetPlacement(Placement{Policy: "none", Bookies: func(string) bool { return false }})

	var written, largest atomic.Int64
	began := time.Now()
	stop, err := s.node.Store().Watch(t.Context(), l.records.partKey(cursor.stateLog.part), func(record cluster.Record) {
		written.Add(int64(len(record.Value)))
		largest.Store(max(largest.Load(), int64(len(record.Value))))
	})
	must(t, err)
	defer stop()

	random := rand.New(rand.NewPCG(1, 2))
	masks := make([][]uint64, entries)
	for i := range masks {
		masks[i] = []uint64{random.Uint64(), random.Uint64(), random.Uint64(), random.Uint64() | 1}
		cursor.AckPart(int64(i), masks[i])
	}
	const whole = 4
	for i := range int64(whole) {
		cursor.Ack(i)
		syncCursor(t, cursor)
	}
	// A slow machine only raises the allowance. JSON makes the record a third larger than the state.
	allowed := largest.Load() + int64(1.5*inlineRate*time.Since(began).Seconds())
	if largest.Load() <= smallState || written.Load() > allowed {
		t.Errorf("it wrote %d bytes in records of up to %d, where %d are allowed", written.Load(), largest.Load(), allowed)
	}

	crash(l)
	cursor = openLog(t, s).Cursors()[0]
	for i, mask := range masks {
		if cursor.Acked(int64(i)) != (i < whole) || (i >= whole && !slices.Equal(cursor.Remaining(int64(i)), mask)) {
			t.Fatalf("the acks of entry %d were not kept", i)
		}
	}
}
