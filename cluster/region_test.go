package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, node *cluster.Node, key string, guards ...cluster.Guard) error {
	_, err := node.Store().Commit(t.Context(), cluster.Change{Guards: guards, Puts: []cluster.Record{{Key: key}}})
	return err
}

func TestMetadataSurvivesEachMemberBeingWiped(t *testing.T) {
	t.Parallel()
	r := regiontest.NewRegion(t, "", "", "", "")
	id, outsider := r.Nodes[0].RegionID(), r.Nodes[3]
	for i := range 3 {
		r.Stop(i)
		r.Wipe(i)
		must(t, write(t, outsider, fmt.Sprint("kept/", i)))
		r.Start(i)
		kept, err := r.Nodes[i].Store().List(t.Context(), "kept/")
		if err != nil || len(kept) != i+1 || r.Nodes[i].RegionID() != id {
			t.Fatalf("node %d came back with %d records, in region %s: %v", i, len(kept), r.Nodes[i].RegionID(), err)
		}
	}

	// The members are all new ones by now, and must still make a cluster after a cold start.
	for i := range 3 {
		r.Stop(i)
	}
	r.Start(0, 1)
	if kept, err := r.Nodes[0].Store().List(t.Context(), "kept/"); err != nil || len(kept) != 3 {
		t.Fatalf("a majority came back with %d records: %v", len(kept), err)
	}
}

func TestNodeLeavesARegionThatWasRebuiltUnderIt(t *testing.T) {
	t.Parallel()
	r := regiontest.NewRegion(t, "", "", "", "")
	former := r.Nodes[3]
	for i := range 3 {
		r.Stop(i)
		r.Wipe(i)
	}
	r.Nodes[3] = nil
	defer former.Close()
	r.Start(0, 1, 2)
	if r.Nodes[0].RegionID() == former.RegionID() {
		t.Error("the rebuilt region has the id of the old one")
	}
	if err := <-former.Failed(); err == nil {
		t.Error("the node failed for no reason")
	}
}

// brokers hosts bundles on every node of a region.
type brokers struct {
	t          *testing.T
	region     *regiontest.Region
	ownerships []*cluster.Ownership

	mu     sync.Mutex
	served map[*cluster.BundleLease]int
	barred string
	rates  map[cluster.Bundle]float64
}

type host struct {
	*brokers
	node int
}

func (host) Bundles(string) int { return 12 }

func (h host) Activity() map[*cluster.BundleLease]cluster.Activity {
	h.mu.Lock()
	defer h.mu.Unlock()
	activity := map[*cluster.BundleLease]cluster.Activity{}
	for lease, node := range h.served {
		if node == h.node {
			activity[lease] = cluster.Activity{Rate: h.rates[lease.Bundle]}
		}
	}
	return activity
}

func (h host) Eligible(_, node string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return node != h.barred
}

func (h host) Acquired(lease *cluster.BundleLease) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.served[lease] = h.node
}

func (h host) Release(_ context.Context, lease *cluster.BundleLease) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.served, lease)
}

func startBrokers(t *testing.T) *brokers {
	b := &brokers{t: t, region: regiontest.NewRegion(t, "", "", ""), ownerships: make([]*cluster.Ownership, 3), served: map[*cluster.BundleLease]int{}}
	for i := range b.ownerships {
		b.start(i)
	}
	t.Cleanup(func() {
		for _, o := range b.ownerships {
			o.Close(t.Context())
		}
	})
	_, err := b.ownerships[0].Bundles(t.Context(), "t/ns")
	must(t, err)
	b.await("each broker has its share", func(counts []int) bool { return slices.Equal(counts, []int{4, 4, 4}) })
	return b
}

func (b *brokers) start(i int) {
	var err error
	b.ownerships[i], err = b.region.Nodes[i].StartOwnership(b.t.Context(), host{b, i})
	must(b.t, err)
}

func (b *brokers) leases() map[*cluster.BundleLease]int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.served)
}

// await waits on the number of bundles that each node serves.
func (b *brokers) await(what string, holds func(counts []int) bool) {
	b.t.Helper()
	regiontest.Eventually(b.t, what, func() bool {
		counts := make([]int, len(b.ownerships))
		for _, node := range b.leases() {
			counts[node]++
		}
		return holds(counts)
	})
}

func (b *brokers) leaseOn(node int) *cluster.BundleLease {
	for lease, on := range b.leases() {
		if on == node {
			return lease
		}
	}
	b.t.Fatalf("node %d serves nothing", node)
	return nil
}

// metric returns the sum of a balancer's metric over the brokers.
func (b *brokers) metric(name string) (sum float64) {
	for _, o := range b.ownerships {
		registry := prometheus.NewRegistry()
		registry.MustRegister(o.Collectors()...)
		families, err := registry.Gather()
		must(b.t, err)
		for _, family := range families {
			if family.GetName() == name {
				sum += family.Metric[0].GetCounter().GetValue() + family.Metric[0].GetGauge().GetValue()
			}
		}
	}
	return sum
}

func TestBundlesLeaveAStoppingBrokerAndComeBack(t *testing.T) {
	t.Parallel()
	b := startBrokers(t)
	former := b.leaseOn(2)
	b.ownerships[2].Close(t.Context())
	if err := write(t, b.region.Nodes[2], "x", former.Guard); !errors.Is(err, cluster.ErrConflict) {
		t.Errorf("a write under a bundle that was handed over: %v", err)
	}
	b.await("the others share them", func(counts []int) bool { return slices.Equal(counts, []int{6, 6, 0}) })

	b.region.Stop(2)
	b.region.Start(2)
	b.start(2)
	b.await("it has its share again", func(counts []int) bool { return slices.Equal(counts, []int{4, 4, 4}) })
}

func TestBusyBrokerShedsUntilEachHasOneBusyBundle(t *testing.T) {
	t.Parallel()
	b := startBrokers(t)
	busy := map[cluster.Bundle]float64{}
	for lease, node := range b.leases() {
		if node == 0 && len(busy) < 3 {
			busy[lease.Bundle] = 50_000
		}
	}
	b.mu.Lock()
	b.rates = busy
	b.mu.Unlock()
	regiontest.Eventually(t, "the busy bundles are apart", func() bool {
		owners := map[int]bool{}
		for lease, node := range b.leases() {
			if busy[lease.Bundle] > 0 {
				owners[node] = true
			}
		}
		return len(owners) == 3
	})
	if rounds, shed := b.metric("pulsar_lb_unload_broker_total"), b.metric("pulsar_lb_unload_bundle_total"); rounds < 1 || shed < max(rounds, 2) {
		t.Errorf("%v bundles were shed in %v rounds", shed, rounds)
	}
	for name, share := range map[string]func(cluster.Load) float64{
		"pulsar_lb_cpu_usage":    func(l cluster.Load) float64 { return l.CPU },
		"pulsar_lb_memory_usage": func(l cluster.Load) float64 { return l.Memory },
	} {
		regiontest.Eventually(t, name+" is what the brokers tell each other", func() bool {
			var told float64
			for _, node := range b.region.Nodes[0].RegisteredNodes() {
				told += math.Round(100 * share(node.Load))
			}
			return b.metric(name) == told
		})
	}
}

func TestBundlesOfADeadBrokerAreTakenOver(t *testing.T) {
	t.Parallel()
	b := startBrokers(t)
	b.region.Stop(0) // under its ownership, which hands nothing over
	for i := range 50 {
		owner, _, err := b.ownerships[1].Locate(t.Context(), "t/ns", fmt.Sprint("topic-", i))
		if err != nil || owner.Name == regiontest.NodeName(0) {
			t.Fatalf("the lookup gave %s, %v", owner.Name, err)
		}
	}
	b.await("the survivors have them all, and the one cut off has let go", func(counts []int) bool {
		return counts[0] == 0 && counts[1]+counts[2] == 12
	})
	if _, _, err := b.ownerships[0].Locate(t.Context(), "t/ns", "topic"); err == nil {
		t.Error("a node without the store answers lookups")
	}
}

func TestBundlesAreTakenOverFromABrokerThatIsSlowToRestart(t *testing.T) {
	t.Parallel()
	b := startBrokers(t)
	b.region.Stop(0)
	b.region.Stall(0)
	b.await("the others have them all", func(counts []int) bool { return counts[1]+counts[2] == 12 })
}

func TestBundlesLeaveABrokerThatIsNotEligible(t *testing.T) {
	t.Parallel()
	b := startBrokers(t)
	b.mu.Lock()
	b.barred = regiontest.NodeName(1)
	b.mu.Unlock()
	b.await("the others share them", func(counts []int) bool { return slices.Equal(counts, []int{6, 0, 6}) })
}

func TestUnloadAndSplitThroughAnotherNode(t *testing.T) {
	t.Parallel()
	b := startBrokers(t)
	bundle := b.leaseOn(1).Bundle
	must(t, b.ownerships[0].Unload(t.Context(), bundle, ""))
	regiontest.Eventually(t, "the bundle has moved", func() bool { return b.ownerships[2].Owners()[bundle] != regiontest.NodeName(1) })

	must(t, b.ownerships[1].Split(t.Context(), bundle, []uint32{bundle.Middle()}, false))
	bundles, err := b.ownerships[2].Bundles(t.Context(), "t/ns")
	if err != nil || len(bundles) != 13 || slices.Contains(bundles, bundle) {
		t.Fatalf("after splitting %s there are %v: %v", bundle, bundles, err)
	}
	for i := 1; i < len(bundles); i++ {
		if bundles[i].Low != bundles[i-1].High {
			t.Errorf("%s does not follow %s", bundles[i], bundles[i-1])
		}
	}
	b.await("all are served", func(counts []int) bool { return counts[0]+counts[1]+counts[2] == 13 })
	if b.ownerships[0].Split(t.Context(), bundle, []uint32{bundle.Middle()}, false) == nil {
		t.Error("a bundle that is gone was split again")
	}
	if splits := b.metric("pulsar_lb_bundles_split_total"); splits != 1 {
		t.Errorf("%v splits are counted", splits)
	}
}
