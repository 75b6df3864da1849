package batch

import (
	"github.com/geminga-mq/geminga/internal/wire"
)

// Select returns a batch of only the messages that keep chooses, which must be at least one. Unlike
// Retain it leaves no placeholders, so the messages get new batch indexes. The entry keeps its codec.
func (b *Batch) Select(keep func(index int) bool) ([]byte, error) {
	if !b.Batched {
		return nil, unreadable("it is not a batch")
	}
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
	payload, err := b.Compression.compress(plain)
	if err != nil {
		return nil, err
	}
	metadata := without(b.metadata, entryPlainSize, entryCount, entryKey, entryKeyIsBase64, entryOrderingKey, entryNullKey).
		number(entryPlainSize, uint64(len(plain))).number(entryCount, count)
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
	return wire.FromParts(metadata, payload), nil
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
