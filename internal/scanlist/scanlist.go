// Package scanlist decides which of a great many things a periodic check looks at, so that idle ones add nothing to its cost.
package scanlist

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// activeRounds is how many rounds a member is in after it was stirred.
	activeRounds = 5
	// idlePerRound is how many of the others a round has. They take turns.
	idlePerRound = 500
)

// List is a set of members. Its zero value is empty. Its lock comes after all others.
type List[T any] struct {
	mu      sync.Mutex
	handles []*Handle[T]
	next    int          // among the seats
	active  []*Handle[T] // those that have rounds left
}

// Handle is what a member holds. It is used once.
type Handle[T any] struct {
	list   atomic.Pointer[List[T]] // nil before joining and after leaving
	rounds atomic.Int32
	member T
	index  int
}

// Add adds a member, as one that has just been stirred.
func (r *List[T]) Add(s *Handle[T], member T) {
	r.mu.Lock()
	s.member, s.index = member, len(r.handles)
	r.handles = append(r.handles, s)
	s.list.Store(r)
	r.mu.Unlock()
	s.MarkActive()
}

// Remove removes the member, if it is one.
func (s *Handle[T]) Remove() {
	r := s.list.Swap(nil)
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	last := len(r.handles) - 1
	r.handles[s.index], r.handles[last].index = r.handles[last], s.index
	r.handles = slices.Delete(r.handles, last, last+1)
}

// MarkActive says that something has happened to the member. It is cheap enough to call for every message.
func (s *Handle[T]) MarkActive() {
	if r := s.list.Load(); r != nil && s.rounds.Load() != activeRounds && s.rounds.Swap(activeRounds) == 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.active = append(r.active, s)
	}
}

// Round returns the members that were stirred lately, and the next few hundred of the others.
func (r *List[T]) Round() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	quiet := min(len(r.handles), idlePerRound)
	members := make([]T, 0, quiet+len(r.active))
	for range quiet {
		r.next %= len(r.handles)
		if s := r.handles[r.next]; s.rounds.Load() == 0 {
			members = append(members, s.member)
		}
		r.next++
	}
	r.active = slices.DeleteFunc(r.active, func(s *Handle[T]) bool {
		if s.list.Load() == nil {
			return true
		}
		members = append(members, s.member)
		return s.rounds.Add(-1) == 0
	})
	return members
}
