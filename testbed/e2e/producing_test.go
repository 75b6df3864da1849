package e2e

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// on returns the same nodes for a subtest.
func (c cluster) on(t *testing.T) (nodes cluster) {
	for _, n := range c {
		n.t = t
		nodes = append(nodes, n)
	}
	return nodes
}

func nextText(t *testing.T, consumer pulsar.Consumer) string {
	t.Helper()
	message, err := consumer.Receive(deadline(t))
	check(t, err)
	return string(message.Payload())
}

func refusedWith(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want an error with %q", err, words)
	}
}

func (n node) tryProducer(options pulsar.ProducerOptions) error {
	client := n.client()
	_, err := whenReady(func() (pulsar.Producer, error) { return client.CreateProducer(options) })
	return err
}

func TestProducingAndAdministeringInTwoRegionsOfThree(t *testing.T) {
	t.Parallel()
	d, here, there := upTwoOfThree(t)
	here[0].deduplicate("public/global", true)
	there[0].deduplicate("public/global", true)
	t.Run("together", func(t *testing.T) {
		for name, part := range map[string]func(t *testing.T, here, there cluster){
			"admin": adminThroughEveryNode, "non-persistent": nonPersistentAcrossRegions,
			"pattern": patternFindsTopicsOfOtherRegions, "chunks": chunksAcrossRegions,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				part(t, here.on(t), there.on(t))
			})
		}
	})
	t.Run("sequence ids", func(t *testing.T) { producersWithTheSameSequenceIDs(t, d, here.on(t), there.on(t)) })
	t.Run("takeover", func(t *testing.T) { fencingAndTerminationOutlastTheOwner(t, d, here.on(t), there.on(t)) })
}

// Two of the three nodes do not own the partition, and so forward.
func adminThroughEveryNode(t *testing.T, here, there cluster) {
	const topic, partition = "public/global/administered", "public/global/administered-partition-1"
	here[0].command("admin topics create-partitioned-topic "+topic+" -p 2", "").succeeds()
	here[0].command("admin topics create-subscription "+topic+" -s a/%b", "").succeeds()
	there[0].awaitPartitions(topic, 2)
	there.any().publish(partition, "m0", "m1", "m2", "m3", "m4")
	eventually(t, func() error {
		return equal("backlog", here[0].stats(partition).Subscriptions["a/%b"].MsgBacklog, 5)
	})
	admin := func(i int, words, want string) {
		t.Helper()
		if got := here[i%len(here)].command("admin "+words, "").succeeds(); !strings.Contains(got, want) {
			t.Fatalf("%s printed %q, without %q", words, got, want)
		}
	}
	const peek = "topics peek-messages " + partition + " -s a/%b"
	for i := range here {
		admin(i, "topics skip "+partition+" -s a/%b -n 1", "")
		admin(i+1, peek, fmt.Sprintf(`"payload": "m%d"`, i+1))
	}
	for i := range 2 {
		admin(i, "topics examine-messages "+partition+" -m 2", `"m3"`)
		admin(i, "topics expire-messages "+topic+" -s a/%b -t 0", "")
		here[i].command("admin "+peek, "").fails(1, "no such message")
		admin(i, "topics reset-cursor "+topic+" -s a/%b -m earliest", "")
		admin(i, peek+" -n 9", `"m4"`)
	}
	admin(2, "namespaces clear-backlog public/global -s a/%b", "")
	check(t, equal("backlog", here[0].stats(partition).Subscriptions["a/%b"].MsgBacklog, 0))
}

func nonPersistentAcrossRegions(t *testing.T, here, there cluster) {
	const topic = "non-persistent://public/global/quotes"
	here[1].command("admin topics create-partitioned-topic "+topic+" -p 6", "").succeeds()
	there[0].awaitPartitions(topic, 6)
	near, far := here.any().subscribe(topic), there.any().subscribe(topic)
	producer := here.any().producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	send := func(m *pulsar.ProducerMessage) {
		_, err := producer.Send(deadline(t), m)
		check(t, err)
	}
	// A message is lost if its bundle is moving just then, so each partition is sent to until one arrives.
	for consumer, replicated := range map[pulsar.Consumer]bool{near: false, far: true} {
		heard := map[string]bool{}
		eventually(t, func() error {
			send(&pulsar.ProducerMessage{Payload: []byte("home"), DisableReplication: true})
			send(&pulsar.ProducerMessage{Payload: []byte("all"), Key: rand.Text()})
			for {
				select {
				case m := <-consumer.Chan():
					heard[m.Topic()] = true
					if m.IsReplicated() != replicated || replicated && string(m.Payload()) != "all" {
						t.Fatalf("got %q from %q", m.Payload(), m.GetReplicatedFrom())
					}
				default:
					return equal("partitions heard from", len(heard), 6)
				}
			}
		})
	}
	for _, n := range here {
		check(t, equal("stats", strings.Contains(n.get("/admin/v2/non-persistent/public/global/quotes/partitioned-stats"), `"storageSize":0`), true))
	}
}

func patternFindsTopicsOfOtherRegions(t *testing.T, here, there cluster) {
	consumer := there.any().consumer(pulsar.ConsumerOptions{
		TopicsPattern: "persistent://public/global/found-.*", AutoDiscoveryPeriod: pollSlow,
		SubscriptionName: subscription, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})
	here.any().publish("public/global/not-found", "other")
	here.any().publish("public/global/found-1", "wanted")
	check(t, equal("message", nextText(t, consumer), "wanted"))
}

func chunksAcrossRegions(t *testing.T, here, there cluster) {
	const topic = "public/global/chunked"
	large := []string{strings.Repeat(rand.Text(), 4000), strings.Repeat(rand.Text(), 4000)}
	producer := here.any().producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 10_000})
	for _, text := range large {
		_, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte(text)})
		check(t, err)
	}
	there.any().expect(topic, large...)
}

// One link carries both producers' messages, and neither's ids may be taken for repeats of the other's.
func producersWithTheSameSequenceIDs(t *testing.T, d *deployment, here, there cluster) {
	const topic, rounds, each = "public/global/interleaved", 5, 200
	var producers []pulsar.Producer
	for _, name := range []string{"p1", "p2"} {
		producers = append(producers, here.any().producer(pulsar.ProducerOptions{Topic: topic, Name: name, DisableBatching: true}))
	}
	next := int64(0)
	send := func() {
		receipts := make(chan error, each*len(producers))
		for end := next + each; next < end; next++ {
			for _, p := range producers {
				p.SendAsync(deadline(t), &pulsar.ProducerMessage{Payload: fmt.Append(nil, next), SequenceID: new(next)},
					func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { receipts <- err })
			}
		}
		for range cap(receipts) {
			check(t, <-receipts)
		}
	}
	for range rounds {
		d.fault("cut", west, eu)
		send()
		d.fault("heal")
		send()
	}
	here.any().publish(topic, "end")
	receive, counts := firstDeliveries(t, there.any().subscribe(topic)), map[string]int64{}
	for {
		m, err := receive()
		check(t, err)
		if string(m.Payload()) == "end" {
			break
		}
		check(t, equal("the next of "+m.ProducerName(), string(m.Payload()), fmt.Sprint(counts[m.ProducerName()])))
		counts[m.ProducerName()]++
	}
	check(t, errors.Join(equal("messages of p1", counts["p1"], next), equal("messages of p2", counts["p2"], next)))
}

func fencingAndTerminationOutlastTheOwner(t *testing.T, d *deployment, here, there cluster) {
	const topic, partition = "public/global/led", "public/global/led-partition-0"
	here[0].command("admin topics create-partitioned-topic "+topic+" -p 3", "").succeeds()
	there[0].awaitPartitions(topic, 3)
	exclusive := pulsar.ProducerOptions{Topic: topic, DisableBatching: true, ProducerAccessMode: pulsar.ProducerAccessModeExclusive}
	holder := here.any().producer(exclusive)
	// Each region has its own holder.
	there.any().producer(exclusive).Close()
	ended := here.topicOn(here.owner(partition), "public/global/ended")
	here.any().publish(ended, "last")
	here[0].command("admin topics terminate "+ended, "").succeeds()

	owner := here.owner(partition).Name
	d.fault("kill", owner)
	here = here.without(owner)
	for range 3 {
		_, err := holder.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte("still mine")})
		check(t, err)
	}
	refusedWith(t, here.any().tryProducer(exclusive), "ProducerFenced")
	refusedWith(t, here.any().tryProducer(pulsar.ProducerOptions{Topic: ended}), "TopicTerminatedError")
	there.any().expect(ended, "last")
	there.any().publish(ended, "from elsewhere")
	here.any().expect(ended, "last", "from elsewhere")

	here[0].command("admin topics partitioned-terminate "+topic, "").succeeds()
	refusedWith(t, here.any().tryProducer(pulsar.ProducerOptions{Topic: topic}), "TopicTerminatedError")
}
