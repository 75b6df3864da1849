package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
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
	Activity() map[*BundleLease]Activity
}

// BundleLease is this node's ownership of a bundle, from when it acquires the bundle until it releases it. If the
// bundle comes back, that is a new lease.
type BundleLease struct {
	Bundle Bundle
	// Guard must be part of every metadata write for the bundle's topics.
	Guard Guard

	announced chan struct{}
	held      context.Context // until the lease ends
	cancel    context.CancelFunc
	released  chan struct{}
	// successor, if set before the lease ends, writes what takes its place.
	successor func(context.Context) error
	err       error // the successor's, once released
}

// Ended reports whether the lease is over. It is true before Host.Release is called.
func (l *BundleLease) Ended() bool { return l.held.Err() != nil }

// end starts the release. Ownership.mu is held.
func (l *BundleLease) end(successor func(context.Context) error) {
	if !l.Ended() {
		l.successor = successor
		l.cancel()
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
	lease := &BundleLease{Bundle: c.bundle, Guard: c.guard(), announced: make(chan struct{}), released: make(chan struct{})}
	lease.held, lease.cancel = context.WithCancel(context.Background())
	if o.tasks.Go(func(ctx context.Context) { o.runLease(ctx, lease) }) {
		o.leases[key] = lease
	}
}

// runLease tells the host of a lease's start and end from one goroutine, so that it hears of them in order, and of the
// bundle's next lease only afterwards.
func (o *Ownership) runLease(ctx context.Context, lease *BundleLease) {
	o.host.Acquired(lease)
	close(lease.announced)
	<-lease.held.Done()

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

const releaseMethod = "bundle.release"

// releaseRequest asks a bundle's owner to let it go, whole or in parts. An owner of version 1 knows only Bundle and Split,
// and splits in the middle.
type releaseRequest struct {
	Bundle Bundle
	Split  bool
	At     []uint32 `json:",omitempty"`
	Keep   bool     `json:",omitempty"`
	To     string   `json:",omitempty"`
}

// Unload makes a bundle's owner close its topics and hand it to the named broker, or if none is named, to the least loaded
// other one. The balancer leaves it with a named broker for shedCooldown.
func (o *Ownership) Unload(ctx context.Context, bundle Bundle, to string) error {
	return o.requestRelease(ctx, releaseRequest{Bundle: bundle, To: to})
}

// Split closes a bundle's topics and cuts it at some rising hashes. Its owner keeps the parts, or gives each to the least
// loaded broker.
func (o *Ownership) Split(ctx context.Context, bundle Bundle, at []uint32, keep bool) error {
	if _, err := bundle.cut(at); err != nil {
		return err
	}
	return o.requestRelease(ctx, releaseRequest{Bundle: bundle, Split: true, At: at, Keep: keep})
}

func (o *Ownership) requestRelease(ctx context.Context, r releaseRequest) error {
	bundleRecords, err := o.read(ctx, r.Bundle.Namespace)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(bundleRecords, func(c bundleRecord) bool { return c.bundle == r.Bundle }) {
		return fmt.Errorf("namespace %s has no bundle %s", r.Bundle.Namespace, r.Bundle)
	}
	owner, lease, err := o.locate(ctx, r.Bundle.Namespace, func(b Bundle) bool { return b.Low == r.Bundle.Low })
	if err != nil {
		return err
	}
	if lease != nil {
		return o.releaseLocal(ctx, r)
	}
	request, _ := json.Marshal(r) // it has only strings and numbers
	_, err = o.node.Call(ctx, owner.Name, releaseMethod, request)
	return err
}

func (o *Ownership) serveRelease(ctx context.Context, request []byte) ([]byte, error) {
	var r releaseRequest
	if err := json.Unmarshal(request, &r); err != nil {
		return nil, err
	}
	return nil, o.releaseLocal(ctx, r)
}

func (o *Ownership) releaseLocal(ctx context.Context, r releaseRequest) error {
	// The caller may have seen a newer record than this node has.
	if _, err := o.read(ctx, r.Bundle.Namespace); err != nil {
		return err
	}
	p := o.newPlacement()
	successor, err := o.successorFor(r, p)
	if err != nil {
		return err
	}
	o.mu.Lock()
	lease := o.leases[r.Bundle.key()]
	held := lease != nil && lease.Bundle == r.Bundle && !lease.Ended()
	if held && successor != nil {
		lease.end(func(ctx context.Context) error { return o.commit(ctx, lease.Guard, successor...) })
	} else if held {
		o.handOver(lease, p.without(o.node.self.Name))
	}
	o.mu.Unlock()

	if !held && successor != nil {
		return fmt.Errorf("bundle %s is moving; try again", r.Bundle)
	}
	if lease == nil {
		return nil
	}
	if !tasks.Await(ctx, lease.released) {
		return ctx.Err()
	}
	if successor == nil && errors.Is(lease.err, ErrConflict) {
		return nil // it has moved all the same
	}
	if r.Split && lease.err == nil {
		o.counts.split.Add(1)
	}
	return lease.err
}

// successorFor returns the records that are to take a bundle's place, or nil if any other broker will do.
func (o *Ownership) successorFor(r releaseRequest, p placement) (records []bundleRecord, err error) {
	if r.To != "" {
		next, err := p.only(r.To).place(r.Bundle)
		if err != nil {
			return nil, errcode.Conflict.Errorf("node %s takes no bundle of namespace %s: it is starting or stopping, or an isolation policy bars it", r.To, r.Bundle.Namespace)
		}
		next.Shed = true
		return []bundleRecord{next}, nil
	}
	if !r.Split {
		return nil, nil
	}
	if r.At == nil {
		r.At = []uint32{r.Bundle.Middle()}
	}
	parts, err := r.Bundle.cut(r.At)
	for _, part := range parts {
		next := bundleRecord{bundle: part, Node: o.node.self.Name, Incarnation: o.node.self.Incarnation}
		if !r.Keep && err == nil {
			next, err = p.place(part)
		}
		records = append(records, next)
	}
	return records, err
}

// handOver ends a lease gracefully, for one of the given brokers to take up.
// With none, this node takes it again, unless it is closing. o.mu is held.
func (o *Ownership) handOver(lease *BundleLease, p placement) {
	if next, err := p.place(lease.Bundle); err == nil {
		o.transfer(lease, next)
	} else {
		lease.end(nil)
	}
}

// transfer ends a lease, and records the next owner once its topics are closed. o.mu is held.
func (o *Ownership) transfer(lease *BundleLease, next bundleRecord) {
	lease.end(func(ctx context.Context) error { return o.commit(ctx, lease.Guard, next) })
}

// stopTaking has this node take no more bundles, for good.
func (o *Ownership) stopTaking() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closing = true
	o.announcePhase()
}

// HandOverSlowly is for a node that is about to close, and would otherwise move all its clients at once. It hands its bundles
// to other nodes with a pause after each, and takes no more.
func (o *Ownership) HandOverSlowly(ctx context.Context, pause time.Duration) {
	o.stopTaking()
	o.mu.Lock()
	leases := slices.Collect(maps.Values(o.leases))
	o.mu.Unlock()
	for _, lease := range leases {
		p := o.newPlacement()
		o.mu.Lock()
		o.handOver(lease, p)
		o.mu.Unlock()
		if !tasks.Sleep(ctx, pause) {
			return
		}
	}
}

// Close hands every bundle to another node, if there is one, and stops.
func (o *Ownership) Close(ctx context.Context) {
	o.stopTaking()
	p := o.newPlacement()

	o.mu.Lock()
	leases := slices.Collect(maps.Values(o.leases))
	for _, lease := range leases {
		o.handOver(lease, p)
	}
	o.changed.Notify()
	o.mu.Unlock()

	// When a whole region stops, the last node must not wait for a store that has gone.
	for membersChanged := o.node.membersChanged.Next(); len(leases) > 0 && ctx.Err() == nil && !o.node.majorityGone(); {
		select {
		case <-leases[0].released:
			leases = leases[1:]
		case <-membersChanged:
			membersChanged = o.node.membersChanged.Next()
		case <-ctx.Done():
		}
	}
	o.tasks.Stop()
}

const (
	orphanCheckInterval = time.Second
	// minorityTakeoverDelay is how long a node that sees at most half of its region leaves the others' bundles alone.
	minorityTakeoverDelay = 15 * time.Second
)

// ownerOf returns the node that a record names, and whether that incarnation of it is still there to serve.
func (o *Ownership) ownerOf(c bundleRecord) (nodeInfo, bool) {
	owner, alive := o.node.liveNode(c.Node)
	return owner, alive && (owner.Incarnation < c.Incarnation || (owner.Incarnation == c.Incarnation && owner.Phase != phaseDetached))
}

// mayTakeOver says whether this node should replace an owner that it holds to be gone.
//
// When nodes are split but all reach the store, each side thinks the other dead.
// So the smaller side waits, and far longer for what has been assigned since it
// lost sight of the owner, who was then plainly alive.
func (o *Ownership) mayTakeOver(c bundleRecord) bool {
	since, down := o.node.DownSince(c.Node)
	return !down || o.node.seesMajority() ||
		(time.Since(since) > minorityTakeoverDelay && (c.seenAt.Before(since) || time.Since(c.seenAt) > shedCooldown))
}

// watchOrphans finds owners for bundles that no client asks for, whose topics
// may still have entries to replicate or trim. The first broker by name does it. Each
// round ends with the wait for a reason to have another.
func (o *Ownership) watchOrphans(ctx context.Context) {
	membersChanged := o.node.membersChanged.Next()
	nodes := o.node.liveNodes()
	first := slices.IndexFunc(nodes, func(c nodeInfo) bool { return c.Phase == phaseServing })
	if first >= 0 && nodes[first].Name == o.node.self.Name {
		o.reassignOrphans(ctx)
	}
	tasks.AwaitAtMost(ctx, membersChanged, orphanCheckInterval)
}

func (o *Ownership) reassignOrphans(ctx context.Context) {
	o.mu.Lock()
	bundleRecords := slices.Collect(o.allRecords)
	o.mu.Unlock()
	p := o.newPlacement()
	for _, c := range bundleRecords {
		if _, owned := o.ownerOf(c); owned || !o.mayTakeOver(c) {
			continue
		}
		next, err := p.place(c.bundle)
		if err != nil {
			continue
		}
		if err := o.commit(ctx, c.guard(), next); err != nil && !errors.Is(err, ErrConflict) {
			return
		}
	}
}
