package registry

import (
	"cmp"
	"context"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// conflictDelay lets the rest of the catalog's changes arrive: a namespace's delete may overtake the marks of its topics.
const conflictDelay = 3 * time.Second

// Delete removes a topic that this node owns, with its policies and grants, here and in its peers. Without
// force it refuses while the topic has clients, or entries that a peer has yet to get. By is the caller's role.
func (r *Registry) Delete(ctx context.Context, name names.Topic, force bool, by string) error {
	handle, err := r.loadToDelete(ctx, name, force)
	if force && errcode.Of(err) == errcode.Unavailable {
		return r.deleteUnloaded(ctx, name, by)
	}
	if err != nil {
		return err
	}
	if err := handle.beginDeleting(force); err != nil {
		return err
	}
	// The log goes last. If it stays behind, a replicated one is found to be deleted when it is next
	// loaded, and for any other the call can be repeated.
	log := handle.topic.Load().Log()
	held := storage.DeletedLogInfo{Origin: log.Origin(), Marks: log.Sequences.Marks(), GapEnds: log.Sequences.GapEnds()}
	if err := r.Deletions.Record(ctx, name, handle.generation, held, force, by); err != nil {
		r.reload(handle)
		return errcode.Unavailable.Errorf("deleting topic %s: %v", name, err)
	}
	return r.closeAndDelete(ctx, handle)
}

// loadToDelete loads a topic. For a forced delete, which does not need it loaded, it soon gives up.
func (r *Registry) loadToDelete(ctx context.Context, name names.Topic, force bool) (*topicHandle, error) {
	if force && r.Losses.BlocksLoading(name) && r.Find(name) == nil {
		return nil, errcode.Unavailable.Errorf("topic %s does not load", name)
	}
	if force {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, losses.AdminLoadTimeout)
		defer cancel()
	}
	return r.loadOwned(ctx, name, false)
}

func (h *topicHandle) beginDeleting(force bool) error {
	h.resolveMu.Lock()
	defer h.resolveMu.Unlock()
	if h.policyLog != nil {
		return deletion.ErrEventsStay(h.name)
	}
	if !force && !h.is(deleting) {
		if err := h.topic.Load().CloseIfUnused(); err != nil {
			return err
		}
	}
	if !h.move(serving, deleting) && !h.move(adopting, deleting) {
		return topic.ErrUnloading(h.name)
	}
	return nil
}

// closeAndDelete returns once a topic's log is gone. If that fails, the topic is loaded again.
func (r *Registry) closeAndDelete(ctx context.Context, handle *topicHandle) error {
	if !r.startClose(handle, true) {
		return topic.ErrUnloading(handle.name)
	}
	if err := await(ctx, handle.released, handle.name); err != nil {
		return err
	}
	if handle.closeErr != nil {
		r.reload(handle)
		return errcode.Unavailable.Errorf("deleting topic %s: %v", handle.name, handle.closeErr)
	}
	return nil
}

func (r *Registry) deleteUnloaded(ctx context.Context, name names.Topic, by string) error {
	owner, lease, err := r.owner(ctx, name)
	if lease == nil {
		return cmp.Or(err, errServedBy(name, owner))
	}
	err = r.Deletions.DeleteUnloaded(ctx, name, lease.Guard, by)
	// A load that is under way would otherwise keep failing for as long as its timeout, or serve a log that is gone.
	if handle := r.handleOf(name); handle != nil {
		r.reload(handle)
	}
	return err
}

// deleteIfInactive deletes a topic and its schemas in this region only, and leaves its policies. After a failure the
// topic is loaded again, and a later round finds it.
func (r *Registry) deleteIfInactive(ctx context.Context, t *topic.Topic, now time.Time) {
	handle := r.handleOf(t.Name())
	if handle == nil || handle.topic.Load() != t || !t.CloseIfInactive(ctx, now) {
		return
	}
	if r.Deletions.DropSchemas(ctx, handle.name) != nil {
		r.reload(handle)
	} else if r.closeAndDelete(r.tasks.Context(), handle) == nil {
		r.Logger.Info("deleted a topic under policy inactiveTopicPolicies", "topic", handle.name.String())
	}
}

// reportDeleteConflict lists the conflict after conflictDelay, unless the topic has been closed by then.
func (r *Registry) reportDeleteConflict(handle *topicHandle) {
	origin := handle.topic.Load().Log().Origins.Own()[0].Origin
	r.tasks.Go(func(ctx context.Context) {
		for tasks.Sleep(ctx, conflictDelay) && !handle.is(closing) {
			if r.Deletions.Report(ctx, handle.deleteConflict, origin) == nil {
				return
			}
		}
	})
}

// deletedSinceLoad reports whether a topic has been deleted since it was loaded, by a call to another node.
func (r *Registry) deletedSinceLoad(handle *topicHandle) bool {
	handle.resolveMu.Lock()
	defer handle.resolveMu.Unlock()
	return handle.deleteConflict == nil && !handle.is(deleting) && r.Catalog.Deletes.Generations(handle.name).IsDeleted(handle.generation)
}

// endedByDelete reports whether the log of a topic that is closing can go at once, which spares saving it and loading it
// again. In any doubt it stays, for its next load to decide. That also sees to what goes with a namespace's events.
func (r *Registry) endedByDelete(ctx context.Context, handle *topicHandle) bool {
	log := handle.topic.Load().Log()
	generation, err := policy.ParseGeneration(log.Generation())
	if err != nil || handle.policyLog != nil || handle.deleteConflict != nil || !r.Catalog.Deletes.Generations(handle.name).IsDeleted(generation) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, deleteCheckTimeout)
	defer cancel()
	shouldDelete, _, err := r.Deletions.Check(ctx, handle.name, generation, log)
	return shouldDelete && err == nil
}

// checkGeneration reports whether a loaded topic may go on. If not, it reloads the topic, which acts on the delete.
// handle.resolveMu is held.
func (r *Registry) checkGeneration(handle *topicHandle) bool {
	generations := r.Catalog.Deletes.Generations(handle.name)
	switch {
	case handle.deleteConflict != nil && !r.Deletions.Outdated(handle.deleteConflict):
	case handle.deleteConflict != nil || generations.IsDeleted(handle.generation):
		if !handle.is(closing) {
			r.reload(handle)
		}
		return false
	case generations.Current != handle.generation && !generations.IsAhead(handle.generation) && handle.move(serving, adopting):
		r.tasks.Go(func(ctx context.Context) { r.adoptGeneration(ctx, handle, generations.Current) })
	}
	return true
}

// adoptGeneration moves a topic to the generation that began when a same-name topic was deleted in other regions. It
// could otherwise never be replicated to those.
func (r *Registry) adoptGeneration(ctx context.Context, handle *topicHandle, generation policy.Generation) {
	for handle.topic.Load().Log().SetGeneration(ctx, generation.String()) != nil {
		if !tasks.Sleep(ctx, maxRetryDelay) || handle.is(closing) {
			return
		}
	}
	handle.resolveMu.Lock()
	if handle.move(adopting, serving) {
		handle.generation = generation
	}
	handle.resolveMu.Unlock()
	r.resolve(handle)
}
