package admin_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/tier"
)

// startSeveral starts region a: three brokers that keep the metadata, and n3, which is only a bookie.
func startSeveral(t *testing.T) []*region {
	t.Helper()
	tier.Full(t)
	const count = 4
	var binary, web [count]net.Listener
	var options [count]cluster.Options
	metadata := cluster.Metadata{Members: map[string]string{}}
	for i := range count {
		port := listen(t)
		web[i] = listen(t)
		self := cluster.Member{Name: fmt.Sprint("n", i), Address: port.Addr().String(), HTTP: "http://" + web[i].Addr().String(), Bookie: true}
		self.Broker = i < 3
		if self.Broker {
			binary[i] = listen(t)
			self.Pulsar, metadata.Members[self.Name] = "pulsar://"+binary[i].Addr().String(), self.Address
		}
		options[i] = cluster.Options{Region: "a", Self: self, Listener: port, Metadata: metadata, Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler)}
	}
	var nodes [count]*cluster.Node
	var errs [count]error
	var joining sync.WaitGroup
	for i := range count {
		joining.Go(func() { nodes[i], errs[i] = cluster.Join(t.Context(), options[i]) })
	}
	joining.Wait()
	must(t, errs[:]...)

	var all []*region
	for i, node := range nodes {
		leave := sync.OnceFunc(node.Close)
		t.Cleanup(leave)
		r := serve(t, node, 3, binary[i], web[i])
		// Without the node there is no hand-over, so to the others this is a crash.
		r.crash = func() {
			leave()
			gone, cancel := context.WithCancel(context.Background())
			cancel()
			r.stop(gone)
		}
		all = append(all, r)
	}
	for _, node := range nodes {
		regiontest.Eventually(t, "the nodes know each other", func() bool { return len(node.Members()) == count && len(node.RegisteredNodes()) == count })
	}
	t.Cleanup(func() {
		var crashing sync.WaitGroup
		for _, r := range all {
			crashing.Go(r.crash)
		}
		crashing.Wait()
	})
	return all
}

func (r *region) get(path string, into any) {
	r.t.Helper()
	status, answer := r.call("GET "+path, "")
	if status != http.StatusOK {
		r.t.Fatalf("GET %s: %d %s", path, status, answer)
	}
	must(r.t, json.Unmarshal([]byte(answer), into))
}

// ownerOf returns the index of a topic's owner.
func (r *region) ownerOf(topic string, among []*region) int {
	r.t.Helper()
	var found struct{ HTTPURL string }
	r.get("/lookup/v2/topic/persistent/"+topic, &found)
	return slices.IndexFunc(among, func(n *region) bool { return n.self.HTTP == found.HTTPURL })
}

type nodeStatus struct {
	Name                            string
	Broker, Bookie, Alive, Draining bool
	Bundles, Ledgers                int
}

func (r *region) nodes() (nodes []nodeStatus) {
	r.t.Helper()
	r.get("/geminga/v1/nodes", &nodes)
	return nodes
}

// expectBacklog checks that the first count which claims to be whole is that of spread's messages.
func (r *region) expectBacklog() {
	r.t.Helper()
	var regions []struct {
		Backlog        int
		BacklogPartial bool
	}
	regiontest.Eventually(r.t, "the backlog is whole", func() bool {
		regions = nil
		r.get("/geminga/v1/regions", &regions)
		return !regions[1].BacklogPartial
	})
	if regions[1].Backlog != 12 {
		r.t.Errorf("%s counts a backlog of %d", r.self.Name, regions[1].Backlog)
	}
}

const (
	wide       = "/admin/v2/namespaces/acme/wide"
	wideOrders = "/admin/v2/persistent/acme/wide/orders"
)

// spread makes a replicated topic of twelve partitions on all three brokers, with one message in each.
func spread(t *testing.T, all []*region) {
	t.Helper()
	all[3].expect("PUT "+wide, `{"bundles":{"numBundles":12},"replication_clusters":["a","b"]}`, 204, "")
	all[0].expect("PUT "+wideOrders+"/partitions", "12", 204, "")
	all[1].expect("PUT "+wideOrders+"/subscription/audit", "", 204, "")
	owners := map[int]bool{}
	for i := range 12 {
		partition := fmt.Sprint("acme/wide/orders-partition-", i)
		all[3].publish(partition).Close()
		owners[all[i%4].ownerOf(partition, all)] = true
	}
	if len(owners) < 2 {
		t.Fatalf("the partitions are all on %v", owners)
	}
}

func (r *region) expectOrders(partitions int) {
	r.t.Helper()
	stats, err := r.Topics().GetPartitionedStats(topicName(r.t, "acme/wide/orders"), true)
	must(r.t, err)
	if len(stats.Partitions) != partitions || stats.Subscriptions["audit"].MsgBacklog != 12 {
		r.t.Fatalf("%s: %d partitions and a backlog of %d", r.self.Name, len(stats.Partitions), stats.Subscriptions["audit"].MsgBacklog)
	}
	for name, partition := range stats.Partitions {
		if _, ok := partition.Subscriptions["audit"]; !ok {
			r.t.Errorf("%s lacks the subscription", name)
		}
	}
}

func TestAnyNodeAnswersForTopicsOnAll(t *testing.T) {
	all := startSeveral(t)
	spread(t, all)
	all[2].expect("POST "+wideOrders+"/partitions", "16", 204, "")
	for i, r := range all {
		r.expectOrders(16)
		r.expectBacklog()
		r.expect("GET /admin/v2/brokers/health", "", 200, "ok")

		next := all[(i+1)%4]
		r.expect("POST "+wide+"/retention", fmt.Sprintf(`{"retentionTimeInMinutes":%d,"retentionSizeInMB":1}`, 70+i), 204, "")
		next.expect("GET "+wide+"/retention", "", 200, fmt.Sprint(70+i))
		plain := fmt.Sprint("/admin/v2/persistent/acme/wide/plain-", i)
		r.expect("PUT "+plain, "", 204, "")
		next.expect("PUT "+plain, "", 409, "already exists")
		next.expect("DELETE "+plain, "", 202, `"pendingRegions":["b"]`)
		r.expect("GET "+plain+"/stats", "", 404, "does not exist")
	}

	var moving sync.WaitGroup
	moved := make(chan struct{})
	moving.Go(func() {
		defer close(moved)
		for _, r := range all {
			r.expect("PUT "+wide+"/unload", "", 204, "")
		}
	})
	defer moving.Wait()
	for i, more := 0, true; more; i++ {
		all[i%4].expectOrders(16)
		all[i%4].expectBacklog()
		select {
		case <-moved:
			more = false
		default:
		}
	}

	all[0].publish("acme/wide/orders")
	all[3].expect("DELETE "+wide+"?force=true", "", 202, `"pendingRegions":["b"]`)
	all[1].expect("GET "+wide, "", 404, "does not exist")
	all[2].expect("PUT "+wide, "", 204, "")
	all[0].expect("GET /admin/v2/persistent/acme/wide", "", 200, "[]")
	all[1].expect("GET "+wide+"/bundles", "", 200, `"numBundles":4`)
}

func TestRequestsOutliveAnOwner(t *testing.T) {
	all := startSeveral(t)
	spread(t, all)
	victim := all[0].ownerOf("acme/wide/orders-partition-0", all)
	survivor, last := all[(victim+1)%3], all[(victim+2)%3]
	node := "/geminga/v1/nodes/" + all[victim].self.Name
	survivor.expect("DELETE "+node, "", 409, "is running")

	var crashing sync.WaitGroup
	defer crashing.Wait()
	crashing.Go(all[victim].crash)
	regiontest.Eventually(t, "the node is seen to be down", func() bool {
		survivor.expectOrders(12)
		all[3].expectOrders(12)
		survivor.expectBacklog()
		status := survivor.nodes()[victim]
		return !status.Alive && status.Bundles == 0
	})
	crashing.Wait()
	all[3].expect("POST "+wideOrders+"/partitions", "14", 204, "")
	last.expectOrders(14)
	all[3].expectBacklog()

	survivor.expect("DELETE "+node, "", 409, "drain it first")
	survivor.expect("POST "+node+"/drain", "", 204, "")
	regiontest.Eventually(t, "it is in no ledger", func() bool { return last.nodes()[victim].Ledgers == 0 })
	last.expect("DELETE "+node, "", 204, "")
	all[3].expect("DELETE "+node, "", 404, "has no node")

	last.crash()
	survivor.expect("GET /admin/v2/brokers/health", "", 503, "cut off from its region")
	all[3].expect("GET /admin/v2/brokers/health", "", 503, "node n3 is cut off from its region")
	all[3].expect("GET /metrics", "", 200, "")
}

func TestNodesAndBundles(t *testing.T) {
	all := startSeveral(t)
	must(t, all[3].Namespaces().CreateNsWithNumBundles("acme/wide", 6))
	all[1].expect("GET "+wide+"/bundles", "", 200, `"numBundles":6`)
	must(t, all[0].Namespaces().CreateNsWithBundlesData("acme/two", &utils.BundlesData{Boundaries: []string{"0x00000000", "0x80000000", "0xffffffff"}}))
	all[1].expect("GET /admin/v2/namespaces/acme/two/bundles", "", 200, `"numBundles":2`)
	all[0].expect("PUT /admin/v2/namespaces/acme/java", `{"bundles":{"boundaries":null,"numBundles":128},"replication_clusters":[]}`, 204, "")
	all[2].expect("GET /admin/v2/namespaces/acme/java/bundles", "", 200, `"numBundles":128`)

	must(t, all[3].Namespaces().SplitNamespaceBundle("acme/two", "0x00000000_0x80000000", true))
	all[2].expect("GET /admin/v2/namespaces/acme/two/bundles", "", 200, `["0x00000000","0x40000000","0x80000000","0xffffffff"]`)
	const split = "PUT /admin/v2/namespaces/acme/two/0x80000000_0xffffffff/split"
	all[0].expect("PUT /admin/v2/namespaces/acme/two/0x00000000_0x80000000/split", "", 412, "has no bundle")
	all[0].expect(split+"?splitAlgorithmName=by_guessing", "", 412, "no algorithm")
	all[0].expect(split, "[3000000000]", 412, "no other algorithm takes any")

	ids, err := all[3].Brokers().GetActiveBrokers("a")
	must(t, err)
	owned := 0
	for _, id := range ids {
		bundles, err := all[1].Brokers().GetOwnedNamespaces("a", id)
		must(t, err)
		for bundle, status := range bundles {
			if status.IsActive && strings.HasPrefix(bundle, "acme/two/0x") {
				owned++
			}
		}
	}
	if len(ids) != 3 || owned != 3 {
		t.Errorf("brokers %v own %d bundles of acme/two", ids, owned)
	}
	all[0].expect("GET /admin/v2/brokers/a/nobody/ownedNamespaces", "", 404, "has no node")

	regiontest.Eventually(t, "the other bookies are known", func() bool {
		status, _ := all[0].call("POST /geminga/v1/nodes/n3/drain", "")
		return status == http.StatusNoContent
	})
	if got := all[1].nodes()[3]; got != (nodeStatus{Name: "n3", Bookie: true, Alive: true, Draining: true}) {
		t.Errorf("got %+v", got)
	}
	all[2].expect("POST /geminga/v1/nodes/n0/drain", "", 409, "only 2 other bookies")
	all[3].expect("DELETE /geminga/v1/nodes/n3/drain", "", 204, "")
	if all[2].nodes()[3].Draining {
		t.Error("it is still draining")
	}
}
