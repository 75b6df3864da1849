package topic

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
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
	Memory     memory.Shares
	Logger     *slog.Logger

	// PolicyInterval is how often the policies that depend on time or on a whole tenant are checked; a second if zero.
	PolicyInterval time.Duration
	// MaxTopics is how many are loaded when clients can no longer make one. MaxSubscriptions bounds
	// those of each, whatever its policies say. Zero is no limit.
	MaxTopics, MaxSubscriptions int
}

// Registry finds the owner of any topic, and holds the topics that this node owns.
type Registry struct {
	node                         *cluster.Node
	storage                      *storage.Service
	catalog                      *policy.Catalog
	links                        *geo.Links
	replicator                   *replicator.Service
	logger                       *slog.Logger
	events                       *events.Service
	schemas                      *schema.Registry
	ids                          *messageid.Regions
	ownership                    *cluster.Ownership
	ownershipReady               chan struct{} // closed once ownership is set, which may be after the first bundle is acquired
	tasks                        *tasks.Group
	stopWatch, stopRemoteDeletes func()
	stopAnswering, stopExtending func()
	stopInheriting               func()
	memory                       memory.Shares
	enforcer                     enforcer
	losses                       *Losses
	forwarder                    *forwarder
	leases                       *home.Keeper
	metrics                      *collector
	listings                     listings
	maxTopics, maxSubscriptions  int

	mu          sync.Mutex
	handles     map[names.Topic]*topicHandle
	policySyncs map[*cluster.BundleLease]*policySync
	// activity is as it was at counted.
	activity map[*cluster.BundleLease]cluster.Activity
	counted  time.Time
}

// OpenRegistry starts owning bundles, and loads their topics in the background.
func OpenRegistry(ctx context.Context, o Options) (*Registry, error) {
	r := &Registry{
		node: o.Node, storage: o.Storage, catalog: o.Catalog, links: o.Links, replicator: o.Replicator, logger: o.Logger,
		memory: o.Memory, maxTopics: o.MaxTopics, maxSubscriptions: o.MaxSubscriptions,
		ownershipReady: make(chan struct{}), handles: map[names.Topic]*topicHandle{},
		policySyncs: map[*cluster.BundleLease]*policySync{},
	}
	var err error
	r.catalog.Tenants.ChargeMemoryTo(r.memory.Metadata)
	r.events, err = events.Start(ctx, r.node, r.catalog, eventsHost{r}, r.memory.Metadata, r.logger)
	if err != nil {
		return nil, refuse(Unavailable, "finding the namespaces that have topic policies: %v", err)
	}
	if err := r.openSchemas(ctx, o); err != nil {
		r.events.Close()
		return nil, refuse(Unavailable, "reading the topics' schemas: %v", err)
	}
	r.losses, err = watchLosses(ctx, r)
	if err != nil {
		r.schemas.Close()
		r.events.Close()
		return nil, err
	}
	r.ids, err = messageid.StartRegions(ctx, r.node, r.links, r.logger)
	if err != nil {
		r.losses.close()
		r.schemas.Close()
		r.events.Close()
		return nil, refuse(Unavailable, "reading the clock of message ids: %v", err)
	}
	r.tasks = tasks.NewGroup()
	r.forwarder = r.startForwarder(o.Links)
	r.startEnforcing(o.PolicyInterval)
	r.answerShortages()
	r.stopRemoteDeletes = r.watchRemoteDeletes()
	r.stopAnswering = geo.HandleRPC(r.links, pinnedSubject, r.answerPinned)
	r.stopInheriting = geo.HandleRPC(r.links, inheritanceSubject, r.inherit)
	r.leases = r.keepLeases()
	r.stopWatch = r.catalog.Watch(func(change policy.Change) {
		r.resolveAll(func(name names.Topic) bool { return change.Affects(name.Namespace) })
	})
	r.ownership, err = r.node.StartOwnership(ctx, bundleHost{r})
	if err != nil {
		r.stop()
		return nil, refuse(Unavailable, "taking up this node's bundles: %v", err)
	}
	close(r.ownershipReady)
	r.stopExtending = r.storage.ExtendLedgers(bundleHost{r}.placementOf)
	r.events.Serve()
	r.schemas.Serve()
	r.losses.serve()
	r.ids.Serve(r.findIDs)
	return r, nil
}

// Close closes every topic and hands the bundles over.
func (r *Registry) Close(ctx context.Context) {
	r.stopExtending()
	r.ownership.Close(ctx)
	r.stop()
}

func (r *Registry) stop() {
	r.ids.Close()
	r.losses.close()
	r.stopAnswering()
	r.stopInheriting()
	r.stopWatch()
	r.leases.Close()
	r.forwarder.stop()
	r.schemas.Close()
	r.stopRemoteDeletes()
	r.events.Close()
	r.tasks.Stop()
}

// Ownership returns the region's record of who owns which bundle.
func (r *Registry) Ownership() *cluster.Ownership { return r.ownership }

// Detached reports whether this node is cut off from its region, and can find no topic.
func (r *Registry) Detached() bool { return r.node.Detached() }

// Loaded returns the topics that are open on this node.
func (r *Registry) Loaded() []*Topic {
	r.mu.Lock()
	defer r.mu.Unlock()
	topics := make([]*Topic, 0, len(r.handles))
	for _, handle := range r.handles {
		if t := handle.topic.Load(); t != nil && !handle.closing {
			topics = append(topics, t)
		}
	}
	return topics
}
