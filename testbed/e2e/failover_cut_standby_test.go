package e2e

import (
	"fmt"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// One cut link moves nothing, so receipts rest on the third region alone when the home is lost.
func TestAStandbyThatWasCutFromTheHomeGetsWhatOnlyAThirdRegionHolds(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t, "--rtt", "80ms")
	d.in(west).deduplicate(movedNamespace, true)
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	d.in(west).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central,ap-south --after 3s")
	d.awaitHome(topic, west, regions...)
	d.fault("cut", west, eu)
	d.in(west).consumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "latest"}).Close()
	s := d.everyRegion().startStream(topic)
	s.awaitReceipts(500)
	d.fault("kill", west)
	d.awaitHome(topic, eu, eu, south)
	late := d.in(eu).consumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "latest"})
	s.advance()
	s.finish()
	receive := firstDeliveries(t, late)
	for want := range s.sent.Load() {
		message, err := receive()
		check(t, err)
		check(t, equal("the next message", string(message.Payload()), fmt.Sprint(want)))
	}
}
