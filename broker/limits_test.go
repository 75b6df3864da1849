package broker_test

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

func TestProducerLimitClosesTheNewestUntilThereIsRoom(t *testing.T) {
	g, log := startPolicyBroker(t).withClientLog()
	first, second := g.promptProducer("t"), g.promptProducer("t")
	g.setPolicies(policy.Policies{MaxProducers: new(1)})
	g.await("one producer is left", "t", func(s stats.Topic) bool {
		return len(s.Publishers) == 1 && s.Publishers[0].ProducerName == first.Name()
	})
	refused(t, g.producerRefusal("t"), "ProducerBusy", "maxProducersPerTopic")

	log.await(logsRefusal)
	held := g.sendLater(second, "second")
	log.await(logsKeeping)
	g.sendAll(first, []string{"first"})
	first.Close()
	check(t, g.outcome(held))
	same(t, g.stored("t"), []string{"first", "second"})
}

func TestConsumerLimits(t *testing.T) {
	g := startPolicyBroker(t)
	join := func(subscription, name string) pulsar.Consumer {
		return g.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: subscription, Name: name, Type: pulsar.Shared})
	}
	leftAre := func(want ...string) {
		g.await("the newest consumers are gone", "t", func(s stats.Topic) bool {
			var left []string
			for _, sub := range s.Subscriptions {
				for _, c := range sub.Consumers {
					left = append(left, c.ConsumerName)
				}
			}
			slices.Sort(left)
			return slices.Equal(left, want)
		})
	}
	oldest := join("a", "1")
	join("a", "2")
	join("b", "3")

	g.setPolicies(policy.Policies{MaxConsumersPerSubscription: new(1)})
	leftAre("1", "3")
	refused(t, g.consumerRefusal("t", "a"), "ConsumerBusy", "maxConsumersPerSubscription")
	check(t, g.consumerRefusal("t", "c"))

	g.setPolicies(policy.Policies{MaxConsumers: new(1)})
	leftAre("1")
	refused(t, g.consumerRefusal("t", "d"), "ConsumerBusy", "maxConsumersPerTopic")
	if _, made := g.inspect("t").Subscriptions["d"]; made {
		t.Error("a consumer that was refused left a subscription behind")
	}
	g.publish("t", "m")
	g.expect(oldest, "m")
}

func TestAConsumerBackFromALostConnectionIsNotKeptOutByItsFormerSelf(t *testing.T) {
	g := policyBroker{startRegion(t, func(o *broker.Options) { o.KeepAlive = time.Second })}
	g.setPolicies(policy.Policies{MaxConsumersPerSubscription: new(1)})
	command := subscription("t", pb.Subscribe_SHARED)
	command.Name = new("worker")
	g.raw().subscribe(command)
	consumer := g.consumer(pulsar.ConsumerOptions{Topic: "t", Name: "worker", Type: pulsar.Shared})
	g.publish("t", "m")
	g.expect(consumer, "m")
}

func TestSubscriptionLimit(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{MaxSubscriptions: new(1)})
	check(t, g.consumerRefusal("t", "a"))
	refused(t, g.consumerRefusal("t", "b"), "NotAllowedError", "maxSubscriptionsPerTopic")
	if status, reason := g.request(http.MethodPut, topics+"t/subscription/b", ""); status != http.StatusPreconditionFailed {
		t.Errorf("through the admin API, got %d %s", status, reason)
	}
	check(t, g.consumerRefusal("t", "a"))
}

func TestTopicLimitHoldsForClientsThatComeAtOnce(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{MaxTopics: new(3)})
	g.publish("old", "m")
	names, errs := numbered(6), make([]error, 6)
	var creating sync.WaitGroup
	for i, name := range names {
		creating.Go(func() { errs[i] = g.producerRefusal(name) })
	}
	creating.Wait()
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	if len(errs) != 4 {
		t.Fatalf("%d of 6 new topics were refused, with room for 2", len(errs))
	}
	refused(t, errs[0], "NotAllowedError", "maxTopicsPerNamespace")
	check(t, g.producerRefusal("old"))
	if status, reason := g.request(http.MethodPut, topics+"another", ""); status != http.StatusPreconditionFailed {
		t.Errorf("through the admin API, got %d %s", status, reason)
	}

	g.setPolicies(policy.Policies{MaxTopics: new(5), AutoTopicCreation: &policy.AutoTopicCreation{Allow: true, Partitions: 3}})
	// Of a refused request for partitions, the Go client shows only the code.
	refused(t, g.producerRefusal("wide"), "NotAllowedError")
}

func TestMessageSizeLimit(t *testing.T) {
	g := startPolicyBroker(t)
	producer := g.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true})
	large := strings.Repeat("x", 2000)
	g.sendAll(producer, []string{large})
	g.setPolicies(policy.Policies{MaxMessageSize: new(1000)}, "t")
	g.sendAll(producer, []string{"small"})

	refused(t, g.outcome(g.sendLater(producer, large)), "policy maxMessageSize")
	c := g.raw()
	c.produce("t", "raw")
	c.write(sendOf(0, large), sendOf(1, "after"))
	if reason := c.sendError(0, pb.Code_NOT_ALLOWED); !strings.Contains(reason, "maxMessageSize") {
		t.Errorf("the refusal is %q", reason)
	}
	c.receipt(1)
	same(t, g.stored("t"), []string{large, "small", "after"})
}

func TestUnackedLimits(t *testing.T) {
	g := startPolicyBroker(t)
	options := pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared, AckWithResponse: true}
	holding := func(unacked int64, wholly bool) {
		t.Helper()
		g.await("delivery stops at the limit", "t", func(stats stats.Topic) bool {
			s := stats.Subscriptions["s"]
			return s.UnackedMessages == unacked && s.BlockedSubscriptionOnUnackedMsgs == wholly && (wholly || s.Consumers[0].BlockedConsumerOnUnackedMsgs)
		})
	}
	first, payloads := g.consumer(options), numbered(40)
	g.setPolicies(policy.Policies{MaxUnackedPerConsumer: new(4), MaxUnackedPerSubscription: new(6)}, "t")
	g.publish("t", payloads...)
	held := g.expect(first, payloads[:4]...)
	holding(4, false)

	second := g.consumer(options)
	g.expect(second, payloads[4:6]...)
	holding(6, true)
	second.Close()
	holding(4, true)

	check(t, first.Ack(held[0]))
	holding(3, false)
	check(t, first.Ack(held[1]))
	g.expect(first, payloads[4:6]...)
	holding(4, false)

	g.setPolicies(policy.Policies{MaxUnackedPerConsumer: new(0), MaxUnackedPerSubscription: new(0)})
	g.expect(first, payloads[6:]...)
}

func TestAChunkedMessageGetsPastAnUnackedLimit(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{MaxUnackedPerConsumer: new(2), MaxUnackedPerSubscription: new(2)})
	consumer := g.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared})
	producer := g.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 100})
	g.sendAll(producer, kilobytes(2))
	g.drain(consumer, kilobytes(2)...)
}

func TestAutomaticTopicCreation(t *testing.T) {
	g := startPolicyBroker(t)
	g.publish("plain", "m")

	g.setPolicies(policy.Policies{AutoTopicCreation: &policy.AutoTopicCreation{}})
	refused(t, g.producerRefusal("new"), "TopicNotFound", "autoTopicCreation")
	refused(t, g.consumerRefusal("new", "s"), "TopicNotFound", "autoTopicCreation")
	if g.holdsTopic("new") {
		t.Error("the topic was made all the same")
	}
	g.http(http.MethodPut, topics+"made")
	check(t, g.producerRefusal("made"))

	g.setPolicies(policy.Policies{AutoTopicCreation: &policy.AutoTopicCreation{Allow: true, Partitions: 3}})
	consumer := g.consumer(pulsar.ConsumerOptions{Topic: "new"})
	g.publish("new", "m")
	if from := g.expect(consumer, "m")[0].Topic(); !strings.Contains(from, "new-partition-") {
		t.Errorf("the message came from %s", from)
	}
	if wide, plain := must(g.client.TopicPartitions("new")), must(g.client.TopicPartitions("plain")); len(wide) != 3 || len(plain) != 1 {
		t.Errorf("the new topic has the partitions %v, and the old one %v", wide, plain)
	}
}

func TestPartitionsAreMadeAutomaticallyOverHTTPToo(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{AutoTopicCreation: &policy.AutoTopicCreation{Allow: true, Partitions: 3}})
	g.answers(http.MethodGet, topics+"looked-up/partitions?checkAllowAutoCreation=true", "", http.StatusOK, `"partitions":3`)
	g.http(http.MethodPut, topics+"subscribed/subscription/s")
	g.answers(http.MethodGet, topics+"subscribed-partition-2/subscriptions", "", http.StatusOK, `["s"]`)
}

func TestAutomaticSubscriptionCreation(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	g.publish("t", "m")
	g.setPolicies(policy.Policies{AutoSubscriptionCreation: new(false)})
	refused(t, g.consumerRefusal("t", "new"), "SubscriptionNotFound", "autoSubscriptionCreation")
	check(t, g.consumerRefusal("t", "s"))
	same(t, g.stored("t"), []string{"m"})
	g.http(http.MethodPut, topics+"t/subscription/new")
	check(t, g.consumerRefusal("t", "new"))

	var failure pb.Failure
	c := g.raw()
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("t"), Producer: one, Request: one, InitialSubscription: new("dead-letters")})
	c.expect(pb.Kind_ERROR, &failure)
	if failure.GetCode() != pb.Code_NOT_ALLOWED {
		t.Errorf("a producer that asks for a subscription got %v", &failure)
	}
}

// On TopicNotFound, a client that is reconnecting would close for good, though the partition may be made again.
func TestPartitionThatItsTopicLacksIsNotAllowed(t *testing.T) {
	g := startPolicyBroker(t)
	g.partitioned("t", 1)
	for _, name := range []string{"t-partition-1", "deleted-partition-0"} {
		refused(t, g.producerRefusal(name), "NotAllowedError", "has no partition")
		refused(t, g.consumerRefusal(name, "s"), "NotAllowedError", "has no partition")
	}
}
