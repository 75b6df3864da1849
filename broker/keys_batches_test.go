package broker_test

import (
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestTheRestOfAPartlyAckedBatchFollowsItsKey(t *testing.T) {
	g := startPolicyBroker(t)
	options := pulsar.ConsumerOptions{
		Topic: "t", Type: pulsar.KeyShared, AckWithResponse: true, EnableBatchIndexAcknowledgment: true, NackRedeliveryDelay: time.Millisecond,
	}
	batched := pulsar.ProducerOptions{Topic: "t", BatcherBuilderType: pulsar.KeyBasedBatchBuilder}
	former := g.consumer(options)
	g.put(batched, lowKey+"=1", lowKey+"=2", lowKey+"=3")
	held := g.expect(former, "1", "2", "3")
	newcomer := g.consumer(options)
	g.put(batched, lowKey+"=4")
	check(t, former.Ack(held[1]))
	if s := g.inspect("t").Subscriptions["s"]; s.UnackedMessages != 2 || s.Consumers[1].MsgOutCounter != 0 {
		t.Fatalf("the stats are %+v", s)
	}

	former.Nack(held[0])
	for i, m := range g.expect(newcomer, "1", "3", "4") {
		same(t, []uint32{m.RedeliveryCount()}, []uint32{1, 1, 0}[i:i+1])
		check(t, newcomer.Ack(m))
	}
	g.awaitBacklog("t", 0)
}
