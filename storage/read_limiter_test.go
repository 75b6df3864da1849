package storage

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestReadsOfLargeEntriesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, large := newReadLimiter(8<<20), &Segment{}
		large.Entries, large.Bytes = 10, 50<<20
		leave, err := gate.acquire(t.Context(), large, 1<<20)
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := gate.acquire(ctx, large, 1<<20); err == nil {
			t.Fatal("two reads of 5 MiB were let into 8")
		}
		leave()
		if _, err := gate.acquire(t.Context(), large, 64<<20); err != nil {
			t.Fatal(err)
		}
	})
}
