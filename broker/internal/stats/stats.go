// Package stats describes topics to operators: as the JSON of Pulsar's admin API, and as Prometheus metrics. Both are
// read from the topic when somebody asks, so they cost nothing in between.
//
// [Of] describes one topic, [Sum] the partitions of one, and [InternalOf] a topic's log. A [Collector] gives the metrics
// of all loaded topics. To add a metric, add a row to a table in metrics.go.
package stats

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Topic describes a topic, under the JSON names of Pulsar's admin API. Rates are
// per second, counters run from when the topic was loaded, timestamps are in
// milliseconds, and backlogs count entries.
type Topic struct {
	adminapi.Rates
	MsgInCounter         int64                   `json:"msgInCounter"`
	BytesInCounter       int64                   `json:"bytesInCounter"`
	MsgOutCounter        int64                   `json:"msgOutCounter"`
	BytesOutCounter      int64                   `json:"bytesOutCounter"`
	AverageMsgSize       float64                 `json:"averageMsgSize"`
	StorageSize          int64                   `json:"storageSize"`
	BacklogSize          int64                   `json:"backlogSize"`
	LastPublishTimestamp int64                   `json:"lastPublishTimeStamp"`
	CreationTimestamp    int64                   `json:"topicCreationTimeStamp"`
	DeduplicationStatus  string                  `json:"deduplicationStatus"`
	Publishers           []Publisher             `json:"publishers"`
	Subscriptions        map[string]Subscription `json:"subscriptions"`
	Replication          map[string]Replication  `json:"replication"`
	OwnerBroker          string                  `json:"ownerBroker,omitempty"`
	// The backlog quotas in bytes and in seconds, or -1.
	QuotaSize      int64 `json:"backlogQuotaLimitSize"`
	QuotaTime      int64 `json:"backlogQuotaLimitTime"`
	TimesThrottled int64 `json:"publishRateLimitedTimes"`
	BacklogTimes
	AckedRanges
	absentFromTopics
	adminapi.Exposure
	Compaction compaction.Stats `json:"compaction"`
	// Ours: what the topic lost to a nearly full disk while it had no subscription.
	Evictions storage.Evictions `json:"evictedForDiskSpace"`
	// Ours: about what the topic takes of its node's memory, and why that keeps messages out, if it does.
	MemoryBytes     int64  `json:"memoryBytes"`
	BlockedOnMemory string `json:"blockedOnMemory,omitempty"`
}

// absentFromTopics and absentFromSubscriptions count what never happens here, for the tools that expect the fields.
type absentFromTopics struct {
	OngoingTransactions   int64 `json:"ongoingTxnCount"`
	AbortedTransactions   int64 `json:"abortedTxnCount"`
	CommittedTransactions int64 `json:"committedTxnCount"`
	OffloadedSize         int64 `json:"offloadedStorageSize"`
	LastOffloadedLedger   int64 `json:"lastOffloadLedgerId"`
	LastOffloadSuccess    int64 `json:"lastOffloadSuccessTimeStamp"`
	LastOffloadFailure    int64 `json:"lastOffloadFailureTimeStamp"`
}

type absentFromSubscriptions struct {
	FilterProcessed              int64 `json:"filterProcessedMsgCount"`
	FilterAccepted               int64 `json:"filterAcceptedMsgCount"`
	FilterRejected               int64 `json:"filterRejectedMsgCount"`
	FilterRescheduled            int64 `json:"filterRescheduledMsgCount"`
	ThrottledByBrokerForMessages int64 `json:"dispatchThrottledMsgEventsByBrokerLimit"`
	ThrottledByBrokerForBytes    int64 `json:"dispatchThrottledBytesEventsByBrokerLimit"`
}

type Client struct {
	Address        string            `json:"address"`
	ClientVersion  string            `json:"clientVersion"`
	ConnectedSince string            `json:"connectedSince"`
	Metadata       map[string]string `json:"metadata"`
}

type Publisher struct {
	Client
	ProducerName    string  `json:"producerName"`
	ProducerID      uint64  `json:"producerId"`
	AccessMode      string  `json:"accessMode"`
	MsgRateIn       float64 `json:"msgRateIn"`
	MsgThroughputIn float64 `json:"msgThroughputIn"`
	AverageMsgSize  float64 `json:"averageMsgSize"`
}

// Delivery is common to subscriptions and consumers.
type Delivery struct {
	MsgRateOut            float64 `json:"msgRateOut"`
	MsgThroughputOut      float64 `json:"msgThroughputOut"`
	MsgOutCounter         int64   `json:"msgOutCounter"`
	BytesOutCounter       int64   `json:"bytesOutCounter"`
	MsgRateRedeliver      float64 `json:"msgRateRedeliver"`
	MessageAckRate        float64 `json:"messageAckRate"`
	UnackedMessages       int64   `json:"unackedMessages"`
	LastConsumedTimestamp int64   `json:"lastConsumedTimestamp"`
	LastAckedTimestamp    int64   `json:"lastAckedTimestamp"`
	LastFlowTimestamp     int64   `json:"lastConsumedFlowTimestamp"`
}

type Subscription struct {
	Delivery
	Type                string     `json:"type"`
	IsDurable           bool       `json:"isDurable"`
	ActiveConsumerName  string     `json:"activeConsumerName,omitempty"`
	MsgBacklog          int64      `json:"msgBacklog"`
	MsgBacklogNoDelayed int64      `json:"msgBacklogNoDelayed"`
	MsgDelayed          int64      `json:"msgDelayed"`
	BacklogSize         int64      `json:"backlogSize"`
	AckedAhead          int64      `json:"ackedAhead"` // ours: acked entries beyond the first unacked one
	Consumers           []Consumer `json:"consumers"`
	// EarliestPublishTime is that of its first unacked entry, or -1. It is 0 unless it was asked for.
	EarliestPublishTime int64 `json:"earliestMsgPublishTimeInBacklog"`
	Durable             bool  `json:"durable"` // Pulsar gives both names
	// How often its own rate has held it back.
	ThrottledForMessages int64 `json:"dispatchThrottledMsgEventsBySubscriptionLimit"`
	ThrottledForBytes    int64 `json:"dispatchThrottledBytesEventsBySubscriptionLimit"`
	Draining
	AckedRanges
	absentFromSubscriptions

	Properties map[string]string `json:"subscriptionProperties"`
	// Always empty: only a key that has moved is held back, never a whole consumer.
	HeldBackConsumers struct{} `json:"consumersAfterMarkDeletePosition"`

	MsgRateExpired                   float64 `json:"msgRateExpired"`
	TotalMsgExpired                  int64   `json:"totalMsgExpired"`
	LastExpireTimestamp              int64   `json:"lastExpireTimestamp"`
	TotalMsgEvicted                  int64   `json:"totalMsgEvicted"` // ours: entries that a backlog quota dropped
	TotalMsgDropped                  int64   `json:"totalMsgDropped"` // ours: non-persistent entries that no consumer took in time
	BlockedSubscriptionOnUnackedMsgs bool    `json:"blockedSubscriptionOnUnackedMsgs"`

	// Ours: the memory that its acks take, whether that has paused it, and how many acks were refused for it.
	AckStateBytes     int64 `json:"ackStateBytes"`
	BlockedOnAckState bool  `json:"blockedOnAckState"`
	RefusedAcks       int64 `json:"refusedAcks"`

	// Pulsar's clients differ in which of the two names they read.
	IsReplicated bool               `json:"isReplicated"`
	Replicated   bool               `json:"replicated"`
	AckSync      map[string]AckSync `json:"ackSync,omitempty"` // ours: by region

	KeySharedMode           string `json:"keySharedMode,omitempty"`
	AllowOutOfOrderDelivery bool   `json:"allowOutOfOrderDelivery"`
}

type Consumer struct {
	Client
	Delivery
	Keys
	ConsumerName                 string `json:"consumerName"`
	AvailablePermits             int64  `json:"availablePermits"`
	BlockedConsumerOnUnackedMsgs bool   `json:"blockedConsumerOnUnackedMsgs"`
	LastAckedTime                string `json:"lastAckedTime"`
	LastConsumedTime             string `json:"lastConsumedTime"`
}

// Keys says which hash slots a consumer has. A slot is draining while it
// belongs to another consumer, which waits for this one's acks.
type Keys struct {
	KeyHashRanges      []string   `json:"keyHashRanges,omitempty"`
	KeyHashRangeArrays [][2]int32 `json:"keyHashRangeArrays,omitempty"`
	Draining
	DrainingHashes []DrainingHash `json:"drainingHashes,omitempty"`
}

// Draining counts the draining slots of a consumer, or of all of a subscription's.
type Draining struct {
	DrainingHashesCount           int   `json:"drainingHashesCount"`
	DrainingHashesClearedTotal    int64 `json:"drainingHashesClearedTotal"`
	DrainingHashesUnackedMessages int64 `json:"drainingHashesUnackedMessages"`
}

func (d *Draining) add(more Draining) {
	d.DrainingHashesCount += more.DrainingHashesCount
	d.DrainingHashesClearedTotal += more.DrainingHashesClearedTotal
	d.DrainingHashesUnackedMessages += more.DrainingHashesUnackedMessages
}

type DrainingHash struct {
	Hash      int32 `json:"hash"`
	UnackMsgs int64 `json:"unackMsgs"`
}

// Replication describes the exchange with one other region.
type Replication struct {
	Connected                 bool  `json:"connected"`
	ReplicationBacklog        int64 `json:"replicationBacklog"`
	ReplicationDelayInSeconds int64 `json:"replicationDelayInSeconds"`
	adminapi.Rates
	MsgInCount    int64 `json:"msgInCount"`
	BytesInCount  int64 `json:"bytesInCount"`
	MsgOutCount   int64 `json:"msgOutCount"`
	BytesOutCount int64 `json:"bytesOutCount"`
	adminapi.Lag
}

// Of describes a topic. What comes in counts copies from other regions too. Its parts are read one after another, not
// at one instant.
func Of(t *topic.Topic) Topic {
	now, log := time.Now(), t.Log()
	in, out := t.Traffic(now)
	stats := Topic{
		Rates:        adminapi.Rates{MsgRateIn: in.MessageRate, MsgThroughputIn: in.ByteRate, MsgRateOut: out.MessageRate, MsgThroughputOut: out.ByteRate},
		MsgInCounter: in.Messages, BytesInCounter: in.Bytes, MsgOutCounter: out.Messages, BytesOutCounter: out.Bytes,
		StorageSize: log.Stats().Size, LastPublishTimestamp: in.LastMillis, CreationTimestamp: log.Created(),
		DeduplicationStatus: "Disabled", Evictions: log.Trimmer.Evictions(), MemoryBytes: t.Footprint().Bytes(),
		Publishers: []Publisher{}, Subscriptions: map[string]Subscription{},
		QuotaSize: limitOrNone(t.Rules().SizeQuota.Limit), QuotaTime: limitOrNone(int64(t.Rules().AgeQuota.Limit / time.Second)),
		BacklogTimes: BacklogTimes{OldestAgeSeconds: -1}, TimesThrottled: t.Producers().TimesThrottled(),
	}
	stats.Compaction, _ = t.Compaction().Stats()
	if err := t.Footprint().GrowthBlocked(); err != nil {
		stats.BlockedOnMemory = err.Error()
	}
	if t.Rules().Deduplicate {
		stats.DeduplicationStatus = "Enabled"
	}
	for _, p := range t.Producers().All() {
		in := p.Traffic(now)
		stats.Publishers = append(stats.Publishers, Publisher{
			Client: clientStats(p.Client), ProducerName: p.Name, ProducerID: p.ID, AccessMode: p.Access.String(),
			MsgRateIn: in.MessageRate, MsgThroughputIn: in.ByteRate, AverageMsgSize: ratio(in.ByteRate, in.MessageRate),
		})
	}
	slices.SortFunc(stats.Publishers, func(a, b Publisher) int { return cmp.Compare(a.ProducerName, b.ProducerName) })
	var acks map[string]map[string]AckSync
	stats.Replication, stats.Exposure, acks = ReplicationOf(t, now)
	for _, peer := range stats.Replication {
		stats.MsgRateIn += peer.MsgRateIn
		stats.MsgThroughputIn += peer.MsgThroughputIn
		stats.MsgInCounter += peer.MsgInCount
		stats.BytesInCounter += peer.BytesInCount
	}
	for _, sub := range t.Subscriptions().All() {
		name := sub.Cursor().Name()
		one := subscriptionStats(log, sub, acks[name], now)
		stats.Subscriptions[name] = one
		stats.MemoryBytes += one.AckStateBytes
		if one.IsDurable {
			stats.BacklogSize = max(stats.BacklogSize, one.BacklogSize)
		}
	}
	stats.AverageMsgSize = ratio(stats.MsgThroughputIn, stats.MsgRateIn)
	return stats
}

// subscriptionStats takes a nil ackSync for a subscription that is not replicated.
func subscriptionStats(log *storage.Log, of *topic.Subscription, ackSync map[string]AckSync, now time.Time) Subscription {
	sub, acks, cursor := of.Stats(now), of.AckState(), of.Cursor()
	backlog := cursor.Backlog()
	stats := Subscription{
		Delivery: deliveryStats(sub.Traffic, 0), Type: cmp.Or(of.LastType(), "None"), IsDurable: cursor.Durable(), Durable: cursor.Durable(),
		MsgBacklog: backlog, MsgBacklogNoDelayed: max(0, backlog-sub.Delayed), MsgDelayed: sub.Delayed,
		AckedAhead: cursor.Holes(), BacklogSize: log.BytesFrom(cursor.Floor()), Consumers: make([]Consumer, len(sub.Consumers)),
		MsgRateExpired: sub.Expired.MessageRate, TotalMsgExpired: sub.Expired.Messages, LastExpireTimestamp: sub.Expired.LastMillis,
		TotalMsgEvicted: sub.Evicted.Messages, TotalMsgDropped: cursor.Missed(), BlockedSubscriptionOnUnackedMsgs: sub.Blocked,
		AckStateBytes: acks.Bytes, BlockedOnAckState: acks.Paused, RefusedAcks: acks.Refused,
		ThrottledForMessages: int64(sub.Throttled.ForMessages), ThrottledForBytes: int64(sub.Throttled.ForBytes),
		AckSync: ackSync, IsReplicated: ackSync != nil, Replicated: ackSync != nil,
		Properties: orEmpty(of.Properties()), AllowOutOfOrderDelivery: sub.Keys.OutOfOrder,
	}
	if len(sub.Consumers) > 0 { // another region's may have come later
		stats.Type = sub.Mode.String()
	}
	if sub.Mode == dispatch.KeyShared && sub.Keys.Sticky {
		stats.KeySharedMode = "STICKY"
	} else if sub.Mode == dispatch.KeyShared {
		stats.KeySharedMode = "AUTO_SPLIT"
	}
	for i, c := range sub.Consumers {
		stats.Consumers[i] = consumerStats(c)
		stats.UnackedMessages += c.Unacked
		stats.add(stats.Consumers[i].Draining)
		if c.Active {
			stats.ActiveConsumerName = c.Name
		}
	}
	return stats
}

// OfConsumer describes a consumer, with the figures of its subscription that the binary protocol reports beside it.
func OfConsumer(c *topic.Consumer) (Consumer, Subscription) {
	own, expired := c.Stats(time.Now())
	return consumerStats(own), Subscription{Type: c.Mode.String(), MsgBacklog: c.Subscription().Cursor().Backlog(), MsgRateExpired: expired.MessageRate}
}

func consumerStats(c dispatch.ConsumerStats) Consumer {
	return Consumer{
		Client: clientStats(c.Client), Delivery: deliveryStats(c.Traffic, c.Unacked), Keys: keyStats(c),
		ConsumerName: c.Name, AvailablePermits: c.Permits, BlockedConsumerOnUnackedMsgs: c.Blocked,
		LastAckedTime: timeText(time.UnixMilli(c.Acked.LastMillis)), LastConsumedTime: timeText(time.UnixMilli(c.Out.LastMillis)),
	}
}

func clientStats(c dispatch.Client) Client {
	return Client{
		Address: c.Address, ClientVersion: c.Version, Metadata: orEmpty(c.Properties),
		ConnectedSince: timeText(c.Since),
	}
}

func timeText(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }

func limitOrNone(limit int64) int64 {
	if limit <= 0 {
		return -1
	}
	return limit
}

// orEmpty keeps a map from showing as null, which Pulsar's never do.
func orEmpty(properties map[string]string) map[string]string {
	if properties == nil {
		return map[string]string{}
	}
	return properties
}

func deliveryStats(t dispatch.Traffic, unacked int64) Delivery {
	return Delivery{
		MsgRateOut: t.Out.MessageRate, MsgThroughputOut: t.Out.ByteRate,
		MsgOutCounter: t.Out.Messages, BytesOutCounter: t.Out.Bytes,
		MsgRateRedeliver: t.Redelivered.MessageRate, MessageAckRate: t.Acked.MessageRate, UnackedMessages: unacked,
		LastConsumedTimestamp: t.Out.LastMillis, LastAckedTimestamp: t.Acked.LastMillis,
		LastFlowTimestamp: t.Permitted.LastMillis,
	}
}

func keyStats(c dispatch.ConsumerStats) Keys {
	stats := Keys{Draining: Draining{DrainingHashesCount: len(c.Draining), DrainingHashesClearedTotal: c.Drained}}
	for _, r := range c.Ranges {
		stats.KeyHashRanges = append(stats.KeyHashRanges, r.String())
		stats.KeyHashRangeArrays = append(stats.KeyHashRangeArrays, [2]int32{r.First, r.Last})
	}
	for _, slot := range slices.Sorted(maps.Keys(c.Draining)) {
		stats.DrainingHashes = append(stats.DrainingHashes, DrainingHash{slot, c.Draining[slot]})
		stats.DrainingHashesUnackedMessages += c.Draining[slot]
	}
	return stats
}

func ratio(a, b float64) float64 {
	if b <= 0 {
		return 0
	}
	return a / b
}

// Sum describes partitions as one topic. A client is listed once for each partition that it uses.
func Sum(all []Topic) Topic {
	sum := Topic{
		Publishers:    []Publisher{},
		Subscriptions: map[string]Subscription{},
		Replication:   map[string]Replication{},
		BacklogTimes:  BacklogTimes{OldestAgeSeconds: -1},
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
		sum.QuotaSize, sum.QuotaTime = s.QuotaSize, s.QuotaTime
		sum.BacklogTimes = sum.older(s.BacklogTimes)
		sum.AckedRanges = sum.plus(s.AckedRanges)
		sum.TimesThrottled += s.TimesThrottled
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
	if sum.Type == "None" {
		sum.Type = s.Type
	}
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
	sum.EarliestPublishTime = earlier(sum.EarliestPublishTime, s.EarliestPublishTime)
	sum.add(s.Draining)
	sum.AckedRanges = sum.plus(s.AckedRanges)
	sum.ThrottledForMessages += s.ThrottledForMessages
	sum.ThrottledForBytes += s.ThrottledForBytes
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

// AckSync says how far one other region is with a subscription's acks.
type AckSync struct {
	// Synced says that the region has confirmed every ack so far, and holds all of the backlog.
	Synced bool `json:"synced"`
	adminapi.BacklogShortfall
	// The region has at least the acks up to this time. Both are null if it has confirmed nothing since the topic was loaded.
	LastSyncTimestamp *int64   `json:"lastSyncTimestamp"`
	SecondsSinceSync  *float64 `json:"secondsSinceSync"`
	Waiting           string   `json:"waiting,omitempty"`
}

// worse combines the stats of two partitions for one region.
func (s AckSync) worse(other AckSync) AckSync {
	s.Synced = s.Synced && other.Synced
	s.Waiting = cmp.Or(s.Waiting, other.Waiting)
	s.BacklogShortfall = s.Plus(other.BacklogShortfall)
	if other.LastSyncTimestamp == nil || (s.LastSyncTimestamp != nil && *other.LastSyncTimestamp < *s.LastSyncTimestamp) {
		s.LastSyncTimestamp, s.SecondsSinceSync = other.LastSyncTimestamp, other.SecondsSinceSync
	}
	return s
}

// acksOf says how far a region is with one subscription, by itself and as a term of a sum.
func acksOf(status replicator.AckStatus, missing storage.MissingBacklog, now time.Time) (AckSync, adminapi.AckLag) {
	shortfall := adminapi.BacklogShortfall{MissingBacklog: missing.Entries, LostBacklog: missing.Lost}
	s := AckSync{Synced: status.CaughtUp && missing == storage.MissingBacklog{}, Waiting: status.Waiting, BacklogShortfall: shortfall}
	lag := adminapi.AckLag{ReplicatedSubscriptions: 1, BacklogShortfall: shortfall}
	if at := status.Synced; !at.IsZero() {
		s.LastSyncTimestamp, s.SecondsSinceSync = new(at.UnixMilli()), new(max(now.Sub(at), 0).Round(time.Millisecond).Seconds())
		lag.AcksAgeMillis = new(max(now.UnixMilli()-at.UnixMilli(), 0))
	}
	if status.CaughtUp {
		lag.AcksAgeMillis = new(int64)
	}
	if !s.Synced {
		lag.UnsyncedSubscriptions = 1
	}
	return s, lag
}

func peerStats(peer topic.Peer) Replication {
	r := Replication{
		Connected: peer.Connected, ReplicationBacklog: peer.Backlog, ReplicationDelayInSeconds: -1, // Pulsar's field cannot be null
		Rates:      adminapi.Rates{MsgRateIn: peer.In.MessageRate, MsgThroughputIn: peer.In.ByteRate, MsgRateOut: peer.Out.MessageRate, MsgThroughputOut: peer.Out.ByteRate},
		MsgInCount: peer.In.Messages, BytesInCount: peer.In.Bytes, MsgOutCount: peer.Out.Messages, BytesOutCount: peer.Out.Bytes,
		Lag: adminapi.Lag{RelayBacklog: peer.RelayBacklog, Relaying: peer.Relaying, Skipped: peer.Skipped, Waiting: peer.Waiting, Missing: peer.Missing},
	}
	r.AcksAgeMillis = new(int64)
	if peer.Measured {
		r.Unsent = adminapi.Unsent{BacklogMessages: &peer.BacklogMessages, BacklogBytes: &peer.BacklogBytes, OldestAgeMillis: new(peer.Delay.Milliseconds())}
		r.ReplicationDelayInSeconds = int64(peer.Delay / time.Second)
	}
	if peer.Incoming >= 0 {
		r.IncomingBacklog = &peer.Incoming
	}
	return r
}

// ReplicationOf returns the parts of a Topic that concern other regions. Acks has the replicated subscriptions, by name
// and then by peer.
func ReplicationOf(t *topic.Topic, now time.Time) (peers map[string]Replication, e adminapi.Exposure, acks map[string]map[string]AckSync) {
	log, replicated := t.Log(), t.Replica().Subscriptions()
	comparison := log.UnreplicatedCounter.CompareWithPeers()
	peers, acks = map[string]Replication{}, map[string]map[string]AckSync{}
	e = adminapi.Exposure{OnlyHere: adminapi.NothingUnsent(), ReceiptsWaiting: t.Producers().ReceiptsWaiting()}
	least := int64(math.MaxInt64)
	for region, peer := range t.Peers(now) {
		peers[region] = peerStats(peer)
		if peer.Backlog < least {
			least, e.OnlyHere = peer.Backlog, peers[region].Unsent
		}
	}
	for _, skipped := range log.Replication.Skipped() {
		e.ReplicationSkipped += skipped
	}
	// What a region keeps to itself in the topic of its policies is no application's message.
	exposed := len(peers) > 0 && !t.Rules().System
	if exposed {
		e.OnlyHere = e.OnlyHere.Plus(keptHere(log, comparison, now))
	}
	for _, sub := range t.Subscriptions().All() {
		cursor, name := sub.Cursor(), sub.Cursor().Name()
		statuses := replicated.AckStatuses(name)
		if statuses != nil {
			acks[name] = map[string]AckSync{}
		}
		for region, status := range statuses {
			one, lag := acksOf(status, comparison.MissingBacklog(cursor, region), now)
			acks[name][region] = one
			if peer, listed := peers[region]; listed {
				peer.AckLag = peer.AckLag.Plus(lag)
				peers[region] = peer
			}
		}
		if exposed && cursor.Durable() && !replicated.Confirmed(name) {
			e.SubscriptionsOnlyHere++
			e.BacklogOnlyHere += cursor.Backlog()
		}
	}
	return peers, e, acks
}

// keptHere measures the messages that are only here, apart from the backlog of the peer that is least behind.
func keptHere(log *storage.Log, comparison storage.PeerComparison, now time.Time) adminapi.Unsent {
	count, oldest, known := log.UnreplicatedCounter.Count(comparison)
	if !known {
		return adminapi.Unsent{}
	}
	var age int64
	if oldest > 0 {
		age = max(now.UnixMilli()-oldest, 0)
	}
	return adminapi.Unsent{BacklogMessages: &count.Messages, BacklogBytes: &count.Bytes, OldestAgeMillis: &age}
}
