package topic

import (
	"cmp"
	"context"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
)

// Locate returns the node that owns a topic, whether or not the topic exists.
// Its namespace must exist and be served in this region.
func (r *Registry) Locate(ctx context.Context, name names.Topic) (owner cluster.Member, local bool, err error) {
	if err := r.checkServed(ctx, name); err != nil {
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
		return owner, nil, refuse(Unavailable, "%v", err)
	}
	return owner, lease, nil
}

func (r *Registry) checkServed(ctx context.Context, name names.Topic) error {
	return r.checkWithRefresh(ctx, func() error {
		namespace, exists := r.catalog.Namespaces.Get(name.Namespace)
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
	return r.checkWithRefresh(ctx, func() error {
		if _, exists := r.catalog.Namespaces.Get(name); !exists {
			return errNoNamespace(name)
		}
		return nil
	})
}

func errNoNamespace(name names.Namespace) error {
	return refuse(NotFound, "namespace %s does not exist", name)
}

// checkWithRefresh runs a test against the cached catalog. If it fails, it refreshes the catalog and runs it again,
// since some clients take a refusal as final.
func (r *Registry) checkWithRefresh(ctx context.Context, test func() error) error {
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
	if r.catalog.Partitions.Count(name) == 0 {
		if err := r.refresh(ctx); err != nil {
			return 0, err
		}
	}
	return r.catalog.Partitions.Count(name), nil
}

// isPartition reports whether the catalog has a partition of this name. It
// exists from then on, though its log is made on first use.
func (r *Registry) isPartition(name names.Topic) bool {
	parent, index := name.Partition()
	return index >= 0 && index < r.catalog.Partitions.Count(parent)
}

// Exists reports whether a topic or a partition exists in this region, or in the one that it is pinned to.
func (r *Registry) Exists(ctx context.Context, name names.Topic) (bool, error) {
	if r.servedElsewhere(name.Namespace) {
		answer, err := r.askPinnedRegion(ctx, name, false)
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
	topics, err := r.storedTopics(ctx, namespace.String())
	if err != nil {
		return nil, err
	}
	return r.completeList(namespace, topics), nil
}

// completeList makes a namespace's list out of its topics that have a log.
func (r *Registry) completeList(namespace names.Namespace, topics []names.Topic) []names.Topic {
	topics = slices.DeleteFunc(topics, events.IsTopic)
	for _, parent := range r.catalog.Partitions.Topics(namespace) {
		for i := range r.catalog.Partitions.Count(parent) {
			topics = append(topics, parent.WithPartition(i))
		}
	}
	slices.SortFunc(topics, func(a, b names.Topic) int {
		return cmp.Or(cmp.Compare(a.Domain(), b.Domain()), cmp.Compare(a.Local, b.Local))
	})
	return slices.Compact(topics)
}

// storedTopics returns the topics of a namespace that have a log.
func (r *Registry) storedTopics(ctx context.Context, namespace string) ([]names.Topic, error) {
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
