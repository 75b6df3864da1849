// Package acks records which entries of a log a subscription has acknowledged.
//
// A [Set] has a floor, below which all is acked, and a compressed bitmap of the individual acks above it. The floor is
// one past what Pulsar calls the mark-delete position. Encodings merge by union, so changes can be replayed in any order.
package acks

import (
	"encoding/binary"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sort"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Set is a floor below which everything is acked, and the acks beyond it.
// It only grows, and is not safe for concurrent use.
type Set struct {
	floor int64
	above roaring64.Bitmap
	// partial holds batches that are partly acked, with a 1 for each message that is not.
	partial map[int64][]uint64
	// touched is the indexes acked, wholly or in part, since the last encoding.
	touched roaring64.Bitmap
}

// From returns a set in which everything below floor is acked, and nothing else.
func From(floor int64) *Set { return &Set{floor: floor} }

// Floor returns the first index that is not acked.
func (s *Set) Floor() int64 { return s.floor }

// Holes returns how many indexes beyond the floor are acked.
func (s *Set) Holes() int64 { return int64(s.above.GetCardinality()) }

// Acked reports whether an index is wholly acked.
func (s *Set) Acked(index int64) bool { return index < s.floor || s.above.Contains(uint64(index)) }

func (s *Set) Remaining(index int64) []uint64 { return slices.Clone(s.partial[index]) }

// NextUnacked returns the first index from the given one that is not acked.
func (s *Set) NextUnacked(from int64) int64 {
	from = max(from, s.floor)
	for range 32 {
		if !s.above.Contains(uint64(from)) {
			return from
		}
		from++
	}
	// A long run: search for the first place where counting falls behind.
	before := s.above.Rank(uint64(from - 1))
	return from + int64(sort.Search(int(s.above.GetCardinality()-before), func(n int) bool {
		return s.above.Rank(uint64(from)+uint64(n))-before <= uint64(n)
	}))
}

// KeepUnacked removes the indexes that are wholly acked from a bitmap.
func (s *Set) KeepUnacked(indexes *roaring64.Bitmap) {
	indexes.RemoveRange(0, uint64(s.floor))
	indexes.AndNot(&s.above)
}

// Ack acks one index, and reports whether that is news.
func (s *Set) Ack(index int64) bool {
	if s.Acked(index) {
		return false
	}
	delete(s.partial, index)
	if index == s.floor {
		s.floor++
		s.advanceFloor()
	} else {
		s.above.Add(uint64(index))
		s.touched.Add(uint64(index))
	}
	return true
}

// AckBelow acks everything below floor, and reports whether that is news.
func (s *Set) AckBelow(floor int64) bool {
	if floor <= s.floor {
		return false
	}
	s.above.RemoveRange(0, uint64(floor))
	maps.DeleteFunc(s.partial, func(index int64, _ []uint64) bool { return index < floor })
	s.floor = floor
	s.advanceFloor()
	return true
}

// AckPart acks the messages of a batch that have a 0 in remaining, or lie beyond it.
func (s *Set) AckPart(index int64, remaining []uint64) {
	if s.Acked(index) {
		return
	}
	merged := slices.Clone(remaining)
	if before, ok := s.partial[index]; ok {
		merged = merged[:min(len(merged), len(before))]
		for i := range merged {
			merged[i] &= before[i]
		}
	}
	if !slices.ContainsFunc(merged, func(word uint64) bool { return word != 0 }) {
		s.Ack(index)
		return
	}
	if s.partial == nil {
		s.partial = map[int64][]uint64{}
	}
	s.partial[index] = merged
	s.touched.Add(uint64(index))
}

// AckAll acks every index in a bitmap. It is for what can be worked out again
// after a restart, so Changes may leave it out.
func (s *Set) AckAll(indexes *roaring64.Bitmap) {
	s.above.Or(indexes)
	s.above.RemoveRange(0, uint64(s.floor))
	maps.DeleteFunc(s.partial, func(index int64, _ []uint64) bool { return indexes.Contains(uint64(index)) })
	s.advanceFloor()
}

// advanceFloor raises the floor over the acks that it has reached.
func (s *Set) advanceFloor() {
	if next := s.NextUnacked(s.floor); next > s.floor {
		s.above.RemoveRange(0, uint64(next))
		s.floor = next
	}
}

// Whole encodes the set, in varints:
//
//	floor | size, bitmap of acks beyond it (roaring's portable 64-bit format) |
//	number of partly acked batches | for each: index, number of words, words
func (s *Set) Whole() []byte {
	s.touched.Clear()
	return s.encode(&s.above, slices.Sorted(maps.Keys(s.partial)))
}

// Changes encodes, as Whole does, what is new since either was last called.
func (s *Set) Changes() []byte {
	var partial []int64
	if len(s.partial) > 0 {
		for indexes := s.touched.Iterator(); indexes.HasNext(); {
			if index := int64(indexes.Next()); s.partial[index] != nil {
				partial = append(partial, index)
			}
		}
	}
	s.touched.And(&s.above)
	defer s.touched.Clear()
	return s.encode(&s.touched, partial)
}

func (s *Set) encode(above *roaring64.Bitmap, partial []int64) []byte {
	data := AppendBitmap(stored.AppendInt(make([]byte, 0, 32), s.floor), above)
	return stored.AppendList(data, partial, func(dst []byte, index int64) []byte {
		return stored.AppendList(stored.AppendInt(dst, index), s.partial[index], binary.AppendUvarint)
	})
}

// Merge adds what Whole or Changes encoded.
func (s *Set) Merge(data []byte) error {
	fields := stored.Read(data)
	floor := fields.Int()
	above, err := ReadBitmap(&fields)
	if err != nil {
		return err
	}
	s.AckBelow(floor)
	s.AckAll(above)
	for range fields.Count() {
		index, remaining := fields.Int(), stored.ReadList(&fields, fields.Uint)
		if fields.Err() == nil {
			s.AckPart(index, remaining)
		}
	}
	return fields.Err()
}

// emptyBitmap is what most saves have, since most consumers ack in order.
var emptyBitmap, _ = roaring64.New().MarshalBinary()

// AppendBitmap appends a bitmap, with its size before it.
func AppendBitmap(dst []byte, bitmap *roaring64.Bitmap) []byte {
	if bitmap.IsEmpty() {
		return stored.AppendBytes(dst, emptyBitmap)
	}
	bitmap.RunOptimize()
	encoded, err := bitmap.MarshalBinary()
	if err != nil {
		panic(fmt.Sprintf("writing a bitmap to memory: %v", err))
	}
	return stored.AppendBytes(dst, encoded)
}

func ReadBitmap(fields *stored.Fields) (*roaring64.Bitmap, error) {
	bitmap, encoded := roaring64.New(), fields.Bytes()
	if fields.Err() != nil {
		return nil, fields.Err()
	}
	encoded, err := validateBitmap(encoded)
	if err != nil {
		return nil, err
	}
	return bitmap, bitmap.UnmarshalBinary(encoded)
}

func (s *Set) NthUnacked(n int64) int64 {
	least := s.floor + n - 1
	return least + int64(sort.Search(int(s.Holes()), func(passed int) bool {
		return s.above.Rank(uint64(least)+uint64(passed)) <= uint64(passed)
	}))
}

// maskCost is about what the map of partly acked batches spends on one, besides its words.
const maskCost = 72

// Footprint returns about how many bytes the set takes. It takes time in proportion to that.
func (s *Set) Footprint() (bytes int64) {
	if len(s.partial) == 0 {
		s.partial = nil // a map never shrinks
	}
	for _, mask := range s.partial {
		bytes += maskCost + 8*int64(cap(mask))
	}
	if !s.above.IsEmpty() {
		bytes += int64(s.above.GetSizeInBytes())
	}
	return bytes
}

// Scatters reports whether an ack, of a whole entry or of a part, would give the set a further run or mask.
// One of the first unacked entry never counts, so a consumer that acks in order can always go on.
func (s *Set) Scatters(index int64, partly bool) bool {
	if index == s.floor || s.Acked(index) || s.partial[index] != nil {
		return false
	}
	return partly || !s.Acked(index-1) && !s.Acked(index+1)
}

// What follows works on whole sets, at a cost that goes by their compressed size.

// longRun is the length from which searching for a run's end beats walking to it.
const longRun = 4096

// Clone returns a copy that shares nothing which either will change.
func (s *Set) Clone() *Set {
	return &Set{floor: s.floor, above: *s.above.Clone(), partial: maps.Clone(s.partial)}
}

// HasAcksAboveFloor reports whether anything beyond the floor is acked, wholly or in part.
func (s *Set) HasAcksAboveFloor() bool { return !s.above.IsEmpty() || len(s.partial) > 0 }

// Partial returns the batches that are partly acked. The masks must not be changed.
func (s *Set) Partial() iter.Seq2[int64, []uint64] { return maps.All(s.partial) }

// AckRange acks the indexes from one up to another, which it leaves out. Changes will not tell of them.
func (s *Set) AckRange(from, to int64) {
	switch {
	case from >= to:
	case from <= s.floor:
		s.AckBelow(to)
	case to-from > 16:
		s.above.AddRange(uint64(from), uint64(to))
		maps.DeleteFunc(s.partial, func(index int64, _ []uint64) bool { return from <= index && index < to })
	default:
		for ; from < to; from++ {
			s.above.Add(uint64(from))
			delete(s.partial, from)
		}
	}
}

// Runs returns the stretches that are acked from an index on, each as its first index and the one after its last.
func (s *Set) Runs(from int64) iter.Seq2[int64, int64] {
	return func(yield func(start, end int64) bool) {
		if from < s.floor && !yield(from, s.floor) {
			return
		}
		indexes := s.above.Iterator()
		for indexes.AdvanceIfNeeded(uint64(from)); indexes.HasNext(); {
			start := int64(indexes.Next())
			end := start + 1
			for indexes.HasNext() && int64(indexes.PeekNext()) == end {
				end = int64(indexes.Next()) + 1
				if end-start == longRun {
					end = s.NextUnacked(end)
					indexes.AdvanceIfNeeded(uint64(end))
				}
			}
			if !yield(start, end) {
				return
			}
		}
	}
}

// Union acks all that another set has.
func (s *Set) Union(other *Set) {
	s.AckBelow(other.floor)
	if !other.above.IsEmpty() {
		s.AckAll(&other.above)
	}
	for index, remaining := range other.partial {
		s.AckPart(index, remaining)
	}
}

// UnionTracked is Union for a set that is being saved: Changes will tell of it.
func (s *Set) UnionTracked(other *Set) {
	s.Union(other)
	s.touched.Or(&other.above)
}

// Beyond returns what s would add to another set, or nil if that is nothing. Its
// floor is s's if that is the higher, and otherwise the given one.
func (s *Set) Beyond(other *Set, floor int64) *Set {
	news := &Set{floor: floor, above: *roaring64.AndNot(&s.above, &other.above)}
	news.above.RemoveRange(0, uint64(other.floor))
	for index, remaining := range s.partial {
		if before, partly := other.partial[index]; !other.Acked(index) && (!partly || Narrows(remaining, before)) {
			news.AckPart(index, remaining)
		}
	}
	if s.floor > other.floor {
		news.floor = s.floor
	} else if !news.HasAcksAboveFloor() {
		return nil
	}
	return news
}

// Narrows reports whether one mask acks a message that another leaves.
func Narrows(remaining, before []uint64) bool {
	for i, word := range before {
		if i < len(remaining) {
			word &^= remaining[i]
		}
		if word != 0 {
			return true
		}
	}
	return false
}

// Common returns what both sets have wholly acked.
func (s *Set) Common(other *Set) *Set {
	if s.floor > other.floor {
		s, other = other, s
	}
	below := s.above.Clone()
	if !below.IsEmpty() {
		below.RemoveRange(uint64(other.floor), below.Maximum()+1)
	}
	both := &Set{floor: s.floor, above: *roaring64.And(&s.above, &other.above)}
	both.above.Or(below)
	return both
}

// Unack takes indexes out of the set, partly acked ones too. The next encoding must be Whole.
func (s *Set) Unack(indexes *roaring64.Bitmap) {
	if indexes.IsEmpty() {
		return
	}
	if lowest := int64(indexes.Minimum()); lowest < s.floor {
		s.above.AddRange(uint64(lowest), uint64(s.floor))
		s.floor = lowest
	}
	s.above.AndNot(indexes)
	maps.DeleteFunc(s.partial, func(index int64, _ []uint64) bool { return indexes.Contains(uint64(index)) })
}

// Unacked returns the indexes from one up to another that are not wholly acked.
func (s *Set) Unacked(from, to int64) *roaring64.Bitmap {
	unacked := roaring64.New()
	from = max(from, s.floor)
	unacked.AddRange(uint64(from), uint64(max(from, to)))
	unacked.AndNot(&s.above)
	return unacked
}

// Of returns a set of the indexes in a bitmap.
func Of(indexes *roaring64.Bitmap) *Set {
	s := From(0)
	s.AckAll(indexes)
	return s
}

// Bitmap returns the indexes that are wholly acked, from a given one on.
func (s *Set) Bitmap(from int64) *roaring64.Bitmap {
	indexes := s.above.Clone()
	indexes.RemoveRange(0, uint64(from))
	indexes.AddRange(uint64(from), uint64(max(from, s.floor)))
	return indexes
}

// Last returns the highest index that is acked, wholly or in part.
func (s *Set) Last() int64 {
	last := s.floor - 1
	if !s.above.IsEmpty() {
		last = int64(s.above.Maximum())
	}
	for index := range s.partial {
		last = max(last, index)
	}
	return last
}
