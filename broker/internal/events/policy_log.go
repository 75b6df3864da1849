package events

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	readEntries = 256
	readBytes   = 4 << 20

	minRetryDelay = 20 * time.Millisecond
	maxRetryDelay = 2 * time.Second
)

var errClosed = errors.New("the namespace's events are moving to another node")

// Policies are those of an events topic, which inherits none: its events stay for 90 days.
func Policies() policy.Policies {
	return policy.Policies{Retention: &policy.Retention{Minutes: 90 * 24 * 60, Megabytes: -1}}
}

// PolicyLog is a namespace's events and their merged state, on the node that owns them. An idle one has
// no goroutine.
type PolicyLog struct {
	namespace names.Namespace
	log       *storage.Log
	catalog   *policy.Catalog
	logger    *slog.Logger
	clock     *hlc.Clock
	tasks     *tasks.Group
	// awaitOrigin is called before appending an entry that is replicated, and returns once the log may number it.
	awaitOrigin func(context.Context) error
	// notified counts the calls of Notify that syncLoop has yet to finish with. It runs while there are any.
	notified atomic.Int64

	// logLock is held to read or write the log, and guards the fields down to mu.
	logLock chan struct{}
	next    int64 // the first entry that has not been merged
	// missing are those before it that have no sound copy.
	missing              []indexRange
	changesSinceSnapshot int
	firstChangeAt        time.Time
	snapshotPeers        []string
	anyGlobal            bool
	pendingConflicts     []policy.Conflict
	pruned               time.Time

	mu       sync.Mutex
	topics   map[string]versioned
	revision stateRevision
	changed  tasks.Broadcast // of the revision
	peers    []string
	// incomplete says that some are missing.
	incomplete bool
}

type versioned struct {
	topicSets
	version uint64
}

// stateRevision says how much of a policy log's state a follower has.
type stateRevision struct {
	// Epoch is a random number, drawn whenever a policy log is opened or pruned. Version counts the changes within it.
	Epoch   uint64 `json:"Spell"`
	Version uint64
}

// OpenPolicyLog replays a namespace's events from the last snapshot. The log's retention must not be
// set before it returns. awaitOrigin returns once the log may number entries.
func OpenPolicyLog(ctx context.Context, namespace names.Namespace, log *storage.Log, awaitOrigin func(context.Context) error,
	catalog *policy.Catalog, logger *slog.Logger,
) (*PolicyLog, error) {
	snapshot, err := lastSnapshot(ctx, log)
	if err != nil {
		return nil, err
	}
	log.Trimmer.Hold(snapshotHold, snapshot.From)
	pl := &PolicyLog{
		namespace: namespace, log: log, catalog: catalog, logger: logger, clock: hlc.New(log.Origin().Region, time.Now),
		awaitOrigin: awaitOrigin, logLock: make(chan struct{}, 1), next: snapshot.From, snapshotPeers: snapshot.Peers,
		topics: map[string]versioned{}, revision: stateRevision{Epoch: rand.Uint64() | 1},
	}
	if err := pl.catchUp(ctx); err != nil {
		return nil, err
	}
	pl.tasks = tasks.NewGroup()
	return pl, nil
}

// Close ends the calls under way. It leaves the log open.
func (pl *PolicyLog) Close() { pl.tasks.Stop() }

// topic is the inverse of Key.
func (pl *PolicyLog) topic(key string) names.Topic {
	local, nonPersistent := strings.CutPrefix(key, nonPersistentKey)
	return names.Topic{Persistent: !nonPersistent, Namespace: pl.namespace, Local: local}
}

// SetPeers names the regions that the log is copied to, so that a new one is sent the merged state.
func (pl *PolicyLog) SetPeers(peers []string) {
	pl.mu.Lock()
	same := slices.Equal(pl.peers, peers)
	pl.peers = peers
	pl.mu.Unlock()
	if !same {
		pl.Notify()
	}
}

// Notify says that the log may have grown. It does not block.
func (pl *PolicyLog) Notify() {
	if pl.notified.Add(1) == 1 {
		pl.tasks.Go(pl.syncLoop)
	}
}

func (pl *PolicyLog) syncLoop(ctx context.Context) {
	for calls := pl.notified.Load(); calls > 0; calls = pl.notified.Add(-calls) {
		pauses := tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay}
		for err := pl.withLogLock(ctx, pl.syncOnce); err != nil; err = pl.withLogLock(ctx, pl.syncOnce) {
			if !pauses.Wait(ctx) {
				return
			}
			pl.logger.Warn("topic policies are not up to date", "error", err)
		}
	}
}

func (pl *PolicyLog) syncOnce(ctx context.Context) error {
	if err := pl.catchUp(ctx); err != nil {
		return err
	}
	// Record conflicts before the snapshot, since no replay after it would find them again.
	for ; len(pl.pendingConflicts) > 0; pl.pendingConflicts = pl.pendingConflicts[1:] {
		if err := pl.catalog.Conflicts.Record(ctx, pl.pendingConflicts[0]); err != nil {
			return err
		}
	}
	return pl.snapshotIfDue(ctx)
}

// withLogLock runs work under logLock, on a goroutine of the policy log. A caller that gives up does not interrupt work
// that has begun, so the next holder either finds its event in the log or knows that it never will.
func (pl *PolicyLog) withLogLock(ctx context.Context, work func(context.Context) error) error {
	if !tasks.Send(ctx, pl.logLock, struct{}{}) {
		return fmt.Errorf("waiting for other changes to topic policies: %w", ctx.Err())
	}
	outcome := make(chan error, 1)
	if !pl.tasks.Go(func(ctx context.Context) { outcome <- work(ctx); <-pl.logLock }) {
		<-pl.logLock
		return errClosed
	}
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return fmt.Errorf("writing to %s: %w", TopicOf(pl.namespace), ctx.Err())
	}
}

// write returns once a change's event is durable and merged.
func (pl *PolicyLog) write(ctx context.Context, r writeRequest) error {
	// The event must have the generation that the caller's node saw.
	if err := pl.catalog.Refresh(ctx); err != nil {
		return err
	}
	return pl.withLogLock(ctx, func(ctx context.Context) error {
		if err := pl.catchUp(ctx); err != nil {
			return err
		}
		generations := pl.catalog.Deletes.Generations(r.Topic)
		pl.clock.Observe(generations.Cleared)
		e, needed := eventFor(r, pl.setsOf(Key(r.Topic)), generations, pl.clock.Now())
		if !needed {
			return nil
		}
		if err := pl.append(ctx, e.entry(r.Topic, pl.next, time.Now().UnixMilli())); err != nil {
			return err
		}
		return pl.catchUp(ctx)
	})
}

func (pl *PolicyLog) append(ctx context.Context, entries ...storage.Entry) error {
	if slices.ContainsFunc(entries, func(e storage.Entry) bool { return !e.Local }) {
		if err := pl.awaitOrigin(ctx); err != nil {
			return fmt.Errorf("writing to %s: %w", TopicOf(pl.namespace), err)
		}
	}
	if err := pl.log.NewAppender().AppendAndWait(ctx, entries...); ctx.Err() != nil {
		return errClosed
	} else if err != nil {
		return fmt.Errorf("writing to %s: %w", TopicOf(pl.namespace), err)
	}
	return nil
}

func (pl *PolicyLog) applyEntry(e *storage.Entry) error {
	copied := !pl.log.Origins.StartedHere(e)
	sets, err := setsIn(e)
	switch {
	case err != nil && !copied:
		return fmt.Errorf("entry %d: %w", e.Index, err)
	case err != nil:
		// Upgrading one region must not stop another from serving. Its next snapshot says the same again.
		pl.logger.Error("passing over a topic policy event", "from", e.Origin.Region, "error", err)
		sets = nil
	}
	changed := false
	for _, s := range sets {
		if s.Global || !copied {
			changed = pl.merge(s) || changed
		}
	}
	if changed && (copied || e.Kind == storage.Message) {
		pl.changesSinceSnapshot++
		if pl.changesSinceSnapshot == 1 {
			pl.firstChangeAt = time.UnixMilli(e.Time)
		}
	}
	pl.next = max(pl.next, e.Index+1)
	return nil
}

func (pl *PolicyLog) merge(s policySet) (changed bool) {
	pl.clock.Observe(s.Hides)
	for _, f := range s.Fields {
		pl.clock.Observe(f.Stamp)
	}
	pl.anyGlobal = pl.anyGlobal || s.Global
	merged, changed, overrides := pl.setsOf(s.Topic).with(s)
	for _, o := range overrides {
		pl.pendingConflicts = append(pl.pendingConflicts, conflictOf(pl.topic(s.Topic), o))
	}

	pl.mu.Lock()
	defer pl.mu.Unlock()
	version := pl.topics[s.Topic].version
	if changed {
		pl.bumpRevision()
		version = pl.revision.Version
	}
	pl.topics[s.Topic] = versioned{topicSets: merged, version: version}
	return changed
}

func conflictOf(topic names.Topic, o override) policy.Conflict {
	version := func(f policyField) policy.ConflictValue {
		return policy.ConflictValue{
			Value: cmp.Or(string(f.Value), "null"), Region: f.Stamp.Region,
			Time: time.UnixMilli(f.Stamp.Millis).UTC(),
		}
	}
	return policy.Conflict{
		Kind: policy.Overridden, Subject: topic.String(), Field: o.name, Lost: version(o.lost), Kept: version(o.kept),
		Reason: fmt.Sprintf("%s changed this global policy before hearing that %s had: the later change holds", o.kept.Stamp.Region, o.lost.Stamp.Region),
	}
}

func (pl *PolicyLog) setsOf(topic string) topicSets {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	return pl.topics[topic].topicSets
}

// update has the topics that have changed since a revision, or all of them if that was of another epoch.
type update struct {
	Cursor stateRevision
	Topics map[string]topicSets
	Past   ChangeHistory `json:",omitzero"`
	// Incomplete says that some events have no sound copy.
	Incomplete bool `json:",omitempty"`
}

// updatesSince waits up to wait for a change, and then returns an update, which may be empty.
func (pl *PolicyLog) updatesSince(ctx context.Context, known stateRevision, wait time.Duration) (update, error) {
	pl.mu.Lock()
	quiet, changed := known == pl.revision, pl.changed.Next()
	pl.mu.Unlock()
	if quiet && wait > 0 {
		select {
		case <-changed:
		case <-time.After(wait):
		case <-pl.tasks.Context().Done():
			return update{}, errClosed
		case <-ctx.Done():
			return update{}, ctx.Err()
		}
	}

	pl.mu.Lock()
	defer pl.mu.Unlock()
	n := update{Cursor: pl.revision, Topics: map[string]topicSets{}, Incomplete: pl.incomplete}
	if known == pl.revision {
		return n, nil
	}
	for name, t := range pl.topics {
		if known.Epoch != pl.revision.Epoch || t.version > known.Version {
			n.Topics[name] = t.topicSets
		}
	}
	return n, nil
}

// Events merge in any order. So a policy log goes on past those that have no sound copy, and merges them if they come back.

// indexRange is a run of a log's entries. End is exclusive.
type indexRange struct{ first, end int64 }

// catchUp merges the entries that are in the log by now.
func (pl *PolicyLog) catchUp(ctx context.Context) error {
	_, end := pl.log.Bounds()
	var missing []indexRange
	for _, r := range append(slices.Clip(pl.missing), indexRange{pl.next, end}) {
		lost, err := scan(ctx, pl.log, r, false, pl.applyEntry)
		if err != nil {
			return fmt.Errorf("reading %s: %w", TopicOf(pl.namespace), err)
		}
		missing = append(missing, lost...)
	}
	pl.missing, pl.next = missing, max(pl.next, end)

	pl.mu.Lock()
	defer pl.mu.Unlock()
	if incomplete := len(missing) > 0; incomplete != pl.incomplete {
		pl.incomplete = incomplete
		pl.bumpRevision()
	}
	return nil
}

// scan visits the entries of a range in order, and returns the runs that it passed over for lack of a sound copy.
func scan(ctx context.Context, log *storage.Log, r indexRange, mayBeTrimmed bool, visit func(*storage.Entry) error) (missing []indexRange, err error) {
	for next := r.first; next < r.end; {
		entries, err := log.Read(ctx, next, int(min(r.end-next, readEntries)), readBytes)
		if err != nil {
			end, lost := log.Losses.LostRun(ctx, next)
			if !lost {
				return nil, err
			}
			missing, next = append(missing, indexRange{next, min(end, r.end)}), end
			continue
		}
		if !mayBeTrimmed && (len(entries) == 0 || entries[0].Index != next) {
			return nil, fmt.Errorf("entry %d is gone, and no snapshot covers it", next)
		}
		if len(entries) == 0 {
			break
		}
		for i := 0; i < len(entries) && entries[i].Index < r.end; i++ {
			if err := visit(&entries[i]); err != nil {
				return nil, err
			}
		}
		next = entries[len(entries)-1].Index + 1
	}
	return missing, nil
}

// bumpRevision tells the followers of a change. pl.mu is held.
func (pl *PolicyLog) bumpRevision() {
	pl.revision.Version++
	pl.changed.Notify()
}
