// Package rota decides which of a great many things a periodic check looks at, so that idle ones add nothing to its cost.
package rota

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// attention is how many rounds a member is in after it was stirred.
	attention = 5
	// quietPerRound is how many of the others a round has. They take turns.
	quietPerRound = 500
)

// Rota is a set of members. Its zero value is empty. Its lock comes after all others.
type Rota[T any] struct {
	mu      sync.Mutex
	seats   []*Seat[T]
	next    int        // among the seats
	stirred []*Seat[T] // those that have rounds left
}

// Seat is what a member holds. It is used once.
type Seat[T any] struct {
	rota   atomic.Pointer[Rota[T]] // nil before joining and after leaving
	rounds atomic.Int32
	member T
	place  int
}

// Join adds a member, as one that has just been stirred.
func (r *Rota[T]) Join(s *Seat[T], member T) {
	r.mu.Lock()
	s.member, s.place = member, len(r.seats)
	r.seats = append(r.seats, s)
	s.rota.Store(r)
	r.mu.Unlock()
	s.Stir()
}

// Leave removes the member, if it is one.
func (s *Seat[T]) Leave() {
	r := s.rota.Swap(nil)
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	last := len(r.seats) - 1
	r.seats[s.place], r.seats[last].place = r.seats[last], s.place
	r.seats = slices.Delete(r.seats, last, last+1)
}

// Stir says that something has happened to the member. It is cheap enough to call for every message.
func (s *Seat[T]) Stir() {
	if r := s.rota.Load(); r != nil && s.rounds.Load() != attention && s.rounds.Swap(attention) == 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.stirred = append(r.stirred, s)
	}
}

// Round returns the members that were stirred lately, and the next few hundred of the others.
func (r *Rota[T]) Round() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	quiet := min(len(r.seats), quietPerRound)
	members := make([]T, 0, quiet+len(r.stirred))
	for range quiet {
		r.next %= len(r.seats)
		if s := r.seats[r.next]; s.rounds.Load() == 0 {
			members = append(members, s.member)
		}
		r.next++
	}
	r.stirred = slices.DeleteFunc(r.stirred, func(s *Seat[T]) bool {
		if s.rota.Load() == nil {
			return true
		}
		members = append(members, s.member)
		return s.rounds.Add(-1) == 0
	})
	return members
}
