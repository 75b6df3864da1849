// Package deletion keeps deletes of topics in step between regions.
//
// A log is stored with the generation of its topic, and a delete raises that generation in the catalog, along with the
// marks of what the deleting region had seen. So a region finds out that a topic was deleted, however late. It then
// deletes its log too, unless that holds a message which the deleting region had not seen. Such a log is kept for
// consumers to read, as a [Conflict], until an admin deletes it here.
//
// A [Recorder] writes and reads those records. Closing a loaded topic is the registry's job.
package deletion

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"reflect"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

type Options struct {
	Region    string
	Catalog   *policy.Catalog
	Storage   *storage.Service
	Directory *directory.Directory
	Events    *events.Service
	Schemas   *schema.Registry
	// Unloadable reports whether a topic is known not to load until an operator acts.
	Unloadable func(names.Topic) bool
	Logger     *slog.Logger
}

// Recorder records this region's deletes, and works out what those of other regions mean here.
type Recorder struct {
	Options
	tasks *tasks.Group
}

// Start applies other regions' deletes in the background, until Close.
func Start(o Options) *Recorder {
	r := &Recorder{Options: o, tasks: tasks.NewGroup()}
	changed := make(chan struct{}, 1)
	r.tasks.OnStop(r.Catalog.Watch(func(change policy.Change) {
		if r.Catalog.Deletes.MayLeaveUnresolved(change) {
			tasks.Signal(changed)
		}
	}))
	tasks.Signal(changed)
	r.tasks.OnSignal(changed, func(ctx context.Context) {
		for _, name := range r.Catalog.Deletes.UnresolvedRemote() {
			if err := r.ApplyRemote(ctx, name); err != nil && tasks.Sleep(ctx, retryPause) {
				r.Logger.Warn("a delete in another region could not be applied, and will be tried again", "topic", name.String(), "error", err)
				tasks.Signal(changed)
			}
		}
	})
	return r
}

// Close waits for the background work.
func (r *Recorder) Close() { r.tasks.Stop() }

// forcedDeletePolicyTimeout is how long a forced delete waits for the topic's policies, whose own topic may not load.
const forcedDeletePolicyTimeout = 3 * time.Second

// seenAll is the mark that a delete gives the origin of the log that it deletes, which may still be growing.
const seenAll = math.MaxInt64

func originKey(origin storage.Origin) string {
	return fmt.Sprintf("%s/%016x", origin.Region, origin.Incarnation)
}

// gapEndKey is the key, in a delete's seen marks, for the end of an origin's last gap. Below that, a mark does not show
// that a message was seen.
func gapEndKey(origin storage.Origin) string { return originKey(origin) + "/passed" }

// Record comes before the delete of a log. By is the caller's role.
func (r *Recorder) Record(ctx context.Context, name names.Topic, generation policy.Generation, log storage.DeletedLogInfo, force bool, by string) error {
	if err := r.Directory.Refresh(ctx); err != nil {
		return err
	}
	switch ended := r.Catalog.Deletes.Generations(name).IsDeleted(generation); {
	case ended && force:
		// Clients that a forced delete threw out may have written this log while it went on. Peers
		// are not to keep their copies of that.
		return r.Catalog.Deletes.AddSeenMark(ctx, name, originKey(log.Origin), seenAll)
	case ended, r.Catalog.Partitions.Count(name) > 0:
		return nil // the name belongs to another topic by now
	}
	seen := map[string]uint64{}
	for origin, mark := range log.Marks.All() {
		seen[originKey(origin)] = mark
	}
	for origin, passed := range log.GapEnds.All() {
		seen[gapEndKey(origin)] = passed
	}
	seen[originKey(log.Origin)] = seenAll
	return r.recordDelete(ctx, name, r.peersOf(name, r.Events.Cached(name)), seen, force, by)
}

// recordDelete records a topic's delete in the catalog, and removes its policies and schemas. It leaves the log alone.
func (r *Recorder) recordDelete(ctx context.Context, name names.Topic, peers []string, seen map[string]uint64, force bool, by string) error {
	// With peers, the new generation leaves the policies and schemas behind.
	if _, index := name.Partition(); len(peers) == 0 && index < 0 {
		own, current, err := r.policiesToDelete(ctx, name, force)
		if err == nil && len(own.Global) > 0 {
			err = r.Catalog.Deletes.TrackTopic(ctx, name)
		}
		if err == nil && current {
			err = r.Events.Clear(ctx, name, by)
		}
		if err == nil {
			err = r.DropSchemas(ctx, name)
		}
		if err != nil {
			return err
		}
		// Policies that cannot be cleared are left behind by a new generation, which concerns this region alone.
		if !current {
			peers = []string{r.Region}
		}
	}
	return r.Catalog.Deletes.DeleteTopic(ctx, name, peers, seen)
}

// DropSchemas is for a topic that is deleted in this region alone. A partition has none of its own.
func (r *Recorder) DropSchemas(ctx context.Context, name names.Topic) error {
	if _, index := name.Partition(); index >= 0 || !name.Persistent {
		return nil
	}
	return r.Schemas.Drop(ctx, name)
}

// DeletePartitioned removes what is left of a partitioned topic after its partitions, here and in its peers.
func (r *Recorder) DeletePartitioned(ctx context.Context, name names.Topic, peers []string, force bool, by string) error {
	if err := r.recordDelete(ctx, name, peers, nil, force, by); err != nil {
		return errcode.Unavailable.Errorf("deleting topic %s: %v", name, err)
	}
	return nil
}

// Peers returns the regions that a topic is copied to, and that deleting it here concerns. Any node can tell.
func (r *Recorder) Peers(ctx context.Context, name names.Topic, force bool) ([]string, error) {
	own, _, err := r.policiesToDelete(ctx, name, force)
	if err != nil {
		return nil, errcode.Unavailable.Errorf("%v", err)
	}
	return r.peersOf(name, own), nil
}

func (r *Recorder) peersOf(name names.Topic, own events.TopicPolicies) []string {
	return r.Catalog.Namespaces.PeersOf(name.Namespace, own.Policies().TopicReplication, r.Region)
}

// policiesToDelete returns a topic's own policies. A forced delete makes do with what this node knows of them.
func (r *Recorder) policiesToDelete(ctx context.Context, name names.Topic, force bool) (own events.TopicPolicies, current bool, err error) {
	reading := ctx
	if force {
		var cancel context.CancelFunc
		reading, cancel = context.WithTimeout(ctx, forcedDeletePolicyTimeout)
		defer cancel()
	}
	if force && r.Unloadable(events.TopicOf(name.Namespace)) {
		err = errors.New("the topic that holds them does not load")
	} else {
		own, err = r.Events.Read(reading, name)
	}
	if err == nil || !force {
		return own, true, err
	}
	r.Logger.Warn("deleting a topic whose policies cannot be read", "topic", name.String(), "error", err)
	return r.Events.Cached(name), false, ctx.Err()
}

// DeleteUnloaded deletes a topic that does not load, by its metadata alone. The marks that peers are told may be
// behind, in which case they keep their copies and list a conflict.
func (r *Recorder) DeleteUnloaded(ctx context.Context, name names.Topic, owner cluster.Guard, by string) error {
	err := r.Storage.DeleteLog(ctx, name.LogName(), owner, func(log storage.DeletedLogInfo) error {
		generation, err := policy.ParseGeneration(log.Generation)
		if err != nil {
			return err
		}
		if !events.IsTopic(name) {
			return r.Record(ctx, name, generation, log, true, by)
		}
		if err := r.Directory.Refresh(ctx); err != nil {
			return err
		}
		if !r.Catalog.Deletes.Generations(name).IsDeleted(generation) {
			return ErrEventsStay(name)
		}
		return r.Events.Withdraw(ctx, name.Namespace, owner)
	})
	switch {
	case errors.Is(err, storage.ErrNoLog):
		return errcode.NotFound.Errorf("topic %s does not exist", name)
	case err != nil && errcode.Of(err) != errcode.NotAllowed:
		return errcode.Unavailable.Errorf("deleting topic %s: %v", name, err)
	}
	return err
}

func ErrEventsStay(name names.Topic) error {
	return errcode.NotAllowed.Errorf("%s holds the topic policies of its namespace, and is deleted only with that", name)
}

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
		for origin, mark := range log.Replication.HeldByPeers().All() {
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
		for _, e := range entries {
			seen := replicator.SeenRange{Passed: d.Seen[gapEndKey(e.Origin)], Mark: d.Seen[originKey(e.Origin)], Regions: d.By}
			if e.Kind == storage.Message && !seen.Covers(&e) {
				return true, nil
			}
			next = e.Index + 1
		}
	}
	return false, nil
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

// ApplyRemote makes that choice for one name. It also runs before a log is created, since the new log would
// otherwise pass for a same-name topic that existed at the delete.
func (r *Recorder) ApplyRemote(ctx context.Context, name names.Topic) error {
	ctx, cancel := context.WithTimeout(ctx, applyTimeout)
	defer cancel()
	name, _ = name.Partition()
	return r.Catalog.Deletes.ResolveRemote(ctx, name, func() (bool, error) { return r.Storage.HasLog(ctx, name.LogName()) })
}
