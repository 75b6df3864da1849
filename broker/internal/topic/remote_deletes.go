package topic

import (
	"context"
	"errors"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// A delete does not affect the regions outside the topic's replication list, but its grants and global policies have
// reached them too. Such a region keeps those if it has a topic of the same name, and otherwise clears them. Only the
// region itself knows which is the case.

// watchRemoteDeletes applies such deletes in the background, until stop is called.
func (r *Registry) watchRemoteDeletes() (stop func()) {
	changed := make(chan struct{}, 1)
	wake := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	stop = r.catalog.Watch(func(policy.Change) { wake() })
	wake()
	r.tasks.Go(func(ctx context.Context) {
		for {
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
			for _, name := range r.catalog.Deletes.UnresolvedRemote() {
				if err := r.applyRemoteDelete(ctx, name); err != nil && tasks.Sleep(ctx, maxRetryDelay) {
					r.logger.Warn("a delete in another region could not be applied, and will be tried again", "topic", name.String(), "error", err)
					wake()
				}
			}
		}
	})
	return stop
}

// applyRemoteDelete makes that choice for one name. It also runs before a log is created, since the new log would
// otherwise pass for a same-name topic that existed at the delete.
func (r *Registry) applyRemoteDelete(ctx context.Context, name names.Topic) error {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	name, _ = name.Partition()
	return r.catalog.Deletes.ResolveRemote(ctx, name, func() (bool, error) { return r.storage.HasLog(ctx, name.LogName()) })
}

// HasLiveLog reports whether this region has a log of a topic, other than one that a delete has ended. Any node can tell.
func (r *Registry) HasLiveLog(ctx context.Context, name names.Topic) (bool, error) {
	log, err := r.storage.LogMetadata(ctx, name.LogName())
	if errors.Is(err, storage.ErrNoLog) {
		return false, nil
	} else if err != nil {
		return false, refuse(Unavailable, "%v", err)
	}
	return !isDeletedLog(r.catalog.Deletes.Generations(name), log), nil
}
