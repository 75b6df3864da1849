package admin

import (
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
)

func (a *api) stats(r *request, name names.Topic) (stats.Topic, error) {
	return withTopic(a, r, name, forwardedCall{method: get, path: "/stats"}, func(t *topic.Topic) (stats.Topic, error) {
		return stats.Of(t.Snapshot()), nil
	})
}

// checkStats puts each topic's stats to a test.
func (a *api) checkStats(r *request, topics []names.Topic, test func(names.Topic, stats.Topic) error) error {
	return forEach(topics, func(name names.Topic) error {
		stats, err := a.stats(r, name)
		if err != nil {
			return err
		}
		return test(name, stats)
	})
}

// filteredStats leaves out what the query excludes.
func (a *api) filteredStats(r *request, name names.Topic) (stats.Topic, error) {
	all, err := a.stats(r, name)
	if r.boolQuery("excludePublishers") {
		all.Publishers = []stats.Publisher{}
	}
	if r.boolQuery("excludeConsumers") {
		for key, subscription := range all.Subscriptions {
			subscription.Consumers = []stats.Consumer{}
			all.Subscriptions[key] = subscription
		}
	}
	return all, err
}

func (a *api) getStats(r *request) (any, error) {
	name, partitions, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	stats, err := a.filteredStats(r, name)
	if err != nil && partitions > 0 && statusOf(err) == http.StatusNotFound {
		return nil, statusErrorf(http.StatusNotFound, "topic %s is partitioned: ask for its partitioned-stats", name)
	}
	return stats, err
}

type partitionedStats struct {
	stats.Topic
	Metadata   partitionsData         `json:"metadata"`
	Partitions map[string]stats.Topic `json:"partitions"`
}

func (a *api) getPartitionedStats(r *request) (any, error) {
	name, count, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	if count == 0 {
		return nil, errNotPartitioned(name)
	}
	partitions := partitionsOf(name, count)
	all, err := mapConcurrently(partitions, func(partition names.Topic) (stats.Topic, error) { return a.filteredStats(r, partition) })
	if err != nil {
		return nil, err
	}
	result := partitionedStats{Topic: stats.Sum(all), Metadata: partitionsData{count}, Partitions: map[string]stats.Topic{}}
	if !r.query.Has("perPartition") || r.boolQuery("perPartition") {
		for i, stats := range all {
			result.Partitions[partitions[i].String()] = stats
		}
	}
	return result, nil
}
