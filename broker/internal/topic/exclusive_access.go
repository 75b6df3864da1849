package topic

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"sync"
)

// Access says whether a producer shares its topic with others.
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

	// Topic.mu guards the rest.
	holder  *Producer
	granted uint64 // the last epoch handed out, which may not be stored yet
	waiting []*Producer
	// draining counts the producers that are closed, but whose messages may yet be stored.
	draining int
	drained  chan struct{} // closed when draining is back at zero
}

// Epoch returns how often the topic has passed to a new exclusive producer.
func (t *Topic) Epoch() uint64 {
	epoch, _ := strconv.ParseUint(t.log.Property(epochProperty), 10, 64) // not set is zero
	return epoch
}

// raiseEpoch makes the epoch at least this, durably, and closes a holder of an earlier one.
func (t *Topic) raiseEpoch(ctx context.Context, atLeast uint64) error {
	t.mu.Lock()
	t.access.granted = max(t.access.granted, atLeast)
	holder := t.access.holder
	outdated := holder != nil && holder.epoch < atLeast
	t.mu.Unlock()
	if outdated {
		holder.Evict()
	}
	t.access.saving.Lock()
	defer t.access.saving.Unlock()
	if t.Epoch() >= atLeast {
		return nil
	}
	// A write that was given up on could land after a later one.
	if err := t.log.SetProperty(context.WithoutCancel(ctx), epochProperty, strconv.FormatUint(atLeast, 10)); err != nil {
		return refuse(Unavailable, "storing the epoch of %s: %v", t.name, err)
	}
	return nil
}

// Epoch returns the topic's epoch that this producer holds, or zero if it shares the topic.
func (p *Producer) Epoch() uint64 { return p.epoch }

// producerConflict is an attached producer that keeps a new one out, and the error for that. It counts only if its
// client is still alive.
type producerConflict struct {
	*Producer
	refusal error
}

// checkAccess applies the access modes to a newcomer. It returns nothing if that may join, wait or fence. t.mu is held.
func (t *Topic) checkAccess(p *Producer) (*producerConflict, error) {
	a := &t.access
	if p.Access == Shared {
		switch {
		case a.holder != nil:
			return &producerConflict{a.holder, refuse(Busy, "topic %s has the exclusive producer %q", t.name, a.holder.Name)}, nil
		case len(a.waiting) > 0:
			return nil, refuse(Busy, "producer %q is waiting to have topic %s to itself", a.waiting[0].Name, t.name)
		}
		return nil, nil
	}
	if err := t.checkEpoch(p); err != nil || p.Access != Exclusive {
		return nil, err
	}
	for _, other := range t.producers {
		return &producerConflict{other, refuse(Fenced, "topic %s already has the producer %q", t.name, other.Name)}, nil
	}
	if len(a.waiting) > 0 {
		return nil, refuse(Fenced, "producer %q is next in line for topic %s", a.waiting[0].Name, t.name)
	}
	return nil, nil
}

func (t *Topic) currentEpoch() uint64 { return max(t.access.granted, t.Epoch()) }

func (t *Topic) checkEpoch(p *Producer) error {
	switch current := t.currentEpoch(); {
	case p.FormerEpoch == nil:
	case *p.FormerEpoch < current:
		return refuse(Fenced, "topic %s has passed to another producer: its epoch is %d, and this one's is %d", t.name, current, *p.FormerEpoch)
	case *p.FormerEpoch > max(current, maxClaimedEpoch):
		return refuse(Invalid, "%d cannot be an epoch of topic %s", *p.FormerEpoch, t.name)
	}
	return nil
}

// registerExclusive gives p the topic or a place in line, and returns the producers that it displaces. t.mu is held.
func (t *Topic) registerExclusive(p *Producer) (displaced []*Producer) {
	a := &t.access
	if p.Access == WaitForExclusive && len(t.producers)+len(a.waiting) > 0 {
		p.wakeup = make(chan struct{}, 1)
		a.waiting = append(a.waiting, p)
		return nil
	}
	for _, waiter := range a.waiting {
		waiter.wake()
	}
	a.waiting = nil
	displaced = slices.Collect(maps.Values(t.producers))
	for _, other := range displaced {
		t.detachProducer(other)
	}
	t.grant(p)
	return displaced
}

// grant makes p the holder. One that comes back keeps its epoch. t.mu is held.
func (t *Topic) grant(p *Producer) {
	p.epoch = t.currentEpoch() + 1
	if p.FormerEpoch != nil && *p.FormerEpoch > 0 {
		p.epoch = *p.FormerEpoch
	}
	t.access.holder, t.access.granted, t.producers[p.Name] = p, p.epoch, p
}

// activateExclusive lets a new holder write once its epoch is durable, and all that others sent is in the log.
func (p *Producer) activateExclusive(ctx context.Context) error {
	t := p.topic
	err := t.raiseEpoch(ctx, p.epoch)
	if err == nil {
		err = t.awaitProducersDrained(ctx)
	}
	if err != nil {
		p.Close(func() {})
	}
	return err
}

// Waiting reports whether AddProducer put the producer in line. It may then publish only after Await.
func (p *Producer) Waiting() bool { return p.wakeup != nil }

// Await returns once a waiting producer has the topic. After an error it is closed.
func (p *Producer) Await(ctx context.Context) error {
	for {
		select {
		case <-p.wakeup:
		case <-ctx.Done():
		}
		switch granted, err := p.topic.promote(ctx, p); {
		case err != nil:
			return err
		case granted:
			return p.activateExclusive(ctx)
		}
	}
}

func (p *Producer) wake() {
	select {
	case p.wakeup <- struct{}{}:
	default:
	}
}

// promote takes p out of the line, if it is to have the topic now or never will.
func (t *Topic) promote(ctx context.Context, p *Producer) (granted bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := &t.access
	place := slices.Index(a.waiting, p)
	switch {
	case place < 0:
		return false, refuse(Fenced, "another producer has taken topic %s by fencing", t.name)
	case ctx.Err() != nil:
		err = refuse(Unavailable, "the producer was closed while it waited for %s", t.name)
	case place > 0 || len(t.producers) > 0:
		return false, nil
	default:
		if err = t.admitProducer(p); err == nil {
			err = t.checkEpoch(p)
		}
	}
	a.waiting = slices.Delete(a.waiting, place, place+1)
	if err != nil {
		t.wakeNextWaiter()
		return false, err
	}
	t.grant(p)
	return true, nil
}

// wakeNextWaiter wakes the first in line, if the topic is free. t.mu is held.
func (t *Topic) wakeNextWaiter() {
	if len(t.producers) == 0 && len(t.access.waiting) > 0 {
		t.access.waiting[0].wake()
	}
}

// detachProducer takes p off the topic. The caller must go on to call drainDetached. t.mu is held.
func (t *Topic) detachProducer(p *Producer) {
	a := &t.access
	delete(t.producers, p.Name)
	if a.holder == p {
		a.holder = nil
	}
	a.draining++
	if a.draining == 1 {
		a.drained = make(chan struct{})
	}
	t.wakeNextWaiter()
	t.touch()
}

// drainDetached stops a detached producer, and calls done once all its sends are complete.
func (p *Producer) drainDetached(done func()) {
	p.stop(func() {
		t := p.topic
		t.mu.Lock()
		t.access.draining--
		if t.access.draining == 0 {
			close(t.access.drained)
			t.access.drained = nil
		}
		t.mu.Unlock()
		done()
	})
}

// awaitProducersDrained returns once no closed producer has a message on its way to the log.
func (t *Topic) awaitProducersDrained(ctx context.Context) error {
	t.mu.Lock()
	drained := t.access.drained
	t.mu.Unlock()
	if drained == nil {
		return nil
	}
	return await(ctx, drained, t.name)
}
