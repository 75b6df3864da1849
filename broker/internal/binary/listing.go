package binary

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker/internal/topic"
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

func (c *conn) listTopics(command *pb.ListTopics) {
	c.runAsync(mayList(command.GetNamespace()), c.errorReplier(command.GetRequest()), func(ctx context.Context) error {
		namespace, err := names.ParseNamespace(command.GetNamespace())
		if err != nil {
			return &protocolError{pb.Code_INVALID_TOPIC_NAME, err.Error()}
		}
		c.listing.Lock()
		defer c.listing.Unlock()
		var filter pattern
		if command.GetPattern() != "" {
			if filter, err = compilePattern(command.GetPattern()); err != nil && !errors.Is(err, errUnmatchable) {
				return err
			}
		}
		c.out.awaitRoom()
		topics, err := c.server.options.Topics.ListForClient(ctx, namespace)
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
		return c.sendList(pb.Kind_GET_TOPICS_OF_NAMESPACE_RESPONSE, reply, namespace)
	})
}

// sendList refuses a frame above the limit, on which a client would drop the connection.
func (c *conn) sendList(kind pb.Kind, reply proto.Message, namespace names.Namespace) error {
	if limit := c.server.options.MaxMessageSize; proto.Size(reply) > limit {
		return notAllowed("the names of the topics of %s exceed the message size limit of %d bytes", namespace, limit)
	}
	c.out.send(kind, reply)
	return nil
}

// topicListWatcher tells a client of the persistent topics that come to match its pattern, or are deleted.
type topicListWatcher struct {
	conn       *conn
	id         uint64
	namespace  string
	permission requiredPermission
	stop       context.CancelFunc
	filter     pattern
	lastSent   []string // sorted
}

func (c *conn) watchTopics(command *pb.Watch) {
	ctx, stop := context.WithCancel(c.ctx)
	w := &topicListWatcher{
		conn: c, id: command.GetWatcher(), namespace: command.GetNamespace(),
		permission: mayList(command.GetNamespace()), stop: stop,
	}
	fail := func(err error) {
		w.close()
		c.fail(command.GetRequest(), err)
	}
	if err := c.addWatcher(w); err != nil {
		fail(err)
		return
	}
	c.runAsync(w.permission, fail, func(context.Context) error { return w.start(ctx, command) })
}

// addWatcher replaces one of the same id.
func (c *conn) addWatcher(w *topicListWatcher) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch former := c.watchers[w.id]; {
	case former != nil:
		former.stop()
	case len(c.watchers) >= maxWatchers:
		return notAllowed("a connection may have at most %d topic watchers", maxWatchers)
	default:
		if err := c.server.acquireClientSlot(); err != nil {
			return err
		}
	}
	if c.watchers == nil {
		c.watchers = map[uint64]*topicListWatcher{}
	}
	c.watchers[w.id] = w
	return nil
}

func (w *topicListWatcher) close() {
	c := w.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	w.stop()
	if c.watchers[w.id] == w {
		delete(c.watchers, w.id)
		c.server.releaseClientSlots(1)
	}
}

func (c *conn) unwatchTopics(command *pb.Watch) {
	c.mu.Lock()
	w := c.watchers[command.GetWatcher()]
	c.mu.Unlock()
	if w != nil {
		w.close()
	}
	c.succeed(command.GetRequest())
}

// start refuses a pattern that it cannot apply, since clients take updates unfiltered. They then poll instead.
func (w *topicListWatcher) start(ctx context.Context, command *pb.Watch) error {
	c := w.conn
	namespace, err := names.ParseNamespace(command.GetNamespace())
	if err != nil {
		return &protocolError{pb.Code_INVALID_TOPIC_NAME, err.Error()}
	}
	c.listing.Lock()
	defer c.listing.Unlock()
	w.filter, err = compilePattern(command.GetPattern())
	if err != nil {
		return err
	}
	if c.server.options.Topics.IsWitnessFor(namespace) {
		return notAllowed("this region holds no topic of namespace %s to watch: ask for the list instead", namespace)
	}
	listing, err := c.server.options.Topics.Watch(namespace)
	if err != nil {
		return err
	}
	c.out.awaitRoom()
	var changed <-chan struct{}
	w.lastSent, changed = w.matching(listing)
	reply := &pb.WatchStarted{
		Request: new(command.GetRequest()), Watcher: &w.id, Topics: w.lastSent, Hash: new(hashOf(w.lastSent)),
	}
	err = c.sendList(pb.Kind_WATCH_TOPIC_LIST_SUCCESS, reply, namespace)
	if err != nil || !c.server.tasks.Go(func(context.Context) { w.follow(ctx, listing, changed) }) {
		listing.Close()
	}
	return err
}

func (w *topicListWatcher) matching(listing *topic.Listing) ([]string, <-chan struct{}) {
	topics, changed := listing.Topics()
	return w.filter.pick(w.namespace, topics, func(name names.Topic) bool { return name.Persistent }), changed
}

func (w *topicListWatcher) follow(ctx context.Context, listing *topic.Listing, changed <-chan struct{}) {
	defer listing.Close()
	for {
		select {
		case <-changed:
		case <-ctx.Done():
		}
		if ctx.Err() != nil || !tasks.Sleep(ctx, watchUpdateDelay) {
			return
		}
		w.conn.listing.Lock()
		w.conn.out.awaitRoom()
		var now []string
		// The protocol has no way to close a watcher, so one without the permission hears nothing.
		now, changed = w.matching(listing)
		if ctx.Err() == nil && w.conn.checkPermission(w.permission) == nil {
			w.sendUpdates(now)
		}
		w.conn.listing.Unlock()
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
			if size > w.conn.server.options.MaxMessageSize {
				w.conn.out.send(pb.Kind_WATCH_TOPIC_UPDATE, update)
				update.Added, update.Deleted, size = nil, nil, 0
			}
		}
	}
	differences(w.lastSent, now, &update.Deleted)
	differences(now, w.lastSent, &update.Added)
	w.lastSent = now
	if size > 0 {
		w.conn.out.send(pb.Kind_WATCH_TOPIC_UPDATE, update)
	}
}
