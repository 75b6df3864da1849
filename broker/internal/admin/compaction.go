package admin

import (
	"cmp"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
)

var compactionRoutes = []route{
	{get, topicPath + "/compaction", mayLookUp, (*api).getCompaction},
	{put, topicPath + "/compaction", tenantAdmin, changeCompaction(put, (*topic.Topic).Compact)},
	{del, topicPath + "/compaction", tenantAdmin, changeCompaction(del, func(t *topic.Topic) error { return t.Compaction().Drop() })},
}

func changeCompaction(method string, change func(*topic.Topic) error) func(*api, *request) (any, error) {
	return func(a *api, r *request) (any, error) {
		targets, err := a.topicOrPartitions(r)
		if err != nil {
			return nil, err
		}
		return nil, forEach(targets, func(name names.Topic) error {
			_, err := withTopic(a, r, name, forwardedCall{method: method, path: "/compaction"}, func(t *topic.Topic) (noContent, error) { return noContent{}, change(t) })
			return err
		})
	}
}

// getCompaction answers for a partitioned topic with the partition that is furthest from success.
func (a *api) getCompaction(r *request) (any, error) {
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	all, err := mapConcurrently(targets, func(name names.Topic) (compaction.Status, error) {
		return withTopic(a, r, name, forwardedCall{method: get, path: "/compaction"}, func(t *topic.Topic) (compaction.Status, error) {
			return t.Compaction().Status(), nil
		})
	})
	order := []string{compaction.Running, compaction.Failed, compaction.NotRun, compaction.Succeeded}
	return slices.MinFunc(all, func(a, b compaction.Status) int {
		return cmp.Compare(slices.Index(order, a.Status), slices.Index(order, b.Status))
	}), err
}
