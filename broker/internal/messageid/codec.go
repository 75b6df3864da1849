package messageid

import (
	"errors"
	"maps"
	"math"
	"slices"
	"sync/atomic"

	"github.com/geminga-mq/geminga/storage"
)

var (
	// ErrInvalid is something that no region has given out.
	ErrInvalid = errors.New("not a message id")
	// ErrForeign is an id that means nothing in this region.
	ErrForeign = errors.New("from another region")
)

// maxAhead is how far beyond an origin's mark a name is still taken for one of that origin's.
const maxAhead = 1 << 32

// codec turns one log's entries into portable ids and back. It does no I/O.
type codec struct {
	log  *storage.Log
	tag  uint16
	base uint64 // of the names that hold an index
	// origins are those that the log had when a name last matched none.
	origins atomic.Pointer[[]storage.Origin]
}

func (c *codec) open(log *storage.Log, region string) {
	identity := logIdentity(region, log.Created())
	c.log, c.tag, c.base = log, uint16(identity&(1<<(lowTagBits+highTagBits)-1)), baseOf(identity)
	c.origins.Store(new([]storage.Origin))
}

// idOf returns an entry's id for a subscription of some epoch.
func (c *codec) idOf(index int64, position storage.Position, n name, epoch int64) id {
	return id{order: orderOf(max(epoch, position.LedgerNumber()), index), tag: c.tag, name: n, side: at}
}

// nameAt returns the name of the entry at an index.
func (c *codec) nameAt(index int64) name {
	last, found := c.log.NumberedAt(index)
	if !found || index-last.Index >= epochSpan {
		return name{number: (c.base + uint64(index)) & nameMask, unnumbered: true}
	}
	n := numberedName(last.Origin, last.Number)
	n.unnumbered = last.Index < index
	return n
}

// lookupResult is what a log knows of an id's name.
type lookupResult struct {
	// origin and number are those in the name, or zero if the log knows of no such origin.
	origin storage.Origin
	number uint64
	storage.Location
	// own says that this log gave the id out, for the entry at Next.
	own bool
}

// find looks an id up. For an unnumbered entry of another log, it finds the numbered one before it.
func (c *codec) find(i id) lookupResult {
	if index := int64((i.number - c.base) & nameMask); i.unnumbered && i.tag == c.tag {
		if _, end := c.log.Bounds(); index < end {
			return c.unnumberedAt(index, i, lookupResult{})
		}
	}
	f := c.findNumber(i.number)
	if f.number == 0 {
		c.origins.Store(new(slices.Collect(maps.Keys(c.log.Marks()))))
		f = c.findNumber(i.number)
	}
	switch {
	case !f.Exact || i.tag != c.tag:
	case !i.unnumbered:
		f.own = f.issued(i)
	default:
		if index := f.Next + (i.order-f.Next)%epochSpan; index > f.Next && c.nameAt(index) == i.name {
			return c.unnumberedAt(index, i, f)
		}
	}
	return f
}

func (c *codec) findNumber(named uint64) lookupResult {
	f := lookupResult{number: math.MaxUint64}
	for _, origin := range *c.origins.Load() {
		if number := (named - baseOf(origin.Incarnation)) & nameMask; number < f.number {
			f.origin, f.number = origin, number
		}
	}
	f.Location = c.log.FindNumber(f.origin, f.number)
	if f.number == 0 || f.number > f.Mark+maxAhead {
		return lookupResult{}
	}
	return f
}

// unnumberedAt returns the entry at an index if an id was given out for it, and otherwise what else is known.
func (c *codec) unnumberedAt(index int64, i id, otherwise lookupResult) lookupResult {
	held := c.log.WithTrimmedSurvivors()
	f := lookupResult{Location: storage.Location{Previous: index - 1, Next: index, Exact: true}}
	if _, end := held.Bounds(); index >= end {
		return otherwise
	}
	if held.Next(index) == index {
		f.Position, f.Held = held.PositionOf(index), true
	}
	f.own = f.issued(i)
	if !f.own {
		return otherwise
	}
	return f
}

// issued reports whether an id's order can be that of the entry. It cannot if the id is older than the entry's
// ledger, as when the region has been put back from a copy since.
func (f *lookupResult) issued(i id) bool {
	return (i.order-f.Next)%epochSpan == 0 && i.order >= orderOf(f.Position.LedgerNumber(), f.Next)
}

// reused reports whether an id's number may have stood for another message, which was lost when the region was put back.
func (c *codec) reused(f *lookupResult, i id) bool {
	if _, numberedHere := c.log.Own().Count(f.origin, f.number); f.own || !numberedHere {
		return false
	}
	return f.number > f.Mark || f.Held && i.tag == c.tag && !i.unnumbered
}
