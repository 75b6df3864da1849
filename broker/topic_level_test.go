package broker_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Each of these sets a policy on a topic that exists, in a namespace that has none. TTL, quotas by size,
// replication and its rate are set on topics in the tests of backlogs.
var topicEffects = map[string]func(g policyBroker, name string){
	"retention": func(g policyBroker, name string) {
		g.setTopicPolicy(name, "retention", `{"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}`)
		for _, name := range []string{name, name + "-without"} {
			consumer := g.consumer(pulsar.ConsumerOptions{Topic: name, AckWithResponse: true})
			g.sendAll(g.promptProducer(name), kilobytes(100))
			check(g.t, consumer.AckCumulative(g.expect(consumer, kilobytes(100)...)[99]))
		}
		g.await("the topic without retention is trimmed", name+"-without", func(s stats.Topic) bool { return s.StorageSize < 2*smallLedger })
		same(g.t, g.stored(name), kilobytes(100))
	},
	"backlogAge": func(g policyBroker, name string) {
		g.idleSubscription(name)
		g.publish(name, "old")
		g.setTopicPolicy(name, "backlogQuota?backlogQuotaType=message_age", `{"limitTime": 3600, "policy": "consumer_backlog_eviction"}`)
		g.checkAfter(2 * time.Hour)
		g.publish(name, "young")
		g.expect(g.consumer(pulsar.ConsumerOptions{Topic: name}), "young")
	},
	"deduplication": func(g policyBroker, name string) {
		producer := g.promptProducer(name)
		g.setTopicPolicy(name, "deduplicationEnabled", "true")
		for range 2 {
			must(producer.Send(g.t.Context(), &pulsar.ProducerMessage{Payload: []byte("once"), SequenceID: new(int64(1))}))
		}
		same(g.t, g.stored(name), []string{"once"})
	},
	"publishRate": func(g policyBroker, name string) {
		producer := g.promptProducer(name)
		g.setTopicPolicy(name, "publishRate", `{"publishThrottlingRateInMsg": 40}`)
		takesAtLeast(g.t, halfAPeriod, func() { g.sendAll(producer, numbered(60)) })
	},
	"dispatchRate":             stopsDelivery("dispatchRate", `{"dispatchThrottlingRateInMsg": 5, "ratePeriodInSecond": 86400}`),
	"subscriptionDispatchRate": stopsDelivery("subscriptionDispatchRate", `{"dispatchThrottlingRateInMsg": 5, "ratePeriodInSecond": 86400}`),
	"unackedOnConsumer":        stopsDelivery("maxUnackedMessagesOnConsumer", "5"),
	"unackedOnSubscription":    stopsDelivery("maxUnackedMessagesOnSubscription", "5"),
	"relativeRates": func(g policyBroker, name string) {
		// By itself, this rate would take days.
		const rate = `{"dispatchThrottlingRateInMsg": 1, "ratePeriodInSecond": 86400, "relativeToPublishRate": true}`
		g.setTopicPolicy(name, "dispatchRate", rate)
		g.setTopicPolicy(name, "subscriptionDispatchRate", rate)
		consumer := g.consumer(pulsar.ConsumerOptions{Topic: name})
		g.sendAll(g.promptProducer(name), numbered(500))
		g.expect(consumer, numbered(10)...)
		if shown := string(g.http(http.MethodGet, topics+name+"/dispatchRate")); !strings.Contains(shown, `"relativeToPublishRate":true`) {
			g.t.Errorf("the rate reads back as %s", shown)
		}
	},
	"maxProducers": func(g policyBroker, name string) {
		g.promptProducer(name)
		g.setTopicPolicy(name, "maxProducers", "1")
		refused(g.t, g.producerRefusal(name), "ProducerBusy", "maxProducersPerTopic")
	},
	"maxConsumers":                refusesAConsumer("maxConsumers", "1", "other", "maxConsumersPerTopic"),
	"maxConsumersPerSubscription": refusesAConsumer("maxConsumersPerSubscription", "1", "s", "maxConsumersPerSubscription"),
	"maxSubscriptions":            refusesAConsumer("maxSubscriptionsPerTopic", "1", "other", "maxSubscriptionsPerTopic"),
	"autoSubscriptionCreation":    refusesAConsumer("autoSubscriptionCreation", `{"allowAutoSubscriptionCreation": false}`, "other", "autoSubscriptionCreation"),
	"maxMessageSize": func(g policyBroker, name string) {
		g, log := g.withClientLog()
		g.setTopicPolicy(name, "maxMessageSize", "500")
		g.publish(name, "small")
		g.sendLater(g.producer(pulsar.ProducerOptions{Topic: name, DisableBatching: true, SendTimeout: 300 * time.Millisecond}), kilobytes(1)[0])
		log.await("policy maxMessageSize")
		same(g.t, g.stored(name), []string{"small"})
	},
	"inactiveTopicPolicies": func(g policyBroker, name string) {
		g.publish(name, "old")
		g.setTopicPolicy(name, "inactiveTopicPolicies", `{"deleteWhileInactive": true, "maxInactiveDurationSeconds": 3600}`)
		g.checkAfter(2 * time.Hour)
		same(g.t, g.stored(name), []string{"old"}) // it is kept for a first subscription
		g.checkAfter(25 * time.Hour)
		g.publish(name, "anew")
		same(g.t, g.stored(name), []string{"anew"})
	},
	"subscriptionExpiry": func(g policyBroker, name string) {
		g.idleSubscription(name)
		g.publish(name, "old")
		g.setTopicPolicy(name, "subscriptionExpirationTime", "60")
		g.checkAfter(2 * time.Hour)
		consumer := must(g.client.Subscribe(pulsar.ConsumerOptions{Topic: name, SubscriptionName: "s"}))
		defer consumer.Close()
		g.publish(name, "new")
		g.expect(consumer, "new")
	},
}

// stopsDelivery is for a policy that lets five messages through.
func stopsDelivery(path, body string) func(policyBroker, string) {
	return func(g policyBroker, name string) {
		consumer, payloads := g.consumer(pulsar.ConsumerOptions{Topic: name, Type: pulsar.Shared}), numbered(10)
		g.setTopicPolicy(name, path, body)
		g.publish(name, payloads...)
		g.expect(consumer, payloads[:5]...)
		if out := g.inspect(name).MsgOutCounter; out != 5 {
			g.t.Fatalf("%d messages were delivered", out)
		}
		g.http(http.MethodDelete, topics+name+"/"+path)
		g.expect(consumer, payloads[5:]...)
	}
}

func refusesAConsumer(path, body, subscription, reason string) func(policyBroker, string) {
	return func(g policyBroker, name string) {
		g.consumer(pulsar.ConsumerOptions{Topic: name, Type: pulsar.Shared})
		g.setTopicPolicy(name, path, body)
		refused(g.t, g.consumerRefusal(name, subscription), reason)
		g.http(http.MethodDelete, topics+name+"/"+path)
		check(g.t, g.consumerRefusal(name, subscription))
	}
}

func TestPoliciesThatAreSetOnATopicTakeEffect(t *testing.T) {
	g := startPolicyBroker(t)
	for name, effect := range topicEffects {
		t.Run(name, func(t *testing.T) {
			r := *g.region
			r.t = t
			r.http(http.MethodPut, topics+name)
			effect(policyBroker{&r}, name)
		})
	}
}

func TestATopicsOwnPersistence(t *testing.T) {
	g := startPolicyNodes(t, 3)[0]
	producer := g.promptProducer("t")
	g.setTopicPolicy("t", "persistence", `{"bookkeeperEnsemble": 3, "bookkeeperWriteQuorum": 3, "bookkeeperAckQuorum": 2}`)
	id := must(producer.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte("m")}))
	ledgers := must(g.options.Storage.Ledgers(t.Context()))
	if l := ledgers[slices.IndexFunc(ledgers, func(l storage.LedgerInfo) bool { return l.ID == id.LedgerID() })]; l.AckQuorum != 2 || len(l.Members) != 3 {
		t.Errorf("the ledger is %+v", l)
	}
}

func TestNoRateOfItsOwnLiftsATenantsLimits(t *testing.T) {
	g := startPolicyBroker(t)
	producer := g.promptProducer("t")
	g.idleSubscription("t")
	g.limitTenant(policy.Bandwidth, 40_000)
	g.setPolicies(policy.Policies{PublishRate: &policy.Rate{Bytes: 1 << 30}})
	g.setTopicPolicy("t", "publishRate", `{"publishThrottlingRateInMsg": -1, "publishThrottlingRateInByte": -1}`)
	g.setTopicPolicy("t", "backlogQuota", `{"limitSize": -1, "policy": "producer_request_hold"}`)
	takesAtLeast(t, halfAPeriod, func() { g.sendAll(producer, kilobytes(60)) })

	g.limitTenant(policy.StorageQuota, 20_000)
	g.await("the producer is closed", "t", func(s stats.Topic) bool { return len(s.Publishers) == 0 })
	refused(t, g.producerRefusal("t"), "storageQuota")
}
