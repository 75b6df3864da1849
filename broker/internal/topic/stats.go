package topic

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/storage"
)

// Stats describe a topic, under the JSON names of Pulsar's admin API. Rates are
// per second, counters run from when the topic was loaded, timestamps are in
// milliseconds, and backlogs count entries.
type Stats struct {
	MsgRateIn            float64                      `json:"msgRateIn"`
	MsgThroughputIn      float64                      `json:"msgThroughputIn"`
	MsgRateOut           float64                      `json:"msgRateOut"`
	MsgThroughputOut     float64                      `json:"msgThroughputOut"`
	MsgInCounter         int64                        `json:"msgInCounter"`
	BytesInCounter       int64                        `json:"bytesInCounter"`
	MsgOutCounter        int64                        `json:"msgOutCounter"`
	BytesOutCounter      int64                        `json:"bytesOutCounter"`
	AverageMsgSize       float64                      `json:"averageMsgSize"`
	StorageSize          int64                        `json:"storageSize"`
	BacklogSize          int64                        `json:"backlogSize"`
	LastPublishTimestamp int64                        `json:"lastPublishTimeStamp"`
	CreationTimestamp    int64                        `json:"topicCreationTimeStamp"`
	DeduplicationStatus  string                       `json:"deduplicationStatus"`
	Publishers           []PublisherStats             `json:"publishers"`
	Subscriptions        map[string]SubscriptionStats `json:"subscriptions"`
	Replication          map[string]ReplicationStats  `json:"replication"`
	Exposure
	Compaction CompactionStats `json:"compaction"`
	// Ours: what the topic lost to a nearly full disk while it had no subscription.
	Evictions storage.Evictions `json:"evictedForDiskSpace"`
	// Ours: about what the topic takes of its node's memory, and why that keeps messages out, if it does.
	MemoryBytes     int64  `json:"memoryBytes"`
	BlockedOnMemory string `json:"blockedOnMemory,omitempty"`
}

// ClientStats say who is behind a producer or a consumer.
type ClientStats struct {
	Address        string            `json:"address"`
	ClientVersion  string            `json:"clientVersion"`
	ConnectedSince string            `json:"connectedSince"`
	Metadata       map[string]string `json:"metadata"`
}

// PublisherStats describe a producer.
type PublisherStats struct {
	ClientStats
	ProducerName    string  `json:"producerName"`
	ProducerID      uint64  `json:"producerId"`
	AccessMode      string  `json:"accessMode"`
	MsgRateIn       float64 `json:"msgRateIn"`
	MsgThroughputIn float64 `json:"msgThroughputIn"`
	AverageMsgSize  float64 `json:"averageMsgSize"`
}

// DeliveryStats are common to subscriptions and consumers.
type DeliveryStats struct {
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

// SubscriptionStats describe a subscription.
type SubscriptionStats struct {
	DeliveryStats
	Type                string          `json:"type"`
	IsDurable           bool            `json:"isDurable"`
	ActiveConsumerName  string          `json:"activeConsumerName,omitempty"`
	MsgBacklog          int64           `json:"msgBacklog"`
	MsgBacklogNoDelayed int64           `json:"msgBacklogNoDelayed"`
	MsgDelayed          int64           `json:"msgDelayed"`
	BacklogSize         int64           `json:"backlogSize"`
	AckedAhead          int64           `json:"ackedAhead"` // ours: acked entries beyond the first unacked one
	Consumers           []ConsumerStats `json:"consumers"`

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
	IsReplicated bool                    `json:"isReplicated"`
	Replicated   bool                    `json:"replicated"`
	AckSync      map[string]AckSyncStats `json:"ackSync,omitempty"` // ours: by region

	KeySharedMode           string `json:"keySharedMode,omitempty"`
	AllowOutOfOrderDelivery bool   `json:"allowOutOfOrderDelivery"`
}

// ConsumerStats describe a consumer.
type ConsumerStats struct {
	ClientStats
	DeliveryStats
	KeyStats
	ConsumerName                 string `json:"consumerName"`
	AvailablePermits             int64  `json:"availablePermits"`
	BlockedConsumerOnUnackedMsgs bool   `json:"blockedConsumerOnUnackedMsgs"`
}

// ReplicationStats describe the exchange with one other region.
type ReplicationStats struct {
	Connected                 bool    `json:"connected"`
	ReplicationBacklog        int64   `json:"replicationBacklog"`
	ReplicationDelayInSeconds int64   `json:"replicationDelayInSeconds"`
	MsgRateIn                 float64 `json:"msgRateIn"`
	MsgThroughputIn           float64 `json:"msgThroughputIn"`
	MsgRateOut                float64 `json:"msgRateOut"`
	MsgThroughputOut          float64 `json:"msgThroughputOut"`
	MsgInCount                int64   `json:"msgInCount"`
	BytesInCount              int64   `json:"bytesInCount"`
	MsgOutCount               int64   `json:"msgOutCount"`
	BytesOutCount             int64   `json:"bytesOutCount"`
	Lag
}

// Stats returns the topic's state. What comes in counts copies from other regions too.
func (t *Topic) Stats() Stats {
	now := time.Now()
	in, out, exposure := t.in.Read(now), t.out.Read(now), t.log.ReplicationCoverage()
	stats := Stats{
		MsgRateIn: in.MessageRate, MsgThroughputIn: in.ByteRate, MsgInCounter: in.Messages, BytesInCounter: in.Bytes,
		MsgRateOut: out.MessageRate, MsgThroughputOut: out.ByteRate, MsgOutCounter: out.Messages, BytesOutCounter: out.Bytes,
		StorageSize: t.log.Stats().Size, LastPublishTimestamp: in.LastMillis, CreationTimestamp: t.log.Created(),
		DeduplicationStatus: "Disabled",
		Publishers:          t.publisherStats(now), Subscriptions: map[string]SubscriptionStats{}, Replication: t.replicationStats(now),
	}
	_, stats.Compaction = t.Compaction()
	stats.Evictions, stats.MemoryBytes = t.log.Evictions(), t.footprint.bytes()
	if err := t.footprint.growthBlocked(); err != nil {
		stats.BlockedOnMemory = err.Error()
	}
	if t.rules.Load().deduplicate {
		stats.DeduplicationStatus = "Enabled"
	}
	for _, sub := range *t.subsSnapshot.Load() {
		s := t.subscriptionStats(sub, exposure, now)
		stats.Subscriptions[sub.cursor.Name()] = s
		stats.MemoryBytes += s.AckStateBytes
		if s.IsDurable {
			stats.BacklogSize = max(stats.BacklogSize, s.BacklogSize)
		}
	}
	for _, peer := range stats.Replication {
		stats.MsgRateIn += peer.MsgRateIn
		stats.MsgThroughputIn += peer.MsgThroughputIn
		stats.MsgInCounter += peer.MsgInCount
		stats.BytesInCounter += peer.BytesInCount
	}
	t.addAckLags(stats.Replication, exposure, now)
	stats.Exposure = t.exposure(stats.Replication, exposure)
	stats.AverageMsgSize = ratio(stats.MsgThroughputIn, stats.MsgRateIn)
	return stats
}

func (t *Topic) publisherStats(now time.Time) []PublisherStats {
	t.mu.Lock()
	producers := slices.Collect(maps.Values(t.producers))
	t.mu.Unlock()
	slices.SortFunc(producers, func(a, b *Producer) int { return cmp.Compare(a.Name, b.Name) })
	stats := make([]PublisherStats, len(producers))
	for i, p := range producers {
		in := p.in.Read(now)
		stats[i] = PublisherStats{
			ClientStats: clientStats(p.Client), ProducerName: p.Name, ProducerID: p.ID, AccessMode: p.Access.String(),
			MsgRateIn: in.MessageRate, MsgThroughputIn: in.ByteRate, AverageMsgSize: ratio(in.ByteRate, in.MessageRate),
		}
	}
	return stats
}

func (t *Topic) subscriptionStats(sub *subscription, exposure storage.ReplicationCoverage, now time.Time) SubscriptionStats {
	state, backlog := sub.Stats(now), sub.cursor.Backlog()
	stats := SubscriptionStats{
		DeliveryStats: deliveryStats(state.Traffic, 0), Type: state.Mode.String(), IsDurable: sub.cursor.Durable(),
		MsgBacklog: backlog, MsgBacklogNoDelayed: max(0, backlog-state.Delayed), MsgDelayed: state.Delayed,
		AckedAhead:  sub.cursor.Holes(),
		BacklogSize: t.log.BytesFrom(sub.cursor.Floor()), Consumers: make([]ConsumerStats, len(state.Consumers)),
		MsgRateExpired: state.Expired.MessageRate, TotalMsgExpired: state.Expired.Messages,
		LastExpireTimestamp: state.Expired.LastMillis,
		TotalMsgEvicted:     state.Evicted.Messages, TotalMsgDropped: sub.cursor.Missed(),
		BlockedSubscriptionOnUnackedMsgs: state.Blocked,
		Properties:                       orEmpty(valueOf(sub.properties.Load())),
		KeySharedMode:                    keySharedMode(state), AllowOutOfOrderDelivery: state.Keys.OutOfOrder,
	}
	acks := sub.AckState()
	stats.AckStateBytes, stats.BlockedOnAckState, stats.RefusedAcks = acks.Bytes, acks.Paused, acks.Refused
	stats.AckSync = t.ackSyncStats(sub.cursor, exposure, now)
	stats.IsReplicated, stats.Replicated = stats.AckSync != nil, stats.AckSync != nil
	for i, c := range state.Consumers {
		stats.Consumers[i] = ConsumerStats{
			ClientStats: clientStats(c.Client), DeliveryStats: deliveryStats(c.Traffic, c.Unacked), KeyStats: keyStats(c),
			ConsumerName: c.Name, AvailablePermits: c.Permits, BlockedConsumerOnUnackedMsgs: c.Blocked,
		}
		stats.UnackedMessages += c.Unacked
		if c.Active {
			stats.ActiveConsumerName = c.Name
		}
	}
	return stats
}

func clientStats(c dispatch.Client) ClientStats {
	return ClientStats{
		Address: c.Address, ClientVersion: c.Version, Metadata: orEmpty(c.Properties),
		ConnectedSince: c.Since.UTC().Format("2006-01-02T15:04:05.000Z"),
	}
}

// orEmpty keeps a map from showing as null, which Pulsar's never do.
func orEmpty(properties map[string]string) map[string]string {
	if properties == nil {
		return map[string]string{}
	}
	return properties
}

func deliveryStats(t dispatch.Traffic, unacked int64) DeliveryStats {
	return DeliveryStats{
		MsgRateOut: t.Out.MessageRate, MsgThroughputOut: t.Out.ByteRate,
		MsgOutCounter: t.Out.Messages, BytesOutCounter: t.Out.Bytes,
		MsgRateRedeliver: t.Redelivered.MessageRate, MessageAckRate: t.Acked.MessageRate, UnackedMessages: unacked,
		LastConsumedTimestamp: t.Out.LastMillis, LastAckedTimestamp: t.Acked.LastMillis,
		LastFlowTimestamp: t.Permitted.LastMillis,
	}
}

func (t *Topic) replicationStats(now time.Time) map[string]ReplicationStats {
	t.ratesMu.Lock()
	defer t.ratesMu.Unlock()
	stats, rates := map[string]ReplicationStats{}, map[string]rateSamples{}
	for region, peer := range t.replica.Stats() {
		s, known := t.peerRates[region]
		if !known {
			s.older.at, s.newer.at = t.loadedAt, t.loadedAt
		}
		since := s.advance(rateSample{now, peer.MessagesIn, peer.BytesIn, peer.MessagesOut, peer.BytesOut})
		rates[region] = s
		perSecond := func(n int64) float64 { return ratio(float64(max(0, n)), now.Sub(since.at).Seconds()) }
		stats[region] = ReplicationStats{
			Connected: peer.Connected, ReplicationBacklog: peer.Backlog, ReplicationDelayInSeconds: delayInSeconds(peer),
			MsgRateIn: perSecond(peer.MessagesIn - since.messagesIn), MsgThroughputIn: perSecond(peer.BytesIn - since.bytesIn),
			MsgRateOut:       perSecond(peer.MessagesOut - since.messagesOut),
			MsgThroughputOut: perSecond(peer.BytesOut - since.bytesOut),
			MsgInCount:       peer.MessagesIn, BytesInCount: peer.BytesIn, MsgOutCount: peer.MessagesOut,
			BytesOutCount: peer.BytesOut,
			Lag:           lagOf(peer),
		}
	}
	t.peerRates = rates
	return stats
}

// rateSamples turn a peer's totals into rates. They are taken when somebody asks,
// so a rate covers the time since the last look that is a window old.
type rateSamples struct{ older, newer rateSample }

type rateSample struct {
	at                                         time.Time
	messagesIn, bytesIn, messagesOut, bytesOut int64
}

// advance takes in the latest sample, and returns the one to compare it with.
func (s *rateSamples) advance(latest rateSample) rateSample {
	if latest.at.Sub(s.newer.at) >= dispatch.RateWindow {
		s.older, s.newer = s.newer, latest
	}
	return s.older
}

func ratio(a, b float64) float64 {
	if b <= 0 {
		return 0
	}
	return a / b
}
