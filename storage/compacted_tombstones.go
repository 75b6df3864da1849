package storage

import "context"

// Compaction drops a tombstone along with its key. A reader that had the key's value, and was away meanwhile, still
// needs it. So a compacted ledger lists the entries that held one, and that reader gets those from the log.

// Resumed returns the view for a cursor that may have delivered messages before. Besides the survivors, it
// has the entries from which a tombstone was dropped, whole, as long as the log has them.
func (v CompactedView) Resumed(cursor *Cursor) CompactedView {
	v.resumed = cursor
	return v
}

// Compacts reports whether an index is in the part of the view that compaction has been through.
func (v CompactedView) Compacts(index int64) bool {
	_, boundary := v.parts()
	return index < boundary
}

// DroppedTombstone records that an entry, which need not survive, holds a tombstone that does not.
func (c *Compaction) DroppedTombstone(index int64) { c.next.tombstones.Add(uint64(index)) }

// IsThinned reports whether the view has only what compaction has left of an entry.
func (v CompactedView) IsThinned(index int64) bool {
	c, boundary := v.parts()
	return index < boundary && (v.resumed == nil || !c.tombstones.Contains(uint64(index)))
}

// KeptUnsettled records that a tombstone survives because it is not settled. See Settlement.
func (c *Compaction) KeptUnsettled() { c.next.Unsettled++ }

// KeepsUnsettled reports whether the compacted ledger has tombstones that another compaction may drop.
func (l *Log) KeepsUnsettled() bool {
	c := l.compacted.Load()
	return c != nil && c.Unsettled > 0
}

// nextTombstone returns the first index from one on that the view has for its tombstone, or else the boundary.
func (v CompactedView) nextTombstone(c *compactedLedger, from, boundary int64) int64 {
	if v.resumed == nil {
		return boundary
	}
	first, _ := v.log.Bounds()
	indexes := c.tombstones.Iterator()
	indexes.AdvanceIfNeeded(uint64(max(from, first)))
	if !indexes.HasNext() {
		return boundary
	}
	return min(int64(indexes.Next()), boundary)
}

// lastTombstone returns the last such index below one, or -1.
func (v CompactedView) lastTombstone(c *compactedLedger, below int64) int64 {
	if v.resumed == nil || below <= 0 {
		return -1
	}
	n := c.tombstones.Rank(uint64(below - 1))
	if n == 0 {
		return -1
	}
	index, _ := c.tombstones.Select(n - 1)
	if first, _ := v.log.Bounds(); int64(index) < first {
		return -1
	}
	return int64(index)
}

// readTombstones returns the entries from an index that nextTombstone gave, or none if they have been trimmed since.
func (v CompactedView) readTombstones(ctx context.Context, c *compactedLedger, from, boundary int64, maxEntries, maxBytes int) ([]Entry, error) {
	if remaining := v.resumed.Remaining(from); remaining != nil && c.indexes.Contains(uint64(from)) {
		// A batch that has been sent thinned is sent the same way again.
		n := c.before(from)
		entries, err := v.log.readSurvivors(ctx, c, n, n+1, maxBytes)
		if err != nil || within(remaining, entries[0].Surviving) {
			return entries, err
		}
	}
	count := 1
	for next := from + 1; count < maxEntries && next < boundary && c.tombstones.Contains(uint64(next)) && !c.indexes.Contains(uint64(next)); next++ {
		count++
	}
	entries, err := v.log.Read(ctx, from, count, maxBytes)
	if len(entries) > 0 && entries[0].Index != from {
		return nil, nil
	}
	return entries, err
}

// within reports whether a mask has no bit that another lacks.
func within(mask, other []uint64) bool {
	for i, word := range mask {
		if word != 0 && (i >= len(other) || word&^other[i] != 0) {
			return false
		}
	}
	return true
}
