package storage

import (
	"math/bits"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// What message ids need of a log: the way between an entry's index and its origin's number, and the numbers of ledgers.

// Numbered is an entry as every region knows it, and where this log has it.
type Numbered struct {
	Origin Origin
	Number uint64
	Index  int64
}

// NumberedAt returns the last numbered entry at or before an index, as far as the log remembers. It reads no entry.
func (l *Log) NumberedAt(index int64) (last Numbered, found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.sequenceIndex.at(index)
}

func (n sequenceIndex) at(index int64) (last Numbered, found bool) {
	for i := range n {
		o := &n[i]
		x := o.extent(sort.Search(len(o.extents), func(i int) bool { return o.extent(i+1).index > index }))
		if count := x.before(index + 1); count > 0 {
			if at := x.nth(count - 1); !found || at > last.Index {
				last, found = Numbered{o.origin, x.number + uint64(count) - 1, at}, true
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
func (l *Log) FindNumber(origin Origin, number uint64) Location {
	l.mu.Lock()
	defer l.mu.Unlock()
	entries := l.summary.sequenceIndex.forOrigin(origin)
	if entries == nil {
		return Location{Previous: -1, Next: l.chain.end}
	}
	at := entries.locate(number, l.chain.first, l.chain.end)
	switch c := l.compacted.Load(); {
	case !at.Exact:
	case at.Next >= l.chain.first:
		at.Position, at.Held = l.chain.positionOf(at.Next), true
	case c != nil && c.Entries > 0 && c.indexes.Contains(uint64(at.Next)):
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

// LedgerTick is the time for which a ledger's number stands. A region's numbers only grow, and catch up with its clock at each start.
const LedgerTick = ledger.ClockTick

// LedgerNumberAt returns the number that stands for a time.
func LedgerNumberAt(t time.Time) int64 { return ledger.ClockNumber(t) }

// LedgerNumber returns the number of a position's ledger, or 0 if it has none.
func (p Position) LedgerNumber() int64 { return ledger.NumberOf(max(p.Ledger, 0)) }

// StartOfLedgerNumber returns a position before the ledgers that have a number or a higher one, and after all others.
func StartOfLedgerNumber(number int64) Position {
	return Position{Ledger: ledger.FirstID(number), Entry: -1}
}

// SkipLedgerNumbers has the entries that are appended from now on go into a ledger with at least that number.
// It is not durable until such a ledger has been made.
func (l *Log) SkipLedgerNumbers(number int64) {
	l.service.ledgers.SkipTo(number)
	l.mu.Lock()
	if l.open != nil && ledger.NumberOf(l.open.segment.Ledger) < number {
		l.open.full = true
	}
	l.advanceAndUnlock()
}
