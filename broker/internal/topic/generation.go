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

// deleteConflict says why a deleted topic is still there.
type deleteConflict struct {
	deletion policy.Deletion // as it was when the log was judged
	reason   string
}

// openLog opens a slot's log, and acts on any delete that it has missed.
func (r *Registry) openLog(ctx context.Context, s *topicHandle, o storage.LogOptions) (*storage.Log, error) {
	for {
		log, err := r.openOrCreate(ctx, s, o)
		if err != nil {
			return nil, err
		}
		shouldDelete, err := r.checkDeleted(ctx, s, log)
		if err == nil && !shouldDelete {
			return log, nil
		}
		if err != nil {
			r.closeLog(s, log)
			return nil, err
		}
		if err := r.deleteLog(s, log); err != nil {
			return nil, err
		}
	}
}

func (r *Registry) openOrCreate(ctx context.Context, s *topicHandle, o storage.LogOptions) (*storage.Log, error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if s.create && s.createErr == nil {
		// A log made in a generation that is over would be taken for the deleted topic.
		if err := r.catalog.Refresh(ctx); err != nil {
			return nil, err
		}
		if err := r.applyRemoteDelete(ctx, s.name); err != nil {
			return nil, err
		}
		o.Generation = r.catalog.Generations(s.name).Current.String()
		_, o.Create = r.catalog.Namespace(s.name.Namespace)
		if parent, index := s.name.Partition(); index >= 0 {
			if err := r.catalog.RecordPartitionsUsed(ctx, parent); err != nil {
				return nil, err
			}
		}
	}
	return r.storage.OpenLog(ctx, s.name.LogName(), o)
}

// closeLog is for a log that no topic has been made of.
func (r *Registry) closeLog(s *topicHandle, log *storage.Log) {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Close(ctx); err != nil {
		r.logger.Warn("the topic did not close cleanly", "topic", s.name.String(), "error", err)
	}
}

func (r *Registry) deleteLog(s *topicHandle, log *storage.Log) error {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Delete(ctx); err != nil {
		return err
	}
	r.logger.Info("deleted this region's copy of a deleted topic", "topic", s.name.String())
	if events.IsTopic(s.name) {
		return r.events.Withdraw(ctx, s.name.Namespace, s.lease.Guard)
	}
	return nil
}

// checkDeleted reports whether a log is to be deleted. Nothing can append to it meanwhile, since it has no topic yet.
func (r *Registry) checkDeleted(ctx context.Context, s *topicHandle, log *storage.Log) (shouldDelete bool, err error) {
	s.generation, err = policy.ParseGeneration(log.Generation())
	if err != nil {
		return false, err
	}
	if r.catalog.Generations(s.name).Current != s.generation {
		if err := r.catalog.Refresh(ctx); err != nil {
			return false, err
		}
	}
	if !r.catalog.Generations(s.name).IsDeleted(s.generation) {
		return false, nil
	}
	if events.IsTopic(s.name) {
		return true, nil
	}
	deletion := r.catalog.Deletion(s.name)
	unseen, err := holdsUnseen(ctx, log, r.seenBy(deletion, s, log))
	if err != nil || !unseen {
		return err == nil, err
	}
	advice := "consume what you need, and then delete it there"
	if _, exists := r.catalog.Namespace(s.name.Namespace); !exists {
		advice = "create its namespace again through another region, " + advice
	}
	s.deleteConflict = &deleteConflict{deletion: deletion, reason: fmt.Sprintf(
		"topic %s was deleted in a region that had not seen all of its messages, so %s keeps it for reading only: %s", s.name, r.node.Region(), advice)}
	return false, nil
}

// seenBy returns what a delete is known to have seen. Of an archived one, which only a region that was retired or put
// back meets, that is what all of the log's peers had confirmed.
func (r *Registry) seenBy(d policy.Deletion, s *topicHandle, log *storage.Log) policy.Deletion {
	if len(d.Seen) == 0 && r.catalog.DeleteArchived(s.name, s.generation) {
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

// reportDeleteConflict lists the conflict of a topic that is kept, unless it is gone again soon.
func (r *Registry) reportDeleteConflict(s *topicHandle) {
	conflict := policy.Conflict{
		Kind: policy.Impossible, Subject: s.name.String(), Field: "delete", Reason: s.deleteConflict.reason,
		Lost: policy.ConflictValue{Value: strconv.Quote(originKey(s.topic.Load().log.Own()[0].Origin))},
		Kept: policy.ConflictValue{Region: r.node.Region()},
	}
	r.tasks.Go(func(ctx context.Context) {
		for tasks.Sleep(ctx, conflictDelay) && !r.isClosing(s) {
			err := r.catalog.RecordConflict(ctx, conflict)
			r.logger.Warn("keeping a deleted topic", "topic", s.name.String(), "reason", s.deleteConflict.reason, "listed", err == nil)
			if err == nil {
				return
			}
		}
	})
}

// deletedSinceLoad reports whether a topic has been deleted since it was loaded, by a call to another node.
func (r *Registry) deletedSinceLoad(s *topicHandle) bool {
	s.resolveMu.Lock()
	defer s.resolveMu.Unlock()
	return s.deleteConflict == nil && !s.deleting && r.catalog.Generations(s.name).IsDeleted(s.generation)
}

// checkGeneration reports whether a loaded topic may go on. If not, it is loaded again, and so judged. s.resolving is held.
func (r *Registry) checkGeneration(s *topicHandle) bool {
	generations := r.catalog.Generations(s.name)
	switch {
	case s.deleteConflict != nil && reflect.DeepEqual(s.deleteConflict.deletion, r.catalog.Deletion(s.name)):
	case s.deleteConflict != nil || generations.IsDeleted(s.generation):
		if !r.isClosing(s) {
			r.reload(s)
		}
		return false
	case generations.Current != s.generation && !generations.IsAhead(s.generation) && !s.adopting:
		s.adopting = r.tasks.Go(func(ctx context.Context) { r.adoptGeneration(ctx, s, generations.Current) })
	}
	return true
}

// adoptGeneration moves a topic to the generation that the delete of a namesake has started, or it could never be
// replicated to that one's regions.
func (r *Registry) adoptGeneration(ctx context.Context, s *topicHandle, generation policy.Generation) {
	for s.topic.Load().log.SetGeneration(ctx, generation.String()) != nil {
		if !tasks.Sleep(ctx, maxRetryDelay) || r.isClosing(s) {
			return
		}
	}
	s.resolveMu.Lock()
	s.adopting = false
	if !s.deleting {
		s.generation = generation
	}
	s.resolveMu.Unlock()
	r.resolve(s)
}
