package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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

// countBelow counts the members of a set that are below an index.
func countBelow(set *roaring64.Bitmap, index int64) int64 {
	if index <= 0 {
		return 0
	}
	return int64(set.Rank(uint64(index - 1)))
}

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
	var surviving []uint64
	for range fields.Count() {
		surviving = append(surviving, fields.Uint())
	}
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
