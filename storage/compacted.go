package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

const compactedPart = "compacted"

var compactedFormat = stored.Format{Name: "compacted ledger", Version: 1}

// compactedRecord names a log's compacted ledger, and the one that is being written to replace it.
type compactedRecord struct {
	Ledger int64 `json:"ledger,omitempty"`
	// Horizon is the index of the first entry that the ledger does not stand for.
	Horizon int64 `json:"horizon,omitempty"`
	Entries int64 `json:"entries,omitempty"`
	Bytes   int64 `json:"bytes,omitempty"`
	// A small directory is kept here. A large one follows the entries in the ledger, in so many pieces.
	Directory []byte `json:"directory,omitempty"`
	Pieces    int64  `json:"pieces,omitempty"`
	timeIndex
	// Unstable counts the tombstones that it keeps only until they are stable.
	Unstable int64 `json:"unsettled,omitempty"`
	// Covered has the sequence numbers of the entries that it stands for. It is nil if version 1 wrote the record.
	Covered []Span `json:"covered,omitzero"`
	// Survivors has each origin's first and last survivor. Restricted says that some others are not meant for every region.
	Survivors  []Span `json:"survivors,omitempty"`
	Restricted bool   `json:"restricted,omitempty"`

	Draft int64 `json:"draft,omitempty"`
}

func (r compactedRecord) ledgers() []int64 {
	return slices.DeleteFunc([]int64{r.Ledger, r.Draft}, func(id int64) bool { return id == 0 })
}

// compactedLedger has the survivors of a log's entries below a horizon: those that compaction has kept. They have the
// indexes and positions that they had in the log. It never changes once a log has it.
type compactedLedger struct {
	compactedRecord
	// indexes are those of the survivors. The nth is entry n of the ledger.
	indexes roaring64.Bitmap
	sources []sourceLedger
	// tombstones are the indexes of the entries from which one was dropped.
	tombstones roaring64.Bitmap
	// directoryLost says that the survivors cannot be placed. Entries is then zero.
	directoryLost bool
}

// sourceLedger is a ledger that survivors came from, up to the last of them. It outlives that ledger.
type sourceLedger struct{ ledger, start, end int64 }

func countBelow(set *roaring64.Bitmap, index int64) int64 {
	if index <= 0 {
		return 0
	}
	return int64(set.Rank(uint64(index - 1)))
}

// noSurvivors stands in for the compacted ledger of a log that has none.
var noSurvivors = &compactedLedger{}

func (c *compactedLedger) exists() bool { return c != noSurvivors }

// before counts the survivors below an index.
func (c *compactedLedger) before(index int64) int64 { return countBelow(&c.indexes, index) }

// nth returns the index of a survivor, which must exist.
func (c *compactedLedger) nth(n int64) int64 {
	index, _ := c.indexes.Select(uint64(n))
	return int64(index)
}

func (c *compactedLedger) positionOf(index int64) Position {
	s := c.sources[sort.Search(len(c.sources), func(i int) bool { return c.sources[i].end > index })]
	return Position{Ledger: s.ledger, Entry: index - s.start}
}

// indexOf returns an index that has the same survivors before it as a position has.
func (c *compactedLedger) indexOf(p Position) (index int64, exact bool) {
	i, found := slices.BinarySearchFunc(c.sources, p.Ledger, func(s sourceLedger, id int64) int { return cmp.Compare(s.ledger, id) })
	if i == len(c.sources) {
		return c.Horizon, false
	}
	s := c.sources[i]
	if !found || p.Entry < 0 {
		return s.start, false
	}
	index = s.start + min(p.Entry, s.end-s.start)
	return index, index < s.end && c.indexes.Contains(uint64(index))
}

// directory encodes, in varints:
//
//	size, bitmap of the survivors' indexes | number of spans | for each: ledger, start, end
//	| unless there are none: size, bitmap of the tombstones
func (c *compactedLedger) directory() []byte {
	data := stored.AppendInt(acks.AppendBitmap(nil, &c.indexes), int64(len(c.sources)))
	for _, s := range c.sources {
		data = stored.AppendInts(data, s.ledger, s.start, s.end)
	}
	if !c.tombstones.IsEmpty() {
		data = acks.AppendBitmap(data, &c.tombstones)
	}
	return data
}

func (c *compactedLedger) readDirectory(data []byte) error {
	fields := stored.Read(data)
	indexes, err := acks.ReadBitmap(&fields)
	if err != nil {
		return err
	}
	c.indexes, c.sources = *indexes, make([]sourceLedger, fields.Count())
	covered, before := int64(0), sourceLedger{ledger: -1}
	for i := range c.sources {
		s := sourceLedger{ledger: fields.Int(), start: fields.Int(), end: fields.Int()}
		if s.ledger <= before.ledger || s.start < before.end || s.end <= s.start {
			return errors.New("its ledgers are out of order")
		}
		c.sources[i], before, covered = s, s, covered+c.before(s.end)-c.before(s.start)
	}
	if int64(c.indexes.GetCardinality()) != c.Entries || covered != c.Entries {
		return errors.New("it does not match the ledger")
	}
	if len(fields.Rest()) > 0 {
		tombstones, err := acks.ReadBitmap(&fields)
		if err != nil {
			return err
		}
		c.tombstones = *tombstones
	}
	return fields.Err()
}

// encodeSurvivor returns an entry as a compacted ledger holds it:
//
//	u8 version | number of words in Surviving | the words | the entry as its log held it
func encodeSurvivor(e *Entry) []byte {
	data := stored.AppendInt([]byte{byte(compactedFormat.Version)}, int64(len(e.Surviving)))
	for _, word := range e.Surviving {
		data = stored.AppendInt(data, int64(word))
	}
	return append(data, e.encode()...)
}

func decodeSurvivor(raw []byte) (Entry, error) {
	fields := stored.Read(raw)
	if err := compactedFormat.Check(int(fields.Byte())); err != nil {
		return Entry{}, err
	}
	surviving := stored.ReadList(&fields, fields.Uint)
	e, err := decodeEntry(fields.Rest())
	e.Surviving = surviving
	return e, cmp.Or(fields.Err(), err)
}

// read returns at least one of the survivors from the nth on, and before the end-th.
func (c *compactedLedger) read(ctx context.Context, service *Service, n, end int64, maxBytes int) ([]Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	run, err := service.ledgers.Read(ctx, c.Ledger, n, end, maxBytes)
	if err != nil {
		return nil, err
	}
	entries, indexes := make([]Entry, len(run)), c.indexes.Iterator()
	indexes.AdvanceIfNeeded(uint64(c.nth(n)))
	for i, raw := range run {
		entries[i], err = decodeSurvivor(raw)
		if err != nil {
			return nil, fmt.Errorf("entry %d of compacted ledger %d: %w", n+int64(i), c.Ledger, err)
		}
		entries[i].Index = int64(indexes.Next())
		entries[i].Position = c.positionOf(entries[i].Index)
	}
	service.metrics.diskReads.Add(float64(len(entries)))
	return entries, nil
}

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
	return CompactedView{log: l, horizon: l.chain.compacted.Load().Horizon, consumer: true}
}

// WithTrimmedSurvivors returns a view of all that the log has: its own entries, and before them what compaction has
// kept of the trimmed ones.
func (l *Log) WithTrimmedSurvivors() CompactedView { return CompactedView{log: l} }

// parts returns the compacted ledger, and the index from which the log is read instead.
func (v CompactedView) parts() (c *compactedLedger, boundary int64) {
	first, _ := v.log.Bounds()
	c = v.log.chain.compacted.Load()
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
	if !c.exists() || match != Near || index > first {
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
func (v CompactedView) NewCursor(ctx context.Context, name string, start int64, durable bool, attributes ...*Attributes) (*Cursor, error) {
	c := v.log.newCursor(name, durable, attributes...)
	c.readCompacted = v.consumer || v.log.chain.compacted.Load().exists()
	return v.log.addCursor(ctx, c, start, true)
}

// Seek is Cursor.Seek, likewise.
func (v CompactedView) Seek(ctx context.Context, c *Cursor, index int64) error {
	return c.changeAndSave(ctx, func() { c.move(index, true) })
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
		if err != nil || !acks.Narrows(entries[0].Surviving, remaining) {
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
