// Package messageid makes the message ids that clients see, and reads those that they name.
//
// On a topic that has never had a peer, an id is the entry's position. Otherwise it is portable, and has two halves:
//
//   - The entry id names the message by its origin and number, which any region can look up.
//   - The ledger id orders it. Stock consumers drop a message whose id is not above one that they have acked
//     cumulatively or sought to, so ids must rise along a log, and from one region to the next.
//
// The order is an epoch, shifted, plus the entry's index. The epoch is the number of the entry's ledger, unless the
// consumer's subscription has a higher one: it is given one when a consumer may have had higher ids from elsewhere.
package messageid

import (
	"fmt"
	"hash/crc32"

	"github.com/geminga-mq/geminga/storage"
)

// The widths of an id's fields.
//
//	ledger id:  0 | 1 | order (54) | log's tag, low part (8)
//	entry id:   0 | 1 | log's tag, high part (7) | name (52) | unnumbered (1) | side (2)
const (
	lowTagBits, highTagBits = 8, 7
	nameBits                = 52
	nameShift               = 3
	nameMask                = 1<<nameBits - 1
	unnumberedBit           = 1 << 2
	sideMask                = unnumberedBit - 1

	// epochShift leaves an order's low bits to the index, so that they tell apart this many entries in a row.
	epochShift = 14
	epochSpan  = 1 << epochShift
)

// adjustment says whether a client has added one to an entry id or taken one off. Java's readers and cumulative acks
// name the entry before a message that way, and Flink the one after.
type adjustment int64

const (
	before adjustment = iota
	at
	after
)

// id is a portable id, taken apart.
type id struct {
	order int64
	tag   uint16 // of the log that gave it out
	name
	side adjustment
}

// name says which entry an id stands for.
type name struct {
	// number is the entry's number plus its origin's base, so that it holds both.
	number uint64
	// unnumbered says that the entry has none. The number is then that of the last numbered entry before it, and the order's low
	// bits tell how far before. Where there is no such entry within epochSpan, it is the index plus a base of the log's own.
	unnumbered bool
}

func (i id) encode() storage.Position {
	entry := storage.PortableBit | int64(i.tag>>lowTagBits)<<(nameBits+nameShift) | int64(i.number)<<nameShift | int64(i.side)
	if i.unnumbered {
		entry |= unnumberedBit
	}
	return storage.Position{Ledger: storage.PortableBit | i.order<<lowTagBits | int64(i.tag&(1<<lowTagBits-1)), Entry: entry}
}

// decode takes a position that is Portable.
func decode(p storage.Position) (id, error) {
	ledger, entry := p.Ledger&^storage.PortableBit, p.Entry&^storage.PortableBit
	i := id{
		order: ledger >> lowTagBits,
		tag:   uint16(entry>>(nameBits+nameShift)<<lowTagBits | ledger&(1<<lowTagBits-1)),
		name:  name{number: uint64(entry>>nameShift) & nameMask, unnumbered: entry&unnumberedBit != 0},
		side:  adjustment(entry & sideMask),
	}
	if i.side > after {
		return i, fmt.Errorf("%d:%d is %w: on a replicated topic, only 1 can be added to an entry id or taken off it", p.Ledger, p.Entry, ErrInvalid)
	}
	return i, nil
}

func (i id) on(s adjustment) id {
	i.side = s
	return i
}

func orderOf(epoch, index int64) int64 { return epoch<<epochShift + index }

// epochAbove returns the lowest epoch that puts the entries from an index on above an order.
func epochAbove(order, index int64) int64 { return max((order-index)>>epochShift+1, 0) }

// baseOf hashes an incarnation to the start of its range of names, so that the ranges of different origins lie far
// apart.
func baseOf(incarnation uint64) uint64 { return incarnation * 0x9e3779b97f4a7c15 >> (64 - nameBits) }

func numberedName(origin storage.Origin, number uint64) name {
	return name{number: (baseOf(origin.Incarnation) + number) & nameMask}
}

// logIdentity tells a log from those of the same topic in other regions, and from earlier ones here.
func logIdentity(region string, created int64) uint64 {
	return uint64(crc32.ChecksumIEEE(fmt.Append(nil, region, "/", created)))
}
