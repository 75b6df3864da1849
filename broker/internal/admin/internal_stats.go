package admin

import (
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
)

func (a *api) internalStats(r *request, name names.Topic) (stats.Internal, error) {
	return withTopic(a, r, name, forwardedCall{method: get, path: "/internalStats"}, func(t *topic.Topic) (stats.Internal, error) {
		return a.addSchemaLedgers(name, stats.InternalOf(t.Log())), nil
	})
}

func (a *api) getInternalStats(r *request) (any, error) {
	name, partitions, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	stats, err := a.internalStats(r, name)
	if err != nil && partitions > 0 && statusOf(err) == http.StatusNotFound {
		return nil, statusErrorf(http.StatusNotFound, "topic %s is partitioned: ask for its partitioned-internalStats", name)
	}
	return stats, err
}

func (a *api) getPartitionedInternalStats(r *request) (any, error) {
	name, count, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	if count == 0 {
		return nil, errNotPartitioned(name)
	}
	partitions := partitionsOf(name, count)
	all, err := mapConcurrently(partitions, func(partition names.Topic) (stats.Internal, error) { return a.internalStats(r, partition) })
	byName := jsonObject{}
	for i, stats := range all {
		byName[partitions[i].String()] = stats
	}
	return jsonObject{"metadata": partitionsData{count}, "partitions": byName}, err
}
