package cluster

import (
	"context"
	"time"
)

// A node that has not reached the metadata store for leaseTimeout may have been
// replaced without knowing it. Guards already keep it from writing; giving up
// its leases sends its clients to look for the new owner.
const (
	confirmInterval = 500 * time.Millisecond
	leaseTimeout    = 4 * time.Second
	releaseTimeout  = 15 * time.Second
)

// Host is what serves the bundles that this node owns.
type Host interface {
	// Bundles says how many bundles a namespace starts with.
	Bundles(namespace string) int
	// Eligible says whether a node may own a namespace's bundles. It must not call Ownership.
	Eligible(namespace, node string) bool
	// Acquired announces a lease. It must not block.
	Acquired(*Lease)
	// Release closes everything that was opened under a lease, and returns when it has.
	Release(context.Context, *Lease)
	// Activity says how busy the topics under each lease are.
	Activity() map[*Lease]Activity
}

// Lease is one spell of this node owning a bundle.
type Lease struct {
	Bundle Bundle
	// Guard must be part of every metadata write for the bundle's topics.
	Guard Guard

	announced chan struct{}
	ended     chan struct{}
	released  chan struct{}
	// successor, if set before the lease ends, writes what takes its place.
	successor func(context.Context) error
	err       error // the successor's, once released
}

// Ended reports whether the lease is over. It is true before Host.Release is called.
func (l *Lease) Ended() bool { return closed(l.ended) }

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// end starts the release. Ownership.mu is held.
func (l *Lease) end(successor func(context.Context) error) {
	if !l.Ended() {
		l.successor = successor
		close(l.ended)
	}
}

// reconcile makes this node's lease on a bundle agree with the bundle's record. o.mu is held.
func (o *Ownership) reconcile(key string, c claim) {
	mine := c.Node == o.node.self.Name && c.Life == o.node.self.Life && o.confirmed
	if lease := o.leases[key]; lease != nil {
		if !mine || lease.Guard != c.guard() {
			lease.end(nil)
		}
		return
	}
	if !mine || o.closing {
		return
	}
	lease := &Lease{
		Bundle: c.bundle, Guard: c.guard(),
		announced: make(chan struct{}), ended: make(chan struct{}), released: make(chan struct{}),
	}
	if o.tasks.Go(func(ctx context.Context) { o.hold(ctx, lease) }) {
		o.leases[key] = lease
	}
}

// hold sees a lease through its life, so that the host hears of its steps in
// order, and of the bundle's next lease only after the last of them.
func (o *Ownership) hold(ctx context.Context, lease *Lease) {
	o.host.Acquired(lease)
	close(lease.announced)
	<-lease.ended

	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	o.host.Release(ctx, lease)
	if lease.successor != nil {
		lease.err = lease.successor(ctx)
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	key := lease.Guard.Key
	delete(o.leases, key)
	o.reconcile(key, o.claims[lease.Bundle.Namespace][lease.Bundle.Low])
	o.announceChange()
	close(lease.released)
}

// announcePhase tells the other nodes whether to give this one bundles, or take them. o.mu is held.
func (o *Ownership) announcePhase() {
	o.node.announce(func(c *card) {
		switch {
		case !o.confirmed:
			c.Phase = detached
		case o.closing:
			c.Phase = ""
		default:
			c.Phase = serving
		}
	})
}

// confirm checks that this node can still reach the store, and so would hear of being replaced.
func (o *Ownership) confirm(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, leaseTimeout/2)
	defer cancel()
	asked := time.Now()
	_, err := o.node.store.Get(Urgent(ctx), bundlesPrefix)

	o.mu.Lock()
	defer o.mu.Unlock()
	if err == nil {
		o.confirmedAt = asked
	}
	if confirmed := time.Since(o.confirmedAt) < leaseTimeout; confirmed != o.confirmed {
		o.confirmed = confirmed
		o.announcePhase()
		if !confirmed {
			o.node.logger.Warn("giving up this node's bundles until it reaches the metadata store again", "error", err)
		}
		for c := range o.allClaims {
			o.reconcile(c.bundle.key(), c)
		}
		o.announceChange()
	}
}
