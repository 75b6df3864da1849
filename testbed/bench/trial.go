package main

import (
	"cmp"
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

const (
	messageSize = 1024
	// patience is how long nothing may move before a case fails.
	patience     = time.Minute
	pollInterval = 10 * time.Millisecond

	// A JVM compiles as it runs, so its warm-up is this many times as long.
	jvmFirstWarmUp = 20
	jvmWarmUp      = 4
)

// A trial is one run of one case on one system.
type trial struct {
	options
	system  *system
	program string // for system.start
	dir     string // holds the servers' data
	server  server // nil for the zero shape
	name    string
	sending
	size   int // of a message
	meter  *load.Meter
	topics []string // removed afterwards
}

// create makes n topics, and returns their names.
func (t *trial) create(ctx context.Context, n int) ([]string, error) {
	topics := make([]string, n)
	for i := range topics {
		topics[i] = fmt.Sprintf("%s-%d", t.name, len(t.topics)+i)
	}
	t.topics = append(t.topics, topics...)
	return topics, t.server.create(ctx, topics)
}

// fill publishes n messages to a topic, untimed.
func (t *trial) fill(ctx context.Context, topic string, n int64) error {
	sender, err := t.server.sender(ctx, []string{topic}, sending{mode: t.system.filling})
	if err != nil {
		return err
	}
	defer sender.Close()
	if err := t.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Count: n}); err != nil {
		return err
	}
	return t.checkStored(ctx, []string{topic}, n)
}

// warmAndMeasure runs work twice: for the warm-up, and then timed. It also returns how many messages both published.
func (t *trial) warmAndMeasure(ctx context.Context, work func(time.Duration) error) (_ figures, published int64, err error) {
	if err := work(t.warmUp); err != nil {
		return nil, 0, err
	}
	published = t.meter.Receipted.Load()
	t.meter.Reset()
	syscall.Sync() // or a system that syncs late would pay for its warm-up, which for a JVM is gigabytes
	measured, err := t.measure(ctx, func() (int64, error) {
		err := work(t.duration)
		return t.meter.Receipted.Load(), err
	})
	return measured, published + t.meter.Receipted.Load(), err
}

// checkStored fails unless the server holds exactly what has a receipt.
func (t *trial) checkStored(ctx context.Context, topics []string, receipts int64) error {
	counts := make([]int64, len(topics))
	return until(ctx, func() error { // a server's statistics may trail its receipts
		err := load.Each(len(topics), func(i int) (err error) {
			counts[i], err = t.server.stored(ctx, topics[i])
			return err
		})
		var stored int64
		for _, n := range counts {
			stored += n
		}
		if err == nil && stored != receipts {
			return fmt.Errorf("%d messages have a receipt, but the server counts %d", receipts, stored)
		}
		return err
	})
}

// awaitConsumed returns once every message has been received once, and the server knows that it is acked.
func (t *trial) awaitConsumed(ctx context.Context, topics ...string) error {
	if err := t.meter.AwaitReceived(ctx); err != nil {
		return err
	}
	err := load.Each(len(topics), func(i int) error {
		return until(ctx, func() error {
			n, err := t.server.unacked(ctx, topics[i])
			if err == nil && n != 0 {
				return fmt.Errorf("the subscription still has a backlog of %d", n)
			}
			return err
		})
	})
	if received, published := t.meter.Received.Load(), t.meter.Receipted.Load(); err == nil && received != published {
		return fmt.Errorf("%d messages were received, but %d published", received, published)
	}
	return err
}

// until tries until an attempt succeeds, or patience runs out.
func until(ctx context.Context, attempt func() error) error { return within(ctx, patience, attempt) }

// within asks less often as time passes, so that it does not slow the server that it waits for.
func within(ctx context.Context, limit time.Duration, attempt func() error) error {
	for began := time.Now(); ; load.Sleep(ctx, max(pollInterval, time.Since(began)/20)) {
		if err := attempt(); err == nil || ctx.Err() != nil || time.Since(began) > limit {
			return cmp.Or(ctx.Err(), err)
		}
	}
}
