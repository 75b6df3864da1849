package storage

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
