package admin

import (
	"github.com/geminga-mq/geminga/broker/internal/failover"
)

// judgeMoves lists where the clients of moved namespaces are, and reports those that no region serves.
func (s *status) judgeMoves(summaries []failover.Summary) {
	s.Failovers = list(summaries)
	var problems []string
	for _, summary := range summaries {
		problems = append(problems, summary.Problems...)
	}
	s.noteFirst(problems, "%d more problems concern the failover of namespaces")
}
