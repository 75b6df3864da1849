package e2e

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// The target is never seen to have all of a third region's entries and acks while that region's clients run.
func TestFailoverDoesNotWaitForAThirdRegionToFallIdle(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t, "--rtt", "100ms")
	third := d.in(south)
	third.deduplicate(movedNamespace, true)
	s := third.startStream(topic)
	movers := []*movingConsumer{
		third.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "staying", ReplicateSubscriptionState: true}, nil),
		d.in(west).startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "moving", ReplicateSubscriptionState: true}, nil),
	}
	for _, m := range movers {
		m.await(t, s.sent.Load())
	}
	t.Log(d.in(west).failover("--from us-west --to eu-central").succeeds())
	s.advance()
	s.finish()
	for _, m := range movers {
		m.await(t, s.sent.Load())
	}
}
