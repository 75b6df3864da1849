package dedup

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"strings"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/sequence"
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
	b, ids, err := open(ctx, e.Data)
	if err != nil {
		return nil, err
	}
	if b == nil {
		return estimate(min(e.ProducerFirst, e.ProducerLast), e.Count), nil
	}
	defer b.Close()
	return setOf(ids), nil
}

func setOf(ids []int64) *sequence.Set {
	set := sequence.Of(ids...)
	set.Keep(sequence.MaxRanges)
	return set
}

// PublishTime returns the time in an entry's metadata.
func (Format) PublishTime(e *storage.Entry) int64 {
	if millis, ok := wire.PublishTime(e.Data); ok {
		return millis
	}
	return e.Time
}

// open returns a batch and its ids, or nothing if they cannot be read. It fails only if ctx ends.
func open(ctx context.Context, data []byte) (*batch.Batch, []int64, error) {
	b, err := batch.Open(ctx, data)
	if errors.Is(err, batch.ErrOpaque) || errors.Is(err, batch.ErrUnreadable) {
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, err
	}
	ids := b.SequenceIDs()
	if ids == nil {
		b.Close()
		return nil, nil, nil
	}
	return b, ids, nil
}

// consecutive returns so many ids from the first.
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
