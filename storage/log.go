package storage

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

var (
	// ErrNoLog reports a log that does not exist.
	ErrNoLog = errors.New("no such log")

	errClosed = errors.New("the log is closed")
)

// LogOptions says on whose authority a log is opened, and whom it tells of events.
// The callbacks run with no lock of the log held, and must not block.
type LogOptions struct {
	// Guard must hold for any change to the log's metadata.
	Guard  cluster.Guard
	Create bool
	// NonPersistent keeps entries only in memory, and only for a few seconds.
	NonPersistent bool
	// Generation is stored with a log that is created.
	Generation string
	// OnAppend says that there is more to read, or that the log's Holdings have changed.
	OnAppend func()
	// OnFail says that the log can do no more, and should be closed and opened again.
	OnFail func(error)
}

// Log is a chain of ledgers with one writer, and the cursors that read it.
// An idle one has no goroutine, timer or open ledger.
//
// Locks are taken in this order: restoring, housekeeping, a cursor's saving, its replicated state's or records.mu, mu, a cursor's mu.
type Log struct {
	service       *Service
	opts          LogOptions
	created       int64
	records       *logRecords
	tasks         *tasks.Group
	nonPersistent bool
	scanHandle    scanlist.Handle[*Log]
	// readable is chain.end, for those who cannot take mu.
	readable atomic.Int64
	// own and originState are the head's, likewise.
	own             atomic.Pointer[OwnOrigins]
	originState     atomic.Pointer[OriginState]
	originLists     atomic.Pointer[OriginLists]
	placementPolicy atomic.Pointer[ledger.Placement]
	// generation is the head's, for those who cannot wait for a commit.
	generation atomic.Pointer[string]
	// So are the properties, which settingProperty keeps in the order of their commits.
	properties      atomic.Pointer[map[string]string]
	settingProperty sync.Mutex

	// restoring lets one ledger's lost entries be restored or given up at a time.
	restoring sync.Mutex
	// housekeeping lets one snapshot, trim or close run at a time.
	housekeeping           sync.Mutex
	snapshotLog            *stateLog
	subscriptionTombstones subscriptionTombstones
	unreplicated           unreplicatedCounter

	mu      sync.Mutex
	origin  Origin
	chain   chain
	summary summary
	tail    tailCache
	cursors map[string]*Cursor
	// hasEarlyAcks says that a cursor may hold acks for entries that have yet to arrive.
	hasEarlyAcks bool
	appendState
	retentionState
	compactionState
	// err is why the log takes no more appends.
	err error
}

// Match says how a position relates to a log.
type Match int

const (
	// Exact is the position of an entry that the log holds.
	Exact Match = iota
	// Near is a position of this region that the log does not hold, or the earliest or latest.
	Near
	// Foreign is a position from another region, which means nothing here.
	Foreign
)

// Origin returns the origin of the entries that producers append to this log. It can be replaced.
func (l *Log) Origin() Origin { return l.Own().Current() }

// Created returns when the log was made, in Unix milliseconds.
func (l *Log) Created() int64 { return l.created }

// Generation returns the label that tells this log from earlier and later ones of its name.
func (l *Log) Generation() string { return *l.generation.Load() }

// SetGeneration changes the label, durably.
func (l *Log) SetGeneration(ctx context.Context, generation string) error {
	return l.runTask(ctx, func(ctx context.Context) error {
		_, err := l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) { h.Generation = generation })
		if err == nil {
			l.generation.Store(&generation)
		}
		return err
	})
}

// Bounds returns the range of indexes that can be read; end is exclusive.
func (l *Log) Bounds() (first, end int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.chain.first, l.chain.end
}

// IndexOf returns the index of the first entry at or after a position, or the log's end.
func (l *Log) IndexOf(p Position) (int64, Match) {
	p, _ = p.SplitEpoch()
	l.mu.Lock()
	defer l.mu.Unlock()
	index, exact := l.chain.indexOf(p)
	switch {
	case exact:
		return index, Exact
	case p.Ledger > 0 && p.Ledger != math.MaxInt64 && l.service.ledgers.Foreign(p.Ledger):
		return index, Foreign
	}
	return index, Near
}

// PositionOf returns an entry's position. Before the first entry, that is entry -1
// of the first ledger, or of ledger -1 if there is none.
func (l *Log) PositionOf(index int64) Position {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.chain.positionOf(index)
}

// LastMessage returns the index of the last entry that a consumer could get.
func (l *Log) LastMessage() (index int64, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	index = l.chain.end - 1
	for index >= l.chain.first && l.summary.hidden.Contains(uint64(index)) {
		index--
	}
	return index, index >= l.chain.first
}

// LastSequenceID returns a producer's highest stored sequence id, or -1.
func (l *Log) LastSequenceID(producer string) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p, ok := l.summary.producers[producer]; ok {
		return p.last
	}
	return -1
}

// BytesFrom estimates the size of the entries from an index on.
func (l *Log) BytesFrom(index int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.chain.bytesFrom(index)
}

// LogStats describes what a log holds.
type LogStats struct {
	Size, Entries int64
	Ledgers       []SegmentInfo
}

// SegmentInfo describes one ledger of a log.
type SegmentInfo struct{ Ledger, Entries, Bytes int64 }

// Stats describes what the log holds.
func (l *Log) Stats() LogStats {
	l.mu.Lock()
	defer l.mu.Unlock()
	stats := LogStats{Entries: l.chain.end - l.chain.first}
	for _, s := range l.chain.segments {
		stats.Size += s.Bytes
		stats.Ledgers = append(stats.Ledgers, SegmentInfo{Ledger: s.Ledger, Entries: s.Entries, Bytes: s.Bytes})
	}
	return stats
}

// Read returns consecutive entries from an index, or from the first if that one
// has been trimmed. It returns at least one, unless the index is at the end.
func (l *Log) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]Entry, error) {
	for {
		l.mu.Lock()
		from = max(from, l.chain.first)
		if from >= l.chain.end {
			l.mu.Unlock()
			return nil, nil
		}
		maxEntries = int(min(int64(max(maxEntries, 1)), l.chain.end-from))
		cached, s := l.tail.read(from, maxEntries, maxBytes), *l.chain.segmentOf(from)
		l.mu.Unlock()
		if len(cached) > 0 {
			l.service.metrics.cacheReads.Add(float64(len(cached)))
			return cached, nil
		}

		entries, err := l.readSegment(ctx, &s, from, min(s.end(), from+int64(maxEntries)), maxBytes)
		if first, _ := l.Bounds(); err == nil || first <= from {
			return entries, err
		}
	}
}

// readTimeout allows for every member of a ledger being tried in turn.
const readTimeout = 30 * time.Second

func (l *Log) readSegment(ctx context.Context, s *segment, from, end int64, maxBytes int) ([]Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	leave, err := l.service.readLimiter.acquire(ctx, s, maxBytes)
	if err != nil {
		return nil, err
	}
	defer leave()
	first := from - s.Start
	run, err := l.service.ledgers.Read(ctx, s.Ledger, first, end-s.Start, maxBytes)
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, len(run))
	for i, raw := range run {
		position := Position{Ledger: s.Ledger, Entry: first + int64(i)}
		entries[i], err = decodeEntry(raw)
		if err != nil {
			return nil, fmt.Errorf("entry %d of ledger %d: %w", position.Entry, position.Ledger, err)
		}
		entries[i].Index, entries[i].Position = from+int64(i), position
	}
	l.service.metrics.diskReads.Add(float64(len(entries)))
	return entries, nil
}

// ledgerMetadata returns what Pulsar's tools expect on a ledger of this log, or of one of its cursors.
func (l *Log) ledgerMetadata(cursor string) map[string]string {
	metadata := map[string]string{"application": "pulsar", "component": "managed-ledger", "pulsar/managed-ledger": l.records.name}
	if cursor != "" {
		metadata["pulsar/cursor"] = cursor
	}
	return metadata
}

// runTask runs work as one of the log's tasks and waits for it. A caller that gives
// up does not interrupt the work: a metadata write cut short would fail the log.
func (l *Log) runTask(ctx context.Context, work func(context.Context) error) error {
	outcome := make(chan error, 1)
	if !l.tasks.Go(func(ctx context.Context) { outcome <- work(ctx) }) {
		return errClosed
	}
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
