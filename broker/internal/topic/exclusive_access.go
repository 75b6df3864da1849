package topic

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// Access says whether a producer shares its topic with others, by its number in the protocol.
type Access int

const (
	// Shared producers write side by side.
	Shared Access = iota
	// Exclusive is refused unless the topic has no producer.
	Exclusive
	// WaitForExclusive waits in line until the topic has none.
	WaitForExclusive
	// ExclusiveWithFencing closes the topic's producers, and those that wait.
	ExclusiveWithFencing
)

// String returns Pulsar's name for the mode.
func (a Access) String() string {
	return [...]string{"Shared", "Exclusive", "WaitForExclusive", "ExclusiveWithFencing"}[a]
}

const (
	epochProperty = "epoch"
	// maxClaimedEpoch leaves room to count on from whatever a client brings.
	maxClaimedEpoch = 1 << 62
)

// exclusiveAccess tracks the topic's exclusive producer, and those that wait to become it. Each new holder starts an
// epoch, which its client names when it reconnects. So one that has been replaced meanwhile can be refused.
type exclusiveAccess struct {
	saving sync.Mutex // keeps the stored epoch from going back

	// Producers.mu guards the rest.
	holder  *Producer
	granted uint64 // the last epoch handed out, which may not be stored yet
	waiting []*Producer
	// draining counts the producers that are closed, but whose messages may yet be stored.
	draining int
	drained  chan struct{} // closed when draining is back at zero
}

// Epoch returns how often the topic has passed to a new exclusive producer.
func (s *Producers) Epoch() uint64 {
	epoch, _ := strconv.ParseUint(s.log.Properties.Get(epochProperty), 10, 64) // not set is zero
	return epoch
}

// RaiseEpoch makes the epoch at least this, durably, and closes a holder of an earlier one.
func (s *Producers) RaiseEpoch(ctx context.Context, atLeast uint64) error {
	s.mu.Lock()
	s.access.granted = max(s.access.granted, atLeast)
	holder := s.access.holder
	outdated := holder != nil && holder.Epoch < atLeast
	s.mu.Unlock()
	if outdated {
		holder.Evict()
	}
	s.access.saving.Lock()
	defer s.access.saving.Unlock()
	if s.Epoch() >= atLeast {
		return nil
	}
	// A write that was given up on could land after a later one.
	if err := s.log.Properties.Set(context.WithoutCancel(ctx), epochProperty, strconv.FormatUint(atLeast, 10)); err != nil {
		return errcode.Unavailable.Errorf("storing the epoch of %s: %v", s.name, err)
	}
	return nil
}

// checkAccess applies the access modes to a newcomer. It returns nothing if that may join, wait or fence. s.mu is held.
func (s *Producers) checkAccess(p *Producer) (holder *Producer, refusal error) {
	a := &s.access
	if p.Access == Shared {
		switch {
		case a.holder != nil:
			return a.holder, errcode.Busy.Errorf("topic %s has the exclusive producer %q", s.name, a.holder.Name)
		case len(a.waiting) > 0:
			return nil, errcode.Busy.Errorf("producer %q is waiting to have topic %s to itself", a.waiting[0].Name, s.name)
		}
		return nil, nil
	}
	if err := s.checkEpoch(p); err != nil || p.Access != Exclusive {
		return nil, err
	}
	for _, other := range s.attached {
		return other, errcode.Fenced.Errorf("topic %s already has the producer %q", s.name, other.Name)
	}
	if len(a.waiting) > 0 {
		return nil, errcode.Fenced.Errorf("producer %q is next in line for topic %s", a.waiting[0].Name, s.name)
	}
	return nil, nil
}

func (s *Producers) currentEpoch() uint64 { return max(s.access.granted, s.Epoch()) }

func (s *Producers) checkEpoch(p *Producer) error {
	switch current := s.currentEpoch(); {
	case p.FormerEpoch == nil:
	case *p.FormerEpoch < current:
		return errcode.Fenced.Errorf("topic %s has passed to another producer: its epoch is %d, and this one's is %d", s.name, current, *p.FormerEpoch)
	case *p.FormerEpoch > max(current, maxClaimedEpoch):
		return errcode.Invalid.Errorf("%d cannot be an epoch of topic %s", *p.FormerEpoch, s.name)
	}
	return nil
}

// registerExclusive gives p the topic or a place in line, and returns the producers that it displaces. s.mu is held.
func (s *Producers) registerExclusive(p *Producer) (displaced []*Producer) {
	a := &s.access
	if p.Access == WaitForExclusive && len(s.attached)+len(a.waiting) > 0 {
		p.wakeup = make(chan struct{}, 1)
		a.waiting = append(a.waiting, p)
		return nil
	}
	for _, waiter := range a.waiting {
		tasks.Signal(waiter.wakeup)
	}
	a.waiting = nil
	displaced = slices.Collect(maps.Values(s.attached))
	for _, other := range displaced {
		s.detach(other)
	}
	s.grant(p)
	return displaced
}

// grant makes p the holder. One that comes back keeps its epoch. s.mu is held.
func (s *Producers) grant(p *Producer) {
	p.Epoch = s.currentEpoch() + 1
	if p.FormerEpoch != nil && *p.FormerEpoch > 0 {
		p.Epoch = *p.FormerEpoch
	}
	s.access.holder, s.access.granted = p, p.Epoch
	s.attach(p)
}

// activateExclusive lets a new holder write once its epoch is durable, and all that others sent is in the log.
func (p *Producer) activateExclusive(ctx context.Context) error {
	s := p.set
	err := s.RaiseEpoch(ctx, p.Epoch)
	if err == nil {
		err = s.awaitDrained(ctx)
	}
	if err != nil {
		p.Close(func() {})
	}
	return err
}

// Waiting reports whether Add put the producer in line. It may then publish only after Await.
func (p *Producer) Waiting() bool { return p.wakeup != nil }

// Await returns once a waiting producer has the topic. After an error it is closed.
func (p *Producer) Await(ctx context.Context) error {
	for {
		tasks.Await(ctx, p.wakeup) // if ctx has ended, promote takes it out of the line
		switch granted, err := p.set.promote(ctx, p); {
		case err != nil:
			return err
		case granted:
			return p.activateExclusive(ctx)
		}
	}
}

// promote takes p out of the line, if it is to have the topic now or never will.
func (s *Producers) promote(ctx context.Context, p *Producer) (granted bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := &s.access
	place := slices.Index(a.waiting, p)
	switch {
	case place < 0:
		return false, errcode.Fenced.Errorf("another producer has taken topic %s by fencing", s.name)
	case ctx.Err() != nil:
		err = errcode.Unavailable.Errorf("the producer was closed while it waited for %s", s.name)
	case place > 0 || len(s.attached) > 0:
		return false, nil
	default:
		err = cmp.Or(s.admit(p), s.checkEpoch(p))
	}
	a.waiting = slices.Delete(a.waiting, place, place+1)
	if err != nil {
		s.wakeNextWaiter()
		return false, err
	}
	s.grant(p)
	return true, nil
}

// wakeNextWaiter wakes the first in line, if the topic is free. s.mu is held.
func (s *Producers) wakeNextWaiter() {
	if len(s.attached) == 0 && len(s.access.waiting) > 0 {
		tasks.Signal(s.access.waiting[0].wakeup)
	}
}

// detach takes p off the topic. The caller must go on to call drainDetached. s.mu is held.
func (s *Producers) detach(p *Producer) {
	a := &s.access
	delete(s.attached, p.Name)
	if len(s.attached) == 0 {
		s.attached = nil
	}
	if a.holder == p {
		a.holder = nil
	}
	a.draining++
	if a.draining == 1 {
		a.drained = make(chan struct{})
	}
	s.wakeNextWaiter()
	s.touch()
}

// drainDetached stops a detached producer, and calls done once all its sends are complete.
func (p *Producer) drainDetached(done func()) {
	p.stop(func() {
		s := p.set
		s.mu.Lock()
		s.access.draining--
		if s.access.draining == 0 {
			close(s.access.drained)
			s.access.drained = nil
		}
		s.mu.Unlock()
		done()
	})
}

// awaitDrained returns once no closed producer has a message on its way to the log.
func (s *Producers) awaitDrained(ctx context.Context) error {
	s.mu.Lock()
	drained := s.access.drained
	s.mu.Unlock()
	if drained != nil && !tasks.Await(ctx, drained) {
		return errcode.Unavailable.Errorf("waiting for topic %s: %v", s.name, ctx.Err())
	}
	return nil
}
