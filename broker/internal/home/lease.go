package home

import (
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/lease"
)

var processStart = time.Now()

// clock is monotonic, and goes on while the process is stopped.
func clock() lease.Time { return time.Since(processStart) }

// Lease is one unbroken period in which this broker may serve a namespace. Once it has been found to be over it stays
// so, and a client that was refused anything under it is refused all that follows.
type Lease struct {
	// id comes first, so that a comparison of two leases ends before it reads until.
	id    uint64
	until atomic.Int64 // zero once it is over
}

// Over reports whether the lease has ended. It reads the clock, so it is right from the first
// instant after a pause. A nil lease stands for a namespace that needs none, and is never over.
func (l *Lease) Over() bool {
	if l == nil {
		return false
	}
	for {
		until := l.until.Load()
		if lease.Time(until) > clock() {
			return false
		}
		if l.until.CompareAndSwap(until, 0) {
			return true
		}
	}
}

// extend reports false if the lease is over.
func (l *Lease) extend(until lease.Time) bool {
	before := l.until.Load()
	return lease.Time(before) > clock() && l.until.CompareAndSwap(before, int64(until))
}

func (l *Lease) end() { l.until.Store(0) }
