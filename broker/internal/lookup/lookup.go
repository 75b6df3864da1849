// Package lookup answers the questions that a client may put to any broker, whichever frontend it came by: where a topic
// is served, how many partitions it has, what its schemas are, and which topics a namespace has.
//
// Every broker knows every owner in its region, so [Resolver.Resolve] redirects only to another region: after a
// failover, or for a namespace that is pinned to one. The other answers cannot redirect, so those questions are passed on.
package lookup

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// Topics finds and makes the topics of this region.
type Topics interface {
	Locate(context.Context, names.Topic) (owner cluster.Member, local bool, err error)
	PartitionsForClient(ctx context.Context, name names.Topic, mayCreate bool) (int, error)
}

// Options are the parts of a node that a Resolver works on.
type Options struct {
	Region    string
	Catalog   *policy.Catalog
	Links     *geo.Links
	Leases    *home.Keeper
	Directory *directory.Directory
	Schemas   *schema.Registry
	Topics    Topics
}

// Resolver answers clients' lookups, and those that other regions pass on.
type Resolver struct {
	Options
	stops []func()
}

// Start answers other regions until Close.
func Start(o Options) *Resolver {
	r := &Resolver{Options: o}
	r.stops = []func(){geo.HandleRPC(o.Links, pinnedSubject, r.answerPinned), geo.HandleRPC(o.Links, unservedSubject, r.answerUnserved)}
	return r
}

// Close stops answering them.
func (r *Resolver) Close() {
	for _, stop := range r.stops {
		stop()
	}
}

// Request is a client's lookup.
type Request struct {
	Topic names.Topic
	// Redirected says that another region has sent the client here.
	Redirected bool
	// Stale, if set, reports whether the client should dial its service URL again before it is served in this region.
	Stale func() bool
}

// ErrStale answers a lookup whose Stale has said so.
var ErrStale = errors.New("the connection is older than the namespace's last move")

// Endpoint is where a client is to go. Any of its URLs may be empty.
type Endpoint struct {
	// Redirect says that Name is another region, in which the client must ask again. Otherwise it is the topic's owner.
	Redirect                       bool
	Name                           string
	Pulsar, PulsarTLS, HTTP, HTTPS string
}

func (e Endpoint) String() string {
	if e.Redirect {
		return "region " + e.Name
	}
	return "node " + e.Name
}

// Resolve says where a topic is served, whether or not it exists.
func (r *Resolver) Resolve(ctx context.Context, q Request) (Endpoint, error) {
	if region, moved := r.RedirectRegion(ctx, q.Topic, q.Redirected); moved {
		return region, nil
	}
	if !q.Redirected && q.Stale != nil && q.Stale() {
		return Endpoint{}, ErrStale
	}
	owner, _, err := r.Topics.Locate(ctx, q.Topic)
	return Endpoint{Name: owner.Name, Pulsar: owner.Pulsar, PulsarTLS: owner.PulsarTLS, HTTP: owner.HTTP, HTTPS: owner.HTTPS}, err
}

const (
	// A lookup waits this long for a move to end. Sent away instead, its client would back off for longer.
	moveWaitTimeout    = 5 * time.Second
	lookupPollInterval = 20 * time.Millisecond
)

const (
	// homeWaitTimeout is how long a lookup waits for a namespace to have a home that serves. It is below the time for which clients wait.
	homeWaitTimeout = 10 * time.Second
	// hurryFor is long enough for a lookup to start a round of requests of its own.
	hurryFor = 4 * lookupPollInterval
)

// RedirectRegion returns one address of each kind in the region that now serves a topic's clients, if that is
// not this one. A client that was itself sent here is not kept waiting: it may belong where it came from.
func (r *Resolver) RedirectRegion(ctx context.Context, name names.Topic, redirected bool) (region Endpoint, moved bool) {
	r.Leases.AwaitPolicy(ctx, name.Namespace)
	if r.Catalog.Failovers.Get(name.Namespace).Term.Home != "" && !events.IsTopic(name) {
		home := r.awaitHome(ctx, name.Namespace, redirected)
		return r.addressesOf(home), home != r.Region
	}
	region, moved = r.PinnedElsewhere(name.Namespace)
	if moved || events.IsTopic(name) {
		return region, moved
	}
	ctx, cancel := context.WithTimeout(ctx, moveWaitTimeout)
	defer cancel()
	here, f := r.Region, r.Catalog.Failovers.Get(name.Namespace)
	for !redirected && f.RedirectPending(here) && tasks.Sleep(ctx, lookupPollInterval) {
		f = r.Catalog.Failovers.Get(name.Namespace)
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

// awaitHome returns the region that a lookup is to go to. While that is in doubt the lookup waits: a client that is
// refused, or sent to a dead region, doubles its pause, and would sleep through the end of the move. One that is sent to a
// frozen region waits for its timeout. So it is sent on only once the home has been heard from since it came.
func (r *Resolver) awaitHome(ctx context.Context, namespace names.Namespace, redirected bool) string {
	ctx, cancel := context.WithTimeout(ctx, homeWaitTimeout)
	defer cancel()
	for here, came := r.Region, time.Now(); ; {
		f := r.Catalog.Failovers.Get(namespace)
		status, _ := r.Leases.Status(namespace)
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
			r.Leases.Hurry()
		}
		if !tasks.Sleep(ctx, lookupPollInterval) {
			return r.Catalog.Failovers.Get(namespace).Home(here)
		}
	}
}

func (r *Resolver) addressesOf(name string) Endpoint {
	region, _ := r.Catalog.Regions.Get(name)
	return Endpoint{
		Redirect: true, Name: region.Name,
		Pulsar: anyHost(region.Pulsar), PulsarTLS: anyHost(region.PulsarTLS), HTTP: anyHost(region.HTTP), HTTPS: anyHost(region.HTTPS),
	}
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
func (r *Resolver) FailoverEpoch(ctx context.Context, namespace names.Namespace) (int, error) {
	if len(r.Catalog.Regions.Names()) > 1 {
		if err := r.Directory.Refresh(ctx); err != nil {
			return 0, err
		}
	}
	return r.Catalog.Failovers.Get(namespace).Epochs[r.Region], nil
}
