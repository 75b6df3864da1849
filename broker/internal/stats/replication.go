package stats

import (
	"cmp"
	"math"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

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
