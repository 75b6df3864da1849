package broker_test

import (
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

// A rate lets one period's worth through at once, so one and a half times that takes half a period.
const halfAPeriod = 450 * time.Millisecond

func TestPublishRateIsSharedByATopicsProducers(t *testing.T) {
	for name, rate := range map[string]policy.Rate{"messages": {Messages: 40}, "bytes": {Bytes: 40_000}} {
		t.Run(name, func(t *testing.T) {
			g := startPolicyBroker(t)
			first, second := g.promptProducer("t"), g.promptProducer("t")
			g.setPolicies(policy.Policies{PublishRate: &rate}, "t")
			takesAtLeast(t, halfAPeriod, func() {
				g.sendAll(first, kilobytes(30))
				g.sendAll(second, kilobytes(30))
			})
		})
	}
}

func TestAPausedSocketIsKeptAliveUntilTheRateIsLifted(t *testing.T) {
	g := policyBroker{startRegion(t, func(o *broker.Options) { o.KeepAlive = time.Second })}
	g.setPolicies(policy.Policies{PublishRate: &policy.Rate{Bytes: 1}})
	c := g.raw()
	c.produce("t", "raw")
	c.write(sendOf(0, kilobytes(1)[0]), sendOf(1, "held"))
	c.receipt(0)
	c.expect(pb.Kind_PING, nil)
	if stored := g.inspect("t").MsgInCounter; stored != 1 {
		t.Fatalf("%d messages got through", stored)
	}
	g.setPolicies(policy.Policies{PublishRate: &policy.Rate{}})
	same(t, []string{string(g.receive(g.consumer(pulsar.ConsumerOptions{Topic: "t"}), 2)[1].Payload())}, []string{"held"})
}

func TestDispatchRateIsSharedByATopicsSubscriptions(t *testing.T) {
	g := startPolicyBroker(t)
	a, b := g.consumer(pulsar.ConsumerOptions{Topic: "t"}), g.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "b"})
	g.setPolicies(policy.Policies{DispatchRate: &policy.Rate{Bytes: 40_000}}, "t")
	takesAtLeast(t, halfAPeriod, func() {
		g.sendAll(g.promptProducer("t"), kilobytes(30))
		g.expect(a, kilobytes(30)...)
		g.expect(b, kilobytes(30)...)
	})
}

func TestEachSubscriptionHasItsOwnDispatchRate(t *testing.T) {
	g := startPolicyBroker(t)
	early, payloads := g.consumer(pulsar.ConsumerOptions{Topic: "t"}), numbered(20)
	g.setPolicies(policy.Policies{SubscriptionDispatchRate: &policy.Rate{Messages: 5, Period: 24 * time.Hour}}, "t")
	g.publish("t", payloads...)
	late := g.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "late", Type: pulsar.Shared})
	g.expect(early, payloads[:5]...)
	g.expect(late, payloads[:5]...)
	if out := g.inspect("t").MsgOutCounter; out != 10 {
		t.Fatalf("%d messages were delivered", out)
	}
	g.setPolicies(policy.Policies{SubscriptionDispatchRate: &policy.Rate{}})
	g.expect(early, payloads[5:]...)
	g.expect(late, payloads[5:]...)
}

func TestReplicatorRate(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	consumer, producer := b.consumer(pulsar.ConsumerOptions{Topic: "t"}), a.promptProducer("t")
	a.sendAll(producer, []string{"the link is up"})
	b.expect(consumer, "the link is up")
	a.setPolicies(policy.Policies{ReplicatorDispatchRate: &policy.Rate{Messages: 50}}, "t")
	// Each offer is paid for afterwards, and holds a tenth of a second's worth.
	takesAtLeast(t, halfAPeriod, func() {
		a.sendAll(producer, numbered(30))
		b.expect(consumer, numbered(30)...)
	})
}

// spread returns, for each of two nodes, a topic that it owns.
func spread(t *testing.T, nodes []policyBroker) (topics [2]string) {
	regiontest.Eventually(t, "each node owns a topic", func() bool {
		topics = [2]string{}
		for _, name := range numbered(4) {
			_ = nodes[0].producerRefusal(name) // if it was not made, no node serves it
			for i := range topics {
				if nodes[i].server.Serves(name) {
					topics[i] = name
				}
			}
		}
		if slices.Contains(topics[:], "") {
			// The bundles were given out before the second node was known to take any.
			nodes[0].http(http.MethodPut, "/admin/v2/namespaces/public/default/0x00000000_0x40000000/unload")
			return false
		}
		return true
	})
	return topics
}

func TestTenantLimitsHoldAcrossNodes(t *testing.T) {
	nodes := startPolicyNodes(t, 2)
	g, names := nodes[0], spread(t, nodes)
	producers := []pulsar.Producer{g.promptProducer(names[0]), g.promptProducer(names[1])}
	g.idleSubscription(names[0])
	g.idleSubscription(names[1])
	limit := func(limit policy.TenantLimit, value int64) {
		g.limitTenant(limit, value)
		check(t, nodes[1].options.Catalog.Refresh(t.Context()))
		g.inspect(names[0])
		g.inspect(names[1])
	}

	// Were the limit each node's own, neither would have to wait at all. A node may
	// save up a second of its part, and parts overlap for a round as they change.
	limit(policy.Bandwidth, 100_000)
	takesAtLeast(t, halfAPeriod, func() {
		var sending sync.WaitGroup
		for _, producer := range producers {
			sending.Go(func() { g.sendAll(producer, kilobytes(90)) })
		}
		sending.Wait()
	})
	limit(policy.Bandwidth, 0)

	// Each node holds about 100 kB.
	limit(policy.StorageQuota, 150_000)
	for i, name := range names {
		g.await("the producer is closed", name, func(s stats.Topic) bool { return len(s.Publishers) == 0 })
		refused(t, g.producerRefusal(name), "ProducerBlockedQuotaExceededException", "storageQuota")
		producers[i].Close()
	}
	g.drain(g.consumer(pulsar.ConsumerOptions{Topic: names[0]}), kilobytes(90)...)
	g.await("the other node takes producers again", names[1], func(stats.Topic) bool { return g.producerRefusal(names[1]) == nil })
}
