package stats

import (
	"fmt"
	"strings"

	"github.com/geminga-mq/geminga/storage"
)

// Internal describes a topic's log in Pulsar's JSON. What a log does not keep track of is left out.
type Internal struct {
	EntriesAddedCounter  int64             `json:"entriesAddedCounter"` // since the log was created
	NumberOfEntries      int64             `json:"numberOfEntries"`
	TotalSize            int64             `json:"totalSize"`
	CurrentLedgerEntries int64             `json:"currentLedgerEntries"`
	CurrentLedgerSize    int64             `json:"currentLedgerSize"`
	LastConfirmedEntry   string            `json:"lastConfirmedEntry"`
	State                string            `json:"state"`
	Ledgers              []Ledger          `json:"ledgers"`
	Cursors              map[string]Cursor `json:"cursors"`
	SchemaLedgers        []Ledger          `json:"schemaLedgers"`
	CompactedLedger      Ledger            `json:"compactedLedger"`
}

type Ledger struct {
	ID        int64 `json:"ledgerId"`
	Entries   int64 `json:"entries"`
	Size      int64 `json:"size"`
	Offloaded bool  `json:"offloaded"`
	// Timestamp is when its last entry was written, in Unix milliseconds.
	Timestamp int64 `json:"timestamp,omitempty"`
	// These two are there if they were asked for, since that takes a call to each member.
	Metadata        string `json:"metadata,omitempty"`
	UnderReplicated *bool  `json:"underReplicated,omitempty"`
}

type Cursor struct {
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

func InternalOf(log *storage.Log) Internal {
	held := log.Stats()
	_, end := log.Bounds()
	stats := Internal{
		EntriesAddedCounter: end, NumberOfEntries: held.Entries, TotalSize: held.Size,
		LastConfirmedEntry: positionText(log, end-1), State: "LedgerOpened",
		Ledgers: []Ledger{}, Cursors: map[string]Cursor{},
		SchemaLedgers: []Ledger{}, CompactedLedger: Ledger{ID: -1, Entries: -1, Size: -1},
	}
	if info, ok := log.Compactor.Info(); ok {
		stats.CompactedLedger = Ledger{ID: info.Ledger, Entries: info.Entries, Size: info.Bytes}
	}
	for _, ledger := range held.Ledgers {
		stats.Ledgers = append(stats.Ledgers, Ledger{ID: ledger.Ledger, Entries: ledger.Entries, Size: ledger.Bytes, Timestamp: ledger.Written})
		stats.CurrentLedgerEntries, stats.CurrentLedgerSize = ledger.Entries, ledger.Bytes
	}
	for _, cursor := range log.Cursors() {
		stats.Cursors[cursor.Name()] = Cursor{
			MarkDeletePosition:          positionText(log, cursor.Floor()-1),
			MessagesConsumedCounter:     end - cursor.Backlog(),
			IndividuallyDeletedMessages: "[" + strings.Join(ackedRanges(log, cursor), ",") + "]",
			State:                       "Open",
		}
	}
	return stats
}

func positionText(log *storage.Log, index int64) string {
	position := log.PositionOf(index)
	return fmt.Sprintf("%d:%d", position.Ledger, position.Entry)
}

func ackedRanges(log *storage.Log, cursor *storage.Cursor) (ranges []string) {
	unacked, left := cursor.Floor(), cursor.Holes()
	for walked := 0; left > 0 && len(ranges) < maxShownRanges && walked < maxWalkedEntries; walked++ {
		next := cursor.NextUnacked(unacked + 1)
		if acked := next - unacked - 1; acked > 0 {
			ranges = append(ranges, fmt.Sprintf("(%s..%s]", positionText(log, unacked), positionText(log, next-1)))
			left -= acked
		}
		unacked = next
	}
	return ranges
}
