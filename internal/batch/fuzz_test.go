package batch

import (
	"bytes"
	"maps"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/wire"
)

// An entry is the same to the code that admits it and the code that opens it, and compaction keeps its messages.
func FuzzEntry(f *testing.F) {
	single := encoder(nil).pairs(singleProperty, map[string]string{"a": "b"}).text(singleKey, "k").number(singleSize, 2)
	plain := bytes.Repeat(append(append([]byte{0, 0, 0, byte(len(single))}, single...), "hi"...), 2)
	head := func() encoder {
		return encoder(nil).text(entryProducer, "p").number(entrySequence, 1).number(entryPublishTime, 1)
	}
	for codec := range Snappy + 1 {
		payload, err := codec.compress(plain)
		if err != nil {
			f.Fatal(err)
		}
		f.Add([]byte(head().number(entryCount, 2).number(entryCompression, uint64(codec)).number(entryPlainSize, uint64(len(plain)))), payload)
	}
	// Clients pass over a field of the wrong type, and read only 32 bits of a size.
	f.Add([]byte(head().text(entryCount, "")), plain)
	f.Add([]byte(head().number(entryEncryptionKey, 1)), plain)
	f.Add([]byte(head().number(entryCompression, 1).number(entryPlainSize, 1<<32)), plain)
	f.Fuzz(func(t *testing.T, metadata, payload []byte) {
		stored := wire.FromParts(metadata, payload)
		h, readable := fuzztest.Decode(t, stored, ReadHeader)
		if m, err := wire.ScanMetadata(stored); err == nil && (!readable || h.Count != int(m.Count) || h.Batched != m.Batched ||
			h.Encrypted != m.Encrypted || h.Chunks != int(m.Chunks) || h.Chunk != int(m.Chunk) || h.DeliverAt != m.DeliverAt ||
			!bytes.Equal(h.Producer, m.Producer) || h.Compression != None && int64(h.PlainSize) != m.PlainSize) {
			t.Fatalf("admitted as %+v, but read as %+v", m, h)
		}
		h.Encryption()
		if h.PlainSize > 1<<20 {
			return // such a claim is charged to the budget, and would only slow the search
		}
		b, err := Open(t.Context(), stored)
		if err != nil {
			return
		}
		defer b.Close()
		before := maps.Collect(b.Messages())
		if len(before) != b.Count {
			t.Fatalf("it has %d of %d messages", len(before), b.Count)
		}
		if !b.Batched {
			return
		}
		thinned, err := b.Retain(func(index int) bool { return index%2 == 0 })
		if err != nil {
			t.Fatal(err)
		}
		after, err := Open(t.Context(), thinned)
		if err != nil {
			t.Fatal(err)
		}
		defer after.Close()
		for i, m := range after.Messages() {
			was := before[i]
			kept := bytes.Equal(m.Payload, was.Payload) && bytes.Equal(m.Key, was.Key) && maps.Equal(maps.Collect(m.Properties()), maps.Collect(was.Properties()))
			if i%2 == 0 && !kept || i%2 == 1 && !m.CompactedOut {
				t.Fatalf("message %d was %+v, and is %+v", i, was, m)
			}
		}
	})
}
