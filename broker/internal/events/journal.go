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

	firstRetry = 20 * time.Millisecond
	lastRetry  = 2 * time.Second
)

var errClosed = errors.New("the namespace's events are moving to another node")

// Policies are those of an events topic, which inherits none: its events stay for 90 days.
func Policies() policy.Policies {
	return policy.Policies{Retention: &policy.Retention{Minutes: 90 * 24 * 60, Megabytes: -1}}
}

// Journal is a namespace's events and their merged state, on the node that owns them. An idle one has
// no goroutine.
type Journal struct {
	namespace names.Namespace
	log       *storage.Log
	catalog   *policy.Catalog
	logger    *slog.Logger
	clock     *hlc.Clock
	tasks     *tasks.Group
	// awaitOrigin comes before an append that takes a number.
	awaitOrigin func(context.Context) error

	// turn is held to read or write the log, and guards the fields down to mu.
	turn chan struct{}
	next int64 // the first entry that has not been merged
	// missing are those before it that have no sound copy.
	missing []indexRange
	// uncovered counts the changes since the last snapshot.
	uncovered      int
	uncoveredSince time.Time
	sharedWith     []string
	anyGlobal      bool
	unlisted       []policy.Conflict
	pruned         time.Time

	mu      sync.Mutex
	topics  map[string]versioned
	cursor  cursor
	changed chan struct{} // closed and replaced when the cursor moves
	peers   []string
	// tending says that a goroutine is catching up, and behind that it must go round again.
	tending, behind bool
	// incomplete says that some are missing.
	incomplete bool
}

type versioned struct {
	history
	version uint64
}

// cursor says how much of a journal's state a follower has.
type cursor struct {
	// Spell is drawn whenever a journal is opened or pruned, and Version counts the changes within it.
	Spell, Version uint64
}

// OpenJournal replays a namespace's events from the last snapshot. The log's retention must not be
// set before it returns. awaitOrigin returns once the log may number entries.
func OpenJournal(ctx context.Context, namespace names.Namespace, log *storage.Log, awaitOrigin func(context.Context) error,
	catalog *policy.Catalog, logger *slog.Logger,
) (*Journal, error) {
	snapshot, err := lastSnapshot(ctx, log)
	if err != nil {
		return nil, err
	}
	log.Hold(snapshot.From)
	j := &Journal{
		namespace: namespace, log: log, catalog: catalog, logger: logger, clock: hlc.New(log.Origin().Region, time.Now),
		awaitOrigin: awaitOrigin, turn: make(chan struct{}, 1), next: snapshot.From, sharedWith: snapshot.Peers,
		topics: map[string]versioned{}, cursor: cursor{Spell: rand.Uint64() | 1}, changed: make(chan struct{}),
	}
	if err := j.catchUp(ctx); err != nil {
		return nil, err
	}
	j.tasks = tasks.NewGroup()
	return j, nil
}

// Close ends the calls under way. It leaves the log open.
func (j *Journal) Close() { j.tasks.Stop() }

func (j *Journal) topic(key string) names.Topic { return topicOfKey(j.namespace, key) }

// SetPeers names the regions that the log is copied to, so that a new one is sent the merged state.
func (j *Journal) SetPeers(peers []string) {
	j.mu.Lock()
	same := slices.Equal(j.peers, peers)
	j.peers = peers
	j.mu.Unlock()
	if !same {
		j.Notify()
	}
}

// Notify says that the log may have grown. It does not block.
func (j *Journal) Notify() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.behind = true; !j.tending {
		j.tending = j.tasks.Go(j.tend)
	}
}

func (j *Journal) tend(ctx context.Context) {
	for j.wasBehind() {
		for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
			err := j.withTurn(ctx, j.tidy)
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

func (j *Journal) wasBehind() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.tending, j.behind = j.behind, false
	return j.tending
}

func (j *Journal) tidy(ctx context.Context) error {
	if err := j.catchUp(ctx); err != nil {
		return err
	}
	// Before the snapshot, after which no replay would find these again.
	for ; len(j.unlisted) > 0; j.unlisted = j.unlisted[1:] {
		if err := j.catalog.NoteConflict(ctx, j.unlisted[0]); err != nil {
			return err
		}
	}
	return j.snapshotIfDue(ctx)
}

// withTurn runs work as one of the journal's tasks. A caller that gives up does not interrupt work that
// has begun, so the next to have the turn finds its event in the log or knows that it never will.
func (j *Journal) withTurn(ctx context.Context, work func(context.Context) error) error {
	select {
	case j.turn <- struct{}{}:
	case <-ctx.Done():
		return fmt.Errorf("waiting for other changes to topic policies: %w", ctx.Err())
	}
	outcome := make(chan error, 1)
	if !j.tasks.Go(func(ctx context.Context) { outcome <- work(ctx); <-j.turn }) {
		<-j.turn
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
func (j *Journal) write(ctx context.Context, r request) error {
	// The event must have the generation that the caller's node saw.
	if err := j.catalog.Refresh(ctx); err != nil {
		return err
	}
	return j.withTurn(ctx, func(ctx context.Context) error {
		if err := j.catchUp(ctx); err != nil {
			return err
		}
		lives := j.catalog.Lives(r.Topic)
		j.clock.Observe(lives.Cleared)
		e, needed := eventFor(r, j.historyOf(Key(r.Topic)), lives, j.clock.Now())
		if !needed {
			return nil
		}
		if err := j.append(ctx, e.entry(r.Topic, j.next, time.Now().UnixMilli())); err != nil {
			return err
		}
		return j.catchUp(ctx)
	})
}

func (j *Journal) append(ctx context.Context, entries ...storage.Entry) error {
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

func (j *Journal) take(e *storage.Entry) error {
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
		if j.uncovered++; j.uncovered == 1 {
			j.uncoveredSince = time.UnixMilli(e.Time)
		}
	}
	j.next = max(j.next, e.Index+1)
	return nil
}

func (j *Journal) merge(s set) (changed bool) {
	j.clock.Observe(s.Hides)
	for _, f := range s.Fields {
		j.clock.Observe(f.Stamp)
	}
	j.anyGlobal = j.anyGlobal || s.Global
	merged, changed, overrides := j.historyOf(s.Topic).with(s)
	for _, o := range overrides {
		j.unlisted = append(j.unlisted, conflictOf(j.topic(s.Topic), o))
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	version := j.topics[s.Topic].version
	if changed {
		j.moveCursor()
		version = j.cursor.Version
	}
	j.topics[s.Topic] = versioned{history: merged, version: version}
	return changed
}

func conflictOf(topic names.Topic, o override) policy.Conflict {
	version := func(f field) policy.Version {
		return policy.Version{Value: cmp.Or(string(f.Value), "null"), Region: f.Stamp.Region, Time: time.UnixMilli(f.Stamp.Millis).UTC()}
	}
	return policy.Conflict{
		Kind: policy.Overridden, Subject: topic.String(), Field: o.name, Lost: version(o.lost), Kept: version(o.kept),
		Reason: fmt.Sprintf("%s changed this global policy before hearing that %s had: the later change holds", o.kept.Stamp.Region, o.lost.Stamp.Region),
	}
}

func (j *Journal) historyOf(topic string) history {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.topics[topic].history
}

// news is the topics that have changed since a cursor, or all of them if it was from another spell.
type news struct {
	Cursor cursor
	Topics map[string]history
	Past   Past `json:",omitzero"`
	// Incomplete says that some events have no sound copy.
	Incomplete bool `json:",omitempty"`
}

// since waits for news for as long as it is given, and then returns even none.
func (j *Journal) since(ctx context.Context, known cursor, patience time.Duration) (news, error) {
	j.mu.Lock()
	quiet, changed := known == j.cursor, j.changed
	j.mu.Unlock()
	if quiet && patience > 0 {
		timer := time.NewTimer(patience)
		defer timer.Stop()
		select {
		case <-changed:
		case <-timer.C:
		case <-j.tasks.Context().Done():
			return news{}, errClosed
		case <-ctx.Done():
			return news{}, ctx.Err()
		}
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	n := news{Cursor: j.cursor, Topics: map[string]history{}, Incomplete: j.incomplete}
	if known == j.cursor {
		return n, nil
	}
	for name, t := range j.topics {
		if known.Spell != j.cursor.Spell || t.version > known.Version {
			n.Topics[name] = t.history
		}
	}
	return n, nil
}
