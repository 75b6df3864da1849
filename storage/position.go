package storage

import (
	"math"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// Stock consumers drop a message whose id is lower than one they have acked or sought, and two regions' positions have
// no order. So where clients are shown positions, the bits above a ledger's id hold an epoch, which counts failovers.
const epochShift = 53

// PortableBit is set in both halves of a portable message id, which is no position: only the broker can read it.
const PortableBit = 1 << 62

// Portable reports whether what a client has named is a portable id.
func (p Position) Portable() bool {
	return p.Ledger >= PortableBit && p.Entry >= PortableBit && p.Ledger != math.MaxInt64
}

// WithEpoch returns the position as a client is to see it in a failover epoch.
func (p Position) WithEpoch(epoch int) Position {
	if p.Ledger >= 0 && !p.Portable() {
		p.Ledger |= int64(epoch) << epochShift
	}
	return p
}

// SplitEpoch undoes WithEpoch for a position that a client has sent. The two ends of a log and portable ids have no
// epoch.
func (p Position) SplitEpoch() (plain Position, epoch int) {
	if p.Ledger < 0 || p.Ledger == math.MaxInt64 || p.Portable() {
		return p, 0
	}
	return Position{Ledger: p.Ledger & (1<<epochShift - 1), Entry: p.Entry}, int(p.Ledger >> epochShift)
}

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
