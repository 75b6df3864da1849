//go:build !race

// The Go client's producer has a data race of its own, on its name, whenever it sends while it reconnects.

package broker_test

import (
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/policy"
)

func TestGoProducerSeesARefusedSendFailAndGoesOn(t *testing.T) {
	g := startPolicyBroker(t)
	g.setPolicies(policy.Policies{
		MaxMessageSize: new(1000), Deduplication: new(true), DelayedDelivery: &policy.DelayedDelivery{Active: true, MaxDelay: time.Hour},
	})
	for name, message := range map[string]*pulsar.ProducerMessage{
		"maxMessageSize": {Payload: []byte(tooLarge)},
		"delay":          {Payload: []byte("late"), DeliverAfter: 2 * time.Hour},
	} {
		producer := g.producer(pulsar.ProducerOptions{
			Topic: name, DisableBatching: true, SendTimeout: -1, ProducerAccessMode: pulsar.ProducerAccessModeExclusive,
		})
		before, failure := g.sendLater(producer, "before"), make(chan error, 1)
		producer.SendAsync(t.Context(), message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { failure <- err })
		var behind []<-chan error
		for _, payload := range numbered(20) {
			behind = append(behind, g.sendLater(producer, payload))
		}
		check(t, g.outcome(before))
		refused(t, g.outcome(failure), name)
		refused(t, g.producerRefusal(name), "xclusive")

		receipted := []string{"before"}
		for i, payload := range numbered(20) {
			if g.outcome(behind[i]) == nil {
				receipted = append(receipted, payload)
			}
		}
		check(t, g.outcome(g.sendLater(producer, "after")))
		same(t, g.stored(name), append(receipted, "after"))
	}
}
