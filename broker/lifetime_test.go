package broker_test

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

func TestRetentionKeepsAckedMessagesUntilItIsLifted(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{Retention: &policy.Retention{Minutes: 60, Megabytes: 1}})
	consumer, payloads := g.consumer(pulsar.ConsumerOptions{Topic: "t", AckWithResponse: true}), kilobytes(1500)
	g.sendAll(g.promptProducer("t"), payloads)
	check(t, consumer.AckCumulative(g.expect(consumer, payloads...)[len(payloads)-1]))
	g.await("the oldest are trimmed", "t", func(s stats.Topic) bool { return s.StorageSize < 1<<20+2*smallLedger })
	kept := g.stored("t")
	if len(kept) < 900 {
		t.Fatalf("only %d messages are kept", len(kept))
	}
	same(t, kept, payloads[len(payloads)-len(kept):])

	g.setPolicies(policy.Policies{Retention: &policy.Retention{}})
	g.await("only the open ledger is left", "t", func(s stats.Topic) bool { return s.StorageSize < 2*smallLedger })
}

func TestDeduplicationReachesAnAttachedProducer(t *testing.T) {
	g := startPolicyBroker(t)
	producer := g.promptProducer("t")
	sendTwice := func(sequence int64, payload string) {
		for range 2 {
			must(producer.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte(payload), SequenceID: &sequence}))
		}
	}
	sendTwice(1, "before")
	g.setPolicies(policy.Policies{Deduplication: new(true)}, "t")
	sendTwice(2, "after")
	same(t, g.stored("t"), []string{"before", "before", "after"})
}

func TestATopicsReplicationListNarrowsItsNamespaces(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b", "c")
	a, b, c := regions[0], regions[1], regions[2]
	atB, atC, producer := b.consumer(pulsar.ConsumerOptions{Topic: "t"}), c.consumer(pulsar.ConsumerOptions{Topic: "t"}), a.promptProducer("t")
	a.sendAll(producer, []string{"for all"})
	b.expect(atB, "for all")
	c.expect(atC, "for all")

	a.setTopicPolicy("t", "replication", `["a", "b"]`)
	a.sendAll(producer, []string{"for b"})
	b.expect(atB, "for b")
	same(t, slices.Collect(maps.Keys(a.inspect("t").Replication)), []string{"b"})
	c.publish("t", "from c")
	c.expect(atC, "from c")
}

func TestPersistenceAndBookieAffinityPlaceAnAttachedProducersLedgers(t *testing.T) {
	nodes := startPolicyNodes(t, 3)
	g := nodes[0]
	producer := g.promptProducer("t")
	ledgerUnder := func(p policy.Policies) storage.LedgerInfo {
		t.Helper()
		g.setPolicies(p)
		for _, node := range nodes {
			check(t, node.options.Catalog.Refresh(t.Context()))
		}
		g.inspect("t")
		id := must(producer.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte("m")}))
		ledgers := must(g.options.Storage.Ledgers(t.Context()))
		return ledgers[slices.IndexFunc(ledgers, func(l storage.LedgerInfo) bool { return l.ID == id.LedgerID() })]
	}
	if l := ledgerUnder(policy.Policies{Persistence: &policy.Persistence{Ensemble: 3, WriteQuorum: 3, AckQuorum: 2}}); l.AckQuorum != 2 || len(l.Members) != 3 {
		t.Errorf("with an ack quorum of 2, the ledger is %+v", l)
	}
	for _, bookie := range []string{"n1", "n2"} {
		l := ledgerUnder(policy.Policies{Persistence: &policy.Persistence{}, BookieAffinity: &policy.BookieAffinity{Primary: bookie}})
		same(t, l.Members, []string{bookie})
	}
	same(t, g.stored("t"), []string{"m", "m", "m"})
}

func TestSubscriptionExpiry(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	attached := g.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "attached"})
	g.publish("t", "m")
	left := func() []string { return slices.Sorted(maps.Keys(g.inspect("t").Subscriptions)) }
	g.checkAfter(1000 * time.Hour)
	g.setPolicies(policy.Policies{SubscriptionExpiry: new(time.Hour)}, "t")
	g.checkAfter(30 * time.Minute)
	same(t, left(), []string{"attached", "s"})

	g.checkAfter(2 * time.Hour)
	same(t, left(), []string{"attached"})
	g.expect(attached, "m")
	consumer := must(g.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s"}))
	defer consumer.Close()
	g.publish("t", "new")
	g.expect(consumer, "new")
}

func TestInactiveTopicsAreDeletedOnlyWhenAPolicySaysSo(t *testing.T) {
	g := startPolicyBroker(t)
	all := []string{"abandoned", "behind", "caught-up", "consumed", "produced"}
	g.publish("abandoned", "m")
	g.idleSubscription("behind")
	g.publish("behind", "m")
	g.idleSubscription("caught-up")
	g.consumer(pulsar.ConsumerOptions{Topic: "consumed"})
	g.promptProducer("produced")
	left := slices.Clone(all)
	leftAfter := func(d time.Duration, p policy.Policies, want ...string) {
		t.Helper()
		g.setPolicies(p, left...)
		g.checkAfter(d)
		left = slices.DeleteFunc(left, func(name string) bool { return !g.holdsTopic(name) })
		same(t, left, want)
	}
	const day = 24 * time.Hour
	leftAfter(1000*day, policy.Policies{}, all...)
	leftAfter(time.Minute, policy.Policies{InactiveTopics: &policy.InactiveTopics{Delete: true, After: time.Hour}}, all...)
	leftAfter(day, policy.Policies{Retention: &policy.Retention{Minutes: 2 * 24 * 60, Megabytes: -1}}, all...)
	leftAfter(3*day, policy.Policies{}, all[1:]...)
	leftAfter(3*day, policy.Policies{InactiveTopics: &policy.InactiveTopics{Delete: true, After: time.Hour, CaughtUp: true}}, "behind", "consumed", "produced")

	g.publish("abandoned", "anew")
	same(t, g.stored("abandoned"), []string{"anew"})
}

func TestChangeEventsAreExemptFromTheNamespacesPolicies(t *testing.T) {
	const events = "__change_events"
	g := startPolicyBroker(t)
	g.publish("t", "m")
	g.setPolicies(policy.Policies{
		MaxTopics: new(1), MaxConsumers: new(1), MaxMessageSize: new(1), AutoSubscriptionCreation: new(false),
		MessageTTL: new(time.Second), SubscriptionExpiry: new(time.Minute), DispatchRate: &policy.Rate{Bytes: 1},
		BacklogSize: &policy.BacklogQuota{Size: 1, Action: policy.EvictBacklog},
	})
	g.limitTenant(policy.StorageQuota, 1)
	g.idleSubscription(events)
	g.setTopicPolicy("t", "maxProducers", "1")
	g.setTopicPolicy("t", "maxProducers", "2")
	g.checkAfter(time.Hour)
	g.consumer(pulsar.ConsumerOptions{Topic: events, SubscriptionName: "other"})
	if backlog := g.inspect(events).Subscriptions["s"].MsgBacklog; backlog != 2 {
		t.Fatalf("the backlog is %d", backlog)
	}
	g.receive(g.consumer(pulsar.ConsumerOptions{Topic: events}), 2)
	refused(t, g.producerRefusal(events), "NotAllowedError")
}
