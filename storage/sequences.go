package storage

import (
	"context"
	"fmt"
	"math/bits"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// Sequences gives a log's entries their origins' sequence numbers, and translates between those and indexes. It reads
// no entry. mu guards it.
type Sequences struct {
	*logEnv
	// pending is zero while no append is under way.
	pending Sequencer
}

func (sq *Sequences) sequencer() *Sequencer {
	if sq.pending.Stored == nil {
		sq.pending = Sequencer{Stored: &sq.summary.marks, Clock: sq.summary.clock}
	}
	return &sq.pending
}

// forgetPending follows the appends under way having all failed, or all been stored.
func (sq *Sequences) forgetPending() { sq.pending = Sequencer{} }

// PendingMark returns where the mark of an origin will be once the appends under way are stored.
func (sq *Sequences) PendingMark(origin Origin) uint64 {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	return max(sq.pending.Pending.Of(origin), sq.summary.marks.Of(origin))
}

// Mark returns the highest sequence number of an origin that is durable in this log.
func (sq *Sequences) Mark(origin Origin) uint64 {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	return sq.summary.marks.Of(origin)
}

func (sq *Sequences) Marks() Marks {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	return sq.summary.marks.Clone()
}

// GapEnds returns the last sequence number of each origin's last gap.
func (sq *Sequences) GapEnds() Marks {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	return sq.summary.gapEnds.Clone()
}

// MarksBefore returns how far the log had each origin before an index, or a little more: numbers that it
// has passed over count as early as they can, and trimmed entries lie before every index.
func (sq *Sequences) MarksBefore(index int64) Marks {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	return sq.summary.sequenceIndex.through(max(index, sq.chain.first))
}

// TrimmedThrough returns, for each origin, the highest number that the log no longer keeps.
func (sq *Sequences) TrimmedThrough() Marks { return sq.MarksBefore(0) }

// IndexAfter returns the index of an origin's first entry above a number, gaps aside, or else the log's end.
func (sq *Sequences) IndexAfter(origin Origin, number uint64) int64 {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	entries, first := sq.summary.sequenceIndex.forOrigin(origin), sq.chain.first
	if entries == nil {
		return sq.chain.end
	}
	return first + int64(sort.Search(int(sq.chain.end-first), func(i int) bool {
		last, _ := entries.around(first + int64(i) + 1)
		return last > number
	}))
}

// sequenceView is a copy of a log's sequence index and bounds, so that long translations need not hold up appends.
type sequenceView struct {
	sequenceIndex
	first, end int64
}

// view needs mu.
func (sq *Sequences) view() sequenceView {
	return sequenceView{sq.summary.sequenceIndex.snapshot(), sq.chain.first, sq.chain.end}
}

// GlobalPositionOf describes the point before an index, or the nearest that the log has.
func (sq *Sequences) GlobalPositionOf(index int64) GlobalPosition {
	sq.mu.Lock()
	v := sq.view()
	index = min(max(index, v.first), v.end)
	messages := acks.From(index)
	messages.Unack(sq.summary.hidden)
	sq.mu.Unlock()

	p := GlobalPosition{Through: v.through(index), Seen: v.toSequences(messages, v.first)}
	// Of what is trimmed, only the last number that came without its message is remembered.
	for origin, trimmed := range v.through(v.first).All() {
		p.Seen.Add(origin, v.forOrigin(origin).lastWithoutMessage+1, trimmed)
	}
	return p
}

// What message ids need of a log: the way between an entry's index and its origin's number.

// NumberedEntry is an entry as every region knows it, and where this log has it.
type NumberedEntry struct {
	Origin Origin
	Number uint64
	Index  int64
}

// NumberedAt returns the last numbered entry at or before an index, as far as the log remembers. It reads no entry.
func (sq *Sequences) NumberedAt(index int64) (last NumberedEntry, found bool) {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	return sq.summary.sequenceIndex.at(index)
}

func (n sequenceIndex) at(index int64) (last NumberedEntry, found bool) {
	for i := range n {
		o := &n[i]
		x := o.extent(sort.Search(len(o.extents), func(i int) bool { return o.extent(i+1).index > index }))
		if count := x.before(index + 1); count > 0 {
			if at := x.nth(count - 1); !found || at > last.Index {
				last, found = NumberedEntry{o.origin, x.number + uint64(count) - 1, at}, true
			}
		}
	}
	return last, found
}

// Location says where a number lies among the entries of its origin.
type Location struct {
	// Previous is the index of the last entry with a lower number that the log remembers, or -1.
	Previous int64
	// Next is an index before which the log holds no entry with that number or a higher one.
	Next int64
	// Exact says that the entry at Next has the number. It may have been trimmed.
	Exact bool
	// Position is that entry's, if Held says that the log or its compacted ledger still has it.
	Position Position
	Held     bool
	Mark     uint64
}

// FindNumber finds an origin's number. It reads no entry.
func (sq *Sequences) FindNumber(origin Origin, number uint64) Location {
	sq.mu.Lock()
	defer sq.mu.Unlock()
	entries := sq.summary.sequenceIndex.forOrigin(origin)
	if entries == nil {
		return Location{Previous: -1, Next: sq.chain.end}
	}
	at := entries.locate(number, sq.chain.first, sq.chain.end)
	switch c := sq.chain.compacted.Load(); {
	case !at.Exact:
	case at.Next >= sq.chain.first:
		at.Position, at.Held = sq.chain.positionOf(at.Next), true
	case c.Entries > 0 && c.indexes.Contains(uint64(at.Next)):
		at.Position, at.Held = c.positionOf(at.Next), true
	}
	return at
}

func (o *originIndex) locate(number uint64, first, end int64) Location {
	at := Location{Previous: -1, Next: end, Mark: o.mark}
	if o.last.count == 0 {
		return at
	}
	i := sort.Search(len(o.extents)+1, func(i int) bool { x := o.extent(i); return x.number+uint64(x.count) > number })
	if i > 0 {
		x := o.extent(i - 1)
		at.Previous = x.nth(x.count - 1)
	}
	if i > len(o.extents) {
		return at
	}
	switch x := o.extent(i); {
	case number >= x.number:
		n := int64(number - x.number)
		at.Next, at.Exact = x.nth(n), true
		if n > 0 {
			at.Previous = x.nth(n - 1)
		}
	case i == 0 && x.index <= first:
		at.Next = 0 // earlier extents may have been forgotten, and compaction may have kept entries of those
	default:
		at.Next = x.index
	}
	return at
}

// nth returns the index of one of the extent's entries, counting from zero.
func (x *sequenceExtent) nth(n int64) int64 {
	if x.bitmap == nil {
		return x.index + n
	}
	for i, word := range x.bitmap {
		if count := int64(bits.OnesCount64(word)); n >= count {
			n -= count
			continue
		}
		for ; n > 0; n-- {
			word &= word - 1
		}
		return x.index + int64(64*i+bits.TrailingZeros64(word))
	}
	return x.index + extentSpan - 1 // only a damaged snapshot has fewer places than entries
}

// end returns the index after the extent's last entry.
func (x *sequenceExtent) end() int64 { return x.nth(x.count-1) + 1 }

// Sequencer numbers and stamps the entries that start in a log, and decides which copies of other regions' entries
// follow on. It goes by what the log will have once the appends under way are stored, so that none waits for an
// earlier one. It does no I/O and reads no clock, so the simulation of replication runs it too.
type Sequencer struct {
	// Stored are the log's marks, which it only reads, and Pending those of the entries that it has admitted.
	Stored  *Marks
	Pending Marks
	Clock   Clock
	// changed has the marks of other origins that have moved since the log's last own entry. It is all that the next
	// one has to tell if continues says that this Sequencer has numbered that one.
	changed   Marks
	continues bool
}

func (s *Sequencer) mark(origin Origin) uint64 { return max(s.Pending.Of(origin), s.Stored.Of(origin)) }

// Reached reports whether the next entry would be stored after some marks.
func (s *Sequencer) Reached(marks Marks) bool {
	for origin, mark := range marks.All() {
		if s.mark(origin) < mark {
			return false
		}
	}
	return true
}

// Number gives an entry that starts in the log the next number of own, unless it is local. Only a region of version 2
// may stamp it too.
func (s *Sequencer) Number(e *Entry, own Origin, stamp bool) {
	if !e.Local {
		e.Origin, e.Sequence = own, s.mark(own)+1
		s.Pending.Set(own, e.Sequence)
	}
	if stamp {
		s.Clock.Stamp(e, own)
		e.Seen = s.takeSeen(e)
	}
}

// AdmitCopy takes a copy that is its origin's next entry, or returns why not. That is all it takes to store each entry once.
func (s *Sequencer) AdmitCopy(e *Entry, own Origin, now time.Time) error {
	mark, start := s.mark(e.Origin), e.Sequence
	if e.Kind == Gap {
		start = e.GapStart
	}
	switch {
	case e.Sequence <= mark:
		return ErrDuplicate
	case e.Origin == own || e.Local:
		return fmt.Errorf("entry %d cannot be a copy: it claims to start in this log", e.Sequence)
	case start > mark+1:
		return ErrOutOfOrder
	}
	s.Pending.Set(e.Origin, e.Sequence)
	s.noteChanged(e.Origin)
	e.Late = s.Clock.Receive(e, now)
	return nil
}

// seenInterval is how often an origin's entry lists all that its writer holds, and not only what has changed.
const seenInterval = 64

func (s *Sequencer) noteChanged(origin Origin) { s.changed.Set(origin, s.mark(origin)) }

// takeSeen returns the Seen of the log's next entry.
func (s *Sequencer) takeSeen(e *Entry) Marks {
	if e.Local {
		return nil
	}
	if !s.continues || e.Sequence == firstSequence || e.Sequence%seenInterval == 0 {
		for _, marks := range [...]Marks{*s.Stored, s.Pending} {
			for origin := range marks.All() {
				if origin != e.Origin {
					s.noteChanged(origin)
				}
			}
		}
	}
	seen := s.changed
	s.changed, s.continues = nil, true
	return seen
}

// SeenBy returns how far the writer of an entry held the other origins when it wrote it. The marks may be lower,
// or absent, if the entries of its origin just before it are trimmed or were passed over, or came in version 1.
func (l *Log) SeenBy(ctx context.Context, index int64) (Marks, error) {
	l.mu.Lock()
	origin, number := l.summary.sequenceIndex.numberAt(index)
	l.mu.Unlock()
	// Whatever the writer held lies before its entry here too.
	unknown, seen := l.Sequences.MarksBefore(index).Without(func(other Origin, mark uint64) bool { return other == origin || mark == 0 }), Marks{}
	for ; number > 0 && len(unknown) > 0; number-- {
		entries, err := l.WithTrimmedSurvivors().Read(ctx, index, 1, 1)
		if err != nil {
			return nil, err
		}
		if len(entries) == 0 || entries[0].Origin != origin || entries[0].Sequence != number {
			break
		}
		for other, mark := range entries[0].Seen.All() {
			seen.Raise(other, mark)
			unknown = unknown.Without(func(o Origin, _ uint64) bool { return o == other })
		}
		if number%seenInterval == 0 || number == 1 {
			break
		}
		index = l.Sequences.IndexAfter(origin, number-2)
	}
	return seen, nil
}
