package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/coder/websocket"
)

// Each of these loads grows one kind of state until the node stops it. How much that takes follows from the budget.

var errNeverStopped = errors.New("the node never stopped it")

// untilRefused repeats work, so many at a time, until the node names its budget. It returns how often it succeeded.
func untilRefused(ctx context.Context, most int64, atOnce int, work func(ctx context.Context, i int) error) (int64, error) {
	var done atomic.Int64
	err := each(ctx, int(most), atOnce, func(ctx context.Context, i int) error {
		err := work(ctx, i)
		if err == nil {
			done.Add(1)
		}
		return err
	})
	if err == nil {
		return 0, errNeverStopped
	} else if strings.Contains(err.Error(), "memoryBudget") {
		err = nil
	}
	return done.Load(), err
}

// serveAnother checks that a tenant which holds nothing can still make a topic and use it.
func (n *node) serveAnother(ctx context.Context, name string) error {
	if _, err := n.call(ctx, http.MethodPut, "/admin/v2/namespaces/sample/"+name, ""); err != nil {
		return err
	}
	messages := stream{topic: topic("sample/" + name + "/quiet"), count: 100, size: 100}
	if err := n.fill(ctx, messages, healthy); err != nil {
		return err
	}
	return n.consume(ctx, messages, reading{subscription: healthy, count: messages.count})
}

func manyTopics(ctx context.Context, n *node, s size) (string, error) {
	client, err := n.client()
	if err != nil {
		return "", err
	}
	defer client.Close()
	made, err := untilRefused(ctx, s.budget>>13, 32, func(ctx context.Context, i int) error {
		t := topic(fmt.Sprint("public/default/many-", i))
		if _, err := n.call(ctx, http.MethodPut, t.path()+"/subscription/"+healthy, ""); err != nil {
			return err
		}
		producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: t.name(), DisableBatching: true})
		if err != nil {
			return err
		}
		defer producer.Close()
		_, err = producer.Send(ctx, &pulsar.ProducerMessage{Payload: zeros[:100]})
		return err
	})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("refused after %d topics", made), n.serveAnother(ctx, "topics")
}

func heavyConsumers(ctx context.Context, n *node, s size) (string, error) {
	r, err := n.dial(ctx)
	if err != nil {
		return "", err
	}
	property := text(9, string(append(text(1, "key"), text(2, strings.Repeat("v", 15<<10))...)))
	attached, err := untilRefused(ctx, s.budget>>14, 1, func(_ context.Context, i int) error {
		t := topic(fmt.Sprint("public/default/heavy-", i/1000))
		const durable = 8
		return r.call(subscribe, success, text(1, t.name()), text(2, strconv.Itoa(i)), number(3, 0), number(4, i), number(5, i), number(durable, 0), property)
	})
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("refused after %d readers", attached), n.serveAnother(ctx, "readers")
}

func delayedMessages(ctx context.Context, n *node, s size) (string, error) {
	const t, subscriptions = topic("public/default/delayed"), 400
	err := each(ctx, subscriptions, 16, func(ctx context.Context, i int) error {
		_, err := n.call(ctx, http.MethodPut, fmt.Sprint(t.path(), "/subscription/", i), "")
		return err
	})
	if err != nil {
		return "", err
	}
	sending, stop := context.WithCancel(ctx)
	defer stop()
	var stored atomic.Int64
	sent := make(chan error, 1)
	go func() {
		sent <- n.produce(sending, stream{topic: t, count: int(s.budget >> 7), size: 10, delay: time.Hour, receipted: func() { stored.Add(1) }})
	}()
	err = until(ctx, func() (bool, error) {
		if len(sent) > 0 {
			return false, errors.Join(errNeverStopped, <-sent)
		}
		var stats struct{ BlockedOnMemory string }
		answer, err := n.call(ctx, http.MethodGet, t.path()+"/stats", "")
		if err == nil {
			err = json.Unmarshal(answer, &stats)
		}
		return stats.BlockedOnMemory != "", err
	})
	if err != nil {
		return "", err
	}
	stop()
	<-sent //nolint:errcheck // it has been cut short, so its error says nothing
	return fmt.Sprintf("held after %d messages", stored.Load()), n.serveAnother(ctx, "delayed")
}

func producerNames(ctx context.Context, n *node, _ size) (string, error) {
	const t, namesOfATopic, connections = topic("public/default/names"), 100_000, 32
	if _, err := n.call(ctx, http.MethodPost, "/admin/v2/namespaces/public/default/deduplication", "true"); err != nil {
		return "", err
	}
	idle := make(chan raw, connections)
	for range connections {
		r, err := n.dial(ctx)
		if err != nil {
			return "", err
		}
		idle <- r
	}
	var taken atomic.Int64
	err := each(ctx, namesOfATopic+connections, connections, func(_ context.Context, i int) error {
		r := <-idle
		defer func() { idle <- r }()
		err := r.publishOnce(t, fmt.Sprintf("%0500d", i))
		if err == nil {
			taken.Add(1)
		}
		return err
	})
	if err == nil {
		return "", errNeverStopped
	} else if !strings.Contains(err.Error(), "deduplication") {
		return "", err
	}
	return fmt.Sprintf("refused after %d names", taken.Load()), n.serveAnother(ctx, "names")
}

// partlyAckedBatches has several subscriptions ack the first message of each batch, and then the rest.
func partlyAckedBatches(ctx context.Context, n *node, s size) (string, error) {
	const subscriptions = 4
	messages := stream{topic: "public/default/partly", count: int(s.budget >> 12), size: 10, batch: 2}
	if err := n.fill(ctx, messages, "0"); err != nil {
		return "", err
	}
	client, err := n.client()
	if err != nil {
		return "", err
	}
	defer client.Close()
	var partly atomic.Int64
	consume := func(ctx context.Context, i int, acks func(pulsar.Message) bool) error {
		consumer, err := client.Subscribe(pulsar.ConsumerOptions{
			Topic: messages.topic.name(), SubscriptionName: strconv.Itoa(i), SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
			EnableBatchIndexAcknowledgment: true,
		})
		if err != nil {
			return err
		}
		defer consumer.Close()
		for {
			message, err := consumer.Receive(ctx)
			if err != nil {
				return nil // the phase is over
			}
			if acks(message) {
				if err := consumer.Ack(message); err != nil {
					return err
				}
			}
		}
	}
	// phase runs the consumers until enough holds of the subscriptions.
	phase := func(acks func(pulsar.Message) bool, enough func(subscriptionStats) bool) error {
		consuming, stop := context.WithCancel(ctx)
		consumed := make(chan error, 1)
		go func() {
			consumed <- each(ctx, subscriptions, subscriptions, func(_ context.Context, i int) error { return consume(consuming, i, acks) })
		}()
		err := until(ctx, func() (bool, error) {
			all, err := n.subscriptions(ctx, messages.topic)
			done := len(all) == subscriptions
			for _, stats := range all {
				done = done && enough(stats)
			}
			return done || len(consumed) > 0, err
		})
		stop()
		return errors.Join(err, <-consumed)
	}
	var paused bool
	err = phase(func(m pulsar.Message) bool { return m.ID().BatchIdx() == 0 && partly.Add(1) > 0 }, func(stats subscriptionStats) bool {
		paused = paused || stats.BlockedOnAckState
		return paused || stats.MsgOutCounter >= messages.count
	})
	if err == nil && !paused {
		err = errNeverStopped
	}
	outcome := fmt.Sprintf("paused after %d batches, and then drained", partly.Load())
	if err == nil {
		err = n.serveAnother(ctx, "partly")
	}
	if err == nil {
		err = phase(func(pulsar.Message) bool { return true }, func(stats subscriptionStats) bool { return stats.MsgBacklog == 0 })
	}
	return outcome, err
}

// idleSockets gives each WebSocket a backlog of large messages, of which it asks for none.
func idleSockets(ctx context.Context, n *node, s size) (string, error) {
	messages := stream{topic: "public/default/sockets", count: 20, size: 1e6}
	if err := n.fill(ctx, messages, healthy); err != nil {
		return "", err
	}
	open := func(ctx context.Context, rest string) (*websocket.Conn, error) {
		url := n.http + "/ws/v2/consumer/persistent/" + string(messages.topic) + "/" + rest + "&subscriptionInitialPosition=Earliest"
		conn, _, err := websocket.Dial(ctx, url, nil) //nolint:bodyclose // Dial closes it
		if err == nil {
			conn.SetReadLimit(-1)
			n.atEnd(func() { _ = conn.CloseNow() })
		}
		return conn, err
	}
	err := each(ctx, s.consumers, 16, func(ctx context.Context, i int) error {
		_, err := open(ctx, fmt.Sprint(i, "?pullMode=true"))
		return err
	})
	if err != nil {
		return "", err
	}
	// A socket that is closed for being stuck with the others connects again, as its client would.
	for got := 0; got < messages.count; {
		conn, err := open(ctx, healthy+"?subscriptionType=Shared")
		if err != nil {
			return "", err
		}
		for got = 0; got < messages.count && err == nil; {
			if _, _, err = conn.Read(ctx); err == nil {
				got++
			}
		}
	}
	return fmt.Sprintf("%d idle sockets, and one that got everything", s.consumers), nil
}
