package messagecmd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
)

// One write to standard output, and the ack that follows it, covers at most this much.
const (
	maxRoundMessages = 1000
	maxRoundBytes    = 1 << 20
)

const (
	// drainTime is how long the messages that came before an entry which cannot be written may still take.
	drainTime = time.Second
	// incompleteChunkExpiry replaces the minute after which the library acks the chunks of a message that is not yet whole.
	incompleteChunkExpiry = 24 * time.Hour
)

var (
	subscriptionTypes = map[string]pulsar.SubscriptionType{"exclusive": pulsar.Exclusive, "shared": pulsar.Shared, "failover": pulsar.Failover}
	initialPositions  = map[string]pulsar.SubscriptionInitialPosition{
		"earliest": pulsar.SubscriptionPositionEarliest, "latest": pulsar.SubscriptionPositionLatest,
	}
)

type consumeRun struct {
	node                   *nodeclient.Client
	subscription           string
	subscriptionType, from string
	count                  int
	idle                   time.Duration
	json, replicated       bool
	// unreadable ends at the first entry that the client library discards, which is then its cause.
	unreadable context.Context
}

func Consume() *cobra.Command {
	var c consumeRun
	cmd := &cobra.Command{
		Use:   "consume TOPIC -s NAME",
		Short: "Write a subscription's messages to standard output",
		Long: `Write a subscription's messages to standard output, one a line, until interrupted.

A message is acknowledged only after it was written. The subscription is made if need be, and
keeps its place and its unread messages between runs.`,
		Example: `  geminga consume public/global/hello -s demo
  geminga consume public/global/orders -s audit --json --idle-timeout 5s > orders.jsonl
  geminga consume jobs -s workers --type shared --count 10`,
		RunE: func(cmd *cobra.Command, args []string) error {
			topic, err := cli.TopicArgument(cmd, args)
			if err != nil {
				return err
			}
			return c.run(cmd.Context(), topic.String(), cmd.OutOrStdout())
		},
	}
	c.node = nodeclient.New(cmd)
	flags := cmd.Flags()
	flags.StringVarP(&c.subscription, "subscription", "s", "", "the subscription's `name` (required)")
	flags.StringVarP(&c.subscriptionType, "type", "t", "exclusive", "the subscription's `type`: exclusive, shared or failover")
	flags.StringVarP(&c.from, "position", "p", "earliest", "the `place` at which a new subscription starts: earliest or latest")
	flags.IntVarP(&c.count, "count", "n", 0, "stop after this `number` of messages")
	flags.Var(cli.Duration(&c.idle, 0), "idle-timeout", "stop when no message has come for this long")
	flags.BoolVar(&c.replicated, "replicated", false, "have the subscription's acks reach the other regions")
	flags.BoolVar(&c.json, "json", false, "write each message and its metadata as a line of JSON")
	return cmd
}

func choose[T any](flag, word string, choices map[string]T) (T, error) {
	choice, ok := choices[strings.ToLower(word)]
	if !ok {
		return choice, cli.Usagef("%s cannot be %q: write one of %s", flag, word, strings.Join(slices.Sorted(maps.Keys(choices)), ", "))
	}
	return choice, nil
}

func (c *consumeRun) options(topic string) (options pulsar.ConsumerOptions, err error) {
	options = pulsar.ConsumerOptions{
		Topic: topic, SubscriptionName: c.subscription, AckWithResponse: true, ReplicateSubscriptionState: c.replicated,
		EnableBatchIndexAcknowledgment: true, // --count may end in the middle of a batch
		ExpireTimeOfIncompleteChunk:    incompleteChunkExpiry, Properties: map[string]string{wire.KeepUnreadable: "true"},
	}
	if c.subscription == "" {
		return options, cli.Usagef("consume needs a subscription: add -s NAME")
	}
	if err := names.CheckSubscription(c.subscription); err != nil {
		return options, cli.Usage(err)
	}
	if c.count < 0 {
		return options, cli.Usagef("--count cannot be negative")
	} else if c.count > 0 {
		options.ReceiverQueueSize = min(c.count, maxRoundMessages) // leave the rest to other consumers
	}
	options.Type, err = choose("--type", c.subscriptionType, subscriptionTypes)
	if err != nil {
		return options, err
	}
	options.SubscriptionInitialPosition, err = choose("--position", c.from, initialPositions)
	return options, err
}

func (c *consumeRun) run(ctx context.Context, topic string, output io.Writer) error {
	options, err := c.options(topic)
	if err != nil {
		return err
	}
	var handler unreadableHandler
	c.unreadable, handler.found = context.WithCancelCause(context.Background())
	client, err := c.node.Connect(ctx, log.NewLoggerWithSlog(slog.New(handler)))
	if err != nil {
		return err
	}
	defer nodeclient.Disconnect(client)
	options.MessageChannel = make(chan pulsar.ConsumerMessage, maxRoundMessages)
	consumer, err := nodeclient.CallWithTimeout(ctx, c.node.Timeout, func() (pulsar.Consumer, error) { return client.Subscribe(options) })
	if err != nil {
		return fmt.Errorf("cannot subscribe to %s: %s", topic, nodeclient.Explain(err))
	}
	return c.writeAndAck(ctx, consumer, output)
}

// receiver is the part of a consumer that writeAndAck needs.
type receiver interface {
	Chan() <-chan pulsar.ConsumerMessage
	AckIDList([]pulsar.MessageID) error
}

// writeAndAck works in rounds: it takes the messages that are at hand, writes them, then acks them.
func (c *consumeRun) writeAndAck(ctx context.Context, consumer receiver, output io.Writer) error {
	var text bytes.Buffer
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(c.unreadable, func() { time.AfterFunc(drainTime, stop) })
	for written := 0; c.count == 0 || written < c.count; {
		var idle <-chan time.Time
		if c.idle > 0 {
			idle = time.After(c.idle)
		}
		var ids []pulsar.MessageID
		select {
		case <-ctx.Done():
			return context.Cause(c.unreadable)
		case <-idle:
			if err := context.Cause(c.unreadable); err != nil {
				return err
			}
			return c.explainIdleTimeout(ctx, written)
		case message := <-consumer.Chan():
			ids = append(ids, c.format(&text, message))
		}
		for len(consumer.Chan()) > 0 && len(ids) < maxRoundMessages && text.Len() < maxRoundBytes && written+len(ids) != c.count {
			ids = append(ids, c.format(&text, <-consumer.Chan()))
		}
		if _, err := text.WriteTo(output); err != nil {
			return fmt.Errorf("cannot write the messages, so they stay unacknowledged: %w", err)
		}
		written += len(ids)
		if err := c.acknowledge(consumer, ids); err != nil {
			return fmt.Errorf("the last messages were written but not acknowledged, so they will come again: %s", nodeclient.ServerReason(err))
		}
	}
	return context.Cause(c.unreadable)
}

// acknowledge tries until the timeout, which carries it over a node's restart. An interrupt does not stop it.
func (c *consumeRun) acknowledge(consumer receiver, ids []pulsar.MessageID) error {
	for deadline := time.Now().Add(c.node.Timeout); ; time.Sleep(100 * time.Millisecond) {
		err := consumer.AckIDList(ids)
		// After a failover the ids are another region's, and this one sends those messages again.
		if err != nil && strings.Contains(err.Error(), "each region has ids of its own") {
			return nil
		}
		if err == nil || time.Now().After(deadline) {
			each, _ := errors.AsType[pulsar.AckError](err) // its text lists every id
			for _, cause := range each {
				return cause
			}
			return err
		}
	}
}

// explainIdleTimeout returns nil if the idle timeout means that everything asked for was read.
func (c *consumeRun) explainIdleTimeout(ctx context.Context, written int) error {
	if err := c.node.Probe(ctx); err != nil {
		return err
	}
	if c.count > 0 {
		return fmt.Errorf("only %d of %d messages came before %v passed with none", written, c.count, c.idle)
	}
	return nil
}

// consumedMessage is a message as --json writes it.
type consumedMessage struct {
	ID              string            `json:"id"`
	Topic           string            `json:"topic"`
	Producer        string            `json:"producer"`
	PublishTime     string            `json:"publishTime"`
	Key             string            `json:"key,omitempty"`
	Properties      map[string]string `json:"properties,omitempty"`
	ReplicatedFrom  string            `json:"replicatedFrom,omitempty"`
	RedeliveryCount uint32            `json:"redeliveryCount,omitempty"`
	cli.Payload
}

// format appends a message's line to text.
func (c *consumeRun) format(text *bytes.Buffer, message pulsar.Message) pulsar.MessageID {
	id, payload := message.ID(), message.Payload()
	if !c.json {
		text.Write(payload)
		text.WriteByte('\n')
		return id
	}
	r := consumedMessage{
		ID:    fmt.Sprintf("%d:%d:%d:%d", id.LedgerID(), id.EntryID(), id.PartitionIdx(), id.BatchIdx()),
		Topic: message.Topic(), Producer: message.ProducerName(), PublishTime: message.PublishTime().UTC().Format(time.RFC3339Nano),
		Key: message.Key(), Properties: message.Properties(),
		ReplicatedFrom: message.GetReplicatedFrom(), RedeliveryCount: message.RedeliveryCount(), Payload: cli.PayloadOf(payload),
	}
	_ = cli.EncodeJSON(text, r, "") // every field can be encoded
	return id
}

// unreadableHandler is a slog.Handler for the library, which reports the entries that it discards only in its log.
type unreadableHandler struct {
	found context.CancelCauseFunc
	id    string // of the entry, if a record's attributes name it
}

func (unreadableHandler) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn
}

func (h unreadableHandler) WithGroup(string) slog.Handler { return h }

func (h unreadableHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	type messageID interface {
		GetLedgerId() uint64
		GetEntryId() uint64
	}
	for _, attr := range attrs {
		if id, ok := attr.Value.Any().(messageID); ok {
			h.id = fmt.Sprintf("%d:%d", id.GetLedgerId(), id.GetEntryId())
		}
	}
	return h
}

func (h unreadableHandler) Handle(_ context.Context, record slog.Record) error {
	var what string
	switch text := record.Message; {
	case strings.Contains(text, "corrupted message"):
		what = "entry " + h.id + " cannot be opened"
	case strings.Contains(text, "due to decryption"):
		what = "a message is encrypted"
	case strings.Contains(text, "unexpected chunk"):
		what = "a chunked message lacks some of its chunks"
	default:
		return nil
	}
	h.found(fmt.Errorf("%s, so it was not written, and stays in the backlog. "+
		"Read it with another client, or pass over it with geminga admin topics skip", what))
	return nil
}
