package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sync/errgroup"
)

// size says how large the loads are.
type size struct {
	budget      int64
	namespace   string // of the loads that fill buffers
	connections int
	consumers   int // that never read, or never ack
	unacked     int // messages on offer to each of the latter
	producers   int
	largeEach   int // messages from each of those
	backlog     int // bytes
	holes       int
	probes      int // messages of the quiet tenant
	rounds      int
}

var (
	full = size{
		budget: 1024 * mib, namespace: "public/default", connections: 5000, consumers: 200, unacked: 50_000, producers: 50, largeEach: 6,
		backlog: 5e9, holes: 1_000_000, probes: 100, rounds: 10_000,
	}
	small = size{
		budget: 256 * mib, namespace: "public/default", connections: 3000, consumers: 40, unacked: 20_000, producers: 24, largeEach: 1,
		backlog: 300e6, holes: 20_000, probes: 20, rounds: 100,
	}
)

func (s size) topic(name string) topic { return topic(s.namespace + "/" + name) }

// A load returns what it saw, in a few words. What it leaves open stays so until the scenario ends.
type load func(context.Context, *node, size) (outcome string, err error)

type scenario struct {
	name, about string
	load        load
}

var scenarios = []scenario{
	{"idle", "5,000 connections that only answer pings", idleConnections},
	{"unread", "200 consumers that never read their sockets, and two that do", unreadSockets},
	{"unacked", "200 consumers that never ack, a stuck Key_Shared one, and one that acks", unackedMessages},
	{"large", "50 producers of 5 MB messages", largeMessages},
	{"backlog", "5 GB written, and then read", longBacklog},
	{"holes", "every second one of two million messages acked", ackHoles},
	{"all", "idle, unread, large, backlog and holes at once", together(idleConnections, unreadSockets, largeMessages, longBacklog, ackHoles)},
	{"topics", "topics with a subscription and a message each, until they are refused", manyTopics},
	{"readers", "readers with 15 KiB of properties each, until they are refused", heavyConsumers},
	{"delayed", "delayed messages for 400 subscriptions, until they are held", delayedMessages},
	{"names", "producers with new names on a topic that deduplicates, until they are refused", producerNames},
	{"partly", "half of every batch acked, until delivery pauses", partlyAckedBatches},
	{"sockets", "200 WebSockets that ask for nothing of a backlog, and one that does", idleSockets},
	{"namespaces", "namespaces with a property of 4 KB each, until they are refused", manyNamespaces},
	{"schemas", "schema versions of 2,000 topics with long names, until they are refused", manySchemas},
	{"crowded", "unacked, delayed, readers and namespaces, and then idle, unread, large and backlog at once", crowded},
	{"short", "readers, and then connections in the middle of a frame, until the node is short of memory", heavyConnections},
	{"fairness", "one tenant floods while another sends a message at a time", floodAndTrickle},
	{"leaks", "10,000 rounds of connect, subscribe, send, ack and delete", manyRounds},
}

func together(loads ...load) load {
	return func(ctx context.Context, n *node, s size) (string, error) {
		group, ctx := errgroup.WithContext(ctx)
		for _, load := range loads {
			group.Go(func() error {
				_, err := load(ctx, n, s)
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return "", err
		}
		return "each as when alone", nil
	}
}

// play runs the scenario against a node of its own, and removes the node's data.
func (s scenario) play(ctx context.Context, o options, dir string) (peak usage, outcome string, err error) {
	defer os.RemoveAll(dir)
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	n, err := startNode(ctx, o.geminga, dir, o.size.budget)
	if err != nil {
		return peak, "", err
	}
	go func() {
		select {
		case <-n.overBudget:
			cancel() // the verdict is known, and a node with no bound would go on growing
		case <-ctx.Done():
		}
	}()
	outcome, err = s.load(ctx, n, o.size)
	peak, stopErr := n.stop()
	if err = errors.Join(err, stopErr); peak.anonymous > o.size.budget {
		err = errors.Join(err, fmt.Errorf("the node took %s, and its budget is %s", inMiB(peak.anonymous), inMiB(o.size.budget)))
	}
	if err != nil {
		lines := strings.Split(strings.TrimSpace(n.log()), "\n")
		err = fmt.Errorf("%w\nThe node's log ends:\n%s", err, strings.Join(lines[max(0, len(lines)-10):], "\n"))
	}
	return peak, outcome, err
}

// each runs work for 0 to count-1, so many at a time, until one fails.
func each(ctx context.Context, count, atOnce int, work func(ctx context.Context, i int) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for i := 0; i < count && running.Err() == nil; i++ {
		group.Go(func() error { return work(running, i) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}
