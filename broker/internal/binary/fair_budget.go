package binary

import (
	"context"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/internal/memory"
)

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

func newFairBudget(limit, crowdedShare int64) *fairBudget {
	return &fairBudget{limit: limit, contendedShare: crowdedShare, tenants: map[string]*tenantUsage{}}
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

	select {
	case <-r.granted:
		return nil
	case <-ctx.Done():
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
		least := b.waiting[0]
		for _, a := range b.waiting[1:] {
			if a.used < least.used {
				least = a
			}
		}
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
