package websocket

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"math/bits"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/wire"
)

// What a socket publishes is a message that the owner takes, and that reads as it was given.
func FuzzPublication(f *testing.F) {
	f.Add([]byte(`{"payload":"aGk=","properties":{"a":"b"},"key":"k","context":[1],"replicationClusters":["eu"],"sequenceId":3,"deliverAfterMs":9}`))
	f.Add([]byte(`{"payload":"aGk","eventTime":"2026-01-02T03:04:05+01:00","disableReplication":true,"deliverAt":5}`))
	f.Add([]byte(`{"payload":"","eventTime":"12"}`))
	f.Fuzz(func(t *testing.T, frame []byte) {
		draft, ok := fuzztest.Decode(t, frame, func(frame []byte) (batch.Draft, error) { return new(producerMessage).parse(frame) })
		if !ok {
			return
		}
		stored, err := draft.Encode()
		if err == nil {
			_, err = wire.ScanMetadata(stored)
		}
		h, _ := batch.ReadHeader(stored)
		if err != nil || !bytes.Equal(h.Payload, draft.Payload) || !maps.Equal(maps.Collect(h.Properties()), draft.Properties) || h.EventTime < 0 || h.DeliverAt < 0 {
			t.Fatalf("%+v is stored as %+v, %v", draft, h, err)
		}
	})
}

// An id acks its own message and no other.
func FuzzMessageID(f *testing.F) {
	f.Add(messageID{entryID{1, 2, -1}, -1, 0}.String())
	f.Add(messageID{entryID{1, 2, 3}, 64, 65}.String())
	f.Fuzz(func(t *testing.T, text string) {
		id, ok := parseID(text)
		if !ok || id.index >= id.count {
			return
		}
		if again, ok := parseID(id.String()); !ok || again.ledger != id.ledger || again.entry != id.entry || again.index != id.index {
			t.Fatalf("%+v is written as %+v", id, again)
		}
		left := 0
		for _, word := range id.ackID().Remaining {
			left += bits.OnesCount64(word)
		}
		if id.index >= 0 && left != int(id.count)-1 {
			t.Fatalf("%+v leaves %d messages", id, left)
		}
	})
}

// A frame is refused as the client's fault and changes nothing, or else settles no message but the one that it names.
func FuzzCommand(f *testing.F) {
	held := messageID{entryID{1, 2, -1}, 3, 5}
	f.Add([]byte(`{"messageId":"`+held.String()+`"}`), false)
	f.Add([]byte(`{"type":"negativeAcknowledge","messageId":"`+held.String()+`"}`), false)
	f.Add([]byte(`{"messageId":"`+messageID{entryID{1, 2, 7}, -1, 0}.String()+`"}`), false)
	f.Add([]byte(`{"type":"permit","permitMessages":9223372036854775807}`), false)
	f.Add([]byte(`{"type":"permit","permitMessages":-1}`), false)
	f.Add([]byte(`{"type":"unsubscribe"}`), false)
	f.Add([]byte(`{}`), true)
	f.Fuzz(func(t *testing.T, frame []byte, reader bool) {
		var m command
		if json.Unmarshal(frame, &m) == nil && m.Type == "isEndOfTopic" {
			return // its answer needs a socket
		}
		ctx, end := context.WithCancel(t.Context())
		end() // so that an ack waits for no broker connection
		c := &consumer{session: &session{ctx: ctx, Request: Request{Role: Consumer}, buffer: newBuffer(memory.Shares{}, "")}, window: newFlowWindow(1)}
		if reader {
			c.Role = Reader
		}
		w := c.window
		c.partitions.all, w.pull, w.unacked[held] = []*partitionConsumer{{consumer: c, partition: -1}}, true, time.Now()

		var err error
		fuzztest.CheckAllocations(t, len(frame), func() { err = c.handle(frame) })
		named, _ := parseID(m.MessageID)
		if settled := len(w.unacked) == 0; w.permits < 0 || settled && named != held || err != nil && (settled || w.permits > 0 || len(w.nacks) > 0) {
			t.Fatalf("with error %v it leaves %d permits, %v unanswered and %v turned down", err, w.permits, w.unacked, w.nacks)
		}
		if err != nil && !errors.Is(err, errUnsubscribed) && codeOf(err) != codeJSON {
			t.Fatalf("it is refused with %v", err)
		}
	})
}
