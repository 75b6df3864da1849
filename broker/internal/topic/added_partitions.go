package topic

import (
	"context"
	"errors"
	"strconv"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// partitionsProperty is how many partitions the topic had when a partition's log was first served.
const partitionsProperty = "partitions"

// inheritSubscriptions gives a partition that was added to its topic the first one's subscriptions, before
// it takes any message. They would otherwise miss what arrives before their consumers notice it. The
// property is set last, so a load that stops half way is finished by the next.
func (r *Registry) inheritSubscriptions(ctx context.Context, handle *topicHandle, log *storage.Log) error {
	parent, index := handle.name.Partition()
	if index < 0 || !handle.name.Persistent || handle.deleteConflict != nil || log.Property(partitionsProperty) != "" {
		return nil
	}
	inherited, err := r.inheritedBy(ctx, handle.name)
	if err != nil {
		return err
	}
	for _, name := range inherited {
		if _, err := log.NewCursor(ctx, name, 0, true); err != nil && !errors.Is(err, storage.ErrCursorExists) {
			return err
		}
	}
	return log.SetProperty(ctx, partitionsProperty, strconv.Itoa(r.catalog.Partitions.Count(parent)))
}

// inheritedBy returns the subscriptions that a topic would be given if it were made now.
func (r *Registry) inheritedBy(ctx context.Context, name names.Topic) ([]string, error) {
	parent, index := name.Partition()
	if index <= 0 || !name.Persistent {
		return nil, nil
	}
	first, err := r.storage.LogMetadata(ctx, parent.WithPartition(0).LogName())
	if err != nil && !errors.Is(err, storage.ErrNoLog) {
		return nil, err
	}
	// A subscription that is missing from a partition as old as the first was not meant for it.
	had, _ := strconv.Atoi(first.Properties[partitionsProperty])
	if index < had || isDeletedLog(r.catalog.Deletes.Generations(parent.WithPartition(0)), first) {
		return nil, nil
	}
	return first.Cursors, nil
}

// FirstAddedPartition returns the lowest partition that the topic has gained since its first one was made.
func (r *Registry) FirstAddedPartition(ctx context.Context, name names.Topic) (int, error) {
	first, err := r.storage.LogMetadata(ctx, name.WithPartition(0).LogName())
	had, _ := strconv.Atoi(first.Properties[partitionsProperty])
	return max(had, 1), err
}

// isDeletedLog reports whether a log belongs to a generation of its topic that has been deleted.
func isDeletedLog(generations policy.Generations, log storage.LogMetadata) bool {
	generation, err := policy.ParseGeneration(log.Generation)
	return err == nil && generations.IsDeleted(generation)
}
