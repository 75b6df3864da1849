//go:build !race

// The Go client's reader has a data race of its own, on its last message, whenever it reads after a reconnect.

package broker_test

import (
	"context"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// Until it has returned a message, it would ask to go on from the head of its queue, and forget the entry that it had taken out of it.
func TestGoReaderThatHasReadNothingSkipsNothingWhenItReconnects(t *testing.T) {
	r := startRegion(t)
	all := numbered(10)
	ids := r.publish("t", all...)
	for start, want := range map[pulsar.MessageID][]string{pulsar.EarliestMessageID(): all, ids[2]: all[3:]} {
		reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: start, SubscriptionName: "s"}))
		for range 2 {
			regiontest.Eventually(t, "the reader has been sent a message to return", func() bool {
				return r.stats("t").Subscriptions["s"].MsgOutCounter > min(int64(len(all)-len(want)), 1)
			})
			must(r.client.TopicPartitions("t")) // its answer comes behind the messages
			r.unload("t")
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		got := []string{string(must(reader.Next(ctx)).Payload())}
		for got[len(got)-1] != all[len(all)-1] {
			got = append(got, string(must(reader.Next(ctx)).Payload()))
		}
		cancel()
		reader.Close()
		same(t, got, want)
	}
}

func TestGoReaderAtTheLatestMessageMissesNothingWhileItReconnects(t *testing.T) {
	r := startRegion(t)
	for topic, earlier := range map[string][]string{"empty": nil, "used": {"earlier"}} {
		producer := r.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
		r.sendAll(producer, earlier)
		producer.Close()
		// The client asks for its backoff as it begins to reconnect, which keeps it away until the message is published.
		var away sync.Mutex
		reader := must(r.client.CreateReader(pulsar.ReaderOptions{
			Topic: topic, StartMessageID: pulsar.LatestMessageID(),
			BackoffPolicyFunc: func() backoff.Policy {
				away.Lock()
				defer away.Unlock()
				return backoff.NewDefaultBackoff()
			},
		}))
		away.Lock()
		r.unload(topic)
		other := r.raw()
		other.produce(topic, "p")
		other.write(sendOf(0, "meanwhile"))
		regiontest.Eventually(t, "the message is stored", func() bool { return r.stats(topic).MsgCounterIn == 1 })
		away.Unlock()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		m, err := reader.Next(ctx)
		cancel()
		check(t, err)
		same(t, []string{string(m.Payload())}, []string{"meanwhile"})
		reader.Close()
	}
}
