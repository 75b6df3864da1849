package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
)

// brokerQueryTimeout keeps a node that has just died from holding up a request that asks every broker.
const brokerQueryTimeout = 2 * time.Second

type regionStatus struct {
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
	linkRates
	*stats.Exposure
}

// linkRates are the copies to and from a region, per second.
type linkRates struct {
	MsgRateIn        float64 `json:"msgRateIn"`
	MsgThroughputIn  float64 `json:"msgThroughputIn"`
	MsgRateOut       float64 `json:"msgRateOut"`
	MsgThroughputOut float64 `json:"msgThroughputOut"`
}

func (l linkRates) plus(m linkRates) linkRates {
	return linkRates{l.MsgRateIn + m.MsgRateIn, l.MsgThroughputIn + m.MsgThroughputIn, l.MsgRateOut + m.MsgRateOut, l.MsgThroughputOut + m.MsgThroughputOut}
}

type totalsByRegion map[string]replicationTotals

func (all totalsByRegion) add(region string, more replicationTotals) {
	o, found := all[region]
	if !found {
		all[region] = more
		return
	}
	o.Topics += more.Topics
	o.TopicsWaiting += more.TopicsWaiting
	o.Backlog += more.Backlog
	o.Lag = o.Lag.Plus(more.Lag)
	o.linkRates = o.plus(more.linkRates)
	if o.Exposure != nil && more.Exposure != nil {
		o.Exposure = new(o.Exposure.Plus(*more.Exposure))
	}
	all[region] = o
}

func (a *api) listRegions(r *request) (any, error) {
	if r.forwarded() {
		return a.localReplicationTotals(), nil
	}
	return a.regionStatuses(r), nil
}

func (a *api) regionStatuses(r *request) []regionStatus {
	parts, complete := queryBrokers(a, r, "/geminga/v1/regions", a.localReplicationTotals, func(part totalsByRegion) int { return part[a.Node.Region()].Topics })
	sums := totalsByRegion{}
	for _, part := range parts {
		for region, o := range part {
			sums.add(region, o)
		}
	}
	statuses := []regionStatus{{Name: a.Node.Region(), State: "local"}}
	for _, link := range a.Links.Status() {
		status := regionStatus{Name: link.Region, State: "down", Problem: link.Problem}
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
		region, _ := a.Catalog.Regions.Get(s.Name)
		s.Pulsar = cmp.Or(region.PulsarTLS, region.Pulsar)
		s.HTTP = cmp.Or(region.HTTPS, region.HTTP)
		s.replicationTotals = sums[s.Name]
		s.BacklogPartial = !complete
		s.Retired = a.Catalog.Regions.Retired(s.Name)
	}
	slices.SortFunc(statuses, func(a, b regionStatus) int { return strings.Compare(a.Name, b.Name) })
	return statuses
}

// queryBrokers collects each broker's part of an answer from a path. For a forwarded request it returns only this
// broker's part. A topic that is between owners is counted by neither, so it retries until the parts cover every
// stored topic.
func queryBrokers[T any](a *api, r *request, path string, local func() T, topics func(T) int) (parts []T, complete bool) {
	if r.forwarded() {
		return []T{local()}, true
	}
	limited, cancel := r.withTimeout(brokerQueryTimeout)
	defer cancel()
	err := retry(limited, func() error {
		uncounted, err := a.countStoredTopics(limited.ctx)
		if err != nil {
			return err
		}
		others := slices.DeleteFunc(a.brokers(), func(m cluster.Member) bool { return m.Name == a.Node.Self().Name })
		// A broker that does not answer matters only if its topics are then missing.
		parts, _ = mapConcurrently(others, func(m cluster.Member) (part T, err error) {
			err = a.forward(limited, m, forwardedCall{method: get, path: path}, &part)
			return part, err
		})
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

func (a *api) localReplicationTotals() totalsByRegion {
	all := totalsByRegion{}
	all.add(a.Node.Region(), replicationTotals{Lag: stats.NoLag(), Exposure: &stats.Exposure{OnlyHere: stats.NothingUnsent()}})
	for _, t := range a.Topics.Loaded() {
		peers, exposure := stats.ReplicationOf(t.Replication())
		all.add(a.Node.Region(), replicationTotals{Topics: 1, Lag: stats.NoLag(), Exposure: &exposure})
		for region, peer := range peers {
			rates := linkRates{peer.MsgRateIn, peer.MsgThroughputIn, peer.MsgRateOut, peer.MsgThroughputOut}
			all.add(region, replicationTotals{Topics: 1, TopicsWaiting: min(len(peer.Waiting), 1), Backlog: peer.ReplicationBacklog, linkRates: rates, Lag: peer.Lag})
		}
	}
	return all
}

// countStoredTopics counts the topics that some broker should have loaded.
func (a *api) countStoredTopics(ctx context.Context) (count int, err error) {
	logs, err := a.Storage.Logs(ctx, "")
	for _, log := range logs {
		if name, err := names.TopicOfLog(log); err == nil {
			if _, exists := a.Catalog.Namespaces.Get(name.Namespace); exists {
				count++
			}
		}
	}
	return count, err
}
