package dispatch

// Lease is a right to deliver that can end at any instant, such as while the process is stopped.
type Lease interface{ Over() bool }

// SetLease has the subscription ask before each delivery, and make none once the lease is over.
func (s *Subscription) SetLease(l Lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.core.lease = l
	s.wakePump()
}
