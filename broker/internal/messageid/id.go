package messageid

import (
	"fmt"
	"hash/crc32"
	"math"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// The widths of an id's fields.
//
//	ledger id:  0 | 1 | order (54) | log's tag, low part (8)
//	entry id:   0 | 1 | log's tag, high part (7) | key (52) | unnumbered (1) | adjustment (2)
const (
	lowTagBits, highTagBits = 8, 7
	keyBits                 = 52
	keyShift                = 3
	keyMask                 = 1<<keyBits - 1
	unnumberedBit           = 1 << 2
	adjustmentMask          = unnumberedBit - 1

	// epochShift leaves an order's low bits to the index, so that they tell apart this many entries in a row.
	epochShift = 14
	epochSpan  = 1 << epochShift
)

// adjustment says whether a client has added one to an entry id or taken one off. Java's readers and cumulative acks
// name the entry before a message that way, and Flink the one after.
type adjustment int64

const (
	minusOne adjustment = iota
	unadjusted
	plusOne
)

// portableID is a portable id, taken apart.
type portableID struct {
	order  int64  // see orderOf
	logTag uint16 // of the log that gave it out
	entryKey
	adjust adjustment
}

// entryKey says which entry an id stands for, in a way that holds in every region.
type entryKey struct {
	// number is the entry's number plus its origin's base, so that it holds both.
	number uint64
	// unnumbered says that the entry has none. The number is then that of the last numbered entry before it, and the order's low
	// bits tell how far before. Where there is no such entry within epochSpan, it is the index plus a base of the log's own.
	unnumbered bool
}

func (i portableID) encode() storage.Position {
	entry := storage.PortableBit | int64(i.logTag>>lowTagBits)<<(keyBits+keyShift) | int64(i.number)<<keyShift | int64(i.adjust)
	if i.unnumbered {
		entry |= unnumberedBit
	}
	return storage.Position{Ledger: storage.PortableBit | i.order<<lowTagBits | int64(i.logTag&(1<<lowTagBits-1)), Entry: entry}
}

// decode takes a position that is Portable.
func decode(p storage.Position) (portableID, error) {
	ledger, entry := p.Ledger&^storage.PortableBit, p.Entry&^storage.PortableBit
	i := portableID{
		order:    ledger >> lowTagBits,
		logTag:   uint16(entry>>(keyBits+keyShift)<<lowTagBits | ledger&(1<<lowTagBits-1)),
		entryKey: entryKey{number: uint64(entry>>keyShift) & keyMask, unnumbered: entry&unnumberedBit != 0},
		adjust:   adjustment(entry & adjustmentMask),
	}
	if i.adjust > plusOne {
		return i, errInvalid(p, "on a replicated topic, only 1 can be added to an entry id or taken off it")
	}
	return i, nil
}

func (i portableID) adjusted(s adjustment) portableID {
	i.adjust = s
	return i
}

// orderOf returns the number by which clients compare ids. It rises with the index, and with the epoch.
func orderOf(epoch, index int64) int64 { return epoch<<epochShift + index }

// epochAbove returns the lowest epoch that puts the entries from an index on above an order.
func epochAbove(order, index int64) int64 { return max((order-index)>>epochShift+1, 0) }

// baseOf hashes an incarnation to the start of its range of keys, so that the ranges of different origins lie far
// apart.
func baseOf(incarnation uint64) uint64 { return incarnation * 0x9e3779b97f4a7c15 >> (64 - keyBits) }

func numberedKey(origin storage.Origin, number uint64) entryKey {
	return entryKey{number: (baseOf(origin.Incarnation) + number) & keyMask}
}

func errInvalid(p storage.Position, why string) error {
	return errcode.Invalid.Errorf("%d:%d is not a message id: %s", p.Ledger, p.Entry, why)
}

// maxAhead is how far beyond an origin's mark a key is still taken for one of that origin's.
const maxAhead = 1 << 32

// codec turns one log's entries into portable ids and back. It does no I/O.
type codec struct {
	log    *storage.Log
	logTag uint16
	base   uint64 // of the keys that hold an index
	// origins are those that the log had when a key last matched none.
	origins atomic.Pointer[[]storage.Origin]
}

func newCodec(log *storage.Log, region string) *codec {
	// This tells the log from those of the same topic in other regions, and from earlier ones here.
	identity := uint64(crc32.ChecksumIEEE(fmt.Append(nil, region, "/", log.Created())))
	c := &codec{log: log, logTag: uint16(identity & (1<<(lowTagBits+highTagBits) - 1)), base: baseOf(identity)}
	c.origins.Store(new([]storage.Origin))
	return c
}

// idOf returns an entry's id for a subscription of some epoch.
func (c *codec) idOf(index int64, position storage.Position, n entryKey, epoch int64) portableID {
	return portableID{order: orderOf(max(epoch, position.LedgerNumber()), index), logTag: c.logTag, entryKey: n, adjust: unadjusted}
}

func (c *codec) keyAt(index int64) entryKey {
	last, found := c.log.Sequences.NumberedAt(index)
	if !found || index-last.Index >= epochSpan {
		return entryKey{number: (c.base + uint64(index)) & keyMask, unnumbered: true}
	}
	n := numberedKey(last.Origin, last.Number)
	n.unnumbered = last.Index < index
	return n
}

// lookupResult is what a log knows of an id's key.
type lookupResult struct {
	// origin and number are those in the key, or zero if the log knows of no such origin.
	origin storage.Origin
	number uint64
	storage.Location
	// issuedHere says that this log gave the id out, for the entry at Next.
	issuedHere bool
}

// find looks an id up. For an unnumbered entry of another log, it finds the numbered one before it.
func (c *codec) find(i portableID) lookupResult {
	if index := int64((i.number - c.base) & keyMask); i.unnumbered && i.logTag == c.logTag {
		if _, end := c.log.Bounds(); index < end {
			return c.unnumberedAt(index, i, lookupResult{})
		}
	}
	f := c.findNumber(i.number)
	if f.number == 0 {
		c.origins.Store(new(c.log.Sequences.Marks().Origins()))
		f = c.findNumber(i.number)
	}
	switch {
	case !f.Exact || i.logTag != c.logTag:
	case !i.unnumbered:
		f.issuedHere = f.fitsOrder(i)
	default:
		if index := f.Next + (i.order-f.Next)%epochSpan; index > f.Next && c.keyAt(index) == i.entryKey {
			return c.unnumberedAt(index, i, f)
		}
	}
	return f
}

func (c *codec) findNumber(named uint64) lookupResult {
	f := lookupResult{number: math.MaxUint64}
	for _, origin := range *c.origins.Load() {
		if number := (named - baseOf(origin.Incarnation)) & keyMask; number < f.number {
			f.origin, f.number = origin, number
		}
	}
	f.Location = c.log.Sequences.FindNumber(f.origin, f.number)
	if f.number == 0 || f.number > f.Mark+maxAhead {
		return lookupResult{}
	}
	return f
}

// unnumberedAt returns the entry at an index if an id was given out for it, and otherwise what else is known.
func (c *codec) unnumberedAt(index int64, i portableID, otherwise lookupResult) lookupResult {
	held := c.log.WithTrimmedSurvivors()
	f := lookupResult{Location: storage.Location{Previous: index - 1, Next: index, Exact: true}, issuedHere: true}
	if _, end := held.Bounds(); index >= end {
		return otherwise
	}
	if held.Next(index) == index {
		f.Position, f.Held = held.PositionOf(index), true
	}
	if !f.fitsOrder(i) {
		return otherwise
	}
	return f
}

// fitsOrder reports whether an id's order can be that of the entry. It cannot if the id is older than the entry's
// ledger, as when the region has been put back from a copy since.
func (f *lookupResult) fitsOrder(i portableID) bool {
	return (i.order-f.Next)%epochSpan == 0 && i.order >= orderOf(f.Position.LedgerNumber(), f.Next)
}

// mayBeReused reports whether an id's number may have stood for another message, which was lost when the region was put back.
func (c *codec) mayBeReused(f *lookupResult, i portableID) bool {
	if _, numberedHere := c.log.Origins.Own().Count(f.origin, f.number); f.issuedHere || !numberedHere {
		return false
	}
	return f.number > f.Mark || f.Held && i.logTag == c.logTag && !i.unnumbered
}

// holds reports whether the log has the very message that an id stands for.
func (c *codec) holds(f *lookupResult, i portableID) bool {
	return f.Held && (f.issuedHere || !i.unnumbered && !c.mayBeReused(f, i))
}
