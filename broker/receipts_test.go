package broker_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

// awaitHeldBack waits until a topic holds back a number of receipts, and checks that these sends have had none.
func (g policyBroker) awaitHeldBack(name string, count int64, sends ...<-chan error) {
	g.t.Helper()
	g.await("receipts wait", name, func(s stats.Topic) bool { return s.ReceiptsWaiting == count })
	for _, send := range sends {
		if len(send) > 0 {
			g.t.Fatalf("a send ended with %v, though too few regions hold its message", <-send)
		}
	}
}

func (g policyBroker) acceptCopies(name string) {
	g.http(http.MethodDelete, topics+name+"/backlogQuota")
}

func TestRemoteAcks(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b", "c")
	for _, g := range regions {
		g.setPolicies(policy.Policies{Retention: &policy.Retention{Minutes: -1, Megabytes: -1}})
	}
	// each gives a subtest a topic whose receipts need so many regions, and which some of them refuse.
	each := func(name, needed string, full []int, test func(a, b, c policyBroker)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var own []policyBroker
			for i, g := range regions {
				own = append(own, policyBroker{&region{t: t, options: g.options, server: g.server}})
				own[i].client = own[i].connect(g.options.Node.Self().Pulsar)
				own[i].idleSubscription(name)
				if slices.Contains(full, i) {
					own[i].refuseCopies(name)
				}
			}
			own[0].setTopicPolicy(name, "remoteAcks", needed)
			test(own[0], own[1], own[2])
		})
	}

	each("pipelined", "2", []int{2}, func(a, b, c policyBroker) {
		// More than a connection's share of the publish buffer waits, and holds up no other topic on it.
		producer, payload := a.promptProducer("pipelined"), strings.Repeat(".", 1<<20)
		var sends []<-chan error
		for range 20 {
			sends = append(sends, a.sendLater(producer, payload))
		}
		b.await("b has them all", "pipelined", func(s stats.Topic) bool { return s.Replication["a"].MsgInCount == 20 })
		a.awaitHeldBack("pipelined", 20, sends...)
		a.publish("other", "not held up")
		c.acceptCopies("pipelined")
		for _, send := range sends {
			check(a.t, a.outcome(send))
		}
		a.awaitHeldBack("pipelined", 0)
	})

	each("stub", "1", []int{2}, func(a, b, c policyBroker) {
		send := make(chan error, 1)
		a.promptProducer("stub").SendAsync(a.t.Context(), &pulsar.ProducerMessage{Payload: []byte("for c"), ReplicationClusters: []string{"c"}},
			func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { send <- err })
		a.await("b has the stub", "stub", func(s stats.Topic) bool {
			return s.Replication["c"].ReplicationBacklog == 1 && s.Replication["b"].ReplicationBacklog == 0
		})
		a.awaitHeldBack("stub", 1, send)
		c.acceptCopies("stub")
		check(a.t, a.outcome(send))
		same(a.t, b.stored("stub"), nil)
	})

	each("duplicate", "1", []int{1, 2}, func(a, b, _ policyBroker) {
		a.setTopicPolicy("duplicate", "deduplicationEnabled", "true")
		send := a.sendLater(a.promptProducer("duplicate"), "once")
		a.awaitHeldBack("duplicate", 1, send)
		a.unload("duplicate")
		a.awaitHeldBack("duplicate", 1, send)
		// It would otherwise be passed over, and the mark above the gap would pass for a copy.
		a.setTopicPolicy("duplicate", "messageTTL?messageTTL=3600", "")
		a.server.CheckPoliciesAt(a.t.Context(), time.Now().Add(2*time.Hour))
		b.acceptCopies("duplicate")
		check(a.t, a.outcome(send))
		same(a.t, b.stored("duplicate"), []string{"local", "once"})
	})

	each("lowered", "2", []int{2}, func(a, _, _ policyBroker) {
		send := a.sendLater(a.promptProducer("lowered"), "x")
		a.awaitHeldBack("lowered", 1, send)
		a.setTopicPolicy("lowered", "remoteAcks", "1")
		check(a.t, a.outcome(send))
	})

	each("impossible", "2", nil, func(a, _, _ policyBroker) {
		for words, message := range map[string]*pulsar.ProducerMessage{
			"is not to leave its region": {DisableReplication: true},
			"replication list has 1 of":  {ReplicationClusters: []string{"a", "b"}},
		} {
			listening, log := a.withClientLog()
			producer := listening.producer(pulsar.ProducerOptions{Topic: "impossible", DisableBatching: true, SendTimeout: time.Second})
			producer.SendAsync(a.t.Context(), message, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
			log.await(words)
		}
		same(a.t, a.stored("impossible"), nil)
		a.setTopicPolicy("impossible", "remoteAcks", "3")
		refused(a.t, a.producerRefusal("impossible"), "remoteAcks", "is 3", "copied to is 2")
	})

	each("listed", "0", nil, func(a, b, c policyBroker) {
		a.setTopicPolicy("listed", "replication", `["a", "b"]`)
		a.publish("listed", "not for c")
		b.expect(b.consumer(pulsar.ConsumerOptions{Topic: "listed", SubscriptionName: "reader"}), "not for c")
		same(a.t, []int64{b.inspect("listed").Replication["c"].RelayBacklog}, []int64{0})
		same(a.t, c.stored("listed"), nil)
	})
}

func TestADeleteHasNotSeenWhatItsRegionPassedOver(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	a.setPolicies(policy.Policies{Retention: &policy.Retention{Minutes: -1, Megabytes: -1}})
	b.refuseCopies("t")
	a.publish("t", "expired, but retained")
	a.awaitRefusalBy("b", "t")
	a.setTopicPolicy("t", "messageTTL?messageTTL=3600", "")
	a.server.CheckPoliciesAt(t.Context(), time.Now().Add(2*time.Hour))
	b.acceptCopies("t")
	b.await("b passes over it", "t", func(s stats.Topic) bool { return s.ReplicationSkipped == 1 })

	b.http(http.MethodDelete, topics+"t?force=true")
	regiontest.Eventually(t, "a lists the conflict", func() bool {
		return strings.Contains(string(a.http(http.MethodGet, "/geminga/v1/conflicts")), "had not seen all of its messages")
	})
	same(t, a.stored("t"), []string{"expired, but retained"})
}
