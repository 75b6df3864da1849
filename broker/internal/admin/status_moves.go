package admin

import (
	"github.com/geminga-mq/geminga/broker/internal/failover"
)

// checkMoves lists where the clients of moved namespaces are, and reports those that no region serves.
func (s *status) checkMoves(summaries []failover.Summary) {
	s.Failovers = nonNilSlice(summaries)
	var problems []string
	for _, summary := range summaries {
		problems = append(problems, summary.Problems...)
	}
	s.addProblemsUpToLimit(problems, "%d more problems concern the failover of namespaces")
}
