package storage

import (
	"cmp"
	"context"
	"maps"
	"math"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// logEnv is what the parts of one log share: the node's services, the log's metadata, tasks and locks, and what it
// knows of its entries. It knows nothing of those parts.
type logEnv struct {
	service         *Service
	records         *logRecords
	tasks           tasks.Group
	nonPersistent   bool
	scanHandle      scanlist.Handle[*Log]
	placementPolicy atomic.Pointer[Placement]
	reader          entryReader

	// housekeeping lets one snapshot, trim or close run at a time.
	housekeeping sync.Mutex
	// mu guards what the log and its parts have in memory, so that an append changes all of it at once.
	mu      sync.Mutex
	chain   chain
	summary summary
	format  ProducerFormat
	// err is why the log takes no more appends.
	err error
}

func (env *logEnv) failure() error {
	env.mu.Lock()
	defer env.mu.Unlock()
	return env.err
}

// runTask runs work as one of the log's tasks and waits for it. A caller that gives
// up does not interrupt the work: a metadata write cut short would fail the log.
func (env *logEnv) runTask(ctx context.Context, work func(context.Context) error) error {
	outcome := make(chan error, 1)
	if !env.tasks.Go(func(ctx context.Context) { outcome <- work(ctx) }) {
		return errClosed
	}
	return tasks.AwaitOutcome(ctx, outcome)
}

// whileOpen runs work under housekeeping, unless the log is being closed or deleted.
func (env *logEnv) whileOpen(ctx context.Context, work func(context.Context) error) error {
	return env.runTask(ctx, func(ctx context.Context) error {
		env.housekeeping.Lock()
		defer env.housekeeping.Unlock()
		if err := env.failure(); err != nil {
			return err
		}
		return work(ctx)
	})
}

// editHead changes the log's head, durably.
func (env *logEnv) editHead(ctx context.Context, edit func(*headRecord)) error {
	return env.runTask(ctx, func(ctx context.Context) error {
		_, err := env.records.commitHead(ctx, cluster.Change{}, edit)
		return err
	})
}

func (env *logEnv) placement() Placement { return *cmp.Or(env.placementPolicy.Load(), &Placement{}) }

// shouldLeave reports whether an open ledger is on bookies that the log should get away from.
func (env *logEnv) shouldLeave(w *ledger.Writer) bool {
	return env.service.bookieWatcher.ShouldRollOver(w, env.placement())
}

// ledgerMetadata returns what Pulsar's tools expect on a ledger of this log, or of one of its cursors.
func (env *logEnv) ledgerMetadata(cursor string) map[string]string {
	metadata := map[string]string{"application": "pulsar", "component": "managed-ledger", "pulsar/managed-ledger": env.records.name}
	if cursor != "" {
		metadata["pulsar/cursor"] = cursor
	}
	return metadata
}

// publishTime returns the time by which an entry is searched for. mu is held.
func (env *logEnv) publishTime(e *Entry) int64 {
	switch {
	case e.Kind != Message:
		return math.MinInt64
	case env.format == nil:
		return e.Time
	}
	return env.format.PublishTime(e)
}

// entryAt returns nil if the entry has been trimmed, or cannot be read.
func (env *logEnv) entryAt(ctx context.Context, index int64) (*Entry, error) {
	entries, err := env.reader.Read(ctx, index, 1, 1)
	if len(entries) == 0 || entries[0].Index != index {
		return nil, err
	}
	return &entries[0], nil
}

// forEachEntry visits the entries from one index up to another, as far as they are not trimmed, until visit returns
// false. Its first reads are short, since many a search ends at once.
func (env *logEnv) forEachEntry(ctx context.Context, from, end int64, visit func(*Entry) bool) error {
	for count := int64(4); from < end; count = min(4*count, searchEntries) {
		entries, err := env.reader.Read(ctx, from, int(min(count, end-from)), searchBytes)
		if len(entries) == 0 {
			return err
		}
		for i := range entries {
			if entries[i].Index >= end || !visit(&entries[i]) {
				return nil
			}
		}
		from = entries[len(entries)-1].Index + 1
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

// Properties are named values that are stored with a log. Every write of the log's metadata repeats all of them, so
// they are to be few and small.
type Properties struct{ *logEnv }

// Get returns a value, or "" if it is not set. It does not block.
func (p *Properties) Get(name string) string { return p.records.head.Load().Properties[name] }

// index returns a value that is an index, or zero if it is not set or cannot be read.
func (p *Properties) index(name string) (index int64) {
	if value := p.Get(name); value != "" {
		index, _ = strconv.ParseInt(value, 10, 64)
	}
	return index
}

// Set stores a value durably; "" removes it. If ctx ends first, it may yet be stored.
func (p *Properties) Set(ctx context.Context, name, value string) error {
	return p.editHead(ctx, func(h *headRecord) { h.setProperty(name, value) })
}

// raise stores an index durably, unless a higher one is stored.
func (p *Properties) raise(ctx context.Context, name string, index int64) error {
	return p.editHead(ctx, func(h *headRecord) { h.setProperty(name, strconv.FormatInt(max(index, p.index(name)), 10)) })
}

func (h *headRecord) setProperty(name, value string) {
	h.Properties = maps.Clone(h.Properties)
	setKey(&h.Properties, name, value)
	if value == "" {
		delete(h.Properties, name)
	}
}
