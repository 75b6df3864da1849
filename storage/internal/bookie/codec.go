package bookie

import (
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// Calls between bookies are varints in the order written here. Every request
// starts with the ID of the bookie that it is meant for.

func newRequest(id ID) []byte { return stored.AppendBytes(make([]byte, 0, 128), string(id)) }

func appendBatchHeader(dst []byte, b volume.Batch) []byte {
	return stored.AppendBool(stored.AppendInts(dst, b.Ledger, b.First, b.Confirmed.Entries, b.Confirmed.Bytes), b.Urgent)
}

func readBatchHeader(f *stored.Fields) volume.Batch {
	return volume.Batch{Ledger: f.Int(), First: f.Int(), Confirmed: readPoint(f), Urgent: f.Bool()}
}

func readPoint(f *stored.Fields) volume.Point { return volume.Point{Entries: f.Int(), Bytes: f.Int()} }

func appendQuery(dst []byte, q Query) []byte {
	return stored.AppendBool(stored.AppendInts(dst, q.Ledger, q.First, q.End, int64(q.MaxBytes)), q.Fence)
}

func readQuery(f *stored.Fields) Query {
	return Query{Ledger: f.Int(), First: f.Int(), End: f.Int(), MaxBytes: int(f.Int()), Fence: f.Bool()}
}

func appendContents(dst []byte, h volume.Contents) []byte {
	dst = stored.AppendBool(stored.AppendInts(dst, h.Confirmed.Entries, h.Confirmed.Bytes), h.Unchecked)
	dst = stored.AppendInt(dst, int64(len(h.Ranges)))
	for _, r := range h.Ranges {
		dst = stored.AppendInts(dst, r.First, r.End)
	}
	return stored.AppendBool(dst, h.Doubtful)
}

func readContents(f *stored.Fields) volume.Contents {
	h := volume.Contents{Confirmed: readPoint(f), Unchecked: f.Bool()}
	for range f.Count() {
		h.Ranges = append(h.Ranges, volume.Range{First: f.Int(), End: f.Int()})
	}
	// A bookie that does not say vouches for no gap.
	h.Doubtful = len(f.Rest()) == 0 || f.Bool()
	return h
}

// withEntries returns the parts of a call that ends in entries: their number,
// each one's size, then their bytes, which are not copied.
func withEntries(head []byte, entries [][]byte) [][]byte {
	head = stored.AppendInt(head, int64(len(entries)))
	for _, entry := range entries {
		head = stored.AppendInt(head, int64(len(entry)))
	}
	return append(append(make([][]byte, 0, 1+len(entries)), head), entries...)
}

func readEntries(f *stored.Fields) [][]byte {
	sizes := make([]int, f.Count())
	for i := range sizes {
		sizes[i] = f.Count()
	}
	entries := make([][]byte, len(sizes))
	for i, size := range sizes {
		entries[i] = f.Take(size)
	}
	return entries
}
