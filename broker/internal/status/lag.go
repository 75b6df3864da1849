package status

import (
	"cmp"
	"context"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/stats"
)

// TopicLag is one topic's lag towards one region.
type TopicLag struct {
	Topic   string `json:"topic"`
	Region  string `json:"region"`
	Backlog int64  `json:"backlog"`
	stats.Lag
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

// Lag lists the lags that are wanted from every broker, the largest backlog first. The request is what has
// another broker list the same.
func (r *Reporter) Lag(ctx context.Context, caller adminrpc.Caller, request string, wanted func(*TopicLag) bool) LagList {
	own := func() LagList {
		loaded := r.Topics.Loaded()
		found := LagList{Loaded: len(loaded)}
		for _, t := range loaded {
			peers, _ := stats.ReplicationOf(t.Replication())
			for region, peer := range peers {
				l := TopicLag{Topic: t.Name().String(), Region: region, Backlog: peer.ReplicationBacklog, Lag: peer.Lag, RemoteAcks: t.Rules().RemoteAcks, Peers: len(peers)}
				if wanted(&l) {
					found.Topics = append(found.Topics, l)
				}
			}
		}
		return found
	}
	parts, complete := QueryBrokers(ctx, r, caller, request, own, func(part LagList) int { return part.Loaded })
	all := LagList{Topics: []TopicLag{}, Partial: !complete}
	for _, part := range parts {
		all.Topics = append(all.Topics, part.Topics...)
		all.Loaded += part.Loaded
	}
	slices.SortFunc(all.Topics, func(a, b TopicLag) int {
		return cmp.Or(cmp.Compare(b.Backlog+b.RelayBacklog, a.Backlog+a.RelayBacklog), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Region, b.Region))
	})
	return all
}
