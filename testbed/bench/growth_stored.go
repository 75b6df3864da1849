package main

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

const (
	// At this rate each message is stored and copied by itself, among few topics as among many.
	spreadRate, spreadTime = 2000, 5 * time.Second
	// A node hands back memory after ten idle seconds.
	settleTime, idleTime = 15 * time.Second, 15 * time.Second
)

// withTopics gives each topic a replicated subscription with a backlog, and leaves its ledgers open.
func (g *growing) withTopics(ctx context.Context, count int) error {
	topics := numbered("topic-", count)
	err := load.Each(count, func(i int) error {
		return call(ctx, http.MethodPut, g.route(g.first(), topics[i])+"/subscription/"+load.Subscription+"?replicated=true", nil)
	})
	if err != nil {
		return err
	}
	if err := g.spreadOver(ctx, topics); err != nil {
		return err
	}
	if err := g.awaitCaughtUp(ctx); err != nil {
		return err
	}
	load.Sleep(ctx, settleTime)
	return g.watchIdle(ctx)
}

func (g *growing) spreadOver(ctx context.Context, topics []string) error {
	sender, err := g.sender(ctx, topics, sending{mode: async})
	if err != nil {
		return err
	}
	defer sender.Close()
	// The first message of each makes its ledgers.
	if err := g.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Count: int64(len(topics)), Rate: spreadRate}); err != nil {
		return err
	}
	if err := g.awaitCaughtUp(ctx); err != nil {
		return err
	}
	g.meter.Reset()
	return g.cost(ctx, publishCPU, func() (int64, error) {
		err := g.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Rate: spreadRate, Duration: spreadTime})
		load.Sleep(ctx, 2*twoRegions.rtt) // for the last copies; asking would cost more than they do
		return g.meter.Receipted.Load(), err
	})
}

// awaitCaughtUp returns once no region has anything left to tell another.
func (g *gemingaServer) awaitCaughtUp(ctx context.Context) error {
	for _, region := range g.regions {
		for fewest, moved := -1, time.Now(); fewest != 0; {
			var lag struct{ Topics []struct{} }
			if err := call(ctx, http.MethodGet, region.adminURL+"/geminga/v1/lag", &lag); err != nil {
				return err
			}
			if behind := len(lag.Topics); fewest < 0 || behind < fewest {
				fewest, moved = behind, time.Now()
			} else if time.Since(moved) > patience {
				return fmt.Errorf("%d topics stay behind", behind)
			}
			if fewest > 0 {
				load.Sleep(ctx, time.Second) // each answer goes through every topic
			}
		}
	}
	return nil
}

// watchIdle records the most that any node uses.
func (g *growing) watchIdle(ctx context.Context) (err error) {
	if g.profile {
		defer g.startProfiles(ctx)()
	}
	pids, began := g.pids(), time.Now()
	before := make([]footprint, len(pids))
	for i, pid := range pids {
		before[i], err = footprintOf(pid)
		if err != nil {
			return err
		}
	}
	load.Sleep(ctx, idleTime)
	for i, pid := range pids {
		after, err := footprintOf(pid)
		if err != nil {
			return err
		}
		g.figures[idleCPU] = max(g.figures[idleCPU], 100*(after.cpuSeconds-before[i].cpuSeconds)/time.Since(began).Seconds())
		g.figures[resident] = max(g.figures[resident], float64(max(before[i].resident, after.resident))/1e6)
	}
	return nil
}

// withBacklog fills a subscription, restarts the node twice, and consumes it all.
func (g *growing) withBacklog(ctx context.Context, count int) error {
	const topic = "backlog"
	if err := g.gemingaServer.create(ctx, []string{topic}); err != nil {
		return err
	}
	if err := g.cost(ctx, publishCPU, func() (int64, error) { return int64(count), g.fill(ctx, topic, int64(count)) }); err != nil {
		return err
	}
	if err := g.timeRestart(ctx, topic, "kill", restartCrashed); err != nil {
		return err
	}
	if err := g.timeRestart(ctx, topic, "stop", restartStopped); err != nil {
		return err
	}
	stop := func() {}
	defer func() { stop() }()
	return g.cost(ctx, deliverCPU, func() (int64, error) {
		started, err := g.consume(ctx, []string{topic}, g.meter.Receive, g.meter.Fail)
		if err != nil {
			return 0, err
		}
		stop = started
		return g.meter.Receipted.Load(), g.awaitConsumed(ctx, topic)
	})
}

// timeRestart counts from the start of the process, with its files out of the page cache, to a receipt.
func (g *growing) timeRestart(ctx context.Context, topic, verb, figure string) error {
	g.disconnect()
	if err := g.inject(ctx, verb, g.names...); err != nil {
		return err
	}
	if err := evict(g.dir); err != nil {
		return err
	}
	began := time.Now()
	if err := g.inject(ctx, "start", g.names...); err != nil {
		return err
	}
	if err := g.connect(); err != nil {
		return err
	}
	sender, err := g.sender(ctx, []string{topic}, sending{mode: single})
	if err != nil {
		return err
	}
	defer sender.Close()
	err = g.meter.Publish(ctx, sender, load.Plan{Size: messageSize, Count: 1})
	g.figures[figure] = milliseconds(time.Since(began))
	return err
}
