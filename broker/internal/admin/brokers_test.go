package admin_test

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestOperatorsRoutes(t *testing.T) {
	t.Parallel()
	began, a := time.Now(), start(t, "a")
	const (
		orders   = "persistent://acme/shop/orders"
		settings = "/admin/v2/brokers/configuration"
		shop     = "/admin/v2/namespaces/acme/shop"
	)
	a.publish(orders)
	consumer, err := a.client().Subscribe(pulsar.ConsumerOptions{
		Topic: orders, SubscriptionName: "audit", SubscriptionProperties: map[string]string{"team": "billing"},
	})
	must(t, err)
	defer consumer.Close()
	bundle, err := a.Topics().GetBundleRange(topicName(t, orders))
	must(t, err)

	t.Run("a broker describes itself", func(t *testing.T) {
		leader, err := a.Brokers().GetLeaderBroker()
		must(t, err)
		equal(t, leader, utils.BrokerInfo{BrokerID: strings.TrimPrefix(a.self.HTTP, "http://"), ServiceURL: a.self.HTTP})

		report, err := a.BrokerStats().GetLoadReport()
		must(t, err)
		equal(t, [3]int{report.NumTopics, report.NumProducers, report.NumConsumers}, [3]int{1, 1, 1})
		equal(t, report.LastStats["acme/shop/"+bundle].ProducerCount, 1)

		dump, err := a.BrokerStats().GetTopics()
		var topics map[string]map[string]map[string]map[string]utils.TopicStats
		must(t, err, json.Unmarshal([]byte(dump), &topics))
		equal(t, topics["acme/shop"][bundle]["persistent"][orders].MsgCounterIn, 1)

		metrics, err := a.BrokerStats().GetMetrics()
		must(t, err)
		equal(t, slices.ContainsFunc(metrics, func(m utils.Metrics) bool {
			return m.Dimensions["topic"] == orders && m.Metrics["pulsar_in_messages_total"] == 1.0
		}), true)
		a.expect("GET /admin/v2/broker-stats/mbeans", "", http.StatusOK, "[")
	})

	t.Run("stats", func(t *testing.T) {
		var stats utils.TopicStats
		regiontest.Eventually(t, "the consumer's permits show", func() bool {
			stats, err = a.Topics().GetStats(topicName(t, orders))
			return err == nil && stats.Subscriptions["audit"].Consumers[0].LastConsumedFlowTimestamp >= began.UnixMilli()
		})
		equal(t, stats.Subscriptions["audit"].SubscriptionProperties["team"], "billing")
		equal(t, stats.Publishers[0].Metadata != nil, true)
		equal(t, stats.TopicCreationTimeStamp >= began.UnixMilli(), true)

		info, err := a.Topics().GetInternalInfo(topicName(t, orders))
		must(t, err)
		equal(t, info.Cursors["audit"].MarkDelete, utils.PositionInfo{LedgerID: info.Ledgers[0].LedgerID})

		must(t, a.Topics().Unload(topicName(t, orders)))
		again, err := a.Topics().GetStats(topicName(t, orders))
		must(t, err)
		equal(t, again.TopicCreationTimeStamp, stats.TopicCreationTimeStamp)
	})

	t.Run("dynamic settings are the defaults of policies", func(t *testing.T) {
		must(t, a.Brokers().UpdateDynamicConfiguration("allowAutoTopicCreation", "false"))
		if _, err := a.client().CreateProducer(pulsar.ProducerOptions{Topic: "acme/shop/new"}); err == nil {
			t.Error("a client made a topic")
		}
		a.expect("POST "+shop+"/autoTopicCreation", `{"allowAutoTopicCreation": true, "topicType": "non-partitioned"}`, 204, "")
		a.publish("acme/shop/new")

		a.expect("POST "+settings+"/brokerDeduplicationEnabled/true", "", 200, "")
		regiontest.Eventually(t, "a loaded topic follows", func() bool {
			stats, err := a.Topics().GetStats(topicName(t, orders))
			return err == nil && stats.DeDuplicationStatus == "Enabled"
		})
		a.expect("POST "+settings+"/brokerDeduplicationEnabled/a%2Fb", "", 200, "")
		a.expect("GET "+settings+"/values", "", 200, `{"allowAutoTopicCreation":"false","brokerDeduplicationEnabled":"a/b"}`)
		a.expect("GET "+settings+"/runtime", "", 200, `"brokerDeduplicationEnabled":"false"`)

		a.expect("POST "+settings+"/ttlDurationDefaultInSeconds/3600", "", 200, "")
		a.expect("POST "+settings+"/ttlDurationDefaultInSeconds/99999999999", "", 412, "whole number")
		a.expect("GET "+shop+"/messageTTL?applied=true", "", 200, "3600")
		a.expect("DELETE "+settings+"/ttlDurationDefaultInSeconds", "", 200, "")
		a.expect("GET "+settings+"/runtime", "", 200, `"ttlDurationDefaultInSeconds":"0"`)
		a.expect("POST "+settings+"/zookeeperServers/x", "", 412, "no dynamic setting")
	})

	t.Run("hints for placement are kept", func(t *testing.T) {
		must(t, a.Clusters().UpdatePeerClusters("a", []string{"b"}))
		a.expect("GET /admin/v2/clusters/a", "", 200, `"peerClusterNames":["b"]`)
		a.expect("POST /admin/v2/clusters/a/peers", `["a"]`, 412, "another region")
		a.expect("POST /admin/v2/clusters/a/peers", `[]`, 204, "")
		a.expect("GET /admin/v2/clusters/a/peers", "", 200, `[]`)

		must(t, a.Clusters().CreateFailureDomain(utils.FailureDomainData{ClusterName: "a", DomainName: "east", BrokerList: []string{"n1:8080"}}))
		a.expect("POST /admin/v2/clusters/a/failureDomains/west", `{"brokers": ["n1:8080"]}`, 409, "east")
		a.expect("GET /admin/v2/clusters/a/failureDomains", "", 200, `{"east":{"brokers":["n1:8080"]}}`)
		a.expect("DELETE /admin/v2/clusters/a/failureDomains/east", "", 204, "")
		a.expect("GET /admin/v2/clusters/a/failureDomains/east", "", 404, "no failure domain")
		a.expect("GET /admin/v2/clusters/c/failureDomains", "", 404, "does not exist")

		quotaIs := func(want utils.ResourceQuota) {
			t.Helper()
			got, err := a.ResourceQuotas().GetNamespaceBundleResourceQuota("acme/shop", bundle)
			must(t, err)
			equal(t, *got, want)
		}
		regional, own := utils.ResourceQuota{MsgRateIn: 5}, utils.ResourceQuota{Memory: 7, Dynamic: true}
		must(t, a.ResourceQuotas().SetDefaultResourceQuota(regional), a.ResourceQuotas().SetNamespaceBundleResourceQuota("acme/shop", bundle, own))
		quotaIs(own)
		must(t, a.ResourceQuotas().ResetNamespaceBundleResourceQuota("acme/shop", bundle))
		quotaIs(regional)
		a.expect("POST /admin/v2/resource-quotas", `{"memory": -1}`, 412, "negative")

		must(t, a.Namespaces().SetNamespaceAntiAffinityGroup("acme/shop", "stores"))
		group, err := a.Namespaces().GetNamespaceAntiAffinityGroup("acme/shop")
		must(t, err)
		equal(t, group, "stores")
		a.expect("GET /admin/v2/namespaces/a/antiAffinity/stores?tenant=acme", "", 200, `["acme/shop"]`)
		must(t, a.Namespaces().DeleteNamespaceAntiAffinityGroup("acme/shop"))
		a.expect("GET /admin/v2/namespaces/a/antiAffinity/stores?tenant=acme", "", 200, `[]`)
	})
}
