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

	judgeEntries, judgeBytes = 4096, 4 << 20
)

// keeping says why a deleted topic is still there.
type keeping struct {
	deletion policy.Deletion // as it was when the log was judged
	reason   string
}

// openLog opens a slot's log, and acts on any delete that it has missed.
func (r *Registry) openLog(ctx context.Context, s *slot, o storage.LogOptions) (*storage.Log, error) {
	for {
		log, err := r.openOrCreate(ctx, s, o)
		if err != nil {
			return nil, err
		}
		doomed, err := r.judge(ctx, s, log)
		if err == nil && !doomed {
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

func (r *Registry) openOrCreate(ctx context.Context, s *slot, o storage.LogOptions) (*storage.Log, error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if s.create && s.noRoom == nil {
		// A log made in a generation that is over would be taken for the deleted topic.
		if err := r.catalog.Refresh(ctx); err != nil {
			return nil, err
		}
		if err := r.settle(ctx, s.name); err != nil {
			return nil, err
		}
		o.Generation = r.catalog.Lives(s.name).Current.String()
		_, o.Create = r.catalog.Namespace(s.name.Namespace)
		if parent, index := s.name.Partition(); index >= 0 {
			if err := r.catalog.UsePartitions(ctx, parent); err != nil {
				return nil, err
			}
		}
	}
	return r.storage.OpenLog(ctx, s.name.LogName(), o)
}

// closeLog is for a log that no topic has been made of.
func (r *Registry) closeLog(s *slot, log *storage.Log) {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Close(ctx); err != nil {
		r.logger.Warn("the topic did not close cleanly", "topic", s.name.String(), "error", err)
	}
}

func (r *Registry) deleteLog(s *slot, log *storage.Log) error {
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

// judge reports whether a log is to be deleted. Nothing can append to it meanwhile, since it has no topic yet.
func (r *Registry) judge(ctx context.Context, s *slot, log *storage.Log) (doomed bool, err error) {
	if s.generation, err = policy.ParseGeneration(log.Generation()); err != nil {
		return false, err
	}
	if r.catalog.Lives(s.name).Current != s.generation {
		if err := r.catalog.Refresh(ctx); err != nil {
			return false, err
		}
	}
	if !r.catalog.Lives(s.name).Ended(s.generation) {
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
	s.kept = &keeping{deletion: deletion, reason: fmt.Sprintf(
		"topic %s was deleted in a region that had not seen all of its messages, so %s keeps it for reading only: %s", s.name, r.node.Region(), advice)}
	return false, nil
}

// seenBy returns what a delete is known to have seen. Of an archived one, which only a region that was retired or put
// back meets, that is what all of the log's peers had confirmed.
func (r *Registry) seenBy(d policy.Deletion, s *slot, log *storage.Log) policy.Deletion {
	if len(d.Seen) == 0 && r.catalog.Archived(s.name, s.generation) {
		d = policy.Deletion{Seen: map[string]uint64{}}
		for origin, mark := range log.HeldByPeers() {
			d.Seen[originKey(origin)] = mark
		}
	}
	return d
}

// holdsUnseen reads the whole log if it must: marks say nothing of messages that were not to be copied.
func holdsUnseen(ctx context.Context, log *storage.Log, d policy.Deletion) (bool, error) {
	if d.Seen[originKey(log.Origin())] >= seenWhole {
		return false, nil // it was deleted here, and the node stopped half way
	}
	_, end := log.Bounds()
	for next := log.Retained(); next < end; {
		entries, err := pastLost{log, log}.Read(ctx, next, judgeEntries, judgeBytes)
		if len(entries) == 0 {
			return false, err
		}
		for i := range entries {
			if e := &entries[i]; e.Kind == storage.Message && !seen(e, d) {
				return true, nil
			}
			next = entries[i].Index + 1
		}
	}
	return false, nil
}

func seen(e *storage.Entry, d policy.Deletion) bool {
	return replicator.Sight{Passed: d.Seen[passedKey(e.Origin)], Mark: d.Seen[originKey(e.Origin)], Regions: d.By}.Covers(e)
}

// listKept lists the conflict of a topic that is kept, unless it is gone again soon.
func (r *Registry) listKept(s *slot) {
	conflict := policy.Conflict{
		Kind: policy.Impossible, Subject: s.name.String(), Field: "delete", Reason: s.kept.reason,
		Lost: policy.Version{Value: strconv.Quote(originKey(s.topic.Load().log.Own()[0].Origin))},
		Kept: policy.Version{Region: r.node.Region()},
	}
	r.tasks.Go(func(ctx context.Context) {
		for tasks.Sleep(ctx, conflictDelay) && !r.isClosing(s) {
			err := r.catalog.NoteConflict(ctx, conflict)
			r.logger.Warn("keeping a deleted topic", "topic", s.name.String(), "reason", s.kept.reason, "listed", err == nil)
			if err == nil {
				return
			}
		}
	})
}

// outlived reports whether a topic has been deleted since it was loaded, by a call to another node.
func (r *Registry) outlived(s *slot) bool {
	s.resolving.Lock()
	defer s.resolving.Unlock()
	return s.kept == nil && !s.deleting && r.catalog.Lives(s.name).Ended(s.generation)
}

// review reports whether a loaded topic may go on. If not, it is loaded again, and so judged. s.resolving is held.
func (r *Registry) review(s *slot) bool {
	lives := r.catalog.Lives(s.name)
	switch {
	case s.kept != nil && reflect.DeepEqual(s.kept.deletion, r.catalog.Deletion(s.name)):
	case s.kept != nil || lives.Ended(s.generation):
		if !r.isClosing(s) {
			r.reload(s)
		}
		return false
	case lives.Current != s.generation && !lives.Ahead(s.generation) && !s.adopting:
		s.adopting = r.tasks.Go(func(ctx context.Context) { r.adopt(ctx, s, lives.Current) })
	}
	return true
}

// adopt moves a topic to the generation that the delete of a namesake has started, or it could never be
// replicated to that one's regions.
func (r *Registry) adopt(ctx context.Context, s *slot, generation policy.Generation) {
	for s.topic.Load().log.SetGeneration(ctx, generation.String()) != nil {
		if !tasks.Sleep(ctx, lastRetry) || r.isClosing(s) {
			return
		}
	}
	s.resolving.Lock()
	s.adopting = false
	if !s.deleting {
		s.generation = generation
	}
	s.resolving.Unlock()
	r.resolve(s)
}
