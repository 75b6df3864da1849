package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

const (
	// Delayed messages are published at one rate, and come due at another.
	delayedInRate, delayedOutRate = 50_000, 25_000
	// scatter is a prime. Multiplying by it shuffles the numbers below any count that it does not divide.
	scatter = 104_729
)

// withConsumers sends unbatched messages, each with a key of its own, to one subscription of each type that spreads them.
func (g *growing) withConsumers(ctx context.Context, count int) error {
	if err := g.share(ctx, count, pulsar.Shared, deliverCPU); err != nil {
		return err
	}
	return g.share(ctx, count, pulsar.KeyShared, keySharedCPU)
}

func (g *growing) share(ctx context.Context, count int, kind pulsar.SubscriptionType, figure string) error {
	topic := figure
	// Acks go one by one, or the client would put fewer in a frame the more consumers it has.
	each := pulsar.ConsumerOptions{Type: kind, ReceiverQueueSize: 100, AckGroupingOptions: &pulsar.AckGroupingOptions{MaxSize: 1}}
	stop, err := g.attach(topic, count, each, g.meter.Receive)
	defer stop()
	if err != nil {
		return err
	}
	sender, err := g.editingSender(topic, 0, func(i int, m *pulsar.ProducerMessage) { m.Key = strconv.Itoa(i) })
	if err != nil {
		return err
	}
	defer sender.Close()
	work := func(d time.Duration) (int64, error) {
		g.meter.Reset()
		if err := g.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Duration: d, Lead: tailLead}); err != nil {
			return 0, err
		}
		return g.meter.Receipted.Load(), g.awaitConsumed(ctx, topic)
	}
	if _, err := work(g.warmUp); err != nil {
		return err
	}
	return g.cost(ctx, figure, func() (int64, error) { return work(g.duration) })
}

// withDelays has all of the messages wait at once, and then come due in an order that has nothing to do with the log's.
func (g *growing) withDelays(ctx context.Context, count int) error {
	const topic = "delayed"
	var lateness load.Histogram
	stop, err := g.attach(topic, 1, pulsar.ConsumerOptions{Type: pulsar.Shared}, func(payload []byte) {
		late := time.Since(time.UnixMilli(int64(binary.BigEndian.Uint64(payload))))
		if late < 0 {
			g.meter.Fail(fmt.Errorf("a message came %v early", -late))
		}
		lateness.Record(late)
		g.meter.Receive(payload)
	})
	defer stop()
	if err != nil {
		return err
	}
	firstDue := time.Now().Add(time.Duration(count)*time.Second/delayedInRate*3/2 + time.Second)
	sender, err := g.editingSender(topic, 0, func(i int, m *pulsar.ProducerMessage) {
		m.DeliverAt = firstDue.Add(time.Duration(i*scatter%count) * time.Second / delayedOutRate)
		m.Payload = bytes.Clone(m.Payload)
		binary.BigEndian.PutUint64(m.Payload, uint64(m.DeliverAt.UnixMilli()))
	})
	if err != nil {
		return err
	}
	defer sender.Close()
	err = g.cost(ctx, publishCPU, func() (int64, error) {
		return int64(count), g.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Count: int64(count), Rate: delayedInRate})
	})
	if err != nil {
		return err
	}
	if behind := time.Since(firstDue); behind > 0 {
		return fmt.Errorf("publishing ended %v after the first message was due: the machine is too busy for %d a second", behind, delayedInRate)
	}
	load.Sleep(ctx, time.Until(firstDue))
	err = g.cost(ctx, deliverCPU, func() (int64, error) { return int64(count), g.awaitConsumed(ctx, topic) })
	g.figures.addLatency(&lateness)
	return err
}

// attach has some consumers hand a topic's messages to receive, and ack them. Even after an error, stop must be called.
func (g *growing) attach(topic string, count int, each pulsar.ConsumerOptions, receive func([]byte)) (stop func(), err error) {
	each.Topic, each.SubscriptionName = g.fullNames(topic)[0], load.Subscription
	var readers sync.WaitGroup
	stopped := make(chan struct{})
	err = load.Each(count, func(int) error {
		consumer, err := g.first().client.Subscribe(each)
		if err != nil {
			return err
		}
		readers.Go(func() {
			defer consumer.Close()
			for {
				select {
				case message := <-consumer.Chan():
					if err := consumer.AckID(message.ID()); err != nil {
						g.meter.Fail(err)
					}
					receive(message.Payload())
				case <-stopped:
					return
				}
			}
		})
		return nil
	})
	return func() {
		close(stopped)
		readers.Wait()
	}, err
}

// editingSender passes each message to edit first, with its number. With no batchDelay it does not batch.
func (g *growing) editingSender(topic string, batchDelay time.Duration, edit func(int, *pulsar.ProducerMessage)) (load.Sender, error) {
	next := 0
	return load.Produce(g.first().client, g.fullNames(topic), load.Producing{BatchDelay: batchDelay, Timeout: patience, Edit: func(m *pulsar.ProducerMessage) {
		edit(next, m)
		next++
	}})
}
