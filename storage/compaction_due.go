package storage

import (
	"context"
	"strconv"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

// compactionProperty is the index up to which a compaction was last asked for.
const compactionProperty = "compactBelow"

// RequestCompaction records, durably, that the entries below an index are to be compacted. Zero takes that back.
func (l *Log) RequestCompaction(ctx context.Context, below int64) error {
	value := ""
	if below > 0 {
		value = strconv.FormatInt(below, 10)
	}
	if l.Property(compactionProperty) == value {
		return nil
	}
	return l.SetProperty(ctx, compactionProperty, value)
}

// RequestedCompaction returns the index that was given to RequestCompaction if no compaction has reached it, or else zero.
func (l *Log) RequestedCompaction() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.requestedCompaction()
}

func (l *Log) requestedCompaction() int64 {
	value := l.Property(compactionProperty)
	if value == "" {
		return 0
	}
	below, _ := strconv.ParseInt(value, 10, 64) // what cannot be read asks for nothing
	if info, _ := l.CompactedInfo(); below <= max(info.Horizon, l.chain.first, l.truncated) {
		return 0
	}
	return below
}

// KeptForCompaction returns the end of the closed ledgers that would be trimmed, but that the
// compacted ledger would then miss their keys. It is zero if there are none, or if a threshold sees to them.
func (l *Log) KeptForCompaction(now time.Time) (below int64) {
	c := l.compacted.Load()
	if c == nil {
		return 0
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.chain.segments[:l.expiredOnceCompacted(now)] {
		if s.Sealed && s.end() > max(c.Horizon, l.truncated) {
			below = s.end()
		}
	}
	return below
}

// expiredOnceCompacted is expired, counting the segments that only wait for KeptForCompaction to be acted on. l.mu is held.
func (l *Log) expiredOnceCompacted(now time.Time) int {
	if l.compacted.Load() == nil || l.compactionDue {
		return 0
	}
	return l.expiredBelow(now, l.neededByReaders())
}

// goneFromBacklog counts the entries that a cursor has not acked, and that neither the log, which
// starts at first, nor its compacted ledger has. c.mu is held.
func (c *Cursor) goneFromBacklog(first int64) int64 {
	compacted := c.log.compacted.Load()
	if compacted == nil || c.acks.Floor() >= first {
		return 0
	}
	gone := roaring64.New()
	gone.AddRange(uint64(c.acks.Floor()), uint64(first))
	gone.AndNot(&compacted.indexes)
	c.acks.KeepUnacked(gone)
	return int64(gone.GetCardinality())
}
