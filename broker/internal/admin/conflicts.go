package admin

import (
	"fmt"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func (a *api) listConflicts(r *request) (any, error) {
	conflicts, err := a.Catalog.Conflicts.List(r.ctx)
	if err != nil {
		return nil, err
	}
	hidden, err := a.shadowedTopicConflicts(r)
	return append(nonNilSlice(conflicts), hidden...), err
}

// shadowedTopicConflicts finds this region's plain topics whose names another region has given to partitioned ones.
func (a *api) shadowedTopicConflicts(r *request) (conflicts []policy.Conflict, err error) {
	logs, err := a.Storage.Logs(r.ctx, "")
	for _, log := range logs {
		name, notATopic := names.TopicOfLog(log)
		if count := a.Catalog.Partitions.Count(name); notATopic == nil && count > 0 {
			conflicts = append(conflicts, policy.Conflict{
				ID: "hidden/" + log, Kind: policy.Impossible, Subject: name.String(), Field: "partitions", FoundBy: a.Node.Region(),
				Lost: policy.ConflictValue{Value: "0", Region: a.Node.Region()}, Kept: policy.ConflictValue{Value: fmt.Sprint(count)},
				Reason: "it was made with partitions in one region and without in another: its messages are kept here, but new clients reach only the partitions",
			})
		}
	}
	return conflicts, err
}
