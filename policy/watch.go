package policy

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// Change says which parts of the catalog have changed. It is empty if only the list of conflicts has.
type Change struct {
	// Everything is set by a change to a region, since its defaults, its isolation policies and its retirement bear on
	// every namespace.
	Everything bool
	Tenants    map[string]bool
	// Namespaces includes those in which a topic's partitions, grants or deletes have changed.
	Namespaces map[names.Namespace]bool
}

// Affects reports whether what the catalog says of a namespace and its topics may have changed.
func (c Change) Affects(namespace names.Namespace) bool {
	return c.Everything || c.Tenants[namespace.Tenant] || c.Namespaces[namespace]
}

func (c *Change) add(key string) {
	switch kind, name, _ := strings.Cut(key, "/"); kind + "/" {
	case conflictsPrefix:
	case tenantPrefix:
		c.Tenants = withEntry(c.Tenants, name, true)
	case namespacePrefix:
		namespace, _ := names.ParseNamespace(name) // one that cannot be parsed has no topics
		c.Namespaces = withEntry(c.Namespaces, namespace, true)
	case topicPrefix, deletionPrefix:
		c.add(parentKey(key))
	default:
		c.Everything = true
	}
}

// Watch calls changed after the catalog has changed, from one goroutine, and once for all the changes made while it
// ran. Stop waits for a call under way, so changed must not call it.
func (c *Catalog) Watch(changed func(Change)) (stop func()) { return c.watchers.start(changed) }

// watchers tells each watcher of changes in a goroutine of its own, so that a slow one delays no other.
type watchers struct {
	mu  sync.Mutex
	all map[*watcher]bool
}

type watcher struct {
	pending Change // guarded by watchers.mu
	wake    chan struct{}
	running *tasks.Group
}

func (ws *watchers) start(changed func(Change)) (stop func()) {
	w := &watcher{wake: make(chan struct{}, 1), running: tasks.NewGroup()}
	w.running.Go(func(ctx context.Context) {
		for {
			select {
			case <-w.wake:
				changed(ws.takePending(w))
			case <-ctx.Done():
				return
			}
		}
	})
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.all = withEntry(ws.all, w, true)
	return func() {
		ws.mu.Lock()
		delete(ws.all, w)
		ws.mu.Unlock()
		w.running.Stop()
	}
}

func (ws *watchers) takePending(w *watcher) Change {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	change := w.pending
	w.pending = Change{}
	return change
}

func (ws *watchers) notify(keys []string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for w := range ws.all {
		for _, key := range keys {
			w.pending.add(key)
		}
		select {
		case w.wake <- struct{}{}:
		default:
		}
	}
}

func (ws *watchers) stopAll() {
	ws.mu.Lock()
	all := slices.Collect(maps.Keys(ws.all))
	ws.mu.Unlock()
	for _, w := range all {
		w.running.Stop()
	}
}
