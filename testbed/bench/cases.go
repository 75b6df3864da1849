package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

const (
	manyTopics = 1000
	// waitingSenders is like the request handlers of a web server, each of which waits for its receipt.
	waitingSenders = 64
	// tailLead keeps a consumer near the tail: the producer waits when it is this many messages ahead.
	tailLead = 40_000
)

// A benchCase is one piece of work. Cases of one shape share their servers, and run in the order of allCases.
type benchCase struct {
	name, about string
	shape       shape
	systems     []string
	mode        mode // empty: the system's fastest
	size        int  // of a message; 1 KB if zero
	window      int  // as in sending
	everyMode   bool // run it once in each of the system's bulk modes
	extra       bool // run it only if it is named
	run         caseFunc
}

func allCases() []benchCase {
	var (
		nearest   = []string{ours, jetStream, jetStreamSynced}
		clustered = []string{ours, jetStream, jetStreamSynced, kafka, kafkaFlushed}
		every     = []string{ours, jetStream, jetStreamSynced, kafka, kafkaFlushed, apachePulsar}
		pair      = []string{ours, jetStream}
		alone     = []string{ours}
	)
	return append([]benchCase{
		{name: "disk-small", about: "Append 1 KB and fdatasync", systems: []string{bareDisk}, run: appendAndSync(1)},
		{name: "disk-large", about: "Append 4 MB and fdatasync", systems: []string{bareDisk}, run: appendAndSync(4096)},
		{name: "publish", about: "Batched publish, 1 copy", shape: oneNode, systems: every, everyMode: true, run: publishTo(1)},
		{name: "unbatched", about: "Unbatched async publish, 1 copy", shape: oneNode, systems: []string{ours, jetStream, jetStreamSynced, apachePulsar}, mode: async, run: publishTo(1)},
		{name: "latency", about: "One message at a time, 1 copy", shape: oneNode, systems: every, mode: single, run: publishTo(1)},
		{name: "tail", about: "Consume with acks from the tail", shape: oneNode, systems: every, run: consumeTail(1)},
		{name: "backlog", about: "Consume with acks from a backlog on disk", shape: oneNode, systems: pair, run: consumeBacklog},
		{name: "topics", about: "1,000 topics, a message to each in turn", shape: oneNode, systems: pair, mode: batched, run: publishTo(manyTopics)},
		{name: "topics-runs", about: "1,000 topics, a batch to each in turn", shape: oneNode, systems: alone, mode: inRuns, run: publishTo(manyTopics)},
		{name: "waiting", about: "64 senders that each wait, 1 copy", shape: oneNode, systems: nearest, mode: single, run: publishFrom(waitingSenders)},
		{name: "stock", about: "1 KB, 1,000 in flight, 1 copy", shape: oneNode, systems: pair, window: 1000, run: publishTo(1)},
		{name: "small", about: "100 B, 4,000 in flight, 1 copy", shape: oneNode, systems: pair, size: 100, window: 4000, run: publishTo(1)},
		{name: "large", about: "200 KB, 100 in flight, 1 copy", shape: oneNode, systems: pair, size: 200 << 10, window: 100, run: publishTo(1)},
		{name: "through", about: "Unbatched, end to end", shape: oneNode, systems: alone, mode: async, run: consumeTail(1)},
		{name: "through-tls", about: "Unbatched, end to end with TLS", shape: oneNodeTLS, systems: alone, mode: async, run: consumeTail(1)},
		{name: "idle", about: "Idle topics with a subscription each", shape: oneNode, systems: alone, run: holdIdleTopics},
		{name: "sustained", about: "Publish and consume for ten minutes", shape: oneNode, systems: alone, extra: true, run: sustain},
		{name: "publish-3", about: "Batched publish, 3 copies", shape: threeNodes, systems: clustered, everyMode: true, run: publishTo(1)},
		{name: "latency-3", about: "One message at a time, 3 copies", shape: threeNodes, systems: nearest, mode: single, run: publishTo(1)},
		{name: "waiting-3", about: "64 senders that each wait, 3 copies", shape: threeNodes, systems: nearest, mode: single, run: publishFrom(waitingSenders)},
		{name: "stock-3", about: "1 KB, 1,000 in flight, 3 copies", shape: threeNodes, systems: pair, window: 1000, run: publishTo(1)},
		{name: "small-3", about: "100 B, 4,000 in flight, 3 copies", shape: threeNodes, systems: pair, size: 100, window: 4000, run: publishTo(1)},
		{name: "large-3", about: "200 KB, 100 in flight, 3 copies", shape: threeNodes, systems: pair, size: 200 << 10, window: 100, run: publishTo(1)},
		{name: "remote", about: "Cross-region delivery at 10,000 msg/s, 80 ms round trip", shape: twoRegions, systems: pair, mode: prompt, run: deliverAt(10_000, 1)},
		{name: "catch-up", about: "Catching up a backlog over an 80 ms link", shape: twoRegions, systems: pair, run: catchUp},
		{name: "replicated", about: "One topic in three regions, unbatched", shape: threeRegions, systems: pair, mode: async, run: consumeTail(1)},
		{name: "replicated-many", about: "1,000 topics in three regions, unbatched", shape: threeRegions, systems: pair, mode: async, run: consumeTail(manyTopics)},
		{name: "replicated-paced", about: "The same at 5,000 msg/s", shape: threeRegions, systems: alone, mode: async, run: deliverAt(5000, manyTopics)},
		{name: "churn", about: "Make and delete replicated topics", shape: threeRegions, systems: alone, run: churnTopics},
	}, growthCases(allDimensions)...)
}

type caseFunc = func(context.Context, *trial) (figures, error)

func publishTo(topics int) caseFunc    { return publish(topics, 1) }
func publishFrom(senders int) caseFunc { return publish(1, senders) }

func publish(topicCount, senders int) caseFunc {
	return func(ctx context.Context, t *trial) (figures, error) {
		topics, err := t.create(ctx, topicCount)
		if err != nil {
			return nil, err
		}
		sender, err := t.server.sender(ctx, topics, t.sending)
		if err != nil {
			return nil, err
		}
		defer sender.Close()
		if err := t.touch(ctx, sender, load.Plan{Size: t.size}, topicCount); err != nil {
			return nil, err
		}
		measured, published, err := t.warmAndMeasure(ctx, func(d time.Duration) error {
			var group errgroup.Group
			for range senders {
				group.Go(func() error {
					return t.meter.Publish(ctx, sender, load.Plan{Size: t.size, Duration: d, TimeReceipts: t.mode == single})
				})
			}
			return group.Wait()
		})
		if err != nil {
			return nil, err
		}
		measured.addLatency(&t.meter.ToReceipt)
		return measured, t.checkStored(ctx, topics, published)
	}
}

// touch gives every topic a message before the warm-up, since a topic's first may cost far more than the rest.
func (t *trial) touch(ctx context.Context, sender load.Sender, plan load.Plan, topics int) error {
	plan.Count = int64(topics)
	if t.mode == inRuns {
		plan.Count *= messagesPerBatch
	}
	return t.meter.Publish(ctx, sender, plan)
}

func consumeTail(topics int) caseFunc {
	return func(ctx context.Context, t *trial) (figures, error) {
		return publishAndConsume(ctx, t, topics, load.Plan{Size: t.size, Lead: tailLead}, t.meter.Receive)
	}
}

func deliverAt(rate float64, topics int) caseFunc {
	return func(ctx context.Context, t *trial) (figures, error) {
		return publishAndConsume(ctx, t, topics, load.Plan{Size: t.size, Rate: rate, Stamp: true}, t.meter.ReceiveStamped)
	}
}

func publishAndConsume(ctx context.Context, t *trial, topicCount int, plan load.Plan, receive func([]byte)) (figures, error) {
	topics, err := t.create(ctx, topicCount)
	if err != nil {
		return nil, err
	}
	stop, err := t.server.consume(ctx, topics, receive, t.meter.Fail)
	if err != nil {
		return nil, err
	}
	defer stop()
	sender, err := t.server.sender(ctx, topics, t.sending)
	if err != nil {
		return nil, err
	}
	defer sender.Close()
	if err := t.touch(ctx, sender, plan, topicCount); err != nil {
		return nil, err
	}
	if err := t.awaitConsumed(ctx, topics...); err != nil {
		return nil, err
	}
	measured, published, err := t.warmAndMeasure(ctx, func(d time.Duration) error {
		plan.Duration = d
		if err := t.meter.Publish(ctx, sender, plan); err != nil {
			return err
		}
		if topicCount > 1 {
			return t.meter.AwaitReceived(ctx) // asking about each topic's acks would be much of what is timed
		}
		return t.awaitConsumed(ctx, topics...)
	})
	if err != nil {
		return nil, err
	}
	measured.addLatency(&t.meter.ToDelivery)
	return measured, errors.Join(t.awaitConsumed(ctx, topics...), t.checkStored(ctx, topics, published))
}

func consumeBacklog(ctx context.Context, t *trial) (figures, error) {
	topics, err := t.create(ctx, 1)
	if err != nil {
		return nil, err
	}
	if err := t.fill(ctx, topics[0], t.backlog); err != nil {
		return nil, err
	}
	if err := t.server.(restarter).restart(ctx, func() error { return evict(t.dir) }); err != nil {
		return nil, err
	}
	// A server that is still starting is not yet slow to read.
	if err := until(ctx, func() error { _, err := t.server.stored(ctx, topics[0]); return err }); err != nil {
		return nil, err
	}
	stop := func() {}
	defer func() { stop() }()
	return t.measure(ctx, func() (int64, error) {
		started, err := t.server.consume(ctx, topics, t.meter.Receive, t.meter.Fail)
		if err != nil {
			return 0, err
		}
		stop = started
		return t.backlog, t.awaitConsumed(ctx, topics[0])
	})
}

// catchUp is timed from the first arrival, which leaves out how long a system takes to notice that the link is there.
func catchUp(ctx context.Context, t *trial) (figures, error) {
	regions := t.server.(replicator)
	topics, err := t.create(ctx, 1)
	if err != nil {
		return nil, err
	}
	release, err := regions.holdBack(ctx, topics[0])
	if err != nil {
		return nil, err
	}
	if err := t.fill(ctx, topics[0], t.catchUp); err != nil {
		return nil, err
	}
	if err := errors.Join(evict(t.dir), release()); err != nil {
		return nil, err
	}
	var arrived int64
	advance := func() error {
		return until(ctx, func() error {
			n, err := regions.arrived(ctx, topics[0])
			if err == nil && n <= arrived {
				return fmt.Errorf("only %d of %d messages have arrived", n, t.catchUp)
			}
			arrived = max(arrived, n)
			return err
		})
	}
	released := time.Now()
	if err := advance(); err != nil {
		return nil, err
	} else if arrived >= t.catchUp {
		return nil, errors.New("the backlog was too small to time; raise -catch-up")
	}
	waited, early := time.Since(released), arrived
	measured, err := t.measure(ctx, func() (_ int64, err error) {
		for err == nil && arrived < t.catchUp {
			load.Sleep(ctx, pollInterval)
			err = advance()
		}
		return arrived - early, err
	})
	if err != nil {
		return nil, err
	} else if arrived != t.catchUp {
		return nil, fmt.Errorf("%d messages arrived, but %d were published", arrived, t.catchUp)
	}
	measured[firstArrival] = milliseconds(waited)
	return measured, nil
}
