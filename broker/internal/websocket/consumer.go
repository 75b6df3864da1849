package websocket

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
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
	if f := c.partitionAt(id.partition); f != nil {
		return id, f, nil
	}
	return id, nil, badInput(codeJSON, "the message id %.60q is from another topic", text)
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

// A frame up to smallFrame is read before it has room in the socket's buffer, and so even once the session has ended.
const smallFrame = 1 << 10

// receivedEntry is an entry on its way from a partitionConsumer to the socket.
type receivedEntry struct {
	source *partitionConsumer
	conn   *brokerConn
	id     entryID
	*pb.Delivery
	stored []byte
	cost   int64 // of the socket's buffer
}

type partitionConsumer struct {
	consumer   *consumer
	topic      names.Topic
	partition  int32
	addedLater bool
	atEnd      atomic.Bool
	// after is the last message that the client need not be sent again. A subscription that is not durable goes on from
	// there, since its place is lost with its broker connection.
	after atomic.Pointer[messageID]

	mu       sync.Mutex
	conn     *brokerConn     // nil while it is detached
	attached tasks.Broadcast // when conn is set
	// epoch rises whenever the owner starts again from the first unacked entry. What it sent before is dropped.
	epoch           uint64
	permitsToReturn uint32 // permits that are yet to be given back
	// failure is why unsubscribing failed.
	failure error
}

func (pc *partitionConsumer) open(bc *brokerConn) error {
	c := pc.consumer
	command := proto.CloneOf(c.subscribe)
	command.Topic = new(pc.topic.String())
	if c.Role == Reader {
		command.Subscription = new(command.GetSubscription() + randomName())
	}
	if pc.addedLater {
		command.FromEarliest = new(true)
	}
	pc.mu.Lock()
	pc.epoch++
	command.Epoch, pc.permitsToReturn = new(pc.epoch), 0
	pc.mu.Unlock()
	if after := pc.after.Load(); after != nil {
		command.Start = after.onWire()
	}
	if err := bc.call(pb.Kind_SUBSCRIBE, command, pb.Kind_SUCCESS, &pb.Request{}); err != nil {
		return err
	}
	if command.GetDurable() || command.Start != nil || command.GetFromEarliest() || !pc.topic.Persistent {
		return nil
	}
	// "Latest" would mean another place next time.
	var progress pb.LastIDReply
	err := bc.call(pb.Kind_GET_LAST_MESSAGE_ID, &pb.ClientRequest{Client: soleID, Request: soleID}, pb.Kind_GET_LAST_MESSAGE_ID_RESPONSE, &progress)
	if start := progress.GetAckedThrough(); err == nil {
		pc.after.Store(&messageID{entryID: entryID{start.GetLedger(), start.GetEntry(), pc.partition}, index: -1})
	}
	return err
}

func (pc *partitionConsumer) serve(bc *brokerConn) error {
	c := pc.consumer
	bc.send(pb.Kind_FLOW, &pb.Flow{Consumer: soleID, Permits: &c.permits}, nil)
	pc.mu.Lock()
	pc.conn = bc
	pc.attached.Notify()
	pc.mu.Unlock()

	left := make(chan struct{})
	stop := context.AfterFunc(c.ctx, func() {
		defer close(left)
		pc.leave(bc)
	})
	err := pc.receive(bc)
	if !stop() {
		<-left
	}

	pc.mu.Lock()
	defer pc.mu.Unlock()
	pc.conn, pc.failure = nil, err
	return err
}

// leave asks the owner to close the consumer, which it confirms once the acks are durable.
func (pc *partitionConsumer) leave(bc *brokerConn) {
	_ = bc.socket.SetDeadline(time.Now().Add(closeGracePeriod)) // an error means that the connection has already failed
	if errors.Is(context.Cause(pc.consumer.ctx), errUnsubscribed) {
		bc.send(pb.Kind_UNSUBSCRIBE, &pb.Unsubscribe{Consumer: soleID, Request: soleID}, nil)
	} else {
		bc.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: soleID, Request: soleID}, nil)
	}
}

// receive returns nil once the owner has confirmed leave.
func (pc *partitionConsumer) receive(bc *brokerConn) error {
	c := pc.consumer
	for {
		size, err := bc.peek()
		if err != nil {
			return err
		}
		var cost int64
		if size > smallFrame {
			cost = costOf(int64(size), 0)
			if c.buffer.acquire(c.ctx, cost, c.window.wantsMore) != nil {
				if _, err := io.CopyN(io.Discard, bc.in, int64(size)); err != nil {
					return err
				}
				continue
			}
		}
		frame, err := bc.read()
		if err == nil && frame.Kind == pb.Kind_MESSAGE {
			if err = pc.queue(bc, frame, cost); err == nil {
				continue
			}
		}
		c.buffer.adjust(-cost)
		if err != nil || frame.Kind == pb.Kind_SUCCESS {
			return err
		}
		if frame.Kind == pb.Kind_REACHED_END_OF_TOPIC {
			pc.atEnd.Store(true)
		}
	}
}

// queue takes over what has been reserved of the buffer, unless it fails.
func (pc *partitionConsumer) queue(bc *brokerConn, frame wire.Frame, reserved int64) error {
	a := receivedEntry{source: pc, conn: bc, Delivery: &pb.Delivery{}, stored: frame.Message, cost: costOfEntry(frame.Message)}
	if err := frame.Decode(a.Delivery); err != nil {
		return err
	}
	a.id = entryID{a.GetId().GetLedger(), a.GetId().GetEntry(), pc.partition}
	if c := pc.consumer; reserved > 0 {
		c.buffer.adjust(a.cost - reserved)
	} else if c.buffer.acquire(c.ctx, a.cost, c.window.wantsMore) != nil {
		return nil // the session has ended
	}
	tasks.Send(pc.consumer.ctx, pc.consumer.received, a)
	return nil
}

// stale reports whether the owner is going to send an entry again anyway.
func (a *receivedEntry) stale() bool {
	f := a.source
	f.mu.Lock()
	defer f.mu.Unlock()
	return a.conn != f.conn || a.GetEpoch() < f.epoch
}

// returnPermits gives back the permits of an entry that has been dealt with, once enough have gathered.
func (a *receivedEntry) returnPermits(messages int) {
	f := a.source
	var permits uint32
	f.mu.Lock()
	if a.conn == f.conn {
		f.permitsToReturn += uint32(messages)
		if f.permitsToReturn > f.consumer.permits/2 {
			permits, f.permitsToReturn = f.permitsToReturn, 0
		}
	}
	f.mu.Unlock()
	if permits > 0 {
		a.conn.send(pb.Kind_FLOW, &pb.Flow{Consumer: soleID, Permits: &permits}, nil)
	}
}

// isPassed reports whether a message is in the entry that the partitionConsumer started from, and not after that start.
func (pc *partitionConsumer) isPassed(id messageID) bool {
	after := pc.after.Load()
	return after != nil && after.ledger == id.ledger && after.entry == id.entry && (after.index < 0 || id.index <= after.index)
}

// isPassedWhole reports whether the partitionConsumer started after an entry, rather than before or inside it.
func (pc *partitionConsumer) isPassedWhole(id messageID) bool {
	after := pc.after.Load()
	return after != nil && after.ledger == id.ledger && after.entry == id.entry && (after.index < 0 || after.index >= after.count-1)
}

// ack waits until the partitionConsumer is attached.
func (pc *partitionConsumer) ack(ids ...*pb.ID) {
	for {
		pc.mu.Lock()
		bc, attached := pc.conn, pc.attached.Next()
		pc.mu.Unlock()
		if bc != nil {
			bc.send(pb.Kind_ACK, &pb.Ack{Consumer: soleID, Ids: ids}, nil)
			return
		}
		if !tasks.Await(pc.consumer.ctx, attached) {
			return
		}
	}
}

// redeliver has entries sent again. An owner that has lost the broker connection does that unasked.
func (pc *partitionConsumer) redeliver(ids []*pb.ID) {
	pc.mu.Lock()
	bc := pc.conn
	if bc != nil && !pc.consumer.isShared() {
		pc.epoch++
	}
	epoch := pc.epoch
	pc.mu.Unlock()
	if bc != nil {
		bc.send(pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Consumer: soleID, Ids: ids, Epoch: &epoch}, nil)
	}
}
