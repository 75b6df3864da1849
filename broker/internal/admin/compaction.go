package admin

import (
	"cmp"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
)

var compactionRoutes = []route{
	{get, topicPath + "/compaction", mayLookUp, (*api).getCompaction},
	{put, topicPath + "/compaction", tenantAdmin, changeCompaction(put, (*topic.Topic).Compact)},
	{del, topicPath + "/compaction", tenantAdmin, changeCompaction(del, (*topic.Topic).DropCompacted)},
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
	all, err := mapConcurrently(targets, func(name names.Topic) (topic.CompactionStatus, error) {
		return withTopic(a, r, name, forwardedCall{method: get, path: "/compaction"}, func(t *topic.Topic) (topic.CompactionStatus, error) {
			status, _ := t.Compaction()
			return status, nil
		})
	})
	order := []string{topic.CompactionRunning, topic.CompactionFailed, topic.CompactionNotRun, topic.CompactionSucceeded}
	return slices.MinFunc(all, func(a, b topic.CompactionStatus) int {
		return cmp.Compare(slices.Index(order, a.Status), slices.Index(order, b.Status))
	}), err
}

func addCompaction(sum, s topic.CompactionStats) topic.CompactionStats {
	return topic.CompactionStats{
		Removed: sum.Removed + s.Removed, Duration: max(sum.Duration, s.Duration),
		Succeeded: max(sum.Succeeded, s.Succeeded), Failed: max(sum.Failed, s.Failed),
	}
}
