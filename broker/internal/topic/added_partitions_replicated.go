package topic

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
)

const (
	inheritanceSubject = "partition-subscription"
	inheritanceTimeout = 20 * time.Second
)

// inheritRequest takes a replicated subscription, or its end, from a topic's first partition to the owner of one that was added.
type inheritRequest struct {
	Topic        string `json:"topic"`
	Subscription string `json:"subscription"`
	State        []byte `json:"state"`
}

func (h subscriptionHost) ExtendToPartition(ctx context.Context, partition int, name string, state []byte) error {
	ctx, cancel := context.WithTimeout(ctx, inheritanceTimeout)
	defer cancel()
	parent, _ := h.name.Partition()
	added := parent.WithPartition(partition)
	owner, local, err := h.registry.Locate(ctx, added)
	q := inheritRequest{Topic: added.String(), Subscription: name, State: state}
	switch {
	case err != nil:
	case local:
		_, err = h.registry.inherit(ctx, q)
	default:
		_, err = geo.Call[struct{}](ctx, h.registry.links, geo.Address{Region: h.region, Node: owner.Name}, inheritanceSubject, q)
	}
	return err
}

func (r *Registry) inherit(ctx context.Context, q inheritRequest) (struct{}, error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return struct{}{}, err
	}
	t, err := r.Open(ctx, name, false)
	if err != nil {
		return struct{}{}, err
	}
	return struct{}{}, t.replica.Subscriptions().Inherit(ctx, q.Subscription, q.State)
}

// partitionsFrom returns how many partitions there are, if a topic is the first of them, or else zero.
func (r *Registry) partitionsFrom(handle *topicHandle) int {
	if parent, index := handle.name.Partition(); index == 0 && handle.deleteConflict == nil {
		return r.catalog.Partitions.Count(parent)
	}
	return 0
}
