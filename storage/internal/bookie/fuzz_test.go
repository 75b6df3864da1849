package bookie

import (
	"bytes"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

func whole[T any](read func(*stored.Fields) T) func([]byte) (T, error) {
	return func(data []byte) (T, error) {
		fields := stored.Read(data)
		value := read(&fields)
		return value, fields.Err()
	}
}

func FuzzCall(f *testing.F) {
	encodeBatch := func(b volume.Batch) []byte { return bytes.Join(withEntries(appendBatchHeader(nil, b), b.Entries), nil) }
	encodeQuery := func(q Query) []byte { return appendQuery(nil, q) }
	encodeContents := func(h volume.Contents) []byte { return appendContents(nil, h) }
	f.Add(encodeBatch(volume.Batch{Ledger: 1, First: 2, Urgent: true, Entries: [][]byte{[]byte("one"), {}, []byte("three")}}))
	f.Add(encodeQuery(Query{Ledger: 1, End: 9, MaxBytes: 1 << 20, Fence: true}))
	f.Add(encodeContents(volume.Contents{Unchecked: true, Ranges: []volume.Range{{First: 1, End: 4}}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		fuzztest.RoundTrip(t, data, whole(readQuery), encodeQuery)
		fuzztest.RoundTrip(t, data, whole(readContents), encodeContents)
		fuzztest.RoundTrip(t, data, whole(readBatch), encodeBatch)
	})
}
