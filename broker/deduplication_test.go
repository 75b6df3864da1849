package broker_test

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

func startDeduplicating(t *testing.T) *region {
	r := startRegion(t)
	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, policy.Policies{Deduplication: new(true)}.Values()))
	return r
}

// flush sends messages at once, and waits for their receipts.
func (r *region) flush(producer pulsar.Producer, messages ...*pulsar.ProducerMessage) {
	r.t.Helper()
	results := make(chan error, len(messages))
	for _, m := range messages {
		producer.SendAsync(r.t.Context(), m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { results <- err })
	}
	check(r.t, producer.FlushWithCtx(r.t.Context()))
	for range messages {
		check(r.t, <-results)
	}
}

// runProducer is one run of an application that sends a batch of each list of sequence ids. They are also the payloads.
func (r *region) runProducer(o pulsar.ProducerOptions, batches ...[]int64) {
	r.t.Helper()
	o.Name, o.BatchingMaxPublishDelay = "p", time.Hour
	producer := r.producer(o)
	defer producer.Close()
	for _, ids := range batches {
		var messages []*pulsar.ProducerMessage
		for _, id := range ids {
			messages = append(messages, &pulsar.ProducerMessage{SequenceID: &id, Key: fmt.Sprint(id % 3), Payload: fmt.Append(nil, id)})
		}
		r.flush(producer, messages...)
	}
}

func (r *region) storedIDs(topic string) (ids []int64) {
	for _, payload := range r.stored(topic) {
		ids = append(ids, must(strconv.ParseInt(payload, 10, 64)))
	}
	return ids
}

func TestMessagesThatAreBatchedAnewAreStoredOnce(t *testing.T) {
	r := startDeduplicating(t)
	for name, c := range map[string]struct {
		options       pulsar.ProducerOptions
		before, after [][]int64
	}{
		"overlap":    {before: [][]int64{{1, 2, 3}}, after: [][]int64{{1, 2, 3, 4, 5, 6}}},
		"compressed": {pulsar.ProducerOptions{CompressionType: pulsar.ZSTD}, [][]int64{{1, 2}, {3, 4}, {5, 6, 7}}, [][]int64{{2}, {6}, {7, 8}, {9, 10}}},
		"gaps":       {before: [][]int64{{0, 1}, {2, 20, 30}}, after: [][]int64{{20}, {30, 40}, {40, 41}}},
		"running":    {before: [][]int64{{0, 1}, {2, 20, 30}, {20, 30, 40}, {40, 50}}},
		"by-key":     {pulsar.ProducerOptions{BatcherBuilderType: pulsar.KeyBasedBatchBuilder}, [][]int64{{0, 3}, {6, 7, 8, 9, 12}}, [][]int64{{3, 6, 7, 8, 9, 12, 13, 14, 15}}},
	} {
		for _, unload := range []bool{false, true} {
			topic := fmt.Sprint(name, unload)
			c.options.Topic = topic
			r.runProducer(c.options, c.before...)
			if unload {
				r.unload(topic)
			}
			r.runProducer(c.options, c.after...)
			want := slices.Compact(slices.Sorted(slices.Values(slices.Concat(slices.Concat(c.before, c.after)...))))
			got := r.storedIDs(topic)
			if name == "by-key" {
				slices.Sort(got)
			}
			if !slices.Equal(got, want) {
				t.Errorf("topic %s holds %v, want %v", topic, got, want)
			}
		}
	}

	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "overlaptrue"})
	for _, m := range r.expect(consumer, "1", "2", "3", "4", "5", "6") {
		check(t, consumer.Ack(m))
	}
	regiontest.Eventually(t, "the thinned batch is acked", func() bool { return r.stats("overlaptrue").Subscriptions["s"].MsgBacklog == 0 })
}

func TestAProducerIsToldTheLastIDInsideItsLastBatch(t *testing.T) {
	r := startDeduplicating(t)
	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, policy.Policies{Retention: &policy.Retention{}}.Values()))
	r.http(http.MethodPut, topics+"t")
	r.http(http.MethodPut, topics+"t/subscription/s")
	r.runProducer(pulsar.ProducerOptions{Topic: "t"}, []int64{0, 1}, []int64{2, 20, 30})
	r.http(http.MethodDelete, topics+"t/truncate")
	regiontest.Eventually(t, "the batch is trimmed", func() bool { return r.stats("t").StorageSize == 0 })
	r.unload("t")

	c := r.raw()
	if last := c.produce("t", "p").GetLastSequence(); last != 30 {
		t.Errorf("the last sequence id is %d", last)
	}
	c.socket.Close()
	r.runProducer(pulsar.ProducerOptions{Topic: "t"}, []int64{2, 20, 30, 40})
	// One that leaves the numbering to its client goes on from there.
	for _, payload := range []string{"41", "42"} {
		producer := r.producer(pulsar.ProducerOptions{Topic: "t", Name: "p", BatchingMaxPublishDelay: time.Hour})
		r.sendAll(producer, []string{payload, payload})
		producer.Close()
	}
	same(t, r.storedIDs("t"), []int64{40, 41, 41, 42, 42})
}

func TestABatchThatADelayedMessageOvertookIsStored(t *testing.T) {
	r := startDeduplicating(t)
	producer := r.producer(pulsar.ProducerOptions{Topic: "t", BatchingMaxPublishDelay: time.Hour})
	for _, first := range [][]string{{"0"}, {"2", "3"}} {
		var messages []*pulsar.ProducerMessage
		for _, payload := range first {
			messages = append(messages, &pulsar.ProducerMessage{Payload: []byte(payload), SequenceID: new(must(strconv.ParseInt(payload, 10, 64)))})
		}
		id := *messages[len(messages)-1].SequenceID + 1
		r.flush(producer, append(messages, &pulsar.ProducerMessage{Payload: fmt.Append(nil, id), SequenceID: &id, DeliverAfter: time.Millisecond})...)
	}
	same(t, slices.Sorted(slices.Values(r.storedIDs("t"))), []int64{0, 1, 2, 3, 4})
}

func TestGeneratedNamesThatComeAndGoAreNotKept(t *testing.T) {
	r := startDeduplicating(t)
	c := r.raw()
	const visits = 600
	for range visits {
		c.produce("t", "")
		c.write(sendOf(0, "x"))
		c.receipt(0)
		c.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: one, Request: one})
		c.expect(pb.Kind_SUCCESS, nil)
	}
	if kept := r.server.ProducerNames(); kept > visits/2 {
		t.Errorf("%d names are remembered", kept)
	}
}
