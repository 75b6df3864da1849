package messageid

import (
	"fmt"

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
		return i, fmt.Errorf("%d:%d is %w: on a replicated topic, only 1 can be added to an entry id or taken off it", p.Ledger, p.Entry, ErrInvalid)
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
