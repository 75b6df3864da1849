package topic

import (
	"cmp"
	"context"
	"math"
	"time"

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
		id.BatchIndex = lastIndex(entry.Surviving, metadata.Count)
	}
	return id, nil
}

// MessageIDAt returns the id of the first message that was published at or after a time, in Unix milliseconds.
func (m Messages) MessageIDAt(ctx context.Context, millis int64) (MessageID, error) {
	if err := m.requirePersistent("searched"); err != nil {
		return MessageID{}, err
	}
	index, err := m.searchIn(ctx, wholeLog{m.log}, millis)
	if err != nil {
		return MessageID{}, err
	}
	index, found := m.log.NthMessage(index, 1)
	if !found {
		return MessageID{}, errcode.NotFound.Errorf("topic %s has no message from that time on", m.name)
	}
	return m.idOf(m.log.PositionOf(index)), nil
}

// MessageAt returns the entry that has an id.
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

// Page is a run of a topic's entries, read without a subscription. Indexes count a log's entries across its ledgers.
type Page struct {
	// Incarnation tells the topic from an earlier or later one of its name, whose indexes mean something else.
	Incarnation uint64 `json:"life,string"`
	// First and End bound the indexes that the topic has now, and Next is where the following page starts.
	First   int64       `json:"first"`
	End     int64       `json:"end"`
	Next    int64       `json:"next"`
	Entries []PageEntry `json:"entries"`
}

// PageEntry is a message or a batch, as its producer sent it.
type PageEntry struct {
	Ledger int64  `json:"ledger"`
	Entry  int64  `json:"entry"`
	Origin string `json:"origin"`
	// Surviving has a 1 for each message that compaction has left in a thinned batch.
	Surviving []uint64 `json:"surviving,omitempty"`
	Data      []byte   `json:"data"`
}

// Scan returns about a megabyte of the entries from an index up to another, which is exclusive. It holds nothing back from trimming.
func (m Messages) Scan(ctx context.Context, from, end int64) (Page, error) {
	if err := m.requirePersistent("queried"); err != nil {
		return Page{}, err
	}
	held, origin := m.log.WithTrimmedSurvivors(), m.log.Origin()
	page := Page{Incarnation: origin.Incarnation, Entries: []PageEntry{}}
	page.First, page.End = held.Bounds()
	page.Next = max(from, page.First)
	if page.Next >= min(end, page.End) {
		return page, nil
	}
	entries, err := held.Read(ctx, page.Next, int(min(end-page.Next, scanEntries)), scanBytes)
	if err != nil {
		return Page{}, errcode.Unavailable.Errorf("reading %s: %v", m.name, err)
	}
	page.First, _ = held.Bounds()
	if len(entries) == 0 {
		page.Next = page.End
	}
	for _, e := range entries {
		page.Next = e.Index + 1
		if e.Kind == storage.Message && e.Index < end {
			id := m.ids.IDOf(e.Position)
			page.Entries = append(page.Entries, PageEntry{
				Ledger: id.Ledger, Entry: id.Entry, Origin: cmp.Or(e.Origin.Region, origin.Region),
				Surviving: e.Surviving, Data: e.Data,
			})
		}
	}
	return page, nil
}
