package admin

import (
	"cmp"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/stats"
)

// topicLag is one topic's lag towards one region.
type topicLag struct {
	Topic   string `json:"topic"`
	Region  string `json:"region"`
	Backlog int64  `json:"backlog"`
	stats.Lag
	// RemoteAcks is how many of the topic's Peers a receipt needs.
	RemoteAcks int `json:"remoteAcks"`
	Peers      int `json:"peers"`
}

func (l *topicLag) caughtUp() bool {
	return l.Backlog == 0 && l.RelayBacklog == 0 && l.Skipped == 0 && l.UnsyncedSubscriptions == 0 && l.Waiting == "" && l.Missing == "" &&
		(l.IncomingBacklog == nil || *l.IncomingBacklog == 0)
}

type lagList struct {
	Topics []topicLag `json:"topics"`
	// Loaded counts the topics that were looked at, and Partial says that there are more.
	Loaded  int  `json:"loaded"`
	Partial bool `json:"partial"`
}

// collectLag lists the lags that are wanted from every broker, the largest backlog first.
func (a *api) collectLag(r *request, wanted func(*topicLag) bool) lagList {
	own := func() lagList {
		loaded := a.Topics.Loaded()
		found := lagList{Loaded: len(loaded)}
		for _, t := range loaded {
			peers, _ := stats.ReplicationOf(t.Replication())
			for region, peer := range peers {
				l := topicLag{Topic: t.Name().String(), Region: region, Backlog: peer.ReplicationBacklog, Lag: peer.Lag, RemoteAcks: t.Rules().RemoteAcks, Peers: len(peers)}
				if wanted(&l) {
					found.Topics = append(found.Topics, l)
				}
			}
		}
		return found
	}
	parts, complete := queryBrokers(a, r, r.URL.RequestURI(), own, func(part lagList) int { return part.Loaded })
	all := lagList{Topics: []topicLag{}, Partial: !complete}
	for _, part := range parts {
		all.Topics = append(all.Topics, part.Topics...)
		all.Loaded += part.Loaded
	}
	slices.SortFunc(all.Topics, func(a, b topicLag) int {
		return cmp.Or(cmp.Compare(b.Backlog+b.RelayBacklog, a.Backlog+a.RelayBacklog), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Region, b.Region))
	})
	return all
}

// listLag leaves out the topics that are caught up and have no problem, unless the query has all=true.
func (a *api) listLag(r *request) (any, error) {
	all := r.boolQuery("all")
	return a.collectLag(r, func(l *topicLag) bool { return all || !l.caughtUp() }), nil
}

// previewRetirement lists the topics that retiring a region would cost entries, or their producers.
func (a *api) previewRetirement(r *request) (any, error) {
	region, err := a.findRegion(r)
	if err != nil {
		return nil, err
	}
	return a.collectLag(r, func(l *topicLag) bool {
		return l.Region == region.Name && (l.Backlog+l.RelayBacklog > 0 || l.Missing != "" || l.RemoteAcks >= l.Peers ||
			(l.IncomingBacklog != nil && *l.IncomingBacklog > 0))
	}), nil
}

// retireRegion gives a region up on POST, and takes it back on DELETE.
func (a *api) retireRegion(r *request) (any, error) {
	name, err := r.name("cluster", "region")
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Regions.SetRetired(r.ctx, name, r.Method == post)
}
