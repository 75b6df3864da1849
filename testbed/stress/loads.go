package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/apache/pulsar-client-go/pulsar"
)

const (
	// healthy is the subscription of the consumer that behaves.
	healthy = "healthy"
	plenty  = 1 << 30 // permits
)

func idleConnections(ctx context.Context, n *node, s size) (string, error) {
	conns := make([]raw, s.connections)
	err := each(ctx, len(conns), 16, func(ctx context.Context, i int) (err error) {
		conns[i], err = n.dial(ctx)
		return err
	})
	if err != nil {
		return "", err
	}
	err = each(ctx, len(conns), 16, func(_ context.Context, i int) error { return conns[i].call(ping, pong) })
	return fmt.Sprintf("%d connections served", len(conns)), err
}

// unreadSockets gives each stuck consumer a backlog far beyond what a socket holds: half of them in
// large messages, and half in small.
func unreadSockets(ctx context.Context, n *node, s size) (string, error) {
	streams := []stream{
		{topic: s.topic("unread-large"), count: 8, size: largeMessage},
		{topic: s.topic("unread-small"), count: 20_000, size: 1000},
	}
	if err := each(ctx, len(streams), len(streams), func(ctx context.Context, i int) error { return n.fill(ctx, streams[i], healthy) }); err != nil {
		return "", err
	}
	err := each(ctx, s.consumers, 16, func(ctx context.Context, i int) error {
		_, err := n.subscribe(ctx, streams[i%2].topic, strconv.Itoa(i), pulsar.Exclusive, plenty)
		return err
	})
	if err != nil {
		return "", err
	}
	err = each(ctx, len(streams), len(streams), func(ctx context.Context, i int) error {
		return n.consume(ctx, streams[i], reading{subscription: healthy, count: streams[i].count})
	})
	if err != nil {
		return "", err
	}
	closed, err := n.metrics(ctx, "geminga_slow_connections_closed_total")
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("the healthy consumers got everything; %d of %d stuck ones closed", closed[0], s.consumers), nil
}

func unackedMessages(ctx context.Context, n *node, s size) (string, error) {
	messages := stream{topic: "public/default/unacked", count: s.unacked, size: 10, keyed: true}
	if err := n.fill(ctx, messages, healthy); err != nil {
		return "", err
	}
	err := each(ctx, s.consumers, 16, func(ctx context.Context, i int) error {
		r, err := n.subscribe(ctx, messages.topic, strconv.Itoa(i), pulsar.Shared, plenty)
		if err == nil {
			go func() { _, _ = io.Copy(io.Discard, r) }() // until it is closed
		}
		return err
	})
	if err != nil {
		return "", err
	}
	var held int
	err = until(ctx, func() (bool, error) {
		all, err := n.subscriptions(ctx, messages.topic)
		held = 0
		for _, sub := range all {
			if len(sub.Consumers) > 0 && !sub.Consumers[0].BlockedConsumerOnUnackedMsgs && sub.UnackedMessages < messages.count {
				return false, nil
			}
			held += sub.UnackedMessages
		}
		return true, err
	})
	if err != nil {
		return "", err
	}
	// This one takes a single message, and about half of the keys then wait for it.
	if _, err := n.subscribe(ctx, messages.topic, healthy, pulsar.KeyShared, 1); err != nil {
		return "", err
	}
	err = n.consume(ctx, messages, reading{subscription: healthy, mode: pulsar.KeyShared, count: messages.count * 45 / 100})
	return fmt.Sprintf("%d of %d messages handed out; the healthy consumer went on", held, s.consumers*messages.count), err
}

func largeMessages(ctx context.Context, n *node, s size) (string, error) {
	err := each(ctx, s.producers, s.producers, func(ctx context.Context, i int) error {
		return n.produce(ctx, stream{topic: s.topic(fmt.Sprint("large-", i)), count: s.largeEach, size: largeMessage})
	})
	return fmt.Sprintf("%d messages receipted", s.producers*s.largeEach), err
}

func longBacklog(ctx context.Context, n *node, s size) (string, error) {
	const size = 25_000
	messages := stream{topic: s.topic("backlog"), count: s.backlog / size, size: size}
	if err := n.fill(ctx, messages, healthy); err != nil {
		return "", err
	}
	err := n.consume(ctx, messages, reading{subscription: healthy, count: messages.count})
	return fmt.Sprintf("%d MB written and read", s.backlog/1e6), err
}

func ackHoles(ctx context.Context, n *node, s size) (string, error) {
	messages := stream{topic: "public/default/holes", count: 2 * s.holes, size: 10}
	if err := n.fill(ctx, messages, healthy); err != nil {
		return "", err
	}
	if err := n.ackEverySecond(ctx, messages); err != nil {
		return "", err
	}
	if _, err := n.call(ctx, http.MethodPut, messages.topic.path()+"/unload", ""); err != nil {
		return "", err
	}
	all, err := n.subscriptions(ctx, messages.topic)
	if sub := all[healthy]; err == nil && (sub.AckedAhead != s.holes || sub.MsgBacklog != s.holes) {
		err = fmt.Errorf("%d acks and a backlog of %d were kept, not %d of each", sub.AckedAhead, sub.MsgBacklog, s.holes)
	}
	return fmt.Sprintf("%d holes kept through an unload", all[healthy].AckedAhead), err
}
