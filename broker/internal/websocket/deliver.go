package websocket

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/bits-and-blooms/bitset"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// copyChunkSize is about how much of an open batch is copied out at a time, each message counting as at least minMessageCost.
	copyChunkSize  = 2 << 20
	minMessageCost = 256

	timeLayout = "2006-01-02T15:04:05.000Z07:00"
)

// message is a frame to a consumer or a reader.
type message struct {
	MessageID       string             `json:"messageId"`
	Payload         []byte             `json:"payload,omitzero"`
	Properties      map[string]string  `json:"properties"`
	PublishTime     string             `json:"publishTime"`
	RedeliveryCount uint32             `json:"redeliveryCount"`
	EventTime       string             `json:"eventTime,omitempty"`
	Key             *string            `json:"key,omitempty"`
	Encryption      *encryptionContext `json:"encryptionContext,omitempty"`
	*unopened

	id        messageID
	eventTime int64
}

// encryptionContext is what a client needs to open an encrypted entry, which it is sent whole.
type encryptionContext struct {
	Keys      map[string]encryptionKey `json:"keys"`
	Param     []byte                   `json:"param"`
	Algorithm string                   `json:"algorithm,omitempty"`
	payloadFormat

	encryption batch.Encryption
}

// payloadFormat describes a payload that is passed on as it is stored.
type payloadFormat struct {
	Codec     string `json:"compressionType"`
	PlainSize uint64 `json:"uncompressedMessageSize"`
	BatchSize int    `json:"batchSize,omitempty"`

	compression batch.Compression
}

func formatOf(h *batch.Header) payloadFormat {
	f := payloadFormat{Codec: h.Compression.String(), PlainSize: h.PlainSize, compression: h.Compression}
	if h.Batched {
		f.BatchSize = h.Count
	}
	return f
}

// asGiven has a draft stored with the payload as it is.
func (f payloadFormat) asGiven(e batch.Encryption) *batch.EncryptedPayload {
	return &batch.EncryptedPayload{Encryption: e, PlainSize: int(f.PlainSize), Count: f.BatchSize}
}

type encryptionKey struct {
	Value    []byte            `json:"keyValue"`
	Metadata map[string]string `json:"metadata"`
}

func (c *consumer) send() error {
	if c.Role == Consumer {
		c.spawn(c.redeliverInTime)
	}
	for {
		select {
		case a := <-c.received:
			err := c.deliver(&a)
			c.assembling.Store(int64(c.chunks.size()))
			c.chargeState()
			c.buffer.release(a.cost)
			if err != nil {
				return err
			}
		case <-c.ctx.Done():
			return nil
		}
	}
}

// deliver sends the client what it has not acked of an entry.
func (c *consumer) deliver(a *receivedEntry) error {
	h, err := batch.ReadHeader(a.stored)
	if err != nil {
		h = batch.Header{Count: 1, Message: batch.Message{Payload: a.stored}}
	}
	defer a.returnPermits(a.permitsUsed(h.Count))
	if a.stale() {
		return nil
	}
	var earlier []*pb.ID
	if h.Chunks > 1 {
		a.stored, earlier, err = c.chunks.add(a, &h)
		if a.stored == nil && !errors.Is(err, errChunksMissing) {
			return err
		}
	}
	for next := 0; next < h.Count; {
		var messages []message
		if err == nil {
			messages, next, err = c.open(a, next)
		}
		if errors.Is(err, batch.ErrUnreadable) || errors.Is(err, errChunksMissing) {
			messages, next = c.describeUnopened(a, &h, err), h.Count
		} else if err != nil {
			return err
		}
		for i := range messages {
			if sent, err := c.deliverOne(a, &messages[i], earlier); !sent {
				return err
			}
		}
	}
	if c.Role == Reader {
		a.conn.send(pb.Kind_ACK, &pb.Ack{Consumer: soleID, Cumulative: new(true), Ids: []*pb.ID{a.id.onWire()}}, nil)
	}
	return nil
}

// deliverOne reports false if the rest of the entry is not to be sent either.
func (c *consumer) deliverOne(a *receivedEntry, m *message, earlierChunks []*pb.ID) (bool, error) {
	if c.deadLetters.takes(m) {
		if err := c.deadLetters.publish(a.source.topic, m); err != nil {
			return false, fmt.Errorf("dead letter topic: %w", err)
		}
		a.source.ack(append(earlierChunks, m.id.ackID())...)
		return true, nil
	}
	if !c.window.await(c.ctx, m.id) || a.stale() {
		return false, nil
	}
	frame, err := json.Marshal(m)
	if err != nil {
		return false, err
	}
	if c.Role == Reader {
		earlierChunks = nil
		a.source.after.Store(new(m.id))
	}
	c.window.sent(m.id, earlierChunks, time.Now())
	err = c.write(frame)
	return err == nil, err
}

// permitsUsed returns how many permits the owner took for an entry of so many messages.
func (a *receivedEntry) permitsUsed(count int) int {
	if len(a.Remaining) == 0 {
		return count
	}
	return min(count, int(bitset.From(a.Remaining).Count()))
}

func (a *receivedEntry) isAcked(index int) bool {
	return len(a.Remaining) > 0 && !bitset.From(a.Remaining).Test(uint(index))
}

// open copies out a portion of an entry's messages, from a batch index on, and
// returns where to go on. A batch is not kept open while a client is waited for,
// since the whole node shares the budget for that.
func (c *consumer) open(a *receivedEntry, from int) (messages []message, next int, err error) {
	b, err := batch.Open(c.ctx, a.stored)
	if errors.Is(err, batch.ErrOpaque) {
		h, err := batch.ReadHeader(a.stored)
		m := a.describe(&h, &h.Message, messageID{entryID: a.id, index: -1})
		m.Encryption = describeEncryption(&h)
		if a.source.isPassed(m.id) {
			return nil, h.Count, err
		}
		return []message{m}, h.Count, err
	} else if err != nil {
		return nil, 0, err
	}
	defer b.Close()
	size := 0
	for i, single := range b.Messages() {
		id := messageID{entryID: a.id, index: -1}
		if b.Batched {
			id.index, id.count = int32(i), int32(b.Count)
		}
		if i < from || single.CompactedOut || a.isAcked(i) || a.source.isPassed(id) {
			continue
		}
		if size >= copyChunkSize {
			return messages, i, nil
		}
		m := a.describe(&b.Header, &single, id)
		messages, size = append(messages, m), size+minMessageCost+single.Size()
	}
	return messages, b.Count, nil
}

func (a *receivedEntry) describe(h *batch.Header, single *batch.Message, id messageID) message {
	m := message{
		MessageID: id.String(), Payload: append([]byte{}, single.Payload...), Properties: maps.Collect(single.Properties()),
		PublishTime: formatTime(h.PublishTime), RedeliveryCount: a.GetRedeliveries(), id: id, eventTime: single.EventTime,
	}
	if single.EventTime != 0 {
		m.EventTime = formatTime(single.EventTime)
	}
	if single.Key != nil {
		m.Key = new(string(single.Key))
	}
	return m
}

func formatTime(millis int64) string { return time.UnixMilli(millis).UTC().Format(timeLayout) }

func describeEncryption(h *batch.Header) *encryptionContext {
	e := h.Encryption()
	described := &encryptionContext{
		Keys: map[string]encryptionKey{}, Param: bytes.Clone(e.Param), Algorithm: e.Algorithm,
		payloadFormat: formatOf(h), encryption: e,
	}
	for _, key := range e.Keys {
		described.Keys[key.Name] = encryptionKey{key.Value, key.Metadata}
	}
	return described
}

// unopened stands in a frame for the payload of an entry that the socket cannot open. The application
// acks it or nacks it as it does any message, so only the application can give it up.
type unopened struct {
	Error string `json:"error"`
	// Stored is the payload as it was published, unless the entry is a chunk.
	Stored []byte `json:"storedPayload,omitzero"`
	payloadFormat
}

// describeUnopened returns the one message that stands for a whole entry, unless a reader started after it.
func (c *consumer) describeUnopened(a *receivedEntry, h *batch.Header, why error) []message {
	id := messageID{entryID: a.id, index: -1}
	if a.source.isPassedWhole(id) {
		return nil
	}
	c.Logger.Warn("a WebSocket is sent an entry that cannot be opened", "topic", a.source.topic.String(), "id", fmt.Sprintf("%d:%d", a.id.ledger, a.id.entry), "error", why)
	if joined, err := batch.ReadHeader(a.stored); err == nil {
		h = &joined
	}
	m := a.describe(h, &h.Message, id)
	m.unopened = &unopened{Error: why.Error(), payloadFormat: formatOf(h)}
	if a.stored != nil {
		m.Stored = m.Payload
	}
	m.Payload = nil
	return []message{m}
}

const (
	// maxAssembling bounds the messages whose chunks a socket holds, and maxChunks those of one message.
	maxAssembling = 100
	maxChunks     = 10_000
)

var errChunksMissing = errors.New("the socket has not been sent all chunks of the message, or has had no room to keep them")

// assembler joins the chunks of messages, in at most batch.MaxSize bytes.
type assembler struct {
	open []*assembly // oldest first
}

type assembly struct {
	source  *partitionConsumer
	of      string
	payload []byte
	next    int // the chunk that is due
	ids     []*pb.ID
}

// add returns a message's entry, and the ids of its earlier chunks, once it is given the last.
// If it lacks an earlier one by then, the error is errChunksMissing.
func (s *assembler) add(a *receivedEntry, h *batch.Header) (stored []byte, earlier []*pb.ID, err error) {
	of := string(h.Producer) + "/" + string(h.ChunkOf)
	i := slices.IndexFunc(s.open, func(m *assembly) bool { return m.source == a.source && m.of == of })
	if i < 0 {
		i, s.open = len(s.open), append(s.open, &assembly{source: a.source, of: of})
	}
	m := s.open[i]
	if h.Chunk == 0 {
		// The owner or the producer has started again. What the producer repeats is acked with the rest.
		m.payload, m.next = nil, 0
	}
	last := h.Chunk >= h.Chunks-1
	if !last {
		m.ids = append(m.ids, a.id.onWire())
	}
	if h.Chunk == m.next {
		m.payload, m.next = append(m.payload, h.Payload...), m.next+1
	}
	if len(m.payload) > batch.MaxSize || len(m.ids) > maxChunks {
		return nil, nil, fmt.Errorf("a chunked message is over %d bytes or %d chunks, which is the most for a WebSocket", batch.MaxSize, maxChunks)
	}
	if last {
		s.open = slices.Delete(s.open, i, i+1)
		if m.next != h.Chunks {
			return nil, m.ids, errChunksMissing
		}
		return h.Unchunk(m.payload), m.ids, nil
	}
	// The oldest give up their bytes first, and keep the ids that an ack of theirs needs.
	for _, oldest := range s.open {
		if s.size() <= batch.MaxSize {
			break
		}
		oldest.payload, oldest.next = nil, 0
	}
	for len(s.open) > maxAssembling || s.size() > batch.MaxSize {
		s.open = slices.Delete(s.open, 0, 1)
	}
	return nil, nil, nil
}

func (s *assembler) size() (bytes int) {
	for _, m := range s.open {
		bytes += len(m.payload) + len(m.of)
	}
	return bytes
}

// deadLetters moves the messages that have been sent again too often to a topic of their own.
type deadLetters struct {
	maxRedeliveries uint32
	partitions      partitionSet[*partitionProducer] // attached when first needed
	router          router
}

// newDeadLetters returns nil unless the query asks for them.
func newDeadLetters(s *session, q *query) *deadLetters {
	most := q.number("maxRedeliverCount", 0, 0, math.MaxInt32)
	if most == 0 {
		return nil
	}
	topic, err := names.ParseTopic(cmp.Or(q.Get("deadLetterTopic"), s.Topic.String()+"-"+s.Subscription+"-DLQ"))
	if err != nil {
		q.refuse("deadLetterTopic", "the name of a topic")
	}
	name := randomName()
	return &deadLetters{maxRedeliveries: uint32(most), partitions: partitionSet[*partitionProducer]{
		session: s, topic: topic,
		build: func(topic names.Topic, _ bool) *partitionProducer { return newPartitionProducer(s, topic, name) },
	}}
}

func (d *deadLetters) takes(m *message) bool {
	// The chunks of a message that could not be joined are not at hand.
	return d != nil && m.RedeliveryCount > d.maxRedeliveries && (m.unopened == nil || m.Stored != nil)
}

// publish returns once the message is stored.
func (d *deadLetters) publish(from names.Topic, m *message) error {
	s := d.partitions.session
	if len(d.partitions.list()) == 0 {
		if err := d.partitions.attach(); err != nil {
			return err
		}
	}
	m.Properties["REAL_TOPIC"], m.Properties["REAL_SUBSCRIPTION"] = from.String(), s.Subscription
	m.Properties["ORIGIN_MESSAGE_ID"] = fmt.Sprintf("%d:%d:%d", m.id.ledger, m.id.entry, m.id.partition)
	draft := batch.Draft{Key: m.Key, Properties: m.Properties, EventTime: m.eventTime, Payload: m.Payload}
	if e := m.Encryption; e != nil {
		draft.Compression, draft.Encrypted = e.compression, e.asGiven(e.encryption)
	}
	if u := m.unopened; u != nil {
		draft.Payload, draft.Compression, draft.Encrypted = u.Stored, u.compression, u.asGiven(batch.Encryption{})
	}
	partitions, stored := d.partitions.list(), make(chan error, 1)
	partitions[d.router.pick(m.Key, len(partitions))].publish(draft, nil, func(_ messageID, err error) { stored <- err })
	return tasks.AwaitOutcome(s.ctx, stored)
}
