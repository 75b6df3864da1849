package binary

import (
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	// ownRoom is what an outbox may hold without credit, so that small messages always get through.
	ownRoom = 16 << 10
	// An outbox takes credit in steps, so that a message seldom needs the node's lock.
	creditStep = 128 << 10
	// A request of up to smallCredit need not wait in line, and has the last eighth of the pool to itself.
	smallCredit = 256 << 10
	// grantLooks is how long an outbox may keep a grant that it does not use.
	grantLooks = 6
)

// creditPool bounds what all of a node's outboxes hold beyond their own room.
type creditPool struct {
	limit int
	// allowance is how much an outbox may hold and still take more. It shrinks with what is free,
	// so the last to come finds room too.
	allowance atomic.Int64

	mu   sync.Mutex // taken after an outbox's
	used int
	line []claim
}

// claim is an outbox's place in line for one message.
type claim struct {
	outbox *outbox
	size   int
}

func newCreditPool(limit int) *creditPool {
	p := &creditPool{limit: limit}
	p.adjust()
	return p
}

func (p *creditPool) size() int { return memory.Scaled(p.limit) }

func (p *creditPool) adjust() {
	parts := 32
	if len(p.line) > 0 {
		parts = 128
	}
	p.allowance.Store(int64(min(max((p.size()-p.used)/parts, ownRoom), maxQueued)))
}

// capped keeps a request small enough to be granted some time.
func (p *creditPool) capped(size int) int { return min(size, p.limit/2) }

// fitsLarge lets a message pass the size of a pool that has shrunk, or it might never fit.
func (p *creditPool) fitsLarge(size int) bool { return p.used+min(size, p.size()/2) <= p.size()/8*7 }

// take gives credit at once or not at all. In the second case it puts orElse in line, if that names an outbox.
func (p *creditPool) take(size int, orElse claim) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.adjust()
	if size <= smallCredit && p.used+size <= p.size() || len(p.line) == 0 && p.fitsLarge(size) {
		p.used += size
		return true
	}
	if orElse.outbox != nil {
		p.line = append(p.line, orElse)
	}
	return false
}

// giveBack wakes those whose turn has come, so no outbox's lock may be held.
func (p *creditPool) giveBack(size int) {
	if size > 0 {
		p.serve(size)
	}
}

// serve takes some credit back, and grants what fits.
func (p *creditPool) serve(returned int) {
	p.mu.Lock()
	p.used -= returned
	served := 0
	for ; served < len(p.line) && p.fitsLarge(p.line[served].size); served++ {
		p.used += p.line[served].size
	}
	granted := p.line[:served]
	p.line = p.line[served:]
	p.adjust()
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
	return p.used, len(p.line) > 0 || p.used > p.size()/8*7
}

// credit is an outbox's part. The outbox's lock guards it.
type credit struct {
	pool *creditPool
	room int // ownRoom and the credit taken

	starved    []drainer // the outbox is in line if there are any
	granted    int       // set aside for one of their messages
	grantLooks int       // until that is given back

	watched    bool // the write under way was so at the last look
	sentAtLook int64
}

// widen makes room for a message, or sees that waiter is told when to try again. o.mu is held.
func (o *outbox) widen(size int, waiter drainer) bool {
	allowance := int(o.pool.allowance.Load())
	if o.queued >= allowance {
		o.waiting = append(o.waiting, waiter)
		return false
	}
	size = o.pool.capped(size)
	if o.granted >= size && (size > smallCredit || o.granted <= smallCredit) {
		o.room, o.granted = o.room+o.granted, 0
		return true
	}
	// A small message has a chance as soon as this outbox has written what it has.
	patient := o.queued > 0 && size <= smallCredit
	var place claim
	if !patient && len(o.starved) == 0 {
		place = claim{o, size}
	}
	switch want := o.pool.capped(max(o.queued+size-o.room, min(creditStep, allowance))); {
	case o.pool.take(want, place):
		o.room += want
		return true
	case patient:
		o.waiting = append(o.waiting, waiter)
	default:
		o.starved = append(o.starved, waiter)
	}
	return false
}

// roomForReplies reports whether the outbox can take more answers, with credit if need be. o.mu is held.
func (o *outbox) roomForReplies() bool {
	switch {
	case o.replies < ownRoom:
		return true
	case o.replies >= maxReplies:
		return false
	case o.queued < o.room:
		return true
	}
	want := o.queued - o.room + creditStep
	if !o.pool.take(want, claim{}) {
		return false
	}
	o.room += want
	return true
}

// narrow returns the credit that the outbox no longer needs, for the pool. o.mu is held.
func (o *outbox) narrow() (spare int) {
	spare = max(0, o.room-max(o.queued, ownRoom))
	o.room, o.watched = o.room-spare, false
	return spare
}

func (o *outbox) grant(size int) {
	o.mu.Lock()
	starved, finished := o.starved, o.finished
	if o.starved = nil; !finished {
		o.granted, o.grantLooks = o.granted+size, grantLooks
	}
	o.mu.Unlock()
	if finished {
		o.pool.giveBack(size)
		return
	}
	for _, waiter := range starved {
		waiter.drained()
	}
}

// surrender gives all credit back, once the outbox is finished and nothing more is written.
func (o *outbox) surrender() {
	o.mu.Lock()
	o.next, o.queued, o.replies = nil, 0, 0
	all := o.narrow() + o.granted
	o.granted = 0
	o.mu.Unlock()
	o.pool.giveBack(all)
}

// look returns the credit that the outbox holds, and how many more looks it would take to drain at
// the pace since the last one: none if that is not known.
func (o *outbox) look() (held, looks int) {
	o.mu.Lock()
	unused, sent := 0, o.sent.Load()
	if o.grantLooks--; o.grantLooks == 0 {
		unused, o.granted = o.granted, 0
	}
	if held = o.room - ownRoom; held > 0 && o.watched {
		looks = o.queued / int(max(sent-o.sentAtLook, 1))
	}
	o.watched, o.sentAtLook = held > 0, sent
	o.mu.Unlock()
	o.pool.giveBack(unused)
	return held, looks
}
