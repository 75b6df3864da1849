// Package rules works out what holds for a topic, from the catalog, the topic's own policies and the region's lease.
//
// A [Resolver] gathers those into [Settings], and [Compile], a pure function, turns them into [Rules]. Rules never
// change, so a message reads them without a lock, and a namespace's topics that have no policies of their own share
// one value.
//
// To enforce a new policy on topics, give it a field of Rules, set that in Compile, and read it in package topic.
package rules

import (
	"math"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Settings are the policies of a topic, with precedence already applied.
type Settings struct {
	Served, NonPersistent bool
	// System exempts the topic from every policy but retention and persistence, and clients may only read it.
	System bool
	// ReadOnly, if set, is the sentence with which producers are turned away.
	ReadOnly string
	// PoliciesLost says that some of the namespace's topic policies cannot be read.
	PoliciesLost bool
	Failover     Failover
	Peers        []string
	// Local are the policies that this region has set for the topic and itself alone, and Global those set for all.
	Local, Global policy.Policies
	Policies      policy.Policies
	Tenant        policy.Tenant
	Isolation     policy.Isolation
}

// Rules are settings in the form in which they are applied. Nobody may change them. A limit of zero is none.
type Rules struct {
	Served, System, PoliciesLost                bool
	ReadOnly                                    string
	Failover                                    Failover
	Peers                                       []string
	ForwardTo                                   []string // the peers of a non-persistent topic
	LocalReplicationList, GlobalReplicationList []string
	RemoteAcks                                  int

	Placement           storage.Placement
	Retention           storage.Retention
	Deduplicate         bool
	CompactionThreshold int64
	TTL                 time.Duration
	TTLFromDue          bool
	MaxDelay            time.Duration
	SizeQuota           BacklogQuota[int64]
	AgeQuota            BacklogQuota[time.Duration]

	PublishRate   throttle.Limit
	Rates         DispatchRates
	Subscription  dispatch.Limits
	SubscribeRate policy.SubscribeRate
	ResourceGroup string

	MaxProducers, MaxConsumers, MaxConsumersPerSubscription int
	MaxSubscriptions, MaxMessageSize                        int

	Encrypted           bool
	NoAutoSubscriptions bool
	SubscriptionTypes   []string // nil allows all
	SubscriptionExpiry  time.Duration
	Inactive            policy.InactiveTopics

	// Package quota applies these two. They are here so that a change is noticed.
	StorageQuota, Bandwidth int64
}

// keepEverything is the retention of a topic from which nothing may be deleted.
var keepEverything = policy.Retention{Minutes: -1, Megabytes: -1}

func Compile(s Settings) *Rules {
	p := s.Policies
	if s.PoliciesLost {
		// The policies that cannot be read might keep any message, so none that deletes messages applies.
		p.Retention = &keepEverything
		p.MessageTTL, p.BacklogSize, p.BacklogAge, p.CompactionThreshold = nil, nil, nil, nil
		p.SubscriptionExpiry, p.InactiveTopics = nil, nil
	}
	r := &Rules{
		Served: s.Served, System: s.System, PoliciesLost: s.PoliciesLost, ReadOnly: s.ReadOnly, Failover: s.Failover, Peers: s.Peers,
		LocalReplicationList: s.Local.TopicReplication, GlobalReplicationList: s.Global.TopicReplication,
		Placement: Placement(p, s.Isolation),
		// Taking a namespace away from a region deletes nothing there.
		Retention: storage.Retention{Time: -1, Size: -1},
	}
	if s.Served {
		keep := valueOf(p.Retention)
		r.Retention = storage.Retention{
			Time: time.Duration(scale(keep.Minutes, int64(time.Minute))), Size: scale(keep.Megabytes, 1<<20),
			Unset: keep.Unset, Independent: s.Local.Retention != nil || s.System,
		}
	}
	if s.Served && !s.System {
		r.setLimits(p)
		r.StorageQuota, r.Bandwidth = s.Tenant.StorageQuota, s.Tenant.Bandwidth
		r.Subscription.Paused = s.Failover.Leaving
	}
	if s.NonPersistent {
		// Nothing is stored and receipts promise nothing. Peers get what the forwarder can send them.
		r.ForwardTo, r.Peers, r.RemoteAcks = r.Peers, nil, 0
		r.Deduplicate, r.TTL, r.TTLFromDue, r.MaxDelay = false, 0, false, 0
		r.SizeQuota.Limit, r.AgeQuota.Limit, r.CompactionThreshold = 0, 0, 0
	}
	return r
}

func (r *Rules) setLimits(p policy.Policies) {
	r.RemoteAcks = valueOf(p.RemoteAcks)
	r.Deduplicate, r.TTL = valueOf(p.Deduplication), valueOf(p.MessageTTL)
	r.CompactionThreshold = valueOf(p.CompactionThreshold)
	size, age := valueOf(p.BacklogSize), valueOf(p.BacklogAge)
	r.SizeQuota, r.AgeQuota = BacklogQuota[int64]{size.Size, size.Action}, BacklogQuota[time.Duration]{age.Age, age.Action}

	r.PublishRate = InboundRate{}.Limit(valueOf(p.PublishRate))
	r.Rates = DispatchRates{valueOf(p.DispatchRate), valueOf(p.SubscriptionDispatchRate), valueOf(p.ReplicatorDispatchRate), p.SubscriptionRates}
	r.Subscription = dispatch.Limits{
		Rate:              InboundRate{}.Limit(r.Rates.Subscription),
		UnackedByConsumer: int64(valueOf(p.MaxUnackedPerConsumer)), Unacked: int64(valueOf(p.MaxUnackedPerSubscription)),
	}
	if delays := p.DelayedDelivery; delays != nil {
		r.Subscription.IgnoreDelays, r.Subscription.DelayTick = !delays.Active, delays.Tick
		if delays.Active {
			r.MaxDelay, r.TTLFromDue = delays.MaxDelay, valueOf(p.TTLFromDueTime)
		}
	}

	r.SubscribeRate, r.ResourceGroup = valueOf(p.SubscribeRate), valueOf(p.ResourceGroup)
	r.MaxProducers, r.MaxConsumers = valueOf(p.MaxProducers), valueOf(p.MaxConsumers)
	r.MaxConsumersPerSubscription = valueOf(p.MaxConsumersPerSubscription)
	r.MaxSubscriptions, r.MaxMessageSize = valueOf(p.MaxSubscriptions), valueOf(p.MaxMessageSize)

	r.Encrypted, r.SubscriptionTypes = valueOf(p.EncryptionRequired), p.SubscriptionTypes
	r.NoAutoSubscriptions = p.AutoSubscriptionCreation != nil && !*p.AutoSubscriptionCreation
	r.SubscriptionExpiry, r.Inactive = valueOf(p.SubscriptionExpiry), valueOf(p.InactiveTopics)
}

// LimitsOf returns the limits of one subscription, while the topic takes messages at some rate.
func (r *Rules) LimitsOf(subscription string, in InboundRate) dispatch.Limits {
	limits := r.Subscription
	if rate, own := r.Rates.BySubscription[subscription]; own {
		limits.Rate = in.Limit(rate)
	} else if r.Rates.Subscription.Relative {
		limits.Rate = in.Limit(r.Rates.Subscription)
	}
	return limits
}

// Equal reports whether applying one value after the other would change nothing.
func (r *Rules) Equal(other *Rules) bool {
	if r == other {
		return true
	}
	// Functions cannot be compared, but Placement.Policy changes whenever the choice of bookies does.
	a, b := *r, *other
	a.Placement.Bookies, b.Placement.Bookies = nil, nil
	return a.Failover.Lease == b.Failover.Lease && reflect.DeepEqual(a, b)
}

func Placement(p policy.Policies, isolation policy.Isolation) storage.Placement {
	return storage.Placement{AckQuorum: valueOf(p.Persistence).AckQuorum, Bookies: isolation.Bookies, Policy: isolation.Policy}
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

// scale converts a limit to a smaller unit. One too large to express is no limit.
func scale(limit, unit int64) int64 {
	if limit < 0 || limit > math.MaxInt64/unit {
		return -1
	}
	return limit * unit
}

func ErrNotServed(namespace names.Namespace, region string) error {
	return errcode.NotAllowed.Errorf("namespace %s is not served in region %s", namespace, region)
}

// LimitReached reports whether a count leaves no room for one more.
func LimitReached(count, limit int) bool { return limit > 0 && count >= limit }

// BacklogQuota limits a backlog by size or by age.
type BacklogQuota[T ~int64] struct {
	Limit  T
	Action policy.QuotaAction
}

// Evicts reports whether the quota drops the oldest messages once it is exceeded.
func (q BacklogQuota[T]) Evicts() bool { return q.Limit > 0 && q.Action == policy.EvictBacklog }

// Blocks reports whether it keeps producers away instead.
func (q BacklogQuota[T]) Blocks() bool { return q.Limit > 0 && q.Action != policy.EvictBacklog }

// Code is what those producers are told.
func (q BacklogQuota[T]) Code() errcode.Code {
	if q.Action == policy.RefuseProducers {
		return errcode.QuotaRejectProducer
	}
	return errcode.QuotaHoldProducer
}

// DispatchRates are the policies that may be relative to the inbound rate.
type DispatchRates struct {
	Topic, Subscription, Replicator policy.Rate
	BySubscription                  map[string]policy.Rate // in place of Subscription
}

func (d DispatchRates) Relative() bool {
	for _, rate := range d.BySubscription {
		if rate.Relative {
			return true
		}
	}
	return d.Topic.Relative || d.Subscription.Relative || d.Replicator.Relative
}

// InboundRate is what a topic takes in a second, copies included.
type InboundRate struct{ Messages, Bytes float64 }

// Absolute returns what a rate allows at this inbound rate.
func (in InboundRate) Absolute(rate policy.Rate) policy.Rate {
	raised := func(limit int64, perSecond float64) int64 {
		if limit <= 0 || !rate.Relative {
			return limit
		}
		return limit + int64(min(perSecond*max(rate.Period, time.Second).Seconds(), float64((math.MaxInt64-limit)/2)))
	}
	return policy.Rate{Messages: raised(rate.Messages, in.Messages), Bytes: raised(rate.Bytes, in.Bytes), Period: rate.Period}
}

// Limit is Absolute as a throttle takes it.
func (in InboundRate) Limit(rate policy.Rate) throttle.Limit {
	rate = in.Absolute(rate)
	return throttle.Limit{Messages: rate.Messages, Bytes: rate.Bytes, Period: rate.Period}
}

// Failover is a failover as it concerns the topics of this region.
type Failover struct {
	// Leaving pauses delivery and admits nobody. The present clients stay until DisconnectClients.
	Leaving bool
	// MovedTo is the region to which this one's clients are redirected.
	MovedTo string
	// ForcedEpoch is the failover epoch of the last move into this region, if that move was forced.
	ForcedEpoch int
	// ServesFor names the other regions whose clients are served here.
	ServesFor []string

	// Automatic says that the namespace has the policy autoFailover. Its clients are then served only under Lease,
	// which is the latest that this broker has held. NoLease says that it had none, or that it was over, when the rules
	// were resolved.
	Automatic, NoLease bool
	Lease              *home.Lease
}

// Refusal has every client look the topic up again. The C++ client keeps its connection when it reads "is being unloaded".
func (f Failover) Refusal(name names.Topic) error {
	switch {
	case f.Leaving || f.MovedTo != "":
		return errcode.Unavailable.Errorf("topic %s is being unloaded, since its clients move to another region: look it up again", name)
	case f.NoLease || f.Lease.Over():
		return errcode.Unavailable.Errorf("topic %s is being unloaded, since no majority of the regions vouches for this one (policy autoFailover): look it up again", name)
	}
	return nil
}

// Topic is what only its owner knows of a topic.
type Topic struct {
	Name names.Topic
	Own  events.TopicPolicies
	// ReadOnly says why a topic that was deleted in another region is kept here, if it is.
	ReadOnly     string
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
		Peers: slices.Clone(s.Peers), Placement: Placement(p, s.Isolation),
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
