package status

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// RegionsRoute asks another broker for its [Reporter.LocalTotals].
const RegionsRoute = "GET /geminga/v1/regions"

// Region is what this region knows of itself or of another.
type Region struct {
	Name            string  `json:"name"`
	State           string  `json:"state"` // of this node's link: local, up or down
	Retired         bool    `json:"retired"`
	Problem         string  `json:"problem,omitempty"`
	RoundTripMillis float64 `json:"roundTripMillis"`
	replicationTotals
	BacklogPartial bool   `json:"backlogPartial,omitempty"` // some topics could not be counted
	Pulsar         string `json:"pulsar,omitempty"`
	HTTP           string `json:"http,omitempty"`
}

// replicationTotals sums what this region copies to another. In this region's own row, it counts all topics and has
// what is held only here.
type replicationTotals struct {
	Topics        int   `json:"topics"`
	TopicsWaiting int   `json:"topicsWaiting"`
	Backlog       int64 `json:"backlog"` // entries that it has yet to get
	stats.Lag
	Rates // of the copies to and from the region
	*stats.Exposure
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

// Totals are by the name of the region that is copied to.
type Totals map[string]replicationTotals

func (all Totals) add(region string, more replicationTotals) {
	o, found := all[region]
	if !found {
		all[region] = more
		return
	}
	o.Topics += more.Topics
	o.TopicsWaiting += more.TopicsWaiting
	o.Backlog += more.Backlog
	o.Lag = o.Lag.Plus(more.Lag)
	o.Rates = o.Rates.Plus(more.Rates)
	if o.Exposure != nil && more.Exposure != nil {
		o.Exposure = new(o.Exposure.Plus(*more.Exposure))
	}
	all[region] = o
}

// Regions lists this region and its peers, by name.
func (r *Reporter) Regions(ctx context.Context, caller adminrpc.Caller) []Region {
	parts, complete := QueryBrokers(ctx, r, caller, RegionsRoute, r.LocalTotals, func(part Totals) int { return part[r.Node.Region()].Topics })
	sums := Totals{}
	for _, part := range parts {
		for region, o := range part {
			sums.add(region, o)
		}
	}
	statuses := []Region{{Name: r.Node.Region(), State: "local"}}
	for _, link := range r.Links.Status() {
		status := Region{Name: link.Region, State: "down", Problem: link.Problem}
		if link.Up {
			status.State, status.RoundTripMillis = "up", inMillis(link.RoundTrip)
		}
		statuses = append(statuses, status)
	}
	for i := range statuses {
		s := &statuses[i]
		if complete {
			sums.add(s.Name, replicationTotals{Lag: stats.NoLag()})
		} else {
			// The topics that were not counted may have any backlog, so the sums are unknown.
			sums.add(s.Name, replicationTotals{Lag: stats.Lag{}})
			if exposure := sums[s.Name].Exposure; exposure != nil {
				exposure.OnlyHere = stats.Unsent{}
			}
		}
		region, _ := r.Catalog.Regions.Get(s.Name)
		s.Pulsar = cmp.Or(region.PulsarTLS, region.Pulsar)
		s.HTTP = cmp.Or(region.HTTPS, region.HTTP)
		s.replicationTotals = sums[s.Name]
		s.BacklogPartial = !complete
		s.Retired = r.Catalog.Regions.Retired(s.Name)
	}
	slices.SortFunc(statuses, func(a, b Region) int { return strings.Compare(a.Name, b.Name) })
	return statuses
}

// QueryBrokers collects each broker's part of an answer to a request. For a forwarded one it returns only this
// broker's part. A topic that is between owners is counted by neither, so it retries until the parts cover every
// stored topic.
func QueryBrokers[T any](ctx context.Context, r *Reporter, caller adminrpc.Caller, request string, local func() T, topics func(T) int) (parts []T, complete bool) {
	if caller.Forwarded {
		return []T{local()}, true
	}
	ctx, cancel := context.WithTimeout(ctx, adminrpc.QueryTimeout)
	defer cancel()
	err := adminrpc.Retry(ctx, caller, func() error {
		uncounted, err := r.countStoredTopics(ctx)
		if err != nil {
			return err
		}
		// A broker that does not answer matters only if its topics are then missing.
		parts, _ = tasks.Map(r.Node.OtherBrokers(), func(m cluster.Member) (T, error) { return adminrpc.Call[T](ctx, r.RPC, caller, m, request, nil) })
		parts = append(parts, local())
		for _, part := range parts {
			uncounted -= topics(part)
		}
		if uncounted > 0 {
			return errors.New("some topics are between owners")
		}
		return nil
	})
	if parts == nil { // the metadata did not answer
		parts = []T{local()}
	}
	return parts, err == nil
}

// LocalTotals sums the topics of this broker.
func (r *Reporter) LocalTotals() Totals {
	all := Totals{}
	all.add(r.Node.Region(), replicationTotals{Lag: stats.NoLag(), Exposure: &stats.Exposure{OnlyHere: stats.NothingUnsent()}})
	for _, t := range r.Topics.Loaded() {
		peers, exposure, _ := stats.ReplicationOf(t, time.Now())
		all.add(r.Node.Region(), replicationTotals{Topics: 1, Lag: stats.NoLag(), Exposure: &exposure})
		for region, peer := range peers {
			rates := Rates{peer.MsgRateIn, peer.MsgThroughputIn, peer.MsgRateOut, peer.MsgThroughputOut}
			all.add(region, replicationTotals{Topics: 1, TopicsWaiting: min(len(peer.Waiting), 1), Backlog: peer.ReplicationBacklog, Rates: rates, Lag: peer.Lag})
		}
	}
	return all
}

// countStoredTopics counts the topics that some broker should have loaded.
func (r *Reporter) countStoredTopics(ctx context.Context) (count int, err error) {
	logs, err := r.Storage.Logs(ctx, "")
	for _, log := range logs {
		if name, err := names.TopicOfLog(log); err == nil {
			if _, exists := r.Catalog.Namespaces.Get(name.Namespace); exists {
				count++
			}
		}
	}
	return count, err
}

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
			peers, _, _ := stats.ReplicationOf(t, time.Now())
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
