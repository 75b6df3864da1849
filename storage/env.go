package storage

import (
	"context"
	"maps"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// logEnv is what the parts of one log share: the node's services, the log's metadata and tasks, and its locks. It
// knows nothing of entries, or of those parts.
type logEnv struct {
	service         *Service
	records         *logRecords
	tasks           *tasks.Group
	nonPersistent   bool
	scanHandle      scanlist.Handle[*Log]
	placementPolicy atomic.Pointer[ledger.Placement]

	// housekeeping lets one snapshot, trim or close run at a time.
	housekeeping sync.Mutex
	// mu guards what the log and its parts have in memory, so that an append changes all of it at once.
	mu sync.Mutex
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
	return receive(ctx, outcome)
}

func receive(ctx context.Context, outcome <-chan error) error {
	select {
	case err := <-outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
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

func (env *logEnv) placement() ledger.Placement {
	if p := env.placementPolicy.Load(); p != nil {
		return *p
	}
	return ledger.Placement{}
}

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

// Properties are named values that are stored with a log. Every write of the log's metadata repeats all of them, so
// they are to be few and small.
type Properties struct {
	*logEnv
	// stored is the head's, for those who cannot wait for a commit. setting keeps it in the order of the commits.
	stored  atomic.Pointer[map[string]string]
	setting sync.Mutex
}

// Get returns a value, or "" if it is not set. It does not block.
func (p *Properties) Get(name string) string {
	if properties := p.stored.Load(); properties != nil {
		return (*properties)[name]
	}
	return ""
}

// index returns a value that is an index, or zero if it is not set or cannot be read.
func (p *Properties) index(name string) (index int64) {
	if value := p.Get(name); value != "" {
		index, _ = strconv.ParseInt(value, 10, 64)
	}
	return index
}

// Set stores a value durably; "" removes it. If ctx ends first, it may yet be stored.
func (p *Properties) Set(ctx context.Context, name, value string) error {
	return p.runTask(ctx, func(ctx context.Context) error {
		p.setting.Lock()
		defer p.setting.Unlock()
		properties := map[string]string{}
		_, err := p.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) {
			maps.Copy(properties, h.Properties)
			properties[name] = value
			if value == "" {
				delete(properties, name)
			}
			h.Properties = properties
		})
		if err == nil {
			p.stored.Store(&properties)
		}
		return err
	})
}
