package acks

import (
	"iter"
	"maps"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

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
		return
	case from <= s.floor:
		s.AckBelow(to)
		return
	case to-from > 16:
		s.above.AddRange(uint64(from), uint64(to))
		maps.DeleteFunc(s.partial, func(index int64, _ []uint64) bool { return from <= index && index < to })
		return
	}
	for ; from < to; from++ {
		s.above.Add(uint64(from))
		delete(s.partial, from)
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
		if before, partly := other.partial[index]; !other.Acked(index) && (!partly || narrows(remaining, before)) {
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

// narrows reports whether one mask acks a message that another leaves.
func narrows(remaining, before []uint64) bool {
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
	if from < to {
		unacked.AddRange(uint64(from), uint64(to))
		unacked.AndNot(&s.above)
	}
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
	if from < s.floor {
		indexes.AddRange(uint64(from), uint64(s.floor))
	}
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
