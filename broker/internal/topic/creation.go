package topic

import (
	"context"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// The policies on making topics. Neither holds for a topic that another region
// sends, since that one has already taken the messages.

// OpenForClient is Open for a producer or a consumer, whose topic is made only as the namespace's policies allow.
func (r *Registry) OpenForClient(ctx context.Context, name names.Topic, mayCreate bool) (*Topic, error) {
	_, namespaceExists := r.catalog.Namespaces.Get(name.Namespace)
	if mayCreate && namespaceExists && r.atTopicLimit() && !r.isPartition(name) && !events.IsTopic(name) {
		t, err := r.Open(ctx, name, false)
		if CodeOf(err) == NotFound {
			err = refuse(Exceeded, "topic %s does not exist, and its node has reached its limit of %d topics (broker.maxTopics)", name, r.maxTopics)
		}
		return t, err
	}
	// The brokers make their own topic whenever they need it, but a client could have one made in each namespace.
	mayCreate = mayCreate && (!events.IsTopic(name) || r.CheckMetadataMemory(name.Namespace.Tenant) == nil)
	auto, maxTopics := r.creationPolicies(name)
	unrestricted := auto == (policy.AutoTopicCreation{Allow: true}) && maxTopics == 0
	if unrestricted || !mayCreate || r.isPartition(name) {
		return r.Open(ctx, name, mayCreate)
	}
	t, err := r.Open(ctx, name, false)
	if _, exists := r.catalog.Namespaces.Get(name.Namespace); !exists || CodeOf(err) != NotFound {
		return t, err
	}
	if err := r.checkCreatable(ctx, name); err != nil {
		return nil, err
	}
	err = r.checkWithRefresh(ctx, func() error {
		switch auto, _ := r.creationPolicies(name); {
		case r.isPartition(name):
		case !auto.Allow:
			return refuse(NotFound, "topic %s does not exist, and policy autoTopicCreation is off: create it through the admin API", name)
		case auto.Partitions > 0:
			return refuse(NotFound, "topic %s does not exist, and policy autoTopicCreation makes only partitioned topics", name)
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
	if CodeOf(err) == Exceeded {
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
	return limitReached(len(r.handles), r.maxTopics)
}

// PartitionsForClient is Partitions for a client that is about to use the topic.
// That is when a partitioned topic is made, if the namespace's policy asks for one.
func (r *Registry) PartitionsForClient(ctx context.Context, name names.Topic, mayCreate bool) (int, error) {
	if r.servedElsewhere(name.Namespace) {
		answer, err := r.askPinnedRegion(ctx, name, mayCreate)
		return answer.Partitions, err
	}
	count, err := r.Partitions(ctx, name)
	if err != nil || count > 0 || !mayCreate {
		return count, err
	}
	auto, _ := r.creationPolicies(name)
	if _, index := name.Partition(); !auto.Allow || auto.Partitions == 0 || index >= 0 {
		return 0, nil
	}
	if exists, err := r.Exists(ctx, name); exists || err != nil {
		return 0, err
	}
	if err := r.checkTopicMetadataSpace(ctx, name); err != nil {
		return 0, err
	}
	err = r.WithTopicLimit(ctx, name.Namespace, auto.Partitions, func() error {
		if err := r.catalog.Partitions.Create(ctx, name, auto.Partitions); err != nil && errcode.Of(err) != errcode.Exists {
			return refuse(Unavailable, "creating topic %s: %v", name, err)
		}
		return nil
	})
	// Another client may have made it meanwhile, and taken the last places.
	if count, readErr := r.Partitions(ctx, name); count > 0 || err == nil {
		return count, readErr
	}
	return 0, err
}

// creationPolicies returns the policies on making a topic. The brokers' own topic is made whatever they say.
func (r *Registry) creationPolicies(name names.Topic) (auto policy.AutoTopicCreation, maxTopics int) {
	if events.IsTopic(name) {
		return policy.AutoTopicCreation{Allow: true}, 0
	}
	p := r.catalog.Defaults.Inherited(name.Namespace)
	return valueOf(p.AutoTopicCreation), valueOf(p.MaxTopics)
}

// WithTopicLimit calls create if the namespace's limit allows so many more topics, of
// which each partition is one. Nodes do not wait for each other, so each may take the same last place.
func (r *Registry) WithTopicLimit(ctx context.Context, namespace names.Namespace, added int, create func() error) error {
	limit := valueOf(r.catalog.Defaults.Inherited(namespace).MaxTopics)
	if limit == 0 || added <= 0 {
		return create()
	}
	stored, _ := r.enforcer.creating.LoadOrStore(namespace, make(chan struct{}, 1))
	lock := stored.(chan struct{})
	select {
	case lock <- struct{}{}:
		defer func() { <-lock }()
	case <-ctx.Done():
		return refuse(Unavailable, "waiting for other topics to be made: %v", ctx.Err())
	}
	if err := r.refresh(ctx); err != nil {
		return err
	}
	topics, err := r.List(ctx, namespace)
	if err != nil {
		return err
	}
	if len(topics)+added > limit {
		return refuse(Exceeded, "namespace %s has %d topics and partitions, and %d more would exceed its limit of %d (policy maxTopicsPerNamespace)",
			namespace, len(topics), added, limit)
	}
	return create()
}
