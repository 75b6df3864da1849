package admin_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestAnOperatorSaysWhereLoadAndDataGo(t *testing.T) {
	t.Parallel()
	all := startSeveral(t)
	testSplits(t, all)
	testDestinations(t, all)
	testRacks(t, all)
	testResourceGroups(t, all)
}

// topicsByBundle returns a namespace's bundles in order, and the names of each one's topics.
func (r *region) topicsByBundle(namespace string) (bundles []string, topics [][]string) {
	var data struct{ Boundaries []string }
	r.get(namespace+"/bundles", &data)
	for i, high := range data.Boundaries[1:] {
		var found struct{ TopicHashPositions map[string]uint32 }
		bundles, topics = append(bundles, data.Boundaries[i]+"_"+high), append(topics, nil)
		r.get(namespace+"/"+bundles[i]+"/topicHashPositions", &found)
		for name := range found.TopicHashPositions {
			topics[i] = append(topics[i], strings.TrimPrefix(name, "persistent://"))
		}
	}
	return bundles, topics
}

func testSplits(t *testing.T, all []*region) {
	const namespace = "/admin/v2/namespaces/acme/split"
	r := all[3]
	r.do("PUT "+namespace, `{"bundles": {"boundaries": ["0x00000000", "0x00000001", "0xffffffff"]}}`)
	r.expect("PUT "+namespace+"/LARGEST/split", "", http.StatusNotFound, "no topic")
	r.expect("PUT "+namespace+"/0x00000000_0x00000001/split", "", http.StatusPreconditionFailed, "too narrow")
	r.do("PUT /admin/v2/persistent/acme/split/orders/partitions", "8")
	owner := r.ownerOf("acme/split/orders-partition-0", all)
	expect := func(counts ...int) (bundles []string, topics [][]string) {
		t.Helper()
		bundles, topics = all[0].topicsByBundle(namespace)
		if !slices.EqualFunc(topics, counts, func(names []string, count int) bool { return len(names) == count }) {
			t.Fatalf("bundles %v have %v, want %v topics", bundles, topics, counts)
		}
		return bundles, topics
	}

	r.do("PUT "+namespace+"/LARGEST/split?splitAlgorithmName=topic_count_equally_divide&unload=false", "")
	_, topics := expect(0, 4, 4)
	for _, name := range slices.Concat(topics...) {
		if now := r.ownerOf(name, all); now != owner {
			t.Errorf("%s has moved from node %d to %d", name, owner, now)
		}
	}

	// Only two topics have traffic, so that is what the last bundle is chosen and divided by.
	busy := topics[2][:2]
	producers := []pulsar.Producer{r.publish(busy[0]), r.publish(busy[1])}
	var bundles []string
	// A rate counts only the last few seconds, and nothing is split while either is zero.
	regiontest.Eventually(t, "the busy bundle is split", func() bool {
		for _, producer := range producers {
			_, err := producer.Send(t.Context(), &pulsar.ProducerMessage{})
			must(t, err)
		}
		r.do("PUT "+namespace+"/HOT/split?splitAlgorithmName=flow_or_qps_equally_divide", "")
		bundles, topics = all[0].topicsByBundle(namespace)
		return len(bundles) > 3
	})
	if len(bundles) != 4 || len(topics[1]) != 4 || slices.Contains(topics[2], busy[0]) == slices.Contains(topics[2], busy[1]) {
		t.Errorf("bundles %v have %v, of which %v are busy", bundles, topics, busy)
	}

	_, warning, _ := r.warned("PUT "+namespace+"/"+bundles[1]+"/split?splitAlgorithmName=specified_positions_divide", "[32, 16, 4294967295]")
	r.expect("GET "+namespace+"/bundles", "", http.StatusOK, `"0x00000001","0x00000010","0x00000020"`)
	if !strings.Contains(warning, "4294967295") {
		t.Errorf("a position outside the bundle got the warning %q", warning)
	}
}

func testDestinations(t *testing.T, all []*region) {
	const unload = "PUT /admin/v2/namespaces/acme/moved/0x00000000_0xffffffff/unload?destinationBroker="
	all[0].do("PUT /admin/v2/namespaces/acme/moved", `{"bundles": {"numBundles": 1}}`)
	for _, to := range []int{2, 0, 0, 1} {
		all[3].do(unload+strings.TrimPrefix(all[to].self.HTTP, "http://"), "")
		if owner := all[2].ownerOf("acme/moved/orders", all); owner != to {
			t.Errorf("the bundle went to node %d, want %d", owner, to)
		}
	}
	all[0].expect(unload+"n3", "", http.StatusConflict, "no broker that is up")
	all[0].expect("GET /admin/v2/brokers/health?brokerId="+all[1].self.HTTP, "", http.StatusOK, "ok")
}

func testRacks(t *testing.T, all []*region) {
	r := all[0]
	// Its first ledger is made by a broker that has seen the change, which each does a moment after it is made.
	place := func(group string, racks map[string]string) {
		for node, rack := range racks {
			r.do("POST /admin/v2/bookies/racks-info/"+node+"?group="+group, `{"rack": "`+rack+`"}`)
			for _, broker := range all[:3] {
				broker.await("GET /geminga/v1/nodes", http.StatusOK, `"rack":"`+strings.Trim(rack, "/")+`"`)
			}
		}
	}
	members := func(namespace string, topics int) (all [][]string) {
		for i := range topics {
			r.publish(fmt.Sprint(namespace, "/t", i)).Close()
		}
		var ledgers []adminapi.Ledger
		r.get("/geminga/v1/ledgers?namespace="+namespace, &ledgers)
		for _, l := range ledgers {
			all = append(all, l.Members)
		}
		if len(all) < topics {
			t.Fatalf("%d topics have the ledgers %v", topics, ledgers)
		}
		return all
	}
	place("disk", map[string]string{"n0": "/left"})
	place("ssd", map[string]string{"n1": "left", "n2": "middle", "n3": "right"})
	r.expect("GET /admin/v2/bookies/racks-info", "", http.StatusOK, `{"disk":{"n0":{"rack":"/left"}},"ssd":{"n1":{"rack":"left"},`)
	r.do("PUT /admin/v2/namespaces/acme/racked", "")
	for _, nodes := range members("acme/racked", 8) {
		if slices.Contains(nodes, "n0") == slices.Contains(nodes, "n1") {
			t.Errorf("a ledger is on %v, and n0 and n1 share a rack", nodes)
		}
	}
	r.do("PUT /admin/v2/namespaces/acme/fast", "")
	r.do("POST /admin/v2/namespaces/acme/fast/persistence/bookieAffinity", `{"bookkeeperAffinityGroupPrimary": "ssd"}`)
	for _, nodes := range members("acme/fast", 8) {
		if slices.Contains(nodes, "n0") {
			t.Errorf("a ledger is on %v, and n0 is not in the group", nodes)
		}
	}
	r.do("DELETE /admin/v2/bookies/racks-info/n0", "")
	r.expect("GET /admin/v2/bookies/racks-info/n0", "", http.StatusNotFound, "no rack")
}

// Two namespaces on two brokers share one rate. A limit can only slow things down, so a busy machine cannot fail this.
func testResourceGroups(t *testing.T, all []*region) {
	const rate, each, group = 20, 50, "/admin/v2/resourcegroups/gold"
	r := all[0]
	r.expect("POST "+shop+"/resourcegroup/gold", "", http.StatusPreconditionFailed, "no resource group")
	r.do("PUT "+group, fmt.Sprintf(`{"publishRateInMsgs": %d}`, rate))
	var producers []pulsar.Producer
	var topics []string
	for i := range 2 {
		namespace := fmt.Sprint("acme/shared", i)
		r.do("PUT /admin/v2/namespaces/"+namespace, `{"bundles": {"numBundles": 1}}`)
		r.do("POST /admin/v2/namespaces/"+namespace+"/resourcegroup/gold", "")
		r.do(fmt.Sprint("PUT /admin/v2/namespaces/", namespace, "/unload?destinationBroker=n", i), "")
		r.do("PUT /admin/v2/persistent/"+namespace+"/t", "")
		r.do("PUT /admin/v2/persistent/"+namespace+"/t/subscription/s", "")
		producer, err := r.client().CreateProducer(pulsar.ProducerOptions{Topic: namespace + "/t", DisableBatching: true})
		must(t, err)
		producers, topics = append(producers, producer), append(topics, namespace+"/t")
	}
	// Each broker may start with a burst of up to the whole rate. With a rate each, they would need half as long for the rest.
	atSharedRate := func(what string, work func(i int) error) {
		var working sync.WaitGroup
		began, errs := time.Now(), make([]error, 2)
		for i := range 2 {
			working.Go(func() { errs[i] = work(i) })
		}
		working.Wait()
		must(t, errs...)
		if took, least := time.Since(began), (2*each-2*rate)*time.Second/rate*3/4; took < least {
			t.Errorf("%s %d messages took %v, at %d a second", what, 2*each, took, rate)
		}
	}
	atSharedRate("publishing", func(i int) (err error) {
		for n := 0; n < each && err == nil; n++ {
			_, err = producers[i].Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte("hello")})
		}
		return err
	})

	r.expect("DELETE "+group, "", http.StatusPreconditionFailed, "in use")
	r.do("PUT /admin/v2/resourcegroups/silver", fmt.Sprintf(`{"dispatchRateInMsgs": %d}`, rate))
	for i := range 2 {
		r.do(fmt.Sprint("POST /admin/v2/namespaces/acme/shared", i, "/resourcegroup/silver"), "")
		r.do(fmt.Sprint("PUT /admin/v2/namespaces/acme/shared", i, "/unload?destinationBroker=n", i), "") // so it has its new rules
	}
	atSharedRate("receiving", func(i int) error {
		consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: topics[i], SubscriptionName: "s"})
		for n := 0; n < each && err == nil; n++ {
			_, err = consumer.Receive(t.Context())
		}
		return err
	})
	r.do("DELETE "+group, "")
	regiontest.Eventually(t, "the group is gone", func() bool { _, list := all[2].call("GET /admin/v2/resourcegroups", ""); return list == `["silver"]` })
}

func TestGrantsOnManyTopics(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0)
	const grant, revoke = "POST /admin/v2/namespaces/grantPermissionsOnTopics", "POST /admin/v2/namespaces/revokePermissionsOnTopics"
	list := func(actions string, topics ...string) string {
		var items []string
		for _, topic := range topics {
			items = append(items, `{"topic": "`+topic+`", "role": "guest"`+actions+`}`)
		}
		return "[" + strings.Join(items, ",") + "]"
	}
	const consume, a, b = `, "actions": ["consume"]`, "acme/shop/a", "acme/shop/b"
	mayRead := func(status int) {
		t.Helper()
		g.expect("guest", "GET "+guardedTopics+"a/subscriptions", "", status)
		g.expect("guest", "GET "+guardedTopics+"b/subscriptions", "", status)
	}
	g.do("root", "PUT "+guardedTopics+"a", "")
	g.do("root", "PUT "+guardedTopics+"b/partitions", "2")
	g.expect("rival-admin", grant, list(consume, a), http.StatusForbidden)
	g.expect("acme-admin", grant, list(consume, a, "rival/shop/a"), http.StatusBadRequest)
	g.expect("acme-admin", grant, list(consume, a, "acme/shop/missing"), http.StatusNotFound)
	g.expect("acme-admin", grant, list(consume, a, b+"-partition-0"), http.StatusPreconditionFailed)
	mayRead(http.StatusForbidden)
	g.do("acme-admin", grant, list(consume, a, b))
	g.expect("acme-admin", grant, list("", a, b), http.StatusBadRequest)
	mayRead(http.StatusOK)
	g.do("acme-admin", revoke, list("", a, b))
	mayRead(http.StatusForbidden)
	g.expect("acme-admin", "PUT /admin/v2/namespaces/acme/greedy", `{"resource_group_name": "gold"}`, http.StatusForbidden)
}

func TestANamespaceFromPulsarCanBePut(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const namespace, rate = "/admin/v2/namespaces/acme/old", `{"dispatchThrottlingRateInMsg":5,"dispatchThrottlingRateInByte":-1,"ratePeriodInSecond":1,"relativeToPublishRate":false}`
	var grants []string
	for i := range 150 { // more than one commit holds
		grants = append(grants, fmt.Sprintf(`"persistent://acme/old/t%d": {"billing": ["consume"]}`, i))
	}
	status, warning, answer := r.warned("PUT "+namespace, `{"replication_clusters": ["a"], "clusterDispatchRate": {"a": `+rate+`}, "topicDispatchRate": {},
		"auth_policies": {"destination_auth": {`+strings.Join(grants, ",")+`, "persistent://acme/shop/orders": {"billing": ["consume"]}}},
		"bundles": {"boundaries": ["0x00000000", "0x20000000", "0x40000000", "0xffffffff"], "numBundles": 3},
		"resource_group_name": "gold", "allowed_topic_property_keys_for_metrics": ["owner"], "latency_stats_sample_rate": {}, "deleted": false, "migrated": false}`)
	if status != http.StatusNoContent || !strings.Contains(warning, "acme/shop/orders") {
		t.Fatalf("got %d %s with %q", status, answer, warning)
	}
	r.expect("GET "+namespace+"/dispatchRate", "", http.StatusOK, rate)
	r.expect("GET "+namespace+"/bundles", "", http.StatusOK, `["0x00000000","0x20000000","0x40000000","0xffffffff"]`)
	r.expect("GET /admin/v2/persistent/acme/shop/orders/permissions", "", http.StatusOK, "{}")
	if _, whole := r.call("GET "+namespace, ""); strings.Count(whole, `{"billing":["consume"]}`) != len(grants) {
		t.Errorf("got %s", whole)
	}
}
