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
	// extentSpan is how many indexes a piece with a bitmap covers.
	extentSpan = 1024
	// replayPerExtent spaces snapshots so that a long numbering adds at most an eighth to what is written.
	replayPerExtent = 8 * (extentSpan/8 + 16)
	// maxSurvivorExtents bounds what is remembered of each origin's trimmed entries.
	maxSurvivorExtents = 4096
)

// sequenceIndex maps a log's indexes to origins and numbers, and back, without reading an entry.
//
// An origin's entries lie in the order of their numbers, so it is enough to know which indexes are
// that origin's. A log with one origin needs a single piece. One whose origins alternate needs about a
// bit for each entry and origin. An append costs an increment, and a lookup a binary search.
type sequenceIndex []originIndex

// originIndex is where one origin's entries lie.
type originIndex struct {
	origin Origin
	mark   uint64
	// lastWithoutMessage is the last number that came without its message, as a stub or in a gap.
	lastWithoutMessage uint64
	// Only last ever changes, so a copy of a line can share the others.
	extents []sequenceExtent
	last    sequenceExtent
}

// sequenceExtent is some entries with consecutive numbers.
type sequenceExtent struct {
	index  int64  // of the first
	number uint64 // of the first
	count  int64
	// bitmap has a 1 for each entry, counting from index. It is nil if they follow each other directly.
	bitmap *[extentSpan / 64]uint64
}

func (n *sequenceIndex) add(e *Entry) {
	l := n.forOrigin(e.Origin)
	if l == nil {
		*n = append(*n, originIndex{origin: e.Origin})
		l = n.forOrigin(e.Origin)
	}
	l.mark = e.Sequence
	if e.Kind == Placeholder || e.Kind == Gap {
		l.lastWithoutMessage = e.Sequence
	}
	if e.Kind == Gap || l.last.extend(e.Index, e.Sequence) {
		return
	}
	if l.last.count > 0 {
		l.extents = append(l.extents, l.last)
	}
	l.last = sequenceExtent{index: e.Index, number: e.Sequence, count: 1}
}

func (n sequenceIndex) forOrigin(origin Origin) *originIndex {
	for i := range n {
		if n[i].origin == origin {
			return &n[i]
		}
	}
	return nil
}

func (p *sequenceExtent) extend(index int64, number uint64) bool {
	offset := index - p.index
	switch {
	case p.count == 0 || number != p.number+uint64(p.count):
		return false
	case p.bitmap == nil && offset == p.count:
	case offset >= extentSpan:
		return false
	default:
		if p.bitmap == nil {
			p.bitmap = new([extentSpan / 64]uint64)
			for i := range p.count {
				p.bitmap[i/64] |= 1 << (i % 64)
			}
		}
		p.bitmap[offset/64] |= 1 << (offset % 64)
	}
	p.count++
	return true
}

// before returns how many of the piece's entries lie before an index.
func (p *sequenceExtent) before(index int64) (count int64) {
	offset := max(index-p.index, 0)
	if p.bitmap == nil || offset >= extentSpan {
		return min(offset, p.count)
	}
	for _, word := range p.bitmap[:offset/64] {
		count += int64(bits.OnesCount64(word))
	}
	return count + int64(bits.OnesCount64(p.bitmap[offset/64]&(1<<(offset%64)-1)))
}

// ack adds to a set the indexes of the piece's entries, from the from-th up to the to-th.
func (p *sequenceExtent) ack(set *acks.Set, from, to int64) {
	if p.bitmap == nil {
		set.AckRange(p.index+from, p.index+to)
		return
	}
	seen := int64(0)
	for i, word := range p.bitmap {
		if count := int64(bits.OnesCount64(word)); seen+count <= from {
			seen += count
			continue
		}
		for ; word != 0 && seen < to; word, seen = word&(word-1), seen+1 {
			if index := p.index + int64(64*i+bits.TrailingZeros64(word)); seen >= from {
				set.AckRange(index, index+1)
			}
		}
	}
}

func (l *originIndex) extent(i int) *sequenceExtent {
	if i < len(l.extents) {
		return &l.extents[i]
	}
	return &l.last
}

// around returns the number of the origin's last entry before an index, or 0, and that of its next.
// With no next entry, that is the number which the next will have at least.
func (l *originIndex) around(index int64) (before, next uint64) {
	i := sort.Search(len(l.extents), func(i int) bool { return l.extent(i+1).index >= index })
	p := l.extent(i)
	count := p.before(index)
	if count > 0 {
		before = p.number + uint64(count) - 1
	}
	switch {
	case count < p.count:
		return before, p.number + uint64(count)
	case i < len(l.extents):
		return before, l.extent(i + 1).number
	}
	return before, l.mark + 1
}

// ack adds to a set the indexes of the entries with numbers from one up to another.
func (l *originIndex) ack(set *acks.Set, from, to int64) {
	i := sort.Search(len(l.extents), func(i int) bool { return int64(l.extent(i+1).number) > from })
	for ; i <= len(l.extents) && int64(l.extent(i).number) < to; i++ {
		p := l.extent(i)
		p.ack(set, max(from-int64(p.number), 0), min(to-int64(p.number), p.count))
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
		if places := n[i].last.bitmap; places != nil {
			n[i].last.bitmap = new(*places)
		}
	}
	return n
}

// forget drops pieces that lie before an index, but for the latest of those that span a survivor of compaction. c may be nil.
func (n sequenceIndex) forget(first int64, c *compactedLedger) {
	for i := range n {
		l := &n[i]
		count := sort.Search(len(l.extents), func(i int) bool { return l.extent(i+1).index > first })
		var kept []sequenceExtent
		for j := 0; j < count && c != nil; j++ {
			if p := l.extents[j]; c.before(p.end()) > c.before(p.index) {
				kept = append(kept, p)
			}
		}
		kept = kept[max(len(kept)-maxSurvivorExtents, 0):]
		if len(kept) < count {
			l.extents = slices.Concat(kept, l.extents[count:])
		}
	}
}

// through returns, for each origin, the highest number that no entry from an index on has or is below.
func (n sequenceIndex) through(index int64) Marks {
	marks := make(Marks, len(n))
	for i := range n {
		_, next := n[i].around(index)
		marks[n[i].origin] = next - 1
	}
	return marks
}

// toSequences translates the indexes of a set from first on, none of which may be a gap's.
func (n sequenceIndex) toSequences(indexes *acks.Set, first int64) (numbers SequenceSet) {
	for i := range n {
		l, set := &n[i], acks.From(firstSequence)
		for from, to := range indexes.Runs(first) {
			_, next := l.around(from)
			last, _ := l.around(to)
			set.AckRange(int64(next), int64(last)+1)
		}
		for index, remaining := range indexes.Partial() {
			if last, _ := l.around(index + 1); index >= first {
				if _, next := l.around(index); next == last {
					set.AckPart(int64(last), remaining)
				}
			}
		}
		numbers.put(l.origin, set)
	}
	return numbers
}

// toIndexes translates those of some numbers whose entries lie from first on.
func (n sequenceIndex) toIndexes(numbers SequenceSet, first int64) *acks.Set {
	indexes := acks.From(0)
	for i := range n {
		l, set := &n[i], numbers.of(n[i].origin)
		_, lowest := l.around(first)
		for from, to := range set.Runs(int64(lowest)) {
			if from > int64(l.mark) {
				break
			}
			l.ack(indexes, from, to)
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

// append encodes the numbering. Lists have their length before them.
//
//	line:   region | u64 life | mark | unseen | pieces
//	piece:  index | number | count | size, 0 or 16 u64 of places
func (n sequenceIndex) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(n)))
	for i := range n {
		l := &n[i]
		dst = binary.AppendUvarint(binary.AppendUvarint(l.origin.append(dst), l.mark), l.lastWithoutMessage)
		dst = stored.AppendInt(dst, int64(len(l.extents)+1))
		for i := range len(l.extents) + 1 {
			p := l.extent(i)
			dst = stored.AppendInt(binary.AppendUvarint(stored.AppendInt(dst, p.index), p.number), p.count)
			if p.bitmap == nil {
				dst = append(dst, 0)
				continue
			}
			dst = stored.AppendInt(dst, extentSpan/8)
			for _, word := range p.bitmap {
				dst = binary.BigEndian.AppendUint64(dst, word)
			}
		}
	}
	return dst
}

func readSequenceIndex(fields *stored.Fields) (n sequenceIndex) {
	for range fields.Count() {
		l := originIndex{origin: readOrigin(fields), mark: fields.Uint(), lastWithoutMessage: fields.Uint()}
		for i := range fields.Count() {
			if i > 0 {
				l.extents = append(l.extents, l.last)
			}
			l.last = sequenceExtent{index: fields.Int(), number: fields.Uint(), count: fields.Int()}
			if places := fields.Bytes(); len(places) == extentSpan/8 {
				l.last.bitmap = new([extentSpan / 64]uint64)
				for i := range l.last.bitmap {
					l.last.bitmap[i] = binary.BigEndian.Uint64(places[8*i:])
				}
			}
		}
		n = append(n, l)
	}
	return n
}
