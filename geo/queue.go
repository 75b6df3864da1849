package geo

import (
	"cmp"
	"container/heap"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	queueLimit  = 48 << 20 // bytes of control datagrams, and again of data
	queueCharge = 32       // for each datagram, so that empty ones count too

	// A quantum is what a flow may send in one turn. It follows the link's rate, and shrinks so that those of all flows
	// together stay within allQuanta.
	minQuantum, maxQuantum, allQuanta = 16 << 10, 1 << 20, 8 << 20
)

// Flow is a series of datagrams to one region, which leave in order and share the link fairly with other flows.
// The exported fields are set before it is used. The callbacks must not block, but may send.
type Flow struct {
	// Tenant makes it a flow of data. Tenants get equal parts of a link, and so do the flows of one tenant.
	// A flow with no tenant is of control datagrams, which overtake data.
	Tenant string
	// OnRoom, unless nil, is called when Room has returned zero and no longer would.
	OnRoom func()
	// OnLoss, unless nil, is called when the link has given up on a datagram. Others may be lost with no call.
	OnLoss func()

	queuedBytes, quantum, pending atomic.Int64
	// gathering says that a small datagram waits behind other flows. More could not leave any sooner, and cost both ends
	// far less as one. refused says that Room has returned zero since OnRoom was last called.
	gathering, refused atomic.Bool

	// The queue's lock guards these.
	share     share
	datagrams []*datagram
}

// Room returns how large the next datagram should be at most, or zero if enough is queued to keep the link busy.
func (f *Flow) Room() int {
	if room := f.room(); room > 0 {
		return room
	}
	f.refused.Store(true)
	return f.room() // the link may have taken more before it could see that
}

func (f *Flow) room() int {
	if quantum := cmp.Or(f.quantum.Load(), maxQuantum); f.queuedBytes.Load() < quantum && !f.gathering.Load() {
		return int(quantum)
	}
	return 0
}

// Pending returns how many of the latest datagrams the link is still working on. To repeat one would only waste it.
func (f *Flow) Pending() int { return int(f.pending.Load()) }

type datagram struct {
	flow          *Flow
	node, service string
	// inChunks says that it is sent in one go and not acknowledged, and not in packets.
	inChunks bool
	size     int
	// taken is how much has left the queue. The sender has yet to copy parts, but for the first copied bytes.
	taken, copied int
	parts         [][]byte
	// stream and id say where its first fragment went.
	stream, id uint64
}

func (d *datagram) appendNext(dst []byte, size int) []byte {
	for end := len(dst) + size; len(dst) < end; {
		rest := d.parts[0][d.copied:]
		n := min(len(rest), end-len(dst))
		dst, d.copied = append(dst, rest[:n]...), d.copied+n
		if n == len(rest) {
			d.parts, d.copied = d.parts[1:], 0
		}
	}
	if len(d.parts) == 0 {
		d.parts = nil // it waits for its ack without them
	}
	return dst
}

func (d *datagram) settle(lost bool) {
	d.flow.pending.Add(-1)
	if lost && d.flow.OnLoss != nil {
		d.flow.OnLoss()
	}
}

// share is a node in a tree of weighted fair queues: a class of datagrams, a tenant or a flow. Its parent serves the
// child whose turn would end first if all were served at once, so a quiet flow passes any number of busy ones.
type share struct {
	parent *share
	flow   *Flow // nil unless it is a leaf
	active shareHeap
	// clock is how many bytes each active child has been due so far.
	clock float64
	// served is how far it has got by its parent's clock, and turnEnd is where its turn ends.
	served, turnEnd float64
}

type shareHeap []*share

func (h shareHeap) Len() int           { return len(h) }
func (h shareHeap) Less(i, j int) bool { return h[i].turnEnd < h[j].turnEnd }
func (h shareHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *shareHeap) Push(s any)        { *h = append(*h, s.(*share)) }

func (h *shareHeap) Pop() any {
	last := len(*h) - 1
	(*h)[last], *h = nil, (*h)[:last]
	return nil
}

func (s *share) idle() bool {
	return len(s.active) == 0 && (s.flow == nil || len(s.flow.datagrams) == 0)
}

// next returns the flow whose turn it is, in a share that is not idle.
func (s *share) next() *Flow {
	for s.flow == nil {
		s = s.active[0]
	}
	return s.flow
}

func (s *share) startTurn(quantum int) {
	d := s.next().datagrams[0]
	s.turnEnd = s.served + float64(min(d.size-d.taken+queueCharge, quantum))
}

// queue holds the datagrams that wait for a link, and decides whose bytes go next. Any goroutine may add to it.
type queue struct {
	wake chan struct{} // holds a token after add

	mu            sync.Mutex
	closed        bool
	quantum       int
	activeFlows   int
	control, data class
	tenants       map[string]*share
	services      map[string]*Flow // for datagrams that come with no flow
}

type class struct {
	share
	bytes int
}

func newQueue() *queue {
	return &queue{wake: make(chan struct{}, 1), quantum: minQuantum, tenants: map[string]*share{}, services: map[string]*Flow{}}
}

func (q *queue) classOf(f *Flow) *class {
	if f.Tenant == "" {
		return &q.control
	}
	return &q.data
}

// add lets a datagram above the limit into an empty class; otherwise it could never be sent.
func (q *queue) add(d *datagram) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if d.flow == nil {
		d.flow = q.serviceFlow(d.service)
	}
	f, c := d.flow, q.classOf(d.flow)
	if q.closed || c.bytes > 0 && c.bytes+d.size+queueCharge > queueLimit {
		return false
	}
	c.bytes += d.size + queueCharge
	others := c.bytes - int(f.queuedBytes.Add(int64(d.size)))
	f.gathering.Store(d.size < q.quantum/2 && others > q.quantum)
	f.quantum.Store(int64(q.quantum))
	f.pending.Add(1)
	f.datagrams = append(f.datagrams, d)
	if len(f.datagrams) == 1 {
		q.activate(f)
	}
	tasks.Signal(q.wake)
	return true
}

func (q *queue) serviceFlow(service string) *Flow {
	if q.services[service] == nil {
		q.services[service] = &Flow{}
		if service == NonPersistentService {
			q.services[service].Tenant = " " + service // which no tenant can be called
		}
	}
	return q.services[service]
}

func (q *queue) activate(f *Flow) {
	q.activeFlows++
	f.share.flow, f.share.parent = f, &q.control.share
	if f.Tenant != "" {
		if q.tenants[f.Tenant] == nil {
			q.tenants[f.Tenant] = &share{parent: &q.data.share}
		}
		f.share.parent = q.tenants[f.Tenant]
	}
	for s, wasIdle := &f.share, true; wasIdle && s.parent != nil; s = s.parent {
		// Being idle earns nothing, and does not cancel what was taken ahead of the others.
		s.served = min(max(s.served, s.parent.clock), s.parent.clock+float64(q.quantum))
		s.startTurn(q.quantum)
		wasIdle = s.parent.idle()
		heap.Push(&s.parent.active, s)
	}
}

type fragment struct {
	*datagram
	offset, length int
}

func (f fragment) isLast() bool { return f.offset+f.length == f.size }

// take returns the next bytes to send: up to some number, or a whole datagram that goes in chunks. Control datagrams
// come first, but for no more than mostControl bytes while data waits.
func (q *queue) take(most, mostControl int) (next fragment, found bool) {
	q.mu.Lock()
	c := &q.control
	switch {
	case c.idle() && q.data.idle():
		q.mu.Unlock()
		return next, false
	case q.data.idle():
	case c.idle() || mostControl <= 0:
		c = &q.data
	default:
		most = mostControl
	}
	f := c.next()
	d := f.datagrams[0]
	next = fragment{d, d.taken, d.size - d.taken}
	if !d.inChunks {
		next.length = min(next.length, most)
	}
	d.taken += next.length
	cost := next.length
	if next.isLast() {
		f.datagrams = dropFirst(f.datagrams)
		cost += queueCharge
	}
	if len(f.datagrams) == 0 {
		q.activeFlows--
		f.gathering.Store(false)
	}
	c.bytes -= cost
	f.queuedBytes.Add(-int64(next.length))
	f.quantum.Store(int64(q.quantum))
	for s := &f.share; s.parent != nil; s = s.parent {
		s.parent.clock += float64(cost) / float64(len(s.parent.active))
		s.served += float64(cost)
		if s.idle() {
			heap.Pop(&s.parent.active)
		} else if s.served >= s.turnEnd {
			s.startTurn(q.quantum)
			heap.Fix(&s.parent.active, 0)
		}
	}
	hasRoom := f.room() > 0 && f.refused.Swap(false)
	q.mu.Unlock()
	if hasRoom && f.OnRoom != nil {
		f.OnRoom()
	}
	return next, true
}

// dropFirst keeps the memory of a list that it empties, as that of a quiet flow is after each datagram.
func dropFirst(datagrams []*datagram) []*datagram {
	datagrams[0] = nil
	if len(datagrams) == 1 {
		return datagrams[:0]
	}
	return datagrams[1:]
}

func (q *queue) setQuantum(bytes int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.quantum = max(min(bytes, maxQuantum, allQuanta/max(q.activeFlows, 1)), minQuantum)
}

func (q *queue) bytes() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.control.bytes + q.data.bytes
}

// setClosed has a queue refuse datagrams and give up those that it holds, or take them again.
func (q *queue) setClosed(closed bool) {
	q.mu.Lock()
	q.closed = closed
	q.mu.Unlock()
	for closed {
		next, found := q.take(maxDatagram, 0)
		if !found {
			return
		}
		next.settle(true)
	}
}
