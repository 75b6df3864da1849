package admin_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func namespaceName(t *testing.T, name string) utils.NameSpaceName {
	parsed, err := utils.GetNamespaceName(name)
	must(t, err)
	return *parsed
}

// roundTrip sets a policy through the stock client and reads it back.
func roundTrip[N, T, G any](t *testing.T, name N, value T, set func(N, T) error, get func(N) (G, error)) {
	t.Helper()
	must(t, set(name, value))
	got, err := get(name)
	must(t, err)
	if !reflect.DeepEqual(reflect.Indirect(reflect.ValueOf(got)).Interface(), value) {
		t.Errorf("got %+v, want %+v", got, value)
	}
}

func TestTheStockClientSetsEveryNamespacePolicy(t *testing.T) {
	r := start(t, "a")
	n, text, name := r.Namespaces(), "acme/shop", namespaceName(t, "acme/shop")
	if ttl, err := n.GetNamespaceMessageTTL(text); err != nil || ttl != -1 {
		t.Errorf("an unset TTL reads as %d, %v", ttl, err)
	}
	rate := func(messages int) utils.DispatchRate {
		return utils.DispatchRate{DispatchThrottlingRateInMsg: messages, DispatchThrottlingRateInByte: -1, RatePeriodInSecond: 5}
	}
	roundTrip(t, text, 0, n.SetNamespaceMessageTTL, n.GetNamespaceMessageTTL)
	roundTrip(t, text, utils.NewRetentionPolicies(5, -1), n.SetRetention, n.GetRetention)
	roundTrip(t, text, utils.NewPersistencePolicies(3, 2, 1, 0.5), n.SetPersistence, n.GetPersistence)
	roundTrip(t, name, utils.PublishRate{PublishThrottlingRateInMsg: 9, PublishThrottlingRateInByte: -1}, n.SetPublishRate, n.GetPublishRate)
	roundTrip(t, name, rate(1), n.SetDispatchRate, n.GetDispatchRate)
	roundTrip(t, name, rate(2), n.SetSubscriptionDispatchRate, n.GetSubscriptionDispatchRate)
	roundTrip(t, name, rate(3), n.SetReplicatorDispatchRate, n.GetReplicatorDispatchRate)
	roundTrip(t, name, 4, n.SetMaxProducersPerTopic, n.GetMaxProducersPerTopic)
	roundTrip(t, name, 5, n.SetMaxConsumersPerTopic, n.GetMaxConsumersPerTopic)
	roundTrip(t, name, 6, n.SetMaxConsumersPerSubscription, n.GetMaxConsumersPerSubscription)
	roundTrip(t, name, 7, n.SetMaxTopicsPerNamespace, n.GetMaxTopicsPerNamespace)
	roundTrip(t, name, 8, n.SetSubscriptionExpirationTime, n.GetSubscriptionExpirationTime)
	roundTrip(t, name, 9, n.SetOffloadThreshold, n.GetOffloadThreshold)
	roundTrip(t, name, 10, n.SetOffloadThresholdInSeconds, n.GetOffloadThresholdInSeconds)
	roundTrip(t, name, 11, n.SetOffloadDeleteLag, n.GetOffloadDeleteLag)
	roundTrip(t, name, utils.TopicAutoCreationConfig{Allow: true, Type: utils.Partitioned, Partitions: new(3)}, n.SetTopicAutoCreation, n.GetTopicAutoCreation)
	roundTrip(t, name, utils.NewInactiveTopicPolicies(new(utils.DeleteWhenSubscriptionsCaughtUp), 60, true), n.SetInactiveTopicPolicies, n.GetInactiveTopicPolicies)
	roundTrip(t, name, map[string]string{"owner": "<me>", "a/b": ""}, n.UpdateProperties, n.GetProperties)
	quotas := map[utils.BacklogQuotaType]utils.BacklogQuota{
		utils.DestinationStorage: utils.NewBacklogQuota(1<<30, -1, utils.ProducerException),
		utils.MessageAge:         utils.NewBacklogQuota(-1, 60, utils.ConsumerBacklogEviction),
	}
	for quotaType, quota := range quotas {
		must(t, n.SetBacklogQuota(text, quota, quotaType))
	}

	whole, err := n.GetPolicies(text)
	if err != nil || !reflect.DeepEqual(whole.BacklogQuotaMap, quotas) || whole.TopicDispatchRate["b"] != rate(1) || *whole.MaxProducersPerTopic != 4 {
		t.Errorf("got %+v, %v", whole, err)
	}
	_, original := r.call("GET "+shop, "")
	r.expect("PUT /admin/v2/namespaces/acme/copy", original, http.StatusNoContent, "")
	r.expect("GET /admin/v2/namespaces/acme/copy", "", http.StatusOK, original)

	roundTrip(t, text, utils.BookieAffinityGroupData{BookkeeperAffinityGroupPrimary: "ssd-.*"}, n.SetBookieAffinityGroup, n.GetBookieAffinityGroup)
	must(t, n.RemoveBacklogQuota(text), n.RemoveProperties(name), n.RemoveNamespaceMessageTTL(text), n.DeleteBookieAffinityGroup(text))
	r.expect("GET "+shop+"/backlogQuotaMap", "", http.StatusOK, `{"message_age":{"limitSize":-1,"limitTime":60,"policy":"consumer_backlog_eviction"}}`)
	r.expect("GET "+shop+"/properties", "", http.StatusOK, "{}")
	r.expect("GET "+shop+"/messageTTL", "", http.StatusNoContent, "")
	r.expect("GET "+shop+"/persistence/bookieAffinity", "", http.StatusNoContent, "")
}

func TestPoliciesThatOnlyOtherClientsSet(t *testing.T) {
	r := start(t, "a")
	for path, body := range map[string]string{
		shop + "/maxSubscriptionsPerTopic":          "1",
		shop + "/maxMessageSize":                    "2",
		shop + "/maxUnackedMessagesPerConsumer":     "3",
		shop + "/maxUnackedMessagesPerSubscription": "4",
		shop + "/autoSubscriptionCreation":          `{"allowAutoSubscriptionCreation":false}`,
		shop + "/offloadPolicies":                   `{"managedLedgerOffloadDriver":"aws-s3"}`,
		"/geminga/v1/tenants/acme/storageQuota":     "5000000000",
		"/geminga/v1/tenants/acme/bandwidth":        "6",
		"/geminga/v1/tenants/acme/messageTTL":       "7",
	} {
		r.expect("GET "+path, "", http.StatusNoContent, "")
		r.expect("POST "+path, body, http.StatusNoContent, "")
		r.expect("POST /admin/v2/tenants/acme", `{"allowedClusters":["a","b"]}`, http.StatusNoContent, "")
		r.expect("GET "+path, "", http.StatusOK, body)
		r.expect("DELETE "+path, "", http.StatusNoContent, "")
		r.expect("GET "+path, "", http.StatusNoContent, "")
	}
	r.expect("POST /geminga/v1/tenants/acme/messageTTL", "7", http.StatusNoContent, "")
	r.expect("GET "+shop+"/messageTTL?applied=true", "", http.StatusOK, "7")
	r.expect("PUT "+shop+"/property/a%2Fb/c%20d", "", http.StatusNoContent, "")
	r.expect("GET "+shop+"/properties", "", http.StatusOK, `{"a/b":"c d"}`)
	r.expect("DELETE "+shop+"/property/a%2Fb", "", http.StatusOK, "c d")
	r.expect("GET "+shop+"/property/a%2Fb", "", http.StatusNoContent, "")
}

func TestABadPolicySaysWhatToChangeAndChangesNothing(t *testing.T) {
	r := start(t, "a")
	before := r.catalog.Digest()
	many := map[string]string{}
	for i := range 300 {
		many[fmt.Sprint(i)] = ""
	}
	tooMany, err := json.Marshal(many)
	must(t, err)
	const set, create, isolate = "POST " + shop + "/", "PUT /admin/v2/namespaces/acme/new", "POST /admin/v2/clusters/a/namespaceIsolationPolicies/"
	for _, c := range []struct {
		request, body string
		status        int
		reason        string
	}{
		{set + "messageTTL", "-1", 412, "Invalid value for message TTL"},
		{set + "messageTTL", "9223372037", 412, "292 years"},
		{set + "messageTTL", `"1.5"`, 400, "cannot be a JSON string"},
		{set + "messageTTL", "", 400, "such as 3600"},
		{set + "messageTTL?messageTTL=soon", "", 404, "number of seconds"},
		{set + "retention", " { } ", 412, "needs a body"},
		{set + "deduplication", `"yes"`, 400, "cannot be a JSON string"},
		{set + "maxTopicsPerNamespace", "-1", 412, "maxTopicsPerNamespace must be 0 or more"},
		{set + "maxProducersPerTopic", "4294967296", 400, "cannot be a JSON number"},
		{set + "backlogQuota", `{"limitSize":5}`, 400, "producer_request_hold"},
		{set + "backlogQuota", `{"limit":"-2","policy":"producer_exception"}`, 412, "below -1"},
		{set + "backlogQuota", `{"limit":"much","policy":"producer_exception"}`, 400, "JSON string"},
		{set + "backlogQuota", `{"limitTime":5,"policy":"producer_exception"}`, 412, "needs limitSize"},
		{set + "backlogQuota?backlogQuotaType=message_age", `{"limitSize":5,"policy":"producer_exception"}`, 412, "needs limitTime"},
		{set + "backlogQuota?backlogQuotaType=age", `{"limitTime":5}`, 404, "message_age"},
		{set + "persistence", `{"bookkeeperEnsemble":1,"bookkeeperWriteQuorum":1,"bookkeeperAckQuorum":2}`, 400, ">= bookkeeperAckQuorum"},
		{set + "publishRate", `{"publishThrottlingRateInMsg":-2}`, 412, "-1"},
		{set + "autoTopicCreation", `{"allowAutoTopicCreation":true,"topicType":"partitioned"}`, 412, "cannot be null"},
		{set + "autoTopicCreation", `{"allowAutoTopicCreation":true,"topicType":"partitioned","defaultNumPartitions":10001}`, 412, "10000"},
		{set + "inactiveTopicPolicies", `{"deleteWhileInactive":true}`, 412, "1 or more"},
		{set + "persistence/bookieAffinity", `{"bookkeeperAffinityGroupPrimary":"("}`, 412, "regular expression"},
		{set + "offloadPolicies", `{"s3ManagedLedgerOffloadCredentialSecret":"x"}`, 412, "leave out"},
		{"PUT " + shop + "/properties", `{"good":"x","":"y"}`, 412, "name of a property"},
		{"PUT " + shop + "/properties", `{"a":[1]}`, 400, "JSON array"},
		{"PUT " + shop + "/properties", `{"a":"` + strings.Repeat("x", 5000) + `"}`, 412, "the limit is 4096"},
		{"PUT " + shop + "/properties", string(tooMany), 412, "too many"},
		{"POST /admin/v2/namespaces/acme/none/messageTTL", "-1", 404, "Namespace does not exist"},
		{create, `{"message_ttl_in_seconds":5,"max_producers_per_topic":-1}`, 412, "0 or more"},
		{create, `{"publishMaxMessageRate":{"a":{"publishThrottlingRateInMsg":1},"b":{"publishThrottlingRateInMsg":2}}}`, 501, "differs between regions"},
		{"POST /admin/v2/tenants/acme", `{"allowedClusters":["a"]}`, 409, "acme/shop still uses region b"},
		{"POST /geminga/v1/tenants/acme/bandwidth", "-1", 412, "or more"},
		{"POST /geminga/v1/tenants/none/bandwidth", "1", 404, "Tenant does not exist"},
		{isolate + "p", `{"namespaces":["acme/.*"]}`, 400, "primary brokers"},
		{isolate + "p", `{"namespaces":["a)|(b"],"primary":["n"]}`, 412, "regular expression"},
		{isolate + "p", `{"namespaces":["a"],"primary":["n"],"auto_failover_policy":{"parameters":{"min_limit":"x"}}}`, 412, "min_limit"},
		{isolate + "brokers", `{"namespaces":["a"],"primary":["n"]}`, 412, "cannot be named"},
		{"GET /admin/v2/clusters/mars/namespaceIsolationPolicies", "", 404, "mars"},
	} {
		r.expect(c.request, c.body, c.status, c.reason)
	}
	if !bytes.Equal(before, r.catalog.Digest()) {
		t.Error("the catalog changed")
	}
}

func TestIsolationPolicies(t *testing.T) {
	r := start(t, "a")
	i := r.NsIsolationPolicy()
	want, err := utils.CreateNamespaceIsolationData([]string{"acme/.*"}, []string{r.self.Name}, []string{"spare-.*"},
		"min_available", map[string]string{"min_limit": "1", "usage_threshold": "80"})
	must(t, err, i.CreateNamespaceIsolationPolicy("a", "own", *want))
	if got, err := i.GetNamespaceIsolationPolicies("a"); err != nil || !reflect.DeepEqual(got, map[string]utils.NamespaceIsolationData{"own": *want}) {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, err := i.GetBrokersWithNamespaceIsolationPolicy("a"); err != nil || len(got) != 1 || got[0].PolicyName != "own" || !got[0].IsPrimary {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, err := i.GetBrokerWithNamespaceIsolationPolicy("a", "spare-1"); err != nil || got.PolicyName != "own" || got.IsPrimary {
		t.Errorf("got %+v, %v", got, err)
	}
	must(t, i.DeleteNamespaceIsolationPolicy("a", "own"))
	_, err = i.GetNamespaceIsolationPolicy("a", "own")
	refused(t, err, http.StatusNotFound)
}

func TestInternalStats(t *testing.T) {
	r := start(t, "a")
	name := topicName(t, "acme/shop/orders")
	consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: name.String(), SubscriptionName: "s", AckWithResponse: true})
	must(t, err)
	var ledger int64
	for _, ack := range []bool{true, false, true, true, false} {
		r.publish(name.String()).Close()
		message, err := consumer.Receive(t.Context())
		must(t, err)
		if ack {
			must(t, consumer.Ack(message))
		}
		ledger = message.ID().LedgerID()
	}
	stats, err := r.Topics().GetInternalStats(name)
	must(t, err)
	cursor := stats.Cursors["s"]
	got := fmt.Sprintln(stats.NumberOfEntries, stats.Ledgers[0].LedgerID, stats.LastConfirmedEntry, cursor.MarkDeletePosition, cursor.IndividuallyDeletedMessages, cursor.MessagesConsumedCounter)
	if want := fmt.Sprintf("5 %d %[1]d:4 %[1]d:0 [(%[1]d:1..%[1]d:3]] 3\n", ledger); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	must(t, r.Topics().Create(topicName(t, "acme/shop/parted"), 2))
	r.expect("GET /admin/v2/persistent/acme/shop/parted/internalStats", "", http.StatusNotFound, "partitioned-internalStats")
	r.expect("GET /admin/v2/persistent/acme/shop/parted/partitioned-internalStats", "", http.StatusOK, `parted-partition-1":{"entriesAddedCounter":0,`)
}

// link tells each region where the others are, and waits for the links.
func link(t *testing.T, regions ...*region) {
	for _, r := range regions {
		for _, at := range regions {
			at.expect("POST /admin/v2/clusters/"+r.links.Self().Region, `{"geoAddresses":["`+r.links.ListenAddress()+`"]}`, http.StatusNoContent, "")
		}
	}
	for _, r := range regions {
		for _, at := range regions {
			regiontest.Eventually(t, "the link is up", func() bool { return at == r || at.links.Up(r.links.Self().Region) })
		}
	}
}

func TestADeleteNamesTheRegionsThatHaveYetToHear(t *testing.T) {
	a, b := start(t, "a"), start(t, "b")
	link(t, a, b)
	must(t, a.Clusters().Create(utils.ClusterData{Name: "away"}), a.Tenants().Create(utils.TenantData{Name: "zeta", AllowedClusters: []string{"a", "b", "away"}}))
	regiontest.Eventually(t, "b has the tenant", func() bool { return len(b.catalog.Tenants.Names()) == 2 })
	a.expect("DELETE /admin/v2/tenants/zeta", "", http.StatusAccepted, `{"pendingRegions":["away"]}`)
	b.expect("GET /admin/v2/tenants/zeta", "", http.StatusNotFound, "")
}

func TestATopicMadeWithAndWithoutPartitionsIsAConflict(t *testing.T) {
	a, b := start(t, "a"), start(t, "b")
	must(t, a.Topics().Create(topicName(t, "acme/shop/orders"), 2))
	b.publish("acme/shop/orders").Close()
	b.expect("GET /geminga/v1/conflicts", "", http.StatusOK, "[]")
	link(t, a, b)
	regiontest.Eventually(t, "b lists the conflict", func() bool {
		_, answer := b.call("GET /geminga/v1/conflicts", "")
		return strings.Contains(answer, `"kind":"impossible","subject":"persistent://acme/shop/orders"`)
	})
}

func TestTheTopicLimitHoldsForAdminsToo(t *testing.T) {
	r := start(t, "a")
	topics, parted := r.Topics(), topicName(t, "acme/shop/parted")
	must(t, r.Namespaces().SetMaxTopicsPerNamespace(namespaceName(t, "acme/shop"), 4), topics.Create(topicName(t, "acme/shop/plain"), 0))
	refused(t, topics.Create(parted, 4), http.StatusPreconditionFailed)
	must(t, topics.Create(parted, 2))
	refused(t, topics.Update(parted, 4), http.StatusPreconditionFailed)
	must(t, topics.Update(parted, 3))
	refused(t, topics.Create(topicName(t, "acme/shop/more"), 0), http.StatusPreconditionFailed)
	refused(t, topics.Create(parted, 3), http.StatusConflict)
}

func TestATopicIsMadeWithProperties(t *testing.T) {
	topics := start(t, "a").Topics()
	for partitions := range 2 {
		name := topicName(t, fmt.Sprint("acme/shop/t", partitions))
		must(t, topics.CreateWithProperties(name, partitions, map[string]string{"a": "1", "b": "2"}),
			topics.UpdateProperties(name, map[string]string{"c": "3"}), topics.RemoveProperty(name, "a"))
		if got, err := topics.GetProperties(name); err != nil || !reflect.DeepEqual(got, map[string]string{"b": "2", "c": "3"}) {
			t.Errorf("%s has %v, %v", name.String(), got, err)
		}
	}
}

func TestAnIsolatedNamespaceKeepsToItsBrokers(t *testing.T) {
	all := startSeveral(t)
	r := all[2]
	must(t, r.Namespaces().CreateNamespace("acme/other"))
	awaitOwners := func(namespace string, allowed ...int) {
		t.Helper()
		for i := range 8 {
			topic := fmt.Sprint(namespace, "/t", i)
			regiontest.Eventually(t, fmt.Sprint(topic, " is on ", allowed), func() bool { return slices.Contains(allowed, r.ownerOf(topic, all)) })
		}
	}
	awaitOwners("acme/shop", 0, 1, 2)
	awaitOwners("acme/other", 0, 1, 2)
	r.expect("POST /admin/v2/clusters/a/namespaceIsolationPolicies/own", `{"namespaces":["acme/shop"],"primary":["n0"],"secondary":["n1"]}`, http.StatusNoContent, "")
	awaitOwners("acme/shop", 0)
	awaitOwners("acme/other", 1, 2)
	all[0].crash()
	awaitOwners("acme/shop", 1)
}
