package admin

import (
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
)

func (a *api) stats(r *request, name names.Topic) (topic.Stats, error) {
	return withTopic(a, r, name, forwardedCall{method: get, path: "/stats"}, func(t *topic.Topic) (topic.Stats, error) {
		return t.Stats(), nil
	})
}

// checkStats puts each topic's stats to a test.
func (a *api) checkStats(r *request, topics []names.Topic, test func(names.Topic, topic.Stats) error) error {
	return forEach(topics, func(name names.Topic) error {
		stats, err := a.stats(r, name)
		if err != nil {
			return err
		}
		return test(name, stats)
	})
}

// filteredStats leaves out what the query excludes.
func (a *api) filteredStats(r *request, name names.Topic) (topic.Stats, error) {
	stats, err := a.stats(r, name)
	if r.boolQuery("excludePublishers") {
		stats.Publishers = []topic.PublisherStats{}
	}
	if r.boolQuery("excludeConsumers") {
		for key, subscription := range stats.Subscriptions {
			subscription.Consumers = []topic.ConsumerStats{}
			stats.Subscriptions[key] = subscription
		}
	}
	return stats, err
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
	topic.Stats
	Metadata   partitionsData         `json:"metadata"`
	Partitions map[string]topic.Stats `json:"partitions"`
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
	all, err := mapConcurrently(partitions, func(partition names.Topic) (topic.Stats, error) { return a.filteredStats(r, partition) })
	if err != nil {
		return nil, err
	}
	result := partitionedStats{Stats: sumStats(all), Metadata: partitionsData{count}, Partitions: map[string]topic.Stats{}}
	if !r.query.Has("perPartition") || r.boolQuery("perPartition") {
		for i, stats := range all {
			result.Partitions[partitions[i].String()] = stats
		}
	}
	return result, nil
}

// sumStats describes partitions as one topic. A client is listed once for each partition that it uses.
func sumStats(all []topic.Stats) topic.Stats {
	sum := topic.Stats{
		Publishers:    []topic.PublisherStats{},
		Subscriptions: map[string]topic.SubscriptionStats{},
		Replication:   map[string]topic.ReplicationStats{},
		Exposure:      topic.Exposure{OnlyHere: topic.NothingUnsent()},
	}
	for _, s := range all {
		sum.MsgRateIn += s.MsgRateIn
		sum.MsgThroughputIn += s.MsgThroughputIn
		sum.MsgRateOut += s.MsgRateOut
		sum.MsgThroughputOut += s.MsgThroughputOut
		sum.MsgInCounter += s.MsgInCounter
		sum.BytesInCounter += s.BytesInCounter
		sum.MsgOutCounter += s.MsgOutCounter
		sum.BytesOutCounter += s.BytesOutCounter
		sum.StorageSize += s.StorageSize
		sum.BacklogSize += s.BacklogSize
		sum.MemoryBytes += s.MemoryBytes
		sum.BlockedOnMemory = max(sum.BlockedOnMemory, s.BlockedOnMemory)
		sum.Evictions = sum.Evictions.Plus(s.Evictions)
		sum.LastPublishTimestamp = max(sum.LastPublishTimestamp, s.LastPublishTimestamp)
		if sum.CreationTimestamp == 0 || s.CreationTimestamp < sum.CreationTimestamp {
			sum.CreationTimestamp = s.CreationTimestamp
		}
		sum.DeduplicationStatus = s.DeduplicationStatus
		sum.Compaction = addCompaction(sum.Compaction, s.Compaction)
		sum.Publishers = append(sum.Publishers, s.Publishers...)
		addByKey(sum.Subscriptions, s.Subscriptions, addSubscription)
		sum.Exposure = sum.Plus(s.Exposure)
		addByKey(sum.Replication, s.Replication, addReplication)
	}
	if sum.MsgRateIn > 0 {
		sum.AverageMsgSize = sum.MsgThroughputIn / sum.MsgRateIn
	}
	return sum
}

func addByKey[T any](sums, values map[string]T, add func(sum, value T) T) {
	for key, value := range values {
		if sum, seen := sums[key]; seen {
			value = add(sum, value)
		}
		sums[key] = value
	}
}

func addSubscription(sum, s topic.SubscriptionStats) topic.SubscriptionStats {
	sum.MsgRateOut += s.MsgRateOut
	sum.MsgThroughputOut += s.MsgThroughputOut
	sum.MsgOutCounter += s.MsgOutCounter
	sum.BytesOutCounter += s.BytesOutCounter
	sum.MsgRateRedeliver += s.MsgRateRedeliver
	sum.MessageAckRate += s.MessageAckRate
	sum.UnackedMessages += s.UnackedMessages
	sum.LastConsumedTimestamp = max(sum.LastConsumedTimestamp, s.LastConsumedTimestamp)
	sum.LastAckedTimestamp = max(sum.LastAckedTimestamp, s.LastAckedTimestamp)
	sum.LastFlowTimestamp = max(sum.LastFlowTimestamp, s.LastFlowTimestamp)
	sum.MsgBacklog += s.MsgBacklog
	sum.MsgDelayed += s.MsgDelayed
	sum.MsgBacklogNoDelayed += s.MsgBacklogNoDelayed
	sum.BacklogSize += s.BacklogSize
	sum.AckedAhead += s.AckedAhead
	sum.AckStateBytes += s.AckStateBytes
	sum.RefusedAcks += s.RefusedAcks
	sum.BlockedOnAckState = sum.BlockedOnAckState || s.BlockedOnAckState
	sum.MsgRateExpired += s.MsgRateExpired
	sum.TotalMsgExpired += s.TotalMsgExpired
	sum.TotalMsgEvicted += s.TotalMsgEvicted
	sum.TotalMsgDropped += s.TotalMsgDropped
	sum.LastExpireTimestamp = max(sum.LastExpireTimestamp, s.LastExpireTimestamp)
	sum.BlockedSubscriptionOnUnackedMsgs = sum.BlockedSubscriptionOnUnackedMsgs || s.BlockedSubscriptionOnUnackedMsgs
	sum.IsReplicated = sum.IsReplicated && s.IsReplicated
	sum.Replicated = sum.Replicated && s.Replicated
	ackSync := map[string]topic.AckSyncStats{}
	addByKey(ackSync, sum.AckSync, topic.AckSyncStats.Worse)
	addByKey(ackSync, s.AckSync, topic.AckSyncStats.Worse)
	sum.AckSync = ackSync
	sum.Consumers = append(sum.Consumers, s.Consumers...)
	return sum
}

func addReplication(sum, s topic.ReplicationStats) topic.ReplicationStats {
	sum.Connected = sum.Connected && s.Connected
	sum.ReplicationBacklog += s.ReplicationBacklog
	sum.ReplicationDelayInSeconds = max(sum.ReplicationDelayInSeconds, s.ReplicationDelayInSeconds)
	sum.MsgRateIn += s.MsgRateIn
	sum.MsgThroughputIn += s.MsgThroughputIn
	sum.MsgRateOut += s.MsgRateOut
	sum.MsgThroughputOut += s.MsgThroughputOut
	sum.MsgInCount += s.MsgInCount
	sum.BytesInCount += s.BytesInCount
	sum.MsgOutCount += s.MsgOutCount
	sum.BytesOutCount += s.BytesOutCount
	sum.Lag = sum.Plus(s.Lag)
	if sum.OldestAgeMillis == nil {
		sum.ReplicationDelayInSeconds = -1
	}
	return sum
}
