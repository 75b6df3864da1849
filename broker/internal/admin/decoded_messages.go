package admin

import (
	"bytes"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/errcode"
)

// An entry as JSON, with its batch taken apart. It is for people to look at, so long parts are cut short.

const (
	maxDecodedMessages = 100
	maxDecodedBytes    = 16 << 10 // of a message's key, of its properties, and of its payload
)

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

func (h *messageHandlers) decodeEntry(r *request, m topic.Message) (any, error) {
	id, err := h.ids.position(r, m.Position)
	if err != nil {
		return nil, err
	}
	header, err := batch.ReadHeader(m.Data)
	e := decodedEntry{
		ID: fmt.Sprintf("%d:%d", id.Ledger, id.Entry), Producer: string(header.Producer), PublishTime: timeOf(header.PublishTime), DeliverAt: timeOf(header.DeliverAt),
		ReplicatedFrom: string(header.ReplicatedFrom), Encrypted: header.Encrypted, Chunked: header.Chunks > 1, Count: header.Count, Messages: []decodedMessage{},
	}
	if err == nil && header.Opaque() {
		e.Messages = append(e.Messages, decodeMessage(0, &header.Message))
	} else if err == nil {
		err = e.decodeBatch(r, m.Data)
	}
	if errors.Is(err, batch.ErrUnreadable) {
		return nil, errcode.Unprocessable.Errorf("message %s: %v", e.ID, err)
	}
	return e, err
}

func (e *decodedEntry) decodeBatch(r *request, stored []byte) error {
	b, err := batch.Open(r.ctx, stored)
	if err != nil {
		return err
	}
	defer b.Close()
	for i, m := range b.Messages() {
		if len(e.Messages) == maxDecodedMessages {
			break
		}
		if !m.CompactedOut {
			e.Messages = append(e.Messages, decodeMessage(i, &m))
		}
	}
	return nil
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
