package broker_test

import (
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

// publishAt sends a message that is to be delivered at a time.
func (r *region) publishAt(topic, payload string, at time.Time) {
	r.t.Helper()
	producer := r.producer(pulsar.ProducerOptions{Topic: topic})
	defer producer.Close()
	_, err := producer.Send(r.t.Context(), &pulsar.ProducerMessage{Payload: []byte(payload), Key: "k", DeliverAt: at})
	check(r.t, err)
}

func TestDelaysHoldOnSharedAndKeySharedAndOutliveTheTopic(t *testing.T) {
	g := startPolicyBroker(t)
	spreading := map[string]pulsar.SubscriptionType{"shared": pulsar.Shared, "keyed": pulsar.KeyShared}
	consumers := map[string]pulsar.Consumer{}
	for name, mode := range spreading {
		consumers[name] = g.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: name, Type: mode, AckWithResponse: true})
	}
	g.publishAt("t", "tomorrow", time.Now().Add(24*time.Hour))
	soon := time.Now().Add(time.Second).Truncate(time.Millisecond)
	g.publishAt("t", "soon", soon)
	g.expect(g.consumer(pulsar.ConsumerOptions{Topic: "t"}), "tomorrow", "soon")
	for _, consumer := range consumers {
		check(t, consumer.Ack(g.expect(consumer, "soon")[0]))
		if early := time.Until(soon); early > 0 {
			t.Errorf("it came %v early", early)
		}
	}

	g.unload("t")
	g.publishAt("t", "overdue", time.Now().Add(-time.Hour))
	for name, consumer := range consumers {
		g.expect(consumer, "overdue")
		if s := g.stats("t").Subscriptions[name]; s.MsgBacklog != 2 || s.MsgDelayed != 1 || s.MsgBacklogNoDelayed != 1 {
			t.Errorf("the stats of %s are %+v", name, s)
		}
	}
	const series = `pulsar_subscription_delayed{cluster="test",namespace="public/default",subscription="keyed",topic="persistent://public/default/t"} 1`
	if metrics := string(g.http(http.MethodGet, "/metrics")); !strings.Contains(metrics, series) {
		t.Errorf("the metrics lack %s", series)
	}

	g.setTopicPolicy("t", "delayedDelivery", `{"active": false, "tickTime": 1000}`)
	for _, consumer := range consumers {
		g.expect(consumer, "tomorrow")
	}
}

func TestADelayBeyondTheLimitIsRefused(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{DelayedDelivery: &policy.DelayedDelivery{Active: true, MaxDelay: time.Hour}})
	c := g.raw()
	c.produce("t", "p")
	after := func(d time.Duration) *pb.Metadata { return &pb.Metadata{DeliverAt: new(time.Now().Add(d).UnixMilli())} }
	c.write(sendWith(0, "too late", after(2*time.Hour)), sendWith(1, "in time", after(time.Hour)))
	refused(t, errors.New(c.sendError(0, pb.Code_NOT_ALLOWED)), "delay of 3600000 milliseconds")
	c.receipt(1)
	same(t, g.stored("t"), []string{"in time"})

	for _, body := range []string{`{"tickTime": -1}`, `{"tickTime": 1e30}`, `{"maxDeliveryDelayInMillis": -1}`} {
		if status, reason := g.request(http.MethodPost, topics+"t/delayedDelivery", body); status != http.StatusPreconditionFailed {
			t.Errorf("%s got %d %s", body, status, reason)
		}
	}
}

func TestTimeToLiveOfADelayedMessageInTwoRegions(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	const ttl, delay = time.Hour, 3 * time.Hour
	counts := func(g policyBroker, name string) []int64 {
		s := g.inspect(name).Subscriptions["s"]
		return []int64{s.MsgBacklog, s.MsgDelayed, s.TotalMsgExpired}
	}
	for _, g := range regions {
		for _, name := range []string{"from-publish", "from-due", "delivered"} {
			g.consumer(pulsar.ConsumerOptions{Topic: name, Type: pulsar.Shared}).Close()
		}
		g.setPolicies(policy.Policies{MessageTTL: new(ttl), TTLFromDueTime: new(true)})
		g.setTopicPolicy("from-publish", "messageTTLFromDueTime", "false")
	}
	for _, name := range []string{"from-publish", "from-due"} {
		regions[0].publish(name, "before")
		regions[0].publishAt(name, "delayed", time.Now().Add(delay))
		regions[0].publish(name, "after")
		regions[1].await("the copies are there", name, func(s stats.Topic) bool { return s.Subscriptions["s"].MsgBacklog == 3 })
	}

	// This one is due just after the first check, by which it has outlived a time to live from its publishing.
	due := time.Now().Add(2 * time.Second).Truncate(time.Millisecond)
	regions[0].publishAt("delivered", "delayed", due)
	regions[1].await("the copy is there", "delivered", func(s stats.Topic) bool { return s.Subscriptions["s"].MsgBacklog == 1 })
	for _, g := range regions {
		g.server.CheckPoliciesAt(t.Context(), due.Add(ttl))
	}
	for _, g := range regions {
		g.expect(g.consumer(pulsar.ConsumerOptions{Topic: "delivered", Type: pulsar.Shared}), "delayed")
		if early := time.Until(due); early > 0 {
			t.Errorf("it came %v early", early)
		}
		g.checkAfter(delay + ttl/2)
		same(t, counts(g, "from-publish"), []int64{0, 0, 3})
		same(t, counts(g, "from-due"), []int64{1, 1, 2})
		g.checkAfter(delay + 2*ttl)
		same(t, counts(g, "from-due"), []int64{0, 0, 3})
	}
}
