package storage

import "math"

// Stock consumers drop a message whose id is lower than one they have acked or sought, and two regions'
// ids have no order. So clients are shown a ledger's id with a count of failovers in the bits above it.
const moveShift = 53

// Moved returns the position as a client is to see it after so many moves.
func (p Position) Moved(count int) Position {
	if p.Ledger >= 0 {
		p.Ledger |= int64(count) << moveShift
	}
	return p
}

// Unmoved takes apart a position that a client has sent. The two ends of a log have no count.
func (p Position) Unmoved() (plain Position, count int) {
	if p.Ledger < 0 || p.Ledger == math.MaxInt64 {
		return p, 0
	}
	return Position{Ledger: p.Ledger & (1<<moveShift - 1), Entry: p.Entry}, int(p.Ledger >> moveShift)
}

// Released returns, for each origin, the highest number that the log no longer keeps.
func (l *Log) Released() Marks {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.summary.numbering.through(l.chain.first)
}

// Produced returns the highest stored sequence id of each producer that is deduplicated.
func (l *Log) Produced() map[string]int64 {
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
