package admin

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const consoleTopicPath = gemingaV1 + "/topics/persistent/{tenant}/{namespace}/{topic}"

// messageHandlers read a topic's messages without subscribing.
type messageHandlers struct{ *services }

func (h *messageHandlers) routes() []route {
	served := h.findTopic
	return []route{
		on(ops.PeekRoute, mayConsume, with(h.peek, h.messageResponse)),
		on(ops.MessageAtRoute, mayConsume, with(h.messageAt, h.messageResponse)),
		on(ops.ExamineRoute, mayConsume, with(h.examine, h.messageResponse)),
		on(ops.MessageIDAtRoute, mayConsume, with(served, h.findMessageID)),
		on(ops.MessageIDByIndexRoute, mayConsume, with(served, h.findMessageIDByIndex)),
		on(ops.LastMessageIDRoute, mayConsume, with(served, h.lastMessageID)),
		on(ops.ScanRoute, mayConsume, with(served, h.scanEntries)),
		on(get+consoleTopicPath+"/messages", mayConsume, with(h.examine, h.decodeEntry)),
		on(get+consoleTopicPath+"/subscription/{subscription}/messages", mayConsume, with(h.peek, h.decodeEntry)),
	}
}

// peek takes the position from the path, as Pulsar does, or else from the console's query.
func (h *messageHandlers) peek(r *request) (topic.Message, error) {
	s, err := h.findSubscription(r)
	n, badPosition := r.intQueryOr("messagePosition", 1, 1)
	if text, inPath := r.pathValues["count"]; inPath {
		n, badPosition = parseInt(text, "the position", 1)
	}
	if err := cmp.Or(badPosition, err); err != nil {
		return topic.Message{}, err
	}
	if r.caller.Forwarded && r.boolQuery("idOnly") {
		return h.ops.Reader.LocateUnacked(r.ctx, r.caller, s, n)
	}
	return h.ops.Reader.Peek(r.ctx, r.caller, s, n)
}

func (h *messageHandlers) messageAt(r *request) (topic.Message, error) {
	t, err := h.findTopic(r)
	ledger, badLedger := parseInt(r.pathValues["ledger"], "the ledger", -1)
	entry, badEntry := parseInt(r.pathValues["entry"], "the entry", -1)
	if err := cmp.Or(badLedger, badEntry, err); err != nil {
		return topic.Message{}, err
	}
	at, _ := storage.Position{Ledger: ledger, Entry: entry}.SplitFailoverEpoch()
	return h.ops.Reader.MessageAt(r.ctx, r.caller, t, at)
}

func (h *messageHandlers) examine(r *request) (topic.Message, error) {
	t, err := h.findTopic(r)
	n, badPosition := r.intQueryOr("messagePosition", 1, 1)
	switch from := r.query.Get("initialPosition"); {
	case err != nil || badPosition != nil:
		return topic.Message{}, cmp.Or(badPosition, err)
	case from == "latest" || from == "":
		n = -n
	case from != "earliest":
		return topic.Message{}, errcode.Invalid.Errorf("initialPosition is earliest or latest, not %.50q", from)
	}
	return h.ops.Reader.Examine(r.ctx, r.caller, t, n)
}

func (h *messageHandlers) findMessageID(r *request, t ops.Topic) (any, error) {
	millis, err := parseInt(r.pathValues["time"], "the time in milliseconds", 0)
	if err != nil {
		return nil, err
	}
	id, err := h.ops.Reader.MessageIDAt(r.ctx, r.caller, t, millis)
	return h.clientMessageID(r, id, err)
}

func (h *messageHandlers) findMessageIDByIndex(r *request, t ops.Topic) (any, error) {
	index, err := r.intQueryOr("index", 0, math.MinInt64)
	if err != nil {
		return nil, err
	}
	id, err := h.ops.Reader.MessageIDByIndex(r.ctx, r.caller, t, index)
	return h.clientMessageID(r, id, err)
}

func (h *messageHandlers) lastMessageID(r *request, t ops.Topic) (any, error) {
	if err := t.RequireOneLog(); err != nil {
		return nil, errcode.NotFound.Wrap(err) // Pulsar looks for a log of that name
	}
	id, err := h.ops.Reader.LastMessageID(r.ctx, r.caller, t)
	return h.clientMessageID(r, id, err)
}

// scanEntries answers with a page of a topic's entries, between the indexes from and end.
func (h *messageHandlers) scanEntries(r *request, t ops.Topic) (any, error) {
	from, badFrom := parseInt(cmp.Or(r.query.Get("from"), "0"), "from", 0)
	end, badEnd := parseInt(cmp.Or(r.query.Get("end"), fmt.Sprint(int64(math.MaxInt64))), "end", 0)
	if err := cmp.Or(badFrom, badEnd); err != nil || t.Partitions > 0 {
		return jsonObject{"partitions": t.Partitions}, err
	}
	page, err := h.ops.Reader.Scan(r.ctx, r.caller, t, from, end)
	if err != nil || len(page.Entries) == 0 {
		return page, err
	}
	epochBits, err := h.clientPosition(r, storage.Position{}) // only the failover epoch is set
	for i, e := range page.Entries {
		if !(storage.Position{Ledger: e.Ledger, Entry: e.Entry}).Portable() {
			page.Entries[i].Ledger |= epochBits.Ledger
		}
	}
	return page, err
}

// encryptionKeyField is in an entry's metadata. Clients take each key as it is encoded there.
const encryptionKeyField = 13

// messageResponse answers with an entry as Pulsar does: its payload decompressed, and its metadata in headers.
// An encrypted entry or a chunk is given as it is stored. Another node gets the entry itself.
func (h *messageHandlers) messageResponse(r *request, m topic.Message) (_ any, err error) {
	m.Position, err = h.clientPosition(r, m.Position)
	if err != nil || r.caller.Forwarded {
		return m, err
	}
	var body []byte
	header, err := openEntry(r, m, func(b *batch.Batch) { body = bytes.Clone(b.Plain) })
	if err != nil {
		return nil, err
	}
	if header.Opaque() {
		body = header.Payload
	}
	headers := messageHeaders(m, &header)
	// What a producer sent must never be taken for a page of this server.
	headers.Set("Content-Type", "application/octet-stream")
	headers.Set("X-Content-Type-Options", "nosniff")
	headers.Set("Content-Length", strconv.Itoa(len(body)))
	return adminrpc.Response{Status: http.StatusOK, Header: headers, Body: body}, nil
}

// openEntry returns an entry's header. Unless the entry is opaque, it first lends its batch to read.
func openEntry(r *request, m topic.Message, read func(*batch.Batch)) (batch.Header, error) {
	header, err := batch.ReadHeader(m.Data)
	if err == nil && !header.Opaque() {
		var b *batch.Batch
		if b, err = batch.Open(r.ctx, m.Data); err == nil {
			defer b.Close()
			read(b)
		}
	}
	if errors.Is(err, batch.ErrUnreadable) {
		err = errcode.Unprocessable.Errorf("message %d:%d: %v", m.Position.Ledger, m.Position.Entry, err)
	}
	return header, err
}

// messageHeaders keeps the case that Pulsar gives the names, which not every client ignores.
func messageHeaders(m topic.Message, h *batch.Header) http.Header {
	headers := http.Header{}
	add := func(name string, present bool, value any) {
		name = "X-Pulsar-" + name
		if present {
			headers[name] = append(headers[name], headerText(fmt.Sprint(value)))
		}
	}
	addBytes := func(name string, value []byte) { add(name, len(value) > 0, base64.StdEncoding.EncodeToString(value)) }
	addTime := func(name string, millis int64) {
		add(name, millis > 0, time.UnixMilli(millis).UTC().Format("2006-01-02T15:04:05.000Z07:00"))
	}
	add("Message-ID", true, fmt.Sprintf("%d:%d", m.Position.Ledger, m.Position.Entry))
	add("PROPERTY", true, asciiJSON(maps.Collect(h.Properties())))
	add("producer-name", true, string(h.Producer))
	add("sequence-id", true, int64(h.Sequence))
	addTime("publish-time", h.PublishTime)
	addTime("event-time", h.EventTime)
	addTime("deliver-at-time", h.DeliverAt)
	add("partition-key", h.Key != nil, string(h.Key))
	add("partition-key-b64-encoded", h.KeyIsBase64, true)
	addBytes("Base64-ordering-key", h.OrderingKey)
	addBytes("Base64-schema-version-b64encoded", h.SchemaVersion)
	add("null-value", h.Null, true)
	add("replicated-from", h.ReplicatedFrom != nil, string(h.ReplicatedFrom))
	add("compression", h.Compression != batch.None, strings.ToUpper(h.Compression.String()))
	add("uncompressed-size", h.PlainSize > 0, h.PlainSize)
	// The Go client would look for the messages of a batch even in one that is encrypted.
	add("num-batch-message", h.Batched && !h.Encrypted, h.Count)
	add("batch-size", h.Batched, len(h.Payload))
	add("uuid", h.Chunks > 1, string(h.ChunkOf))
	add("num-chunks-from-msg", h.Chunks > 1, h.Chunks)
	add("chunk-id", h.Chunks > 1, h.Chunk)
	if metadata, _, err := wire.Parts(m.Data); err == nil && h.Encrypted {
		encryption := h.Encryption()
		add("Is-Encrypted", true, true)
		add("encryption-algo", encryption.Algorithm != "", encryption.Algorithm)
		addBytes("Base64-encryption-param", encryption.Param)
		wire.EachField(metadata, func(f wire.Field) {
			if f.Number == encryptionKeyField {
				addBytes("Base64-encryption-keys", f.Bytes)
			}
		})
	}
	return headers
}

var controlCharacter = regexp.MustCompile(`[[:cntrl:]]`)

// headerText writes control characters as %XX. No header may hold them, and a line break would start another.
func headerText(value string) string {
	return controlCharacter.ReplaceAllStringFunc(value, url.PathEscape)
}

// asciiJSON escapes all but printable ASCII, since clients disagree on the character set of a header.
func asciiJSON(properties map[string]string) string {
	encoded, _ := json.Marshal(properties) // strings always encode
	var out strings.Builder
	for _, unit := range utf16.Encode([]rune(string(encoded))) {
		if unit < unicode.MaxASCII {
			out.WriteByte(byte(unit))
		} else {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
}

const (
	maxDecodedMessages = 100
	maxDecodedBytes    = 16 << 10 // of a message's key, of its properties, and of its payload
)

// decodedEntry is an entry with its batch taken apart. It is for people to look at, so long parts are cut short.
type decodedEntry struct {
	ID             string    `json:"id"`
	Producer       string    `json:"producer"`
	PublishTime    time.Time `json:"publishTime"`
	DeliverAt      time.Time `json:"deliverAt,omitzero"`
	ReplicatedFrom string    `json:"replicatedFrom,omitempty"`
	// An encrypted entry, or one chunk of a message, is given as it is stored.
	Encrypted bool `json:"encrypted,omitempty"`
	Chunked   bool `json:"chunked,omitempty"`
	// Count is how many messages it holds, which may be more than are listed.
	Count    int              `json:"count"`
	Messages []decodedMessage `json:"messages"`
}

type decodedMessage struct {
	Index      int               `json:"index"`
	Key        *string           `json:"key,omitempty"`
	Properties map[string]string `json:"properties"`
	EventTime  time.Time         `json:"eventTime,omitzero"`
	Null       bool              `json:"null,omitempty"`
	Size       int               `json:"size"` // of the whole payload
	Truncated  bool              `json:"truncated,omitempty"`
	// Payload is there if it is UTF-8.
	Payload       *string `json:"payload,omitempty"`
	PayloadBase64 []byte  `json:"payloadBase64,omitempty"`
}

func (h *messageHandlers) decodeEntry(r *request, m topic.Message) (_ any, err error) {
	m.Position, err = h.clientPosition(r, m.Position)
	if err != nil {
		return nil, err
	}
	messages := []decodedMessage{}
	header, err := openEntry(r, m, func(b *batch.Batch) {
		for i, m := range b.Messages() {
			if !m.CompactedOut && len(messages) < maxDecodedMessages {
				messages = append(messages, decodeMessage(i, &m))
			}
		}
	})
	if header.Opaque() {
		messages = append(messages, decodeMessage(0, &header.Message))
	}
	return decodedEntry{
		ID: fmt.Sprintf("%d:%d", m.Position.Ledger, m.Position.Entry), Producer: string(header.Producer),
		PublishTime: timeOf(header.PublishTime), DeliverAt: timeOf(header.DeliverAt), ReplicatedFrom: string(header.ReplicatedFrom),
		Encrypted: header.Encrypted, Chunked: header.Chunks > 1, Count: header.Count, Messages: messages,
	}, err
}

// decodeMessage copies what it keeps, since the batch's memory is lent.
func decodeMessage(index int, m *batch.Message) decodedMessage {
	o := decodedMessage{Index: index, Properties: map[string]string{}, EventTime: timeOf(m.EventTime), Null: m.Null, Size: len(m.Payload)}
	if m.Key != nil {
		o.Key, o.Truncated = new(string(m.Key[:min(len(m.Key), maxDecodedBytes)])), len(m.Key) > maxDecodedBytes
	}
	room := maxDecodedBytes
	for key, value := range m.Properties() {
		room -= len(key) + len(value) + 1
		if room < 0 {
			o.Truncated = true
			break
		}
		o.Properties[key] = value
	}
	shown := m.Payload
	if len(shown) > maxDecodedBytes {
		end := maxDecodedBytes
		for end > maxDecodedBytes-utf8.UTFMax && !utf8.RuneStart(shown[end]) {
			end--
		}
		shown, o.Truncated = shown[:end], true
	}
	if utf8.Valid(shown) {
		o.Payload = new(string(shown))
	} else {
		o.PayloadBase64 = bytes.Clone(shown)
	}
	return o
}

// timeOf leaves a time that is absent zero, and keeps a producer's within the years that JSON can write.
func timeOf(millis int64) time.Time {
	if millis <= 0 {
		return time.Time{}
	}
	const endOfYear9999 = 253402300799999
	return time.UnixMilli(min(millis, endOfYear9999)).UTC()
}
