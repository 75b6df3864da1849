package storage

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

var segmentFormat = stored.Format{Name: "log segment record", Version: 1}

// Segment is one ledger of a log. Until it is sealed, only the first three fields of its record count.
type Segment struct {
	Ledger int64 `json:"ledger"`
	// Start is the index of its first entry.
	Start int64 `json:"start"`
	// Before counts the log's own numbered entries before that one.
	Before MessageCount `json:"before,omitzero"`

	Sealed  bool  `json:"sealed,omitempty"`
	Entries int64 `json:"entries,omitempty"`
	Bytes   int64 `json:"bytes,omitempty"`
	// Written is when its last entry was, in Unix milliseconds.
	Written int64 `json:"written,omitempty"`
	// Newest is the highest Time of its entries, or zero if it was recovered.
	Newest int64 `json:"newest,omitempty"`
	// Marks are the log's marks after its last entry, encoded as in a snapshot.
	Marks []byte `json:"marks,omitempty"`
	timeIndex

	// endUnknown says that it has just been recovered, and may have had more entries.
	endUnknown bool
}

func (s *Segment) end() int64 { return s.Start + s.Entries }

func (s *Segment) idleFor(now time.Time) time.Duration { return now.Sub(time.UnixMilli(s.Written)) }

// Seal ends the segment. marks are the log's after its last entry.
func (s *Segment) Seal(marks Marks) { s.Sealed, s.Marks = true, marks.append(nil) }

func (s *Segment) key(r *logRecords) string {
	return r.partKey(fmt.Sprintf("%s%019d", segmentPart, s.Ledger))
}

// keys returns those of the segment's record and of its ledger's, which are deleted together.
func (s *Segment) keys(r *logRecords) []string { return []string{s.key(r), ledger.Key(s.Ledger)} }

func (s *Segment) record(r *logRecords) cluster.Record {
	return cluster.Record{Key: s.key(r), Value: segmentFormat.Marshal(s)}
}

// marks returns those of a sealed segment.
func (s *Segment) marks() Marks {
	fields := stored.Read(s.Marks)
	return readMarks(&fields)
}

// chain says where a log's entries are. The log's mu guards it, but for the atomic fields.
type chain struct {
	// segments are oldest first, and hold the indexes from first up to end.
	segments   []*Segment
	first, end int64
	// readable is end, for those who cannot take mu.
	readable atomic.Int64
	// compacted is noSurvivors if the log has no compacted ledger.
	compacted atomic.Pointer[compactedLedger]
}

// extend gives an entry the next index, and the next position in the last segment, which it returns.
func (c *chain) extend(e *Entry) *Segment {
	s := c.segments[len(c.segments)-1]
	e.Index, e.Position = c.end, Position{Ledger: s.Ledger, Entry: s.Entries}
	s.Entries++
	c.end++
	return s
}

// sealLast ends the last segment where it is, and adds that to a change. An empty one is removed.
func (c *chain) sealLast(marks Marks, r *logRecords, change cluster.Change) cluster.Change {
	last := len(c.segments) - 1
	s := c.segments[last]
	if s.Entries == 0 {
		c.segments = c.segments[:last]
		return cluster.Change{Guards: change.Guards, Deletes: s.keys(r)}
	}
	s.Seal(marks)
	change.Puts = append(change.Puts, s.record(r))
	return change
}

// lowestIndex returns the first index at which a cursor may stand.
func (c *chain) lowestIndex(compacted bool) int64 {
	if survivors := c.compacted.Load(); compacted && survivors.Entries > 0 {
		return min(survivors.nth(0), c.first)
	}
	return c.first
}

// segmentOf returns the segment of an index, which is between first and end.
func (c *chain) segmentOf(index int64) *Segment {
	return c.segments[sort.Search(len(c.segments), func(i int) bool { return c.segments[i].end() > index })]
}

func (c *chain) positionOf(index int64) Position {
	index = min(index, c.end-1)
	switch {
	case index >= c.first:
		s := c.segmentOf(index)
		return Position{Ledger: s.Ledger, Entry: index - s.Start}
	case len(c.segments) > 0:
		return Position{Ledger: c.segments[0].Ledger, Entry: -1}
	}
	return Position{Ledger: -1, Entry: -1}
}

// indexOf returns the index of the first entry at or after a position.
func (c *chain) indexOf(p Position) (index int64, exact bool) {
	i, found := slices.BinarySearchFunc(c.segments, p.Ledger, func(s *Segment, id int64) int { return cmp.Compare(s.Ledger, id) })
	if i == len(c.segments) {
		return c.end, false
	}
	s := c.segments[i]
	if !found || p.Entry < 0 {
		return s.Start, false
	}
	return s.Start + min(p.Entry, s.Entries), p.Entry < s.Entries
}

// bytesFrom estimates the size of the entries from an index on, taking those of a ledger to be alike.
func bytesFrom(segments []*Segment, index int64) (size int64) {
	for _, s := range slices.Backward(segments) {
		if s.Start >= index {
			size += s.Bytes
			continue
		}
		if s.end() > index {
			size += int64(float64(s.Bytes) * float64(s.end()-index) / float64(s.Entries))
		}
		break
	}
	return size
}

// readTimeout allows for every member of a ledger being tried in turn.
const readTimeout = 30 * time.Second

// segmentReader reads segments from one kind of place. Entries count from the segment's start.
type segmentReader interface {
	// read returns at least one entry from first on, and before end, as it is stored.
	read(ctx context.Context, s *Segment, first, end int64, maxBytes int) ([][]byte, error)
	// loss returns what has no sound copy, as far as that can be found out.
	loss(ctx context.Context, s *Segment) ledger.Loss
}

// readerOf returns the reader for the place where a segment is kept.
func (s *Service) readerOf(*Segment) segmentReader { return &s.ledgerReader }

// readSegment returns at least one of a segment's entries from an index on, and before end.
func (s *Service) readSegment(ctx context.Context, segment *Segment, from, end int64, maxBytes int) ([]Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	first := from - segment.Start
	run, err := s.readerOf(segment).read(ctx, segment, first, end-segment.Start, maxBytes)
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, len(run))
	for i, raw := range run {
		position := Position{Ledger: segment.Ledger, Entry: first + int64(i)}
		entries[i], err = decodeEntry(raw)
		if err != nil {
			return nil, fmt.Errorf("entry %d of ledger %d: %w", position.Entry, position.Ledger, err)
		}
		entries[i].Index, entries[i].Position = from+int64(i), position
	}
	s.metrics.diskReads.Add(float64(len(entries)))
	return entries, nil
}

// ledgerReader reads segments from the region's bookies.
type ledgerReader struct {
	service *Service
	limiter readLimiter
}

func (r *ledgerReader) read(ctx context.Context, s *Segment, first, end int64, maxBytes int) ([][]byte, error) {
	leave, err := r.limiter.acquire(ctx, s, maxBytes)
	if err != nil {
		return nil, err
	}
	defer leave()
	return r.service.ledgers.Read(ctx, s.Ledger, first, end, maxBytes)
}

func (r *ledgerReader) loss(ctx context.Context, s *Segment) ledger.Loss {
	return r.service.knownLoss(ctx, s.Ledger)
}

// readLimiter bounds the bytes that all logs are reading from bookies at one time. Readers take turns.
type readLimiter struct {
	limit int64
	free  *semaphore.Weighted
}

func newReadLimiter(limit int64) readLimiter {
	return readLimiter{limit, semaphore.NewWeighted(limit)}
}

// acquire waits for room to read from a ledger. A read returns its first entry whatever the size, and
// only the ledger's average tells what that may be.
func (r readLimiter) acquire(ctx context.Context, s *Segment, maxBytes int) (leave func(), err error) {
	size := min(memory.Weight(max(min(int64(maxBytes), s.Bytes), s.Bytes/max(s.Entries, 1))), r.limit)
	if err := r.free.Acquire(ctx, size); err != nil {
		return nil, err
	}
	return func() { r.free.Release(size) }, nil
}
