package admin_test

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

const (
	shop   = "/admin/v2/namespaces/acme/shop"
	orders = "/admin/v2/persistent/acme/shop/orders"
)

func TestClustersAndTenants(t *testing.T) {
	r := start(t, "a")
	r.expect("PUT /admin/v2/clusters/c", `{"geoAddresses": ["127.0.0.1:0"]}`, http.StatusNoContent, "")
	must(t, r.Clusters().Update(utils.ClusterData{Name: "c", ServiceURL: "http://c.example", ServiceURLTls: "https://c.example"}), r.Clusters().Create(utils.ClusterData{Name: "d"}))
	r.expect("GET /admin/v2/clusters/c", "", http.StatusOK, `"geoAddresses":["127.0.0.1:0"],"serviceUrl":"http://c.example","serviceUrlTls":"https://c.example"`)
	refused(t, r.Clusters().Create(utils.ClusterData{Name: "c"}), http.StatusConflict)

	must(t, r.Tenants().Create(utils.TenantData{Name: "zeta", AllowedClusters: []string{"a"}}),
		r.Tenants().Update(utils.TenantData{Name: "zeta", AllowedClusters: []string{"c", "a"}, AdminRoles: []string{"ops"}}))
	if got, err := r.Tenants().Get("zeta"); err != nil || !slices.Equal(got.AllowedClusters, []string{"a", "c"}) || len(got.AdminRoles) != 1 {
		t.Fatalf("got %+v, %v", got, err)
	}
	refused(t, r.Clusters().Delete("c"), http.StatusPreconditionFailed)

	must(t, r.Namespaces().CreateNamespace("zeta/ns"), r.Topics().Create(topicName(t, "zeta/ns/t"), 0))
	refused(t, r.Tenants().Delete("zeta"), http.StatusConflict)
	r.expect("DELETE /admin/v2/tenants/zeta?force=true", "null", http.StatusAccepted, `{"pendingRegions":["c"]}`)
	must(t, r.Clusters().Delete("c"))
	r.expect("GET /admin/v2/tenants", "", http.StatusOK, `["acme"]`)
	r.expect("GET /admin/v2/clusters", "", http.StatusOK, `["a","b","d"]`)
}

func TestAPolicyThatIsNotSetIsIgnoredInAnyBody(t *testing.T) {
	r := start(t, "a")
	const unset = `"offload_threshold": -1, "offload_threshold_in_seconds": -1, "is_allow_auto_update_schema": true, "encryption_required": false,
		"is_allow_auto_update_schema_with_replicator": true,
		"schema_auto_update_compatibility_strategy": "Full", "schema_compatibility_strategy": "UNDEFINED"`
	r.expect("PUT /admin/v2/clusters/c", `{`+unset+`}`, http.StatusNoContent, "")
	r.expect("PUT /admin/v2/tenants/new", `{"allowedClusters": ["a"], `+unset+`}`, http.StatusNoContent, "")
	r.expect("PUT /admin/v2/clusters/d", `{"offload_threshold": 1}`, http.StatusNotImplemented, "sets offload_threshold")
	r.expect("PUT /admin/v2/clusters/d", `{"is_allow_auto_update_schema": false}`, http.StatusNotImplemented, "sets is_allow_auto_update_schema")
}

func TestNamespacesAsStockClientsMakeThem(t *testing.T) {
	r := start(t, "a")
	n, policies := r.Namespaces(), utils.NewDefaultPolicies()
	policies.ReplicationClusters, policies.Bundles = []string{"a", "b"}, utils.NewDefaultBoundle()
	policies.RetentionPolicies = new(utils.NewRetentionPolicies(10, -1))
	must(t, n.CreateNamespace("acme/plain"), n.CreateNsWithNumBundles("acme/three", 3), n.CreateNsWithPolices("acme/full", *policies))

	if got, err := n.GetPolicies("acme/plain"); err != nil || !slices.Equal(got.ReplicationClusters, []string{"a"}) || got.RetentionPolicies != nil {
		t.Errorf("got %+v, %v", got, err)
	}
	got, err := n.GetPolicies("acme/full")
	if err != nil || len(got.ReplicationClusters) != 2 || *got.RetentionPolicies != *policies.RetentionPolicies || got.Bundles.NumBundles != 1 {
		t.Errorf("got %+v, %v", got, err)
	}
	_, three := r.call("GET /admin/v2/namespaces/acme/three", "")
	r.expect("PUT /admin/v2/namespaces/acme/copy", three, http.StatusNoContent, "")
	r.expect("GET /admin/v2/namespaces/acme/copy/bundles", "", http.StatusOK, `["0x00000000","0x55555555","0xaaaaaaaa","0xffffffff"]`)

	must(t, n.DeleteNamespace("acme/copy"), n.CreateNsWithNumBundles("acme/copy", 2), n.DeleteNamespace("acme/plain"))
	r.expect("GET /admin/v2/namespaces/acme/copy/bundles", "", http.StatusOK, `"numBundles":2`)
	r.expect("GET /admin/v2/namespaces/acme", "", http.StatusOK, `["acme/copy","acme/full","acme/shop","acme/three"]`)
}

func TestPolicies(t *testing.T) {
	r := start(t, "a")
	n := r.Namespaces()
	r.expect("GET "+shop+"/retention", "", http.StatusNoContent, "")
	must(t, n.SetRetention("acme/shop", utils.NewRetentionPolicies(5, 7)), n.SetDeduplicationStatus("acme/shop", false),
		n.SetNamespaceReplicationClusters("acme/shop", []string{"a"}))
	if got, err := n.GetRetention("acme/shop"); err != nil || *got != utils.NewRetentionPolicies(5, 7) {
		t.Errorf("got %+v, %v", got, err)
	}
	r.expect("GET "+shop+"/deduplication", "", http.StatusOK, "false")
	r.expect("GET "+shop+"/replication", "", http.StatusOK, `["a"]`)
	r.expect("GET "+shop+"/allowedClusters", "", http.StatusOK, `["a","b"]`)
	r.expect("POST "+shop+"/allowedClusters", `[]`, http.StatusNoContent, "")
	r.expect("GET "+shop+"/allowedClusters", "", http.StatusOK, `["a"]`)
	for _, policy := range []string{"/retention", "/deduplication"} {
		r.expect("DELETE "+shop+policy, "null", http.StatusNoContent, "")
		r.expect("GET "+shop+policy, "", http.StatusNoContent, "")
	}
}

func TestABadRequestSaysWhyAndChangesNothing(t *testing.T) {
	r := start(t, "a")
	before := r.catalog.Digest()
	const create = "PUT /admin/v2/namespaces/acme/new"
	for _, c := range []struct {
		request, body string
		status        int
		reason        string
	}{
		{"GET /admin/v2/namespaces/acme/none/retention", "", 404, "Namespace does not exist"},
		{"POST /admin/v2/namespaces/none/none/deduplication", "true", 404, "Tenant does not exist"},
		{"DELETE /admin/v2/namespaces/acme/none?force=true", "", 404, "Namespace does not exist"},
		{"PUT /admin/v2/tenants/a%2Fb", `{"allowedClusters":["a"]}`, 412, `"a/b" contains '/'`},
		{"PUT /admin/v2/tenants/new", `{"allowedClusters":["mars"]}`, 412, `"mars", which does not exist`},
		{"PUT /admin/v2/tenants/new", `{"allowedClusters":"a"}`, 400, "allowedClusters cannot hold a JSON string"},
		{"PUT /admin/v2/clusters/c", `{"proxyServiceUrl":"pulsar://c.example"}`, 501, "proxyServiceUrl"},
		{"PUT /admin/v2/clusters/c", `{"serviceUrl":"c.example:8080"}`, 400, "serviceUrl should look like http://host:port"},
		{"POST /admin/v2/clusters/a", `{"brokerServiceUrl":"http://a.example"}`, 400, "should look like pulsar://host:port"},
		{"PUT /admin/v2/clusters/c", `{"serviceUrlTls":"https://me:secret@c.example"}`, 400, "may not hold a user or password"},
		{"PUT " + shop, "null", 409, "already exists"},
		{create, `{"entryFilters":{"entryFilterNames":"f"},"migrated":false}`, 501, "sets entryFilters, which"},
		{create, `{"auth_policies":{"namespace_auth":{"role":["fly"]}}}`, 412, "fly"},
		{create, `{"bundles":{"boundaries":["0x00000000","0x10000000"]}}`, 400, "to 0xffffffff"},
		{create, `{"bundles":{"numBundles":-1}}`, 412, "bundles"},
		{create, `{"replication_clusters":["mars"]}`, 403, `does not allow region "mars"`},
		{create, `{"bundles":`, 400, "not valid JSON"},
		{create, strings.Repeat(" ", 1<<20+1), 413, "limit"},
		{"POST " + shop + "/retention", `{"retentionTimeInMinutes":5,"retentionSizeInMB":0}`, 400, "-1 for no limit"},
		{"POST " + shop + "/retention", `{"retentionTimeInMinute":5}`, 400, `unknown field "retentionTimeInMinute"`},
		{"POST " + shop + "/retention", `{"retentionTimeInMinutes":"","retentionSizeInMB":"null"}`, 412, "needs a body"},
		{"POST " + shop + "/deduplication", `""`, 400, "blank"},
		{"POST " + shop + "/maxProducersPerTopic", `"null"`, 400, "blank"},
		{"POST " + orders + "/subscription/s/replicatedSubscriptionStatus", `" "`, 400, "blank"},
		{"POST " + shop + "/replication", "null", 412, "needs a body"},
		{"PUT " + shop + "/0x0_0x1/unload", "", 412, "no bundle"},
		{"PUT " + orders + "/partitions", "0", 406, "at least 1"},
		{"PUT " + orders + "/partitions", "10001", 412, "10000"},
		{"POST " + orders + "/partitions", "2", 409, "no partitioned topic"},
		{"PUT " + orders, `{"":"me"}`, 412, "name of a property"},
		{"PUT " + orders + "%2Fx", "", 412, "slash"},
		{"GET " + orders + "/stats", "", 404, "does not exist"},
		{"GET " + orders + "/partitions", "", 404, "does not exist"},
		{"DELETE " + orders, "", 404, "does not exist"},
		{"POST " + shop + "/entryFilters", "{}", 400, "no entry filter"},
		{"GET /admin/v2/broker-stats/bookieops", "", 501, "not counted"},
		{"GET /ws/v2/producer/persistent/acme/shop/orders", "", 426, "only WebSocket connections"},
		{"GET /", "", 404, "/admin/v2"},
	} {
		r.expect(c.request, c.body, c.status, c.reason)
	}
	r.expect("GET "+shop+"/topics", "", http.StatusOK, "[]")
	if !bytes.Equal(before, r.catalog.Digest()) {
		t.Error("the catalog changed")
	}
}

func TestARegionAddedThroughTheAPIGetsItsBacklog(t *testing.T) {
	a, b := start(t, "a"), start(t, "b")
	must(t, a.Namespaces().SetNamespaceReplicationClusters("acme/shop", []string{"a", "b"}),
		a.Namespaces().SetRetention("acme/shop", utils.NewRetentionPolicies(-1, -1)))
	a.publish("acme/shop/orders").Close()
	a.expect("GET "+orders+"/stats", "", http.StatusOK, `"b":{"connected":false,"replicationBacklog":1,`)
	a.expect("GET /geminga/v1/regions", "", http.StatusOK,
		`{"name":"b","state":"down","retired":false,"problem":"it has no geo address","roundTripMillis":0,"topics":1,"topicsWaiting":1,"backlog":1,"backlogMessages":1,`)
	a.expect("GET /geminga/v1/lag", "", http.StatusOK, `"incomingBacklog":null,"skipped":0,"waiting":"the link to b is down"`)
	a.expect("DELETE "+orders, "", http.StatusPreconditionFailed, "region b has yet to get")

	for _, r := range []*region{a, b} {
		for _, at := range []*region{a, b} {
			at.expect("POST /admin/v2/clusters/"+r.links.Self().Region, `{"geoAddresses":["`+r.links.ListenAddress()+`"]}`, http.StatusNoContent, "")
		}
	}
	regiontest.Eventually(t, "the backlog has gone", func() bool {
		stats, err := a.Topics().GetStats(topicName(t, "acme/shop/orders"))
		return err == nil && stats.Replication["b"].ReplicationBacklog == 0
	})
	a.expect("GET /geminga/v1/regions", "", http.StatusOK, `{"name":"b","state":"up"`)

	// Region b holds nothing that a has not seen, so it deletes its copy too.
	a.expect("DELETE "+shop+"?force=true", "", http.StatusNoContent, "")
	regiontest.Eventually(t, "the delete has arrived", func() bool { return len(b.catalog.Namespaces.Names("acme")) == 0 })
	b.await("PUT "+shop, http.StatusNoContent, "")
	b.expect("GET "+shop+"/topics", "", http.StatusOK, "[]")
}

func TestAGeoAddressMayBeAURLWithoutCredentials(t *testing.T) {
	r := start(t, "a")
	r.expect("PUT /admin/v2/clusters/c", `{"geoAddresses":["nats://me:hunter2@127.0.0.1:0"]}`, 412, "nats://127.0.0.1:0 of region c has credentials")
	r.expect("PUT /admin/v2/clusters/c", `{"geoAddresses":["nats://127.0.0.1:0"]}`, 204, "")
}
