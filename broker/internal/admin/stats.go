package admin

import (
	"cmp"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// statsHandlers describe a topic, or all of its partitions.
type statsHandlers struct {
	find   finder
	reader *ops.Reader
}

func (h *statsHandlers) routes() []route {
	return []route{
		on(ops.StatsRoute, mayLookUp, with(h.find.topic, ofOneLog(h.filteredStats, "partitioned-stats"))),
		on(ops.InternalStatsRoute, mayLookUp, with(h.find.topic, ofOneLog(h.internalStats, "partitioned-internalStats"))),
		on(get+ops.TopicPath+"/partitioned-stats", mayLookUp, with(h.find.partitionedTopic, h.getPartitionedStats)),
		on(get+ops.TopicPath+"/partitioned-internalStats", mayLookUp, with(h.find.partitionedTopic, h.getPartitionedInternalStats)),
		on(get+ops.TopicPath+"/internal-info", tenantAdmin, with(h.find.topic, h.getInternalInfo)),
	}
}

// ofOneLog describes a topic that has no partitions, and for one that has, names the route to use instead.
func ofOneLog[T any](describe func(*request, names.Topic) (T, error), instead string) func(*request, ops.Topic) (any, error) {
	return func(r *request, t ops.Topic) (any, error) {
		described, err := describe(r, t.Name)
		if t.Partitions > 0 && errcode.Of(err) == errcode.NotFound {
			return nil, errcode.NotFound.Errorf("topic %s is partitioned: ask for its %s", t.Name, instead)
		}
		return described, err
	}
}

// ofPartitions describes each partition, in order and by its full name.
func ofPartitions[T any](r *request, t ops.Topic, describe func(*request, names.Topic) (T, error)) ([]T, map[string]T, error) {
	all, err := tasks.Map(t.Logs(), func(partition names.Topic) (T, error) { return describe(r, partition) })
	byName := map[string]T{}
	for i, described := range all {
		byName[t.Name.WithPartition(i).String()] = described
	}
	return all, byName, err
}

// filteredStats leaves out what the query excludes.
func (h *statsHandlers) filteredStats(r *request, name names.Topic) (stats.Topic, error) {
	found, err := h.reader.Stats(r.ctx, r.caller, name)
	if r.boolQuery("excludePublishers") {
		found.Publishers = []stats.Publisher{}
	}
	if r.boolQuery("excludeConsumers") {
		for key, subscription := range found.Subscriptions {
			subscription.Consumers = []stats.Consumer{}
			found.Subscriptions[key] = subscription
		}
	}
	return found, err
}

type partitionedStats struct {
	stats.Topic
	Metadata   partitionsData         `json:"metadata"`
	Partitions map[string]stats.Topic `json:"partitions"`
}

func (h *statsHandlers) getPartitionedStats(r *request, t ops.Topic) (any, error) {
	all, byName, err := ofPartitions(r, t, h.filteredStats)
	if err != nil {
		return nil, err
	}
	if r.query.Has("perPartition") && !r.boolQuery("perPartition") {
		clear(byName)
	}
	return partitionedStats{stats.Sum(all), partitionsData{t.Partitions}, byName}, nil
}

func (h *statsHandlers) internalStats(r *request, name names.Topic) (stats.Internal, error) {
	return h.reader.InternalStats(r.ctx, r.caller, name)
}

func (h *statsHandlers) getPartitionedInternalStats(r *request, t ops.Topic) (any, error) {
	_, byName, err := ofPartitions(r, t, h.internalStats)
	return jsonObject{"metadata": partitionsData{t.Partitions}, "partitions": byName}, err
}

// getInternalInfo gives what internalStats does, in the shape of Pulsar's record of a managed ledger.
func (h *statsHandlers) getInternalInfo(r *request, t ops.Topic) (any, error) {
	if t.Partitions == 0 {
		return h.internalInfo(r, t.Name)
	}
	_, byName, err := ofPartitions(r, t, h.internalInfo)
	return jsonObject{"partitionTopicMetaData": partitionsData{t.Partitions}, "partitions": byName}, err
}

func (h *statsHandlers) internalInfo(r *request, name names.Topic) (jsonObject, error) {
	log, err := h.internalStats(r, name)
	if err != nil {
		return nil, err
	}
	cursors := jsonObject{}
	for subscription, cursor := range log.Cursors {
		var ledger, entry int64
		_, unreadable := fmt.Sscanf(cursor.MarkDeletePosition, "%d:%d", &ledger, &entry)
		cursors[subscription] = jsonObject{"markDelete": jsonObject{"ledgerId": ledger, "entryId": entry}}
		err = cmp.Or(err, unreadable)
	}
	stats, unavailable := h.reader.Stats(r.ctx, r.caller, name)
	created := time.UnixMilli(stats.CreationTimestamp).UTC().Format("2006-01-02T15:04:05.000Z")
	return jsonObject{"creationDate": created, "ledgers": log.Ledgers, "cursors": cursors}, cmp.Or(err, unavailable)
}
