package acks

import (
	"bytes"
	"testing"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/stored"
)

func FuzzSet(f *testing.F) {
	s := From(3)
	s.AckRange(10, 5000)
	s.Ack(1 << 17)
	s.Ack(1<<33 + 2)
	s.AckPart(7, []uint64{5, 1})
	f.Add(s.Whole())
	const one, plain, runs = "\x01\x00\x00\x00\x00\x00\x00\x00", "\x3a\x30\x00\x00\x01\x00\x00\x00", "\x3b\x30\x00\x00\x01"
	for _, bitmap := range []string{
		"\x00\x00\x00\x10\x00\x00\x00\x00",                                                           // claims 2^28 parts
		one + "\x00\x00\x00\x00\x3a\x30\x00\x00\x00\x00\x00\x00",                                     // an empty part
		one + "\x00\x00\x00\x80" + plain + "\x00\x00\x00\x00....\x09\x00",                            // a negative index
		one + "\x00\x00\x00\x00" + plain + "\x00\x00\x01\x00....\x09\x00\x05\x00",                    // out of order
		one + "\x00\x00\x00\x00" + runs + "\x00\x00\x00\x00\x00\x00",                                 // no runs
		one + "\x00\x00\x00\x00" + runs + "\x00\x00\x00\x00\x01\x00\xf0\xff\x20\x00",                 // a run that wraps
		one + "\x00\x00\x00\x00" + runs + "\x00\x00\x00\x00\x02\x00\x05\x00\x09\x00\x06\x00\x00\x00", // runs that overlap
	} {
		f.Add(append(stored.AppendBytes([]byte{0}, bitmap), 0))
	}
	read := func(data []byte) (*Set, error) {
		s := From(0)
		return s, s.Merge(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		s, ok := fuzztest.Decode(t, data, read)
		if !ok {
			return
		}
		whole := s.Whole()
		again, err := read(whole)
		if err != nil || s.Beyond(again, 0) != nil || again.Beyond(s, 0) != nil || !bytes.Equal(again.Clone().Whole(), again.Whole()) {
			t.Fatalf("it is not the same once written: %v", err)
		}
		before := int64(-1)
		for start, end := range s.Runs(0) {
			if start < before || start >= end || !s.Acked(start) || !s.Acked(end-1) || end-1 > s.Last() {
				t.Fatalf("after %d comes a run from %d to %d", before, start, end)
			}
			before = end
		}
	})
}

func TestEveryKindOfContainerIsReadBack(t *testing.T) {
	want := roaring64.BitmapOf(1<<16+1, 1<<16+9, 1<<40)
	for index := uint64(0); index < 1<<16; index += 2 {
		want.Add(index)
	}
	for _, runs := range []uint64{0, 1, 9} {
		want.AddRange(1<<20, 1<<20+runs<<16)
		fields := stored.Read(AppendBitmap(nil, want))
		if got, err := ReadBitmap(&fields); err != nil || !got.Equals(want) {
			t.Fatalf("with %d containers of runs: %v", runs, err)
		}
	}
}
