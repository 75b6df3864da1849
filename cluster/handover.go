package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const releaseMethod = "bundle.release"

// releaseRequest asks a bundle's owner to let it go, whole or in halves.
type releaseRequest struct {
	Bundle Bundle
	Split  bool
}

// Unload makes a bundle's owner close its topics and hand it to the least loaded other broker.
func (o *Ownership) Unload(ctx context.Context, bundle Bundle) error {
	return o.requestRelease(ctx, releaseRequest{Bundle: bundle})
}

// Split closes a bundle's topics and gives each half of it to the least loaded broker.
func (o *Ownership) Split(ctx context.Context, bundle Bundle) error {
	if bundle.High-bundle.Low < 2 {
		return fmt.Errorf("bundle %s is too narrow to split", bundle)
	}
	return o.requestRelease(ctx, releaseRequest{Bundle: bundle, Split: true})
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

func (o *Ownership) serveRelease(request []byte, reply func(error, ...[]byte)) {
	var r releaseRequest
	if err := json.Unmarshal(request, &r); err != nil {
		reply(err)
	} else if !o.tasks.Go(func(ctx context.Context) { reply(o.releaseLocal(ctx, r)) }) {
		reply(errors.New("it is shutting down"))
	}
}

func (o *Ownership) releaseLocal(ctx context.Context, r releaseRequest) error {
	// The caller may have seen a newer record than this node has.
	if _, err := o.read(ctx, r.Bundle.Namespace); err != nil {
		return err
	}
	p := o.newPlacement()
	o.mu.Lock()
	lease := o.leases[r.Bundle.key()]
	held := lease != nil && lease.Bundle == r.Bundle && !lease.Ended()
	if held && r.Split {
		lease.end(func(ctx context.Context) error { return o.assign(ctx, p, lease.Guard, lease.Bundle.halves()...) })
	} else if held {
		o.handOver(lease, p.without(o.node.self.Name))
	}
	o.mu.Unlock()

	if !held && r.Split {
		return fmt.Errorf("bundle %s is moving; try again", r.Bundle)
	}
	if lease == nil {
		return nil
	}
	if !tasks.Await(ctx, lease.released) {
		return ctx.Err()
	}
	if !r.Split && errors.Is(lease.err, ErrConflict) {
		return nil // it has moved all the same
	}
	return lease.err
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

// Close hands every bundle to another node, if there is one, and stops.
func (o *Ownership) Close(ctx context.Context) {
	o.mu.Lock()
	o.closing = true
	o.announcePhase()
	o.mu.Unlock()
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
// may still have entries to replicate or trim. The first broker by name does it.
func (o *Ownership) watchOrphans(ctx context.Context) {
	for more := true; more; more = tasks.Sleep(ctx, 10*time.Millisecond) { // changes come in bursts
		membersChanged := o.node.membersChanged.Next()
		nodes := o.node.liveNodes()
		first := slices.IndexFunc(nodes, func(c nodeInfo) bool { return c.Phase == phaseServing })
		if first >= 0 && nodes[first].Name == o.node.self.Name {
			o.reassignOrphans(ctx)
		}
		select {
		case <-membersChanged:
		case <-time.After(orphanCheckInterval):
		case <-ctx.Done():
		}
	}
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
