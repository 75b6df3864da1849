package events

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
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
	// awaitOrigin comes before an append that takes a number.
	awaitOrigin func(context.Context) error

	// logLock is held to read or write the log, and guards the fields down to mu.
	logLock chan struct{}
	next    int64 // the first entry that has not been merged
	// missing are those before it that have no sound copy.
	missing []indexRange
	// changesSinceSnapshot counts the changes since the last snapshot.
	changesSinceSnapshot int
	firstChangeAt        time.Time
	snapshotPeers        []string
	anyGlobal            bool
	pendingConflicts     []policy.Conflict
	pruned               time.Time

	mu       sync.Mutex
	topics   map[string]versioned
	revision stateRevision
	changed  chan struct{} // closed and replaced when the cursor moves
	peers    []string
	// syncing says that a goroutine is catching up, and behind that it must go round again.
	syncing, dirty bool
	// incomplete says that some are missing.
	incomplete bool
}

type versioned struct {
	topicSets
	version uint64
}

// stateRevision says how much of a journal's state a follower has.
type stateRevision struct {
	// Spell is drawn whenever a journal is opened or pruned, and Version counts the changes within it.
	Spell, Version uint64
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
	log.Hold(snapshot.From)
	j := &PolicyLog{
		namespace: namespace, log: log, catalog: catalog, logger: logger, clock: hlc.New(log.Origin().Region, time.Now),
		awaitOrigin: awaitOrigin, logLock: make(chan struct{}, 1), next: snapshot.From, snapshotPeers: snapshot.Peers,
		topics: map[string]versioned{}, revision: stateRevision{Spell: rand.Uint64() | 1}, changed: make(chan struct{}),
	}
	if err := j.catchUp(ctx); err != nil {
		return nil, err
	}
	j.tasks = tasks.NewGroup()
	return j, nil
}

// Close ends the calls under way. It leaves the log open.
func (j *PolicyLog) Close() { j.tasks.Stop() }

func (j *PolicyLog) topic(key string) names.Topic { return topicOfKey(j.namespace, key) }

// SetPeers names the regions that the log is copied to, so that a new one is sent the merged state.
func (j *PolicyLog) SetPeers(peers []string) {
	j.mu.Lock()
	same := slices.Equal(j.peers, peers)
	j.peers = peers
	j.mu.Unlock()
	if !same {
		j.Notify()
	}
}

// Notify says that the log may have grown. It does not block.
func (j *PolicyLog) Notify() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.dirty = true
	if !j.syncing {
		j.syncing = j.tasks.Go(j.syncLoop)
	}
}

func (j *PolicyLog) syncLoop(ctx context.Context) {
	for j.takeDirty() {
		for pause := minRetryDelay; ; pause = min(2*pause, maxRetryDelay) {
			err := j.withLogLock(ctx, j.syncOnce)
			if err == nil {
				break
			}
			if !tasks.Sleep(ctx, pause) {
				return
			}
			j.logger.Warn("topic policies are not up to date", "error", err)
		}
	}
}

func (j *PolicyLog) takeDirty() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.syncing, j.dirty = j.dirty, false
	return j.syncing
}

func (j *PolicyLog) syncOnce(ctx context.Context) error {
	if err := j.catchUp(ctx); err != nil {
		return err
	}
	// Before the snapshot, after which no replay would find these again.
	for ; len(j.pendingConflicts) > 0; j.pendingConflicts = j.pendingConflicts[1:] {
		if err := j.catalog.RecordConflict(ctx, j.pendingConflicts[0]); err != nil {
			return err
		}
	}
	return j.snapshotIfDue(ctx)
}

// withLogLock runs work as one of the journal's tasks. A caller that gives up does not interrupt work that
// has begun, so the next to have the turn finds its event in the log or knows that it never will.
func (j *PolicyLog) withLogLock(ctx context.Context, work func(context.Context) error) error {
	select {
	case j.logLock <- struct{}{}:
	case <-ctx.Done():
		return fmt.Errorf("waiting for other changes to topic policies: %w", ctx.Err())
	}
	outcome := make(chan error, 1)
	if !j.tasks.Go(func(ctx context.Context) { outcome <- work(ctx); <-j.logLock }) {
		<-j.logLock
		return errClosed
	}
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return fmt.Errorf("writing to %s: %w", TopicOf(j.namespace), ctx.Err())
	}
}

// write returns once a change's event is durable and merged.
func (j *PolicyLog) write(ctx context.Context, r writeRequest) error {
	// The event must have the generation that the caller's node saw.
	if err := j.catalog.Refresh(ctx); err != nil {
		return err
	}
	return j.withLogLock(ctx, func(ctx context.Context) error {
		if err := j.catchUp(ctx); err != nil {
			return err
		}
		generations := j.catalog.Generations(r.Topic)
		j.clock.Observe(generations.Cleared)
		e, needed := eventFor(r, j.setsOf(Key(r.Topic)), generations, j.clock.Now())
		if !needed {
			return nil
		}
		if err := j.append(ctx, e.entry(r.Topic, j.next, time.Now().UnixMilli())); err != nil {
			return err
		}
		return j.catchUp(ctx)
	})
}

func (j *PolicyLog) append(ctx context.Context, entries ...storage.Entry) error {
	if slices.ContainsFunc(entries, func(e storage.Entry) bool { return !e.Local }) {
		if err := j.awaitOrigin(ctx); err != nil {
			return fmt.Errorf("writing to %s: %w", TopicOf(j.namespace), err)
		}
	}
	appender, outcomes := j.log.NewAppender(), make(chan error, len(entries))
	for _, e := range entries {
		appender.Append(e, func(_ storage.Position, err error) { outcomes <- err })
	}
	for range entries {
		select {
		case err := <-outcomes:
			if err != nil {
				return fmt.Errorf("writing to %s: %w", TopicOf(j.namespace), err)
			}
		case <-ctx.Done():
			return errClosed
		}
	}
	return nil
}

func (j *PolicyLog) applyEntry(e *storage.Entry) error {
	copied := !j.log.StartedHere(e)
	sets, err := setsIn(e)
	switch {
	case err != nil && !copied:
		return fmt.Errorf("entry %d: %w", e.Index, err)
	case err != nil:
		// Upgrading one region must not stop another from serving. Its next snapshot says the same again.
		j.logger.Error("passing over a topic policy event", "from", e.Origin.Region, "error", err)
		sets = nil
	}
	changed := false
	for _, s := range sets {
		if s.Global || !copied {
			changed = j.merge(s) || changed
		}
	}
	if changed && (copied || e.Kind == storage.Message) {
		j.changesSinceSnapshot++
		if j.changesSinceSnapshot == 1 {
			j.firstChangeAt = time.UnixMilli(e.Time)
		}
	}
	j.next = max(j.next, e.Index+1)
	return nil
}

func (j *PolicyLog) merge(s policySet) (changed bool) {
	j.clock.Observe(s.Hides)
	for _, f := range s.Fields {
		j.clock.Observe(f.Stamp)
	}
	j.anyGlobal = j.anyGlobal || s.Global
	merged, changed, overrides := j.setsOf(s.Topic).with(s)
	for _, o := range overrides {
		j.pendingConflicts = append(j.pendingConflicts, conflictOf(j.topic(s.Topic), o))
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	version := j.topics[s.Topic].version
	if changed {
		j.bumpRevision()
		version = j.revision.Version
	}
	j.topics[s.Topic] = versioned{topicSets: merged, version: version}
	return changed
}

func conflictOf(topic names.Topic, o override) policy.Conflict {
	version := func(f policyField) policy.ConflictValue {
		return policy.ConflictValue{Value: cmp.Or(string(f.Value), "null"), Region: f.Stamp.Region, Time: time.UnixMilli(f.Stamp.Millis).UTC()}
	}
	return policy.Conflict{
		Kind: policy.Overridden, Subject: topic.String(), Field: o.name, Lost: version(o.lost), Kept: version(o.kept),
		Reason: fmt.Sprintf("%s changed this global policy before hearing that %s had: the later change holds", o.kept.Stamp.Region, o.lost.Stamp.Region),
	}
}

func (j *PolicyLog) setsOf(topic string) topicSets {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.topics[topic].topicSets
}

// update is the topics that have changed since a cursor, or all of them if it was from another spell.
type update struct {
	Cursor stateRevision
	Topics map[string]topicSets
	Past   ChangeHistory `json:",omitzero"`
	// Incomplete says that some events have no sound copy.
	Incomplete bool `json:",omitempty"`
}

// updatesSince waits for news for as long as it is given, and then returns even none.
func (j *PolicyLog) updatesSince(ctx context.Context, known stateRevision, wait time.Duration) (update, error) {
	j.mu.Lock()
	quiet, changed := known == j.revision, j.changed
	j.mu.Unlock()
	if quiet && wait > 0 {
		timer := time.NewTimer(wait)
		defer timer.Stop()
		select {
		case <-changed:
		case <-timer.C:
		case <-j.tasks.Context().Done():
			return update{}, errClosed
		case <-ctx.Done():
			return update{}, ctx.Err()
		}
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	n := update{Cursor: j.revision, Topics: map[string]topicSets{}, Incomplete: j.incomplete}
	if known == j.revision {
		return n, nil
	}
	for name, t := range j.topics {
		if known.Spell != j.revision.Spell || t.version > known.Version {
			n.Topics[name] = t.topicSets
		}
	}
	return n, nil
}
