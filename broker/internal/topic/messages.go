package topic

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/bits-and-blooms/bitset"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// A scan reads so much at a time.
const scanEntries, scanBytes = 1024, 1 << 20

// Messages finds a topic's entries by id, time or index, with no subscription.
type Messages struct{ *resources }

// The two ends of every topic.
var (
	Earliest = storage.Position{Ledger: -1, Entry: -1}
	Latest   = storage.Position{Ledger: math.MaxInt64, Entry: math.MaxInt64}
)

// StartPosition says which entry is to be delivered next: the first that was published
// at or after Time if that is set, and otherwise the one whose id, as a client names it, is Position.
type StartPosition struct {
	Position storage.Position
	Time     time.Time
	// BatchSize is that of the message id which a client seeks, if it has one.
	BatchSize int32
}

// isFresh reports whether a subscription that starts at a place has no earlier messages to go on from.
func (p StartPosition) isFresh() bool {
	return !p.Time.IsZero() || p.Position == Earliest || p.Position == Latest
}

// MessageID names a message as the admin API does.
type MessageID struct {
	Ledger     int64 `json:"ledgerId"`
	Entry      int64 `json:"entryId"`
	Partition  int   `json:"partitionIndex"`
	BatchIndex int32 `json:"batchIndex"`
	BatchSize  int32 `json:"batchSize"` // 0 without a BatchIndex
}

// Message is a stored entry: one message or a batch, as its producer sent it.
type Message struct {
	Position storage.Position
	Data     []byte
}

func (m Messages) idOf(p storage.Position) MessageID {
	_, partition := m.name.Partition()
	p = m.ids.IDOf(p)
	return MessageID{Ledger: p.Ledger, Entry: p.Entry, Partition: partition, BatchIndex: -1}
}

// LastMessageID returns the id of the last message, or -1:-1 if there is none.
func (m Messages) LastMessageID(ctx context.Context) (MessageID, error) {
	id := m.idOf(Earliest)
	if err := m.requirePersistent("searched"); err != nil {
		return id, err
	}
	entry, err := m.lastEntry(ctx, m.log.WithTrimmedSurvivors())
	if entry == nil {
		return id, err
	}
	id = m.idOf(entry.Position)
	if metadata, err := wire.ScanMetadata(entry.Data); err == nil && metadata.Batched {
		id.BatchIndex, id.BatchSize = lastIndex(entry.Surviving, metadata.Count), metadata.Count
	}
	return id, nil
}

// MessageIDAt returns the id of the first message that was published at or after a time, in Unix milliseconds.
func (m Messages) MessageIDAt(ctx context.Context, millis int64) (MessageID, error) {
	if err := m.requirePersistent("searched"); err != nil {
		return MessageID{}, err
	}
	start, err := m.startIn(ctx, wholeLog{m.log}, StartPosition{Position: Earliest, Time: time.UnixMilli(millis)})
	if err != nil {
		return MessageID{}, err
	}
	index, found := m.log.NthMessage(start.Index, 1)
	if !found {
		return MessageID{}, errcode.NotFound.Errorf("topic %s has no message from that time on", m.name)
	}
	return m.idOf(m.log.PositionOf(index)), nil
}

// MessageIDByIndex returns the id of the entry that has this region's nth message, counting from zero. As in Pulsar,
// one that has been trimmed gives the earliest id.
func (m Messages) MessageIDByIndex(ctx context.Context, n int64) (MessageID, error) {
	if err := m.requirePersistent("searched"); err != nil {
		return MessageID{}, err
	}
	switch index, err := m.log.EntryOfMessage(ctx, n); {
	case n < 0 || errors.Is(err, storage.ErrNoSuchMessage):
		return MessageID{}, errcode.NotFound.Errorf("topic %s has no message with the index %d", m.name, n)
	case errors.Is(err, storage.ErrMessageTrimmed):
		return m.idOf(Earliest), nil
	case err != nil:
		return MessageID{}, m.errReading(err)
	default:
		return m.idOf(m.log.PositionOf(index)), nil
	}
}

func (m Messages) MessageAt(ctx context.Context, p storage.Position) (Message, error) {
	p, held := m.ids.PositionOf(p)
	index, match := m.log.WithTrimmedSurvivors().IndexOf(p)
	return m.message(ctx, index, held && match == storage.Exact)
}

// Examine returns the nth entry from the start of the topic, or from its end if n is negative.
func (m Messages) Examine(ctx context.Context, n int64) (Message, error) {
	from, end := m.log.Bounds()
	if n < 0 {
		from = end
	}
	index, found := m.log.NthMessage(from, n)
	return m.message(ctx, index, found)
}

func (m Messages) message(ctx context.Context, index int64, found bool) (Message, error) {
	if err := m.requirePersistent("searched"); err != nil {
		return Message{}, err
	}
	if found {
		entry, err := m.entryIn(ctx, m.log.WithTrimmedSurvivors(), index)
		if err != nil {
			return Message{}, err
		}
		if entry != nil && entry.Kind == storage.Message {
			return Message{Position: m.ids.IDOf(entry.Position), Data: entry.Data}, nil
		}
	}
	return Message{}, errcode.NotFound.Errorf("topic %s has no such message", m.name)
}

// Scan returns about a megabyte of the entries from an index up to another, which is exclusive. It holds nothing back from trimming.
func (m Messages) Scan(ctx context.Context, from, end int64) (adminapi.Page, error) {
	if err := m.requirePersistent("queried"); err != nil {
		return adminapi.Page{}, err
	}
	held, origin := m.log.WithTrimmedSurvivors(), m.log.Origin()
	page := adminapi.Page{Incarnation: origin.Incarnation, Entries: []adminapi.PageEntry{}}
	page.First, page.End = held.Bounds()
	page.Next = max(from, page.First)
	if page.Next >= min(end, page.End) {
		return page, nil
	}
	entries, err := held.Read(ctx, page.Next, int(min(end-page.Next, scanEntries)), scanBytes)
	if err != nil {
		return adminapi.Page{}, m.errReading(err)
	}
	page.First, _ = held.Bounds()
	if len(entries) == 0 {
		page.Next = page.End
	}
	for _, e := range entries {
		page.Next = e.Index + 1
		if e.Kind == storage.Message && e.Index < end {
			id := m.ids.IDOf(e.Position)
			page.Entries = append(page.Entries, adminapi.PageEntry{
				Ledger: id.Ledger, Entry: id.Entry, Origin: cmp.Or(e.Origin.Region, origin.Region),
				Surviving: e.Surviving, Data: e.Data,
			})
		}
	}
	return page, nil
}

// readable is a topic's entries as a consumer sees them: the whole log, or its compacted view.
type readable interface {
	dispatch.Log
	PositionOf(index int64) storage.Position
	LastMessage() (index int64, ok bool)
	Search(ctx context.Context, millis int64) (int64, error)
	NewCursor(ctx context.Context, name string, start int64, durable bool, attributes ...*storage.Attributes) (*storage.Cursor, error)
	Seek(ctx context.Context, cursor *storage.Cursor, index int64) error
}

type wholeLog struct{ *storage.Log }

func (wholeLog) Seek(ctx context.Context, cursor *storage.Cursor, index int64) error {
	return cursor.Seek(ctx, index)
}

func (m Messages) readable(view dispatch.View) readable {
	if compacted, ok := view.(readable); ok {
		return compacted
	}
	return wholeLog{m.log}
}

// nthUnacked is the cursor's, except that it does not count what is both trimmed and compacted away.
func (m Messages) nthUnacked(cursor *storage.Cursor, n int64) (index int64, found bool) {
	first, end := m.log.Bounds()
	if n < 1 || cursor.Floor() >= first {
		return cursor.NthUnacked(n)
	}
	held := m.log.WithTrimmedSurvivors()
	for index = cursor.Floor(); index < end; index = cursor.NextUnacked(index) {
		if next := held.Next(index); next > index {
			index = next
			continue
		}
		n--
		if n == 0 {
			return index, true
		}
		index++
	}
	return end, false
}

// entryIn returns nil for an entry that has been trimmed or compacted away.
func (m Messages) entryIn(ctx context.Context, log dispatch.Log, index int64) (*storage.Entry, error) {
	entries, err := log.Read(ctx, index, 1, 1)
	if err != nil {
		return nil, m.errReading(err)
	}
	if len(entries) == 0 || entries[0].Index != index {
		return nil, nil
	}
	return &entries[0], nil
}

func (m Messages) errReading(err error) error {
	return errcode.Unavailable.Errorf("reading %s: %v", m.name, err)
}

// lastEntry returns the last entry that a consumer could get, or nil.
func (m Messages) lastEntry(ctx context.Context, log readable) (*storage.Entry, error) {
	for {
		index, ok := log.LastMessage()
		if !ok {
			return nil, nil
		}
		entry, err := m.entryIn(ctx, log, index)
		if err != nil {
			if _, lost := m.log.Losses.LostRun(ctx, index); lost {
				return &storage.Entry{Index: index, Position: log.PositionOf(index)}, nil // its id is all that is wanted
			}
		}
		// Unless it has been trimmed or compacted away meanwhile.
		if err != nil || entry != nil {
			return entry, err
		}
		if err := ctx.Err(); err != nil {
			return nil, m.errReading(err)
		}
	}
}

// lastIndex returns the batch index of the last of count messages that compaction has left.
func lastIndex(surviving []uint64, count int32) int32 {
	if last, found := bitset.From(surviving).PreviousSet(uint(64*len(surviving) - 1)); found {
		return int32(last)
	}
	return count - 1
}

// startIn resolves a start position to an index of the log.
func (m Messages) startIn(ctx context.Context, log readable, place StartPosition) (messageid.Start, error) {
	if !place.Time.IsZero() {
		index, err := log.Search(ctx, place.Time.UnixMilli()) // by its producer's clock
		if err != nil {
			err = errcode.Unavailable.Errorf("searching %s: %v", m.name, err)
		}
		return messageid.Start{Index: index}, err
	}
	start, err := m.ids.Resolve(ctx, log, place.Position)
	if _, compacted := log.(*compaction.View); compacted {
		start = m.ids.ForTableView(start)
	}
	return start, err
}

// startAt returns the first entry from a target on, and which of its messages count if not all do.
func (m Messages) startAt(ctx context.Context, log readable, to Target) (start messageid.Start, remaining []uint64, err error) {
	if to.Excluded && to.BatchIndex < 0 {
		to.Position = messageid.Excluding(to.Position)
	}
	start, err = m.startIn(ctx, log, StartPosition{Position: to.Position, Time: to.Time})
	if !start.Exact {
		return start, nil, err
	}
	entry, err := m.entryIn(ctx, log, start.Index)
	if entry == nil {
		return start, nil, err
	}
	first := int64(max(to.BatchIndex, 0))
	if to.Excluded {
		first++
	}
	switch count := int64(entry.Count); {
	case first == 0:
	case first >= count || to.BatchIndex < 0:
		start.Index++
	default:
		remaining = bitset.New(uint(count)).FlipRange(uint(first), uint(count)).Words()
	}
	return start, remaining, nil
}

// findOlder looks for the first entry from low on that is not older than cutoff, and tells found how far it has come.
//
// Copies keep their origin's time, so a log is not in order of time, and an old
// copy says nothing of the entries before it. An old entry of this region's does,
// since they were there before it. So those are bisected, and the rest is read.
func (m Messages) findOlder(ctx context.Context, last *timedIndex, low, cutoff int64, found func(below int64) error) error {
	if old, err := m.olderThan(ctx, last, low, cutoff); !old {
		return err
	}
	_, end := m.log.Bounds()
	for high := end; low < high; {
		middle := low + (high-low)/2
		entry, err := m.entryIn(ctx, m.log, middle)
		if err != nil {
			// An entry with no sound copy is as old as the next that can be read shows it to be.
			next, err := ReadSkippingLost(ctx, m.log, middle, 1, 1)
			if err != nil {
				return m.errReading(err)
			}
			if len(next) == 0 {
				high = middle
				continue
			}
			entry = &next[0]
		}
		if entry == nil || entry.Time < cutoff && m.log.Origins.StartedHere(entry) {
			low = middle + 1
		} else {
			high = middle
		}
	}
	for count := 1; ; count = min(2*count, scanEntries) {
		if err := found(low); err != nil {
			return err
		}
		entries, err := m.log.Read(ctx, low, count, scanBytes)
		if len(entries) == 0 || low >= end {
			return err
		}
		for i := range entries {
			if entries[i].Kind == storage.Message && entries[i].Time >= cutoff {
				return found(entries[i].Index)
			}
		}
		low = entries[len(entries)-1].Index + 1
	}
}

// timedIndex is an entry's index and time. The zero value is none.
type timedIndex struct{ index, time int64 }

// olderThan reports whether the entry at an index is older than cutoff. It reads
// that entry only once the last one that it read for the purpose has grown old.
func (m Messages) olderThan(ctx context.Context, last *timedIndex, index, cutoff int64) (bool, error) {
	if known := last.time != 0 && (last.index == index || last.index < index && last.time >= cutoff); !known {
		entries, err := ReadSkippingLost(ctx, m.log, index, 1, 1)
		if len(entries) == 0 {
			return false, err
		}
		*last = timedIndex{index: index, time: entries[0].Time}
	}
	return last.time < cutoff, nil
}

// ReadSkippingLost reads as if the log's entries that have no sound copy were not there.
func ReadSkippingLost(ctx context.Context, log *storage.Log, from int64, maxEntries, maxBytes int) ([]storage.Entry, error) {
	for {
		entries, err := log.Read(ctx, from, maxEntries, maxBytes)
		if err == nil {
			return entries, nil
		}
		next, lost := log.Losses.LostRun(ctx, from)
		if !lost {
			return nil, err
		}
		from = next
	}
}
