package storage

import (
	"context"
	"fmt"

	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

var (
	// ErrNoBookie reports a node that has never stored ledgers.
	ErrNoBookie = ledger.ErrNoBookie
	// ErrBookieNeeded refuses to drain or remove a bookie that the region cannot do without.
	ErrBookieNeeded = ledger.ErrNeeded
)

// BookieInfo describes a node's bookie.
type BookieInfo struct {
	Draining bool `json:"draining"`
	// Ledgers is how many name it as a member. A drained bookie has none.
	Ledgers int `json:"ledgers"`
}

// Bookies describes the region's bookies, by node.
func (s *Service) Bookies(ctx context.Context) (map[string]BookieInfo, error) {
	records, err := s.ledgers.List(ctx)
	counts := map[string]int{}
	for _, record := range records {
		for _, member := range record.Members {
			counts[member.Node()]++
		}
	}
	bookies := map[string]BookieInfo{}
	for _, node := range s.node.RegisteredNodes() {
		if node.Bookie || counts[node.Name] > 0 {
			bookies[node.Name] = BookieInfo{Draining: s.bookieWatcher.Draining(node.Name), Ledgers: counts[node.Name]}
		}
	}
	return bookies, err
}

// Shortfall counts the ledgers that have fewer copies than they should.
type Shortfall = ledger.Shortfall

// Shortfall asks each bookie once, so it is cheap where Ledgers is not.
func (s *Service) Shortfall(ctx context.Context) Shortfall { return s.ledgers.Shortfall(ctx) }

// Drain starts or stops moving a node's ledgers to other bookies. They move in the background.
func (s *Service) Drain(ctx context.Context, node string, on bool) error {
	return s.bookieWatcher.Drain(ctx, node, on)
}

// RemoveBookie forgets the bookie of a node that is gone for good, once no ledger names it.
func (s *Service) RemoveBookie(ctx context.Context, node string) error {
	bookies, err := s.Bookies(ctx)
	if err != nil {
		return err
	}
	if count := bookies[node].Ledgers; count > 0 {
		return fmt.Errorf("%w: it is a member of %d ledgers; drain it first", ErrBookieNeeded, count)
	}
	return s.bookieWatcher.Remove(ctx, node)
}

// CaughtUp is closed once this node's bookie has fetched what it missed while it was down, or found that it cannot.
// Until then, stopping another bookie may leave entries with one copy, or none within reach.
func (s *Service) CaughtUp() <-chan struct{} {
	if s.local == nil {
		nothingMissed := make(chan struct{})
		close(nothingMissed)
		return nothingMissed
	}
	return s.local.CaughtUp()
}

// Writable returns why this node could not start a ledger now, such as too few bookies being up, or nil.
func (s *Service) Writable() error { return s.bookieWatcher.Writable(Placement{}) }

// WritableUnder is Writable for a ledger that a policy places.
func (s *Service) WritableUnder(p Placement) error { return s.bookieWatcher.Writable(p) }
