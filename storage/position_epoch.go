package storage

import "math"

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

// TrimmedThrough returns, for each origin, the highest number that the log no longer keeps.
func (l *Log) TrimmedThrough() Marks {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.sequenceIndex.through(l.chain.first)
}

// LastSequenceIDs returns the highest stored sequence id of each producer that is deduplicated.
func (l *Log) LastSequenceIDs() map[string]int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	last := make(map[string]int64, len(l.summary.producers))
	for name, p := range l.summary.producers {
		if p.time != 0 {
			last[name] = p.last
		}
	}
	return last
}
