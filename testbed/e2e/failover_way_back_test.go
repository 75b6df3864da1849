package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// awaitMoved waits until a region knows where a namespace's clients are sent.
func (n node) awaitMoved(namespace, from, to string) {
	n.t.Helper()
	eventually(n.t, func() error {
		state, err := n.request(http.MethodGet, "/geminga/v1/failover/"+namespace)
		return equal(fmt.Sprint("the move is known in ", state, err), strings.Contains(state, fmt.Sprintf("%q:%q", from, to)), true)
	})
}

// A balancer leads new connections to another region, and leaves the open ones where they are.
func TestAnUndoMovesTheClientsBehindABalancer(t *testing.T) {
	t.Parallel()
	const topic, native = movedNamespace + "/orders", movedNamespace + "/native"
	d := up(t, "--regions", west+","+eu)
	d.in(west).deduplicate(movedNamespace, true)
	binary, web := openFront(t, d.in(west)), openFront(t, d.in(west))
	web.Pulsar = strings.Replace(web.Pulsar, "pulsar://", "http://", 1)
	leadTo := func(region string) {
		binary.redirect(d.in(region).Pulsar)
		web.redirect(d.in(region).HTTP)
	}
	leadTo(west)
	s := binary.startStream(topic)
	m := web.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "shared", Type: pulsar.Shared, ReplicateSubscriptionState: true}, nil)
	stays := d.in(eu).startStream(native)
	s.advance()

	d.fault("kill", west)
	d.in(eu).failover("--from us-west --to eu-central --force").succeeds()
	leadTo(eu)
	s.advance()
	m.await(t, s.sent.Load())

	d.fault("start", west)
	d.in(west).awaitMoved(movedNamespace, west, eu)
	leadTo(west)
	eventually(t, func() error {
		r := d.in(eu).failover("--from us-west --to eu-central --undo")
		return equal("exit code with "+r.stdout+r.stderr, r.code, 0)
	})
	s.advance()
	m.await(t, s.sent.Load())
	stays.advance()
	clients := func(region, topic string) string {
		stats := d.in(region).stats(topic)
		return fmt.Sprint(len(stats.Publishers), len(stats.Subscriptions["shared"].Consumers))
	}
	eventually(t, func() error { return equal("clients back in "+west, clients(west, topic), "1 1") })
	check(t, equal("the own clients of "+eu, clients(eu, native), "1 0"))
	m.await(t, s.finish().sent.Load())
	stays.finish()
}

func TestClientsLeaveTheTargetOfAMoveThatLostToAnother(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t)
	d.in(west).deduplicate(movedNamespace, true)
	s := d.in(west).startStream(topic)
	s.advance()
	d.fault("cut", south, west)
	d.fault("cut", south, eu)
	d.in(eu).failover("--from us-west --to eu-central --force").succeeds()
	producersIn := func(region string) {
		t.Helper()
		eventually(t, func() error { return equal("producers in "+region, len(d.in(region).stats(topic).Publishers), 1) })
		s.advance()
	}
	producersIn(eu)
	d.in(south).failover("--from us-west --to ap-south --force").succeeds()
	d.fault("heal")
	producersIn(south)
	s.finish()
}
