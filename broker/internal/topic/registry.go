package topic

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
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
	Tracking   *dispatch.Tracking // nil for no bound
	Logger     *slog.Logger

	// PolicyInterval is how often the policies that depend on time or on a whole tenant are checked; a second if zero.
	PolicyInterval time.Duration
	// MaxTopics is how many are loaded when clients can no longer make one. MaxSubscriptions bounds
	// those of each, whatever its policies say. Zero is no limit.
	MaxTopics, MaxSubscriptions int
}

// Registry finds the owner of any topic, and holds the topics that this node owns.
type Registry struct {
	node                        *cluster.Node
	storage                     *storage.Service
	catalog                     *policy.Catalog
	links                       *geo.Links
	replicator                  *replicator.Service
	logger                      *slog.Logger
	events                      *events.Service
	schemas                     *schema.Registry
	ownership                   *cluster.Ownership
	owning                      chan struct{} // closed once ownership is set, which may be after its first lease
	tasks                       *tasks.Group
	stopWatch, stopSettling     func()
	stopAnswering               func()
	tracking                    *dispatch.Tracking
	enforcer                    enforcer
	forwarder                   *forwarder
	listings                    listings
	maxTopics, maxSubscriptions int

	mu      sync.Mutex
	slots   map[names.Topic]*slot
	replays map[*cluster.Lease]*replay
	// activity is as it was at counted.
	activity map[*cluster.Lease]cluster.Activity
	counted  time.Time
}

// OpenRegistry starts owning bundles, and loads their topics in the background.
func OpenRegistry(ctx context.Context, o Options) (*Registry, error) {
	r := &Registry{
		node: o.Node, tracking: o.Tracking, storage: o.Storage, catalog: o.Catalog, links: o.Links, replicator: o.Replicator, logger: o.Logger,
		maxTopics: o.MaxTopics, maxSubscriptions: o.MaxSubscriptions,
		owning: make(chan struct{}), slots: map[names.Topic]*slot{}, replays: map[*cluster.Lease]*replay{},
	}
	var err error
	if r.events, err = events.Start(ctx, r.node, r.catalog, eventsHost{r}, r.logger); err != nil {
		return nil, refuse(Unavailable, "finding the namespaces that have topic policies: %v", err)
	}
	if err := r.openSchemas(ctx, o); err != nil {
		r.events.Close()
		return nil, refuse(Unavailable, "reading the topics' schemas: %v", err)
	}
	r.tasks = tasks.NewGroup()
	r.forwarder = r.startForwarder(o.Links)
	r.startEnforcing(o.PolicyInterval)
	r.stopSettling = r.settleDeletes()
	r.stopAnswering = geo.Answer(r.links, pinnedSubject, r.answerPinned)
	r.stopWatch = r.catalog.Watch(func() { r.resolveAll(func(names.Topic) bool { return true }) })
	if r.ownership, err = r.node.Own(ctx, host{r}); err != nil {
		r.stop()
		return nil, refuse(Unavailable, "taking up this node's bundles: %v", err)
	}
	close(r.owning)
	r.events.Serve()
	r.schemas.Serve()
	return r, nil
}

// Close closes every topic and hands the bundles over.
func (r *Registry) Close(ctx context.Context) {
	r.ownership.Close(ctx)
	r.stop()
}

func (r *Registry) stop() {
	r.stopAnswering()
	r.stopWatch()
	r.forwarder.stop()
	r.schemas.Close()
	r.stopSettling()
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
	topics := make([]*Topic, 0, len(r.slots))
	for _, s := range r.slots {
		if t := s.topic.Load(); t != nil && !s.closing {
			topics = append(topics, t)
		}
	}
	return topics
}

// Locate returns the node that owns a topic, whether or not the topic exists.
// Its namespace must exist and be served in this region.
func (r *Registry) Locate(ctx context.Context, name names.Topic) (owner cluster.Member, local bool, err error) {
	if err := r.checkServed(ctx, name); err != nil {
		return cluster.Member{}, false, err
	}
	owner, lease, err := r.owner(ctx, name)
	return owner, lease != nil, err
}

func (r *Registry) owner(ctx context.Context, name names.Topic) (cluster.Member, *cluster.Lease, error) {
	if err := await(ctx, r.owning, name); err != nil {
		return cluster.Member{}, nil, err
	}
	owner, lease, err := r.ownership.Locate(ctx, name.Namespace.String(), name.String())
	if err != nil {
		return owner, nil, refuse(Unavailable, "%v", err)
	}
	return owner, lease, nil
}

func (r *Registry) checkServed(ctx context.Context, name names.Topic) error {
	return r.check(ctx, func() error {
		namespace, exists := r.catalog.Namespace(name.Namespace)
		if !exists {
			return errNoNamespace(name.Namespace)
		}
		if !namespace.ServedIn(r.node.Region()) {
			return errNotServed(name.Namespace, r.node.Region())
		}
		return nil
	})
}

func (r *Registry) checkExists(ctx context.Context, name names.Namespace) error {
	return r.check(ctx, func() error {
		if _, exists := r.catalog.Namespace(name); !exists {
			return errNoNamespace(name)
		}
		return nil
	})
}

func errNoNamespace(name names.Namespace) error {
	return refuse(NotFound, "namespace %s does not exist", name)
}

// check runs a test against the catalog, and believes a refusal only once this
// node has caught up: some clients take it as final.
func (r *Registry) check(ctx context.Context, test func() error) error {
	if test() == nil {
		return nil
	}
	if err := r.refresh(ctx); err != nil {
		return err
	}
	return test()
}

func (r *Registry) refresh(ctx context.Context) error {
	if err := r.catalog.Refresh(ctx); err != nil {
		return refuse(Unavailable, "reading the catalog: %v", err)
	}
	return nil
}

// Partitions returns how many partitions a topic has, or 0 if it is a plain
// one or does not exist.
func (r *Registry) Partitions(ctx context.Context, name names.Topic) (int, error) {
	if err := r.checkServed(ctx, name); err != nil {
		return 0, err
	}
	// A stale zero would have the client create a plain topic of this name.
	if r.catalog.Partitions(name) == 0 {
		if err := r.refresh(ctx); err != nil {
			return 0, err
		}
	}
	return r.catalog.Partitions(name), nil
}

// isPartition reports whether the catalog has a partition of this name. It
// exists from then on, though its log is made on first use.
func (r *Registry) isPartition(name names.Topic) bool {
	parent, index := name.Partition()
	return index >= 0 && index < r.catalog.Partitions(parent)
}

func (r *Registry) checkCreatable(ctx context.Context, name names.Topic) error {
	return r.check(ctx, func() error {
		if parent, index := name.Partition(); index >= 0 && !r.isPartition(name) {
			return refuse(NotFound, "topic %s has no partition %d", parent, index)
		}
		if count := r.catalog.Partitions(name); count > 0 {
			return refuse(NotAllowed, "topic %s has %d partitions, which are used one by one", name, count)
		}
		return nil
	})
}

// Open returns a topic that this node owns, loading it if need be.
func (r *Registry) Open(ctx context.Context, name names.Topic, create bool) (*Topic, error) {
	if err := r.checkServed(ctx, name); err != nil {
		return nil, err
	}
	// A log that exists is served even under a name that could not be created
	// now, as when two regions made it a plain and a partitioned topic at once.
	var obstacle error
	if create {
		obstacle = r.checkCreatable(ctx, name)
	}
	s, err := r.loadOwned(ctx, name, create && obstacle == nil || r.isPartition(name))
	if err == nil {
		err = r.checkTenantsLife(ctx, s)
	}
	if err == nil {
		// The watcher may not have reached the topic yet, and a client is to meet the policies just checked.
		r.resolve(s)
		return s.topic.Load(), nil
	}
	if obstacle != nil && CodeOf(err) == NotFound {
		return nil, obstacle
	}
	return nil, err
}

// loadOwned loads a topic, waiting out a hand-over that may end on this node.
func (r *Registry) loadOwned(ctx context.Context, name names.Topic, create bool) (*slot, error) {
	for {
		owner, lease, err := r.owner(ctx, name)
		if err != nil {
			return nil, err
		}
		if lease == nil {
			return nil, refuse(Unavailable, "topic %s is served by node %s: look it up again", name, owner.Name)
		}
		if s, err := r.load(ctx, name, lease, create); err == nil || !lease.Ended() || ctx.Err() != nil {
			return s, err
		}
	}
}

// Replica returns this region's copy of a topic, or the name of the node that has it.
func (r *Registry) Replica(ctx context.Context, topic, generation string, ownList bool) (*replicator.Topic, string, error) {
	name, err := names.ParseTopic(topic)
	if err != nil {
		return nil, "", refuse(Invalid, "%v", err)
	}
	owner, local, err := r.Locate(ctx, name)
	if err != nil || !local {
		return nil, owner.Name, err
	}
	// A region that has yet to hear of a delete must not make the topic again.
	err = r.check(ctx, func() error {
		if generation != r.catalog.Lives(name).Current.String() {
			return refuse(Unavailable, "the topic has been deleted in one of the two regions, and the other has yet to act on it")
		}
		return nil
	})
	if err != nil {
		return nil, "", err
	}
	// The sender may know of partitions that this region has yet to hear of.
	wanted := ownList || !r.unlisted(name)
	s, err := r.loadOwned(ctx, name, wanted)
	if !wanted && CodeOf(err) == NotFound {
		err = replicator.ErrUnlisted
	}
	if err != nil {
		return nil, "", err
	}
	return s.topic.Load().replica, owner.Name, nil
}

// Exists reports whether a topic or a partition exists in this region, or in the one that it is pinned to.
func (r *Registry) Exists(ctx context.Context, name names.Topic) (bool, error) {
	if _, elsewhere := r.PinnedElsewhere(name.Namespace); elsewhere {
		answer, err := r.askPin(ctx, name, false)
		return answer.Exists, err
	}
	if r.isPartition(name) {
		return true, nil
	}
	exists, err := r.storage.HasLog(ctx, name.LogName())
	if err != nil {
		return false, refuse(Unavailable, "looking for topic %s: %v", name, err)
	}
	return exists, nil
}

// List returns a namespace's topics in this region, partitions one by one, sorted. It leaves out
// the one that holds their policies.
func (r *Registry) List(ctx context.Context, namespace names.Namespace) ([]names.Topic, error) {
	topics, err := r.stored(ctx, namespace.String())
	if err != nil {
		return nil, err
	}
	return r.listed(namespace, topics), nil
}

// listed makes a namespace's list out of its topics that have a log.
func (r *Registry) listed(namespace names.Namespace, topics []names.Topic) []names.Topic {
	topics = slices.DeleteFunc(topics, events.IsTopic)
	for _, parent := range r.catalog.PartitionedTopics(namespace) {
		for i := range r.catalog.Partitions(parent) {
			topics = append(topics, parent.WithPartition(i))
		}
	}
	slices.SortFunc(topics, func(a, b names.Topic) int {
		return cmp.Or(cmp.Compare(a.Domain(), b.Domain()), cmp.Compare(a.Local, b.Local))
	})
	return slices.Compact(topics)
}

// stored returns the topics of a namespace that have a log.
func (r *Registry) stored(ctx context.Context, namespace string) ([]names.Topic, error) {
	logs, err := r.storage.Logs(ctx, namespace+"/")
	if err != nil {
		return nil, refuse(Unavailable, "listing the topics of %s: %v", namespace, err)
	}
	topics := make([]names.Topic, 0, len(logs))
	for _, log := range logs {
		name, err := names.TopicOfLog(log)
		if err != nil {
			r.logger.Error("ignoring a log that is no topic's", "error", err)
		} else if name.Namespace.String() == namespace {
			topics = append(topics, name)
		}
	}
	return topics, nil
}

// Unload closes a topic that this node owns, and its clients. It is then loaded
// again in the background, so that replication and trimming go on.
func (r *Registry) Unload(ctx context.Context, name names.Topic) error {
	if _, err := r.Open(ctx, name, false); err != nil {
		return err
	}
	r.mu.Lock()
	s := r.slots[name]
	r.mu.Unlock()
	if s == nil {
		return nil
	}
	r.reload(s)
	return await(ctx, s.gone, name)
}
