package admin_test

import (
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestATopicsLife(t *testing.T) {
	r := start(t, "a")
	topics, name := r.Topics(), topicName(t, "acme/shop/größe 50% ?")
	must(t, topics.Create(name, 0))
	refused(t, topics.Create(name, 0), http.StatusConflict)
	refused(t, topics.Create(name, 2), http.StatusConflict)
	refused(t, r.Namespaces().DeleteNamespace("acme/shop"), http.StatusConflict)
	if got, err := r.Namespaces().GetTopics("acme/shop"); err != nil || !slices.Equal(got, []string{name.String()}) {
		t.Fatalf("got %q, %v", got, err)
	}
	must(t, topics.Delete(name, false, true))

	name = topicName(t, "acme/shop/orders")
	producer := r.publish("persistent://acme/global/shop/orders")
	must(t, r.Subscriptions().Create(name, "audit/eu 100%", utils.Earliest), r.Subscriptions().Create(name, "live", utils.Latest))
	refused(t, r.Subscriptions().Create(name, "live", utils.Latest), http.StatusConflict)
	refused(t, topics.Delete(name, false, true), http.StatusPreconditionFailed)
	producer.Close()

	must(t, topics.Unload(name), r.Namespaces().Unload("acme/shop"))
	stats, err := topics.GetStats(name)
	if err != nil || stats.Subscriptions["audit/eu 100%"].MsgBacklog != 1 || stats.Subscriptions["live"].MsgBacklog != 0 {
		t.Fatalf("got %+v, %v", stats, err)
	}
	r.expect("GET /geminga/v1/ledgers", "", http.StatusOK, `"pulsar/managed-ledger":"acme/shop/persistent/orders"`)
	must(t, r.Subscriptions().Delete(name, "audit/eu 100%"))
	refused(t, r.Subscriptions().Delete(name, "audit/eu 100%"), http.StatusNotFound)
	r.expect("GET "+orders+"/subscriptions", "", http.StatusOK, `["live"]`)

	r.publish("acme/shop/orders")
	r.expect("DELETE "+shop+"?force=true", "", http.StatusAccepted, `"pendingRegions":["b"]`)
	must(t, r.Namespaces().CreateNamespace("acme/shop"))
	r.expect("GET "+shop+"/topics?mode=ALL", "", http.StatusOK, "[]")
}

func TestAPartitionedTopicsLife(t *testing.T) {
	r := start(t, "a")
	topics, name := r.Topics(), topicName(t, "acme/shop/orders")
	must(t, topics.Create(name, 2), r.Subscriptions().Create(name, "audit", utils.Latest), topics.Update(name, 3))
	refused(t, topics.Create(name, 0), http.StatusConflict)
	refused(t, topics.Update(name, 2), http.StatusUnprocessableEntity)
	r.expect("GET "+orders+"/stats", "", http.StatusNotFound, "partitioned-stats")
	r.expect("GET "+orders+"/partitions", "", http.StatusOK, `{"partitions":3,"deleted":false}`)
	namespace, err := utils.GetNamespaceName("acme/shop")
	must(t, err)
	if partitioned, all, err := topics.List(*namespace); err != nil || len(partitioned) != 1 || len(all) != 3 {
		t.Fatalf("got %v, %v, %v", partitioned, all, err)
	}

	r.publish("acme/shop/orders-partition-0").Close()
	r.publish("acme/shop/orders-partition-2").Close()
	consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: "acme/shop/orders-partition-1", SubscriptionName: "audit"})
	must(t, err)
	refused(t, r.Subscriptions().Delete(name, "audit"), http.StatusPreconditionFailed)
	refused(t, topics.Delete(name, false, false), http.StatusPreconditionFailed)
	// The new partition has the subscription, and the refusals took nothing from the idle ones.
	stats, err := topics.GetPartitionedStats(name, true)
	if audit := stats.Subscriptions["audit"]; err != nil || audit.MsgBacklog != 2 || len(audit.Consumers) != 1 || len(stats.Partitions) != 3 {
		t.Fatalf("got %+v, %v", stats, err)
	}
	consumer.Close()

	must(t, topics.Unload(name), topics.Delete(name, false, false), topics.Create(name, 1))
	r.expect("GET "+orders+"/subscriptions", "", http.StatusOK, "[]")
	r.publish("acme/shop/orders")
	must(t, topics.Delete(name, true, false))
	r.expect("GET "+shop+"/topics", "", http.StatusOK, "[]")
}

func TestLookupsAndHealth(t *testing.T) {
	r := start(t, "a")
	name := topicName(t, "acme/shop/orders")
	if got, err := r.Topics().Lookup(name); err != nil || got.BrokerURL != r.self.Pulsar || got.HTTPURL != r.self.HTTP {
		t.Errorf("got %+v, %v", got, err)
	}
	bundle, err := r.Topics().GetBundleRange(name)
	must(t, err, r.Namespaces().UnloadNamespaceBundle("acme/shop", bundle), r.Brokers().HealthCheckWithTopicVersion(utils.TopicVersionV2))
	if got, err := r.Brokers().GetActiveBrokers("a"); err != nil || len(got) != 1 || !strings.HasSuffix(r.self.HTTP, "//"+got[0]) {
		t.Errorf("got %v, %v", got, err)
	}
	r.expect("GET "+orders+"/partitions?checkAllowAutoCreation=true", "", http.StatusOK, `{"partitions":0,"deleted":false}`)
	r.expect("GET /metrics", "", http.StatusOK, "geminga_geo_link_up")
	r.expect("GET /metrics/", "", http.StatusOK, "geminga_geo_link_up")

	const lookup = "GET /lookup/v2/topic/persistent/acme/shop/orders"
	r.expect(lookup, "", http.StatusOK, `"brokerUrlTls":""`)
	r.expect("POST "+shop+"/allowedClusters", `["b"]`, http.StatusNoContent, "")
	r.expect(lookup, "", http.StatusMethodNotAllowed, "acme/shop")
}

func TestWhatIsNotBuiltIsRefusedByName(t *testing.T) {
	r := start(t, "a")
	for request, feature := range map[string]string{
		"GET /admin/v3/transactions/coordinators": "transactions are", "POST /admin/v3/functions/acme/shop/f": "Functions are",
		"GET /admin/v3/sinks/builtinsinks": "connectors are", "PUT /admin/v2/persistent/acme/shop/orders/offload": "tiered storage is",
	} {
		r.expect(request, "", 501, feature+" not supported")
	}
	r.expect("POST /console/", "", 501, "is not implemented")
}

func TestARefusedSubscriptionMakesNoTopic(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	r.do("POST "+shop+"/autoTopicCreation", `{"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 2}`)
	r.expect("PUT "+orders+"/subscription/s", `{"ledgerId": 7, "entryId": 1}`, http.StatusNotFound, "does not exist")
	r.expect("GET "+shop+"/topics", "", http.StatusOK, "[]")
}

func TestOpenConnectionsAreCounted(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	await := func(count string) {
		t.Helper()
		sample := regexp.MustCompile(`(?m)^pulsar_active_connections(\{.*\})? ` + count + `$`)
		regiontest.Eventually(t, count+" connections are counted", func() bool {
			_, metrics := r.call("GET /metrics", "")
			return sample.MatchString(metrics)
		})
	}
	await("0")
	conn, err := net.Dial("tcp", strings.TrimPrefix(r.self.Pulsar, "pulsar://"))
	must(t, err)
	await("1")
	must(t, conn.Close())
	await("0")
}
