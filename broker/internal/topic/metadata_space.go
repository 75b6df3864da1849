package topic

import (
	"context"
	"errors"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
)

// metadataSpaceError makes a refusal of what cluster.Store.CheckRoom returned, unless that is nil.
func metadataSpaceError(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, cluster.ErrFull):
		return refuse(Exceeded, "%s cannot be created: %v", what, err)
	default:
		return refuse(Unavailable, "%s cannot be created yet: %v", what, err)
	}
}

// checkTopicMetadataSpace lets a partition through, as part of a topic that exists, and the brokers' own topic, which deletes need.
func (r *Registry) checkTopicMetadataSpace(ctx context.Context, name names.Topic) error {
	if events.IsTopic(name) || r.isPartition(name) {
		return nil
	}
	if err := r.CheckMetadataMemory(name.Namespace.Tenant); err != nil {
		return refuse(Exceeded, "topic %s cannot be created: %v", name, err)
	}
	return metadataSpaceError("topic "+name.String(), r.node.Store().CheckRoom(ctx))
}

// CheckMetadataMemory returns why a tenant may add nothing to what every node knows of it.
func (r *Registry) CheckMetadataMemory(tenant string) error {
	return r.memory.Metadata.CheckRoom(tenant)
}
