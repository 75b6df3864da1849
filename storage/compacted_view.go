package storage

import (
	"context"
	"fmt"
	"math"
)

// CompactedView reads a log's compacted ledger up to a horizon, and the log itself from there on.
//
// The horizon is the one at the time that the view was taken, and later
// compactions do not move it. They may drop a tombstone whose key the reader has
// seen by then, so it must find that tombstone in the log, where its cursor keeps it.
type CompactedView struct {
	log     *Log
	horizon int64
	resumed *Cursor // see Resumed
	// consumer says that the view is for one that reads compacted.
	consumer bool
}

// Compacted returns a view for one reader. Of a log that was never compacted, it shows every entry.
func (l *Log) Compacted() CompactedView {
	v := CompactedView{log: l, consumer: true}
	if c := l.chain.compacted.Load(); c != nil {
		v.horizon = c.Horizon
	}
	return v
}

// WithTrimmedSurvivors returns a view of all that the log has: its own entries, and before them what compaction has
// kept of the trimmed ones.
func (l *Log) WithTrimmedSurvivors() CompactedView { return CompactedView{log: l} }

// noSurvivors stands in for the compacted ledger of a log that has none.
var noSurvivors = &compactedLedger{}

// parts returns the compacted ledger, and the index from which the log is read instead.
func (v CompactedView) parts() (c *compactedLedger, boundary int64) {
	first, _ := v.log.Bounds()
	c = v.log.chain.compacted.Load()
	if c == nil {
		return noSurvivors, first
	}
	return c, max(min(v.horizon, c.Horizon), first)
}

// Bounds returns the range in which the view's entries lie; end is exclusive.
func (v CompactedView) Bounds() (first, end int64) {
	_, end = v.log.Bounds()
	return v.Next(0), end
}

// Next returns the first index from the given one that is neither compacted away nor trimmed.
func (v CompactedView) Next(from int64) int64 {
	c, boundary := v.parts()
	if from >= boundary || c.indexes.Contains(uint64(from)) {
		return from
	}
	next := v.nextTombstone(c, from, boundary)
	if n := c.before(from); n < c.Entries {
		return min(c.nth(n), next)
	}
	return next
}

// Read is Log.Read, except that the indexes of the entries need not be consecutive.
func (v CompactedView) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]Entry, error) {
	for {
		c, boundary := v.parts()
		if c.directoryLost && v.horizon > 0 {
			return nil, fmt.Errorf("the directory of compacted ledger %d has no sound copy", c.Ledger)
		}
		var n, end int64
		if from < boundary {
			tombstone := v.nextTombstone(c, from, boundary)
			n, end = c.before(from), c.before(tombstone)
			if n == end && tombstone < boundary {
				entries, err := v.readTombstones(ctx, c, tombstone, boundary, maxEntries, maxBytes)
				if len(entries) > 0 || err != nil && v.log.chain.compacted.Load() == c {
					return entries, err
				}
				continue
			}
		}
		if n == end {
			return v.log.Read(ctx, max(from, boundary), maxEntries, maxBytes)
		}
		entries, err := c.read(ctx, v.log.service, n, min(end, n+int64(max(maxEntries, 1))), maxBytes)
		if err == nil || v.log.chain.compacted.Load() == c {
			return entries, err
		}
	}
}

// IndexOf is Log.IndexOf, which also knows the positions of survivors whose ledgers have been trimmed.
func (v CompactedView) IndexOf(p Position) (int64, Match) {
	index, match := v.log.IndexOf(p)
	first, _ := v.log.Bounds()
	c := v.log.chain.compacted.Load()
	if c == nil || match != Near || index > first {
		return index, match
	}
	p, _ = p.SplitFailoverEpoch()
	earlier, exact := c.indexOf(p)
	if exact {
		return earlier, Exact
	}
	return min(index, earlier), Near
}

// PositionOf returns the position of the view's last entry at or before an
// index. If there is none, it is one before every entry.
func (v CompactedView) PositionOf(index int64) Position {
	c, boundary := v.parts()
	if index >= boundary {
		return v.log.PositionOf(index)
	}
	if tombstone := v.lastTombstone(c, index+1); tombstone >= 0 && c.before(tombstone) == c.before(index+1) {
		return v.log.PositionOf(tombstone)
	}
	if n := c.before(index + 1); n > 0 {
		return c.positionOf(c.nth(n - 1))
	}
	if c.Entries > 0 && c.nth(0) < boundary {
		return Position{Ledger: c.sources[0].ledger, Entry: -1}
	}
	return v.log.PositionOf(math.MinInt64)
}

// LastMessage returns the index of the last entry that a reader of the view could get.
func (v CompactedView) LastMessage() (index int64, ok bool) {
	index, ok = v.log.LastMessage()
	v.log.mu.Lock()
	if copies := v.log.summary.duplicateCopies.from(index); v.consumer && len(copies) > 0 {
		index, ok = copies[len(copies)-1].index, true
	}
	v.log.mu.Unlock()
	c, boundary := v.parts()
	if ok && index >= boundary {
		return index, true
	}
	index = v.lastTombstone(c, boundary)
	if n := c.before(boundary); n > 0 {
		index = max(index, c.nth(n-1))
	}
	return max(index, 0), index >= 0
}

// NewCursor is Log.NewCursor, for a start that may lie before what the log itself still holds.
func (v CompactedView) NewCursor(ctx context.Context, name string, start int64, durable bool) (*Cursor, error) {
	c := v.log.newCursor(name, durable)
	c.readCompacted = v.consumer || v.log.chain.compacted.Load() != nil
	return v.log.addCursor(ctx, c, start, true)
}

// Seek is Cursor.Seek, likewise.
func (v CompactedView) Seek(ctx context.Context, c *Cursor, index int64) error {
	return c.seek(ctx, index, true)
}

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

// IsThinned reports whether the view has only what compaction has left of an entry.
func (v CompactedView) IsThinned(index int64) bool {
	c, boundary := v.parts()
	return index < boundary && (v.resumed == nil || !c.tombstones.Contains(uint64(index)))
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
	n := countBelow(&c.tombstones, below)
	if v.resumed == nil || n == 0 {
		return -1
	}
	index, _ := c.tombstones.Select(uint64(n - 1))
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
		entries, err := c.read(ctx, v.log.service, n, n+1, maxBytes)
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
