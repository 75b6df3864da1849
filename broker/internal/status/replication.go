package status

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// RegionsRoute asks another broker for its [Reporter.LocalTotals].
const RegionsRoute = "GET /geminga/v1/regions"

// Totals are by the name of the region that is copied to.
type Totals map[string]adminapi.ReplicationTotals

func (all Totals) add(region string, more adminapi.ReplicationTotals) {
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
func (r *Reporter) Regions(ctx context.Context, caller adminrpc.Caller) []adminapi.Region {
	parts, complete := QueryBrokers(ctx, r, caller, RegionsRoute, r.LocalTotals, func(part Totals) int { return part[r.Node.Region()].Topics })
	sums := Totals{}
	for _, part := range parts {
		for region, o := range part {
			sums.add(region, o)
		}
	}
	statuses := []adminapi.Region{{Name: r.Node.Region(), State: "local"}}
	for _, link := range r.Links.Status() {
		status := adminapi.Region{Name: link.Region, State: "down", Problem: link.Problem}
		if link.Up {
			status.State, status.RoundTripMillis = "up", inMillis(link.RoundTrip)
		}
		statuses = append(statuses, status)
	}
	for i := range statuses {
		s := &statuses[i]
		nothing := adminapi.NoLag()
		if !complete { // the topics that were not counted may have any backlog, so the sums are unknown
			nothing = adminapi.Lag{}
		}
		sums.add(s.Name, adminapi.ReplicationTotals{Lag: nothing})
		if exposure := sums[s.Name].Exposure; exposure != nil && !complete {
			exposure.OnlyHere = adminapi.Unsent{}
		}
		region, _ := r.Catalog.Regions.Get(s.Name)
		s.Pulsar = cmp.Or(region.PulsarTLS, region.Pulsar)
		s.HTTP = cmp.Or(region.HTTPS, region.HTTP)
		s.ReplicationTotals = sums[s.Name]
		s.BacklogPartial = !complete
		s.Retired = r.Catalog.Regions.Retired(s.Name)
	}
	slices.SortFunc(statuses, func(a, b adminapi.Region) int { return strings.Compare(a.Name, b.Name) })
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

func (r *Reporter) LocalTotals() Totals {
	all := Totals{}
	all.add(r.Node.Region(), adminapi.ReplicationTotals{Lag: adminapi.NoLag(), Exposure: &adminapi.Exposure{OnlyHere: adminapi.NothingUnsent()}})
	for _, t := range r.Topics.Loaded() {
		peers, exposure, _ := stats.ReplicationOf(t, time.Now())
		all.add(r.Node.Region(), adminapi.ReplicationTotals{Topics: 1, Lag: adminapi.NoLag(), Exposure: &exposure})
		for region, peer := range peers {
			all.add(region, adminapi.ReplicationTotals{Topics: 1, TopicsWaiting: min(len(peer.Waiting), 1), Backlog: peer.ReplicationBacklog, Rates: peer.Rates, Lag: peer.Lag})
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

// Lag lists the lags that are wanted from every broker, the largest backlog first. The request is what has
// another broker list the same.
func (r *Reporter) Lag(ctx context.Context, caller adminrpc.Caller, request string, wanted func(*adminapi.TopicLag) bool) adminapi.LagList {
	own := func() adminapi.LagList {
		loaded := r.Topics.Loaded()
		found := adminapi.LagList{Loaded: len(loaded)}
		for _, t := range loaded {
			peers, _, _ := stats.ReplicationOf(t, time.Now())
			for region, peer := range peers {
				l := adminapi.TopicLag{Topic: t.Name().String(), Region: region, Backlog: peer.ReplicationBacklog, Lag: peer.Lag, RemoteAcks: t.Rules().RemoteAcks, Peers: len(peers)}
				if wanted(&l) {
					found.Topics = append(found.Topics, l)
				}
			}
		}
		return found
	}
	parts, complete := QueryBrokers(ctx, r, caller, request, own, func(part adminapi.LagList) int { return part.Loaded })
	all := adminapi.LagList{Topics: []adminapi.TopicLag{}, Partial: !complete}
	for _, part := range parts {
		all.Topics = append(all.Topics, part.Topics...)
		all.Loaded += part.Loaded
	}
	slices.SortFunc(all.Topics, func(a, b adminapi.TopicLag) int {
		return cmp.Or(cmp.Compare(b.Backlog+b.RelayBacklog, a.Backlog+a.RelayBacklog), cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Region, b.Region))
	})
	return all
}
