package topic

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// What a failover means for clients: where lookups send them, and which ids they are given.

const (
	// A lookup waits this long for a move to end. Sent away instead, its client would back off for longer.
	moveWaitTimeout    = 5 * time.Second
	lookupPollInterval = 20 * time.Millisecond
)

// failoverState is a failover as it concerns the topics of this region.
type failoverState struct {
	// leaving pauses delivery and admits nobody. The present clients stay until DisconnectClients.
	leaving bool
	// movedTo is the region to which this one's clients are redirected.
	movedTo string
	// forcedEpoch is the failover epoch of the last move into this region, if that move was forced.
	forcedEpoch int
	// servesFor names the other regions whose clients are served here.
	servesFor []string

	// automatic says that the namespace has the policy autoFailover. Its clients are then served only under lease,
	// which is the latest that this broker has held. noLease says that it had none, or that it was over, when the rules
	// were resolved.
	automatic, noLease bool
	lease              *home.Lease
}

func (r *Registry) failoverStateOf(namespace names.Namespace) failoverState {
	f, region := r.catalog.Failovers.Get(namespace), r.node.Region()
	m := failoverState{leaving: f.Leaving(region), movedTo: f.Redirects[region]}
	m.servesFor = slices.DeleteFunc(r.catalog.Regions.Names(), func(other string) bool { return other == region || f.Home(other) != region })
	if f.Forced {
		m.forcedEpoch = f.Epochs[region]
	}
	return r.withLease(m, namespace, f.Term)
}

// refusal has every client look the topic up again. The C++ client keeps its connection when it reads "is being unloaded".
func (m failoverState) refusal(name names.Topic) error {
	switch {
	case m.leaving || m.movedTo != "":
		return refuse(Unavailable, "topic %s is being unloaded, since its clients move to another region: look it up again", name)
	case m.noLease || m.lease.Over():
		return refuse(Unavailable, "topic %s is being unloaded, since no majority of the regions vouches for this one (policy autoFailover): look it up again", name)
	}
	return nil
}

// applyFailoverState closes the clients that may no longer be served here, and gives the subscriptions the current
// lease.
func (t *Topic) applyFailoverState(before, now failoverState) {
	switch {
	case now.movedTo != "" || now.noLease || before.lease.Over():
		t.closeClients()
	case now.forcedEpoch > before.forcedEpoch && !t.ids.Portable():
		// A consumer that came before the move was declared has been given ids that it may have dropped as old.
		for _, sub := range *t.subsSnapshot.Load() {
			if sub.cursor.Durable() {
				sub.Reset()
			}
		}
	}
	for _, sub := range *t.subsSnapshot.Load() {
		sub.SetLease(now.lease)
	}
}

// DisconnectClients closes the topic's clients, if they are to be served in another region.
func (t *Topic) DisconnectClients() {
	if t.rules.Load().failover.refusal(t.name) != nil {
		t.closeClients()
	}
}

func (t *Topic) closeClients() {
	t.evictProducers()
	for _, sub := range *t.subsSnapshot.Load() {
		sub.Reset()
		t.dropIfUnused(sub)
	}
}

// RedirectRegion returns one address of each kind in the region that now serves a topic's clients, if that is
// not this one. A client that was itself sent here is not kept waiting: it may belong where it came from.
func (r *Registry) RedirectRegion(ctx context.Context, name names.Topic, redirected bool) (region policy.Region, moved bool) {
	r.leases.AwaitPolicy(ctx, name.Namespace)
	if r.catalog.Failovers.Get(name.Namespace).Term.Home != "" && !events.IsTopic(name) {
		home := r.awaitHome(ctx, name.Namespace, redirected)
		return r.addressesOf(home), home != r.node.Region()
	}
	region, moved = r.PinnedElsewhere(name.Namespace)
	if moved || events.IsTopic(name) {
		return region, moved
	}
	ctx, cancel := context.WithTimeout(ctx, moveWaitTimeout)
	defer cancel()
	here, f := r.node.Region(), r.catalog.Failovers.Get(name.Namespace)
	for !redirected && f.RedirectPending(here) && tasks.Sleep(ctx, lookupPollInterval) {
		f = r.catalog.Failovers.Get(name.Namespace)
	}
	home := f.Home(here)
	// The region that sent the client has yet to hear of the last step. Served here, the client would be left behind.
	if redirected && home == here && f.Handover == nil && f.LastTarget != "" && len(f.RegionsRedirectedTo(here)) == 0 {
		home = f.Home(f.LastTarget)
	}
	if home == here {
		return region, false
	}
	return r.addressesOf(home), true
}

func (r *Registry) addressesOf(name string) policy.Region {
	region, _ := r.catalog.Regions.Get(name)
	for _, url := range []*string{&region.Pulsar, &region.PulsarTLS, &region.HTTP, &region.HTTPS} {
		*url = anyHost(*url)
	}
	return region
}

// anyHost narrows a service URL to one of its hosts. A client that finds it dead asks again.
func anyHost(url string) string {
	scheme, hosts, ok := strings.Cut(strings.TrimSuffix(url, "/"), "://")
	if !ok {
		return url
	}
	all := strings.Split(hosts, ",")
	return scheme + "://" + all[rand.IntN(len(all))]
}

// FailoverEpoch returns the epoch for the message ids of a client that attaches now. It refreshes the catalog first,
// since a consumer that has just been moved here drops the messages whose ids have an older epoch.
func (r *Registry) FailoverEpoch(ctx context.Context, namespace names.Namespace) (int, error) {
	if len(r.catalog.Regions.Names()) > 1 {
		if err := r.refresh(ctx); err != nil {
			return 0, err
		}
	}
	return r.catalog.Failovers.Get(namespace).Epochs[r.node.Region()], nil
}
