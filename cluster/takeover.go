package cluster

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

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

func (o *Ownership) reassign(ctx context.Context, c bundleRecord) error {
	newOwner, err := o.newPlacement().place(c.bundle.Namespace)
	if err != nil {
		return err
	}
	return o.commit(ctx, []Guard{c.guard()}, ownerRecord(c.bundle, newOwner))
}

// watchOrphans finds owners for bundles that no client asks for, whose topics
// may still have entries to replicate or trim. The first broker by name does it.
func (o *Ownership) watchOrphans(ctx context.Context) {
	for {
		membersChanged := o.node.membersChanged()
		nodes := o.node.liveNodes()
		first := slices.IndexFunc(nodes, func(c nodeInfo) bool { return c.Phase == phaseServing })
		if first >= 0 && nodes[first].Name == o.node.self.Name {
			o.reassignOrphans(ctx)
		}
		select {
		case <-membersChanged:
		case <-time.After(orphanCheckInterval):
		case <-ctx.Done():
			return
		}
		if !tasks.Sleep(ctx, 10*time.Millisecond) { // changes come in bursts
			return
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
		newOwner, err := p.place(c.bundle.Namespace)
		if err != nil {
			continue
		}
		if err := o.commit(ctx, []Guard{c.guard()}, ownerRecord(c.bundle, newOwner)); err != nil && !errors.Is(err, ErrConflict) {
			return
		}
	}
}
