package batch

import (
	"iter"
	"maps"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire"
)

// The numbers of the fields in an entry's metadata.
const (
	entryProducer        = 1
	entrySequence        = 2
	entryPublishTime     = 3
	entryProperty        = 4
	entryReplicatedFrom  = 5
	entryKey             = 6
	entryReplicateTo     = 7
	entryCompression     = 8
	entryPlainSize       = 9
	entryCount           = 11
	entryEventTime       = 12
	entryEncryptionKey   = 13
	entryEncryptionAlgo  = 14
	entryEncryptionParam = 15
	entrySchemaVersion   = 16
	entryKeyIsBase64     = 17
	entryOrderingKey     = 18
	entryDeliverAt       = 19
	entryNull            = 25
	entryChunkOf         = 26
	entryChunks          = 27
	entryChunk           = 29
	entryNullKey         = 30
)

// The numbers of the fields in the metadata of one message of a batch.
const (
	singleProperty     = 1
	singleKey          = 2
	singleSize         = 3
	singleCompactedOut = 4
	singleEventTime    = 5
	singleKeyIsBase64  = 6
	singleOrderingKey  = 7
	singleSequence     = 8
	singleNull         = 9
	singleNullKey      = 10
)

// These have a bit for each field that is of bytes. The others are varints.
const (
	entryBytesFields = 1<<entryProducer | 1<<entryProperty | 1<<entryReplicatedFrom | 1<<entryKey | 1<<entryReplicateTo | 1<<entryEncryptionKey |
		1<<entryEncryptionAlgo | 1<<entryEncryptionParam | 1<<entrySchemaVersion | 1<<entryOrderingKey | 1<<entryChunkOf
	singleBytesFields = 1<<singleProperty | 1<<singleKey | 1<<singleOrderingKey
)

// eachKnown visits the fields that are of the type which their number calls for. Clients pass over
// any other, so a message would otherwise be one thing to them and another to compaction.
func eachKnown(encoded []byte, texts uint64, visit func(wire.Field)) bool {
	return wire.EachField(encoded, func(f wire.Field) {
		want := protowire.VarintType
		if texts>>f.Number&1 != 0 {
			want = protowire.BytesType
		}
		if protowire.Type(f.Whole[0]&7) == want {
			visit(f)
		}
	})
}

// Message is a single message. Its slices point into the entry that holds it.
type Message struct {
	// Key is nil if there is none. An empty key is a key.
	Key         []byte
	KeyIsBase64 bool
	OrderingKey []byte
	Sequence    uint64
	EventTime   int64 // milliseconds, or zero
	// Null says that the producer sent no value, rather than an empty one.
	Null bool
	// CompactedOut marks what is left of a message that compaction took out of its batch.
	CompactedOut bool
	Payload      []byte

	metadata []byte
	single   bool   // the metadata is that of a message in a batch
	framed   []byte // all of it, in its batch
	// sequenced says that a message in a batch has a sequence id of its own.
	sequenced bool
}

// Size returns the size of the message with its metadata.
func (m *Message) Size() int { return len(m.metadata) + len(m.Payload) }

func (m *Message) Properties() iter.Seq2[string, string] {
	if m.single {
		return pairs(m.metadata, singleProperty)
	}
	return pairs(m.metadata, entryProperty)
}

func pairs(encoded []byte, number protowire.Number) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		more := true
		wire.EachField(encoded, func(f wire.Field) {
			if more && f.Number == number && f.Bytes != nil {
				key, value := readPair(f.Bytes)
				more = yield(string(key), string(value))
			}
		})
	}
}

func readPair(encoded []byte) (key, value []byte) {
	eachKnown(encoded, 1<<1|1<<2, func(f wire.Field) {
		switch f.Number {
		case 1:
			key = f.Bytes
		case 2:
			value = f.Bytes
		}
	})
	return key, value
}

// Header is what can be known of an entry without opening it.
type Header struct {
	// Message holds the entry's own key and properties, and its payload as it is
	// stored. Those of a batch say nothing of the messages in it.
	Message

	Producer       []byte
	PublishTime    int64 // milliseconds
	DeliverAt      int64 // milliseconds, or zero
	ReplicatedFrom []byte
	SchemaVersion  []byte

	Count   int
	Batched bool // a batch may hold just one message

	Compression Compression
	// PlainSize is the size that the payload claims to have had before compression.
	PlainSize uint64
	Encrypted bool

	Chunk, Chunks int    // which part of how many; Chunks is below 2 for a whole message
	ChunkOf       []byte // what the chunks of one message share
}

// Opaque reports whether the entry's payload can be opened only by a consumer.
func (h *Header) Opaque() bool { return h.Encrypted || h.Chunks > 1 }

// ReadHeader reads an entry's metadata. It allocates nothing, and does not verify the checksum.
func ReadHeader(stored []byte) (Header, error) {
	metadata, payload, err := wire.Parts(stored)
	if err != nil {
		return Header{}, unreadable("%v", err)
	}
	h := Header{Message: Message{metadata: metadata, Payload: payload}, Count: 1}
	var nullKey bool
	ok := eachKnown(metadata, entryBytesFields, func(f wire.Field) {
		switch f.Number {
		case entryProducer:
			h.Producer = f.Bytes
		case entrySequence:
			h.Sequence = f.Value
		case entryPublishTime:
			h.PublishTime = int64(f.Value)
		case entryReplicatedFrom:
			h.ReplicatedFrom = f.Bytes
		case entryKey:
			h.Key = f.Bytes
		case entryCompression:
			h.Compression = Compression(f.Value)
		case entryPlainSize:
			h.PlainSize = uint64(uint32(f.Value))
		case entryCount:
			h.Count, h.Batched = int(int32(f.Value)), true
		case entryEventTime:
			h.EventTime = int64(f.Value)
		case entryEncryptionKey:
			h.Encrypted = true
		case entrySchemaVersion:
			h.SchemaVersion = f.Bytes
		case entryKeyIsBase64:
			h.KeyIsBase64 = f.Value != 0
		case entryOrderingKey:
			h.OrderingKey = f.Bytes
		case entryDeliverAt:
			h.DeliverAt = int64(f.Value)
		case entryNull:
			h.Null = f.Value != 0
		case entryChunkOf:
			h.ChunkOf = f.Bytes
		case entryChunks:
			h.Chunks = int(int32(f.Value))
		case entryChunk:
			h.Chunk = int(int32(f.Value))
		case entryNullKey:
			nullKey = f.Value != 0
		}
	})
	switch {
	case !ok:
		return Header{}, unreadable("its metadata cannot be read")
	case h.Count < 1 || h.Count > wire.MaxBatch:
		return Header{}, unreadable("a batch of %d messages is not between 1 and %d", h.Count, wire.MaxBatch)
	case nullKey:
		h.Key = nil
	}
	return h, nil
}

// Encryption is what a consumer needs to decrypt an entry.
type Encryption struct {
	Keys      []EncryptionKey
	Algorithm string
	Param     []byte
}

// EncryptionKey is the key of a payload, itself encrypted with the public key of that name.
type EncryptionKey struct {
	Name     string
	Value    []byte
	Metadata map[string]string
}

func (h *Header) Encryption() (e Encryption) {
	eachKnown(h.metadata, entryBytesFields, func(f wire.Field) {
		switch f.Number {
		case entryEncryptionKey:
			name, value := readPair(f.Bytes)
			e.Keys = append(e.Keys, EncryptionKey{Name: string(name), Value: value, Metadata: maps.Collect(pairs(f.Bytes, 3))})
		case entryEncryptionAlgo:
			e.Algorithm = string(f.Bytes)
		case entryEncryptionParam:
			e.Param = f.Bytes
		}
	})
	return e
}
