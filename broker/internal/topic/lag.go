package topic

import (
	"cmp"
	"math"
	"time"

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

func (t *Topic) exposure(peers map[string]ReplicationStats, compared storage.ReplicationCoverage) Exposure {
	e, least := Exposure{OnlyHere: NothingUnsent(), ReceiptsWaiting: t.receipts.count.Load()}, int64(math.MaxInt64)
	for _, peer := range peers {
		if peer.ReplicationBacklog < least {
			e.OnlyHere, least = peer.Unsent, peer.ReplicationBacklog
		}
	}
	for _, skipped := range t.log.Skipped() {
		e.ReplicationSkipped += skipped
	}
	// What a region keeps to itself in the topic of its policies is no application's message.
	if len(peers) == 0 || t.rules.Load().system {
		return e
	}
	e.OnlyHere = e.OnlyHere.Plus(t.reachedButNotHeld(compared))
	for _, sub := range *t.subsSnapshot.Load() {
		if sub.cursor.Durable() && !t.replica.Subscriptions().Confirmed(sub.cursor.Name()) {
			e.SubscriptionsOnlyHere, e.BacklogOnlyHere = e.SubscriptionsOnlyHere+1, e.BacklogOnlyHere+sub.cursor.Backlog()
		}
	}
	return e
}

// reachedButNotHeld measures the messages that are only here, apart from the backlog of the peer that is least behind.
func (t *Topic) reachedButNotHeld(compared storage.ReplicationCoverage) Unsent {
	tally, oldest, known := t.log.Unreplicated(compared)
	if !known {
		return Unsent{}
	}
	u := Unsent{&tally.Messages, &tally.Bytes, new(int64)}
	if oldest > 0 {
		*u.OldestAgeMillis = max(time.Now().UnixMilli()-oldest, 0)
	}
	return u
}

// Replication returns the part of Stats that concerns other regions, and how many of them a receipt needs.
func (t *Topic) Replication() (peers map[string]ReplicationStats, e Exposure, remoteAcks int) {
	now, compared := time.Now(), t.log.ReplicationCoverage()
	peers = t.replicationStats(now)
	t.addAckLags(peers, compared, now)
	return peers, t.exposure(peers, compared), t.remoteAcks(t.rules.Load())
}
