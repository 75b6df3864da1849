package batch

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire"
)

// compactedOutMessage keeps the batch index of a message that is compacted out. It has no key and a null value.
var compactedOutMessage = append([]byte{0, 0, 0, 6}, encoder(nil).number(singleSize, 0).number(singleCompactedOut, 1).number(singleNull, 1)...)

// Retain returns a batch as it is stored, with placeholders for the messages that
// keep turns down. The others keep their batch indexes, and the entry its metadata and codec.
func (b *Batch) Retain(keep func(index int) bool) ([]byte, error) {
	plain := make([]byte, 0, len(b.Plain))
	for i, m := range b.Messages() {
		if keep(i) {
			plain = append(plain, m.framed...)
		} else {
			plain = append(plain, compactedOutMessage...)
		}
	}
	return b.repack(without(b.metadata, entryPlainSize), plain)
}

// repack returns an entry with the batch's codec, and other metadata and messages.
func (b *Batch) repack(metadata encoder, plain []byte) ([]byte, error) {
	if !b.Batched {
		return nil, unreadable("it is not a batch")
	}
	payload, err := b.Compression.compress(plain)
	if err != nil {
		return nil, err
	}
	return wire.FromParts(metadata.number(entryPlainSize, uint64(len(plain))), payload), nil
}

// Unchunk returns the entry that a message would have been, had it not been cut
// up. h is that of any of its chunks, and payload is theirs, joined.
func (h *Header) Unchunk(payload []byte) []byte {
	return wire.FromParts(without(h.metadata, entryChunks, entryChunk, entryChunkOf), payload)
}

// Draft is a message to be published alone, for a client that does not speak the binary protocol.
type Draft struct {
	Producer                          string
	Sequence                          uint64
	PublishTime, EventTime, DeliverAt int64 // milliseconds; the last two may be zero
	Key                               *string
	Properties                        map[string]string
	ReplicateTo                       []string
	Payload                           []byte
	Compression                       Compression

	// Encrypted, if set, says that the client has itself compressed and encrypted the payload.
	Encrypted *EncryptedPayload
}

// EncryptedPayload describes a payload that is stored as it is given.
type EncryptedPayload struct {
	Encryption
	PlainSize int
	// Count, unless zero, makes the payload a batch of that many.
	Count int
}

// Encode returns the message as a producer would have sent it.
func (d *Draft) Encode() (stored []byte, err error) {
	m := encoder(nil).text(entryProducer, d.Producer).number(entrySequence, d.Sequence).number(entryPublishTime, uint64(d.PublishTime))
	m = m.pairs(entryProperty, d.Properties)
	if d.Key != nil {
		m = m.text(entryKey, *d.Key)
	}
	for _, region := range d.ReplicateTo {
		m = m.text(entryReplicateTo, region)
	}
	if d.EventTime != 0 {
		m = m.number(entryEventTime, uint64(d.EventTime))
	}
	if d.DeliverAt != 0 {
		m = m.number(entryDeliverAt, uint64(d.DeliverAt))
	}

	payload, size, codec := d.Payload, len(d.Payload), d.Compression
	switch {
	case d.Encrypted != nil:
		m, size = d.Encrypted.appendTo(m), d.Encrypted.PlainSize
	case size == 0:
		m, codec = m.number(entryNull, 1), None // the Go client drops an empty message that is not null
	default:
		if payload, err = codec.compress(payload); err != nil {
			return nil, err
		}
	}
	if codec != None {
		m = m.number(entryCompression, uint64(codec))
	}
	return wire.FromParts(m.number(entryPlainSize, uint64(size)), payload), nil
}

func (s *EncryptedPayload) appendTo(m encoder) encoder {
	for _, key := range s.Keys {
		m = m.text(entryEncryptionKey, string(encoder(nil).text(1, key.Name).text(2, string(key.Value)).pairs(3, key.Metadata)))
	}
	if s.Algorithm != "" {
		m = m.text(entryEncryptionAlgo, s.Algorithm)
	}
	if s.Count != 0 {
		m = m.number(entryCount, uint64(s.Count))
	}
	return m.text(entryEncryptionParam, string(s.Param))
}

// encoder appends protobuf fields.
type encoder []byte

func (e encoder) number(field protowire.Number, value uint64) encoder {
	return protowire.AppendVarint(protowire.AppendTag(e, field, protowire.VarintType), value)
}

func (e encoder) text(field protowire.Number, value string) encoder {
	return protowire.AppendString(protowire.AppendTag(e, field, protowire.BytesType), value)
}

func (e encoder) pairs(field protowire.Number, values map[string]string) encoder {
	for _, key := range slices.Sorted(maps.Keys(values)) {
		e = e.text(field, string(encoder(nil).text(1, key).text(2, values[key])))
	}
	return e
}

func without(metadata []byte, fields ...protowire.Number) encoder {
	rest, _ := wire.AppendWithout(nil, metadata, fields...) // ReadHeader has checked it
	return rest
}

// Select returns a batch of only the messages that keep chooses, which must be at least one. Unlike
// Retain it leaves no placeholders, so the messages get new batch indexes. The entry keeps its codec.
func (b *Batch) Select(keep func(index int) bool) ([]byte, error) {
	var first Message
	var count uint64
	plain := make([]byte, 0, len(b.Plain))
	for i, m := range b.Messages() {
		if !keep(i) {
			continue
		}
		count++
		if count == 1 {
			first = m
		}
		plain = append(plain, m.framed...)
	}
	if count == 0 {
		return nil, unreadable("none of its messages is left")
	}
	metadata := without(b.metadata, entryPlainSize, entryCount, entryKey, entryKeyIsBase64, entryOrderingKey, entryNullKey).number(entryCount, count)
	// Key_Shared routes a batch by these, which clients copy from its first message.
	if first.Key != nil {
		metadata = metadata.text(entryKey, string(first.Key))
	}
	if first.KeyIsBase64 {
		metadata = metadata.number(entryKeyIsBase64, 1)
	}
	if first.OrderingKey != nil {
		metadata = metadata.text(entryOrderingKey, string(first.OrderingKey))
	}
	return b.repack(metadata, plain)
}

// SequenceIDs returns the sequence id of each message, or nil if the producer gave some of them none.
func (b *Batch) SequenceIDs() []int64 {
	ids := make([]int64, 0, b.Count)
	for _, m := range b.Messages() {
		if m.single && !m.sequenced || int64(m.Sequence) < 0 {
			return nil
		}
		ids = append(ids, int64(m.Sequence))
	}
	return ids
}
