package websocket

import (
	"bytes"
	"maps"
	"math/bits"
	"testing"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/wire"
)

// What a socket publishes is a message that the owner takes, and that reads as it was given.
func FuzzPublication(f *testing.F) {
	f.Add([]byte(`{"payload":"aGk=","properties":{"a":"b"},"key":"k","context":[1],"replicationClusters":["eu"],"sequenceId":3,"deliverAfterMs":9}`))
	f.Add([]byte(`{"payload":"aGk","eventTime":"2026-01-02T03:04:05+01:00","disableReplication":true,"deliverAt":5}`))
	f.Add([]byte(`{"payload":"","eventTime":"12"}`))
	f.Fuzz(func(t *testing.T, frame []byte) {
		draft, ok := fuzztest.Decode(t, frame, func(frame []byte) (batch.Draft, error) { return new(publication).parse(frame) })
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
		for _, word := range id.acking().Remaining {
			left += bits.OnesCount64(word)
		}
		if id.index >= 0 && left != int(id.count)-1 {
			t.Fatalf("%+v leaves %d messages", id, left)
		}
	})
}
