package stats

import (
	"github.com/geminga-mq/geminga/broker/adminapi"
)

// Sum describes partitions as one topic. A client is listed once for each partition that it uses.
func Sum(all []Topic) Topic {
	sum := Topic{
		Publishers:    []Publisher{},
		Subscriptions: map[string]Subscription{},
		Replication:   map[string]Replication{},
		Exposure:      adminapi.Exposure{OnlyHere: adminapi.NothingUnsent()},
	}
	for _, s := range all {
		sum.Rates = sum.Rates.Plus(s.Rates)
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
		sum.Compaction.Removed += s.Compaction.Removed
		sum.Compaction.Duration = max(sum.Compaction.Duration, s.Compaction.Duration)
		sum.Compaction.Succeeded = max(sum.Compaction.Succeeded, s.Compaction.Succeeded)
		sum.Compaction.Failed = max(sum.Compaction.Failed, s.Compaction.Failed)
		sum.Publishers = append(sum.Publishers, s.Publishers...)
		addByKey(sum.Subscriptions, s.Subscriptions, addSubscription)
		sum.Exposure = sum.Exposure.Plus(s.Exposure)
		addByKey(sum.Replication, s.Replication, addReplication)
	}
	sum.AverageMsgSize = ratio(sum.MsgThroughputIn, sum.MsgRateIn)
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

func addSubscription(sum, s Subscription) Subscription {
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
	ackSync := map[string]AckSync{}
	addByKey(ackSync, sum.AckSync, AckSync.worse)
	addByKey(ackSync, s.AckSync, AckSync.worse)
	sum.AckSync = ackSync
	sum.Consumers = append(sum.Consumers, s.Consumers...)
	return sum
}

func addReplication(sum, s Replication) Replication {
	sum.Connected = sum.Connected && s.Connected
	sum.ReplicationBacklog += s.ReplicationBacklog
	sum.ReplicationDelayInSeconds = max(sum.ReplicationDelayInSeconds, s.ReplicationDelayInSeconds)
	sum.Rates = sum.Rates.Plus(s.Rates)
	sum.MsgInCount += s.MsgInCount
	sum.BytesInCount += s.BytesInCount
	sum.MsgOutCount += s.MsgOutCount
	sum.BytesOutCount += s.BytesOutCount
	sum.Lag = sum.Lag.Plus(s.Lag)
	if sum.OldestAgeMillis == nil {
		sum.ReplicationDelayInSeconds = -1
	}
	return sum
}
