package storage

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sort"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

var (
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
	// OnAppend says that there is more to read, or that the log's RetentionReport has changed.
	OnAppend func()
	// OnFail says that the log can do no more, and should be closed and opened again.
	OnFail func(error)
}

// Placement is what a policy asks of a log's ledgers. Its zero value leaves it to the region.
type Placement = ledger.Placement

// Log is a chain of ledgers with one writer, and the cursors that read it. An idle one has no goroutine, timer or
// open ledger.
//
// It opens, reads and closes the log. Each other job belongs to a part with its own state, and newLog shows what
// each of those depends on.
//
// Locks are taken in this order: Losses.restoring, housekeeping, a cursor's saving, its replicated state's or
// records.mu, mu, a cursor's mu.
type Log struct {
	Properties          Properties
	Origins             Origins
	Sequences           Sequences
	Producers           Producers
	Duplicates          Duplicates
	Replication         Replication
	UnreplicatedCounter UnreplicatedCounter
	Tombstones          SubscriptionTombstones
	Compactor           Compactor
	Trimmer             Trimmer
	Losses              Losses

	logEnv
	opts LogOptions

	// mu guards the rest.
	tail                tailCache
	cursors             cursorSet
	writer              logWriter
	snapshots           snapshots
	housekeepingRunning bool
}

// entryReader is all that a part which reads entries gets to see of its Log.
type entryReader interface {
	Bounds() (first, end int64)
	Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]Entry, error)
	BytesFrom(index int64) int64
	indexSince(millis int64) int64
}

func (s *Service) newLog(name string, owner cluster.Guard) *Log {
	l := &Log{logEnv: logEnv{service: s, records: s.recordsOf(name, owner), summary: newSummary()}}
	l.reader, l.records.onFailure = l, l.fail
	l.chain.compacted.Store(noSurvivors)

	env := &l.logEnv
	l.Properties = Properties{env}
	l.Sequences = Sequences{logEnv: env}
	l.Origins = Origins{logEnv: env, writer: &l.writer, sequences: &l.Sequences}
	l.Replication = Replication{logEnv: env, properties: &l.Properties, origins: &l.Origins}
	l.Tombstones = SubscriptionTombstones{stateLog: env.newStateLog(subscriptionTombstonesPart, subscriptionTombstonesCursor)}
	l.snapshots = snapshots{logEnv: env, cursors: &l.cursors, replication: &l.Replication, stateLog: env.newStateLog(snapshotPart, snapshotCursor)}
	l.Producers = Producers{logEnv: env, writer: &l.writer, snapshots: &l.snapshots, origins: &l.Origins, replication: &l.Replication}
	l.Duplicates = Duplicates{logEnv: env, writer: &l.writer, snapshots: &l.snapshots, origins: &l.Origins, replication: &l.Replication}
	l.writer = logWriter{
		logEnv: env, tail: &l.tail, cursors: &l.cursors, origins: &l.Origins, sequences: &l.Sequences,
		producers: &l.Producers, duplicates: &l.Duplicates, onDelivered: l.onDelivered,
	}
	l.Trimmer = Trimmer{
		logEnv: env, cursors: &l.cursors, writer: &l.writer, snapshots: &l.snapshots,
		properties: &l.Properties, producers: &l.Producers, replication: &l.Replication,
		holds: []hold{{cursorsHold, l.cursors.firstNeeded}, {compactionHold, l.Compactor.uncompactedFrom}},
	}
	l.Compactor = Compactor{logEnv: env, properties: &l.Properties, trimmer: &l.Trimmer, record: &noSurvivors.compactedRecord}
	l.UnreplicatedCounter = UnreplicatedCounter{
		logEnv: env, cursors: &l.cursors, origins: &l.Origins, sequences: &l.Sequences, replication: &l.Replication, trimmer: &l.Trimmer,
	}
	l.Losses = Losses{
		logEnv: env, cursors: &l.cursors, snapshots: &l.snapshots, origins: &l.Origins, compactor: &l.Compactor, tombstones: &l.Tombstones,
	}
	return l
}

func (l *Log) onDelivered(d delivery) {
	if d.grew && l.opts.OnAppend != nil {
		l.opts.OnAppend()
	}
	l.service.cache.charge(l, d.end, d.cached)
}

// Writable returns why producers should be turned away for now, or nil.
func (l *Log) Writable() error {
	if err := l.failure(); err != nil || l.nonPersistent {
		return err
	}
	if err := l.service.bookieWatcher.Writable(l.placement()); !l.service.evictor.freeingSpace(err) {
		return err
	}
	return nil
}

// SetPlacement holds for every entry appended from now on. Earlier ones stay where they are, and may get more copies.
func (l *Log) SetPlacement(p Placement) {
	if before := l.placement(); before.AckQuorum != p.AckQuorum || before.Policy != p.Policy {
		defer l.service.bookieWatcher.PlacementChanged()
	}
	l.placementPolicy.Store(&p)
	l.writer.rollOverIf(func(open *openLedger) bool { return l.shouldLeave(open.writer) })
}

// SkipLedgerNumbers has the entries that are appended from now on go into a ledger with at least that number.
// It is not durable until such a ledger has been made.
func (l *Log) SkipLedgerNumbers(number int64) {
	l.service.ledgers.SkipTo(number)
	l.writer.rollOverIf(func(open *openLedger) bool { return ledger.NumberOf(open.segment.Ledger) < number })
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
func (l *Log) Origin() Origin { return l.Origins.current() }

// Created returns when the log was made, in Unix milliseconds.
func (l *Log) Created() int64 { return l.records.head.Load().Created }

// Generation returns the label that tells this log from earlier and later ones of its name.
func (l *Log) Generation() string { return l.records.head.Load().Generation }

// SetGeneration changes the label, durably.
func (l *Log) SetGeneration(ctx context.Context, generation string) error {
	return l.editHead(ctx, func(h *headRecord) { h.Generation = generation })
}

// Bounds returns the range of indexes that can be read; end is exclusive.
func (l *Log) Bounds() (first, end int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.chain.first, l.chain.end
}

// IndexOf returns the index of the first entry at or after a position, or the log's end.
func (l *Log) IndexOf(p Position) (int64, Match) {
	p, _ = p.SplitFailoverEpoch()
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

// BytesFrom estimates the size of the entries from an index on.
func (l *Log) BytesFrom(index int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return bytesFrom(l.chain.segments, index)
}

type LogStats struct {
	Size, Entries int64
	Ledgers       []SegmentInfo
}

type SegmentInfo struct{ Ledger, Entries, Bytes, Written int64 }

func (l *Log) Stats() LogStats {
	l.mu.Lock()
	defer l.mu.Unlock()
	stats := LogStats{Entries: l.chain.end - l.chain.first}
	for _, s := range l.chain.segments {
		stats.Size += s.Bytes
		stats.Ledgers = append(stats.Ledgers, SegmentInfo{Ledger: s.Ledger, Entries: s.Entries, Bytes: s.Bytes, Written: s.Written})
	}
	return stats
}

// ReadCached is Read, as far as the entries are in memory. It never blocks, and returns none if the first is not.
func (l *Log) ReadCached(from int64, maxEntries, maxBytes int) []Entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	from = max(from, l.chain.first)
	if from >= l.chain.end {
		return nil
	}
	cached := l.tail.read(from, maxEntries, maxBytes)
	l.service.metrics.cacheReads.Add(float64(len(cached)))
	return cached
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

		entries, err := l.service.readSegment(ctx, &s, from, min(s.end(), from+int64(maxEntries)), maxBytes)
		if first, _ := l.Bounds(); err == nil || first <= from {
			return entries, err
		}
	}
}

// indexSince returns an index before which no entry has a Time at or after the given one.
// It is the start of the ledger that has the first such entry, or of an earlier one that was recovered.
func (l *Log) indexSince(millis int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.chain.segments {
		if cmp.Or(s.Newest, s.Written) >= millis {
			return s.Start
		}
	}
	return l.chain.end
}

// NthMessage returns the index of the nth message from an index on, counting from 1 and passing over
// what is not delivered. A negative n counts back from before the index. It reads no entry.
func (l *Log) NthMessage(from, n int64) (index int64, found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first, end := l.chain.first, l.chain.end
	// before counts the messages below an index, from an arbitrary start.
	before := func(index int64) int64 { return index - countBelow(l.summary.hidden, index) }
	if n == 0 || n > end-first || n < first-end {
		return 0, false
	}
	rank := before(min(max(from, first), end)) + n
	if n < 0 {
		rank++
	}
	index = first + int64(sort.Search(int(end-first), func(i int) bool { return before(first+int64(i)+1) >= rank }))
	return index, rank > before(first) && index < end
}

// FirstDueAfter returns the first entry in [from, end) whose Due is after a time, or else end.
func (l *Log) FirstDueAfter(from, end, after int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.schedule.First(max(from, l.chain.first), end, after)
}

// CheckMetadataRoom is cluster.Store.CheckRoom, for the store that has the log's records.
func (l *Log) CheckMetadataRoom(ctx context.Context) error { return l.records.store.CheckRoom(ctx) }
