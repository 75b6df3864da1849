package registry

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
)

// Open returns a topic that this node owns, loading it if need be.
func (r *Registry) Open(ctx context.Context, name names.Topic, create bool) (*topic.Topic, error) {
	if err := r.Directory.CheckServed(ctx, name); err != nil {
		return nil, err
	}
	// A log that exists is served even under a name that could not be created
	// now, as when two regions made it a plain and a partitioned topic at once.
	var obstacle error
	if create {
		obstacle = r.Directory.CheckCreatable(ctx, name)
		if obstacle == nil {
			obstacle = cmp.Or(r.checkTopicMetadataSpace(ctx, name), quota.CheckRoomForTopic(r.Memory.Topics, name))
		}
	}
	handle, err := r.loadOwned(ctx, name, create && obstacle == nil || r.Directory.IsPartition(name))
	if err == nil {
		err = r.checkTenantGeneration(ctx, handle)
	}
	if err == nil {
		// The watcher may not have reached the topic yet, and a client is to meet the policies just checked.
		r.resolve(handle)
		return handle.topic.Load(), nil
	}
	if obstacle != nil && errcode.Of(err) == errcode.NotFound {
		return nil, obstacle
	}
	return nil, err
}

type superuserKey struct{}

func ForSuperuser(ctx context.Context) context.Context {
	return context.WithValue(ctx, superuserKey{}, true)
}

// checkTenantGeneration refuses access to a topic that is left from a deleted tenant. The grants and admins of a new
// tenant of that name would otherwise reach it.
func (r *Registry) checkTenantGeneration(ctx context.Context, handle *topicHandle) error {
	if handle.deleteConflict == nil || ctx.Value(superuserKey{}) == true || handle.generation[0] >= r.Catalog.Deletes.Generations(handle.name).Current[0] {
		return nil
	}
	return errcode.NotAllowed.Errorf("topic %s is kept from a deleted tenant of the same name, and only a superuser can read it", handle.name)
}

// Load returns a topic that this node owns and that exists, whether or not the region serves its namespace.
func (r *Registry) Load(ctx context.Context, name names.Topic) (*topic.Topic, error) {
	handle, err := r.loadOwned(ctx, name, false)
	if err != nil {
		return nil, err
	}
	return handle.topic.Load(), nil
}

// loadOwned loads a topic, waiting out a hand-over that may end on this node.
func (r *Registry) loadOwned(ctx context.Context, name names.Topic, create bool) (*topicHandle, error) {
	for reread := false; ; {
		owner, lease, err := r.owner(ctx, name)
		if err != nil {
			return nil, err
		}
		// The node that sent the client here may have seen a hand-over before this one has.
		if lease == nil && !reread {
			reread = true
			if _, err := r.ownership.Bundles(ctx, name.Namespace.String()); err == nil {
				continue
			}
		}
		if lease == nil {
			return nil, errServedBy(name, owner)
		}
		if handle, err := r.load(ctx, name, lease, create); err == nil || !lease.Ended() || ctx.Err() != nil {
			return handle, err
		}
	}
}

func errServedBy(name names.Topic, owner cluster.Member) error {
	return errcode.Unavailable.Errorf("topic %s is served by node %s: look it up again", name, owner.Name)
}

// LoadForRegion returns a topic that another region asks about, or else the node that owns it. It returns neither if
// there is no such topic.
func (r *Registry) LoadForRegion(ctx context.Context, topicName string) (t *topic.Topic, owner string, err error) {
	name, err := names.ParseTopic(topicName)
	if err != nil {
		return nil, "", err
	}
	if exists, err := r.Storage.HasLog(ctx, name.LogName()); !exists {
		return nil, "", err
	}
	node, local, err := r.Locate(ctx, name)
	if err != nil || !local {
		return nil, node.Name, err
	}
	t, err = r.Load(ctx, name)
	return t, "", err
}

// Replica returns this region's copy of a topic, or the name of the node that has it.
func (r *Registry) Replica(ctx context.Context, topicName, generation string, ownList bool) (*replicator.Topic, string, error) {
	name, err := names.ParseTopic(topicName)
	if err != nil {
		return nil, "", errcode.Invalid.Errorf("%v", err)
	}
	owner, local, err := r.Locate(ctx, name)
	if err != nil || !local {
		return nil, owner.Name, err
	}
	// A region that has yet to hear of a delete must not make the topic again.
	err = r.Directory.CheckWithRefresh(ctx, func() error {
		if generation != r.Catalog.Deletes.Generations(name).Current.String() {
			return errcode.Unavailable.Errorf("topic %s has been deleted in one of the two regions, and the other has yet to act on it", name)
		}
		return nil
	})
	if err != nil {
		return nil, "", err
	}
	// The sender may know of partitions that this region has yet to hear of.
	obstacle := replicator.ErrUnlisted
	if ownList || !r.unlisted(name) {
		obstacle = r.checkTopicMetadataSpace(ctx, name)
	}
	handle, err := r.loadOwned(ctx, name, obstacle == nil)
	if obstacle != nil && errcode.Of(err) == errcode.NotFound {
		err = obstacle
	}
	if err != nil {
		return nil, "", err
	}
	if handle.deleteConflict != nil {
		return nil, "", errcode.Unavailable.Errorf("%s", handle.deleteConflict.Reason)
	}
	return handle.topic.Load().Replica(), owner.Name, nil
}

// unlisted reports whether a topic has a replication list for all regions that leaves this one out.
func (r *Registry) unlisted(name names.Topic) bool {
	list := r.Events.Cached(name).Global.Policies().TopicReplication
	return list != nil && !slices.Contains(list, r.Node.Region())
}

// Unload closes a topic that this node owns, and its clients. It is then loaded
// again in the background, so that replication and trimming go on.
func (r *Registry) Unload(ctx context.Context, name names.Topic) error {
	t, err := r.Open(ctx, name, false)
	if err != nil {
		return err
	}
	return r.Reload(ctx, t)
}

// Reload is Unload for a topic that the caller has. It returns once that is closed.
func (r *Registry) Reload(ctx context.Context, t *topic.Topic) error {
	handle := r.handleOf(t.Name())
	if handle == nil || handle.topic.Load() != t {
		return nil
	}
	r.reload(handle)
	return await(ctx, handle.released, t.Name())
}

// The policies on making topics. Neither holds for a topic that another region
// sends, since that one has already taken the messages.

// OpenForClient is Open for a producer or a consumer, whose topic is made only as the namespace's policies allow.
func (r *Registry) OpenForClient(ctx context.Context, name names.Topic, mayCreate bool) (*topic.Topic, error) {
	_, namespaceExists := r.Catalog.Namespaces.Get(name.Namespace)
	if mayCreate && namespaceExists && r.atTopicLimit() && !r.Directory.IsPartition(name) && !events.IsTopic(name) {
		t, err := r.Open(ctx, name, false)
		if errcode.Of(err) == errcode.NotFound {
			err = errcode.Exceeded.Errorf("topic %s does not exist, and its node has reached its limit of %d topics (broker.maxTopics)", name, r.MaxTopics)
		}
		return t, err
	}
	// The brokers make their own topic whenever they need it, but a client could have one made in each namespace.
	mayCreate = mayCreate && (!events.IsTopic(name) || r.Memory.Metadata.CheckRoom(name.Namespace.Tenant) == nil)
	auto, maxTopics := r.creationPolicies(name)
	unrestricted := auto.Allow && maxTopics == 0
	if unrestricted || !mayCreate || r.Directory.IsPartition(name) {
		return r.Open(ctx, name, mayCreate)
	}
	t, err := r.Open(ctx, name, false)
	if _, exists := r.Catalog.Namespaces.Get(name.Namespace); !exists || errcode.Of(err) != errcode.NotFound {
		return t, err
	}
	if err := r.Directory.CheckCreatable(ctx, name); err != nil {
		return nil, err
	}
	err = r.Directory.CheckWithRefresh(ctx, func() error {
		// A client that wants a plain topic does not ask for its partitions, and gets one even if the policy has some.
		if auto, _ := r.creationPolicies(name); !auto.Allow && !r.Directory.IsPartition(name) {
			return errcode.NotFound.Errorf("topic %s does not exist, and policy autoTopicCreation is off: create it through the admin API", name)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	err = r.WithTopicLimit(ctx, name.Namespace, 1, func() (err error) {
		t, err = r.Open(ctx, name, true)
		return err
	})
	if errcode.Of(err) == errcode.Exceeded {
		// The last place may have gone to this very topic, for another client.
		if t, err := r.Open(ctx, name, false); err == nil {
			return t, nil
		}
	}
	return t, err
}

// atTopicLimit holds back only topics that are new. One that exists is always loaded, or a takeover would strand it.
func (r *Registry) atTopicLimit() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return rules.LimitReached(r.handles.count, r.MaxTopics)
}

// PartitionsForClient returns how many partitions a topic has, for a client that is about to use it.
// That is when a partitioned topic is made, if the namespace's policy asks for one.
func (r *Registry) PartitionsForClient(ctx context.Context, name names.Topic, mayCreate bool) (int, error) {
	count, err := r.Directory.Partitions(ctx, name)
	if err != nil || count > 0 || !mayCreate {
		return count, err
	}
	auto, _ := r.creationPolicies(name)
	if _, index := name.Partition(); !auto.Allow || auto.Partitions == 0 || index >= 0 {
		return 0, nil
	}
	if exists, err := r.Directory.Exists(ctx, name); exists || err != nil {
		return 0, err
	}
	if err := r.checkTopicMetadataSpace(ctx, name); err != nil {
		return 0, err
	}
	err = r.WithTopicLimit(ctx, name.Namespace, auto.Partitions, func() error {
		if err := r.Catalog.Partitions.Create(ctx, name, auto.Partitions); err != nil && errcode.Of(err) != errcode.Exists {
			return errcode.Unavailable.Errorf("creating topic %s: %v", name, err)
		}
		return nil
	})
	// Another client may have made it meanwhile, and taken the last places.
	if count, readErr := r.Directory.Partitions(ctx, name); count > 0 || err == nil {
		return count, readErr
	}
	return 0, err
}

// creationPolicies returns the policies on making a topic. The brokers' own topic is made whatever they say.
func (r *Registry) creationPolicies(name names.Topic) (auto policy.AutoTopicCreation, maxTopics int) {
	if events.IsTopic(name) {
		return policy.AutoTopicCreation{Allow: true}, 0
	}
	return r.Rules.Creation(name.Namespace)
}

// WithTopicLimit calls create if the namespace's limit allows so many more topics, of
// which each partition is one. Nodes do not wait for each other, so each may take the same last place.
func (r *Registry) WithTopicLimit(ctx context.Context, namespace names.Namespace, added int, create func() error) error {
	_, limit := r.Rules.Creation(namespace)
	if limit == 0 || added <= 0 {
		return create()
	}
	stored, _ := r.creating.LoadOrStore(namespace, semaphore.NewWeighted(1))
	lock := stored.(*semaphore.Weighted)
	if err := lock.Acquire(ctx, 1); err != nil {
		return errcode.Unavailable.Errorf("waiting for other topics to be made: %v", err)
	}
	defer lock.Release(1)
	if err := r.Directory.Refresh(ctx); err != nil {
		return err
	}
	topics, err := r.Directory.List(ctx, namespace)
	if err != nil {
		return err
	}
	if len(topics)+added > limit {
		return errcode.Exceeded.Errorf("namespace %s has %d topics and partitions, and %d more would exceed its limit of %d (policy maxTopicsPerNamespace)",
			namespace, len(topics), added, limit)
	}
	return create()
}

// checkTopicMetadataSpace lets a partition through, as part of a topic that exists, and the brokers' own topic, which deletes need.
func (r *Registry) checkTopicMetadataSpace(ctx context.Context, name names.Topic) error {
	if events.IsTopic(name) || r.Directory.IsPartition(name) {
		return nil
	}
	if err := r.Memory.Metadata.CheckRoom(name.Namespace.Tenant); err != nil {
		return errcode.Exceeded.Errorf("topic %s cannot be created: %v", name, err)
	}
	return quota.MetadataSpaceError("topic "+name.String(), r.Node.Store().CheckRoom(ctx))
}

// AdmitProducerSchema returns the version that a producer is to put into its messages.
func (r *Registry) AdmitProducerSchema(ctx context.Context, t *topic.Topic, s schema.Schema) (int64, error) {
	if !takesSchemas(t.Rules()) {
		return 0, t.Producers().CheckAllowed()
	}
	return r.Schemas.AdmitProducer(ctx, t.Name(), s, r.Rules.Schema(t.Name(), r.Events.Cached(t.Name())))
}

// AdmitConsumerSchema returns why a consumer could not read the topic.
func (r *Registry) AdmitConsumerSchema(ctx context.Context, t *topic.Topic, s schema.Schema) error {
	unused := takesSchemas(t.Rules()) && t.Unused()
	return r.Schemas.AdmitConsumer(ctx, t.Name(), s, r.Rules.Schema(t.Name(), r.Events.Cached(t.Name())), unused)
}

// takesSchemas reports whether clients may give a topic a schema.
func takesSchemas(r *rules.Rules) bool { return !r.System && r.ReadOnly == "" }
