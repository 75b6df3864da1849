package memory

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// A tenant may hold up to a multiple of what is still free. So the one that holds most is the first to
	// be stopped, and room is left for the next. Alone it is nearly full at two thirds, and full at three quarters.
	halfFull, nearlyFull, full = 1, 2, 3
	// Stored state is loaded whatever its size, and can fill a share. So a part of the share is divided
	// evenly, and a tenant within its piece of that is never stopped: 1/24 for nearlyFull, and 1/16 for full.
	guaranteed = 48
	// largeHolder is the part of a share from which one holder is stopped before the rest of its tenant's.
	largeHolder = 64
)

// Share is a part of the budget that tenants hold for as long as they like. It only counts: those
// who are about to grow ask their Account first.
type Share struct {
	name    string
	limit   int64
	used    atomic.Int64
	holders atomic.Int64
	short   atomic.Bool // the node as a whole is

	mu       sync.Mutex
	accounts map[string]*Account
}

// NewShare returns a share of so many bytes. Its name completes "the memory for".
func NewShare(name string, limit int64) *Share {
	return &Share{name: name, limit: limit, accounts: map[string]*Account{}}
}

func (s *Share) Name() string { return s.name }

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

func (s *Share) Add(tenant string, bytes int64) {
	account := s.Account(tenant)
	defer account.Close()
	account.Add(bytes)
}

// CheckRoom returns the refusal for a tenant that is nearly full, or else nil.
func (s *Share) CheckRoom(tenant string) error {
	account := s.Account(tenant)
	defer account.Close()
	if account.NearlyFull() {
		return account.Refusal()
	}
	return nil
}

// NearlyFull returns the accounts that are, by tenant.
func (s *Share) NearlyFull() (accounts []*Account) {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, tenant := range slices.Sorted(maps.Keys(s.accounts)) {
		if a := s.accounts[tenant]; a.NearlyFull() {
			accounts = append(accounts, a)
		}
	}
	return accounts
}

// Account is what one tenant holds of a share. A nil one counts nothing and is never full.
// Its methods are safe for concurrent use, and only Close takes a lock.
type Account struct {
	share  *Share
	tenant string
	held   atomic.Int64
	users  int // guarded by share.mu
}

// Close ends one use of the account. What that use added stays.
func (a *Account) Close() {
	if a == nil {
		return
	}
	s := a.share
	s.mu.Lock()
	defer s.mu.Unlock()
	a.users--
	if a.users == 0 && a.held.Load() == 0 {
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

// HalfFull reports whether the tenant is to take nothing before it is needed.
func (a *Account) HalfFull() bool { return a.wouldReach(halfFull, 0) }

// NearlyFull reports whether the tenant is to be refused what it can best do without.
func (a *Account) NearlyFull() bool { return a.wouldReach(nearlyFull, 0) }

// Full reports whether the tenant may hold no more.
func (a *Account) Full() bool { return a.wouldReach(full, 0) }

// Overdrawn reports whether the tenant is full, and allowances have taken what that had left free as well.
func (a *Account) Overdrawn() bool {
	return a.Full() && (a.share.used.Load() >= a.share.limit || a.share.short.Load())
}

// Admits reports whether the tenant would not be full with so many bytes more.
func (a *Account) Admits(bytes int64) bool { return !a.wouldReach(full, bytes) }

// BlocksHolder reports whether one holder of so many bytes may not grow. The large holders of a tenant are
// stopped first, so that its others go on, and one within an allowance never is.
func (a *Account) BlocksHolder(bytes, allowance int64) bool {
	return bytes > allowance && a.NearlyFull() && (bytes >= a.share.limit/largeHolder || a.Full())
}

func (a *Account) wouldReach(multiple, added int64) bool {
	if a == nil {
		return false
	}
	s, held := a.share, a.held.Load()+added
	used, holders := s.used.Load()+added, max(s.holders.Load(), 1)
	exceeds := held >= multiple*(s.limit-used) || s.short.Load() && held*holders >= used
	return exceeds && held > s.limit*multiple/guaranteed/holders
}

// Refusal returns an error that names the limit, for an account that has been found to be full or nearly so.
func (a *Account) Refusal() error {
	if a.share.short.Load() {
		return fmt.Errorf("the node is short of memory, and tenant %s holds %d KiB for %s (memoryBudget)", a.tenant, a.held.Load()>>10, a.share.name)
	}
	return fmt.Errorf("tenant %s has used up its part of the memory for %s: it holds %d KiB, and all tenants share %d KiB (memoryBudget)",
		a.tenant, a.share.name, a.held.Load()>>10, a.share.limit>>10)
}

// Charge is what one holder, such as a topic, has added to an account. Its owner's lock guards it.
type Charge struct {
	Account *Account
	bytes   int64
}

func (c *Charge) Set(bytes int64) {
	c.Account.Add(bytes - c.bytes)
	c.bytes = bytes
}

func (c *Charge) Bytes() int64 { return c.bytes }
