// Package adminapi has the JSON bodies of the admin API's own routes, which the brokers write and the commands read.
// Brokers also read each other's, so a JSON key keeps its name and meaning from one release to the next.
package adminapi

import (
	"cmp"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage"
)

type Status struct {
	Region   string   `json:"region"`
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems"`
	// Notices are worth knowing, and no problem.
	Notices []string `json:"notices,omitempty"`
	Regions []Region `json:"regions"`
	Nodes   []Node   `json:"nodes"`
	// RemoteLinks are those between other regions, as told by the ones that answer.
	RemoteLinks []RemoteLink `json:"farLinks"`
	// Failovers are the namespaces that have been moved, or have a home.
	Failovers []FailoverSummary `json:"failovers"`
	// LedgersUnknown says that the nodes' counts of ledgers could not be read.
	LedgersUnknown bool `json:"ledgersUnknown,omitempty"`
}

// Node has every key for every node, which cluster.NodeStatus would leave out when empty.
type Node struct {
	Name    string       `json:"name"`
	Address string       `json:"address"`
	Pulsar  string       `json:"pulsar"`
	HTTP    string       `json:"http"`
	Rack    string       `json:"rack"`
	Broker  bool         `json:"broker"`
	Bookie  bool         `json:"bookie"`
	Alive   bool         `json:"alive"`
	Load    cluster.Load `json:"load"`
	Bundles int          `json:"bundles"`
	storage.BookieInfo
}

type RemoteLink struct {
	From            string  `json:"from"`
	To              string  `json:"to"`
	Up              bool    `json:"up"`
	RoundTripMillis float64 `json:"roundTripMillis"`
	Problem         string  `json:"problem,omitempty"`
}

// Region is what this region knows of itself or of another.
type Region struct {
	Name            string  `json:"name"`
	State           string  `json:"state"` // of this node's link: local, up or down
	Retired         bool    `json:"retired"`
	Problem         string  `json:"problem,omitempty"`
	RoundTripMillis float64 `json:"roundTripMillis"`
	ReplicationTotals
	BacklogPartial bool   `json:"backlogPartial,omitempty"` // some topics could not be counted
	Pulsar         string `json:"pulsar,omitempty"`
	HTTP           string `json:"http,omitempty"`
}

// ReplicationTotals sums what this region copies to another. In this region's own row, it counts all topics and has
// what is held only here.
type ReplicationTotals struct {
	Topics        int   `json:"topics"`
	TopicsWaiting int   `json:"topicsWaiting"`
	Backlog       int64 `json:"backlog"` // entries that it has yet to get
	Lag
	Rates // of the copies to and from the region
	*Exposure
}

// Rates are per second.
type Rates struct {
	MsgRateIn        float64 `json:"msgRateIn"`
	MsgThroughputIn  float64 `json:"msgThroughputIn"`
	MsgRateOut       float64 `json:"msgRateOut"`
	MsgThroughputOut float64 `json:"msgThroughputOut"`
}

func (l Rates) Plus(m Rates) Rates {
	return Rates{l.MsgRateIn + m.MsgRateIn, l.MsgThroughputIn + m.MsgThroughputIn, l.MsgRateOut + m.MsgRateOut, l.MsgThroughputOut + m.MsgThroughputOut}
}

// Upgrade is how far the upgrade of a region and its links has come.
type Upgrade struct {
	Region  string `json:"region"`
	Version int    `json:"version"`
	// NewestVersion is the highest that any node has, and OlderNodes are those that lack it.
	NewestVersion int                 `json:"newestVersion"`
	OlderNodes    []string            `json:"olderNodes"`
	Nodes         []cluster.NodeBuild `json:"nodes"`
	Links         []LinkVersion       `json:"links"`
}

// LinkVersion has no versions while the link is down.
type LinkVersion struct {
	Region      string `json:"region"`
	Up          bool   `json:"up"`
	Version     int    `json:"version,omitempty"`
	PeerVersion int    `json:"peerVersion,omitempty"`
}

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
