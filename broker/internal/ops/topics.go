package ops

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Topics creates topics, adds partitions to them, and acts on all of a topic's logs.
type Topics struct {
	owners        *owners
	reader        *Reader
	subscriptions *Subscriptions
	node          *cluster.Node
	catalog       *policy.Catalog
	storage       *storage.Service
	registry      *registry.Registry
	directory     *directory.Directory
	lookup        *lookup.Resolver
	losses        *losses.Service
}

// Create makes a topic without partitions.
func (o *Topics) Create(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	if exists, err := o.lookup.Exists(ctx, t.Name); err != nil {
		return err
	} else if exists || t.Partitions > 0 {
		return errcode.Exists.Errorf("topic %s exists already", t.Name)
	}
	return o.owners.do(ctx, caller, t.Name, call(CreateTopicRoute), func() error {
		return o.registry.WithTopicLimit(ctx, t.Name.Namespace, 1, func() error {
			_, err := o.registry.Open(ctx, t.Name, true)
			return err
		})
	})
}

// CreatePartitioned records a topic's partition count. A partition gets its log when it is first used.
func (o *Topics) CreatePartitioned(ctx context.Context, _ adminrpc.Caller, t Topic, count int) error {
	if events.IsTopic(t.Name) {
		return errcode.NotAllowed.Errorf("%s holds the topic policies of its namespace, and cannot have partitions", t.Name)
	}
	if t.Partitions > 0 {
		return errcode.Exists.Errorf("the partitioned topic %s exists already", t.Name)
	}
	if exists, err := o.storage.HasLog(ctx, t.Name.LogName()); err != nil {
		return err
	} else if exists {
		return errcode.Exists.Errorf("topic %s exists already, without partitions", t.Name)
	}
	return o.registry.WithTopicLimit(ctx, t.Name.Namespace, count, func() error { return o.catalog.Partitions.Create(ctx, t.Name, count) })
}

// Grow raises the partition count. If the first partition has durable subscriptions, it loads the new partitions at
// once, so that they inherit them, and waits until the replicated ones are replicated there too.
func (o *Topics) Grow(ctx context.Context, caller adminrpc.Caller, t Topic, count int) error {
	if err := t.RequirePartitions(); err != nil {
		return err
	}
	first, err := o.reader.Stats(ctx, caller, t.Name.WithPartition(0))
	if err != nil {
		return err
	}
	had := t.Partitions
	grow := func() error { return o.catalog.Partitions.Grow(ctx, t.Name, count) }
	if err := o.registry.WithTopicLimit(ctx, t.Name.Namespace, count-had, grow); err != nil {
		return err
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(first.Subscriptions)), func(s stats.Subscription) bool { return s.IsDurable }) {
		return nil
	}
	if had >= count { // the request is repeated, to finish one that failed
		if had, err = o.directory.FirstAddedPartition(ctx, t.Name); err != nil {
			return err
		}
	}
	t.Partitions = count
	return tasks.All(t.Logs()[min(had, count):], func(name names.Topic) error {
		partition := Topic{Name: name}
		inherited, err := o.reader.Subscriptions(ctx, caller, partition)
		for _, subscription := range inherited {
			if err == nil && first.Subscriptions[subscription].IsReplicated {
				err = o.awaitReplicated(ctx, caller, Subscription{partition, subscription})
			}
		}
		return err
	})
}

// awaitReplicated waits for the first partition's owner to replicate a subscription on a new partition. Doing that
// here would give it the current time, and so undo an unsubscribe that is still on its way from another region.
func (o *Topics) awaitReplicated(ctx context.Context, caller adminrpc.Caller, s Subscription) error {
	if o.node.RegionVersion() < version.V2 { // the first partition's owner may not do so
		return o.subscriptions.SetReplicated(ctx, caller, s, true)
	}
	return adminrpc.Retry(ctx, caller, func() error {
		found, err := o.reader.Stats(ctx, caller, s.Topic.Name)
		if state, exists := found.Subscriptions[s.Name]; err == nil && exists && !state.IsReplicated {
			return fmt.Errorf("subscription %q is not replicated on %s yet", s.Name, s.Topic.Name)
		}
		return err
	})
}

// Unload closes a topic, so that its clients attach again.
func (o *Topics) Unload(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return tasks.All(t.Logs(), func(name names.Topic) error {
		return o.owners.do(ctx, caller, name, call(UnloadTopicRoute), func() error { return o.registry.Unload(ctx, name) })
	})
}

// Terminate makes a topic take no more messages, and returns the id of the last in each of its logs.
func (o *Topics) Terminate(ctx context.Context, caller adminrpc.Caller, t Topic) ([]topic.MessageID, error) {
	return tasks.Map(t.Logs(), func(name names.Topic) (topic.MessageID, error) {
		return withTopic(ctx, o.owners, caller, name, call(TerminateRoute), func(t *topic.Topic) (topic.MessageID, error) { return t.Terminate(ctx) })
	})
}

// Truncate drops a topic's messages.
func (o *Topics) Truncate(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, TruncateRoute, func(t *topic.Topic) error { return t.Truncate(ctx) })
}

// Compact starts a compaction.
func (o *Topics) Compact(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, CompactRoute, (*topic.Topic).Compact)
}

// DropCompacted drops what compaction has kept.
func (o *Topics) DropCompacted(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, DropCompactedRoute, func(t *topic.Topic) error { return t.Compaction().Drop() })
}

// changeEach makes one change to each of a topic's logs.
func (o *Topics) changeEach(ctx context.Context, caller adminrpc.Caller, t Topic, route string, work func(*topic.Topic) error) error {
	return tasks.All(t.Logs(), func(name names.Topic) error { return o.owners.change(ctx, caller, name, call(route), work) })
}
