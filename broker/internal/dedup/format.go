package dedup

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"hash/maphash"
	"math"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// Format is the storage.ProducerFormat of Pulsar's messages.
type Format struct{}

// SequenceIDs returns the ids of an entry's messages, or an estimate if it cannot be opened.
func (Format) SequenceIDs(ctx context.Context, e *storage.Entry) (*sequence.Set, error) {
	if h, err := batch.ReadHeader(e.Data); err == nil && !h.Batched {
		if h.Chunk < h.Chunks-1 {
			return &sequence.Set{}, nil
		}
		return sequence.Of(int64(h.Sequence)), nil
	}
	ids, err := idsInside(ctx, e.Data)
	if err != nil {
		return nil, err
	}
	if ids == nil {
		return estimate(min(e.ProducerFirst, e.ProducerLast), e.Count), nil
	}
	return setOf(ids), nil
}

func setOf(ids []int64) *sequence.Set {
	set := sequence.Of(ids...)
	set.Keep(sequence.MaxRanges)
	return set
}

func (Format) PublishTime(e *storage.Entry) int64 {
	if millis, ok := wire.PublishTime(e.Data); ok {
		return millis
	}
	return e.Time
}

// idsInside returns the ids of a batch, or nil if they cannot be read. It fails only if ctx ends.
func idsInside(ctx context.Context, data []byte) ([]int64, error) {
	b, err := batch.TryOpen(ctx, data)
	if b == nil {
		return nil, err
	}
	defer b.Close()
	return b.SequenceIDs(), nil
}

func consecutive(first int64, count int32) sequence.Range {
	return sequence.Range{First: first, Last: first + min(int64(count)-1, math.MaxInt64-max(first, 0))}
}

func estimate(first int64, count int32) *sequence.Set {
	ids := &sequence.Set{Estimated: count > 1}
	ids.Add(consecutive(first, count))
	return ids
}

const checkDigits = 8

// GenerateName makes up a producer's name. It ends in a checksum, so that it can be told from an application's.
func GenerateName(region string) string {
	name := region + "-" + strings.ToLower(rand.Text()[:12])
	return name + checksum(name)
}

// Generated reports whether GenerateName made a name.
func (Format) Generated(name string) bool {
	end := len(name) - checkDigits
	return end > 0 && name[end:] == checksum(name[:end])
}

func checksum(name string) string {
	return fmt.Sprintf("%0*x", checkDigits, crc32.ChecksumIEEE([]byte(name)))
}

// The seed is secret, so that no message can be made to pass for another.
var digestSeed = maphash.MakeSeed()

// Digests stands for an entry's messages whatever batch they are in, and whichever region holds it. It fails only if ctx ends.
func (Format) Digests(ctx context.Context, e *storage.Entry) ([]storage.Digest, error) {
	b, err := batch.TryOpen(ctx, e.Data)
	if err != nil {
		return nil, err
	}
	if b == nil {
		return digestOfEntry(e.Data), nil
	}
	defer b.Close()
	ids := b.SequenceIDs()
	if ids == nil {
		return digestOfEntry(e.Data), nil
	}
	digests := make([]storage.Digest, len(ids))
	for i, m := range b.Messages() {
		digests[i] = storage.Digest{ID: ids[i], Sum: sum(&m, 0)}
	}
	return digests, nil
}

// digestOfEntry returns nothing for an entry whose metadata cannot be read.
func digestOfEntry(data []byte) []storage.Digest {
	h, err := batch.ReadHeader(data)
	if err != nil {
		return nil
	}
	d := storage.Digest{ID: int64(h.Sequence), Sum: sum(&h.Message, h.PlainSize+1), Opaque: h.Encrypted || h.Chunks < 2}
	if h.Chunks > 1 {
		d.Chunk, d.Chunks = int32(h.Chunk), int32(h.Chunks)
	}
	return []storage.Digest{d}
}

func sum(m *batch.Message, wholeSize uint64) uint64 {
	var properties [][2]string
	for key, value := range m.Properties() {
		properties = append(properties, [2]string{key, value})
	}
	// The Go client writes them in the order of a map.
	slices.SortStableFunc(properties, func(a, b [2]string) int { return strings.Compare(a[0], b[0]) })

	fields := binary.AppendVarint(binary.AppendUvarint(make([]byte, 0, 128), wholeSize), m.EventTime)
	fields = stored.AppendBytes(stored.AppendBytes(fields, m.Key), m.OrderingKey)
	for _, property := range properties {
		fields = stored.AppendBytes(stored.AppendBytes(fields, property[0]), property[1])
	}
	return maphash.Comparable(digestSeed, [2]uint64{maphash.Bytes(digestSeed, fields), maphash.Bytes(digestSeed, m.Payload)})
}
