package topic

import (
	"cmp"
	"context"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/replicator"
)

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
		if obstacle == nil {
			obstacle = cmp.Or(r.checkTopicMetadataSpace(ctx, name), r.checkTopicMemory(name))
		}
	}
	handle, err := r.loadOwned(ctx, name, create && obstacle == nil || r.isPartition(name))
	if err == nil {
		err = r.checkTenantGeneration(ctx, handle)
	}
	if err == nil {
		// The watcher may not have reached the topic yet, and a client is to meet the policies just checked.
		r.resolve(handle)
		return handle.topic.Load(), nil
	}
	if obstacle != nil && CodeOf(err) == NotFound {
		return nil, obstacle
	}
	return nil, err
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
			return nil, refuse(Unavailable, "topic %s is served by node %s: look it up again", name, owner.Name)
		}
		if handle, err := r.load(ctx, name, lease, create); err == nil || !lease.Ended() || ctx.Err() != nil {
			return handle, err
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
	err = r.checkWithRefresh(ctx, func() error {
		if generation != r.catalog.Deletes.Generations(name).Current.String() {
			return refuse(Unavailable, "the topic has been deleted in one of the two regions, and the other has yet to act on it")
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
	if obstacle != nil && CodeOf(err) == NotFound {
		err = obstacle
	}
	if err != nil {
		return nil, "", err
	}
	return handle.topic.Load().replica, owner.Name, nil
}

func (r *Registry) checkCreatable(ctx context.Context, name names.Topic) error {
	return r.checkWithRefresh(ctx, func() error {
		if parent, index := name.Partition(); index >= 0 && !r.isPartition(name) {
			return refuse(NotFound, "topic %s has no partition %d", parent, index)
		}
		if count := r.catalog.Partitions.Count(name); count > 0 {
			return refuse(NotAllowed, "topic %s has %d partitions, which are used one by one", name, count)
		}
		return nil
	})
}

// Unload closes a topic that this node owns, and its clients. It is then loaded
// again in the background, so that replication and trimming go on.
func (r *Registry) Unload(ctx context.Context, name names.Topic) error {
	if _, err := r.Open(ctx, name, false); err != nil {
		return err
	}
	r.mu.Lock()
	handle := r.handles[name]
	r.mu.Unlock()
	if handle == nil {
		return nil
	}
	r.reload(handle)
	return await(ctx, handle.released, name)
}
