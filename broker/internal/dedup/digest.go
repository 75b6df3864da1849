package dedup

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

// The seed is secret, so that no message can be made to pass for another.
var digestSeed = maphash.MakeSeed()

// Digests stands for an entry's messages whatever batch they are in, and whichever region holds it. It fails only if ctx ends.
func (Format) Digests(ctx context.Context, e *storage.Entry) ([]storage.Digest, error) {
	b, err := batch.Open(ctx, e.Data)
	if errors.Is(err, batch.ErrOpaque) || errors.Is(err, batch.ErrUnreadable) {
		return digestOfEntry(e.Data), nil
	} else if err != nil {
		return nil, err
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
	var digests []storage.Digest
	if h, err := batch.ReadHeader(data); err == nil {
		d := storage.Digest{ID: int64(h.Sequence), Sum: sum(&h.Message, h.PlainSize+1), Opaque: h.Encrypted || h.Chunks < 2}
		if h.Chunks > 1 {
			d.Chunk, d.Chunks = int32(h.Chunk), int32(h.Chunks)
		}
		digests = append(digests, d)
	}
	return digests
}

func sum(m *batch.Message, wholeSize uint64) uint64 {
	var properties [][2]string
	for key, value := range m.Properties() {
		properties = append(properties, [2]string{key, value})
	}
	// The Go client writes them in the order of a map.
	slices.SortStableFunc(properties, func(a, b [2]string) int { return strings.Compare(a[0], b[0]) })

	fields := binary.AppendVarint(binary.AppendUvarint(make([]byte, 0, 128), wholeSize), m.EventTime)
	add := func(text string) { fields = append(binary.AppendUvarint(fields, uint64(len(text))), text...) }
	add(string(m.Key))
	add(string(m.OrderingKey))
	for _, property := range properties {
		add(property[0])
		add(property[1])
	}
	return maphash.Comparable(digestSeed, [2]uint64{maphash.Bytes(digestSeed, fields), maphash.Bytes(digestSeed, m.Payload)})
}
