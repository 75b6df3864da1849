package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

// everyRegion is a node whose service URL lists all nodes of all regions.
func (d *deployment) everyRegion() node {
	var hosts []string
	for _, region := range regions {
		for _, n := range d.cluster(region) {
			hosts = append(hosts, strings.TrimPrefix(n.Pulsar, "pulsar://"))
		}
	}
	return node{Pulsar: "pulsar://" + strings.Join(hosts, ","), t: d.t}
}

// awaitHome waits until the lookups of some regions lead to a node of the home.
func (d *deployment) awaitHome(topic, home string, asked ...string) {
	d.t.Helper()
	for _, region := range asked {
		eventually(d.t, func() error {
			text, err := d.cluster(region).any().request(http.MethodGet, "/lookup/v2/topic/persistent/"+topic)
			var found struct{ BrokerURL string }
			if err == nil {
				err = json.Unmarshal([]byte(text), &found)
			}
			if err == nil && !slices.ContainsFunc(d.cluster(home), func(n node) bool { return n.Pulsar == found.BrokerURL }) {
				err = fmt.Errorf("a lookup in %s leads to %s, which is not in %s", region, found.BrokerURL, home)
			}
			return err
		})
	}
}

func (n node) awaitNoClients(topic string) {
	n.t.Helper()
	eventually(n.t, func() error {
		stats := n.stats(topic)
		attached := len(stats.Publishers)
		for _, s := range stats.Subscriptions {
			attached += len(s.Consumers)
		}
		return equal("clients of "+n.Name, attached, 0)
	})
}

// The third region serves no data, and only votes.
func TestHomeIsReplacedWhenItIsKilledOrCutOff(t *testing.T) {
	t.Parallel()
	const namespace, topic = "public/guarded", "public/guarded/orders"
	d := up(t, "--rtt", "80ms")
	d.in(west).adminCommand("namespaces create " + namespace + " --clusters us-west,eu-central")
	d.in(west).deduplicate(namespace, true)
	d.in(west).subscribe(topic).Close() // older than the policy
	d.in(west).adminCommand("namespaces set-auto-failover " + namespace + " --regions us-west,eu-central --after 3s")
	d.awaitHome(topic, west, regions...)

	clients := d.everyRegion()
	s := clients.startStream(topic)
	shared := d.in(south).startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "through the voter", Type: pulsar.Shared}, nil)
	carriesOn := func(what, home string, asked ...string) {
		t.Helper()
		s.advance()
		d.awaitHome(topic, home, asked...)
		t.Log("longest wait for a receipt", what+":", time.Duration(s.longestPause.Swap(0)))
	}
	eventually(t, func() error {
		return equal("subscriptions in the standby", len(d.in(eu).stats(topic).Subscriptions), 2)
	})

	// The voter has neither the topic's schema nor its name.
	const typed = namespace + "/typed"
	typedProducer := d.in(south).producer(pulsar.ProducerOptions{Topic: typed, Schema: pulsar.NewStringSchema(nil)})
	_, err := typedProducer.Send(deadline(t), &pulsar.ProducerMessage{Value: "text"})
	check(t, err)
	pattern := d.in(south).consumer(pulsar.ConsumerOptions{
		TopicsPattern: "persistent://" + namespace + "/ty.*", SubscriptionName: "all", Schema: pulsar.NewStringSchema(nil),
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})
	message, err := pattern.Receive(deadline(t))
	check(t, err)
	var text *string
	check(t, message.GetSchemaValue(&text))
	check(t, equal("the value", *text, "text"))
	pattern.Close()
	typedProducer.Close()

	d.fault("cut", west, eu)
	// This many receipts take longer than the home may be silent.
	s.awaitReceipts(s.sent.Load() + 2000)
	carriesOn("with one link cut", west, regions...)
	d.fault("heal")

	d.fault("kill", west)
	carriesOn("after the home's kill", eu, eu, south)
	d.fault("start", west)
	carriesOn("as it returned", eu, regions...)
	shared.await(t, s.sent.Load())

	d.fault("isolate", eu)
	d.in(eu).awaitNoClients(topic)
	carriesOn("after the home was cut off", west, west, south)
	d.fault("heal")
	carriesOn("as it was joined again", west, regions...)

	d.in(south).command("failover "+namespace+" --from us-west --to eu-central", "").succeeds()
	carriesOn("in a planned move", eu, regions...)
	s.finish()
	shared.await(t, s.sent.Load())
	older := clients.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription}, nil)
	older.await(t, s.sent.Load())
	older.Close()

	s.producer.Close()
	shared.Close()
	last := d.in(eu).producer(pulsar.ProducerOptions{Topic: topic})
	d.fault("kill", west, south)
	d.in(eu).awaitNoClients(topic)
	d.in(eu).command("failover "+namespace+" --from us-west --to eu-central --force", "").succeeds()
	_, err = last.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte("on the operator's word")})
	check(t, err)
}

// expectWrittenAtHome takes the next message, which must not be a copy of one that another region took.
func expectWrittenAtHome(t *testing.T, consumer pulsar.Consumer, text string) {
	t.Helper()
	message, err := consumer.Receive(deadline(t))
	check(t, err)
	check(t, equal("the message, and the region that it was copied from", string(message.Payload())+message.GetReplicatedFrom(), text))
	check(t, consumer.Ack(message))
}

func TestFormerHomeServesNobodyWhenItWakesOrIsRebuilt(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t, "--rtt", "200ms") // long enough for a client to come before the catalog does
	d.in(west).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central,ap-south --after 3s")
	d.awaitHome(topic, west, regions...)
	producer := d.in(west).producer(pulsar.ProducerOptions{Topic: topic, SendTimeout: -1, DisableBatching: true})

	d.fault("pause", west)
	d.awaitHome(topic, eu, eu, south)
	consumer := d.in(eu).subscribe(topic)
	receipt := make(chan error, 1)
	producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: []byte("sent to the frozen home")},
		func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { receipt <- err })
	d.fault("resume", west)
	expectWrittenAtHome(t, consumer, "sent to the frozen home")
	check(t, <-receipt)
	producer.Close()

	// Its configuration gives it the namespace, without the policy.
	d.fault("kill", west)
	d.fault("wipe", west)
	d.fault("start", west)
	d.in(west).publish(topic, "sent to the rebuilt region")
	expectWrittenAtHome(t, consumer, "sent to the rebuilt region")

	d.in(eu).adminCommand("namespaces remove-auto-failover " + movedNamespace)
	for _, region := range regions {
		d.awaitHome(topic, region, region)
	}
}

func TestHomeOutlivesOneNodeButNotItsMetadata(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t, "--nodes", "3", "--rtt", "80ms")
	home := d.cluster(west)
	home.any().deduplicate(movedNamespace, true)
	home.any().adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central --after 4s")
	d.awaitHome(topic, west, regions...)
	owner := home.owner(topic)
	others := home.without(owner.Name)
	s := owner.startStream(topic)

	d.fault("pause", others[0].Name)
	d.fault("kill", d.cluster(south)[0].Name)
	// This many receipts take longer than the home may be silent.
	s.awaitReceipts(s.sent.Load() + 2500)
	check(t, equal("producers on the first owner", len(owner.stats(topic).Publishers), 1))
	t.Log("longest wait for a receipt with a node lost in the home and in a voter:", time.Duration(s.longestPause.Swap(0)))

	d.fault("kill", others.names()...)
	d.awaitHome(topic, eu, eu)
	s.advance()
	t.Log("longest wait for a receipt after the home lost its metadata:", time.Duration(s.longestPause.Load()))
}

// The third region's ack is enough for a receipt, so it may have messages that the new home lacks.
func TestNewHomeStoresWhatTheThirdRegionHoldsBeforeNewMessages(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t, "--bandwidth", "1Mbit")
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	d.in(west).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central --after 2s")
	d.awaitHome(topic, west, regions...)
	d.in(west).subscribe(topic).Close()
	producer := d.everyRegion().producer(pulsar.ProducerOptions{Topic: topic, Name: "app", SendTimeout: -1, DisableBatching: true})
	send := func(key string, size int) {
		t.Helper()
		payload := make([]byte, size)
		rand.Read(payload) // so that the link cannot compress it
		_, err := producer.Send(deadline(t), &pulsar.ProducerMessage{Key: key, Payload: payload})
		check(t, err)
	}
	send("first", 1)
	eventually(t, func() error {
		return equal("subscriptions in the standby", len(d.in(eu).stats(topic).Subscriptions), 1)
	})

	d.fault("cut", west, eu)
	send("slow to relay", 600_000)
	d.fault("kill", west)
	send("last", 1)
	consumer := d.in(eu).subscribe(topic)
	for _, key := range []string{"first", "slow to relay", "last"} {
		message, err := consumer.Receive(deadline(t))
		check(t, err)
		check(t, equal("the next key", message.Key(), key))
	}
}
