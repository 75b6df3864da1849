package storage

import (
	"reflect"
	"testing"

	"pgregory.net/rapid"
)

func TestMessageNumbersKeepACheckpointAtOrBeforeTheFirstEntry(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var x, decoded messageNumbers
		var index int64
		before := map[int64]int64{}
		for range rapid.IntRange(1, 50).Draw(t, "entries") {
			before[index] = x.total
			x.add(&Entry{Index: index, Count: rapid.Int32Range(1, 9).Draw(t, "count")})
			index += rapid.Int64Range(1, checkpointEntries).Draw(t, "step")
		}
		first := rapid.Int64Range(0, index).Draw(t, "first")
		x.forget(first)
		for i, c := range x.checkpoints {
			if c.messages != before[c.entry] || (c.entry <= first) != (i == 0) {
				t.Fatalf("with %d first, the checkpoints are %v", first, x.checkpoints)
			}
		}
		if err := decoded.decode(x.encode()); err != nil || !reflect.DeepEqual(decoded, x) {
			t.Fatalf("%v was read as %v, %v", x, decoded, err)
		}
	})
}
