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
		for pair := range wire.Repeated(encoded, number) {
			if !yield(string(wire.Bytes(pair, 1)), string(wire.Bytes(pair, 2))) {
				return
			}
		}
	}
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
	ok := wire.EachField(metadata, func(f wire.Field) {
		switch {
		case f.IsBytes(entryProducer):
			h.Producer = f.Bytes
		case f.IsVarint(entrySequence):
			h.Sequence = f.Value
		case f.IsVarint(entryPublishTime):
			h.PublishTime = int64(f.Value)
		case f.IsBytes(entryReplicatedFrom):
			h.ReplicatedFrom = f.Bytes
		case f.IsBytes(entryKey):
			h.Key = f.Bytes
		case f.IsVarint(entryCompression):
			h.Compression = Compression(f.Value)
		case f.IsVarint(entryPlainSize):
			h.PlainSize = uint64(uint32(f.Value))
		case f.IsVarint(entryCount):
			h.Count, h.Batched = int(int32(f.Value)), true
		case f.IsVarint(entryEventTime):
			h.EventTime = int64(f.Value)
		case f.IsBytes(entryEncryptionKey):
			h.Encrypted = true
		case f.IsBytes(entrySchemaVersion):
			h.SchemaVersion = f.Bytes
		case f.IsVarint(entryKeyIsBase64):
			h.KeyIsBase64 = f.Value != 0
		case f.IsBytes(entryOrderingKey):
			h.OrderingKey = f.Bytes
		case f.IsVarint(entryDeliverAt):
			h.DeliverAt = int64(f.Value)
		case f.IsVarint(entryNull):
			h.Null = f.Value != 0
		case f.IsBytes(entryChunkOf):
			h.ChunkOf = f.Bytes
		case f.IsVarint(entryChunks):
			h.Chunks = int(int32(f.Value))
		case f.IsVarint(entryChunk):
			h.Chunk = int(int32(f.Value))
		case f.IsVarint(entryNullKey):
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

func (h *Header) Encryption() Encryption {
	e := Encryption{Algorithm: string(wire.Bytes(h.metadata, entryEncryptionAlgo)), Param: wire.Bytes(h.metadata, entryEncryptionParam)}
	for key := range wire.Repeated(h.metadata, entryEncryptionKey) {
		e.Keys = append(e.Keys, EncryptionKey{Name: string(wire.Bytes(key, 1)), Value: wire.Bytes(key, 2), Metadata: maps.Collect(pairs(key, 3))})
	}
	return e
}
