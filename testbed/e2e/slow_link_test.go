package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestALargeMessageOnASlowLinkIsOvertakenAndResumes(t *testing.T) {
	t.Parallel()
	d := up(t, "--rtt", "40ms", "--bandwidth", "8Mbit")
	const large, quiet = "public/global/large", "public/global/quiet"
	for _, topic := range []string{large, quiet} {
		d.retain(topic)
		d.in(west).publish(topic, "first")
		d.in(eu).expect(topic, "first")
	}
	crossed := func() float64 { return d.in(eu).metric("geminga_geo_received_bytes_total") }
	awaitCrossed := func(want float64) {
		eventually(t, func() error {
			if got := crossed(); got < want {
				return fmt.Errorf("%v of %v bytes have crossed", got, want)
			}
			return nil
		})
	}

	d.fault("kill", south) // which would relay
	payload := make([]byte, 5e6)
	_, _ = rand.Read(payload) // it never fails
	consumer, small := d.in(eu).subscribe(large), d.in(west).producer(pulsar.ProducerOptions{Topic: quiet})
	_, err := d.in(west).producer(pulsar.ProducerOptions{Topic: large, DisableBatching: true}).Send(deadline(t), &pulsar.ProducerMessage{Payload: payload})
	check(t, err)
	awaitCrossed(500e3)
	_, err = small.Send(deadline(t), &pulsar.ProducerMessage{Payload: []byte("second")})
	check(t, err)
	eventually(t, func() error { return equal("the quiet topic's backlog", d.in(west).backlogTo(eu, quiet), 0) })
	check(t, equal("the large topic's backlog meanwhile", d.in(west).backlogTo(eu, large), 1))

	awaitCrossed(3e6)
	d.fault("isolate", eu)
	eventually(t, func() error {
		return contains("the stats", d.in(west).get("/admin/v2/persistent/"+large+"/stats"), "the link to "+eu+" is down")
	})
	d.fault("heal")
	for receive, got := firstDeliveries(t, consumer), []byte(nil); !bytes.Equal(got, payload); {
		message, err := receive()
		check(t, err)
		got = message.Payload()
	}
	if got := crossed(); got > 7e6 {
		t.Errorf("%v bytes crossed for a message of %d", got, len(payload))
	}
}
