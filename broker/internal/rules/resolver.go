package rules

import (
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// Topic is what only its owner knows of a topic.
type Topic struct {
	Name names.Topic
	Own  events.TopicPolicies
	// ReadOnly says why a topic that was deleted in another region is kept here, if it is.
	ReadOnly string
	// PoliciesLost says that some of the namespace's topic policies cannot be read.
	PoliciesLost bool
}

// Resolver finds topics' rules. It reads a namespace's records once for each revision of the catalog, and again when
// the namespace's lease begins or ends.
type Resolver struct {
	region  string
	catalog *policy.Catalog
	leaseOf func(names.Namespace) *home.Lease

	mu    sync.Mutex
	cache map[names.Namespace]*namespace
}

// namespace is what a revision of the catalog says of one. It never changes.
type namespace struct {
	revision uint64
	exists   bool
	settings Settings
	// These are the rules of its topics that have nothing of their own.
	persistent, nonPersistent *Rules
}

// NewResolver returns a region's resolver. leaseOf gives the latest lease that this broker has held, or nil.
func NewResolver(region string, catalog *policy.Catalog, leaseOf func(names.Namespace) *home.Lease) *Resolver {
	return &Resolver{region: region, catalog: catalog, leaseOf: leaseOf, cache: map[names.Namespace]*namespace{}}
}

// Resolve returns a topic's rules, and remembers its namespace until Forget.
func (r *Resolver) Resolve(t Topic) *Rules {
	name := t.Name.Namespace
	n := r.namespace(name)
	r.mu.Lock()
	r.cache[name] = n
	r.mu.Unlock()

	inherited := n.settings
	s := Settings{Served: inherited.Served, Tenant: inherited.Tenant, Isolation: inherited.Isolation}
	switch {
	case !n.exists:
		s = Settings{}
	case t.ReadOnly != "":
		s.ReadOnly, s.Policies.Retention = t.ReadOnly, &keepEverything
	case events.IsTopic(t.Name):
		s.System, s.Policies = true, events.Policies()
		s.Policies.Persistence = inherited.Policies.Persistence
		if s.Served {
			s.Peers = r.catalog.Namespaces.OtherServingRegions(name)
		}
	case len(t.Own.Local)+len(t.Own.Global) > 0 || t.PoliciesLost:
		s = r.withOwn(n, t.Name, t.Own)
	case t.Name.Persistent:
		return n.persistent
	default:
		return n.nonPersistent
	}
	s.NonPersistent, s.Global = !t.Name.Persistent, t.Own.Global.Policies()
	s.PoliciesLost = t.PoliciesLost && !events.IsTopic(t.Name)
	return Compile(s)
}

// Forget frees what is remembered of a namespace.
func (r *Resolver) Forget(name names.Namespace) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.cache, name)
}

// Schema returns the rules for a topic's schemas, which also say where its ledgers go and which regions are its peers.
// The topic need not exist.
func (r *Resolver) Schema(name names.Topic, own events.TopicPolicies) schema.Rules {
	s := r.withOwn(r.namespace(name.Namespace), name, own)
	p := s.Policies
	return schema.Rules{
		Strategy: p.Strategy(), AutoUpdate: valueOf(p.AutoUpdateSchema), Required: valueOf(p.SchemaRequired),
		Peers: slices.Clone(s.Peers), Placement: placement(p, s.Isolation),
	}
}

// Creation returns the policies on making a namespace's topics.
func (r *Resolver) Creation(name names.Namespace) (auto policy.AutoTopicCreation, maxTopics int) {
	p := r.namespace(name).settings.Policies
	return valueOf(p.AutoTopicCreation), valueOf(p.MaxTopics)
}

func (r *Resolver) withOwn(n *namespace, name names.Topic, own events.TopicPolicies) Settings {
	s := n.settings
	s.Local, s.Policies = own.Local.Policies(), own.Policies().Or(s.Policies)
	if list := s.Policies.TopicReplication; list != nil {
		s.Peers = r.catalog.Namespaces.PeersOf(name.Namespace, list, r.region)
	}
	return s
}

// namespace returns the cached value if that is current.
func (r *Resolver) namespace(name names.Namespace) *namespace {
	// The revision is read first, so that it is never newer than the records.
	revision := r.catalog.Sequence()
	r.mu.Lock()
	cached := r.cache[name]
	r.mu.Unlock()
	if cached != nil && cached.revision == revision && r.hasCurrentLease(name, cached.settings.Failover) {
		return cached
	}

	record, exists := r.catalog.Namespaces.Get(name)
	s := Settings{
		Served: record.ServedIn(r.region), Policies: r.catalog.Defaults.Inherited(name), Isolation: r.catalog.Isolation.Of(name),
		Peers: r.catalog.Namespaces.PeersOf(name, nil, r.region), Failover: r.failover(name),
	}
	s.Tenant, _ = r.catalog.Tenants.Get(name.Tenant)
	n := &namespace{revision: revision, exists: exists, settings: s, persistent: Compile(s)}
	s.NonPersistent = true
	n.nonPersistent = Compile(s)
	// Most revisions concern another namespace. This one's topics then go on sharing the rules that they have.
	if cached != nil && cached.persistent.Equal(n.persistent) {
		n.persistent, n.nonPersistent = cached.persistent, cached.nonPersistent
	}
	return n
}

func (r *Resolver) hasCurrentLease(name names.Namespace, f Failover) bool {
	return !f.Automatic || f.Lease == r.leaseOf(name) && (f.NoLease || !f.Lease.Over())
}

func (r *Resolver) failover(name names.Namespace) Failover {
	state := r.catalog.Failovers.Get(name)
	f := Failover{Leaving: state.Leaving(r.region), MovedTo: state.Redirects[r.region]}
	f.ServesFor = slices.DeleteFunc(r.catalog.Regions.Names(), func(other string) bool { return other == r.region || state.Home(other) != r.region })
	switch {
	case state.Term.Home != "":
		// No client comes before such a move is declared, so none has to be closed for a forced one.
		f.Automatic, f.Lease = true, r.leaseOf(name)
		f.NoLease = f.Lease == nil || f.Lease.Over()
		if state.Term.Home != r.region {
			f.MovedTo = state.Term.Home
		}
	case state.Forced:
		f.ForcedEpoch = state.Epochs[r.region]
	}
	return f
}
