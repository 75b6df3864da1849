// Package status says how a region is doing. What is wrong with it is decided here alone: the console and
// `geminga status` only show the [Report].
//
// A [Reporter] collects the figures, from this node, the region's other brokers and the other regions. It changes
// nothing, and answers within seconds even if the metadata store does not, since that is when it is needed. What could
// not be counted is reported as unknown, never as zero.
//
// To add a check, write a method of Report in checks.go, and call it from [Reporter.Status].
package status

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// DefaultMaxLag is how far behind a peer may be before that is a problem.
	DefaultMaxLag = time.Minute
	// MetadataTimeout outlasts an election, and is short enough for a load balancer to wait for the reason.
	MetadataTimeout = 3 * time.Second

	linksSubject = "links"
	linksTimeout = time.Second // a link that has just been cut still counts as up
	settleTime   = time.Second
)

// Reporter reads the parts of a broker that know how its region is doing.
type Reporter struct {
	*ops.Options
	Failover *failover.Service
}

// ServePeers tells other regions about this one's links, until those close.
func (r *Reporter) ServePeers() { geo.HandleRPC(r.Links, linksSubject, r.localLinks) }

// Report is a region's status while it is being checked.
type Report struct {
	adminapi.Status
	copies storage.Shortfall
}

func (r *Reporter) Status(ctx context.Context, caller adminrpc.Caller, maxLag time.Duration) adminapi.Status {
	s := Report{Status: adminapi.Status{Region: r.Node.Region(), Problems: []string{}}}
	var collecting sync.WaitGroup
	collect := func(limit time.Duration, figures func(context.Context)) {
		collecting.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, limit)
			defer cancel()
			figures(ctx)
		})
	}
	var metadataErr error
	var ofBrokers, losses []string
	collect(linksTimeout, func(ctx context.Context) { s.RemoteLinks = r.remoteLinks(ctx) })
	collect(MetadataTimeout, func(ctx context.Context) { s.Nodes, metadataErr = r.Nodes(ctx) })
	collect(MetadataTimeout, func(ctx context.Context) { s.copies = r.Storage.Shortfall(ctx) })
	collect(MetadataTimeout, func(ctx context.Context) { losses = r.lossProblems(ctx) })
	collect(adminrpc.QueryTimeout+settleTime, func(ctx context.Context) { ofBrokers = r.brokerProblems(ctx) })
	s.Regions = r.Regions(ctx, caller)
	collecting.Wait()

	s.LedgersUnknown = metadataErr != nil
	if metadataErr != nil {
		s.addProblem("node %s cannot read its region's metadata: %v", r.Node.Self().Name, metadataErr)
	}
	if err := r.Storage.Writable(); err != nil {
		s.addProblem("messages cannot be stored: %v", err)
	}
	s.Problems = append(s.Problems, slices.Concat(losses, ofBrokers)...)
	if err := r.Node.Store().Full(); err != nil {
		s.addProblem("new topics and admin writes are refused: %v", err)
	}
	if r.Node.RegionVersion() < version.Newest { // no problem: a region may stay so for as long as it wants a way back
		s.Notices = append(s.Notices, fmt.Sprintf(
			"the upgrade of %s is not finalized, so what needs version %d is still off: see `geminga upgrade status`", s.Region, version.Newest))
	}
	lacking, _ := lackingNodes(r.Topics.Options)
	s.addProblems(lacking, "namespaces that lack a broker or bookies: %d more")
	s.addProblems(unusableIssuers(r.Catalog), "tenants whose tokens are refused: %d more")
	s.addProblems(r.Lookup.SharedAddresses(), "addresses that brokers share: %d more")
	s.Failovers = append([]adminapi.FailoverSummary{}, r.Failover.Summaries()...)
	s.checkMoves()
	members := r.Node.MetadataMembers()
	for _, name := range members.Awaited {
		s.addProblem("node %s is to keep the region's metadata and has not joined, so only %s can be relied on for that; start every new node",
			name, strings.Join(members.Voters, ", "))
	}
	s.evaluate(maxLag)
	return s.Status
}

// Nodes lists the nodes even with an error, which means that their ledgers could not be counted.
func (r *Reporter) Nodes(ctx context.Context) ([]adminapi.Node, error) {
	bookies, err := r.Storage.Bookies(ctx)
	bundles := map[string]int{}
	for _, owner := range r.Ownership.Owners() {
		bundles[owner]++
	}
	nodes := []adminapi.Node{}
	for _, n := range r.Node.RegisteredNodes() {
		nodes = append(nodes, adminapi.Node{
			Name: n.Name, Address: n.Address, Pulsar: n.Pulsar, HTTP: n.HTTP, Rack: r.Storage.Racks().Effective(n.Name, n.Rack), Broker: n.Broker, Bookie: n.Bookie,
			Alive: n.Alive, Load: n.Load, Bundles: bundles[n.Name], BookieInfo: bookies[n.Name],
		})
	}
	return nodes, err
}

// remoteLinks asks the other regions for their own links. That tells a region that is down from one that only this
// region cannot reach.
func (r *Reporter) remoteLinks(ctx context.Context) []adminapi.RemoteLink {
	linked := slices.DeleteFunc(r.Links.Status(), func(l geo.LinkStatus) bool { return !l.Up })
	// The links of a region that does not answer are left out, as unknown.
	told, _ := tasks.Map(linked, func(l geo.LinkStatus) ([]adminapi.RemoteLink, error) {
		return geo.Call[[]adminapi.RemoteLink](ctx, r.Links, geo.Address{Region: l.Region}, linksSubject, struct{}{})
	})
	return append([]adminapi.RemoteLink{}, slices.DeleteFunc(slices.Concat(told...), func(l adminapi.RemoteLink) bool { return l.To == r.Node.Region() })...)
}

func (r *Reporter) localLinks(context.Context, struct{}) (links []adminapi.RemoteLink, _ error) {
	for _, l := range r.Links.Status() {
		links = append(links, adminapi.RemoteLink{From: r.Node.Region(), To: l.Region, Up: l.Up, RoundTripMillis: inMillis(l.RoundTrip), Problem: l.Problem})
	}
	return links, nil
}

func inMillis(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }
