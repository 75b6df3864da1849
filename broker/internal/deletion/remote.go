package deletion

import (
	"context"
	"fmt"
	"reflect"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// applyTimeout bounds the work on one delete, and retryPause follows a failure.
	applyTimeout, retryPause = 30 * time.Second, 5 * time.Second

	deleteScanEntries, deleteScanBytes = 4096, 4 << 20
)

// Conflict says why a topic that was deleted in another region is kept here.
type Conflict struct {
	Reason   string
	topic    names.Topic
	deletion policy.Deletion // as it was when Check ran
}

// Check reports whether a log, to which nothing is being appended, is to be deleted. If it is to be kept in spite of a
// delete, it returns the conflict.
func (r *Recorder) Check(ctx context.Context, name names.Topic, generation policy.Generation, log *storage.Log) (shouldDelete bool, _ *Conflict, err error) {
	if r.Catalog.Deletes.Generations(name).Current != generation {
		if err := r.Catalog.Refresh(ctx); err != nil {
			return false, nil, err
		}
	}
	if deleted := r.Catalog.Deletes.Generations(name).IsDeleted(generation); !deleted || events.IsTopic(name) {
		return deleted, nil, nil
	}
	deletion := r.Catalog.Deletes.Latest(name)
	seen := deletion
	// Only a region that was retired or put back meets an archived delete. That is known to have seen what all of the
	// log's peers had confirmed.
	if len(seen.Seen) == 0 && r.Catalog.Tombstones.IsArchived(name, generation) {
		seen = policy.Deletion{Seen: map[string]uint64{}}
		for origin, mark := range log.Replication.HeldByPeers() {
			seen.Seen[originKey(origin)] = mark
		}
	}
	unseen, err := holdsUnseen(ctx, log, seen)
	if err != nil || !unseen {
		return err == nil, nil, err
	}
	advice := "consume what you need, and then delete it there"
	if _, exists := r.Catalog.Namespaces.Get(name.Namespace); !exists {
		advice = "create its namespace again through another region, " + advice
	}
	reason := fmt.Sprintf("topic %s was deleted in a region that had not seen all of its messages, so %s keeps it for reading only: %s", name, r.Region, advice)
	return false, &Conflict{Reason: reason, topic: name, deletion: deletion}, nil
}

// holdsUnseen reads the whole log if it must: marks say nothing of messages that were not to be copied.
func holdsUnseen(ctx context.Context, log *storage.Log, d policy.Deletion) (bool, error) {
	if d.Seen[originKey(log.Origin())] >= seenAll {
		return false, nil // it was deleted here, and the node stopped half way
	}
	_, end := log.Bounds()
	for next := log.Trimmer.Retained(); next < end; {
		entries, err := topic.ReadSkippingLost(ctx, log, next, deleteScanEntries, deleteScanBytes)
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

// Outdated reports whether more is known of the delete than when the conflict was found, so that Check must run again.
func (r *Recorder) Outdated(c *Conflict) bool {
	return !reflect.DeepEqual(c.deletion, r.Catalog.Deletes.Latest(c.topic))
}

// Report lists a conflict in the catalog, under the first origin of the log that is kept.
func (r *Recorder) Report(ctx context.Context, c *Conflict, origin storage.Origin) error {
	err := r.Catalog.Conflicts.Record(ctx, policy.Conflict{
		Kind: policy.Impossible, Subject: c.topic.String(), Field: "delete", Reason: c.Reason,
		Lost: policy.ConflictValue{Value: strconv.Quote(originKey(origin))}, Kept: policy.ConflictValue{Region: r.Region},
	})
	r.Logger.Warn("keeping a deleted topic", "topic", c.topic.String(), "reason", c.Reason, "listed", err == nil)
	return err
}

// A delete does not affect the regions outside the topic's replication list, but its grants and global policies have
// reached them too. Such a region keeps those if it has a topic of the same name, and otherwise clears them. Only the
// region itself knows which is the case.

// watchRemoteDeletes applies such deletes in the background, until stop is called.
func (r *Recorder) watchRemoteDeletes() (stop func()) {
	changed := make(chan struct{}, 1)
	wake := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	stop = r.Catalog.Watch(func(policy.Change) { wake() })
	wake()
	r.tasks.Go(func(ctx context.Context) {
		for {
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
			for _, name := range r.Catalog.Deletes.UnresolvedRemote() {
				if err := r.ApplyRemote(ctx, name); err != nil && tasks.Sleep(ctx, retryPause) {
					r.Logger.Warn("a delete in another region could not be applied, and will be tried again", "topic", name.String(), "error", err)
					wake()
				}
			}
		}
	})
	return stop
}

// ApplyRemote makes that choice for one name. It also runs before a log is created, since the new log would
// otherwise pass for a same-name topic that existed at the delete.
func (r *Recorder) ApplyRemote(ctx context.Context, name names.Topic) error {
	ctx, cancel := context.WithTimeout(ctx, applyTimeout)
	defer cancel()
	name, _ = name.Partition()
	return r.Catalog.Deletes.ResolveRemote(ctx, name, func() (bool, error) { return r.Storage.HasLog(ctx, name.LogName()) })
}
