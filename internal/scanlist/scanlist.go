// Package scanlist decides which of a great many things a periodic check looks at, so that idle ones add nothing to its
// cost.
//
// Each round of a [List] has the members that were active lately, and a fixed number of the idle ones in rotation. So
// an idle member is checked late, but always in the end.
package scanlist

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// activeRounds is how many rounds a member is in after MarkActive.
	activeRounds = 5
	// idlePerRound is how many idle members a round has. They take turns.
	idlePerRound = 500
)

// List is a set of members. Its zero value is empty. Its lock comes after all others.
type List[T any] struct {
	mu      sync.Mutex
	handles []*Handle[T]
	next    int          // index in handles of the next idle one to check
	active  []*Handle[T] // those that have rounds left
}

// Handle is what a member holds. It is used once.
type Handle[T any] struct {
	list   atomic.Pointer[List[T]] // nil before joining and after leaving
	rounds atomic.Int32
	member T
	index  int
}

// Add adds a member, as an active one.
func (l *List[T]) Add(h *Handle[T], member T) {
	l.mu.Lock()
	h.member, h.index = member, len(l.handles)
	l.handles = append(l.handles, h)
	h.list.Store(l)
	l.mu.Unlock()
	h.MarkActive()
}

func (l *List[T]) All() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	members := make([]T, len(l.handles))
	for i, h := range l.handles {
		members[i] = h.member
	}
	return members
}

// Remove removes the member, if it is one.
func (h *Handle[T]) Remove() {
	l := h.list.Swap(nil)
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	last := len(l.handles) - 1
	l.handles[h.index], l.handles[last].index = l.handles[last], h.index
	l.handles = slices.Delete(l.handles, last, last+1)
}

// MarkActive says that something has happened to the member. It is cheap enough to call for every message.
func (h *Handle[T]) MarkActive() {
	if l := h.list.Load(); l != nil && h.rounds.Load() != activeRounds && h.rounds.Swap(activeRounds) == 0 {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.active = append(l.active, h)
	}
}

// Round returns the members that were active lately, and the next few hundred of the others.
func (l *List[T]) Round() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	idle := min(len(l.handles), idlePerRound)
	members := make([]T, 0, idle+len(l.active))
	for range idle {
		l.next %= len(l.handles)
		if h := l.handles[l.next]; h.rounds.Load() == 0 {
			members = append(members, h.member)
		}
		l.next++
	}
	l.active = slices.DeleteFunc(l.active, func(h *Handle[T]) bool {
		if h.list.Load() == nil {
			return true
		}
		members = append(members, h.member)
		return h.rounds.Add(-1) == 0
	})
	return members
}
