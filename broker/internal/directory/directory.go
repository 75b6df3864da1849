// Package directory says which namespaces, topics and partitions exist in this region. It reads only the catalog and
// the logs' metadata, so any broker can answer, and no topic is loaded.
//
// It refreshes the catalog before it says that something does not exist, since some clients take a refusal as final.
package directory

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Directory is one node's view of the region's topics.
type Directory struct {
	region  string
	catalog *policy.Catalog
	storage *storage.Service
	logger  *slog.Logger
	tasks   *tasks.Group

	mu       sync.Mutex
	listings map[names.Namespace]*Listing // of the namespaces that somebody is watching
}

func New(region string, catalog *policy.Catalog, logs *storage.Service, logger *slog.Logger) *Directory {
	return &Directory{
		region: region, catalog: catalog, storage: logs, logger: logger, tasks: tasks.NewGroup(),
		listings: map[names.Namespace]*Listing{},
	}
}

// Close ends the calls of Watch that are under way.
func (d *Directory) Close() { d.tasks.Stop() }

// CheckServed refuses a topic whose namespace does not exist, or is not served in this region.
func (d *Directory) CheckServed(ctx context.Context, name names.Topic) error {
	return d.CheckWithRefresh(ctx, func() error {
		namespace, err := d.namespace(name.Namespace)
		if err == nil && !namespace.ServedIn(d.region) {
			return rules.ErrNotServed(name.Namespace, d.region)
		}
		return err
	})
}

func (d *Directory) CheckNamespace(ctx context.Context, name names.Namespace) error {
	return d.CheckWithRefresh(ctx, func() error {
		_, err := d.namespace(name)
		return err
	})
}

func (d *Directory) namespace(name names.Namespace) (policy.Namespace, error) {
	if namespace, exists := d.catalog.Namespaces.Get(name); exists {
		return namespace, nil
	}
	return policy.Namespace{}, errcode.NotFound.Errorf("namespace %s does not exist", name)
}

// CheckCreatable refuses the name of a partitioned topic, or of a partition that its topic does not have.
func (d *Directory) CheckCreatable(ctx context.Context, name names.Topic) error {
	return d.CheckWithRefresh(ctx, func() error {
		if parent, index := name.Partition(); index >= 0 && !d.IsPartition(name) {
			return errcode.NotAllowed.Errorf("topic %s has no partition %d", parent, index)
		}
		if count := d.catalog.Partitions.Count(name); count > 0 {
			return errcode.NotAllowed.Errorf("topic %s has %d partitions, which are used one by one", name, count)
		}
		return nil
	})
}

// CheckWithRefresh runs a test against the cached catalog. If it fails, it refreshes the catalog and runs it again.
func (d *Directory) CheckWithRefresh(ctx context.Context, test func() error) error {
	if test() == nil {
		return nil
	}
	if err := d.Refresh(ctx); err != nil {
		return err
	}
	return test()
}

// Refresh catches up with the catalog, and gives a failure in words for a client.
func (d *Directory) Refresh(ctx context.Context) error {
	if err := d.catalog.Refresh(ctx); err != nil {
		return errcode.Unavailable.Errorf("reading the catalog: %v", err)
	}
	return nil
}

// Partitions returns how many partitions a topic has, or 0 if it is a plain
// one or does not exist.
func (d *Directory) Partitions(ctx context.Context, name names.Topic) (int, error) {
	if err := d.CheckServed(ctx, name); err != nil {
		return 0, err
	}
	// A stale zero would have the client create a plain topic of this name.
	if d.catalog.Partitions.Count(name) == 0 {
		if err := d.Refresh(ctx); err != nil {
			return 0, err
		}
	}
	return d.catalog.Partitions.Count(name), nil
}

// IsPartition reports whether the catalog has a partition of this name. It
// exists from then on, though its log is made on first use.
func (d *Directory) IsPartition(name names.Topic) bool {
	parent, index := name.Partition()
	return index >= 0 && index < d.catalog.Partitions.Count(parent)
}

func (d *Directory) Exists(ctx context.Context, name names.Topic) (bool, error) {
	if d.IsPartition(name) {
		return true, nil
	}
	exists, err := d.storage.HasLog(ctx, name.LogName())
	if err != nil {
		return false, errcode.Unavailable.Errorf("looking for topic %s: %v", name, err)
	}
	return exists, nil
}

// HasLiveLog reports whether this region has a log of a topic, other than one that a delete has ended.
func (d *Directory) HasLiveLog(ctx context.Context, name names.Topic) (bool, error) {
	_, live, err := d.liveLog(ctx, name)
	return live, errcode.Unavailable.Wrap(err)
}

// liveLog returns nothing if a topic has no log, or only one that is kept after a delete.
func (d *Directory) liveLog(ctx context.Context, name names.Topic) (_ storage.LogMetadata, live bool, _ error) {
	log, err := d.storage.LogMetadata(ctx, name.LogName())
	generation, unreadable := policy.ParseGeneration(log.Generation)
	if errors.Is(err, storage.ErrNoLog) || err == nil && unreadable == nil && d.catalog.Deletes.Generations(name).IsDeleted(generation) {
		return storage.LogMetadata{}, false, nil
	}
	return log, err == nil, err
}

// List returns a namespace's topics in this region, partitions one by one, sorted. It leaves out
// the one that holds their policies.
func (d *Directory) List(ctx context.Context, namespace names.Namespace) ([]names.Topic, error) {
	topics, err := d.Stored(ctx, namespace.String())
	if err != nil {
		return nil, err
	}
	return d.completeList(namespace, topics), nil
}

// completeList makes a namespace's list out of its topics that have a log.
func (d *Directory) completeList(namespace names.Namespace, topics []names.Topic) []names.Topic {
	topics = slices.DeleteFunc(topics, events.IsTopic)
	for _, parent := range d.catalog.Partitions.Topics(namespace) {
		for i := range d.catalog.Partitions.Count(parent) {
			topics = append(topics, parent.WithPartition(i))
		}
	}
	slices.SortFunc(topics, func(a, b names.Topic) int {
		return cmp.Or(cmp.Compare(a.Domain(), b.Domain()), cmp.Compare(a.Local, b.Local))
	})
	return slices.Compact(topics)
}

// Stored returns the topics of a namespace that have a log.
func (d *Directory) Stored(ctx context.Context, namespace string) ([]names.Topic, error) {
	logs, err := d.storage.Logs(ctx, namespace+"/")
	if err != nil {
		return nil, errcode.Unavailable.Errorf("listing the topics of %s: %v", namespace, err)
	}
	topics := make([]names.Topic, 0, len(logs))
	for _, log := range logs {
		name, err := names.TopicOfLog(log)
		if err != nil {
			d.logger.Error("ignoring a log that is no topic's", "error", err)
		} else if name.Namespace.String() == namespace {
			topics = append(topics, name)
		}
	}
	return topics, nil
}

// partitionsProperty is how many partitions the topic had when a partition's log was first served.
const partitionsProperty = "partitions"

// Inherit gives a partition that was added to its topic the first one's subscriptions, before it takes any message.
// They would otherwise miss what arrives before their consumers notice it. It also passes on the topic's termination,
// since another region may add partitions. The property is set last, so a load that stops half way is finished by the next.
func (d *Directory) Inherit(ctx context.Context, name names.Topic, log *storage.Log) error {
	parent, index := name.Partition()
	if index < 0 || !name.Persistent || log.Properties.Get(partitionsProperty) != "" {
		return nil
	}
	inherited, err := d.InheritedSubscriptions(ctx, name)
	if err != nil {
		return err
	}
	for subscription, attributes := range inherited {
		if _, err := log.NewCursor(ctx, subscription, 0, true, attributes); err != nil && !errors.Is(err, storage.ErrCursorExists) {
			return err
		}
	}
	terminated, err := d.IsTerminated(ctx, parent)
	if terminated {
		err = log.Properties.Set(ctx, topic.TerminatedProperty, topic.WithAllPartitions)
	}
	if err != nil {
		return err
	}
	return log.Properties.Set(ctx, partitionsProperty, strconv.Itoa(d.catalog.Partitions.Count(parent)))
}

// IsTerminated reports whether this region has terminated a partitioned topic as a whole.
func (d *Directory) IsTerminated(ctx context.Context, name names.Topic) (bool, error) {
	first, _, err := d.liveLog(ctx, name.WithPartition(0))
	return first.Properties[topic.TerminatedProperty] == topic.WithAllPartitions, err
}

// InheritedSubscriptions returns the subscriptions that a topic would be given if it were made now.
func (d *Directory) InheritedSubscriptions(ctx context.Context, name names.Topic) (map[string]*storage.Attributes, error) {
	parent, index := name.Partition()
	if index <= 0 || !name.Persistent {
		return nil, nil
	}
	first, _, err := d.liveLog(ctx, parent.WithPartition(0))
	// A subscription that is missing from a partition as old as the first was not meant for it.
	if had, _ := strconv.Atoi(first.Properties[partitionsProperty]); err != nil || index < had {
		return nil, err
	}
	return first.Cursors, nil
}

// FirstAddedPartition returns the lowest partition that the topic has gained since its first one was made.
func (d *Directory) FirstAddedPartition(ctx context.Context, name names.Topic) (int, error) {
	first, err := d.storage.LogMetadata(ctx, name.WithPartition(0).LogName())
	had, _ := strconv.Atoi(first.Properties[partitionsProperty])
	return max(had, 1), err
}

// Listing follows the topics of a namespace, whichever node makes or deletes them. Its watchers share it.
type Listing struct {
	directory *Directory
	namespace names.Namespace
	users     int // guarded by Directory.mu

	start   func() error // does its work once
	watches *tasks.Group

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
		l = &Listing{directory: d, namespace: namespace, watches: tasks.NewGroup(), stored: map[names.Topic]bool{}}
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
	l.watches.OnStop(stop, l.directory.catalog.Watch(func(change policy.Change) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if change.Affects(l.namespace) {
			l.outdate()
		}
	}))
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
		l.watches.Stop()
	}
}
