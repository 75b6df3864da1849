package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"golang.org/x/sync/semaphore"
)

const largeMessage = 5e6

// zeros are every payload. Nothing on the way compresses them.
var zeros = make([]byte, largeMessage)

// client returns a stock client, with a connection of its own.
func (n *node) client() (pulsar.Client, error) {
	return pulsar.NewClient(pulsar.ClientOptions{
		URL: "pulsar://" + n.address, Logger: log.DefaultNopLogger(), MemoryLimitBytes: -1,
		ConnectionTimeout: time.Minute, OperationTimeout: time.Minute, MetricsCardinality: pulsar.MetricsCardinalityNone,
	})
}

// topic is a topic's name without its scheme: tenant/namespace/name.
type topic string

func (t topic) name() string { return "persistent://" + string(t) }
func (t topic) path() string { return "/admin/v2/persistent/" + string(t) }

// stream describes the messages of one producer.
type stream struct {
	topic       topic
	count, size int
	keyed       bool
	delay       time.Duration
	batch       uint   // messages in an entry, if more than one
	receipted   func() // may be nil
}

// produce returns once every message has its receipt.
func (n *node) produce(ctx context.Context, s stream) error {
	client, err := n.client()
	if err != nil {
		return err
	}
	defer client.Close()
	window := min(max(16*mib/s.size, 2), 5000)
	producer, err := client.CreateProducer(pulsar.ProducerOptions{
		Topic: s.topic.name(), DisableBatching: s.batch == 0, BatchingMaxMessages: s.batch, SendTimeout: -1, MaxPendingMessages: window + 1,
	})
	if err != nil {
		return err
	}
	defer producer.Close()
	sending, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	room := semaphore.NewWeighted(int64(window))
	settled := func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		if err != nil {
			fail(fmt.Errorf("sending to %s: %w", s.topic, err))
		} else if s.receipted != nil {
			s.receipted()
		}
		room.Release(1)
	}
	for i := 0; i < s.count && room.Acquire(sending, 1) == nil; i++ {
		message := &pulsar.ProducerMessage{Payload: zeros[:s.size], DeliverAfter: s.delay}
		if s.keyed {
			message.Key = strconv.Itoa(i)
		}
		producer.SendAsync(sending, message, settled)
	}
	_ = room.Acquire(sending, int64(window)) // its error is the one below
	return context.Cause(sending)
}

// fill makes a subscription, so that the messages are kept, and then produces them.
func (n *node) fill(ctx context.Context, s stream, subscription string) error {
	if _, err := n.call(ctx, http.MethodPut, s.topic.path()+"/subscription/"+subscription, ""); err != nil {
		return err
	}
	return n.produce(ctx, s)
}

// reading describes one consumer.
type reading struct {
	subscription string
	mode         pulsar.SubscriptionType
	count        int
}

// consume returns once it has got and acked so many of a stream's messages.
func (n *node) consume(ctx context.Context, s stream, r reading) error {
	client, err := n.client()
	if err != nil {
		return err
	}
	defer client.Close()
	consumer, err := client.Subscribe(pulsar.ConsumerOptions{
		Topic: s.topic.name(), SubscriptionName: r.subscription, Type: r.mode,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, ReceiverQueueSize: min(max(32*mib/s.size, 2), 5000),
	})
	if err != nil {
		return err
	}
	defer consumer.Close()
	for i := 1; i <= r.count; i++ {
		message, err := consumer.Receive(ctx)
		if err == nil && len(message.Payload()) != s.size {
			err = fmt.Errorf("it has %d bytes, not %d", len(message.Payload()), s.size)
		}
		if err == nil {
			err = consumer.Ack(message)
		}
		if err != nil {
			return fmt.Errorf("message %d of %d from %s: %w", i, r.count, s.topic, err)
		}
	}
	return nil
}

// ackEverySecond returns once every second message of a stream has an ack receipt. Without receipts, the Go client
// loses the acks that its timer is flushing while the consumer closes, and those on their way when a connection ends.
func (n *node) ackEverySecond(ctx context.Context, s stream) error {
	client, err := n.client()
	if err != nil {
		return err
	}
	defer client.Close()
	consumer, err := client.Subscribe(pulsar.ConsumerOptions{Topic: s.topic.name(), SubscriptionName: healthy, AckWithResponse: true, ReceiverQueueSize: 5000})
	if err != nil {
		return err
	}
	defer consumer.Close()
	var due []pulsar.MessageID
	last := pulsar.EarliestMessageID()
	for got := 0; got < s.count; {
		message, err := consumer.Receive(ctx)
		if err != nil {
			return fmt.Errorf("message %d of %d from %s: %w", got+1, s.count, s.topic, err)
		}
		id := message.ID()
		if cmp.Or(cmp.Compare(id.LedgerID(), last.LedgerID()), cmp.Compare(id.EntryID(), last.EntryID())) <= 0 {
			continue // it has come again after a reconnect
		}
		last, got = id, got+1
		if got%2 == 0 {
			due = append(due, id)
		}
		if len(due) == 5000 || got == s.count {
			if err := until(ctx, func() (bool, error) { return consumer.AckIDList(due) == nil, nil }); err != nil {
				return fmt.Errorf("acking messages of %s: %w", s.topic, err)
			}
			due = nil
		}
	}
	return nil
}

type subscriptionStats struct {
	MsgBacklog, AckedAhead, UnackedMessages, MsgOutCounter int
	BlockedOnAckState                                      bool
	Consumers                                              []struct{ BlockedConsumerOnUnackedMsgs bool }
}

func (n *node) subscriptions(ctx context.Context, t topic) (map[string]subscriptionStats, error) {
	var stats struct{ Subscriptions map[string]subscriptionStats }
	answer, err := n.call(ctx, http.MethodGet, t.path()+"/stats", "")
	if err == nil {
		err = json.Unmarshal(answer, &stats)
	}
	return stats.Subscriptions, err
}
