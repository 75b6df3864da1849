package topic

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// What the policy autoFailover means for topics: only the home serves them, and only under a lease.

const (
	// homeWaitTimeout is how long a lookup waits for a namespace to have a home that serves. It is below the time for which clients wait.
	homeWaitTimeout = 10 * time.Second
	// hurryFor is long enough for a lookup to start a round of requests of its own.
	hurryFor = 4 * lookupPollInterval
)

func (r *Registry) keepLeases() *home.Keeper {
	stop := geo.HandleRPC(r.links, unservedSubject, r.answerUnserved)
	context.AfterFunc(r.tasks.Context(), stop)
	keeper := home.Start(home.Options{Node: r.node, Catalog: r.catalog, Links: r.links, Logger: r.logger})
	keeper.Watch(func(changed map[string]bool) {
		r.resolveAll(func(name names.Topic) bool { return changed[name.Namespace.String()] })
	})
	return keeper
}

// Leases returns this broker's part in automatic failover.
func (r *Registry) Leases() *home.Keeper { return r.leases }

// awaitHome returns the region that a lookup is to go to. While that is in doubt the lookup waits: a client that is
// refused, or sent to a dead region, doubles its pause, and would sleep through the end of the move. One that is sent to a
// frozen region waits for its timeout. So it is sent on only once the home has been heard from since it came.
func (r *Registry) awaitHome(ctx context.Context, namespace names.Namespace, redirected bool) string {
	ctx, cancel := context.WithTimeout(ctx, homeWaitTimeout)
	defer cancel()
	for here, came := r.node.Region(), time.Now(); ; {
		f := r.catalog.Failovers.Get(namespace)
		status, _ := r.leases.Status(namespace)
		switch home := f.Home(here); {
		case f.Term.Home == "":
			return home
		case status.Home != home: // the keeper has yet to read this term
		case home == here && status.Serving && !f.Leaving(here),
			home != here && status.HomeSilent <= time.Since(came) && f.Handover == nil:
			return home
		case status.CutOff && !redirected:
			// Behind a balancer, a client that is only refused would keep asking this region.
			if others := slices.DeleteFunc(f.Term.Regions, func(region string) bool { return region == here }); len(others) > 0 {
				return others[rand.IntN(len(others))]
			}
		}
		if time.Since(came) < hurryFor {
			r.leases.Hurry()
		}
		if !tasks.Sleep(ctx, lookupPollInterval) {
			return r.catalog.Failovers.Get(namespace).Home(here)
		}
	}
}

// withLease adds this broker's lease to the state, if the namespace has the policy autoFailover.
func (r *Registry) withLease(m failoverState, namespace names.Namespace, term policy.Term) failoverState {
	if term.Home == "" {
		return m
	}
	// No client comes before a move is declared, so none has to be closed for it.
	m.automatic, m.lease, m.forcedEpoch = true, r.leases.Lease(namespace), 0
	m.noLease = m.lease == nil || m.lease.Over()
	if term.Home != r.node.Region() {
		m.movedTo = term.Home
	}
	return m
}

// leaseOver reports whether the producer is to get no more receipts, and have nothing more stored.
// That lasts, so that what its client sends again follows on from its last receipt. p.mu is held.
func (p *Producer) leaseOver() bool {
	if p.topic.rules.Load().failover.lease.Over() {
		p.held.leaseOver = true
	}
	return p.held.leaseOver
}

// lacksReplication reports whether the policy wants a subscription replicated that is not.
func (t *Topic) lacksReplication(r *rules) bool {
	return r.failover.automatic && len(r.peers) > 0 && slices.ContainsFunc(*t.subsSnapshot.Load(), func(sub *subscription) bool {
		return sub.cursor.Durable() && !t.replica.Subscriptions().Replicated(sub.cursor.Name())
	})
}

// replicateUnderPolicy has the subscriptions replicated that are older than the policy.
func (t *Topic) replicateUnderPolicy(ctx context.Context, r *rules) error {
	if !t.lacksReplication(r) {
		return nil
	}
	return t.ReplicateSubscriptions(ctx, nil)
}
