package admin

// checkLostBacklog tells of a backlog that a consumer would not get after a failover, and that no copying will mend.
func (s *status) checkLostBacklog(r regionStatus) {
	if r.LostBacklog > 0 {
		s.addProblem("%s has dropped %d entries that replicated subscriptions here have yet to ack: consume or skip them here before a failover", r.Name, r.LostBacklog)
	}
}
