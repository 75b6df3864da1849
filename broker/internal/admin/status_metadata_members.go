package admin

import (
	"strings"

	"github.com/geminga-mq/geminga/cluster"
)

// checkMetadataMembers reports a region that has fewer copies of its metadata than it is meant to.
func (s *status) checkMetadataMembers(members cluster.MetadataMembers) {
	for _, name := range members.Awaited {
		s.addProblem("node %s is to keep the region's metadata and has not joined, so only %s can be relied on for that; start every new node",
			name, strings.Join(members.Voters, ", "))
	}
}
