package binary

import (
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	// baseCapacity is what an outbox may hold without credit, so that small messages always get through.
	baseCapacity = 16 << 10
	// An outbox takes credit in steps, so that a message seldom needs the node's lock.
	creditStep = 128 << 10
	// A request of up to smallCredit skips the queue, and the last eighth of the pool is reserved for such requests.
	smallCredit = 256 << 10
	// grantTTLTicks is how long an outbox may keep a grant that it does not use.
	grantTTLTicks = 6
)

// creditPool bounds the bytes that all of a node's outboxes hold beyond their baseCapacity.
type creditPool struct {
	limit int
	// perOutboxLimit is the size above which an outbox gets no more credit. It shrinks as the pool fills, so that some
	// is left for the last outbox to ask.
	perOutboxLimit atomic.Int64

	mu    sync.Mutex
	used  int
	queue []creditRequest
}

// creditRequest is an outbox's queued request for enough credit for one message.
type creditRequest struct {
	outbox *outbox
	size   int
}

func newCreditPool(limit int) *creditPool {
	p := &creditPool{limit: limit}
	p.updateAllowance()
	return p
}

func (p *creditPool) size() int { return memory.Scaled(p.limit) }

func (p *creditPool) updateAllowance() {
	parts := 32
	if len(p.queue) > 0 {
		parts = 128
	}
	p.perOutboxLimit.Store(int64(min(max((p.size()-p.used)/parts, baseCapacity), maxQueued)))
}

// capped limits a request to half the pool, so that it is granted eventually.
func (p *creditPool) capped(size int) int { return min(size, p.limit/2) }

// fitsLarge counts a request as at most half the pool. Under memory pressure the pool shrinks, and a large message
// would otherwise never fit.
func (p *creditPool) fitsLarge(size int) bool { return p.used+min(size, p.size()/2) <= p.size()/8*7 }

// tryAcquire takes credit without waiting. If there is none, it queues orElse, unless that is the zero value.
func (p *creditPool) tryAcquire(size int, orElse creditRequest) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.updateAllowance()
	if size <= smallCredit && p.used+size <= p.size() || len(p.queue) == 0 && p.fitsLarge(size) {
		p.used += size
		return true
	}
	if orElse.outbox != nil {
		p.queue = append(p.queue, orElse)
	}
	return false
}

// release returns credit. It calls into the outboxes whose requests now fit, so no outbox's lock may be held.
func (p *creditPool) release(size int) {
	if size > 0 {
		p.grantQueued(size)
	}
}

// grantQueued takes back some credit, and grants the queued requests that now fit.
func (p *creditPool) grantQueued(returned int) {
	p.mu.Lock()
	p.used -= returned
	served := 0
	for ; served < len(p.queue) && p.fitsLarge(p.queue[served].size); served++ {
		p.used += p.queue[served].size
	}
	granted := p.queue[:served]
	p.queue = p.queue[served:]
	p.updateAllowance()
	p.mu.Unlock()
	for _, c := range granted {
		c.outbox.grant(c.size)
	}
	clear(granted)
}

// state returns the credit that is out, and whether there is too little left to serve clients well.
func (p *creditPool) state() (used int, scarce bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.used, len(p.queue) > 0 || p.used > p.size()/8*7
}

// credit is one outbox's account with the pool. outbox.mu guards it.
type credit struct {
	pool     *creditPool
	capacity int // baseCapacity and the credit taken

	creditWaiters  []drainListener // the outbox has a request queued if there are any
	granted        int             // reserved for the message of one of those waiters
	grantTicksLeft int             // until an unused grant returns to the pool

	writePendingAtLastTick bool
	sentAtLastTick         int64
}

// growCapacity makes room for a message, or sees that waiter is told when to try again. o.mu is held.
func (o *outbox) growCapacity(size int, waiter drainListener) bool {
	allowance := int(o.pool.perOutboxLimit.Load())
	if o.queued >= allowance {
		o.waiting = append(o.waiting, waiter)
		return false
	}
	size = o.pool.capped(size)
	if o.granted >= size && (size > smallCredit || o.granted <= smallCredit) {
		o.capacity, o.granted = o.capacity+o.granted, 0
		return true
	}
	// A small message has a chance as soon as this outbox has written what it has.
	canWait := o.queued > 0 && size <= smallCredit
	var request creditRequest
	if !canWait && len(o.creditWaiters) == 0 {
		request = creditRequest{o, size}
	}
	switch want := o.pool.capped(max(o.queued+size-o.capacity, min(creditStep, allowance))); {
	case o.pool.tryAcquire(want, request):
		o.capacity += want
		return true
	case canWait:
		o.waiting = append(o.waiting, waiter)
	default:
		o.creditWaiters = append(o.creditWaiters, waiter)
	}
	return false
}

// roomForReplies reports whether the outbox can take more answers, with credit if need be. o.mu is held.
func (o *outbox) roomForReplies() bool {
	switch {
	case o.replies < baseCapacity:
		return true
	case o.replies >= maxReplies:
		return false
	case o.queued < o.capacity:
		return true
	}
	want := o.queued - o.capacity + creditStep
	if !o.pool.tryAcquire(want, creditRequest{}) {
		return false
	}
	o.capacity += want
	return true
}

// shrinkCapacity returns the credit that the outbox no longer needs, for the pool. o.mu is held.
func (o *outbox) shrinkCapacity() (spare int) {
	spare = max(0, o.capacity-max(o.queued, baseCapacity))
	o.capacity, o.writePendingAtLastTick = o.capacity-spare, false
	return spare
}

func (o *outbox) grant(size int) {
	o.mu.Lock()
	waiters, finished := o.creditWaiters, o.finished
	o.creditWaiters = nil
	if !finished {
		o.granted, o.grantTicksLeft = o.granted+size, grantTTLTicks
	}
	o.mu.Unlock()
	if finished {
		o.pool.release(size)
		return
	}
	for _, waiter := range waiters {
		waiter.drained()
	}
}

// releaseAllCredit gives all credit back, once the outbox is finished and nothing more is written.
func (o *outbox) releaseAllCredit() {
	o.mu.Lock()
	o.next, o.queued, o.replies = nil, 0, 0
	all := o.shrinkCapacity() + o.granted
	o.granted = 0
	o.mu.Unlock()
	o.pool.release(all)
}

// tick expires an unused grant. It returns the credit that the outbox holds, and how many more ticks it needs to drain
// at its pace since the last tick, or zero if that is not known.
func (o *outbox) tick() (held, ticks int) {
	o.mu.Lock()
	unused, sent := 0, o.sent.Load()
	o.grantTicksLeft--
	if o.grantTicksLeft == 0 {
		unused, o.granted = o.granted, 0
	}
	held = o.capacity - baseCapacity
	if held > 0 && o.writePendingAtLastTick {
		ticks = o.queued / int(max(sent-o.sentAtLastTick, 1))
	}
	o.writePendingAtLastTick, o.sentAtLastTick = held > 0, sent
	o.mu.Unlock()
	o.pool.release(unused)
	return held, ticks
}
