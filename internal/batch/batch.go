// Package batch opens a stored entry into its single messages, and builds entries.
//
// The payload of a batch is compressed, and perhaps encrypted, as a whole. Inside it, each message is
//
//	u32 size of its metadata | metadata | payload
//
// An entry that is not a batch opens as one message. Nothing that an entry claims
// is trusted: all the entries that are open in a process share one memory budget.
package batch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"sync/atomic"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/wire"
)

const (
	// MaxSize is the most that an entry may inflate to.
	MaxSize = 32 << 20
	// An open entry is charged for three copies: itself, what Retain makes of it, and that compressed.
	copies = 3
	// codecState is about what a decompressor needs besides.
	codecState = 128 << 10
)

var (
	// ErrUnreadable is wrapped by every error about an entry that is not what it claims to be, or is too large.
	ErrUnreadable = errors.New("the entry cannot be opened")
	// ErrTooLarge is the ErrUnreadable of an entry that may well be sound.
	ErrTooLarge = fmt.Errorf("%w: it claims to inflate beyond %d bytes", ErrUnreadable, MaxSize)
	// ErrOpaque means that an entry is sound, but only a consumer can open it.
	ErrOpaque = errors.New("the entry is encrypted, or is one chunk of a message")
)

func unreadable(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrUnreadable, fmt.Sprintf(format, args...))
}

// Batch is an open entry. It points into the stored bytes.
type Batch struct {
	Header
	// Plain is the payload, decompressed. That of a batch still has its framing.
	Plain []byte

	release func() // of its room, if it holds any
}

// Open decompresses an entry and checks its framing, waiting for room in the
// budget if it must. Others wait for that room, so close the batch before
// anything slow, and before opening another.
func Open(ctx context.Context, stored []byte) (*Batch, error) {
	header, err := ReadHeader(stored)
	if err != nil {
		return nil, err
	}
	if header.Opaque() {
		return nil, ErrOpaque
	}
	b := &Batch{Header: header, Plain: header.Payload}
	if b.Compression != None {
		err = b.inflate(ctx)
	}
	if err == nil && b.Batched {
		err = b.walk(func(int, Message) bool { return true })
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	return b, nil
}

// TryOpen is Open, except that it returns nil for an entry that is opaque or unreadable. So it fails only if ctx ends.
func TryOpen(ctx context.Context, stored []byte) (*Batch, error) {
	b, err := Open(ctx, stored)
	if errors.Is(err, ErrOpaque) || errors.Is(err, ErrUnreadable) {
		return nil, nil
	}
	return b, err
}

func (b *Batch) inflate(ctx context.Context) error {
	if b.PlainSize > MaxSize {
		return fmt.Errorf("%w, to %d", ErrTooLarge, b.PlainSize)
	}
	// An entry that needs more than there is waits until it is the only one.
	room := budget.Load()
	cost := min(memory.Weight(copies*int64(b.PlainSize)+codecState), room.size)
	if err := room.Acquire(ctx, cost); err != nil {
		return err
	}
	b.release, b.Plain = func() { room.Release(cost) }, make([]byte, b.PlainSize)
	if err := b.Compression.decompress(b.Plain, b.Payload); err != nil {
		return unreadable("%v: %v", b.Compression, err)
	}
	return nil
}

// Close gives the batch's room back. Whatever is still needed of Plain or of its messages is to be copied first.
func (b *Batch) Close() {
	if b.release != nil {
		b.release()
	}
	b.release, b.Plain = nil, nil
}

// Messages yields each message with its batch index, those that are compacted out included.
func (b *Batch) Messages() iter.Seq2[int, Message] {
	return func(yield func(int, Message) bool) {
		if b.Batched {
			_ = b.walk(yield) // Open has checked it
			return
		}
		m := b.Message
		m.Payload = b.Plain
		yield(0, m)
	}
}

func (b *Batch) walk(yield func(int, Message) bool) error {
	rest := b.Plain
	for i := range b.Count {
		m, ok := readSingle(rest)
		if !ok {
			return unreadable("it claims %d messages, and has %d that can be read", b.Count, i)
		}
		rest = rest[len(m.framed):]
		if !yield(i, m) {
			break
		}
	}
	return nil
}

// readSingle reads the message that starts the rest of a batch.
func readSingle(rest []byte) (m Message, ok bool) {
	metadata, after, ok := wire.CutSized(rest)
	if !ok {
		return m, false
	}
	m.metadata, m.single = metadata, true
	var size uint64
	var sized, nullKey bool
	ok = wire.EachField(m.metadata, func(f wire.Field) {
		switch {
		case f.IsBytes(singleKey):
			m.Key = f.Bytes
		case f.IsVarint(singleSize):
			size, sized = f.Value, true
		case f.IsVarint(singleCompactedOut):
			m.CompactedOut = f.Value != 0
		case f.IsVarint(singleEventTime):
			m.EventTime = int64(f.Value)
		case f.IsVarint(singleKeyIsBase64):
			m.KeyIsBase64 = f.Value != 0
		case f.IsBytes(singleOrderingKey):
			m.OrderingKey = f.Bytes
		case f.IsVarint(singleSequence):
			m.Sequence, m.sequenced = f.Value, true
		case f.IsVarint(singleNull):
			m.Null = f.Value != 0
		case f.IsVarint(singleNullKey):
			nullKey = f.Value != 0
		}
	})
	if !ok || !sized || size > uint64(len(after)) {
		return m, false
	}
	if nullKey {
		m.Key = nil
	}
	m.Payload, m.framed = after[:size], rest[:4+len(metadata)+int(size)]
	return m, true
}

type memoryLimit struct {
	*semaphore.Weighted
	size int64
}

var budget atomic.Pointer[memoryLimit]

func init() { SetBudget(memory.Budget(memory.Default).Decompressing()) }

// SetBudget sets how many bytes the process's open entries may take. Those that are open already do not count.
func SetBudget(size int64) { budget.Store(&memoryLimit{semaphore.NewWeighted(size), size}) }

// Compression is one of the protocol's codecs, by its number there.
type Compression uint64

// LZ4 and Snappy are bare blocks, with none of their stream formats' framing.
const (
	None Compression = iota
	LZ4
	Zlib
	Zstd
	Snappy
)

func (c Compression) String() string {
	if c > Snappy {
		return fmt.Sprintf("compression %d", uint64(c))
	}
	return [...]string{"NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY"}[c]
}

// With no stream to work on, these start no goroutine and fail only on a wrong option.
var (
	zstdDecoder, _ = zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderLowmem(true))
	zstdEncoder, _ = zstd.NewWriter(nil, zstd.WithEncoderConcurrency(2), zstd.WithWindowSize(1<<20))
)

var errWrongSize = errors.New("it does not inflate to the size that it claims")

// decompress fills plain exactly, and never inflates beyond it.
func (c Compression) decompress(plain, packed []byte) (err error) {
	if len(plain) == 0 && len(packed) == 0 {
		return nil // some clients do not compress an empty value
	}
	var size int
	switch c {
	case LZ4:
		size, err = lz4.UncompressBlock(packed, plain)
	case Zlib:
		return inflateZlib(plain, packed)
	case Zstd:
		var out []byte
		out, err = zstdDecoder.DecodeAll(packed, plain[:0])
		size = len(out)
		copy(plain, out) // in case it has moved
	case Snappy:
		if size, err = snappy.DecodedLen(packed); err == nil && size == len(plain) {
			_, err = snappy.Decode(plain, packed)
		}
	default:
		return errors.New("there is no such codec")
	}
	if err == nil && size != len(plain) {
		return errWrongSize
	}
	return err
}

func inflateZlib(plain, packed []byte) error {
	r, err := zlib.NewReader(bytes.NewReader(packed))
	if err != nil {
		return err
	}
	if _, err := io.ReadFull(r, plain); err != nil {
		return err
	}
	// The Java client flushes its stream and never ends it, so it has no last block or checksum.
	switch n, err := r.Read(make([]byte, 1)); {
	case n > 0:
		return errWrongSize
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return nil
	default:
		return err
	}
}

func (c Compression) compress(plain []byte) ([]byte, error) {
	switch c {
	case None:
		return plain, nil
	case LZ4:
		packed := make([]byte, lz4.CompressBlockBound(len(plain))) // with this much room, it always succeeds
		size, err := lz4.CompressBlock(plain, packed, nil)
		return packed[:size], err
	case Zlib:
		var packed bytes.Buffer
		w := zlib.NewWriter(&packed)
		_, err := w.Write(plain)
		err = errors.Join(err, w.Close())
		return packed.Bytes(), err
	case Zstd:
		return zstdEncoder.EncodeAll(plain, nil), nil
	case Snappy:
		return snappy.Encode(nil, plain), nil
	}
	return nil, fmt.Errorf("there is no %v", c)
}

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
