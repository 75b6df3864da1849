package broker_test

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestADefaultGoConsumerCanAckAThinnedBatch(t *testing.T) {
	r := startRegion(t)
	r.put(pulsar.ProducerOptions{Topic: "t", CompressionType: pulsar.LZ4}, "oak=1", "oak=2", "elm=3")
	r.put(pulsar.ProducerOptions{Topic: "t"}, "ash=4", "ash=5")
	r.compact("t")
	options := pulsar.ConsumerOptions{Topic: "t", ReadCompacted: true}
	consumer := r.consumer(options)
	r.expect(consumer, "2", "3", "5")
	consumer.Close()
	r.unload("t")

	consumer = r.consumer(options)
	messages := r.expect(consumer, "2", "3", "5")
	if last := must(consumer.GetLastMessageIDs())[0]; last.BatchIdx() != messages[2].ID().BatchIdx() {
		t.Errorf("the last id is %v, which the consumer never gets", last)
	}
	for _, m := range messages {
		check(t, consumer.Ack(m))
	}
	r.awaitBacklog("t", 0)
}

func TestAcksByBatchIndexNameTheRightMessagesOfAThinnedBatch(t *testing.T) {
	r := startRegion(t)
	ids := r.put(pulsar.ProducerOptions{Topic: "t"}, "a=0", "b=0", "a=1", "c=0", "b=2", "c=3", "d=4")
	r.compact("t")
	options := pulsar.ConsumerOptions{Topic: "t", ReadCompacted: true, EnableBatchIndexAcknowledgment: true, AckWithResponse: true}
	consumer := r.consumer(options)
	check(t, consumer.Ack(r.expect(consumer, "1", "2", "3", "4")[1]))
	consumer.Close()
	r.unload("t")

	consumer = r.consumer(options)
	check(t, consumer.AckCumulative(r.expect(consumer, "1", "3", "4")[1]))
	consumer.Close()
	consumer = r.consumer(options)
	check(t, consumer.Ack(r.expect(consumer, "4")[0]))
	r.awaitBacklog("t", 0)

	// The producer's id has the message's own batch index. The client starts after the message that it seeks.
	check(t, consumer.Seek(ids[2]))
	r.expect(consumer, "2", "3", "4")
}
