package adminapi

import "cmp"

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
		BacklogShortfall:        l.BacklogShortfall.Plus(more.BacklogShortfall),
	}
	if l.AcksAgeMillis != nil && more.AcksAgeMillis != nil {
		sum.AcksAgeMillis = new(max(*l.AcksAgeMillis, *more.AcksAgeMillis))
	}
	return sum
}

// BacklogShortfall is what another region lacks of the backlog of some replicated subscriptions.
type BacklogShortfall struct {
	// MissingBacklog counts the unacked entries that it does not hold, and LostBacklog those of them that it has trimmed or passed over.
	MissingBacklog int64 `json:"missingBacklog"`
	LostBacklog    int64 `json:"lostBacklog"`
}

func (s BacklogShortfall) Plus(more BacklogShortfall) BacklogShortfall {
	return BacklogShortfall{s.MissingBacklog + more.MissingBacklog, s.LostBacklog + more.LostBacklog}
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

// TopicLag is one topic's lag towards one region.
type TopicLag struct {
	Topic   string `json:"topic"`
	Region  string `json:"region"`
	Backlog int64  `json:"backlog"`
	Lag
	// RemoteAcks is how many of the topic's Peers a receipt needs.
	RemoteAcks int `json:"remoteAcks"`
	Peers      int `json:"peers"`
}

// MattersToRetirement reports whether retiring the region would cost the topic entries, or its producers.
func (l *TopicLag) MattersToRetirement() bool {
	return l.Backlog+l.RelayBacklog > 0 || l.Missing != "" || l.RemoteAcks >= l.Peers || (l.IncomingBacklog != nil && *l.IncomingBacklog > 0)
}

// CaughtUp reports whether nothing is left to copy, and there is no problem.
func (l *TopicLag) CaughtUp() bool {
	return l.Backlog == 0 && l.RelayBacklog == 0 && l.Skipped == 0 && l.UnsyncedSubscriptions == 0 && l.Waiting == "" && l.Missing == "" &&
		(l.IncomingBacklog == nil || *l.IncomingBacklog == 0)
}

// LagList is the lag of the topics of a broker or a region.
type LagList struct {
	Topics []TopicLag `json:"topics"`
	// Loaded counts the topics that were looked at, and Partial says that there are more.
	Loaded  int  `json:"loaded"`
	Partial bool `json:"partial"`
}
