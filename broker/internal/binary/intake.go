package binary

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
)

const (
	// One connection may fill this fraction of the node's publish buffer.
	connShare = 4
	// replyOverhead is what a pending reply costs beyond the bytes of its message.
	replyOverhead = 256
)

// costWithin gives a message that exceeds a whole budget all of it.
func costWithin(limit int64, size int) int64 { return min(int64(size)+replyOverhead, limit) }

// intake reserves memory for what one connection sends. Until there is some, the socket is not read, which is how a
// producer is slowed down. Only the read loop reserves.
type intake struct {
	conn                       *conn
	frameBudget, publishBudget *fairBudget // the node's

	// inFlight is the connection's share of publishBudget.
	inFlight      *semaphore.Weighted
	inFlightLimit int64

	// The large frame that is being read or handled, if the account is set.
	frameAccount *tenantUsage
	frameSize    int
	readingFrame atomic.Bool // the rest of it has yet to come

	// corked are the producers whose latest messages have yet to go to the bookies. They do before any wait, since
	// the memory that is waited for may be theirs.
	corked []*producer

	// How much had been received so many ticks ago. Only sendsSlowly uses these.
	receivedBefore int64
	ticksSince     int
}

func newIntake(c *conn, frameBudget, publishBudget *fairBudget) *intake {
	limit := max(1, publishBudget.limit/connShare)
	return &intake{conn: c, frameBudget: frameBudget, publishBudget: publishBudget, inFlight: semaphore.NewWeighted(limit), inFlightLimit: limit}
}

func (in *intake) reserveLargeFrame(a *tenantUsage, size int) error {
	in.conn.paused.Store(true)
	defer in.conn.paused.Store(false)
	if err := in.frameBudget.acquire(in.conn.ctx, a, size); err != nil {
		return err
	}
	in.frameAccount, in.frameSize = a, size
	in.readingFrame.Store(true)
	return nil
}

// frameRead notes that a frame of any size has come whole.
func (in *intake) frameRead() {
	if in.frameAccount != nil {
		in.readingFrame.Store(false)
	}
}

// releaseLargeFrame releases the memory of the last frame, if that was large.
func (in *intake) releaseLargeFrame(frames *wire.Reader) {
	if in.frameAccount != nil {
		frames.Release()
		in.frameBudget.release(in.frameAccount, in.frameSize)
		in.frameAccount = nil
	}
}

// sendsSlowly counts a tick, and reports whether a large frame is coming too slowly.
func (in *intake) sendsSlowly() bool {
	if received := in.conn.received.Load(); !in.readingFrame.Load() || received-in.receivedBefore >= slowSenderBytes {
		in.receivedBefore, in.ticksSince = received, 0
	}
	in.ticksSince++
	return in.ticksSince > slowSenderTicks
}

func (in *intake) reservePublishBuffer(a *tenantUsage, size int) error {
	cost := costWithin(in.inFlightLimit, size)
	withinShare := in.inFlight.TryAcquire(cost)
	if withinShare && in.publishBudget.tryAcquire(a, size) {
		return nil
	}
	in.uncork()
	in.conn.paused.Store(true)
	defer in.conn.paused.Store(false)
	if !withinShare {
		if err := in.inFlight.Acquire(in.conn.ctx, cost); err != nil {
			return err
		}
	}
	err := in.publishBudget.acquire(in.conn.ctx, a, size)
	if err != nil {
		in.inFlight.Release(cost)
	}
	return err
}

func (in *intake) releasePublishBuffer(a *tenantUsage, size int) {
	in.publishBudget.release(a, size)
	in.inFlight.Release(costWithin(in.inFlightLimit, size))
}

func (in *intake) cork(p *producer) {
	if !p.corked {
		p.corked = true
		p.attached.Cork()
		in.corked = append(in.corked, p)
	}
}

func (in *intake) uncork() {
	for _, p := range in.corked {
		p.corked = false
		p.attached.Uncork()
	}
	clear(in.corked)
	in.corked = in.corked[:0]
}

// activeTicks is how long a tenant counts as active after its last message.
const activeTicks = 20

// fairBudget bounds the bytes that all connections hold at one stage, so that no tenant crowds
// another out. A tenant that is alone may fill three quarters of it. Among others it gets only
// contendedShare, because whatever it holds is also ahead of them in the disk's queue.
//
// A tenant's waiters are served in order, and the tenant that holds least goes first.
type fairBudget struct {
	limit, contendedShare int64

	mu      sync.Mutex
	used    int64
	tenants map[string]*tenantUsage // an account is small, and only a superuser makes tenants
	active  []*tenantUsage
	waiting []*tenantUsage
}

// tenantUsage is what one tenant holds of a fairBudget. The zero value serves for traffic that belongs to no tenant.
type tenantUsage struct {
	tenant          bool
	used            int64
	activeTicksLeft int // until it is no longer active
	queue           []*budgetRequest
}

type budgetRequest struct {
	cost    int64
	granted chan struct{}
}

func newFairBudget(limit, contendedShare int64) *fairBudget {
	return &fairBudget{limit: limit, contendedShare: contendedShare, tenants: map[string]*tenantUsage{}}
}

func (b *fairBudget) usageOf(tenant string) *tenantUsage {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tenants[tenant] == nil {
		b.tenants[tenant] = &tenantUsage{tenant: true}
	}
	return b.tenants[tenant]
}

// tryAcquire reports whether the tenant may hold a message of this size at once, and if so counts it.
func (b *fairBudget) tryAcquire(a *tenantUsage, size int) bool {
	cost := costWithin(b.limit, size)
	b.mu.Lock()
	defer b.mu.Unlock()
	if a.tenant {
		if a.activeTicksLeft == 0 {
			b.active = append(b.active, a)
		}
		a.activeTicksLeft = activeTicks
	}
	if len(b.waiting) > 0 || !b.withinShare(a) || !b.fits(cost) {
		return false
	}
	b.used, a.used = b.used+cost, a.used+cost
	return true
}

// acquire waits until the tenant may hold a message of this size.
func (b *fairBudget) acquire(ctx context.Context, a *tenantUsage, size int) error {
	if b.tryAcquire(a, size) {
		return nil
	}
	cost := costWithin(b.limit, size)
	b.mu.Lock()
	r := &budgetRequest{cost: cost, granted: make(chan struct{})}
	a.queue = append(a.queue, r)
	if len(a.queue) == 1 {
		b.waiting = append(b.waiting, a)
	}
	b.grantQueued()
	b.mu.Unlock()

	if tasks.Await(ctx, r.granted) {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if at := slices.Index(a.queue, r); at >= 0 {
		b.dequeue(a, at)
	} else {
		b.used, a.used = b.used-cost, a.used-cost
	}
	b.grantQueued()
	return ctx.Err()
}

func (b *fairBudget) release(a *tenantUsage, size int) {
	cost := costWithin(b.limit, size)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used, a.used = b.used-cost, a.used-cost
	b.grantQueued()
}

func (b *fairBudget) fits(cost int64) bool {
	return b.used == 0 || b.used+cost <= memory.Scaled(b.limit)
}

// withinShare lets the last message pass the share, so that any message fits.
func (b *fairBudget) withinShare(a *tenantUsage) bool {
	if len(b.active) > 1 {
		return a.used <= memory.Scaled(b.contendedShare)
	}
	return a.used <= memory.Scaled(b.limit)/4*3
}

// grantQueued grants what it can. Nobody overtakes a request that lacks room, or large ones would starve.
func (b *fairBudget) grantQueued() {
	for len(b.waiting) > 0 {
		least := slices.MinFunc(b.waiting, func(x, y *tenantUsage) int { return cmp.Compare(x.used, y.used) })
		r := least.queue[0]
		if !b.withinShare(least) || !b.fits(r.cost) {
			return
		}
		b.used, least.used = b.used+r.cost, least.used+r.cost
		b.dequeue(least, 0)
		close(r.granted)
	}
}

// dequeue removes a request, and moves its tenant to the back, so that tenants with equal usage take turns.
func (b *fairBudget) dequeue(a *tenantUsage, at int) {
	b.waiting = slices.DeleteFunc(b.waiting, func(other *tenantUsage) bool { return other == a })
	a.queue = slices.Delete(a.queue, at, at+1)
	if len(a.queue) > 0 {
		b.waiting = append(b.waiting, a)
	}
}

// tick forgets the tenants that have gone quiet, and reports whether anybody waits.
func (b *fairBudget) tick() (contended bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.active = slices.DeleteFunc(b.active, func(a *tenantUsage) bool {
		a.activeTicksLeft--
		return a.activeTicksLeft == 0
	})
	b.grantQueued()
	return len(b.waiting) > 0
}

func (b *fairBudget) inUse() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}
