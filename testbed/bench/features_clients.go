package main

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// steady runs work for the warm-up and then timed, and records the usual figures of that.
func (g *growing) steady(ctx context.Context, work func(time.Duration) error) (published int64, err error) {
	measured, published, err := g.warmAndMeasure(ctx, work)
	maps.Copy(g.figures, measured)
	return published, err
}

// publishFromEach runs a plan on each sender at once.
func (g *growing) publishFromEach(ctx context.Context, senders []load.Sender, plan load.Plan) error {
	var group errgroup.Group
	for _, sender := range senders {
		group.Go(func() error { return g.meter.Publish(ctx, sender, plan) })
	}
	return group.Wait()
}

// partition makes a partitioned topic, and returns the names of its partitions.
func (g *growing) partition(ctx context.Context, topic string, count int) ([]string, error) {
	return numbered(topic+"-partition-", count), callWith(ctx, http.MethodPut, g.route(g.first(), topic)+"/partitions", strconv.Itoa(count), nil)
}

func numbered(prefix string, count int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = prefix + strconv.Itoa(i)
	}
	return names
}

// withProducers gives each producer a client and so a connection of its own, as the instances of a service have.
func (g *growing) withProducers(ctx context.Context, count int) error {
	const topic = "partitioned"
	partitions, err := g.partition(ctx, topic, 16)
	if err != nil {
		return err
	}
	clients, senders := make([]pulsarAPI, count), make([]load.Sender, count)
	defer func() {
		_ = load.Each(count, func(i int) error {
			clients[i].disconnect()
			return nil
		})
	}()
	err = g.cost(ctx, attachCPU, func() (int64, error) {
		return int64(count * len(partitions)), load.Each(count, func(i int) (err error) {
			clients[i] = pulsarAPI{namespace: g.namespace, regions: []pulsarRegion{{brokerURL: g.first().brokerURL}}}
			if err = clients[i].connect(); err == nil {
				senders[i], err = clients[i].sender(ctx, []string{topic}, sending{mode: async, window: 2})
			}
			return err
		})
	})
	if err != nil {
		return err
	}
	published, err := g.steady(ctx, func(d time.Duration) error {
		return g.publishFromEach(ctx, senders, load.Plan{Size: messageSize, Duration: d})
	})
	if err != nil {
		return err
	}
	return g.checkStored(ctx, partitions, published)
}

// withRemoteAcks has senders that each wait for their receipt, on ten topics.
func (g *growing) withRemoteAcks(ctx context.Context, count int) error {
	if err := callWith(ctx, http.MethodPost, g.first().adminURL+"/admin/v2/namespaces/"+g.namespace+"/remoteAcks", "1", nil); err != nil {
		return err
	}
	topics := numbered("topic-", 10)
	sender, err := g.sender(ctx, topics, sending{mode: single})
	if err != nil {
		return err
	}
	defer sender.Close()
	if err := g.touch(ctx, sender, load.Plan{Size: messageSize}, len(topics)); err != nil {
		return err
	}
	published, err := g.steady(ctx, func(d time.Duration) error {
		return g.publishFromEach(ctx, slices.Repeat([]load.Sender{sender}, count), load.Plan{Size: messageSize, Duration: d, TimeReceipts: true})
	})
	if err != nil {
		return err
	}
	g.figures.addLatency(&g.meter.ToReceipt)
	return g.checkStored(ctx, topics, published)
}

// skewedKeys returns keys of which a few are very common, as those of real accounts are.
func skewedKeys(count int) func() string {
	keys := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 10, uint64(count-1))
	return func() string { return fmt.Sprint("key-", keys.Uint64()) }
}

// withKeys drains a backlog through eight consumers, while a ninth joins and leaves five times a second.
func (g *growing) withKeys(ctx context.Context, count int) error {
	const topic = "keyed"
	if err := g.gemingaServer.create(ctx, []string{topic}); err != nil {
		return err
	}
	key := skewedKeys(10_000)
	sender, err := g.editingSender(topic, 0, func(i int, m *pulsar.ProducerMessage) {
		m.Key, m.Payload = key(), fmt.Appendf(nil, "%-*d", messageSize, i)
	})
	if err != nil {
		return err
	}
	defer sender.Close()
	if err := g.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Count: int64(count)}); err != nil {
		return err
	}
	// What the ninth has not acked as it leaves is sent again, and counts once.
	seen := make([]atomic.Bool, count)
	receive := func(payload []byte) {
		number, _, _ := bytes.Cut(payload, []byte(" "))
		if i, err := strconv.Atoi(string(number)); err != nil || i >= count {
			g.meter.Fail(fmt.Errorf("a message came that was never sent: %.20q", payload))
		} else if !seen[i].Swap(true) {
			g.meter.Receive(payload)
		}
	}
	each := pulsar.ConsumerOptions{Type: pulsar.KeyShared}
	stop := func() {}
	defer func() { stop() }()
	measured, err := g.phase(ctx, "consume", func() (_ int64, err error) {
		if stop, err = g.attach(topic, 8, each, receive); err != nil {
			return 0, err
		}
		draining, drained := context.WithCancel(ctx)
		var visitor sync.WaitGroup
		defer visitor.Wait()
		defer drained()
		visitor.Go(func() {
			for ; draining.Err() == nil; load.Sleep(draining, 100*time.Millisecond) {
				leave, err := g.attach(topic, 1, each, receive)
				if err != nil {
					g.meter.Fail(err)
				}
				load.Sleep(draining, 100*time.Millisecond)
				leave()
			}
		})
		return int64(count), g.awaitConsumed(ctx, topic)
	})
	maps.Copy(g.figures, measured)
	return err
}
