// Package lookup answers the questions that a client may put to any broker, whichever frontend it came by: where a topic
// is served, how many partitions it has, what its schemas are, and which topics a namespace has.
//
// Every broker knows every owner in its region, so [Resolver.Resolve] redirects only to another region: after a
// failover, or for a namespace that is pinned to one. The other answers cannot redirect, so those questions are passed on.
package lookup

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// Resolver answers clients' lookups, and those that other regions pass on.
type Resolver struct {
	registry.Options
	topics *registry.Registry
	region string

	singleAddress []string
}

// Start answers other regions until stop is called. singleAddress names the listeners that have one.
func Start(topics *registry.Registry, singleAddress []string) (_ *Resolver, stop func()) {
	r := &Resolver{Options: topics.Options, topics: topics, region: topics.Node.Region(), singleAddress: singleAddress}
	handlers := tasks.NewGroup()
	handlers.OnStop(geo.HandleRPC(r.Links, pinnedSubject, r.answerPinned),
		geo.HandleRPC(r.Links, topicsSubject, r.answerTopics), geo.HandleRPC(r.Links, schemaSubject, r.answerSchema))
	return r, handlers.Stop
}

type Request struct {
	Topic names.Topic
	// Redirected says that another region has sent the client here.
	Redirected bool
	// Stale, if set, reports whether the client should dial its service URL again before it is served in this region.
	Stale func() bool
	// Listener names the addresses to answer with. It is empty for the default ones.
	Listener string
	// CanRedial says that the client can be told to dial once more the address that it has just dialled.
	CanRedial bool
	// RotatesHosts says that it would then take the next host of its service URL, if that lists several.
	RotatesHosts bool
}

// ErrStale answers a lookup whose Stale has said so.
var ErrStale = errors.New("the connection is older than the namespace's last move")

// Endpoint is where a client is to go. Any of its URLs may be empty.
type Endpoint struct {
	// Redirect says that Name is another region, in which the client must ask again. Otherwise it is the topic's owner.
	Redirect                       bool
	Name                           string
	Pulsar, PulsarTLS, HTTP, HTTPS string
	// Dialled says that the client is to keep to the address that it dialled, where any broker relays to the owner.
	Dialled bool

	listeners map[string]string // of a region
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
		return region.Via(q.Listener)
	}
	if err := r.checkListener(q.Listener); err != nil {
		return Endpoint{}, err
	}
	if !q.Redirected && q.Stale != nil && q.Stale() {
		return Endpoint{}, ErrStale
	}
	owner, _, err := r.topics.Locate(ctx, q.Topic)
	if err != nil {
		return Endpoint{}, err
	}
	return r.wayTo(owner, q)
}

const (
	// A lookup waits this long for a move to end. Sent away instead, its client would back off for longer.
	moveWaitTimeout    = 5 * time.Second
	lookupPollInterval = 20 * time.Millisecond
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
		return r.AddressesOf(home), home != r.region
	}
	region, moved = r.PinnedElsewhere(name.Namespace)
	if moved || events.IsTopic(name) {
		return region, moved
	}
	ctx, cancel := context.WithTimeout(ctx, moveWaitTimeout)
	defer cancel()
	here, f := r.region, r.Catalog.Failovers.Get(name.Namespace)
	for !redirected && f.RedirectPending(here) && tasks.Sleep(ctx, lookupPollInterval) {
		f = r.Catalog.Failovers.Get(name.Namespace)
	}
	home := f.Home(here)
	// The region that sent the client has yet to hear of the last step. Served here, the client would be left behind.
	if redirected && home == here && f.Handover == nil && f.LastTarget != "" && len(f.RegionsRedirectedTo(here)) == 0 {
		home = f.Home(f.LastTarget)
	}
	return r.AddressesOf(home), home != here
}

// awaitHome returns the region that a lookup is to go to. While that is in doubt the lookup waits: a client that is
// refused, or sent to a dead region, doubles its pause, and would sleep through the end of the move. One that is sent to a
// frozen region waits for its timeout. So it is sent on only once the home has been heard from since it came.
func (r *Resolver) awaitHome(ctx context.Context, namespace names.Namespace, redirected bool) string {
	ctx, cancel := context.WithTimeout(ctx, homeWaitTimeout)
	defer cancel()
	for here, came := r.region, time.Now(); ; {
		f := r.Catalog.Failovers.Get(namespace)
		status := r.Leases.Status(namespace)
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

// AddressesOf returns one address of each kind in a region.
func (r *Resolver) AddressesOf(name string) Endpoint {
	region, _ := r.Catalog.Regions.Get(name)
	return Endpoint{
		Redirect: true, Name: region.Name, listeners: region.Listeners,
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
	return r.Catalog.Failovers.Get(namespace).Epochs[r.region], nil
}

// A namespace with a region in its name is served there alone, and other regions send its clients on. A client asks
// for a topic's partitions before it looks it up, and that answer cannot redirect. So the question is passed on.
// A region that only votes on the home of a namespace does the same.

const pinnedSubject = "pinned-topic"

type pinnedRequest struct {
	Topic     string `json:"topic"`
	MayCreate bool   `json:"mayCreate"`
}

type pinnedResponse struct {
	Partitions int  `json:"partitions"`
	Exists     bool `json:"exists"`
}

// PinnedElsewhere returns one address of each kind in the region that a namespace is pinned to, if that is not this one.
func (r *Resolver) PinnedElsewhere(name names.Namespace) (region Endpoint, elsewhere bool) {
	if name.Region == "" || name.Region == r.region {
		return region, false
	}
	if namespace, _ := r.Catalog.Namespaces.Get(name); !namespace.ServedIn(name.Region) {
		return region, false
	}
	return r.AddressesOf(name.Region), true
}

// passOn puts a question about a topic or a namespace, which what names, to a region that serves it.
func passOn[A any](ctx context.Context, r *Resolver, namespace names.Namespace, what, subject string, question any) (A, error) {
	region := r.RegionToAsk(ctx, namespace).Name
	answer, err := geo.Call[A](ctx, r.Links, geo.Address{Region: region}, subject, question)
	if err != nil {
		return answer, errcode.Unavailable.Errorf("asking region %s, which serves %s: %v", region, what, err)
	}
	return answer, nil
}

func (r *Resolver) answerPinned(ctx context.Context, q pinnedRequest) (answer pinnedResponse, err error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return answer, err
	}
	if r.servedElsewhere(name.Namespace) {
		return answer, rules.ErrNotServed(name.Namespace, r.region)
	}
	answer.Partitions, err = r.Partitions(ctx, name, q.MayCreate)
	if err == nil {
		answer.Exists, err = r.Exists(ctx, name)
	}
	return answer, err
}

// Partitions returns how many a topic has, for a client that is about to use it, in a region that serves it.
func (r *Resolver) Partitions(ctx context.Context, name names.Topic, mayCreate bool) (int, error) {
	if !r.servedElsewhere(name.Namespace) {
		return r.topics.PartitionsForClient(ctx, name, mayCreate)
	}
	answer, err := passOn[pinnedResponse](ctx, r, name.Namespace, "topic "+name.String(), pinnedSubject, pinnedRequest{name.String(), mayCreate})
	return answer.Partitions, err
}

// Exists reports whether a topic or a partition exists, in a region that serves it.
func (r *Resolver) Exists(ctx context.Context, name names.Topic) (bool, error) {
	if !r.servedElsewhere(name.Namespace) {
		return r.Directory.Exists(ctx, name)
	}
	answer, err := passOn[pinnedResponse](ctx, r, name.Namespace, "topic "+name.String(), pinnedSubject, pinnedRequest{name.String(), false})
	return answer.Exists, err
}

// A witness region only votes on a namespace's home, and holds none of its topics. Clients that list all regions still
// ask it for schemas and lists of topics, and those responses cannot redirect. So it passes the requests on.

const topicsSubject, schemaSubject = "namespace-topics", "topic-schema"

type schemaRequest struct {
	Topic   string `json:"topic"`
	Version *int64 `json:"version,omitempty"`
}

// servedElsewhere reports whether other regions answer clients' questions about a namespace for this one.
func (r *Resolver) servedElsewhere(namespace names.Namespace) bool {
	_, pinned := r.PinnedElsewhere(namespace)
	return pinned || r.Catalog.Terms.IsWitnessFor(namespace)
}

// RegionToAsk returns one that serves a namespace which this region does not. A standby will do if the home is out of reach.
func (r *Resolver) RegionToAsk(ctx context.Context, namespace names.Namespace) Endpoint {
	if namespace.Region != "" {
		return r.AddressesOf(namespace.Region)
	}
	home := r.awaitHome(ctx, namespace, false)
	status := r.Leases.Status(namespace)
	for _, region := range append([]string{home}, r.Catalog.Failovers.Get(namespace).Term.Regions...) {
		if slices.Contains(status.Reachable, region) {
			return r.AddressesOf(region)
		}
	}
	return r.AddressesOf(home)
}

// List returns a namespace's topics, from a region that serves it.
func (r *Resolver) List(ctx context.Context, namespace names.Namespace) (topics []names.Topic, err error) {
	if !r.Catalog.Terms.IsWitnessFor(namespace) {
		return r.Directory.List(ctx, namespace)
	}
	answer, err := passOn[[]string](ctx, r, namespace, "namespace "+namespace.String(), topicsSubject, namespace)
	for _, text := range answer {
		if name, err := names.ParseTopic(text); err == nil {
			topics = append(topics, name)
		}
	}
	return topics, err
}

// Schema returns a version of a topic's schema, or with nil the latest, from a region that serves it.
func (r *Resolver) Schema(ctx context.Context, name names.Topic, version *int64) (schema.Version, error) {
	if !r.Catalog.Terms.IsWitnessFor(name.Namespace) {
		return r.ownSchema(ctx, name, version)
	}
	answer, err := passOn[*schema.Version](ctx, r, name.Namespace, "namespace "+name.Namespace.String(), schemaSubject, schemaRequest{name.String(), version})
	if err != nil || answer == nil {
		return schema.Version{}, cmp.Or(err, schema.ErrNotFound)
	}
	return *answer, nil
}

func (r *Resolver) ownSchema(ctx context.Context, name names.Topic, version *int64) (schema.Version, error) {
	if version == nil {
		return r.Schemas.Latest(ctx, name)
	}
	return r.Schemas.Get(ctx, name, *version)
}

// answerSchema gives nil for a version that does not exist.
func (r *Resolver) answerSchema(ctx context.Context, q schemaRequest) (*schema.Version, error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return nil, err
	}
	found, err := r.ownSchema(ctx, name, q.Version)
	if errors.Is(err, schema.ErrNotFound) {
		return nil, nil
	}
	return &found, err
}

func (r *Resolver) answerTopics(ctx context.Context, namespace names.Namespace) (all []string, err error) {
	topics, err := r.Directory.List(ctx, namespace)
	for _, name := range topics {
		all = append(all, name.String())
	}
	return all, err
}
