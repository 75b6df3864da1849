package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestCompactedConsumersEndOnAResendThatWinsItsKey(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/table"
	d := up(t)
	d.in(west).deduplicate(movedNamespace, true)
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	d.retain(topic)
	for _, region := range regions {
		eventually(t, func() error {
			return contains("the policy", d.in(region).get("/admin/v2/namespaces/"+movedNamespace+"/remoteAcks"), "1")
		})
	}
	pair := func(m pulsar.Message) string { return fmt.Sprintf("%s=%.6s", m.Key(), m.Payload()) }
	large := d.in(west).sender(pulsar.ProducerOptions{Topic: topic, DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 1000})
	for _, value := range []string{"first ", "second"} {
		large.post(&pulsar.ProducerMessage{Key: "large", Payload: []byte(strings.Repeat(value, 400))})
	}
	large.post(&pulsar.ProducerMessage{Key: "small", Payload: []byte("one")})
	large.await().Close()
	d.in(eu).compactsTo(topic, pair, "large=second", "small=one")
	d.in(west).compactsTo(topic, pair, "large=second", "small=one")
	expect := func(c pulsar.Consumer, want ...string) {
		t.Helper()
		for _, want := range want {
			m, err := c.Receive(deadline(t))
			check(t, err)
			check(t, equal("what "+c.Subscription()+" got", pair(m), want))
			check(t, c.Ack(m))
		}
	}
	options := pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "open", ReadCompacted: true, AckWithResponse: true}
	options.SubscriptionInitialPosition = pulsar.SubscriptionPositionEarliest
	open := d.in(west).consumer(options)
	options.SubscriptionName = "away"
	away := d.in(west).consumer(options)
	expectChunked := func(want ...string) {
		t.Helper()
		for _, c := range []pulsar.Consumer{open, away} {
			expect(c, want...)
			// The client acks chunks in the background.
			eventually(t, func() error {
				return equal("the backlog", d.in(west).stats(topic).Subscriptions[c.Subscription()].MsgBacklog, 0)
			})
		}
	}
	expectChunked("large=second", "small=one")

	// us-west stores a message with no receipt. eu-central then gets another value of its key, and the resend.
	d.fault("cut", west, eu)
	d.fault("cut", west, south)
	door := openFront(t, d.in(west))
	chunks := door.sender(pulsar.ProducerOptions{Topic: topic, DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 1000})
	chunks.post(&pulsar.ProducerMessage{Key: "large", Payload: []byte(strings.Repeat("resent", 400))})
	expectChunked("large=resent")
	// The acks of these are answered, so those of the chunks are on disk too.
	p := door.sender(pulsar.ProducerOptions{Topic: topic, Name: "p", DisableBatching: true})
	p.post(&pulsar.ProducerMessage{Key: "k", Payload: []byte("resent")})
	p.post(&pulsar.ProducerMessage{Key: "alone", Payload: []byte("once")})
	d.in(west).awaitWaitingReceipts(topic, 5)
	expect(open, "k=resent", "alone=once")
	expect(away, "k=resent", "alone=once")
	away.Close()
	d.fault("kill", west)
	d.in(eu).put(topic, false, "k=other", "large=other")
	door.point(d.in(eu))
	p.await()
	chunks.await()
	d.in(eu).put(topic, false, "last=one")
	d.fault("heal")
	d.fault("start", west)

	// The two producers resend in either order.
	next := func(c pulsar.Consumer, count int) (got []string) {
		for range count {
			m, err := c.Receive(deadline(t))
			check(t, err)
			check(t, c.Ack(m))
			got = append(got, pair(m))
		}
		return got
	}
	expect(open, "k=other", "large=other")
	resends := next(open, 2)
	check(t, equal("the resends", fmt.Sprint(slices.Sorted(slices.Values(resends))), "[k=resent large=resent]"))
	expect(open, "last=one")
	for _, region := range regions {
		d.in(region).compactsTo(topic, pair, "large=resent", "small=one", "k=resent", "alone=once", "last=one")
	}
	// The resend of the other key is all that compaction has left of it.
	got := slices.Sorted(slices.Values(next(d.in(west).consumer(options), 4)))
	check(t, equal("what away got", fmt.Sprint(got), "[alone=once k=resent large=resent last=one]"))
}
