package storage

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// maxUnconfirmedCompactedBytes bounds the bytes of a new compacted ledger that are not yet confirmed.
const maxUnconfirmedCompactedBytes = 8 << 20

var errCompacting = errors.New("the log is being compacted already")

// compactionState is the part of a Log that concerns its compacted ledger.
type compactionState struct {
	compacted atomic.Pointer[compactedLedger]
	// compactedRecord is as the metadata has it. Guarded by housekeeping.
	compactedRecord compactedRecord
	// Guarded by mu.
	compactionDue, compactionRunning bool
}

// KeepUncompacted has the log keep every entry until it has been compacted. One
// that has a compacted ledger does so anyway, since that would otherwise go stale.
func (l *Log) KeepUncompacted(keep bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.compactionDue = keep
}

// uncompactedFrom returns the index from which compaction has a claim on the entries. l.mu is held.
func (l *Log) uncompactedFrom() int64 {
	if c := l.compacted.Load(); c != nil {
		return c.Horizon
	}
	if l.compactionDue || l.compactionRunning || l.requestedCompaction() > 0 {
		return max(l.chain.first, l.truncated)
	}
	return math.MaxInt64
}

// CompactedInfo describes a compacted ledger.
type CompactedInfo struct {
	SegmentInfo
	// Horizon is the index of the first entry that has not been compacted.
	Horizon int64
}

// CompactedInfo describes the log's compacted ledger, if it has one.
func (l *Log) CompactedInfo() (CompactedInfo, bool) {
	c := l.compacted.Load()
	if c == nil {
		return CompactedInfo{}, false
	}
	return CompactedInfo{SegmentInfo{Ledger: c.Ledger, Entries: c.Entries, Bytes: c.Bytes}, c.Horizon}, true
}

// DropCompacted deletes the log's compacted ledger. It fails while another is being made.
func (l *Log) DropCompacted() error {
	c, err := l.NewCompaction()
	if err != nil {
		return err
	}
	defer c.Close()
	return c.save(func(ctx context.Context) error {
		l.compacted.Store(nil)
		_, err := l.saveCompacted(ctx, cluster.Change{}, compactedRecord{})
		return err
	})
}

// Compaction replaces a log's compacted ledger. Its user reads the log's
// CompactedView, which stays whole meanwhile, and decides what survives: Begin,
// Add for each survivor, Commit, and in any case Close.
type Compaction struct {
	log      *Log
	next     *compactedLedger
	open     ledger.Ledger
	writer   *ledger.Writer // nil unless a new ledger is being written
	progress chan struct{}
	written  ledger.Point
}

// NewCompaction starts the only compaction that the log can have at a time.
func (l *Log) NewCompaction() (*Compaction, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.compactionRunning {
		return nil, errCompacting
	}
	l.compactionRunning = true
	return &Compaction{log: l, progress: make(chan struct{}, 1)}, nil
}

// save changes the metadata. It is not cut short, so what follows knows the outcome.
func (c *Compaction) save(change func(context.Context) error) error {
	return c.log.whileOpen(context.Background(), change)
}

// Begin makes the ledger that is to stand for the entries below a horizon.
func (c *Compaction) Begin(ctx context.Context, horizon int64, metadata map[string]string) (err error) {
	l := c.log
	c.open, err = l.service.ledgers.Prepare(ctx, metadata, l.placement(), false)
	if err != nil {
		return err
	}
	err = c.save(func(ctx context.Context) (err error) {
		record := l.compactedRecord
		record.Draft = c.open.ID
		c.open.Revision, err = l.saveCompacted(ctx, c.open.Save(), record)
		return err
	})
	if err != nil {
		return err
	}
	c.written = ledger.Point{}
	c.next = &compactedLedger{compactedRecord: compactedRecord{Ledger: c.open.ID, Horizon: horizon, Covered: l.spansOnceCompacted(horizon)}}
	if former := l.compacted.Load(); former != nil {
		first, _ := l.Bounds()
		c.next.tombstones = *former.tombstones.Clone()
		c.next.tombstones.RemoveRange(0, uint64(first))
	}
	c.writer = l.service.ledgers.Write(c.open, false, func() {
		select {
		case c.progress <- struct{}{}:
		default:
		}
	})
	return nil
}

// Add writes a survivor: an entry as it was read, but for its Data and Surviving. They come in the log's order.
func (c *Compaction) Add(ctx context.Context, e *Entry) error {
	next := c.next
	last := len(next.sources) - 1
	if e.Index >= next.Horizon || last >= 0 && e.Index < next.sources[last].end {
		return fmt.Errorf("entry %d is out of place in a ledger compacted up to %d", e.Index, next.Horizon)
	}
	if last < 0 || next.sources[last].ledger != e.Position.Ledger {
		next.sources = append(next.sources, sourceLedger{ledger: e.Position.Ledger, start: e.Index - e.Position.Entry})
		last++
	}
	next.sources[last].end = e.Index + 1
	next.indexes.Add(uint64(e.Index))
	next.Entries++
	next.noteSurvivor(e)
	c.log.mu.Lock()
	published := c.log.publishTime(e)
	c.log.mu.Unlock()
	next.add(published, len(e.Data))
	return c.write(ctx, encodeSurvivor(e))
}

func (c *Compaction) write(ctx context.Context, raw []byte) error {
	c.writer.Add(raw)
	c.written.Entries++
	c.written.Bytes += int64(len(raw))
	c.writer.Flush()
	return c.await(ctx, maxUnconfirmedCompactedBytes)
}

// await returns once at most so many bytes are not confirmed.
func (c *Compaction) await(ctx context.Context, unconfirmed int64) error {
	for {
		confirmed, err := c.writer.Confirmed()
		if err != nil || c.written.Bytes-confirmed.Bytes <= unconfirmed {
			return err
		}
		select {
		case <-c.progress:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Commit closes the ledger and puts it in the place of the former, in one change.
func (c *Compaction) Commit(ctx context.Context) error {
	l, next := c.log, c.next
	next.Directory = next.directory()
	if len(next.Directory) > smallState {
		for piece := range slices.Chunk(next.Directory, pieceSize) {
			if err := c.write(ctx, piece); err != nil {
				return err
			}
			next.Pieces++
		}
		next.Directory = nil
	}
	if err := c.await(ctx, 0); err != nil {
		return err
	}
	end := c.writer.Stop()
	next.Bytes = end.Bytes
	return c.save(func(ctx context.Context) error {
		_, err := l.saveCompacted(ctx, c.open.ClosedAt(end).Save(), next.compactedRecord)
		if err == nil {
			c.writer = nil
			l.compacted.Store(next)
		}
		return err
	})
}

// Close deletes a ledger that was not committed. If it cannot, whoever opens the log next does.
func (c *Compaction) Close() {
	l := c.log
	if c.writer != nil {
		c.writer.Stop()
		_ = c.save(func(ctx context.Context) error { // a failure fails the log
			record := l.compactedRecord
			record.Draft = 0
			_, err := l.saveCompacted(ctx, cluster.Change{}, record)
			return err
		})
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.compactionRunning = false
}
