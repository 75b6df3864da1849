package geo

import "sync"

const (
	queueLimit  = 48 << 20 // bytes in one queue
	queueCharge = 128      // per datagram, so that empty ones are bounded too
)

type datagram struct {
	node, service string
	parts         [][]byte
}

// outbox holds the datagrams that wait for a connection. Leases and the catalog have queues of their own, which go
// first, so that neither a vote nor an admin's change waits for a backlog of messages to cross a slow link.
type outbox struct {
	wake chan struct{} // holds a token after add

	mu     sync.Mutex
	queues [3]sendQueue
}

type sendQueue struct {
	queue []datagram
	bytes int
}

// add lets a datagram above the limit into an empty queue; otherwise it could never be sent.
func (o *outbox) add(d datagram) bool {
	l, cost := &o.queues[2], sizeOf(d.parts)+queueCharge
	switch d.service {
	case LeaseService:
		l = &o.queues[0]
	case catalogService:
		l = &o.queues[1]
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if l.bytes > 0 && l.bytes+cost > queueLimit {
		return false
	}
	l.queue = append(l.queue, d)
	l.bytes += cost
	select {
	case o.wake <- struct{}{}:
	default:
	}
	return true
}

func (o *outbox) next() (d datagram, ok bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for i := range o.queues {
		if l := &o.queues[i]; len(l.queue) > 0 {
			d, l.queue[0] = l.queue[0], datagram{}
			l.queue = l.queue[1:]
			l.bytes -= sizeOf(d.parts) + queueCharge
			return d, true
		}
	}
	return d, false
}
