package rules

import (
	"math"
	"testing"
)

func TestHugeRetentionDoesNotWrapAroundToASmallOne(t *testing.T) {
	for megabytes, want := range map[int64]int64{-1: -1, 0: 0, 3: 3 << 20, 1 << 44: -1, math.MaxInt64: -1} {
		if got := scale(megabytes, 1<<20); got != want {
			t.Errorf("%d MB: got %d, want %d", megabytes, got, want)
		}
	}
}
