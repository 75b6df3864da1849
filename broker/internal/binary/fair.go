package binary

import (
	"context"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/internal/memory"
)

// activeFor is the number of looks, after its last message, for which a tenant counts as active.
const activeFor = 20

// fairBudget bounds the bytes that all connections hold at one stage, so that no tenant crowds
// another out. A tenant that is alone may fill three quarters of it. Among others it gets only
// crowdedShare, because whatever it holds is also ahead of them in the disk's queue.
//
// A tenant's waiters are served in order, and the tenant that holds least goes first.
type fairBudget struct {
	limit, crowdedShare int64

	mu      sync.Mutex
	used    int64
	tenants map[string]*account // an account is small, and only a superuser makes tenants
	active  []*account
	waiting []*account
}

// account is what one tenant holds of a fairBudget. The zero value is for what is no tenant's.
type account struct {
	tenant    bool
	used      int64
	looksLeft int // until it is no longer active
	line      []*request
}

type request struct {
	cost    int64
	granted chan struct{}
}

func newFairBudget(limit, crowdedShare int64) *fairBudget {
	return &fairBudget{limit: limit, crowdedShare: crowdedShare, tenants: map[string]*account{}}
}

func (b *fairBudget) account(tenant string) *account {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.tenants[tenant] == nil {
		b.tenants[tenant] = &account{tenant: true}
	}
	return b.tenants[tenant]
}

// take waits until the account may hold a message of this size.
func (b *fairBudget) take(ctx context.Context, a *account, size int) error {
	cost := costWithin(b.limit, size)
	b.mu.Lock()
	if a.tenant {
		if a.looksLeft == 0 {
			b.active = append(b.active, a)
		}
		a.looksLeft = activeFor
	}
	if len(b.waiting) == 0 && b.withinShare(a) && b.fits(cost) {
		b.used, a.used = b.used+cost, a.used+cost
		b.mu.Unlock()
		return nil
	}
	r := &request{cost: cost, granted: make(chan struct{})}
	if a.line = append(a.line, r); len(a.line) == 1 {
		b.waiting = append(b.waiting, a)
	}
	b.serve()
	b.mu.Unlock()

	select {
	case <-r.granted:
		return nil
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if at := slices.Index(a.line, r); at >= 0 {
		b.leaveLine(a, at)
	} else {
		b.used, a.used = b.used-cost, a.used-cost
	}
	b.serve()
	return ctx.Err()
}

func (b *fairBudget) giveBack(a *account, size int) {
	cost := costWithin(b.limit, size)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used, a.used = b.used-cost, a.used-cost
	b.serve()
}

func (b *fairBudget) fits(cost int64) bool {
	return b.used == 0 || b.used+cost <= memory.Scaled(b.limit)
}

// withinShare lets the last message pass the share, so that any message fits.
func (b *fairBudget) withinShare(a *account) bool {
	if len(b.active) > 1 {
		return a.used <= memory.Scaled(b.crowdedShare)
	}
	return a.used <= memory.Scaled(b.limit)/4*3
}

// serve grants what it can. Nobody overtakes a request that lacks room, or large ones would starve.
func (b *fairBudget) serve() {
	for len(b.waiting) > 0 {
		least := b.waiting[0]
		for _, a := range b.waiting[1:] {
			if a.used < least.used {
				least = a
			}
		}
		r := least.line[0]
		if !b.withinShare(least) || !b.fits(r.cost) {
			return
		}
		b.used, least.used = b.used+r.cost, least.used+r.cost
		b.leaveLine(least, 0)
		close(r.granted)
	}
}

// leaveLine also sends the account to the back, so that equals take turns.
func (b *fairBudget) leaveLine(a *account, at int) {
	b.waiting = slices.DeleteFunc(b.waiting, func(other *account) bool { return other == a })
	if a.line = slices.Delete(a.line, at, at+1); len(a.line) > 0 {
		b.waiting = append(b.waiting, a)
	}
}

// look forgets the tenants that have gone quiet, and reports whether anybody waits.
func (b *fairBudget) look() (contended bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.active = slices.DeleteFunc(b.active, func(a *account) bool {
		a.looksLeft--
		return a.looksLeft == 0
	})
	b.serve()
	return len(b.waiting) > 0
}

func (b *fairBudget) inUse() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}
