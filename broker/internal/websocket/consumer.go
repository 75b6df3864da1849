package websocket

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// consumer is the endpoint of consumers and readers.
type consumer struct {
	*session
	subscribe  *pb.Subscribe // common to all partitions
	start      *messageID    // of a reader, unless that is one end of the topic
	partitions partitionSet[*partitionConsumer]
	permits    uint32 // for each partition

	received chan receivedEntry
	window   *flowWindow
	// assembling is the size of the chunks that are held.
	assembling atomic.Int64

	// Only send uses these.
	chunks      assembler
	deadLetters *deadLetters // nil unless asked for
}

func newConsumer(s *session, q *query) *consumer {
	size := q.size("receiverQueueSize")
	c := &consumer{
		session: s, permits: uint32(size), received: make(chan receivedEntry, size),
		window:    newFlowWindow(size),
		subscribe: &pb.Subscribe{Consumer: soleID, Request: soleID, Compacted: new(q.flag("readCompacted")), Properties: s.properties()},
	}
	if s.Role == Reader {
		c.asReader(q)
	} else {
		c.asConsumer(q)
	}
	c.partitions = partitionSet[*partitionConsumer]{session: s, topic: s.Topic, build: func(topic names.Topic, late bool) *partitionConsumer {
		_, partition := topic.Partition()
		pc := &partitionConsumer{consumer: c, topic: topic, partition: int32(partition), addedLater: late}
		pc.after.Store(c.start)
		return pc
	}}
	return c
}

func (c *consumer) asReader(q *query) {
	command := c.subscribe
	command.Name, command.Durable, command.Subscription = new(cmp.Or(q.Get("readerName"), randomName())), new(false), new("")
	c.window.pull, c.window.permits = true, int64(c.window.size)
	if prefix := q.Get("subscriptionRolePrefix"); prefix != "" {
		command.Subscription = new(prefix + "-")
	}
	switch start := q.Get("messageId"); start {
	case "", "latest":
	case "earliest":
		command.FromEarliest = new(true)
	default:
		id, ok := parseID(start)
		c.start = &id
		if !ok {
			q.refuse("messageId", "earliest, latest or a message id")
		}
	}
}

func (c *consumer) asConsumer(q *query) {
	command := c.subscribe
	command.Subscription, command.Name = &c.Subscription, new(cmp.Or(q.Get("consumerName"), randomName()))
	command.Mode = pb.Subscribe_Mode(q.choice("subscriptionType", "Exclusive", "Shared", "Failover", "Key_Shared")).Enum()
	command.Durable = new(q.choice("subscriptionMode", "Durable", "NonDurable") == 0)
	command.FromEarliest = new(q.choice("subscriptionInitialPosition", "Latest", "Earliest") == 1)
	command.Priority = new(int32(q.number("priorityLevel", 0, 0, math.MaxInt32)))
	if q.flag("replicateSubscriptionState") {
		command.Replicated = new(true)
	}
	c.window.pull = q.flag("pullMode")
	c.window.ackTimeout, c.window.nackDelay = q.millis("ackTimeoutMillis", 0), q.millis("negativeAckRedeliveryDelay", time.Minute)
	c.deadLetters = newDeadLetters(c.session, q)
}

// isShared reports whether entries can be sent again one by one. Otherwise, all that are not acked are.
func (c *consumer) isShared() bool {
	return c.subscribe.GetMode() == pb.Subscribe_SHARED || c.subscribe.GetMode() == pb.Subscribe_KEY_SHARED
}

func (c *consumer) attach() error {
	count, err := c.partitions.count()
	if err != nil {
		return err
	}
	if count > 0 && c.start != nil {
		return badInput(0, "%s is partitioned: read it from earliest or latest, or read the partition that the id is from", c.Topic)
	}
	c.permits = max(1, c.permits/uint32(max(count, 1)))
	return c.partitions.attachCounted(count)
}

// command is a frame from a consumer or a reader. With no type, it is an ack.
type command struct {
	Type           string `json:"type"`
	MessageID      string `json:"messageId"`
	PermitMessages *int64 `json:"permitMessages"`
}

func (c *consumer) chargeState() { c.buffer.setStateBytes(c.assembling.Load() + c.window.footprint()) }

func (c *consumer) handle(frame []byte) error {
	defer c.chargeState()
	var m command
	if err := json.Unmarshal(frame, &m); err != nil {
		return badInput(codeJSON, "Failed to de-serialize from JSON: %v", err)
	}
	switch {
	case m.Type == "isEndOfTopic":
		atEnd := !slices.ContainsFunc(c.partitions.list(), func(f *partitionConsumer) bool { return !f.atEnd.Load() })
		return c.write(fmt.Appendf(nil, `{"endOfTopic":%t}`, atEnd))
	case c.Role == Reader:
		// It has no place to keep, so as in Pulsar any other frame makes room for one more message.
		c.window.permit(1)
	case m.Type == "permit":
		if m.PermitMessages == nil || *m.PermitMessages < 0 {
			return badInput(codeJSON, "a permit needs permitMessages, a number that is not negative")
		}
		if c.window.pull {
			c.window.permit(*m.PermitMessages)
		}
	case m.Type == "unsubscribe":
		return errUnsubscribed
	case m.Type == "negativeAcknowledge":
		id, _, err := c.find(m.MessageID)
		if err != nil {
			return err
		}
		c.window.nacked(id, time.Now())
	case m.MessageID != "":
		id, f, err := c.find(m.MessageID)
		if err != nil {
			return err
		}
		f.ack(append(c.window.acked(id), id.ackID())...)
	default:
		return badInput(codeJSON, "the command has no messageId, and no type that is known")
	}
	return nil
}

func (c *consumer) find(text string) (messageID, *partitionConsumer, error) {
	id, ok := parseID(text)
	if !ok || id.index >= id.count {
		return id, nil, badInput(codeJSON, "%.60q is not the id of a message that was delivered", text)
	}
	f := c.partitionAt(id.partition)
	if f == nil {
		return id, nil, badInput(codeJSON, "the message id %.60q is from another topic", text)
	}
	return id, f, nil
}

func (c *consumer) partitionAt(partition int32) *partitionConsumer {
	partitions := c.partitions.begun()
	if i := slices.IndexFunc(partitions, func(f *partitionConsumer) bool { return f.partition == partition }); i >= 0 {
		return partitions[i]
	}
	return nil
}

// redeliverInTime asks again for the messages that were nacked, or not acked in time.
func (c *consumer) redeliverInTime() error {
	w := c.window
	for tasks.Sleep(c.ctx, min(tickFor(max(w.nackDelay, 1)), tickFor(w.ackTimeout))) {
		for partition, ids := range w.overdue(time.Now()) {
			if f := c.partitionAt(partition); f != nil {
				f.redeliver(ids)
			}
		}
		c.chargeState()
	}
	return nil
}

// outcome returns what to tell the client of a session that has ended.
func (c *consumer) outcome(cause error) error {
	if errors.Is(cause, errUnsubscribed) {
		for _, f := range c.partitions.list() {
			if f.failure != nil {
				return fmt.Errorf("cannot unsubscribe: %v", f.failure)
			}
		}
	}
	return cause
}

// maxTracked bounds the messages that a socket remembers. Beyond it, delivery waits.
const maxTracked = 100_000

// flowWindow decides when a client may be sent another message, and when one is to be sent again.
//
// In push mode a client has at most size messages that it has not answered. In
// pull mode it asks for messages, and may ack them through any socket.
type flowWindow struct {
	size                  int
	pull                  bool
	ackTimeout, nackDelay time.Duration
	wake                  chan struct{}

	mu      sync.Mutex
	permits int64
	// unacked has when each was sent. In pull mode it is kept only for the sake of ackTimeout.
	unacked map[messageID]time.Time
	// nacks has when each entry was nacked.
	nacks map[entryID]time.Time
	// chunks has the earlier chunks of messages, which go by the id of their last.
	chunks map[entryID][]*pb.ID
}

func newFlowWindow(size int) *flowWindow {
	return &flowWindow{
		size: size, wake: make(chan struct{}, 1),
		unacked: map[messageID]time.Time{}, nacks: map[entryID]time.Time{}, chunks: map[entryID][]*pb.ID{},
	}
}

func (w *flowWindow) permit(count int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.permits += min(count, math.MaxInt32)
	tasks.Signal(w.wake)
}

// await returns true once there is room for a message. One that the client has already takes no more.
func (w *flowWindow) await(ctx context.Context, id messageID) bool {
	for !w.hasRoom(id) {
		if !tasks.Await(ctx, w.wake) {
			return false
		}
	}
	return ctx.Err() == nil
}

// wantsMore reports whether there is room for a message that the client does not have.
func (w *flowWindow) wantsMore() bool { return w.hasRoom(messageID{}) }

func (w *flowWindow) hasRoom(id messageID) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.unacked)+len(w.nacks) >= maxTracked {
		return false
	}
	if w.pull {
		return w.permits > 0
	}
	_, again := w.unacked[id]
	return again || len(w.unacked) < w.size
}

func (w *flowWindow) sent(id messageID, earlierChunks []*pb.ID, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pull {
		w.permits--
	}
	if !w.pull || w.ackTimeout > 0 {
		w.unacked[id] = now
	}
	if earlierChunks != nil && len(w.chunks) < maxPending {
		w.chunks[id.entryID] = earlierChunks
	}
}

// acked returns the other entries that are to be acked with a message.
func (w *flowWindow) acked(id messageID) []*pb.ID {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unacked, id)
	tasks.Signal(w.wake)
	return w.takeChunks(id.entryID)
}

func (w *flowWindow) takeChunks(id entryID) []*pb.ID {
	earlier := w.chunks[id]
	delete(w.chunks, id)
	return earlier
}

func (w *flowWindow) nacked(id messageID, now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unacked, id)
	// Only ids that were never sent could take it that far beyond the bound.
	if _, waiting := w.nacks[id.entryID]; !waiting && len(w.nacks) < 2*maxTracked {
		w.nacks[id.entryID] = now
	}
	tasks.Signal(w.wake)
}

// overdue forgets the entries that are to be sent again by now, and returns them by partition.
func (w *flowWindow) overdue(now time.Time) map[int32][]*pb.ID {
	w.mu.Lock()
	defer w.mu.Unlock()
	due := map[entryID]bool{}
	for id, since := range w.nacks {
		if now.Sub(since) >= w.nackDelay {
			due[id] = true
			delete(w.nacks, id)
		}
	}
	if w.ackTimeout > 0 {
		for id, since := range w.unacked {
			if now.Sub(since) >= w.ackTimeout {
				due[id.entryID] = true
				delete(w.unacked, id)
			}
		}
	}
	byPartition := map[int32][]*pb.ID{}
	for id := range due {
		byPartition[id.partition] = append(append(byPartition[id.partition], w.takeChunks(id)...), id.onWire())
		tasks.Signal(w.wake)
	}
	return byPartition
}

// footprint returns about how many bytes of memory the window takes.
func (w *flowWindow) footprint() int64 {
	const idCost = 96
	w.mu.Lock()
	defer w.mu.Unlock()
	return idCost * int64(len(w.unacked)+len(w.nacks)+len(w.chunks))
}
