// Package sequence records which of a producer's sequence ids are stored.
package sequence

import (
	"errors"
	"slices"
	"sort"

	"github.com/geminga-mq/geminga/internal/stored"
)

// MaxRanges is the most that are worth keeping: a stock client's largest batch has that many messages.
const MaxRanges = 1024

// Range is the ids from First to Last, both included.
type Range struct{ First, Last int64 }

// Set holds a producer's latest ids. They need not be consecutive, and key-based batching stores
// them out of order, so one number cannot stand for them. An id is never negative.
type Set struct {
	// Horizon is the lowest id from which Ranges is complete. Lower ones may have been forgotten.
	Horizon int64
	// Ranges are in order, and neither overlap nor touch.
	Ranges []Range
	// Estimated says that some ids were worked out from the size of a batch that cannot be opened.
	Estimated bool
}

func Of(ids ...int64) *Set {
	s := &Set{}
	for _, id := range slices.Sorted(slices.Values(ids)) {
		s.Add(Range{id, id})
	}
	return s
}

// from returns the place of the first range that ends at or after an id.
func (s *Set) from(id int64) int {
	return sort.Search(len(s.Ranges), func(i int) bool { return s.Ranges[i].Last >= id })
}

// Add adds a range, but for any negative part of it.
func (s *Set) Add(r Range) {
	r.First = max(r.First, 0)
	if r.Last < r.First {
		return
	}
	start := s.from(r.First - 1)
	end := start
	for ; end < len(s.Ranges) && s.Ranges[end].First-1 <= r.Last; end++ {
		r = Range{min(r.First, s.Ranges[end].First), max(r.Last, s.Ranges[end].Last)}
	}
	s.Ranges = slices.Replace(s.Ranges, start, end, r)
}

func (s *Set) Merge(other *Set) {
	for _, r := range other.Ranges {
		s.Add(r)
	}
	s.Horizon, s.Estimated = max(s.Horizon, other.Horizon), s.Estimated || other.Estimated
}

// Covers reports whether the set has every id of a range.
func (s *Set) Covers(r Range) bool {
	i := s.from(r.Last)
	return i < len(s.Ranges) && s.Ranges[i].First <= r.First
}

func (s *Set) Contains(id int64) bool { return s.Covers(Range{id, id}) }

// Highest returns the highest id that the set has or has forgotten, or -1.
func (s *Set) Highest() int64 {
	if len(s.Ranges) == 0 {
		return s.Horizon - 1
	}
	return max(s.Horizon-1, s.Ranges[len(s.Ranges)-1].Last)
}

// Forget says that the ids up to one are no longer all known.
func (s *Set) Forget(through int64) { s.Horizon = max(s.Horizon, through, through+1) }

// Keep forgets all but so many of the highest ranges.
func (s *Set) Keep(ranges int) {
	excess := len(s.Ranges) - ranges
	if excess <= 0 {
		return
	}
	s.Forget(s.Ranges[excess-1].Last)
	s.Ranges = slices.Delete(s.Ranges, 0, excess)
	if cap(s.Ranges) > 2*ranges+2 {
		s.Ranges = slices.Clone(s.Ranges)
	}
}

func (s *Set) Clone() Set {
	return Set{Horizon: s.Horizon, Ranges: slices.Clone(s.Ranges), Estimated: s.Estimated}
}

// Append encodes the set, in varints:
//
//	horizon | 1 if estimated | number of ranges | for each: first, less the last of the one before | last, less first
func (s *Set) Append(dst []byte) []byte {
	dst = stored.AppendBool(stored.AppendInt(dst, s.Horizon), s.Estimated)
	dst = stored.AppendInt(dst, int64(len(s.Ranges)))
	var before int64
	for _, r := range s.Ranges {
		dst, before = stored.AppendInts(dst, r.First-before, r.Last-r.First), r.Last
	}
	return dst
}

func Read(fields *stored.Fields) (Set, error) {
	s := Set{Horizon: max(fields.Int(), 0), Estimated: fields.Int() == 1}
	var before int64
	for i := range fields.Count() {
		first := before + fields.Int()
		r := Range{first, first + fields.Int()}
		if r.First < before || r.Last < r.First || i > 0 && r.First-before < 2 {
			return Set{}, errors.New("its sequence ids are out of order")
		}
		s.Ranges, before = append(s.Ranges, r), r.Last
	}
	return s, fields.Err()
}
