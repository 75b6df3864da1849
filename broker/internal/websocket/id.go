package websocket

import (
	"encoding/base64"
	"strings"

	"github.com/bits-and-blooms/bitset"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// entryID names an entry of a topic. Its partition is -1 unless the topic is partitioned, or is a partition.
type entryID struct {
	ledger, entry int64
	partition     int32
}

// messageID says all that is needed to ack a message, so any socket of its subscription can.
type messageID struct {
	entryID
	index, count int32 // in its batch; -1 and 0 if it is in none
}

// String returns the id as a Pulsar client would serialise it, in base64.
func (id messageID) String() string {
	var encoded []byte
	add := func(field protowire.Number, value int64, present bool) {
		if present {
			encoded = protowire.AppendVarint(protowire.AppendTag(encoded, field, protowire.VarintType), uint64(value))
		}
	}
	add(1, id.ledger, true)
	add(2, id.entry, true)
	add(3, int64(id.partition), id.partition >= 0)
	add(4, int64(id.index), id.index >= 0)
	add(6, int64(id.count), id.index >= 0)
	return base64.StdEncoding.EncodeToString(encoded)
}

func parseID(text string) (id messageID, ok bool) {
	// In a query, a plus that was not escaped arrives as a space.
	encoded, err := base64.StdEncoding.DecodeString(strings.ReplaceAll(text, " ", "+"))
	id.partition, id.index = -1, -1
	var hasLedger, hasEntry bool
	ok = wire.EachField(encoded, func(f wire.Field) {
		switch f.Number {
		case 1:
			id.ledger, hasLedger = int64(f.Value), true
		case 2:
			id.entry, hasEntry = int64(f.Value), true
		case 3:
			id.partition = int32(f.Value)
		case 4:
			id.index = int32(f.Value)
		case 6:
			id.count = int32(f.Value)
		}
	})
	return id, ok && err == nil && hasLedger && hasEntry && id.index >= -1 && id.count <= wire.MaxBatch
}

func (id entryID) onWire() *pb.ID { return &pb.ID{Ledger: &id.ledger, Entry: &id.entry} }

// ackID returns the id that acks this message, and no other of its batch. The index must be below the count.
func (id messageID) ackID() *pb.ID {
	ack := id.onWire()
	if id.index >= 0 && id.count > 1 {
		ack.Remaining = bitset.New(uint(id.count)).SetAll().Clear(uint(id.index)).Words()
	}
	return ack
}
