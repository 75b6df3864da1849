package storage

import (
	"context"
	"fmt"
	"testing"
)

func TestDeletingALogOfAnySizeLeavesNothing(t *testing.T) {
	t.Parallel()
	s, ctx := startService(t, Options{}, quickTiming), t.Context()
	for _, cursors := range []int{0, 2 * partsPerChange} {
		l := openLog(t, s)
		fill(t, l, 3)
		for i := range cursors {
			_, err := l.NewCursor(ctx, fmt.Sprint(i), 0, true)
			must(t, err)
		}
		must(t, l.CloseOrDelete(ctx, func(ctx context.Context) bool {
			entries, err := l.Read(ctx, 0, 10, 1<<20)
			return err == nil && len(entries) == 3
		}))
		parts, err := s.store.List(ctx, partsPrefix)
		must(t, err)
		if exists, _ := s.HasLog(ctx, testLog); exists || len(parts) > 0 || len(ledgersOf(t, s)) > 0 {
			t.Errorf("with %d cursors, the head is left: %v, with %d parts and ledgers %v", cursors, exists, len(parts), ledgersOf(t, s))
		}
	}
}
