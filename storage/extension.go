package storage

import (
	"context"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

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
