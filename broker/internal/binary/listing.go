package binary

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// GET_TOPICS_OF_NAMESPACE, and WATCH_TOPIC_LIST with its updates and its close.

const (
	maxWatchers = 1000 // of a connection
	// watchUpdateDelay lets changes gather, so that making many topics costs few passes over the list.
	watchUpdateDelay = 50 * time.Millisecond
)

// topicLister sends one client the lists of topics that it asks for or watches.
type topicLister struct {
	clientContext
	listing sync.Mutex // lists can be large, so they go one at a time

	mu       sync.Mutex
	watchers idTable[topicListWatcher]
}

func (l *topicLister) listTopics(command *pb.ListTopics) {
	permission := mayList(command.GetNamespace())
	l.requests.run(permission, l.conn.errorReplier(pb.Kind_ERROR, command.GetRequest()), func(ctx context.Context) error {
		namespace := permission.topic.Namespace
		l.listing.Lock()
		defer l.listing.Unlock()
		var filter pattern
		var err error
		if command.GetPattern() != "" {
			if filter, err = compilePattern(command.GetPattern()); err != nil && !errors.Is(err, errUnmatchable) {
				return err
			}
		}
		l.conn.out.awaitRoom()
		topics, err := l.server.options.Lookup.List(ctx, namespace)
		if err != nil {
			return err
		}
		picked := filter.pick(command.GetNamespace(), topics, func(name names.Topic) bool {
			return command.GetDomain() == pb.ListTopics_BOTH || name.Persistent == (command.GetDomain() == pb.ListTopics_PERSISTENT)
		})
		reply := &pb.ListTopicsReply{
			Request: new(command.GetRequest()), Filtered: new(filter.Regexp != nil), Hash: new(hashOf(picked)),
		}
		reply.Changed = new(reply.GetHash() != command.GetHash())
		if reply.GetChanged() {
			reply.Topics = picked
		}
		return l.sendList(pb.Kind_GET_TOPICS_OF_NAMESPACE_RESPONSE, reply, namespace)
	})
}

// sendList refuses a frame above the limit, on which a client would drop the connection.
func (l *topicLister) sendList(kind pb.Kind, reply proto.Message, namespace names.Namespace) error {
	if limit := l.server.options.MaxMessageSize; proto.Size(reply) > limit {
		return errcode.NotAllowed.Errorf("the names of the topics of %s exceed the message size limit of %d bytes", namespace, limit)
	}
	l.conn.out.send(kind, reply)
	return nil
}

// topicListWatcher tells a client of the persistent topics that come to match its pattern, or are deleted.
type topicListWatcher struct {
	lister     *topicLister
	id         uint64
	namespace  string
	permission requiredPermission
	stop       context.CancelFunc
	filter     pattern
	lastSent   []string // sorted
}

func (l *topicLister) watchTopics(command *pb.Watch) {
	ctx, stop := context.WithCancel(l.conn.ctx)
	w := &topicListWatcher{
		lister: l, id: command.GetWatcher(), namespace: command.GetNamespace(),
		permission: mayList(command.GetNamespace()), stop: stop,
	}
	fail := func(err error) {
		w.close()
		l.conn.fail(command.GetRequest(), err)
	}
	if err := l.addWatcher(w); err != nil {
		fail(err)
		return
	}
	l.requests.run(w.permission, fail, func(context.Context) error { return w.start(ctx, command) })
}

// addWatcher replaces one of the same id.
func (l *topicLister) addWatcher(w *topicListWatcher) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if former := l.watchers.entries[w.id]; former != nil {
		former.stop()
	}
	return l.watchers.put(w.id, w)
}

// dropWatchers frees the slots of a closed connection's watchers, which end with its context.
func (l *topicLister) dropWatchers() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watchers.removeAll()
}

func (w *topicListWatcher) close() {
	l := w.lister
	l.mu.Lock()
	defer l.mu.Unlock()
	w.stop()
	l.watchers.remove(w.id, w)
}

func (l *topicLister) unwatchTopics(command *pb.Watch) {
	l.mu.Lock()
	w := l.watchers.entries[command.GetWatcher()]
	l.mu.Unlock()
	if w != nil {
		w.close()
	}
	l.conn.succeed(command.GetRequest())
}

// start refuses a pattern that it cannot apply, since clients take updates unfiltered. They then poll instead.
func (w *topicListWatcher) start(ctx context.Context, command *pb.Watch) error {
	l := w.lister
	namespace := w.permission.topic.Namespace
	l.listing.Lock()
	defer l.listing.Unlock()
	filter, err := compilePattern(command.GetPattern())
	if err != nil {
		return err
	}
	w.filter = filter
	if l.server.options.Catalog.Terms.IsWitnessFor(namespace) {
		return errcode.NotAllowed.Errorf("this region holds no topic of namespace %s to watch: ask for the list instead", namespace)
	}
	listing, err := l.server.options.Directory.Watch(namespace)
	if err != nil {
		return err
	}
	l.conn.out.awaitRoom()
	var changed <-chan struct{}
	w.lastSent, changed = w.matching(listing)
	reply := &pb.WatchStarted{
		Request: new(command.GetRequest()), Watcher: &w.id, Topics: w.lastSent, Hash: new(hashOf(w.lastSent)),
	}
	err = l.sendList(pb.Kind_WATCH_TOPIC_LIST_SUCCESS, reply, namespace)
	if err != nil || !l.server.tasks.Go(func(context.Context) { w.follow(ctx, listing, changed) }) {
		listing.Close()
	}
	return err
}

func (w *topicListWatcher) matching(listing *directory.Listing) ([]string, <-chan struct{}) {
	topics, changed := listing.Topics()
	return w.filter.pick(w.namespace, topics, func(name names.Topic) bool { return name.Persistent }), changed
}

func (w *topicListWatcher) follow(ctx context.Context, listing *directory.Listing, changed <-chan struct{}) {
	defer listing.Close()
	for {
		select {
		case <-changed:
		case <-ctx.Done():
		}
		if ctx.Err() != nil || !tasks.Sleep(ctx, watchUpdateDelay) {
			return
		}
		w.lister.listing.Lock()
		w.lister.conn.out.awaitRoom()
		var now []string
		// The protocol has no way to close a watcher, so one without the permission hears nothing.
		now, changed = w.matching(listing)
		if ctx.Err() == nil && w.lister.session.checkPermission(w.permission) == nil {
			w.sendUpdates(now)
		}
		w.lister.listing.Unlock()
	}
}

// sendUpdates sends what differs from the last list, in frames that fit.
func (w *topicListWatcher) sendUpdates(now []string) {
	if slices.Equal(now, w.lastSent) {
		return
	}
	hash := hashOf(now)
	update, size := &pb.WatchUpdate{Watcher: &w.id, Hash: &hash}, 0
	differences := func(of, from []string, into *[]string) {
		for _, name := range of {
			if _, found := slices.BinarySearch(from, name); found {
				continue
			}
			*into = append(*into, name)
			size += len(name) + 3
			if size > w.lister.server.options.MaxMessageSize {
				w.lister.conn.out.send(pb.Kind_WATCH_TOPIC_UPDATE, update)
				update.Added, update.Deleted, size = nil, nil, 0
			}
		}
	}
	differences(w.lastSent, now, &update.Deleted)
	differences(now, w.lastSent, &update.Added)
	w.lastSent = now
	if size > 0 {
		w.lister.conn.out.send(pb.Kind_WATCH_TOPIC_UPDATE, update)
	}
}
