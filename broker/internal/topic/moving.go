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
	holdLookup = 5 * time.Second
	holdPause  = 20 * time.Millisecond
)

// moving is a failover as it concerns the topics of this region.
type moving struct {
	// leaving pauses delivery and admits nobody. The present clients stay until Vacate.
	leaving bool
	// to is the region that has this one's clients.
	to string
	// forced is the count of the last move into this region, if nothing was handed over.
	forced int
	// servesFor names the other regions whose clients are served here.
	servesFor []string

	// automatic says that the namespace has the policy autoFailover. Its clients are then served only under
	// lease, which is the latest that this broker has held. unleased says that there was none that held.
	automatic, unleased bool
	lease               *home.Lease
}

func (r *Registry) movingOf(namespace names.Namespace) moving {
	f, region := r.catalog.Failover(namespace), r.node.Region()
	m := moving{leaving: f.Leaving(region), to: f.Moved[region]}
	m.servesFor = slices.DeleteFunc(r.catalog.Regions(), func(other string) bool { return other == region || f.Home(other) != region })
	if f.Forced {
		m.forced = f.Counts[region]
	}
	return r.underLease(m, namespace, f.Term)
}

// refusal has every client look the topic up again. The C++ client keeps its connection when it reads "is being unloaded".
func (m moving) refusal(name names.Topic) error {
	switch {
	case m.leaving || m.to != "":
		return refuse(Unavailable, "topic %s is being unloaded, since its clients move to another region: look it up again", name)
	case m.unleased || m.lease.Over():
		return refuse(Unavailable, "topic %s is being unloaded, since no majority of the regions vouches for this one (policy autoFailover): look it up again", name)
	}
	return nil
}

// follow acts on a change of the rules.
func (t *Topic) follow(before, now moving) {
	switch {
	case now.to != "" || now.unleased || before.lease.Over():
		t.closeClients()
	case now.forced > before.forced && !t.ids.Portable():
		// A consumer that came before the move was declared has been given ids that it may have dropped as old.
		for _, sub := range *t.listeners.Load() {
			if sub.cursor.Durable() {
				sub.Reset()
			}
		}
	}
	for _, sub := range *t.listeners.Load() {
		sub.SetLease(now.lease)
	}
}

// Vacate closes the topic's clients, if they are to be served in another region.
func (t *Topic) Vacate() {
	if t.rules.Load().moving.refusal(t.name) != nil {
		t.closeClients()
	}
}

func (t *Topic) closeClients() {
	t.evictProducers()
	for _, sub := range *t.listeners.Load() {
		sub.Reset()
		t.dropIfUnused(sub)
	}
}

// Elsewhere returns one address of each kind in the region that now serves a topic's clients, if that is
// not this one. A client that was itself sent here is not kept waiting: it may belong where it came from.
func (r *Registry) Elsewhere(ctx context.Context, name names.Topic, sentHere bool) (region policy.Region, moved bool) {
	r.leases.AwaitPolicy(ctx, name.Namespace)
	if r.catalog.Failover(name.Namespace).Term.Home != "" && !events.IsTopic(name) {
		home := r.awaitHome(ctx, name.Namespace, sentHere)
		return r.addressesOf(home), home != r.node.Region()
	}
	if region, moved = r.PinnedElsewhere(name.Namespace); moved || events.IsTopic(name) {
		return region, moved
	}
	ctx, cancel := context.WithTimeout(ctx, holdLookup)
	defer cancel()
	here, f := r.node.Region(), r.catalog.Failover(name.Namespace)
	for !sentHere && f.Unsettled(here) && tasks.Sleep(ctx, holdPause) {
		f = r.catalog.Failover(name.Namespace)
	}
	home := f.Home(here)
	// The region that sent the client has yet to hear of the last step. Served here, the client would be left behind.
	if sentHere && home == here && f.Under == nil && f.Into != "" && len(f.SentTo(here)) == 0 {
		home = f.Home(f.Into)
	}
	if home == here {
		return region, false
	}
	return r.addressesOf(home), true
}

func (r *Registry) addressesOf(name string) policy.Region {
	region, _ := r.catalog.Region(name)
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

// Moves returns the count that the ids of a client who attaches now are to carry. It catches up with the
// catalog first, since a consumer that has just been moved here drops the messages whose ids lack it.
func (r *Registry) Moves(ctx context.Context, namespace names.Namespace) (int, error) {
	if len(r.catalog.Regions()) > 1 {
		if err := r.refresh(ctx); err != nil {
			return 0, err
		}
	}
	return r.catalog.Failover(namespace).Counts[r.node.Region()], nil
}
