package bookie

import (
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// Calls between bookies are varints in the order written here. Every request
// starts with the ID of the bookie that it is meant for.

func newRequest(id ID) []byte { return stored.AppendBytes(make([]byte, 0, 128), string(id)) }

func appendInts(dst []byte, fields ...int64) []byte {
	for _, field := range fields {
		dst = stored.AppendInt(dst, field)
	}
	return dst
}

func appendFlag(dst []byte, flag bool) []byte {
	if flag {
		return append(dst, 1)
	}
	return append(dst, 0)
}

func appendBatchHeader(dst []byte, b volume.Batch) []byte {
	return appendFlag(appendInts(dst, b.Ledger, b.First, b.Confirmed.Entries, b.Confirmed.Bytes), b.Urgent)
}

func readBatchHeader(f *stored.Fields) volume.Batch {
	return volume.Batch{Ledger: f.Int(), First: f.Int(), Confirmed: readPoint(f), Urgent: f.Byte() == 1}
}

func readPoint(f *stored.Fields) volume.Point { return volume.Point{Entries: f.Int(), Bytes: f.Int()} }

func appendQuery(dst []byte, q Query) []byte {
	return appendFlag(appendInts(dst, q.Ledger, q.First, q.End, int64(q.MaxBytes)), q.Fence)
}

func readQuery(f *stored.Fields) Query {
	return Query{Ledger: f.Int(), First: f.Int(), End: f.Int(), MaxBytes: int(f.Int()), Fence: f.Byte() == 1}
}

func appendContents(dst []byte, h volume.Contents) []byte {
	dst = appendFlag(appendInts(dst, h.Confirmed.Entries, h.Confirmed.Bytes), h.Unchecked)
	dst = appendInts(dst, int64(len(h.Ranges)))
	for _, r := range h.Ranges {
		dst = appendInts(dst, r.First, r.End)
	}
	return appendFlag(dst, h.Doubtful)
}

func readContents(f *stored.Fields) volume.Contents {
	h := volume.Contents{Confirmed: readPoint(f), Unchecked: f.Byte() == 1}
	for range f.Count() {
		h.Ranges = append(h.Ranges, volume.Range{First: f.Int(), End: f.Int()})
	}
	// A bookie that does not say vouches for no gap.
	h.Doubtful = len(f.Rest()) == 0 || f.Byte() == 1
	return h
}

// withEntries returns the parts of a call that ends in entries: their number,
// each one's size, then their bytes, which are not copied.
func withEntries(head []byte, entries [][]byte) [][]byte {
	head = appendInts(head, int64(len(entries)))
	for _, entry := range entries {
		head = appendInts(head, int64(len(entry)))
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
