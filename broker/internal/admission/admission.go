// Package admission limits the number of client connections.
//
// Each frontend has one [ConnLimiter], which gives every new connection a [Ticket]. A connection beyond the limit stays
// open for a moment, so that its client can be told why it is refused.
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
	// A refused connection stays open for refusalGrace, so that its first request can be answered with the reason.
	// While maxRefused are open, further ones are closed at once.
	refusalGrace = 5 * time.Second
	maxRefused   = 256

	// maxConnsUnderMemoryPressure is how many connections a node that is short of memory still takes.
	maxConnsUnderMemoryPressure = 1000

	warnEvery = time.Minute
)

// Limits bound the connections of one frontend. Zero is no limit.
type Limits struct {
	Total, PerAddress int
	// FileShare caps Total at 1/FileShare of the process's limit on open files. Storage needs the rest, and fails
	// without them.
	FileShare int
}

// ConnLimiter counts and limits one protocol's connections.
type ConnLimiter struct {
	protocol         string
	limits           Limits
	totalLimitSource string // what set limits.Total, for the error text
	logger           *slog.Logger

	mu                sync.Mutex
	admitted, refused int
	byAddress         map[string]int
	lastWarning       time.Time
}

func NewConnLimiter(protocol string, limits Limits, logger *slog.Logger) *ConnLimiter {
	l := &ConnLimiter{
		protocol: protocol, limits: limits, totalLimitSource: "broker.maxConnections", logger: logger,
		byAddress: map[string]int{},
	}
	var files syscall.Rlimit
	if limits.FileShare > 0 && syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) == nil {
		if share := files.Cur / uint64(limits.FileShare); share < uint64(limits.Total) {
			l.limits.Total, l.totalLimitSource = int(share), fmt.Sprintf("1/%d of its limit on open files, ulimit -n", limits.FileShare)
		}
	}
	return l
}

type Ticket struct {
	// Refusal, if set, is to be told to the client in answer to whatever it asks first.
	Refusal error
	// Release stops counting the connection. It may be called more than once.
	Release func()
}

// Admit counts a new connection. One from a node stands for many clients, so its address does not count.
func (l *ConnLimiter) Admit(socket net.Conn, fromNode bool) Ticket {
	var address string
	if !fromNode && l.limits.PerAddress > 0 {
		address, _, _ = net.SplitHostPort(socket.RemoteAddr().String())
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.limits.Total > 0 && l.admitted >= l.limits.Total:
		return l.refuse(socket, fmt.Errorf("the node has reached its limit of %d %s connections (%s)", l.limits.Total, l.protocol, l.totalLimitSource))
	case l.admitted >= maxConnsUnderMemoryPressure && memory.Short():
		return l.refuse(socket, fmt.Errorf("the node is short of memory, and has %d %s connections (memoryBudget)", l.admitted, l.protocol))
	case address != "" && l.byAddress[address] >= l.limits.PerAddress:
		return l.refuse(socket, fmt.Errorf("%s has reached its limit of %d %s connections to this node (broker.maxConnectionsPerAddress)",
			address, l.limits.PerAddress, l.protocol))
	}
	l.admitted++
	l.byAddress[address]++
	return l.ticket(nil, func() {
		l.admitted--
		l.byAddress[address]--
		if l.byAddress[address] == 0 {
			delete(l.byAddress, address)
		}
	})
}

// refuse is called with l.mu held.
func (l *ConnLimiter) refuse(socket net.Conn, why error) Ticket {
	if time.Since(l.lastWarning) > warnEvery {
		l.lastWarning = time.Now()
		l.logger.Warn("turning connections away", "reason", why)
	}
	if l.refused >= maxRefused {
		_ = socket.Close()
		return Ticket{Refusal: why, Release: func() {}}
	}
	l.refused++
	cut := time.AfterFunc(refusalGrace, func() { _ = socket.Close() })
	return l.ticket(why, func() {
		cut.Stop()
		l.refused--
	})
}

func (l *ConnLimiter) ticket(refusal error, undo func()) Ticket {
	return Ticket{Refusal: refusal, Release: sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		undo()
	})}
}
