// Package adminapi has the JSON bodies of the admin API's own routes, which the brokers write and the commands read.
// Brokers also read each other's, so a JSON key keeps its name and meaning from one release to the next.
package adminapi

import (
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage"
)

// Status is the health of a region.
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
