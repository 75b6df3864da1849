// Package schedule records when a log's delayed entries are due.
//
// A [Schedule] is derived from the log's entries, so finding the messages that have come due reads none of them.
package schedule

import (
	"cmp"
	"math"
	"slices"
	"sort"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	offsetBits = 14
	blockSize  = 1 << offsetBits
	// latest is a time some 17,000 years on. Later ones count as this.
	latest = math.MaxInt64 >> offsetBits
)

// Schedule holds the index and the time, in Unix milliseconds, of each delayed
// entry, in 8 bytes. Entries are kept in blocks by index, and within a block by
// time, so a question about either costs a search in each block and what it
// returns. Reading changes nothing, so all of a log's subscriptions share one,
// each with its own clock. The zero value is empty. It is not safe for concurrent use.
type Schedule struct {
	blocks []block
	end    int64 // no entry from here on is delayed
}

// block is the delayed entries among blockSize indexes.
type block struct {
	start int64
	// slots are sorted, and never empty. Each is a time, shifted above an offset from start.
	slots []int64
}

// after returns the position of the first slot that is later than a time.
func (b *block) after(time int64) int {
	return sort.Search(len(b.slots), func(i int) bool { return b.slots[i]>>offsetBits > time })
}

// Add records an entry at any index, unless it is recorded with that time already.
func (s *Schedule) Add(index, time int64) {
	offset := index % blockSize
	at, found := slices.BinarySearchFunc(s.blocks, index-offset, func(b block, start int64) int { return cmp.Compare(b.start, start) })
	if !found {
		if at > 0 {
			s.blocks[at-1].slots = slices.Clone(s.blocks[at-1].slots) // gives back the room to grow
		}
		s.blocks = slices.Insert(s.blocks, at, block{start: index - offset})
	}
	b, slot := &s.blocks[at], min(time, latest)<<offsetBits|offset
	if at, found := slices.BinarySearch(b.slots, slot); !found {
		b.slots = slices.Insert(b.slots, at, slot)
	}
	s.end = max(s.end, index+1)
}

// within returns the blocks that may have an entry in [from, end).
func (s *Schedule) within(from, end int64) []block {
	if from >= min(end, s.end) {
		return nil
	}
	blocks := s.blocks[sort.Search(len(s.blocks), func(i int) bool { return s.blocks[i].start+blockSize > from }):]
	return blocks[:sort.Search(len(blocks), func(i int) bool { return blocks[i].start >= end })]
}

// Due returns the entries in [from, end) whose time is in (after, until], or nil if there are none.
func (s *Schedule) Due(from, end, after, until int64) (found *roaring64.Bitmap) {
	for _, b := range s.within(from, end) {
		for _, slot := range b.slots[b.after(after):b.after(max(after, until))] {
			if index := b.start + slot%blockSize; from <= index && index < end {
				if found == nil {
					found = roaring64.New()
				}
				found.Add(uint64(index))
			}
		}
	}
	return found
}

// Next returns the first time after the given one at which an entry is due, or the largest int64.
func (s *Schedule) Next(after int64) int64 {
	next := int64(math.MaxInt64)
	for _, b := range s.blocks {
		if i := b.after(after); i < len(b.slots) {
			next = min(next, b.slots[i]>>offsetBits)
		}
	}
	return next
}

// First returns the first entry in [from, end) that is due after a time, or else end.
func (s *Schedule) First(from, end, after int64) int64 {
	for _, b := range s.within(from, end) {
		if b.start >= end {
			break
		}
		for _, slot := range b.slots[b.after(after):] {
			if index := b.start + slot%blockSize; index >= from {
				end = min(end, index)
			}
		}
	}
	return end
}

// Forget may drop the entries below an index that were due by a time.
func (s *Schedule) Forget(below, dueBy int64) {
	s.blocks = slices.DeleteFunc(s.blocks, func(b block) bool {
		return min(b.start+blockSize, s.end) <= below && b.after(dueBy) == len(b.slots)
	})
}

func (s *Schedule) Len() (entries int64) {
	for _, b := range s.blocks {
		entries += int64(len(b.slots))
	}
	return entries
}

// Append encodes the schedule, in varints:
//
//	end | number of blocks | for each: start, number of slots, each slot less the one before it
func (s *Schedule) Append(dst []byte) []byte {
	dst = stored.AppendInts(dst, s.end, int64(len(s.blocks)))
	for _, b := range s.blocks {
		dst = stored.AppendInts(dst, b.start, int64(len(b.slots)))
		var before int64
		for _, slot := range b.slots {
			dst, before = stored.AppendInt(dst, slot-before), slot
		}
	}
	return dst
}

// Read reads what Append wrote. The caller checks fields for an error.
func Read(fields *stored.Fields) Schedule {
	s := Schedule{end: fields.Int()}
	for range fields.Count() {
		b := block{start: fields.Int(), slots: make([]int64, fields.Count())}
		var before int64
		for i := range b.slots {
			before += fields.Int()
			b.slots[i] = before
		}
		s.blocks = append(s.blocks, b)
	}
	return s
}
