package topic

import (
	"context"
	"errors"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
)

// noMetadataRoom makes a refusal of what cluster.Store.CheckRoom returned, unless that is nil.
func noMetadataRoom(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, cluster.ErrFull):
		return refuse(Exceeded, "%s cannot be created: %v", what, err)
	default:
		return refuse(Unavailable, "%s cannot be created yet: %v", what, err)
	}
}

// metadataRoomForTopic lets a partition through, as part of a topic that exists, and the brokers' own topic, which deletes need.
func (r *Registry) metadataRoomForTopic(ctx context.Context, name names.Topic) error {
	if events.IsTopic(name) || r.isPartition(name) {
		return nil
	}
	if err := r.CheckMetadataMemory(name.Namespace.Tenant); err != nil {
		return refuse(Exceeded, "topic %s cannot be created: %v", name, err)
	}
	return noMetadataRoom("topic "+name.String(), r.node.Store().CheckRoom(ctx))
}

// CheckMetadataMemory returns why a tenant may add nothing to what every node knows of it.
func (r *Registry) CheckMetadataMemory(tenant string) error {
	return r.memory.Metadata.CheckRoom(tenant)
}
