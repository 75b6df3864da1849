package e2e

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// sender is a producer that never gives up on a message.
type sender struct {
	t testing.TB
	pulsar.Producer
	receipts chan error
	waiting  int
}

func (n node) sender(options pulsar.ProducerOptions) *sender {
	n.t.Helper()
	options.SendTimeout = -1
	return &sender{t: n.t, Producer: n.producer(options), receipts: make(chan error, 1000)}
}

func (s *sender) post(message *pulsar.ProducerMessage) {
	s.waiting++
	s.SendAsync(s.t.Context(), message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { s.receipts <- err })
}

func (s *sender) send(texts ...string) *sender {
	for _, text := range texts {
		s.post(&pulsar.ProducerMessage{Payload: []byte(text)})
	}
	return s
}

// sendNumbered chooses the sequence ids itself.
func (s *sender) sendNumbered(prefix string, first, end int) *sender {
	for id := first; id < end; id++ {
		s.post(&pulsar.ProducerMessage{Payload: []byte(counting(prefix, end)[id]), SequenceID: new(int64(id))})
	}
	return s
}

func (s *sender) await() *sender {
	s.t.Helper()
	for ctx := deadline(s.t); s.waiting > 0; s.waiting-- {
		select {
		case err := <-s.receipts:
			check(s.t, err)
		case <-ctx.Done():
			s.t.Fatalf("%d messages to %s have no receipt", s.waiting, s.Topic())
		}
	}
	return s
}

// expectOnceEach checks that in each of some regions a topic has these texts, as often as they are given, and no others.
func expectOnceEach(t *testing.T, nodes []node, topic string, texts ...[]string) {
	t.Helper()
	want := map[string]int{}
	for _, text := range slices.Concat(texts...) {
		want[text]++
	}
	for _, n := range nodes {
		n.publish(topic, "end")
	}
	for _, n := range nodes {
		consumer, got := n.subscribe(topic), map[string]int{}
		for receive := firstDeliveries(t, consumer); got["end"] < len(nodes); {
			m, err := receive()
			check(t, err)
			got[string(m.Payload())]++
		}
		consumer.Close()
		delete(got, "end")
		if !maps.Equal(got, want) {
			t.Errorf("%s in %s has %d texts, and should have %d", topic, n.Name, len(got), len(want))
			for text, count := range want {
				if got[text] != count {
					t.Logf("%.20q: %d times, not %d", text, got[text], count)
				}
			}
		}
	}
}

func (n node) awaitWaitingReceipts(topic string, count int64) {
	n.t.Helper()
	eventually(n.t, func() error {
		return equal("receipts that wait for "+topic+" in "+n.Name, n.lag(topic).ReceiptsWaiting, count)
	})
}

func TestWhatProducersResendAfterTheLossOfTheirRegionIsDeliveredOnce(t *testing.T) {
	t.Parallel()
	const stale, batched, chunked, restarted = movedNamespace + "/stale", movedNamespace + "/batched", movedNamespace + "/chunked", movedNamespace + "/restarted"
	const resumed = movedNamespace + "/resumed"
	topics := []string{stale, batched, chunked, restarted, resumed}
	d := up(t)
	d.in(west).deduplicate(movedNamespace, true)
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	for _, topic := range topics {
		d.retain(topic)
	}
	roaming := pulsar.ConsumerOptions{Topic: stale, SubscriptionName: "roaming", ReplicateSubscriptionState: true}
	d.in(eu).consumer(roaming).Close()
	for _, region := range regions {
		eventually(t, func() error {
			_, known := d.in(region).stats(stale).Subscriptions["roaming"]
			policy := d.in(region).get("/admin/v2/namespaces/" + movedNamespace + "/remoteAcks")
			return cmp.Or(equal(region+" knows the subscription", known, true), contains("the policy", policy, "1"))
		})
	}
	counter := pulsar.ProducerOptions{Topic: restarted, Name: "counter", DisableBatching: true}
	first := d.in(west).sender(counter).sendNumbered("n", 0, 5).await()
	resumer := pulsar.ProducerOptions{Topic: resumed, Name: "counter", DisableBatching: true}
	second := d.in(west).sender(resumer).sendNumbered("n", 0, 5).await()
	d.in(eu).expect(restarted, counting("n", 5)...)
	d.in(eu).expect(resumed, counting("n", 5)...)

	// What us-west stores from now on gets no receipt, and reaches nobody until it returns.
	d.fault("cut", west, eu)
	d.fault("cut", west, south)
	named := pulsar.ProducerOptions{Topic: stale, Name: "p", DisableBatching: true}
	d.in(eu).sender(named).send(slices.Repeat([]string{"alike"}, 50)...).await().Close()
	door, large := openFront(t, d.in(west)), strings.Repeat("large", 500)
	p := door.sender(named).send(slices.Repeat([]string{"alike"}, 5)...)
	generated := door.sender(pulsar.ProducerOptions{Topic: batched, BatchingMaxMessages: 4}).send(counting("b", 12)...)
	chunks := door.sender(pulsar.ProducerOptions{Topic: chunked, DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 1000}).send(large)
	first.sendNumbered("n", 5, 9)
	second.sendNumbered("n", 5, 9)
	d.in(west).awaitWaitingReceipts(resumed, 4)
	d.in(west).awaitWaitingReceipts(stale, 5)
	d.in(west).awaitWaitingReceipts(chunked, 3)
	d.in(west).awaitWaitingReceipts(restarted, 4)
	eventually(t, func() error { return equal("batched messages", d.in(west).stats(batched).MsgCounterIn, 12) })

	d.fault("kill", west)
	first.Close()
	second.Close()
	d.in(eu).failover("--from us-west --to eu-central --force").succeeds()
	door.point(d.in(eu))
	p.send(counting("later", 20)...).await()
	generated.send("later").await()
	chunks.send("later").await()
	counter.DisableBatching = false
	d.in(eu).sender(counter).sendNumbered("n", 2, 12).await()
	d.in(eu).sender(resumer).sendNumbered("n", 5, 12).await()
	consumer := d.in(eu).consumer(roaming)
	for range 75 {
		m, err := consumer.Receive(deadline(t))
		check(t, err)
		check(t, consumer.Ack(m))
	}

	d.fault("heal")
	d.fault("start", west)
	eventually(t, func() error {
		stats := d.in(west).stats(stale)
		return cmp.Or(equal("what us-west lacks", d.in(eu).backlogTo(west, stale), 0),
			equal("the backlog in us-west", stats.Subscriptions["roaming"].MsgBacklog, 0))
	})
	consumer.Close()
	eventually(t, func() error {
		r := d.in(eu).failover("--undo --skip-checks")
		return equal("exit code with "+r.stdout+r.stderr, r.code, 0)
	})
	all := []node{d.in(west), d.in(eu), d.in(south)}
	expectOnceEach(t, all, stale, slices.Repeat([]string{"alike"}, 55), counting("later", 20))
	expectOnceEach(t, all, batched, counting("b", 12), []string{"later"})
	expectOnceEach(t, all, chunked, []string{large, "later"})
	expectOnceEach(t, all, restarted, counting("n", 12))
	// In us-west the resent batch has both duplicates and new messages, and the Go client acks only whole batches.
	acker := d.in(west).consumer(pulsar.ConsumerOptions{Topic: restarted, SubscriptionName: "acker", SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest})
	for range 12 + len(all) {
		m, err := acker.Receive(deadline(t))
		check(t, err)
		check(t, acker.Ack(m))
	}
	eventually(t, func() error {
		return equal("the backlog", d.in(west).stats(restarted).Subscriptions["acker"].MsgBacklog, 0)
	})
	expectOnceEach(t, all, resumed, counting("n", 12))
}

func TestNoNewMessageIsTakenForOneThatItsNameSentElsewhere(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) *deployment{
		"version 2": func(t *testing.T) *deployment { return up(t, "--regions", west+","+eu) },
		"version 1": func(t *testing.T) *deployment {
			d, _ := upOnSpecimen(t, "0.1.0.tar.gz")
			d.fault("start", west, eu)
			return d
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const planned, undeclared, shared = movedNamespace + "/planned", movedNamespace + "/undeclared", movedNamespace + "/shared"
			d := start(t)
			here, there := d.in(west), d.in(eu)
			here.deduplicate(movedNamespace, true)
			there.deduplicate(movedNamespace, true)
			named := func(topic string) pulsar.ProducerOptions {
				return pulsar.ProducerOptions{Topic: topic, Name: "p", DisableBatching: true}
			}
			for _, topic := range []string{planned, undeclared, shared} {
				here.subscribe(topic).Close()
				there.subscribe(topic).Close()
			}

			// Two applications have one name and the same ids, and each starts again.
			for _, n := range []node{here, there} {
				n.sender(named(shared)).sendNumbered(n.Name, 0, 10).await().Close()
				eventually(t, func() error { return equal("backlog", here.backlogTo(eu, shared), 0) })
			}
			for _, n := range []node{here, there} {
				n.sender(named(shared)).sendNumbered(n.Name, 7, 15).await().Close()
			}

			d.fault("cut", west, eu)
			doors, moving := map[string]*front{}, map[string]*sender{}
			for _, topic := range []string{planned, undeclared} {
				there.sender(named(topic)).send(counting("m", 50)...).await().Close()
				doors[topic] = openFront(t, here)
				moving[topic] = doors[topic].sender(named(topic)).send(counting("m", 5)...).await()
			}
			// A client stays with the broker that it has looked up, until that closes it.
			doors[undeclared].point(there)
			doors[planned].point(node{})
			d.fault("kill", west)
			moving[undeclared].send(counting("m", 20)[5:]...).await().Close()
			d.fault("start", west)
			d.fault("heal")
			here = d.in(west)
			eventually(t, func() error {
				r := here.failover("--from us-west --to eu-central --skip-checks")
				return equal("exit code with "+r.stdout+r.stderr, r.code, 0)
			})
			doors[planned].point(there)
			moving[planned].send(counting("m", 20)[5:]...).await().Close()

			there.failover("--undo --skip-checks").succeeds()
			both := []node{here, there}
			expectOnceEach(t, both, planned, counting("m", 50), counting("m", 20))
			expectOnceEach(t, both, undeclared, counting("m", 50), counting("m", 20))
			expectOnceEach(t, both, shared, counting(here.Name, 15), counting(there.Name, 15))
		})
	}
}

func TestTheReceiptOfAResendWaitsForTheRegionsOnItsList(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/listed"
	d := up(t)
	here, there := d.in(west), d.in(eu)
	here.deduplicate(movedNamespace, true)
	here.adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	eventually(t, func() error {
		return contains("the policy", there.get("/admin/v2/namespaces/"+movedNamespace+"/remoteAcks"), "1")
	})
	d.retain(topic)
	p := here.sender(pulsar.ProducerOptions{Topic: topic, Name: "p"})
	d.fault("cut", south, west)
	d.fault("cut", south, eu)
	p.post(&pulsar.ProducerMessage{Payload: []byte("listed"), ReplicationClusters: []string{south}})
	here.awaitWaitingReceipts(topic, 1)
	here.failover("--from us-west --to eu-central --skip-checks").succeeds()
	there.awaitWaitingReceipts(topic, 1)
	d.fault("heal")
	p.await()
	d.in(south).expect(topic, "listed")
}
