// Package admission counts the connections of a door, and turns away those beyond its limits.
package admission

import (
	"fmt"
	"log/slog"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	// A connection that is turned away stays open for grace, so that it can ask and be told why.
	// Beyond maxRefused of those, it is closed at once.
	refusalGrace = 5 * time.Second
	maxRefused   = 256

	// maxConnsUnderMemoryPressure is how many connections a node that is short of memory still takes.
	maxConnsUnderMemoryPressure = 1000

	warnEvery = time.Minute
)

// Limits bound the connections of one door. Zero is no limit.
type Limits struct {
	Total, PerAddress int
	// FileShare keeps Total within one part in so many of the process's limit on open files.
	// Storage needs the rest, and fails without.
	FileShare int
}

// ConnLimiter is the count of one protocol's connections.
type ConnLimiter struct {
	protocol         string
	limits           Limits
	totalLimitSource string // of limits.Total
	logger           *slog.Logger

	mu                sync.Mutex
	admitted, refused int
	byAddress         map[string]int
	lastWarning       time.Time
}

// NewConnLimiter returns a door with no connections.
func NewConnLimiter(protocol string, limits Limits, logger *slog.Logger) *ConnLimiter {
	d := &ConnLimiter{protocol: protocol, limits: limits, totalLimitSource: "broker.maxConnections", logger: logger, byAddress: map[string]int{}}
	var files syscall.Rlimit
	if limits.FileShare > 0 && syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) == nil {
		if share := files.Cur / uint64(limits.FileShare); share < uint64(limits.Total) {
			d.limits.Total, d.totalLimitSource = int(share), fmt.Sprintf("1/%d of its limit on open files, ulimit -n", limits.FileShare)
		}
	}
	return d
}

// Ticket is one connection's place.
type Ticket struct {
	// Refusal, if set, is to be told to the client in answer to whatever it asks first.
	Refusal error
	// Release gives the place back. It may be called more than once.
	Release func()
}

// Admit counts a new connection. One from a node stands for many clients, so its address does not count.
func (d *ConnLimiter) Admit(socket net.Conn, fromNode bool) Ticket {
	var address string
	if !fromNode && d.limits.PerAddress > 0 {
		address, _, _ = net.SplitHostPort(socket.RemoteAddr().String())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.limits.Total > 0 && d.admitted >= d.limits.Total:
		return d.refuse(socket, fmt.Errorf("the node has reached its limit of %d %s connections (%s)", d.limits.Total, d.protocol, d.totalLimitSource))
	case d.admitted >= maxConnsUnderMemoryPressure && memory.Short():
		return d.refuse(socket, fmt.Errorf("the node is short of memory, and has %d %s connections (memoryBudget)", d.admitted, d.protocol))
	case address != "" && d.byAddress[address] >= d.limits.PerAddress:
		return d.refuse(socket, fmt.Errorf("%s has reached its limit of %d %s connections to this node (broker.maxConnectionsPerAddress)",
			address, d.limits.PerAddress, d.protocol))
	}
	d.admitted++
	d.byAddress[address]++
	return d.ticket(nil, func() {
		d.admitted--
		d.byAddress[address]--
		if d.byAddress[address] == 0 {
			delete(d.byAddress, address)
		}
	})
}

// refuse is called with d.mu held.
func (d *ConnLimiter) refuse(socket net.Conn, why error) Ticket {
	if time.Since(d.lastWarning) > warnEvery {
		d.lastWarning = time.Now()
		d.logger.Warn("turning connections away", "reason", why)
	}
	if d.refused >= maxRefused {
		_ = socket.Close()
		return Ticket{Refusal: why, Release: func() {}}
	}
	d.refused++
	cut := time.AfterFunc(refusalGrace, func() { _ = socket.Close() })
	return d.ticket(why, func() {
		cut.Stop()
		d.refused--
	})
}

func (d *ConnLimiter) ticket(refusal error, undo func()) Ticket {
	return Ticket{Refusal: refusal, Release: sync.OnceFunc(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		undo()
	})}
}
