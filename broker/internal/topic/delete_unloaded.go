package topic

import (
	"context"
	"errors"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// forcedDeletePolicyTimeout is how long a forced delete waits for the topic's policies, whose own topic may not load.
const forcedDeletePolicyTimeout = 3 * time.Second

// loadToDelete loads a topic. For a forced delete, which does not need it loaded, it soon gives up.
func (r *Registry) loadToDelete(ctx context.Context, name names.Topic, force bool) (*topicHandle, error) {
	if force && r.losses.blocksLoading(name) && r.losses.loaded(name) == nil {
		return nil, refuse(Unavailable, "topic %s does not load", name)
	}
	if force {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, adminLoadTimeout)
		defer cancel()
	}
	return r.loadOwned(ctx, name, false)
}

// deleteUnloaded deletes a topic that does not load, by its metadata alone. The marks that peers are told may be
// behind, in which case they keep their copies and list a conflict.
func (r *Registry) deleteUnloaded(ctx context.Context, name names.Topic, by string) error {
	owner, lease, err := r.owner(ctx, name)
	if err != nil {
		return err
	}
	if lease == nil {
		return refuse(Unavailable, "topic %s is served by node %s: look it up again", name, owner.Name)
	}
	// A load that is under way would otherwise keep failing for as long as its timeout, or serve a log that is gone.
	defer func() {
		r.mu.Lock()
		handle := r.handles[name]
		r.mu.Unlock()
		if handle != nil {
			r.reload(handle)
		}
	}()
	err = r.storage.DeleteLog(ctx, name.LogName(), lease.Guard, func(log storage.DeletedLogInfo) error {
		generation, err := policy.ParseGeneration(log.Generation)
		if err != nil {
			return err
		}
		if !events.IsTopic(name) {
			return r.recordLogDelete(ctx, name, generation, log, true, by)
		}
		if err := r.refresh(ctx); err != nil {
			return err
		}
		if !r.catalog.Deletes.Generations(name).IsDeleted(generation) {
			return errEventsStay(name)
		}
		return r.events.Withdraw(ctx, name.Namespace, lease.Guard)
	})
	switch {
	case errors.Is(err, storage.ErrNoLog):
		return refuse(NotFound, "topic %s does not exist", name)
	case err != nil && CodeOf(err) != NotAllowed:
		return refuse(Unavailable, "deleting topic %s: %v", name, err)
	}
	return err
}

func errEventsStay(name names.Topic) error {
	return refuse(NotAllowed, "%s holds the topic policies of its namespace, and is deleted only with that", name)
}

// policiesToDelete returns a topic's own policies. A forced delete makes do with what this node knows of them.
func (r *Registry) policiesToDelete(ctx context.Context, name names.Topic, force bool) (own events.TopicPolicies, current bool, err error) {
	reading := ctx
	if force {
		var cancel context.CancelFunc
		reading, cancel = context.WithTimeout(ctx, forcedDeletePolicyTimeout)
		defer cancel()
	}
	if force && r.losses.blocksLoading(events.TopicOf(name.Namespace)) {
		err = errors.New("the topic that holds them does not load")
	} else if own, err = r.events.Read(reading, name); err == nil || !force {
		return own, true, err
	}
	r.logger.Warn("deleting a topic whose policies cannot be read", "topic", name.String(), "error", err)
	return r.events.Cached(name), false, ctx.Err()
}
