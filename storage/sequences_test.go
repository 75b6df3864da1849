package storage

import (
	"testing"

	"pgregory.net/rapid"
)

func TestNumbersAndIndexesLeadToEachOtherWhileAnEntryIsHeld(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		entries, n := drawLog(t)
		end := int64(len(entries))
		first, c := rapid.Int64Range(0, end).Draw(t, "first"), &compactedLedger{}
		for range min(first, 5) {
			c.indexes.Add(uint64(rapid.Int64Range(0, first-1).Draw(t, "survivor")))
		}
		n.forget(first, c)
		var last NumberedEntry
		previous := map[Origin]int64{}
		for _, e := range entries {
			numbered := !e.Local && e.Kind != Gap
			if numbered {
				last = NumberedEntry{e.Origin, e.Sequence, e.Index}
			}
			if got, _ := n.at(e.Index); got != last && (e.Index >= first || numbered && c.indexes.Contains(uint64(e.Index))) {
				t.Fatalf("at index %d is %+v, want %+v", e.Index, got, last)
			}
			if !numbered {
				continue
			}
			at, held := n.forOrigin(e.Origin).locate(e.Sequence, first, end), e.Index >= first || c.indexes.Contains(uint64(e.Index))
			if at.Exact && at.Next != e.Index || held && !at.Exact || at.Previous >= e.Index || e.Index >= first && at.Previous != previous[e.Origin]-1 {
				t.Fatalf("entry %+v is located at %+v", e, at)
			}
			previous[e.Origin] = e.Index + 1
		}
	})
}
