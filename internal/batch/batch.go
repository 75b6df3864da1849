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
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"sync/atomic"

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
	if len(rest) < 4 {
		return m, false
	}
	start := 4 + uint64(binary.BigEndian.Uint32(rest))
	if start > uint64(len(rest)) {
		return m, false
	}
	m.metadata, m.single = rest[4:start], true
	var size uint64
	var sized, nullKey bool
	ok = eachKnown(m.metadata, singleBytesFields, func(f wire.Field) {
		switch f.Number {
		case singleKey:
			m.Key = f.Bytes
		case singleSize:
			size, sized = f.Value, true
		case singleCompactedOut:
			m.CompactedOut = f.Value != 0
		case singleEventTime:
			m.EventTime = int64(f.Value)
		case singleKeyIsBase64:
			m.KeyIsBase64 = f.Value != 0
		case singleOrderingKey:
			m.OrderingKey = f.Bytes
		case singleSequence:
			m.Sequence, m.sequenced = f.Value, true
		case singleNull:
			m.Null = f.Value != 0
		case singleNullKey:
			nullKey = f.Value != 0
		}
	})
	if !ok || !sized || size > uint64(len(rest))-start {
		return m, false
	}
	if nullKey {
		m.Key = nil
	}
	m.Payload, m.framed = rest[start:start+size], rest[:start+size]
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
