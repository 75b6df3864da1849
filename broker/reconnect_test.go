package broker_test

import (
	"bytes"
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// A connection that ends while a SUBSCRIBE is pending makes the Go client reconnect once more after it
// has succeeded. Messages are published at the two moments at which that would drop some and keep later ones.
func TestGoConsumerSkipsNothingWhenItReconnectsTwice(t *testing.T) {
	for name, mode := range map[string]pulsar.SubscriptionType{"plain": pulsar.Exclusive, "t-partition-0": pulsar.Failover, "keyed": pulsar.KeyShared} {
		t.Run(name, func(t *testing.T) {
			r, tap := startTappedRegion(t)
			r.partitioned("t", 1)
			payloads := numbered(90)
			producer := r.raw()
			producer.produce(name, "p")
			publish := func(from, to int) {
				for i := from; i < to; i++ {
					producer.write(sendOf(uint64(i), payloads[i]))
					producer.receipt(uint64(i))
				}
			}
			consumer := r.consumer(pulsar.ConsumerOptions{Topic: name, Type: mode})
			r.awaitPermits(name)

			asked, pending, first := tap.hold(pb.Kind_GET_LAST_MESSAGE_ID), tap.hold(pb.Kind_SUBSCRIBE), tap.hold(pb.Kind_SUBSCRIBE)
			go func() { _, _ = consumer.GetLastMessageIDs() }() // only to find its connection
			asked().cut()
			pending().cut()

			subscribe := first()
			flow, lookup, second := tap.hold(pb.Kind_FLOW), tap.hold(pb.Kind_LOOKUP), tap.hold(pb.Kind_SUBSCRIBE)
			subscribe.pass()
			flow().pass()
			publish(0, 30)
			lookup().pass()
			subscribe = second()
			publish(30, 60)
			subscribe.pass()
			publish(60, 90)

			r.expect(consumer, payloads...)
		})
	}
}

func (r *region) partitioned(topic string, count int) {
	check(r.t, r.options.Catalog.Partitions.Create(r.t.Context(), must(names.ParseTopic(topic)), count))
}

// awaitPermits waits until the consumer of subscription "s" has asked for messages.
func (r *region) awaitPermits(topic string) {
	r.t.Helper()
	regiontest.Eventually(r.t, "the consumer asks for messages", func() bool {
		consumers := r.stats(topic).Subscriptions["s"].Consumers
		return len(consumers) > 0 && consumers[0].AvailablePermits > 0
	})
}

// A Go reader that reconnects asks to go on from its queue, and forgets the entry that it had taken out of it.
func TestGoReaderSkipsNothingAcrossAnUnload(t *testing.T) {
	r, tap := startTappedRegion(t)
	payloads := numbered(20)
	r.publish("t", payloads...)
	reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.EarliestMessageID()}))
	defer reader.Close()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	got := []string{string(must(reader.Next(ctx)).Payload())}
	must(reader.GetLastMessageID()) // its answer comes behind the messages

	again := tap.hold(pb.Kind_SUBSCRIBE)
	r.unload("t")
	again().pass()
	for got[len(got)-1] != payloads[len(payloads)-1] {
		got = append(got, string(must(reader.Next(ctx)).Payload()))
	}
	same(t, got, payloads)
}

// Such a consumer never hears of the broker again once it has been closed.
func TestGoConsumerThatNeverReconnectsIsServedByATopicThatWasJustLoaded(t *testing.T) {
	r := startRegion(t)
	r.partitioned("t", 1)
	for _, topic := range []string{"plain", "t-partition-0"} {
		r.publish(topic, "a")
		r.http(http.MethodPut, topics+topic+"/subscription/s")
		// The second is a program that has been started again, with the same name and ids.
		for range 2 {
			r.unload(topic)
			// As in a region of several nodes, the owner does not see all of its requests.
			client := must(regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: r.options.Node.Self().Pulsar, MaxConnectionsPerBroker: 2, Logger: log.DefaultNopLogger()}))
			consumer := must(client.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "s", Name: "worker", MaxReconnectToBroker: new(uint)}))
			r.publish(topic, "b")
			check(t, consumer.Ack(r.expect(consumer, "b")[0]))
			consumer.Close()
			client.Close()
		}
	}
}

func TestNewGoClientsOfATopicThatWasJustLoadedMissNothing(t *testing.T) {
	r := startRegion(t)
	r.publish("t", "old")
	r.http(http.MethodPut, topics+"t/subscription/s")
	r.unload("t")

	const queue = 7
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", ReceiverQueueSize: queue})
	r.awaitPermits("t")
	if stats := r.stats("t").Subscriptions["s"].Consumers; len(stats) != 1 || stats[0].AvailablePermits != queue {
		t.Fatalf("got %+v, want one consumer with %d permits", stats, queue)
	}
	reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.LatestMessageID()}))
	defer reader.Close()
	r.publish("t", "new")
	r.expect(consumer, "new")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	same(t, []string{string(must(reader.Next(ctx)).Payload())}, []string{"new"})

	check(t, consumer.SeekByTime(time.UnixMilli(1)))
	r.expect(consumer, "old", "new")
}

func TestGoSubscribeReturnsWhenOnePartitionOfATopicThatWasJustLoadedIsBusy(t *testing.T) {
	r := startRegion(t)
	r.partitioned("t", 2)
	r.consumer(pulsar.ConsumerOptions{Topic: "t"}).Close()
	r.unload("t-partition-0")
	r.consumer(pulsar.ConsumerOptions{Topic: "t-partition-1"})

	result := make(chan error, 1)
	go func() {
		_, err := r.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s"})
		result <- err
	}()
	select {
	case err := <-result:
		refused(t, err, "ConsumerBusy")
	case <-time.After(patience):
		t.Fatal("Subscribe hangs")
	}
}

func TestGoSubscribeThatOvertakesItsOwnCloseIsTriedAgain(t *testing.T) {
	r := startRegion(t)
	c := r.rawAs("Pulsar-Go-v0.20.0")
	command := subscription("t", pb.Subscribe_EXCLUSIVE)
	c.subscribe(command)
	r.unload("t")
	c.expect(pb.Kind_CLOSE_CONSUMER, nil)
	c.send(pb.Kind_SUBSCRIBE, command)
	c.expect(pb.Kind_PING, nil)
	c.expectRefusal(pb.Code_SERVICE_NOT_READY, "has not finished closing")
	c.send(pb.Kind_PONG, nil)
	c.send(pb.Kind_SUBSCRIBE, command)
	c.expect(pb.Kind_SUCCESS, nil)
}

// It would not hear a close that came before the answer, and has no need of one.
func TestOlderGoConsumerIsAnsweredAtOnce(t *testing.T) {
	r := startRegion(t)
	r.publish("t", "a")
	r.consumer(pulsar.ConsumerOptions{Topic: "t"}).Close()
	r.unload("t")
	c := r.rawAs("Pulsar-Go-v0.19.0")
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.flow(1)
	c.delivery()
}

// As after a failover, a topic that has never had the consumer or its subscription gets the SUBSCRIBE with which a stock client reconnects.
func TestGoConsumerFromAnotherRegionGetsNothingUntilItSubscribesAgain(t *testing.T) {
	r, tap := startTappedRegion(t)
	r.consumer(pulsar.ConsumerOptions{Topic: "former", Name: "worker"})
	again := tap.hold(pb.Kind_SUBSCRIBE)
	r.unload("former")
	sent, command := again(), &pb.Subscribe{}
	check(t, must(wire.NewReader(bytes.NewReader(sent.frame), len(sent.frame)).Next()).Decode(command))
	sent.pass()

	command.Topic = new("t")
	r.publish("t", "a")
	c := r.rawAs("Pulsar-Go-v0.20.0")
	c.send(pb.Kind_SUBSCRIBE, command)
	var told pb.Reconnect
	c.expect(pb.Kind_CLOSE_CONSUMER, &told)
	same(t, []string{told.GetUrl()}, []string{r.options.Node.Self().Pulsar})
	c.expect(pb.Kind_SUCCESS, nil)
	c.flow(10)
	c.sync()
	if consumers := r.stats("t").Subscriptions["s"].Consumers; len(consumers) != 1 || consumers[0].AvailablePermits != 0 || consumers[0].ConsumerName != "worker" {
		t.Fatalf("got %+v, want it attached under its own name and with no permits", consumers)
	}
	c.subscribe(command)
	c.flow(10)
	c.delivery()
}
