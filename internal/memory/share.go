package memory

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// A tenant may hold up to headroom times what is still free. So one alone gets three quarters of a
	// share, the one that holds most is the first to be stopped, and there is room left for the next.
	headroom = 3
	// Stored state is loaded whatever its size, and can fill a share. One part in guaranteed of the share
	// is therefore divided evenly, and a tenant within its part is never stopped.
	guaranteed = 8
)

// Share is a part of the budget that tenants hold for as long as they like. It only counts: those
// who are about to grow ask their Account first.
type Share struct {
	name    string
	limit   int64
	used    atomic.Int64
	holders atomic.Int64

	mu       sync.Mutex
	accounts map[string]*Account
}

// NewShare returns a share of so many bytes. Its name is a plural, as in "the share for topics".
func NewShare(name string, limit int64) *Share {
	return &Share{name: name, limit: limit, accounts: map[string]*Account{}}
}

// Name returns what the share is for.
func (s *Share) Name() string { return s.name }

// Limit returns its size.
func (s *Share) Limit() int64 { return s.limit }

// Used returns what all tenants hold of it.
func (s *Share) Used() int64 { return s.used.Load() }

// Account returns a tenant's account, which is to be closed. A nil share gives a nil account.
func (s *Share) Account(tenant string) *Account {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.accounts[tenant]
	if a == nil {
		a = &Account{share: s, tenant: tenant}
		s.accounts[tenant] = a
		s.holders.Add(1)
	}
	a.users++
	return a
}

// Full returns the accounts that may not grow, by tenant.
func (s *Share) Full() (full []*Account) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, tenant := range slices.Sorted(maps.Keys(s.accounts)) {
		if a := s.accounts[tenant]; a.Full() {
			full = append(full, a)
		}
	}
	return full
}

// Account is what one tenant holds of a share. A nil one counts nothing and is never full.
// Its methods are safe for concurrent use, and only Close takes a lock.
type Account struct {
	share  *Share
	tenant string
	held   atomic.Int64
	users  int // guarded by share.mu
}

// Close ends one use of the account. What that use added is to be taken off first.
func (a *Account) Close() {
	if a == nil {
		return
	}
	s := a.share
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.users--; a.users == 0 {
		delete(s.accounts, a.tenant)
		s.holders.Add(-1)
	}
}

// Add counts so many bytes more, or fewer.
func (a *Account) Add(bytes int64) {
	if a != nil && bytes != 0 {
		a.held.Add(bytes)
		a.share.used.Add(bytes)
	}
}

// Full reports whether the tenant may hold no more.
func (a *Account) Full() bool { return a.FullWith(0) }

// FullWith reports whether it would be so with some more bytes.
func (a *Account) FullWith(bytes int64) bool {
	if a == nil {
		return false
	}
	s, held := a.share, a.held.Load()+bytes
	return held >= headroom*(s.limit-s.used.Load()-bytes) && held > s.limit/guaranteed/max(s.holders.Load(), 1)
}

// Refusal returns nil unless the account is full, and then an error that names the limit.
func (a *Account) Refusal() error {
	if !a.Full() {
		return nil
	}
	return fmt.Errorf("%v", a)
}

// String says how the tenant stands against the limit.
func (a *Account) String() string {
	return fmt.Sprintf("tenant %s holds %d KiB of the %d KiB that this node has for %s, which is all that it may (memoryBudget)",
		a.tenant, a.held.Load()>>10, a.share.limit>>10, a.share.name)
}

// Charge is what one holder, such as a topic, has added to an account. Its owner's lock guards it.
type Charge struct {
	Account *Account
	bytes   int64
}

// Set replaces the amount.
func (c *Charge) Set(bytes int64) {
	c.Account.Add(bytes - c.bytes)
	c.bytes = bytes
}

// Bytes returns the amount.
func (c *Charge) Bytes() int64 { return c.bytes }
