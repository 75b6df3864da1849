package binary

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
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
	idTable[topicListWatcher]
	listing sync.Mutex // lists can be large, so they go one at a time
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
			filter, err = compilePattern(command.GetPattern())
		}
		if err != nil && !errors.Is(err, errUnmatchable) {
			return err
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
	l.mu.Lock()
	if former := l.entries[w.id]; former != nil {
		former.stop()
	}
	err := l.put(w.id, w)
	l.mu.Unlock()
	if err != nil {
		fail(err)
		return
	}
	l.requests.run(w.permission, fail, func(context.Context) error { return w.start(ctx, command) })
}

func (w *topicListWatcher) close() {
	l := w.lister
	l.mu.Lock()
	defer l.mu.Unlock()
	w.stop()
	l.free(w.id, w)
}

func (l *topicLister) unwatchTopics(command *pb.Watch) {
	if w := l.get(command.GetWatcher()); w != nil {
		w.close()
	}
	l.conn.succeed(command.GetRequest())
}

// start refuses a pattern that it cannot apply, since clients take updates unfiltered. They then poll instead.
func (w *topicListWatcher) start(ctx context.Context, command *pb.Watch) (err error) {
	l := w.lister
	namespace := w.permission.topic.Namespace
	l.listing.Lock()
	defer l.listing.Unlock()
	w.filter, err = compilePattern(command.GetPattern())
	if err != nil {
		return err
	}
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
	for tasks.Await(ctx, changed) && tasks.Sleep(ctx, watchUpdateDelay) {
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

const (
	maxPattern = 1024
	// maxPatternSteps bounds what counted repeats expand to, and so the memory and time of a match.
	maxPatternSteps = 4096
)

// errUnmatchable is a pattern that may be sound in its client's language, which can then apply it itself.
var errUnmatchable = errcode.NotAllowed.Errorf("the broker matches only patterns in RE2 syntax, of up to %d bytes and with no large repeats", maxPattern)

// pattern matches whole names, without their scheme and partition number. The zero value matches all.
type pattern struct{ *regexp.Regexp }

func compilePattern(text string) (pattern, error) {
	if len(text) > maxPattern {
		return pattern{}, errUnmatchable
	}
	if scheme, rest, found := strings.Cut(text, "://"); found {
		text = rest
		if strings.HasPrefix(scheme, `\Q`) && !strings.Contains(scheme, `\E`) {
			text = `\Q` + rest
		}
	}
	parsed, err := syntax.Parse(text, syntax.Perl)
	if problem, ok := errors.AsType[*syntax.Error](err); ok && slices.Contains([]syntax.ErrorCode{
		syntax.ErrMissingParen, syntax.ErrUnexpectedParen, syntax.ErrMissingBracket, syntax.ErrMissingRepeatArgument, syntax.ErrTrailingBackslash,
	}, problem.Code) {
		return pattern{}, errcode.NotAllowed.Errorf("the topic pattern is not valid: %s", problem.Code)
	}
	if err != nil {
		return pattern{}, errUnmatchable
	}
	if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > maxPatternSteps {
		return pattern{}, errUnmatchable
	}
	whole, err := regexp.Compile(`^(?:` + parsed.String() + `)$`)
	if err != nil {
		return pattern{}, errUnmatchable
	}
	return pattern{whole}, nil
}

// pick returns the full names of the matching topics that are wanted, sorted, with their namespace as the client wrote it.
func (p pattern) pick(namespace string, topics []names.Topic, wanted func(names.Topic) bool) (picked []string) {
	for _, name := range topics {
		if !wanted(name) {
			continue
		}
		parent, _ := name.Partition()
		if _, subject, _ := strings.Cut(parent.Under(namespace), "://"); p.Regexp == nil || p.MatchString(subject) {
			picked = append(picked, name.Under(namespace))
		}
	}
	slices.Sort(picked)
	return picked
}

// hashOf returns what the Java client works out for the same sorted names.
func hashOf(sorted []string) string {
	sum := crc32.Checksum([]byte(strings.Join(sorted, ",")), crc32.MakeTable(crc32.Castagnoli))
	return hex.EncodeToString(binary.LittleEndian.AppendUint32(nil, sum))
}
