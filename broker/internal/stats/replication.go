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

// acksOf says how far a region is with one subscription, by itself and as a term of a sum.
func acksOf(status replicator.AckStatus, missing storage.MissingBacklog, now time.Time) (AckSync, AckLag) {
	shortfall := BacklogShortfall{missing.Entries, missing.Lost}
	s := AckSync{Synced: status.CaughtUp && missing == storage.MissingBacklog{}, Waiting: status.Waiting, BacklogShortfall: shortfall}
	lag := AckLag{ReplicatedSubscriptions: 1, BacklogShortfall: shortfall}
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
		MsgRateIn: peer.In.MessageRate, MsgThroughputIn: peer.In.ByteRate, MsgInCount: peer.In.Messages, BytesInCount: peer.In.Bytes,
		MsgRateOut: peer.Out.MessageRate, MsgThroughputOut: peer.Out.ByteRate, MsgOutCount: peer.Out.Messages, BytesOutCount: peer.Out.Bytes,
		Lag: Lag{RelayBacklog: peer.RelayBacklog, Relaying: peer.Relaying, Skipped: peer.Skipped, Waiting: peer.Waiting, Missing: peer.Missing},
	}
	r.AcksAgeMillis = new(int64)
	if peer.Measured {
		r.Unsent = Unsent{&peer.BacklogMessages, &peer.BacklogBytes, new(peer.Delay.Milliseconds())}
		r.ReplicationDelayInSeconds = int64(peer.Delay / time.Second)
	}
	if peer.Incoming >= 0 {
		r.IncomingBacklog = &peer.Incoming
	}
	return r
}

// ReplicationOf returns the parts of a Topic that concern other regions. Acks has the replicated subscriptions, by name
// and then by peer.
func ReplicationOf(t *topic.Topic, now time.Time) (peers map[string]Replication, e Exposure, acks map[string]map[string]AckSync) {
	log, replicated := t.Log(), t.Replica().Subscriptions()
	comparison := log.UnreplicatedCounter.CompareWithPeers()
	peers, acks = map[string]Replication{}, map[string]map[string]AckSync{}
	e = Exposure{OnlyHere: NothingUnsent(), ReceiptsWaiting: t.Producers().ReceiptsWaiting()}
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
func keptHere(log *storage.Log, comparison storage.PeerComparison, now time.Time) Unsent {
	count, oldest, known := log.UnreplicatedCounter.Count(comparison)
	if !known {
		return Unsent{}
	}
	var age int64
	if oldest > 0 {
		age = max(now.UnixMilli()-oldest, 0)
	}
	return Unsent{&count.Messages, &count.Bytes, &age}
}
