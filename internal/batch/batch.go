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
	"sync/atomic"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"golang.org/x/sync/semaphore"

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
	release, err := reserve(ctx, copies*int64(b.PlainSize)+codecState)
	if err != nil {
		return err
	}
	b.release, b.Plain = release, make([]byte, b.PlainSize)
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

// reserve waits for room. An entry that needs more than there is waits until it is the only one.
func reserve(ctx context.Context, bytes int64) (release func(), err error) {
	r := budget.Load()
	bytes = min(memory.Weight(bytes), r.size)
	if err := r.Acquire(ctx, bytes); err != nil {
		return nil, err
	}
	return func() { r.Release(bytes) }, nil
}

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

var compressionNames = [...]string{"NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY"}

func (c Compression) String() string {
	if c > Snappy {
		return fmt.Sprintf("compression %d", uint64(c))
	}
	return compressionNames[c]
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
	size := 0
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
