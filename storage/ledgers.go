package storage

import (
	"context"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// LedgerInfo describes a ledger to an operator.
type LedgerInfo struct {
	ID int64 `json:"id"`
	// State is OPEN, IN_RECOVERY or CLOSED.
	State string `json:"state"`
	// Members are the names of the nodes that keep it.
	Members     []string `json:"members"`
	WriteQuorum int      `json:"writeQuorum"`
	AckQuorum   int      `json:"ackQuorum"`
	Entries     int64    `json:"entries"`
	Bytes       int64    `json:"bytes"`
	// WantedCopies is how many the region's setting or the topic's policy asks for now. A stopped node does not say.
	WantedCopies int `json:"wantedCopies,omitempty"`
	// UnderReplicated is true unless it has that many members, and every one answers that it has every entry.
	UnderReplicated bool              `json:"underReplicated"`
	Metadata        map[string]string `json:"metadata"`
}

// Ledgers lists, in order of id, the region's ledgers whose metadata passes every filter, asking their members what they hold.
func (s *Service) Ledgers(ctx context.Context, filters ...func(metadata map[string]string) bool) ([]LedgerInfo, error) {
	records, err := s.ledgers.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, passes := range filters {
		records = slices.DeleteFunc(records, func(record ledger.Ledger) bool { return !passes(record.Metadata) })
	}
	var mu sync.Mutex
	statuses := make(map[int64]ledger.CopyStatus, len(records))
	tasks.Each(records, 64, func(record ledger.Ledger) {
		status := s.ledgers.CopyStatus(ctx, record)
		mu.Lock()
		defer mu.Unlock()
		statuses[record.ID] = status
	})

	written := s.openLedgers()
	infos := make([]LedgerInfo, len(records))
	for i, record := range records {
		status := statuses[record.ID]
		size := status.Size
		if exact, ok := written[record.ID]; ok && record.State != ledger.Closed {
			size = exact
		}
		infos[i] = describeLedger(record, size, status.Complete)
		infos[i].setWantedCopies(s.bookieWatcher.WantedCopies(record))
	}
	return infos, ctx.Err()
}

func describeLedger(record ledger.Ledger, size ledger.Point, complete bool) LedgerInfo {
	info := LedgerInfo{
		ID: record.ID, State: string(record.State), WriteQuorum: len(record.Members), AckQuorum: record.AckQuorum,
		Entries: size.Entries, Bytes: size.Bytes, UnderReplicated: !complete, Metadata: record.Metadata,
	}
	for _, member := range record.Members {
		info.Members = append(info.Members, member.Node())
	}
	return info
}

// openLedgers returns the sizes of the ledgers that this node's logs are writing.
func (s *Service) openLedgers() map[int64]ledger.Point {
	s.mu.Lock()
	defer s.mu.Unlock()
	sizes := map[int64]ledger.Point{}
	for l := range s.logs {
		l.mu.Lock()
		if l.writer.open != nil {
			sizes[l.writer.open.record.ID], _ = l.writer.open.writer.Confirmed()
		}
		l.mu.Unlock()
	}
	return sizes
}

// ExtendLedgers gives more members to the ledgers that have fewer copies than are now wanted, until stop.
// placementOf says what a topic's policies ask, and whether this node is the one to see to its ledgers.
func (s *Service) ExtendLedgers(placementOf func(context.Context, names.Topic) (p Placement, responsible bool, err error)) (stop func()) {
	return s.ledgers.Extend(func(ctx context.Context, topic names.Topic) (ledger.Placement, bool, error) {
		p, responsible, err := placementOf(ctx, topic)
		return ledger.Placement(p), responsible, err
	}, s.logger)
}

// setWantedCopies records how many copies the ledger should have.
func (info *LedgerInfo) setWantedCopies(copies int) {
	info.WantedCopies = copies
	info.UnderReplicated = info.UnderReplicated || len(info.Members) < copies
}
