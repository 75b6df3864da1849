package directory

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// Listing follows the topics of a namespace, whichever node makes or deletes them. Its watchers share it.
type Listing struct {
	directory *Directory
	namespace names.Namespace
	users     int // guarded by Directory.mu

	start func() error // does its work once
	stops []func()

	mu      sync.Mutex
	stored  map[names.Topic]bool
	topics  []names.Topic
	changed chan struct{} // nil while topics is out of date
}

// Watch returns a namespace's listing, which the caller must close. The namespace need not exist yet.
func (d *Directory) Watch(namespace names.Namespace) (*Listing, error) {
	d.mu.Lock()
	l := d.listings[namespace]
	if l == nil {
		l = &Listing{directory: d, namespace: namespace, stored: map[names.Topic]bool{}}
		l.start = sync.OnceValue(func() error { return l.follow(d.tasks.Context()) })
		d.listings[namespace] = l
	}
	l.users++
	d.mu.Unlock()
	if err := l.start(); err != nil {
		l.Close()
		return nil, errcode.Unavailable.Errorf("listing the topics of %s: %v", namespace, err)
	}
	return l, nil
}

func (l *Listing) follow(ctx context.Context) error {
	stop, err := l.directory.storage.FollowLogs(ctx, l.namespace.String()+"/", func(log string, exists bool) {
		name, err := names.TopicOfLog(log)
		l.mu.Lock()
		defer l.mu.Unlock()
		if err != nil || name.Namespace != l.namespace || l.stored[name] == exists {
			return
		}
		l.stored[name] = true
		if !exists {
			delete(l.stored, name)
		}
		l.outdate()
	})
	if err != nil {
		return err
	}
	// Partitions exist as soon as the catalog counts them.
	l.stops = []func(){stop, l.directory.catalog.Watch(func(change policy.Change) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if change.Affects(l.namespace) {
			l.outdate()
		}
	})}
	return nil
}

func (l *Listing) outdate() {
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// Topics returns what List would, not to be changed, and a channel that is closed when that may be out of date.
func (l *Listing) Topics() ([]names.Topic, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.changed == nil {
		l.topics, l.changed = l.directory.completeList(l.namespace, slices.Collect(maps.Keys(l.stored))), make(chan struct{})
	}
	return l.topics, l.changed
}

// Close undoes one Watch.
func (l *Listing) Close() {
	d := l.directory
	d.mu.Lock()
	l.users--
	last := l.users == 0
	if last {
		delete(d.listings, l.namespace)
	}
	d.mu.Unlock()
	if last {
		for _, stop := range l.stops {
			stop()
		}
	}
}
