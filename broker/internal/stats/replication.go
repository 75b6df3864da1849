package stats

import (
	"cmp"
	"math"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Unsent measures some of this region's messages that others lack. Nil is unknown, as just after a restart.
type Unsent struct {
	BacklogMessages *int64 `json:"backlogMessages"`
	BacklogBytes    *int64 `json:"backlogBytes"`
	OldestAgeMillis *int64 `json:"oldestAgeMillis"`
}

// NothingUnsent is where a sum starts.
func NothingUnsent() Unsent { return Unsent{new(int64), new(int64), new(int64)} }

// Plus adds two measures. If either is unknown, so is the sum.
func (u Unsent) Plus(more Unsent) Unsent {
	if u.BacklogMessages == nil || more.BacklogMessages == nil {
		return Unsent{}
	}
	return Unsent{
		new(*u.BacklogMessages + *more.BacklogMessages), new(*u.BacklogBytes + *more.BacklogBytes),
		new(max(*u.OldestAgeMillis, *more.OldestAgeMillis)),
	}
}

// Lag is how far replication with one other region is from caught up, for one topic or many. Pulsar has none of it.
type Lag struct {
	Unsent
	AckLag
	// RelayBacklog counts the entries of other origins that the region is not known to
	// hold, and Relaying says that it has stayed behind on some.
	RelayBacklog int64 `json:"relayBacklog"`
	Relaying     bool  `json:"relaying"`
	// IncomingBacklog counts the entries that it last said it had, and that have not come. Nil is unknown.
	IncomingBacklog *int64 `json:"incomingBacklog"`
	// Skipped counts its entries that were dropped before they could be copied here.
	Skipped uint64 `json:"skipped"`
	// Waiting is what holds up the stream to it, and Missing what this region waits to get.
	Waiting string `json:"waiting,omitempty"`
	Missing string `json:"missing,omitempty"`
}

// NoLag is where a sum starts.
func NoLag() Lag {
	return Lag{Unsent: NothingUnsent(), AckLag: AckLag{AcksAgeMillis: new(int64)}, IncomingBacklog: new(int64)}
}

// Plus adds the lags of two topics.
func (l Lag) Plus(more Lag) Lag {
	l.Unsent, l.AckLag = l.Unsent.Plus(more.Unsent), l.AckLag.Plus(more.AckLag)
	l.RelayBacklog, l.Relaying, l.Skipped = l.RelayBacklog+more.RelayBacklog, l.Relaying || more.Relaying, l.Skipped+more.Skipped
	l.Waiting, l.Missing = cmp.Or(l.Waiting, more.Waiting), cmp.Or(l.Missing, more.Missing)
	if l.IncomingBacklog == nil || more.IncomingBacklog == nil {
		l.IncomingBacklog = nil
	} else {
		l.IncomingBacklog = new(*l.IncomingBacklog + *more.IncomingBacklog)
	}
	return l
}

func lagOf(peer replicator.PeerStats) Lag {
	l := Lag{
		RelayBacklog: peer.RelayBacklog, Relaying: peer.Relaying, Skipped: peer.Skipped, Waiting: peer.Waiting,
		Missing: peer.Missing,
	}
	l.AcksAgeMillis = new(int64)
	if peer.Measured {
		l.Unsent = Unsent{&peer.BacklogMessages, &peer.BacklogBytes, new(peer.Delay.Milliseconds())}
	}
	if peer.Incoming >= 0 {
		l.IncomingBacklog = &peer.Incoming
	}
	return l
}

// delayInSeconds is Pulsar's field, which cannot be null.
func delayInSeconds(peer replicator.PeerStats) int64 {
	if !peer.Measured {
		return -1
	}
	return int64(peer.Delay / time.Second)
}

// Exposure is what losing this region would lose of a topic, and what the topic has lost already.
type Exposure struct {
	// OnlyHere measures the messages that no peer holds. For a topic with no peers it is nothing.
	OnlyHere Unsent `json:"onlyHere"`
	// SubscriptionsOnlyHere counts the durable subscriptions of a topic with peers that none of them is
	// known to have, and BacklogOnlyHere the entries that those have not acked.
	SubscriptionsOnlyHere int   `json:"subscriptionsOnlyHere"`
	BacklogOnlyHere       int64 `json:"backlogOnlyHere"`
	// ReplicationSkipped counts the entries passed over, of retired regions and earlier incarnations too.
	ReplicationSkipped uint64 `json:"replicationSkipped"`
	// ReceiptsWaiting counts the receipts that policy remoteAcks holds back.
	ReceiptsWaiting int64 `json:"receiptsWaiting"`
}

// Plus adds those of two topics.
func (e Exposure) Plus(more Exposure) Exposure {
	return Exposure{
		e.OnlyHere.Plus(more.OnlyHere), e.SubscriptionsOnlyHere + more.SubscriptionsOnlyHere, e.BacklogOnlyHere + more.BacklogOnlyHere,
		e.ReplicationSkipped + more.ReplicationSkipped, e.ReceiptsWaiting + more.ReceiptsWaiting,
	}
}

// AckSync says how far one other region is with a subscription's acks.
type AckSync struct {
	// Synced says that the region has confirmed every ack so far, and holds all of the backlog.
	Synced bool `json:"synced"`
	BacklogShortfall
	// The region has at least the acks up to this time. Both are null if it has confirmed nothing since the topic was loaded.
	LastSyncTimestamp *int64   `json:"lastSyncTimestamp"`
	SecondsSinceSync  *float64 `json:"secondsSinceSync"`
	Waiting           string   `json:"waiting,omitempty"`
}

// BacklogShortfall is what another region lacks of the backlog of some replicated subscriptions.
type BacklogShortfall struct {
	// MissingBacklog counts the unacked entries that it does not hold, and LostBacklog those of them that it has trimmed or passed over.
	MissingBacklog int64 `json:"missingBacklog"`
	LostBacklog    int64 `json:"lostBacklog"`
}

func (s BacklogShortfall) plus(more BacklogShortfall) BacklogShortfall {
	return BacklogShortfall{s.MissingBacklog + more.MissingBacklog, s.LostBacklog + more.LostBacklog}
}

// worse combines the stats of two partitions for one region.
func (s AckSync) worse(other AckSync) AckSync {
	s.Synced = s.Synced && other.Synced
	s.Waiting = cmp.Or(s.Waiting, other.Waiting)
	s.BacklogShortfall = s.plus(other.BacklogShortfall)
	if other.LastSyncTimestamp == nil || (s.LastSyncTimestamp != nil && *other.LastSyncTimestamp < *s.LastSyncTimestamp) {
		s.LastSyncTimestamp, s.SecondsSinceSync = other.LastSyncTimestamp, other.SecondsSinceSync
	}
	return s
}

// AckLag sums up how far one region is with the acks of some replicated subscriptions.
type AckLag struct {
	ReplicatedSubscriptions int `json:"replicatedSubscriptions"`
	UnsyncedSubscriptions   int `json:"unsyncedSubscriptions"`
	BacklogShortfall
	// AcksAgeMillis is the longest that one of them has had acks which the region has not confirmed. Nil is unknown.
	AcksAgeMillis *int64 `json:"acksAgeMillis"`
}

// Plus adds two sums.
func (l AckLag) Plus(more AckLag) AckLag {
	sum := AckLag{
		ReplicatedSubscriptions: l.ReplicatedSubscriptions + more.ReplicatedSubscriptions,
		UnsyncedSubscriptions:   l.UnsyncedSubscriptions + more.UnsyncedSubscriptions,
		BacklogShortfall:        l.plus(more.BacklogShortfall),
	}
	if l.AcksAgeMillis != nil && more.AcksAgeMillis != nil {
		sum.AcksAgeMillis = new(max(*l.AcksAgeMillis, *more.AcksAgeMillis))
	}
	return sum
}

// ackSyncStats returns nil unless the subscription is replicated.
func ackSyncStats(peers map[string]topic.AckSnapshot, now time.Time) map[string]AckSync {
	if peers == nil {
		return nil
	}
	stats := make(map[string]AckSync, len(peers))
	for region, peer := range peers {
		s := AckSync{
			Synced: peer.CaughtUp && peer.Missing == storage.MissingBacklog{}, Waiting: peer.Waiting,
			BacklogShortfall: BacklogShortfall{peer.Missing.Entries, peer.Missing.Lost},
		}
		if at := peer.Synced; !at.IsZero() {
			s.LastSyncTimestamp, s.SecondsSinceSync = new(at.UnixMilli()), new(max(now.Sub(at), 0).Round(time.Millisecond).Seconds())
		}
		stats[region] = s
	}
	return stats
}

func ackLagOf(peer topic.AckSnapshot, now time.Time) AckLag {
	lag := AckLag{ReplicatedSubscriptions: 1, BacklogShortfall: BacklogShortfall{peer.Missing.Entries, peer.Missing.Lost}}
	if !peer.CaughtUp || peer.Missing != (storage.MissingBacklog{}) {
		lag.UnsyncedSubscriptions = 1
	}
	if peer.CaughtUp {
		lag.AcksAgeMillis = new(int64)
	} else if !peer.Synced.IsZero() {
		lag.AcksAgeMillis = new(max(now.UnixMilli()-peer.Synced.UnixMilli(), 0))
	}
	return lag
}

// ReplicationOf returns the parts of a Topic that concern other regions.
func ReplicationOf(t topic.ReplicationSnapshot) (map[string]Replication, Exposure) {
	peers, least, leastBehind := map[string]Replication{}, int64(math.MaxInt64), NothingUnsent()
	for region, peer := range t.Peers {
		lag := lagOf(peer.PeerStats)
		for _, acks := range t.Acks {
			if one, listed := acks[region]; listed {
				lag.AckLag = lag.AckLag.Plus(ackLagOf(one, t.At))
			}
		}
		peers[region] = Replication{
			Connected: peer.Connected, ReplicationBacklog: peer.Backlog, ReplicationDelayInSeconds: delayInSeconds(peer.PeerStats),
			MsgRateIn: peer.In.MessageRate, MsgThroughputIn: peer.In.ByteRate, MsgInCount: peer.In.Messages, BytesInCount: peer.In.Bytes,
			MsgRateOut: peer.Out.MessageRate, MsgThroughputOut: peer.Out.ByteRate, MsgOutCount: peer.Out.Messages, BytesOutCount: peer.Out.Bytes,
			Lag: lag,
		}
		if peer.Backlog < least {
			least, leastBehind = peer.Backlog, lag.Unsent
		}
	}
	e := Exposure{
		SubscriptionsOnlyHere: t.SubscriptionsOnlyHere, BacklogOnlyHere: t.BacklogOnlyHere,
		ReplicationSkipped: t.Skipped, ReceiptsWaiting: t.ReceiptsWaiting,
	}
	if !t.OnlyHereUnknown {
		var age int64
		if t.OnlyHereSince > 0 {
			age = max(t.At.UnixMilli()-t.OnlyHereSince, 0)
		}
		e.OnlyHere = leastBehind.Plus(Unsent{&t.OnlyHereMessages, &t.OnlyHereBytes, &age})
	}
	return peers, e
}
