package record

import (
	"bytes"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/hlc"
)

// Whatever two regions send, they store the same bytes once each has the other's.
func FuzzRecords(f *testing.F) {
	a := Record{Key: "t", Generation: []uint64{0, 1}, Live: true, Counts: map[string]int{"n": 2}}.With("f", []int{1}, hlc.Stamp{Millis: 1, Region: "eu"})
	b := a.With("f", "<x>", hlc.Stamp{Millis: 2, Region: "us"})
	f.Add(encodeBatches([]Record{a, b})[0])
	f.Add(encodeBatches([]Record{a.Deleted(), b.Deleted()})[0])
	f.Add(encodeBatches([]Record{{Key: "t", Generation: []uint64{1}}, {Key: "t", Generation: []uint64{1}, KnownAtDelete: VersionVector{{Millis: 2}}}})[0])
	f.Fuzz(func(t *testing.T, batch []byte) {
		records, _ := fuzztest.Decode(t, batch, new(Table).decodeNew)
		for i, r := range records {
			stored, err := decode(encode(r))
			if err != nil || !bytes.Equal(encode(stored), encode(r)) {
				t.Fatalf("%s is not the same once stored: %v", encode(r), err)
			}
			records[i] = stored
			if Merge(stored, stored.Deleted()).Key != r.Key {
				t.Fatal("a delete changed the key")
			}
		}
		if len(records) >= 2 && records[0].Key == records[1].Key {
			if ours, theirs := encode(Merge(records[0], records[1])), encode(Merge(records[1], records[0])); !bytes.Equal(ours, theirs) {
				t.Fatalf("one region has %s, and the other %s", ours, theirs)
			}
		}
	})
}
