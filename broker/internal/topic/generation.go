package topic

import (
	"context"
	"fmt"
	"reflect"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// A log is stored with the generation of its topic, so a region finds out from the catalog that a topic was
// deleted, however late. It then deletes its log too, unless that holds a message which the deleting region
// had not seen. Such a log is kept for consumers to read, until an admin deletes it here.

const (
	// conflictDelay lets the rest of the catalog's changes arrive: a namespace's delete may overtake the
	// marks of its topics.
	conflictDelay = 3 * time.Second

	deleteScanEntries, deleteScanBytes = 4096, 4 << 20
)

// deleteConflict says why a topic that was deleted in another region is kept here.
type deleteConflict struct {
	deletion policy.Deletion // as it was when checkDeleted ran
	reason   string
}

// openLog opens a handle's log, and acts on any delete that it has missed.
func (r *Registry) openLog(ctx context.Context, handle *topicHandle, o storage.LogOptions) (*storage.Log, error) {
	for {
		log, err := r.openOrCreate(ctx, handle, o)
		if err != nil {
			return nil, err
		}
		shouldDelete, err := r.checkDeleted(ctx, handle, log)
		if err == nil && !shouldDelete {
			return log, nil
		}
		if err != nil {
			r.closeLog(handle, log)
			return nil, err
		}
		if err := r.deleteLog(handle, log); err != nil {
			return nil, err
		}
	}
}

func (r *Registry) openOrCreate(ctx context.Context, handle *topicHandle, o storage.LogOptions) (*storage.Log, error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if handle.create && handle.createErr == nil {
		// A log made in a generation that is over would be taken for the deleted topic.
		if err := r.catalog.Refresh(ctx); err != nil {
			return nil, err
		}
		if err := r.applyRemoteDelete(ctx, handle.name); err != nil {
			return nil, err
		}
		o.Generation = r.catalog.Deletes.Generations(handle.name).Current.String()
		_, o.Create = r.catalog.Namespaces.Get(handle.name.Namespace)
		if parent, index := handle.name.Partition(); index >= 0 {
			if err := r.catalog.Partitions.RecordUsed(ctx, parent); err != nil {
				return nil, err
			}
		}
	}
	return r.storage.OpenLog(ctx, handle.name.LogName(), o)
}

// closeLog is for a log that no topic has been made of.
func (r *Registry) closeLog(handle *topicHandle, log *storage.Log) {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Close(ctx); err != nil {
		r.logger.Warn("the topic did not close cleanly", "topic", handle.name.String(), "error", err)
	}
}

func (r *Registry) deleteLog(handle *topicHandle, log *storage.Log) error {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Delete(ctx); err != nil {
		return err
	}
	r.logger.Info("deleted this region's copy of a deleted topic", "topic", handle.name.String())
	if events.IsTopic(handle.name) {
		return r.events.Withdraw(ctx, handle.name.Namespace, handle.lease.Guard)
	}
	return nil
}

// checkDeleted reports whether a log is to be deleted. Nothing can append to it meanwhile, since it has no topic yet.
func (r *Registry) checkDeleted(ctx context.Context, handle *topicHandle, log *storage.Log) (shouldDelete bool, err error) {
	handle.generation, err = policy.ParseGeneration(log.Generation())
	if err != nil {
		return false, err
	}
	if r.catalog.Deletes.Generations(handle.name).Current != handle.generation {
		if err := r.catalog.Refresh(ctx); err != nil {
			return false, err
		}
	}
	if !r.catalog.Deletes.Generations(handle.name).IsDeleted(handle.generation) {
		return false, nil
	}
	if events.IsTopic(handle.name) {
		return true, nil
	}
	deletion := r.catalog.Deletes.Latest(handle.name)
	unseen, err := holdsUnseen(ctx, log, r.seenBy(deletion, handle, log))
	if err != nil || !unseen {
		return err == nil, err
	}
	advice := "consume what you need, and then delete it there"
	if _, exists := r.catalog.Namespaces.Get(handle.name.Namespace); !exists {
		advice = "create its namespace again through another region, " + advice
	}
	handle.deleteConflict = &deleteConflict{deletion: deletion, reason: fmt.Sprintf(
		"topic %s was deleted in a region that had not seen all of its messages, so %s keeps it for reading only: %s", handle.name, r.node.Region(), advice)}
	return false, nil
}

// seenBy returns what a delete is known to have seen. Of an archived one, which only a region that was retired or put
// back meets, that is what all of the log's peers had confirmed.
func (r *Registry) seenBy(d policy.Deletion, handle *topicHandle, log *storage.Log) policy.Deletion {
	if len(d.Seen) == 0 && r.catalog.Tombstones.IsArchived(handle.name, handle.generation) {
		d = policy.Deletion{Seen: map[string]uint64{}}
		for origin, mark := range log.HeldByPeers() {
			d.Seen[originKey(origin)] = mark
		}
	}
	return d
}

// holdsUnseen reads the whole log if it must: marks say nothing of messages that were not to be copied.
func holdsUnseen(ctx context.Context, log *storage.Log, d policy.Deletion) (bool, error) {
	if d.Seen[originKey(log.Origin())] >= seenAll {
		return false, nil // it was deleted here, and the node stopped half way
	}
	_, end := log.Bounds()
	for next := log.Retained(); next < end; {
		entries, err := skipLostReader{log, log}.Read(ctx, next, deleteScanEntries, deleteScanBytes)
		if len(entries) == 0 {
			return false, err
		}
		for i := range entries {
			if e := &entries[i]; e.Kind == storage.Message && !seenByDelete(e, d) {
				return true, nil
			}
			next = entries[i].Index + 1
		}
	}
	return false, nil
}

func seenByDelete(e *storage.Entry, d policy.Deletion) bool {
	return replicator.SeenRange{Passed: d.Seen[gapEndKey(e.Origin)], Mark: d.Seen[originKey(e.Origin)], Regions: d.By}.Covers(e)
}

// reportDeleteConflict records the conflict in the catalog after conflictDelay, unless the topic has been closed by
// then.
func (r *Registry) reportDeleteConflict(handle *topicHandle) {
	conflict := policy.Conflict{
		Kind: policy.Impossible, Subject: handle.name.String(), Field: "delete", Reason: handle.deleteConflict.reason,
		Lost: policy.ConflictValue{Value: strconv.Quote(originKey(handle.topic.Load().log.Own()[0].Origin))},
		Kept: policy.ConflictValue{Region: r.node.Region()},
	}
	r.tasks.Go(func(ctx context.Context) {
		for tasks.Sleep(ctx, conflictDelay) && !r.isClosing(handle) {
			err := r.catalog.Conflicts.Record(ctx, conflict)
			r.logger.Warn("keeping a deleted topic", "topic", handle.name.String(), "reason", handle.deleteConflict.reason, "listed", err == nil)
			if err == nil {
				return
			}
		}
	})
}

// deletedSinceLoad reports whether a topic has been deleted since it was loaded, by a call to another node.
func (r *Registry) deletedSinceLoad(handle *topicHandle) bool {
	handle.resolveMu.Lock()
	defer handle.resolveMu.Unlock()
	return handle.deleteConflict == nil && !handle.deleting && r.catalog.Deletes.Generations(handle.name).IsDeleted(handle.generation)
}

// checkGeneration reports whether a loaded topic may go on. If not, it reloads the topic, which runs checkDeleted.
// handle.resolveMu is held.
func (r *Registry) checkGeneration(handle *topicHandle) bool {
	generations := r.catalog.Deletes.Generations(handle.name)
	switch {
	case handle.deleteConflict != nil && reflect.DeepEqual(handle.deleteConflict.deletion, r.catalog.Deletes.Latest(handle.name)):
	case handle.deleteConflict != nil || generations.IsDeleted(handle.generation):
		if !r.isClosing(handle) {
			r.reload(handle)
		}
		return false
	case generations.Current != handle.generation && !generations.IsAhead(handle.generation) && !handle.adopting:
		handle.adopting = r.tasks.Go(func(ctx context.Context) { r.adoptGeneration(ctx, handle, generations.Current) })
	}
	return true
}

// adoptGeneration moves a topic to the generation that began when a same-name topic was deleted in other regions. It
// could otherwise never be replicated to those.
func (r *Registry) adoptGeneration(ctx context.Context, handle *topicHandle, generation policy.Generation) {
	for handle.topic.Load().log.SetGeneration(ctx, generation.String()) != nil {
		if !tasks.Sleep(ctx, maxRetryDelay) || r.isClosing(handle) {
			return
		}
	}
	handle.resolveMu.Lock()
	handle.adopting = false
	if !handle.deleting {
		handle.generation = generation
	}
	handle.resolveMu.Unlock()
	r.resolve(handle)
}
