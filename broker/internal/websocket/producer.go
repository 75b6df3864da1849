package websocket

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	mathrand "math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"
	"unicode/utf16"

	"github.com/twmb/murmur3"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// maxCommand bounds a frame from a consumer, and what one from a producer has besides its payload.
	maxCommand = 64 << 10
	maxPending = 1000
)

// tickFor returns how often to look for what has lasted a period, which is zero if nothing ever has.
func tickFor(period time.Duration) time.Duration {
	return max(cmp.Or(period, time.Hour)/8, 20*time.Millisecond)
}

// producerMessage is a frame from a producer.
type producerMessage struct {
	Payload             *string           `json:"payload"`
	Properties          map[string]string `json:"properties"`
	Context             json.RawMessage   `json:"context"`
	Key                 *string           `json:"key"`
	ReplicationClusters []string          `json:"replicationClusters"`
	DisableReplication  bool              `json:"disableReplication"`
	EventTime           json.RawMessage   `json:"eventTime"`
	SequenceID          *int64            `json:"sequenceId"`
	DeliverAt           int64             `json:"deliverAt"`
	DeliverAfterMs      int64             `json:"deliverAfterMs"`
}

type receipt struct {
	Result    string          `json:"result"`
	MessageID string          `json:"messageId,omitempty"`
	ErrorMsg  string          `json:"errorMsg,omitempty"`
	Context   json.RawMessage `json:"context,omitempty"`

	cost int64
}

// producer is the endpoint that publishes. When too many messages await their receipts, it stops reading.
type producer struct {
	*session
	partitions  partitionSet[*partitionProducer]
	router      router
	compression batch.Compression
	timeout     time.Duration

	// A frame holds a slot, and its cost of the buffer, until its receipt is written.
	slots    chan struct{}
	receipts chan receipt
}

func newProducer(s *session, q *query) *producer {
	pending := q.size("maxPendingMessages")
	p := &producer{
		session: s, timeout: q.millis("sendTimeoutMillis", 30*time.Second),
		compression: batch.Compression(q.choice("compressionType", "NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY")),
		router: router{
			rotate: q.choice("messageRoutingMode", "SinglePartition", "RoundRobinPartition") == 1,
			murmur: q.choice("hashingScheme", "JavaStringHash", "Murmur3_32Hash") == 1, turn: mathrand.IntN(maxPartitions),
		},
		slots: make(chan struct{}, pending), receipts: make(chan receipt, pending),
	}
	if q.Has("encryptionKeys") {
		q.refuse("encryptionKeys", "left out, since the broker encrypts nothing for a client")
	}
	name, last := cmp.Or(q.Get("producerName"), randomName()), q.number("initialSequenceId", -1, -1, math.MaxInt64-1)
	p.partitions = partitionSet[*partitionProducer]{session: s, topic: s.Topic, build: func(topic names.Topic, _ bool) *partitionProducer {
		o := newPartitionProducer(s, topic, name)
		o.numbered, o.last = q.Has("initialSequenceId"), last
		return o
	}}
	return p
}

func randomName() string { return "websocket-" + rand.Text()[:16] }

func (p *producer) attach() error { return p.partitions.attach() }

func (p *producer) handle(frame []byte) error {
	if !tasks.Send(p.ctx, p.slots, struct{}{}) {
		return nil
	}
	var m producerMessage
	draft, err := m.parse(frame)
	r := receipt{Result: "ok", Context: m.Context, cost: costOf(int64(len(frame)), 0)}
	answer := func(id messageID, err error) {
		if err != nil {
			r.Result, r.ErrorMsg = "send-error:"+strconv.Itoa(codeOf(err)), err.Error()
		} else {
			r.MessageID = id.String()
		}
		p.receipts <- r
	}
	if err != nil {
		answer(messageID{}, err)
		return nil
	}
	draft.Compression = p.compression
	partitions := p.partitions.list()
	partitions[p.router.pick(m.Key, len(partitions))].publish(draft, m.SequenceID, answer)
	return nil
}

func (m *producerMessage) parse(frame []byte) (d batch.Draft, err error) {
	if err := json.Unmarshal(frame, m); err != nil {
		return d, badInput(codeJSON, "Failed to de-serialize from JSON: %.200s", err)
	}
	if m.Payload == nil {
		return d, badInput(codePayload, "Invalid payload encoding: there is no payload")
	}
	d = batch.Draft{Key: m.Key, Properties: m.Properties, ReplicateTo: m.ReplicationClusters, DeliverAt: max(m.DeliverAt, 0)}
	d.Payload, err = base64.StdEncoding.DecodeString(*m.Payload)
	if err != nil {
		d.Payload, err = base64.RawStdEncoding.DecodeString(*m.Payload)
		if err != nil {
			return d, badInput(codePayload, "Invalid payload encoding: %v", err)
		}
	}
	if m.DisableReplication {
		d.ReplicateTo = []string{"__local__"}
	}
	if m.DeliverAfterMs > 0 {
		d.DeliverAt = time.Now().UnixMilli() + min(m.DeliverAfterMs, math.MaxInt64/2)
	}
	if m.SequenceID != nil && (*m.SequenceID < 0 || *m.SequenceID == math.MaxInt64) {
		return d, badInput(codeJSON, "Failed to de-serialize from JSON: sequenceId is out of range")
	}
	var ok bool
	d.EventTime, ok = parseTime(m.EventTime)
	if !ok {
		return d, badInput(codePayload, "Invalid payload encoding: eventTime is neither milliseconds nor an ISO 8601 time with an offset")
	}
	return d, nil
}

func parseTime(given json.RawMessage) (millis int64, ok bool) {
	var number json.Number // which also takes one in quotes
	if given == nil || json.Unmarshal(given, &number) == nil {
		millis, err := cmp.Or(number, "0").Int64()
		return millis, err == nil && millis >= 0
	}
	var at time.Time
	err := json.Unmarshal(given, &at)
	return at.UnixMilli(), err == nil && at.UnixMilli() >= 0
}

func (p *producer) send() error {
	tick := time.NewTicker(tickFor(p.timeout))
	defer tick.Stop()
	for {
		select {
		case r := <-p.receipts:
			if err := p.reply(r); err != nil {
				return err
			}
		case now := <-tick.C:
			if p.timeout > 0 {
				p.failAll(now.Add(-p.timeout), fmt.Errorf("there was no receipt within %v, and the message may or may not be stored", p.timeout))
			}
		case <-p.ctx.Done():
			p.failAll(time.Now().Add(time.Hour), errors.New("the socket is closing, and the message may or may not be stored"))
			for len(p.receipts) > 0 && p.reply(<-p.receipts) == nil {
			}
			return nil
		}
	}
}

func (p *producer) failAll(before time.Time, why error) {
	for _, o := range p.partitions.list() {
		o.fail(before, why)
	}
}

func (p *producer) reply(r receipt) error {
	frame, err := json.Marshal(r)
	if err == nil {
		err = p.write(frame)
	}
	p.buffer.release(r.cost)
	<-p.slots
	return err
}

// router picks partitions as the Java client does, so that a key goes to the same one from either.
type router struct {
	rotate, murmur bool
	turn           int
}

func (r *router) pick(key *string, count int) int {
	var hash uint32
	switch {
	case key == nil && r.rotate:
		r.turn++
		return r.turn % count
	case key == nil:
		return r.turn % count
	case r.murmur:
		hash = murmur3.Sum32([]byte(*key))
	default:
		for _, unit := range utf16.Encode([]rune(*key)) {
			hash = 31*hash + uint32(unit)
		}
	}
	return int(hash&math.MaxInt32) % count
}

// pendingMessage is a message that has no receipt yet.
type pendingMessage struct {
	sequence uint64
	stored   []byte
	since    time.Time
	// done is called once, and must not block. It is nil after that.
	done func(messageID, error)
}

func (m *pendingMessage) complete(id messageID, err error) {
	if done := m.done; done != nil {
		m.done, m.stored = nil, nil
		done(id, err)
	}
}

// partitionProducer is a producer on one partition. After a move it sends again whatever has no receipt, in order.
type partitionProducer struct {
	session *session
	topic   names.Topic
	name    string
	wake    chan struct{}

	mu       sync.Mutex
	numbered bool // last is known
	last     int64
	limit    int
	conn     *brokerConn // nil while it is detached
	queue    []*pendingMessage
	sent     int // how many of the queue have gone out on this broker connection
}

func newPartitionProducer(s *session, topic names.Topic, name string) *partitionProducer {
	return &partitionProducer{session: s, topic: topic, name: name, wake: make(chan struct{}, 1)}
}

func (pp *partitionProducer) open(bc *brokerConn) error {
	var opened pb.ProducerOpened
	err := bc.call(pb.Kind_PRODUCER, &pb.OpenProducer{
		Topic: new(pp.topic.String()), Producer: soleID, Request: soleID, Name: &pp.name, Properties: pp.session.properties(),
	}, pb.Kind_PRODUCER_SUCCESS, &opened)
	if err != nil {
		return err
	}
	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.limit = bc.limit
	if !pp.numbered {
		pp.numbered, pp.last = true, opened.GetLastSequence()
	}
	return nil
}

// publish queues a message, under the next sequence id unless it is given one. One goroutine at a time may call it.
func (pp *partitionProducer) publish(d batch.Draft, sequence *int64, done func(messageID, error)) {
	pp.mu.Lock()
	next, limit := pp.last+1, pp.limit
	pp.mu.Unlock()
	if sequence != nil {
		next = *sequence
	}
	now := time.Now()
	d.Producer, d.Sequence, d.PublishTime = pp.name, uint64(next), now.UnixMilli()
	stored, err := d.Encode()
	// The owner would drop the broker connection for either of these, and for each time that it was sent again.
	if err == nil {
		_, err = wire.ScanMetadata(stored)
	}
	if err == nil && (len(stored) > limit+wire.FrameOverhead/2 || len(d.Payload) > limit) {
		err = fmt.Errorf("the message is larger than the limit of %d bytes", limit)
	}
	if err != nil {
		done(messageID{}, err)
		return
	}
	pp.mu.Lock()
	pp.last = max(pp.last, next)
	pp.queue = append(pp.queue, &pendingMessage{sequence: d.Sequence, stored: stored, since: now, done: done})
	pp.mu.Unlock()
	tasks.Signal(pp.wake)
}

func (pp *partitionProducer) serve(bc *brokerConn) error {
	ctx, cancel := context.WithCancel(pp.session.ctx)
	defer context.AfterFunc(ctx, bc.abort)()
	var writer sync.WaitGroup
	writer.Go(func() { pp.write(ctx, bc) })
	err := pp.readReceipts(bc)
	cancel()
	writer.Wait()

	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.sent, pp.conn = 0, nil
	pp.queue = slices.DeleteFunc(pp.queue, func(m *pendingMessage) bool { return m.done == nil })
	return err
}

func (pp *partitionProducer) write(ctx context.Context, bc *brokerConn) {
	for {
		var next pendingMessage
		pp.mu.Lock()
		pp.conn = bc
		if pp.sent < len(pp.queue) {
			next = *pp.queue[pp.sent]
			pp.sent++
		}
		pp.mu.Unlock()
		if next.stored != nil {
			bc.send(pb.Kind_SEND, &pb.Send{Producer: soleID, Sequence: &next.sequence}, next.stored)
		} else if !tasks.Await(ctx, pp.wake) {
			return
		}
	}
}

// readReceipts relies on the answers coming in the order of the sends.
func (pp *partitionProducer) readReceipts(bc *brokerConn) error {
	_, partition := pp.topic.Partition()
	for {
		frame, err := bc.read()
		switch {
		case err != nil:
		case frame.Kind == pb.Kind_SEND_RECEIPT:
			var receipt pb.Receipt
			if err = frame.Decode(&receipt); err == nil {
				at := entryID{receipt.GetId().GetLedger(), receipt.GetId().GetEntry(), int32(partition)}
				err = pp.completeFirst(receipt.GetSequence(), messageID{entryID: at, index: -1}, nil)
			}
		case frame.Kind == pb.Kind_SEND_ERROR:
			var failure pb.SendFailure
			if err = frame.Decode(&failure); err == nil {
				err = errors.New(failure.GetReason())
			}
			// Anything else is not about this message, and passes or shows when attaching again.
			if failure.GetCode() == pb.Code_NOT_ALLOWED {
				err = pp.completeFirst(failure.GetSequence(), messageID{}, err)
			}
		}
		if err != nil {
			return err
		}
	}
}

func (pp *partitionProducer) completeFirst(sequence uint64, id messageID, failure error) error {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if pp.sent == 0 || pp.queue[0].sequence != sequence {
		return fmt.Errorf("the answer for sequence id %d is out of turn", sequence)
	}
	pp.queue[0].complete(id, failure)
	pp.queue[0] = nil
	pp.queue, pp.sent = pp.queue[1:], pp.sent-1
	return nil
}

// fail gives up on the messages from before a time. One that has been sent may still be stored.
func (pp *partitionProducer) fail(before time.Time, why error) {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	count := 0
	for ; count < len(pp.queue) && pp.queue[count].since.Before(before); count++ {
		pp.queue[count].complete(messageID{}, why)
	}
	if count > pp.sent {
		pp.queue = slices.Delete(pp.queue, pp.sent, count)
	}
	// Those that were sent keep their turn for an answer, but an owner that never answers gets no more.
	if count > 0 && pp.sent > 2*maxPending && pp.conn != nil {
		pp.conn.abort()
	}
}
