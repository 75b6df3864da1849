package cluster

import (
	"context"
	"time"
)

// A node that has not reached the metadata store for leaseTimeout may have been
// replaced without knowing it. Guards already keep it from writing; giving up
// its leases sends its clients to look for the new owner.
const (
	storeCheckInterval = 500 * time.Millisecond
	leaseTimeout       = 4 * time.Second
	releaseTimeout     = 15 * time.Second
)

// Host is what serves the bundles that this node owns.
type Host interface {
	// Bundles says how many bundles a namespace starts with.
	Bundles(namespace string) int
	// Eligible says whether a node may own a namespace's bundles. It must not call Ownership.
	Eligible(namespace, node string) bool
	// Acquired announces a lease. It must not block.
	Acquired(*BundleLease)
	// Release closes everything that was opened under a lease, and returns when it has.
	Release(context.Context, *BundleLease)
	// Activity says how busy the topics under each lease are.
	Activity() map[*BundleLease]Activity
}

// BundleLease is this node's ownership of a bundle, from when it acquires the bundle until it releases it. If the
// bundle comes back, that is a new lease.
type BundleLease struct {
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
func (l *BundleLease) Ended() bool {
	select {
	case <-l.ended:
		return true
	default:
		return false
	}
}

// end starts the release. Ownership.mu is held.
func (l *BundleLease) end(successor func(context.Context) error) {
	if !l.Ended() {
		l.successor = successor
		close(l.ended)
	}
}

// reconcile makes this node's lease on a bundle agree with the bundle's record. o.mu is held.
func (o *Ownership) reconcile(key string, c bundleRecord) {
	mine := c.Node == o.node.self.Name && c.Incarnation == o.node.self.Incarnation && o.storeReachable
	if lease := o.leases[key]; lease != nil {
		if !mine || lease.Guard != c.guard() {
			lease.end(nil)
		}
		return
	}
	if !mine || o.closing {
		return
	}
	lease := &BundleLease{
		Bundle: c.bundle, Guard: c.guard(),
		announced: make(chan struct{}), ended: make(chan struct{}), released: make(chan struct{}),
	}
	if o.tasks.Go(func(ctx context.Context) { o.runLease(ctx, lease) }) {
		o.leases[key] = lease
	}
}

// runLease tells the host of a lease's start and end from one goroutine, so that it hears of them in order, and of the
// bundle's next lease only afterwards.
func (o *Ownership) runLease(ctx context.Context, lease *BundleLease) {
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
	o.reconcile(key, o.records[lease.Bundle.Namespace][lease.Bundle.Low])
	o.changed.Notify()
	close(lease.released)
}

// announcePhase tells the other nodes whether to give this one bundles, or take them. o.mu is held.
func (o *Ownership) announcePhase() {
	o.node.announce(func(c *nodeInfo) {
		switch {
		case !o.storeReachable:
			c.Phase = phaseDetached
		case o.closing:
			c.Phase = ""
		default:
			c.Phase = phaseServing
		}
	})
}

// checkStore checks that this node can still reach the store, and so would hear of being replaced.
func (o *Ownership) checkStore(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, leaseTimeout/2)
	defer cancel()
	asked := time.Now()
	_, err := o.node.store.Get(Urgent(ctx), bundlesPrefix)

	o.mu.Lock()
	defer o.mu.Unlock()
	if err == nil {
		o.storeReachedAt = asked
	}
	if storeReachable := time.Since(o.storeReachedAt) < leaseTimeout; storeReachable != o.storeReachable {
		o.storeReachable = storeReachable
		o.announcePhase()
		if !storeReachable {
			o.node.logger.Warn("giving up this node's bundles until it reaches the metadata store again", "error", err)
		}
		for c := range o.allRecords {
			o.reconcile(c.bundle.key(), c)
		}
		o.changed.Notify()
	}
}
