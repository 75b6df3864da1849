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
	// pieceSpan is how many indexes a piece with a bitmap covers.
	pieceSpan = 1024
	// replayPerPiece spaces snapshots so that a long numbering adds at most an eighth to what is written.
	replayPerPiece = 8 * (pieceSpan/8 + 16)
	// maxSurvivorPieces bounds what is remembered of each origin's trimmed entries.
	maxSurvivorPieces = 4096
)

// numbering maps a log's indexes to origins and numbers, and back, without reading an entry.
//
// An origin's entries lie in the order of their numbers, so it is enough to know which indexes are
// that origin's. A log with one origin needs a single piece. One whose origins alternate needs about a
// bit for each entry and origin. An append costs an increment, and a lookup a binary search.
type numbering []line

// line is where one origin's entries lie.
type line struct {
	origin Origin
	mark   uint64
	// unseen is the last number that came without its message, as a stub or in a gap.
	unseen uint64
	// Only last ever changes, so a copy of a line can share the others.
	pieces []piece
	last   piece
}

// piece is some entries with consecutive numbers.
type piece struct {
	index  int64  // of the first
	number uint64 // of the first
	count  int64
	// places has a 1 for each entry, counting from index. It is nil if they follow each other directly.
	places *[pieceSpan / 64]uint64
}

func (n *numbering) add(e *Entry) {
	l := n.line(e.Origin)
	if l == nil {
		*n = append(*n, line{origin: e.Origin})
		l = n.line(e.Origin)
	}
	if l.mark = e.Sequence; e.Kind == Stub || e.Kind == Gap {
		l.unseen = e.Sequence
	}
	if e.Kind == Gap || l.last.extend(e.Index, e.Sequence) {
		return
	}
	if l.last.count > 0 {
		l.pieces = append(l.pieces, l.last)
	}
	l.last = piece{index: e.Index, number: e.Sequence, count: 1}
}

func (n numbering) line(origin Origin) *line {
	for i := range n {
		if n[i].origin == origin {
			return &n[i]
		}
	}
	return nil
}

func (p *piece) extend(index int64, number uint64) bool {
	offset := index - p.index
	switch {
	case p.count == 0 || number != p.number+uint64(p.count):
		return false
	case p.places == nil && offset == p.count:
	case offset >= pieceSpan:
		return false
	default:
		if p.places == nil {
			p.places = new([pieceSpan / 64]uint64)
			for i := range p.count {
				p.places[i/64] |= 1 << (i % 64)
			}
		}
		p.places[offset/64] |= 1 << (offset % 64)
	}
	p.count++
	return true
}

// before returns how many of the piece's entries lie before an index.
func (p *piece) before(index int64) (count int64) {
	offset := max(index-p.index, 0)
	if p.places == nil || offset >= pieceSpan {
		return min(offset, p.count)
	}
	for _, word := range p.places[:offset/64] {
		count += int64(bits.OnesCount64(word))
	}
	return count + int64(bits.OnesCount64(p.places[offset/64]&(1<<(offset%64)-1)))
}

// ack adds to a set the indexes of the piece's entries, from the from-th up to the to-th.
func (p *piece) ack(set *acks.Set, from, to int64) {
	if p.places == nil {
		set.AckRange(p.index+from, p.index+to)
		return
	}
	seen := int64(0)
	for i, word := range p.places {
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

func (l *line) piece(i int) *piece {
	if i < len(l.pieces) {
		return &l.pieces[i]
	}
	return &l.last
}

// around returns the number of the origin's last entry before an index, or 0, and that of its next.
// With no next entry, that is the number which the next will have at least.
func (l *line) around(index int64) (before, next uint64) {
	i := sort.Search(len(l.pieces), func(i int) bool { return l.piece(i+1).index >= index })
	p := l.piece(i)
	count := p.before(index)
	if count > 0 {
		before = p.number + uint64(count) - 1
	}
	switch {
	case count < p.count:
		return before, p.number + uint64(count)
	case i < len(l.pieces):
		return before, l.piece(i + 1).number
	}
	return before, l.mark + 1
}

// ack adds to a set the indexes of the entries with numbers from one up to another.
func (l *line) ack(set *acks.Set, from, to int64) {
	i := sort.Search(len(l.pieces), func(i int) bool { return int64(l.piece(i+1).number) > from })
	for ; i <= len(l.pieces) && int64(l.piece(i).number) < to; i++ {
		p := l.piece(i)
		p.ack(set, max(from-int64(p.number), 0), min(to-int64(p.number), p.count))
	}
}

func (n numbering) pieces() (count int64) {
	for i := range n {
		count += int64(len(n[i].pieces))
	}
	return count
}

// frozen returns a copy that later appends leave as it is.
func (n numbering) frozen() numbering {
	n = slices.Clone(n)
	for i := range n {
		if places := n[i].last.places; places != nil {
			n[i].last.places = new(*places)
		}
	}
	return n
}

// forget drops pieces that lie before an index, but for the latest of those that span a survivor of compaction. c may be nil.
func (n numbering) forget(first int64, c *compacted) {
	for i := range n {
		l := &n[i]
		count := sort.Search(len(l.pieces), func(i int) bool { return l.piece(i+1).index > first })
		var kept []piece
		for j := 0; j < count && c != nil; j++ {
			if p := l.pieces[j]; c.before(p.end()) > c.before(p.index) {
				kept = append(kept, p)
			}
		}
		if kept = kept[max(len(kept)-maxSurvivorPieces, 0):]; len(kept) < count {
			l.pieces = slices.Concat(kept, l.pieces[count:])
		}
	}
}

// through returns, for each origin, the highest number that no entry from an index on has or is below.
func (n numbering) through(index int64) Marks {
	marks := make(Marks, len(n))
	for i := range n {
		_, next := n[i].around(index)
		marks[n[i].origin] = next - 1
	}
	return marks
}

// numbers translates the indexes of a set from first on, none of which may be a gap's.
func (n numbering) numbers(indexes *acks.Set, first int64) (numbers Numbers) {
	for i := range n {
		l, set := &n[i], acks.From(firstNumber)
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

// indexes translates those of some numbers whose entries lie from first on.
func (n numbering) indexes(numbers Numbers, first int64) *acks.Set {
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
func (n numbering) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(n)))
	for i := range n {
		l := &n[i]
		dst = binary.AppendUvarint(binary.AppendUvarint(l.origin.append(dst), l.mark), l.unseen)
		dst = stored.AppendInt(dst, int64(len(l.pieces)+1))
		for i := range len(l.pieces) + 1 {
			p := l.piece(i)
			dst = stored.AppendInt(binary.AppendUvarint(stored.AppendInt(dst, p.index), p.number), p.count)
			if p.places == nil {
				dst = append(dst, 0)
				continue
			}
			dst = stored.AppendInt(dst, pieceSpan/8)
			for _, word := range p.places {
				dst = binary.BigEndian.AppendUint64(dst, word)
			}
		}
	}
	return dst
}

func readNumbering(fields *stored.Fields) (n numbering) {
	for range fields.Count() {
		l := line{origin: readOrigin(fields), mark: fields.Uint(), unseen: fields.Uint()}
		for i := range fields.Count() {
			if i > 0 {
				l.pieces = append(l.pieces, l.last)
			}
			l.last = piece{index: fields.Int(), number: fields.Uint(), count: fields.Int()}
			if places := fields.Bytes(); len(places) == pieceSpan/8 {
				l.last.places = new([pieceSpan / 64]uint64)
				for i := range l.last.places {
					l.last.places[i] = binary.BigEndian.Uint64(places[8*i:])
				}
			}
		}
		n = append(n, l)
	}
	return n
}
