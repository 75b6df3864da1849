package admin

// checkLostBacklog reports backlog that a peer has dropped. A consumer would not get it after a failover, and
// replication will not restore it.
func (s *status) checkLostBacklog(r regionStatus) {
	if r.LostBacklog > 0 {
		s.addProblem("%s has dropped %d entries that replicated subscriptions here have yet to ack: consume or skip them here before a failover", r.Name, r.LostBacklog)
	}
}
