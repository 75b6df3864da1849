package home

import (
	"iter"
	"math"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/lease"
	"github.com/geminga-mq/geminga/policy"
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

// leaseTable has a broker's leases, by namespace. Keeper.mu guards it.
type leaseTable struct {
	// held has the leases that the machine last yielded, and latest also those that have ended since.
	held, latest map[string]*Lease
	changed      map[string]bool // since the watcher was last told
	lastID       uint64
}

// update extends or begins the leases that the machine yields, and ends the others.
func (t *leaseTable) update(leases iter.Seq2[string, lease.Time]) (begun, ended int) {
	held := make(map[string]*Lease, len(t.held))
	for name, until := range leases {
		l := t.held[name]
		if l == nil || !l.extend(until) {
			begun++
			t.lastID++
			l = &Lease{id: t.lastID}
			l.until.Store(int64(until))
			t.latest[name], t.changed[name] = l, true
		}
		held[name] = l
	}
	for name, l := range t.held {
		if held[name] != l {
			ended++
			l.until.Store(0)
			t.changed[name] = true
		}
	}
	t.held = held
	return begun, ended
}

// dropAllBut lets go of the namespaces that no longer have the policy, whose receipts need no lease.
func (t *leaseTable) dropAllBut(terms map[string]policy.Term) (dropped bool) {
	for name, l := range t.latest {
		if _, needed := terms[name]; !needed {
			l.extend(math.MaxInt64)
			delete(t.latest, name)
			delete(t.held, name)
			t.changed[name], dropped = true, true
		}
	}
	return dropped
}
