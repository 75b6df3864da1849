package storage

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"sort"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

const (
	// extentSpan is how many indexes an extent with a bitmap covers.
	extentSpan = 1024
	// replayPerExtent spaces snapshots so that a long sequence index adds at most an eighth to what is written.
	replayPerExtent = 8 * (extentSpan/8 + 16)
	// maxSurvivorExtents bounds what is remembered of each origin's trimmed entries.
	maxSurvivorExtents = 4096
)

// sequenceIndex maps a log's indexes to origins and numbers, and back, without reading an entry.
//
// An origin's entries lie in the order of their numbers, so it is enough to know which indexes are
// that origin's. A log with one origin needs a single extent. One whose origins alternate needs about a
// bit for each entry and origin. An append costs an increment, and a lookup a binary search.
type sequenceIndex []originIndex

// originIndex is where one origin's entries lie.
type originIndex struct {
	origin Origin
	mark   uint64
	// lastWithoutMessage is the last sequence number that came without its message, as a placeholder or in a gap.
	lastWithoutMessage uint64
	// Only last ever changes, so a copy can share the others.
	extents []sequenceExtent
	last    sequenceExtent
}

// sequenceExtent is some entries of one origin with consecutive sequence numbers.
type sequenceExtent struct {
	index  int64  // of the first
	number uint64 // of the first
	count  int64
	// bitmap has a 1 for each entry, counting from index. It is nil if they follow each other directly.
	bitmap *[extentSpan / 64]uint64
}

func (n *sequenceIndex) add(e *Entry) {
	o := n.forOrigin(e.Origin)
	if o == nil {
		*n = append(*n, originIndex{origin: e.Origin})
		o = n.forOrigin(e.Origin)
	}
	o.mark = e.Sequence
	if e.Kind == Placeholder || e.Kind == Gap {
		o.lastWithoutMessage = e.Sequence
	}
	if e.Kind == Gap || o.last.extend(e.Index, e.Sequence) {
		return
	}
	if o.last.count > 0 {
		o.extents = append(o.extents, o.last)
	}
	o.last = sequenceExtent{index: e.Index, number: e.Sequence, count: 1}
}

func (n sequenceIndex) forOrigin(origin Origin) *originIndex {
	for i := range n {
		if n[i].origin == origin {
			return &n[i]
		}
	}
	return nil
}

func (x *sequenceExtent) extend(index int64, number uint64) bool {
	offset := index - x.index
	switch {
	case x.count == 0 || number != x.number+uint64(x.count):
		return false
	case x.bitmap == nil && offset == x.count:
	case offset >= extentSpan:
		return false
	default:
		if x.bitmap == nil {
			x.bitmap = new([extentSpan / 64]uint64)
			for i := range x.count {
				x.bitmap[i/64] |= 1 << (i % 64)
			}
		}
		x.bitmap[offset/64] |= 1 << (offset % 64)
	}
	x.count++
	return true
}

// before returns how many of the extent's entries lie before an index.
func (x *sequenceExtent) before(index int64) (count int64) {
	offset := max(index-x.index, 0)
	if x.bitmap == nil || offset >= extentSpan {
		return min(offset, x.count)
	}
	for _, word := range x.bitmap[:offset/64] {
		count += int64(bits.OnesCount64(word))
	}
	return count + int64(bits.OnesCount64(x.bitmap[offset/64]&(1<<(offset%64)-1)))
}

// ack adds to a set the indexes of the extent's entries, from the from-th up to the to-th.
func (x *sequenceExtent) ack(set *acks.Set, from, to int64) {
	if x.bitmap == nil {
		set.AckRange(x.index+from, x.index+to)
		return
	}
	for offset := x.nth(from) - x.index; from < to && offset < extentSpan; offset++ {
		if x.bitmap[offset/64]>>(offset%64)&1 != 0 {
			set.AckRange(x.index+offset, x.index+offset+1)
			from++
		}
	}
}

func (o *originIndex) extent(i int) *sequenceExtent {
	if i < len(o.extents) {
		return &o.extents[i]
	}
	return &o.last
}

// around returns the number of the origin's last entry before an index, or 0, and that of its next.
// With no next entry, that is the number which the next will have at least.
func (o *originIndex) around(index int64) (before, next uint64) {
	i := sort.Search(len(o.extents), func(i int) bool { return o.extent(i+1).index >= index })
	x := o.extent(i)
	count := x.before(index)
	if count > 0 {
		before = x.number + uint64(count) - 1
	}
	switch {
	case count < x.count:
		return before, x.number + uint64(count)
	case i < len(o.extents):
		return before, o.extent(i + 1).number
	}
	return before, o.mark + 1
}

// ack adds to a set the indexes of the entries with numbers from one up to another.
func (o *originIndex) ack(set *acks.Set, from, to int64) {
	i := sort.Search(len(o.extents), func(i int) bool { return int64(o.extent(i+1).number) > from })
	for ; i <= len(o.extents) && int64(o.extent(i).number) < to; i++ {
		x := o.extent(i)
		x.ack(set, max(from-int64(x.number), 0), min(to-int64(x.number), x.count))
	}
}

func (n sequenceIndex) extentCount() (count int64) {
	for i := range n {
		count += int64(len(n[i].extents))
	}
	return count
}

// snapshot returns a copy that later appends leave as it is.
func (n sequenceIndex) snapshot() sequenceIndex {
	n = slices.Clone(n)
	for i := range n {
		if bitmap := n[i].last.bitmap; bitmap != nil {
			n[i].last.bitmap = new(*bitmap)
		}
	}
	return n
}

// forget drops extents that lie before an index, but for the latest of those that span a survivor of compaction.
func (n sequenceIndex) forget(first int64, c *compactedLedger) {
	for i := range n {
		o := &n[i]
		count := sort.Search(len(o.extents), func(i int) bool { return o.extent(i+1).index > first })
		kept := slices.DeleteFunc(slices.Clone(o.extents[:count]), func(x sequenceExtent) bool { return c.before(x.end()) <= c.before(x.index) })
		kept = kept[max(len(kept)-maxSurvivorExtents, 0):]
		if len(kept) < count {
			o.extents = slices.Concat(kept, o.extents[count:])
		}
	}
}

// through returns, for each origin, the sequence number just before that of its first entry from an index on. If it
// has no such entry, that is its mark.
func (n sequenceIndex) through(index int64) Marks {
	marks := make(Marks, 0, len(n))
	for i := range n {
		_, next := n[i].around(index)
		marks.Set(n[i].origin, next-1)
	}
	return marks
}

// toSequences translates the indexes of a set, from first on, to sequence numbers. None may be the index of a gap.
func (n sequenceIndex) toSequences(indexes *acks.Set, first int64) (numbers SequenceSet) {
	for i := range n {
		o, set := &n[i], acks.From(firstSequence)
		for from, to := range indexes.Runs(first) {
			_, next := o.around(from)
			last, _ := o.around(to)
			set.AckRange(int64(next), int64(last)+1)
		}
		for index, remaining := range indexes.Partial() {
			if last, _ := o.around(index + 1); index >= first {
				if _, next := o.around(index); next == last {
					set.AckPart(int64(last), remaining)
				}
			}
		}
		numbers.put(o.origin, set)
	}
	return numbers
}

// toIndexes translates sequence numbers to indexes. It leaves out the entries before first.
func (n sequenceIndex) toIndexes(numbers SequenceSet, first int64) *acks.Set {
	indexes := acks.From(0)
	for i := range n {
		o, set := &n[i], numbers.of(n[i].origin)
		_, lowest := o.around(first)
		for from, to := range set.Runs(int64(lowest)) {
			if from > int64(o.mark) {
				break
			}
			o.ack(indexes, from, to)
		}
	}
	// Batches come last, since every long run is checked against those that there are.
	for i := range n {
		_, lowest := n[i].around(first)
		for number, remaining := range numbers.of(n[i].origin).Partial() {
			found := acks.From(0)
			n[i].ack(found, max(number, int64(lowest)), number+1)
			for index := range found.Runs(0) {
				indexes.AckPart(index, remaining)
			}
		}
	}
	return indexes
}

// append encodes the sequence index. Lists have their length before them.
//
//	origin:  region | u64 incarnation | mark | last without message | extents
//	extent:  index | number | count | size, 0 or 16 u64 of bitmap
func (n sequenceIndex) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(n)))
	for i := range n {
		o := &n[i]
		dst = binary.AppendUvarint(binary.AppendUvarint(o.origin.append(dst), o.mark), o.lastWithoutMessage)
		dst = stored.AppendInt(dst, int64(len(o.extents)+1))
		for i := range len(o.extents) + 1 {
			x := o.extent(i)
			dst = stored.AppendInt(binary.AppendUvarint(stored.AppendInt(dst, x.index), x.number), x.count)
			if x.bitmap == nil {
				dst = append(dst, 0)
				continue
			}
			dst, _ = binary.Append(stored.AppendInt(dst, extentSpan/8), binary.BigEndian, x.bitmap[:]) // fails only for other types
		}
	}
	return dst
}

func readSequenceIndex(fields *stored.Fields) (n sequenceIndex) {
	for range fields.Count() {
		o := originIndex{origin: readOrigin(fields), mark: fields.Uint(), lastWithoutMessage: fields.Uint()}
		for i := range fields.Count() {
			if i > 0 {
				o.extents = append(o.extents, o.last)
			}
			o.last = sequenceExtent{index: fields.Int(), number: fields.Uint(), count: fields.Int()}
			if bitmap := fields.Bytes(); len(bitmap) == extentSpan/8 {
				o.last.bitmap = new([extentSpan / 64]uint64)
				_, _ = binary.Decode(bitmap, binary.BigEndian, o.last.bitmap[:]) // its size is right
			}
		}
		n = append(n, o)
	}
	return n
}

// numberAt returns the number of the entry at an index, or 0 if it has none.
func (n sequenceIndex) numberAt(index int64) (Origin, uint64) {
	if last, found := n.at(index); found && last.Index == index {
		return last.Origin, last.Number
	}
	return Origin{}, 0
}
