// Package registry loads and closes the topics that this node owns. It makes them as clients and policies ask, gives
// each its rules whenever those may have changed, and runs the periodic checks for all of them.
//
// These hold throughout:
//
//   - A topic name has one topicHandle on a node at a time, and so one open log. The handle's state says how far the
//     topic is from loaded to closed.
//   - An owner loads all of a bundle's topics, so replication and trimming go on with no client attached.
//   - A change to a namespace touches only that namespace's topics, and a change to a topic only its partitions.
//
// Package topic gives the order of the locks.
package registry

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/forwarder"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Options are what a Registry is built on. It closes none of them.
type Options struct {
	Node       *cluster.Node
	Storage    *storage.Service
	Catalog    *policy.Catalog
	Links      *geo.Links
	Replicator *replicator.Service
	Directory  *directory.Directory
	Rules      *rules.Resolver
	Events     *events.Service
	Schemas    *schema.Registry
	IDs        *messageid.Regions
	Leases     *home.Keeper
	Losses     *losses.Service
	Deletions  *deletion.Recorder
	Memory     memory.Shares
	Logger     *slog.Logger

	// UnreachableIssuers, if set, names the key sets for lack of which this node refuses tokens.
	UnreachableIssuers func() []string
	// PolicyInterval is how often the policies that depend on time or on a whole tenant are checked; a second if zero.
	PolicyInterval time.Duration
	// MaxTopics is how many are loaded when clients can no longer make one. MaxSubscriptions bounds
	// those of each, whatever its policies say. Zero is no limit.
	MaxTopics, MaxSubscriptions int
}

type Registry struct {
	Options
	env            *topic.Env
	ownership      *cluster.Ownership
	ownershipReady chan struct{} // closed once ownership is set, which may be after the first bundle is acquired
	tasks          *tasks.Group
	stopExtending  func()
	checking       sync.Mutex // held for a round of checks
	// creating has a lock for each namespace with a limit, which is held while its topics are counted and one is made.
	creating sync.Map

	mu          sync.Mutex
	handles     handleTable
	policySyncs map[*cluster.BundleLease]*policySync
	// activity is as it was at counted.
	activity map[*cluster.BundleLease]cluster.Activity
	counted  time.Time
}

// Start starts owning bundles, and loads their topics in the background. It becomes the host of o.Events.
func Start(ctx context.Context, o Options) (*Registry, error) {
	r := &Registry{
		Options: o, ownershipReady: make(chan struct{}), tasks: tasks.NewGroup(),
		handles: newHandleTable(), policySyncs: map[*cluster.BundleLease]*policySync{},
	}
	forwarding := forwarder.Start(o.Links, forwarderHost{r})
	r.env = &topic.Env{
		Region: o.Node.Region(), Replicator: o.Replicator, IDs: o.IDs, Memory: o.Memory, MaxSubscriptions: o.MaxSubscriptions,
		Tenants: quota.NewTenants(o.Node, o.Catalog.Tenants.Get), Groups: quota.NewGroups(o.Node, o.Catalog.Groups.Get), Compactions: compaction.NewSlots(),
		OtherRegions: r.otherRegions, RegionVersion: o.Node.RegionVersion, LinkVersion: o.Links.Version,
		Forward: forwarding.Send, RecordConflict: o.Catalog.Conflicts.Record, ExtendToPartition: r.extendToPartition,
	}
	// These two rounds spare each topic a timer of its own.
	interval := cmp.Or(o.PolicyInterval, time.Second)
	r.tasks.Every(interval, r.env.Tenants.Rebalance)
	r.tasks.Every(interval, r.env.Groups.Rebalance)
	r.tasks.Every(interval, func(ctx context.Context) { r.checkTopics(ctx, r.env.ScanList.Round(), time.Now()) })

	o.Node.Serve(problemsMethod, r.tasks.Go, context.Canceled, func(context.Context, []byte) ([]byte, error) {
		return json.Marshal(r.ownProblems())
	})
	o.Events.Serve(eventsHost{r})
	o.Leases.Watch(func(changed map[string]bool) {
		r.resolveWhere(func(namespace names.Namespace) bool { return changed[namespace.String()] })
	})
	r.tasks.OnStop(
		geo.HandleRPC(o.Links, inheritanceSubject, r.inherit),
		o.Catalog.Watch(r.catalogChanged),
		forwarding.Close,
	)
	var err error
	r.ownership, err = o.Node.StartOwnership(ctx, bundleHost{r})
	if err != nil {
		r.tasks.Stop()
		return nil, err
	}
	close(r.ownershipReady)
	r.stopExtending = o.Storage.ExtendLedgers(r.placementOf)
	o.IDs.Serve(r.findIDs)
	return r, nil
}

// Close closes every topic and hands the bundles over.
func (r *Registry) Close(ctx context.Context) {
	r.stopExtending()
	r.ownership.Close(ctx)
	r.tasks.Stop()
}

func (r *Registry) Ownership() *cluster.Ownership { return r.ownership }

// Locate returns the node that owns a topic, whether or not the topic exists.
// Its namespace must exist and be served in this region.
func (r *Registry) Locate(ctx context.Context, name names.Topic) (owner cluster.Member, local bool, err error) {
	if err := r.Directory.CheckServed(ctx, name); err != nil {
		return cluster.Member{}, false, err
	}
	owner, lease, err := r.owner(ctx, name)
	return owner, lease != nil, err
}

func (r *Registry) owner(ctx context.Context, name names.Topic) (cluster.Member, *cluster.BundleLease, error) {
	if err := await(ctx, r.ownershipReady, name); err != nil {
		return cluster.Member{}, nil, err
	}
	owner, lease, err := r.ownership.Locate(ctx, name.Namespace.String(), name.String())
	if err != nil {
		return owner, nil, errcode.Unavailable.Errorf("%v", err)
	}
	return owner, lease, nil
}

// Loaded returns the topics that are open on this node.
func (r *Registry) Loaded() (topics []*topic.Topic) {
	for _, handle := range r.openHandles(everyNamespace) {
		topics = append(topics, handle.topic.Load())
	}
	return topics
}

// Find returns a topic if it is open on this node, or else nil.
func (r *Registry) Find(name names.Topic) *topic.Topic {
	if handle := r.handleOf(name); handle != nil && !handle.is(closing) {
		return handle.topic.Load()
	}
	return nil
}

func (r *Registry) handleOf(name names.Topic) *topicHandle {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.handles.get(name)
}

func (r *Registry) openHandles(wanted func(names.Namespace) bool) []*topicHandle {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(r.handles.in(wanted), (*topicHandle).notOpen)
}

// openHandlesOf returns the handle of a topic, or those of its partitions.
func (r *Registry) openHandlesOf(name names.Topic) []*topicHandle {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(r.handles.of(name), (*topicHandle).notOpen)
}

func (r *Registry) catalogChanged(change policy.Change) {
	r.resolveWhere(change.AffectsAllOf)
	for _, topics := range change.Topics {
		for name := range topics {
			for _, handle := range r.openHandlesOf(name) {
				r.resolve(handle)
			}
		}
	}
}

func everyNamespace(names.Namespace) bool { return true }

func only(namespace names.Namespace) func(names.Namespace) bool {
	return func(other names.Namespace) bool { return other == namespace }
}

func (r *Registry) resolveWhere(wanted func(names.Namespace) bool) {
	for _, handle := range r.openHandles(wanted) {
		r.resolve(handle)
	}
}

// resolve brings a loaded topic in line with the catalog and with its own policies. One call at a time
// reads them, so none is overtaken by an older one.
func (r *Registry) resolve(handle *topicHandle) {
	handle.resolveMu.Lock()
	defer handle.resolveMu.Unlock()
	name, t := handle.name, handle.topic.Load()
	known := rules.Topic{Name: name, Own: r.Events.Cached(name), PoliciesLost: r.Events.Incomplete(name.Namespace)}
	if handle.deleteConflict != nil {
		known.ReadOnly = handle.deleteConflict.Reason
	}
	before, now := t.Rules(), r.Rules.Resolve(known)
	// This is checked after reading the rules, which are wrong if the topic was deleted or its bundle released meanwhile.
	if handle.is(deleting) || handle.is(closing) || handle.lease.Ended() || !r.checkGeneration(handle) {
		return
	}
	t.Apply(now)

	// The first partition extends its replicated subscriptions to those that are added.
	partitions := 0
	if parent, index := name.Partition(); index == 0 && handle.deleteConflict == nil {
		partitions = r.Catalog.Partitions.Count(parent)
	}
	t.Replica().Subscriptions().SetPartitions(partitions)
	// Producers attach again when their topic becomes replicated. They then learn schema versions that hold in every
	// region, so what they have unsent when they move to another still decodes.
	if len(before.Peers) == 0 && len(now.Peers) > 0 && len(r.Schemas.Ledgers(name)) > 0 {
		t.Producers().EvictAll()
	}
	if handle.policyLog != nil {
		handle.policyLog.SetPeers(now.Peers)
	}
}

// RefreshNamespace applies the current catalog to a namespace's loaded topics. With disconnect, it then closes the
// clients that are to move.
func (r *Registry) RefreshNamespace(namespace names.Namespace, disconnect bool) {
	r.resolveWhere(only(namespace))
	for _, handle := range r.openHandles(only(namespace)) {
		if t := handle.topic.Load(); disconnect && t.Rules().Failover.Refusal(handle.name) != nil {
			t.CloseClients()
		}
	}
}

// CloseClients has the clients of a namespace's topics on this node look their topics up again.
func (r *Registry) CloseClients(namespace names.Namespace) {
	for _, handle := range r.openHandles(only(namespace)) {
		if t := handle.topic.Load(); !t.Rules().System {
			t.CloseClients()
		}
	}
}
