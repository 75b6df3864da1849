package storage

import "github.com/geminga-mq/geminga/storage/internal/ledger"

// Writable returns why this node could not start a ledger now, such as too few bookies being up, or nil.
func (s *Service) Writable() error { return s.bookieWatcher.Writable(ledger.Placement{}) }

// WritableUnder is Writable for a ledger that a policy places.
func (s *Service) WritableUnder(p Placement) error {
	return s.bookieWatcher.Writable(ledger.Placement(p))
}
