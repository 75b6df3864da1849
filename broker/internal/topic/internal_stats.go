package topic

import (
	"fmt"
	"strings"

	"github.com/geminga-mq/geminga/storage"
)

// InternalStats describes a topic's log in Pulsar's JSON. What a log does not keep track of is left out.
type InternalStats struct {
	EntriesAddedCounter  int64                  `json:"entriesAddedCounter"` // since the log was created
	NumberOfEntries      int64                  `json:"numberOfEntries"`
	TotalSize            int64                  `json:"totalSize"`
	CurrentLedgerEntries int64                  `json:"currentLedgerEntries"`
	CurrentLedgerSize    int64                  `json:"currentLedgerSize"`
	LastConfirmedEntry   string                 `json:"lastConfirmedEntry"`
	State                string                 `json:"state"`
	Ledgers              []LedgerStats          `json:"ledgers"`
	Cursors              map[string]CursorStats `json:"cursors"`
	SchemaLedgers        []LedgerStats          `json:"schemaLedgers"`
	CompactedLedger      LedgerStats            `json:"compactedLedger"`
}

// LedgerStats describes one ledger.
type LedgerStats struct {
	ID        int64 `json:"ledgerId"`
	Entries   int64 `json:"entries"`
	Size      int64 `json:"size"`
	Offloaded bool  `json:"offloaded"`
}

// CursorStats describes where a subscription stands.
type CursorStats struct {
	MarkDeletePosition string `json:"markDeletePosition"`
	// MessagesConsumedCounter is short of EntriesAddedCounter by the backlog.
	MessagesConsumedCounter int64 `json:"messagesConsumedCounter"`
	// The acked entries beyond the mark, as in Pulsar: "[(3:4..3:7],(3:9..4:0]]". At most maxShownRanges are shown.
	IndividuallyDeletedMessages string `json:"individuallyDeletedMessages"`
	State                       string `json:"state"`
}

const (
	maxShownRanges = 100
	// Finding the ranges walks the unacked entries between them, so it gives up after this many.
	maxWalkedEntries = 100_000
)

// InternalStats describes the topic's log.
func (t *Topic) InternalStats() InternalStats {
	log := t.log.Stats()
	_, end := t.log.Bounds()
	stats := InternalStats{
		EntriesAddedCounter: end, NumberOfEntries: log.Entries, TotalSize: log.Size,
		LastConfirmedEntry: t.positionText(end - 1), State: "LedgerOpened",
		Ledgers: []LedgerStats{}, Cursors: map[string]CursorStats{},
		SchemaLedgers: []LedgerStats{}, CompactedLedger: LedgerStats{ID: -1, Entries: -1, Size: -1},
	}
	if info, ok := t.log.CompactedInfo(); ok {
		stats.CompactedLedger = LedgerStats{ID: info.Ledger, Entries: info.Entries, Size: info.Bytes}
	}
	for _, ledger := range log.Ledgers {
		stats.Ledgers = append(stats.Ledgers, LedgerStats{ID: ledger.Ledger, Entries: ledger.Entries, Size: ledger.Bytes})
		stats.CurrentLedgerEntries, stats.CurrentLedgerSize = ledger.Entries, ledger.Bytes
	}
	for _, cursor := range t.log.Cursors() {
		stats.Cursors[cursor.Name()] = CursorStats{
			MarkDeletePosition:          t.positionText(cursor.Floor() - 1),
			MessagesConsumedCounter:     end - cursor.Backlog(),
			IndividuallyDeletedMessages: "[" + strings.Join(t.ackedRanges(cursor), ",") + "]",
			State:                       "Open",
		}
	}
	return stats
}

func (t *Topic) positionText(index int64) string {
	position := t.log.PositionOf(index)
	return fmt.Sprintf("%d:%d", position.Ledger, position.Entry)
}

func (t *Topic) ackedRanges(cursor *storage.Cursor) (ranges []string) {
	unacked, left := cursor.Floor(), cursor.Holes()
	for walked := 0; left > 0 && len(ranges) < maxShownRanges && walked < maxWalkedEntries; walked++ {
		next := cursor.NextUnacked(unacked + 1)
		if acked := next - unacked - 1; acked > 0 {
			ranges = append(ranges, fmt.Sprintf("(%s..%s]", t.positionText(unacked), t.positionText(next-1)))
			left -= acked
		}
		unacked = next
	}
	return ranges
}
