package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	loadTimeout  = 30 * time.Second
	closeTimeout = 10 * time.Second
	// deleteCheckTimeout leaves time to close a log that is too long to check.
	deleteCheckTimeout = closeTimeout / 5

	minRetryDelay = 50 * time.Millisecond
	maxRetryDelay = 5 * time.Second
)

// state is how far a topic is on its way through this node:
//
//	loading -> serving <-> adopting
//	           serving or adopting -> deleting
//	any state -> closing, which ends with the name being released
type state int32

const (
	loading state = iota
	serving
	// adopting is serving, while the log is being moved to a later generation.
	adopting
	// deleting follows no change of the catalog, in which its delete is being recorded.
	deleting
	closing
)

// topicHandle tracks a topic on this node, from the start of loading to the end of closing.
type topicHandle struct {
	name       names.Topic
	lease      *cluster.BundleLease
	policySync *policySync
	create     bool
	createErr  error // why the topic is not made after all, if it is missing
	// cancelLoad is nil once loading has ended, which frees its context.
	cancelLoad atomic.Pointer[context.CancelFunc]

	// state becomes closing at any time. From serving on, every other change is made under resolveMu.
	state     atomic.Int32
	topic     atomic.Pointer[topic.Topic]
	loaded    chan struct{} // closed once topic or loadErr is final
	loadErr   error
	released  chan struct{} // closed once the name is free and closeErr and discarded are final
	closeErr  error
	discarded bool // the log went as it closed, because of a delete elsewhere

	// These are final before topic is set.
	policyLog      *events.PolicyLog  // if this is the topic of a namespace's events
	deleteConflict *deletion.Conflict // if the topic has been deleted elsewhere

	resolveMu  sync.Mutex // orders the applying of rules, and guards generation
	generation policy.Generation
}

func (h *topicHandle) is(s state) bool { return state(h.state.Load()) == s }

// move reports false if the handle is in another state than from.
func (h *topicHandle) move(from, to state) bool {
	return h.state.CompareAndSwap(int32(from), int32(to))
}

func (h *topicHandle) endLoad() {
	if cancel := h.cancelLoad.Swap(nil); cancel != nil {
		(*cancel)()
	}
}

func (h *topicHandle) notOpen() bool { return h.topic.Load() == nil || h.is(closing) }

// handleTable holds handles by namespace, so that a change to one costs nothing for the topics of the others.
type handleTable struct {
	byNamespace map[names.Namespace]map[localName]*topicHandle
	// partitions has again those that are partitions, by their topic and index.
	partitions map[names.Topic]map[int]*topicHandle
	count      int
}

// localName is a topic's name within its namespace.
type localName struct {
	persistent bool
	name       string
}

func localNameOf(name names.Topic) localName { return localName{name.Persistent, name.Local} }

func newHandleTable() handleTable {
	return handleTable{byNamespace: map[names.Namespace]map[localName]*topicHandle{}, partitions: map[names.Topic]map[int]*topicHandle{}}
}

func (t *handleTable) get(name names.Topic) *topicHandle {
	return t.byNamespace[name.Namespace][localNameOf(name)]
}

// of returns the handles of a topic and its partitions.
func (t *handleTable) of(name names.Topic) []*topicHandle {
	all := slices.Collect(maps.Values(t.partitions[name]))
	if handle := t.get(name); handle != nil {
		all = append(all, handle)
	}
	return all
}

func (t *handleTable) add(h *topicHandle) {
	putNested(t.byNamespace, h.name.Namespace, localNameOf(h.name), h)
	if parent, index := h.name.Partition(); index >= 0 {
		putNested(t.partitions, parent, index, h)
	}
	t.count++
}

// remove reports whether the namespace has no handle left.
func (t *handleTable) remove(name names.Topic) (last bool) {
	t.count--
	parent, index := name.Partition()
	deleteNested(t.partitions, parent, index)
	return deleteNested(t.byNamespace, name.Namespace, localNameOf(name))
}

func putNested[Outer, Inner comparable](m map[Outer]map[Inner]*topicHandle, outer Outer, inner Inner, h *topicHandle) {
	if m[outer] == nil {
		m[outer] = map[Inner]*topicHandle{}
	}
	m[outer][inner] = h
}

func deleteNested[Outer, Inner comparable](m map[Outer]map[Inner]*topicHandle, outer Outer, inner Inner) (last bool) {
	delete(m[outer], inner)
	last = len(m[outer]) == 0
	if last {
		delete(m, outer)
	}
	return last
}

func (t *handleTable) in(wanted func(names.Namespace) bool) (all []*topicHandle) {
	for namespace, handles := range t.byNamespace {
		if wanted(namespace) {
			all = slices.AppendSeq(all, maps.Values(handles))
		}
	}
	return all
}

// load returns the handle of an open topic. Those who ask at once share one load,
// which goes on if they give up.
func (r *Registry) load(ctx context.Context, name names.Topic, lease *cluster.BundleLease, create bool) (*topicHandle, error) {
	for {
		handle := r.handleFor(name, lease, create)
		if handle == nil {
			return nil, topic.ErrUnloading(name)
		}
		if err := await(ctx, handle.loaded, name); err != nil {
			return nil, err
		}
		if handle.lease != lease || (handle.loadErr == nil && r.deletedSinceLoad(handle)) {
			r.startClose(handle, false)
		} else if handle.loadErr != nil && (handle.create || !create) && (create || handle.createErr == nil) {
			return nil, handle.loadErr
		} else if handle.loadErr == nil && !handle.is(closing) {
			return handle, nil
		}
		if err := await(ctx, handle.released, name); err != nil {
			return nil, err
		}
	}
}

// handleFor returns a name's handle, starting a load if it has none. It returns nil
// once the lease has ended, so Release sees every handle that it has to close.
func (r *Registry) handleFor(name names.Topic, lease *cluster.BundleLease, create bool) *topicHandle {
	r.mu.Lock()
	defer r.mu.Unlock()
	if lease.Ended() {
		return nil
	}
	if handle := r.handles.get(name); handle != nil {
		return handle
	}
	ctx, abort := context.WithCancel(r.tasks.Context())
	handle := &topicHandle{
		name: name, lease: lease, policySync: r.policySyncs[lease], create: create,
		loaded: make(chan struct{}), released: make(chan struct{}),
	}
	handle.cancelLoad.Store(&abort)
	if !r.tasks.Go(func(context.Context) { r.runLoad(ctx, handle) }) {
		abort()
		return nil
	}
	r.handles.add(handle)
	return handle
}

func (r *Registry) runLoad(ctx context.Context, handle *topicHandle) {
	defer close(handle.loaded)
	defer handle.endLoad()
	name, logger := handle.name, r.Logger.With("topic", handle.name.String())
	if handle.create {
		var release func()
		release, handle.createErr = r.reserveTopic(ctx, name)
		defer release()
	}
	log, err := r.prepare(ctx, handle, logger)
	if err != nil {
		handle.loadErr = errcode.Unavailable.Errorf("loading topic %s: %v", name, err)
		if errors.Is(err, storage.ErrNoLog) {
			handle.loadErr = cmp.Or(handle.createErr, errcode.NotFound.Errorf("topic %s does not exist", name))
		}
		r.releaseHandle(handle)
		return
	}
	o := topic.Options{Name: name, Log: log, Logger: logger, Hooks: r.Losses.Hooks(&handle.name, log)}
	o.Hooks.Schemas = r.Schemas.Gate(name)
	if handle.policyLog != nil {
		o.Notify = handle.policyLog.Notify
	}
	t := topic.New(r.env, o)
	handle.move(loading, serving)
	// The topic is published before its policies are read, so a change is applied either here or by its watcher.
	handle.topic.Store(t)
	r.resolve(handle)
	t.ServeReplicatedSubscriptions()
	if handle.policyLog != nil {
		handle.policyLog.Notify()
	}
	if handle.deleteConflict != nil {
		r.reportDeleteConflict(handle)
	}
}

// reserveTopic charges for a topic while it is being made, or says why there is no room.
func (r *Registry) reserveTopic(ctx context.Context, name names.Topic) (release func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	inherited, err := r.Directory.InheritedSubscriptions(ctx, name)
	if err != nil {
		return func() {}, errcode.Unavailable.Errorf("topic %s cannot be made yet: %v", name, err)
	}
	return quota.ReserveTopic(r.Memory.Topics, name, slices.Collect(maps.Keys(inherited)))
}

// prepare opens a handle's log, and reads what the topic needs before it may serve.
func (r *Registry) prepare(ctx context.Context, handle *topicHandle, logger *slog.Logger) (*storage.Log, error) {
	log, err := r.openLog(ctx, handle, storage.LogOptions{
		Guard: handle.lease.Guard, NonPersistent: !handle.name.Persistent,
		OnAppend: func() {
			if t := handle.topic.Load(); t != nil {
				t.Appended()
			}
		},
		OnFail: func(err error) {
			logger.Warn("reloading a topic whose log has failed", "error", err)
			r.reload(handle)
		},
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if !events.IsTopic(handle.name) {
		err = r.awaitPolicySync(ctx, handle.policySync, handle.name.Namespace)
		if err != nil {
			err = fmt.Errorf("its namespace's topic policies cannot be read yet: %w", err)
		} else if handle.deleteConflict == nil {
			err = r.Directory.Inherit(ctx, handle.name, log)
		}
	} else if err = r.Events.Announce(ctx, handle.name.Namespace, handle.generation, handle.lease.Guard); err == nil {
		// Nothing is written to the policy log before the handle has its topic.
		awaitOrigin := func(ctx context.Context) error { return handle.topic.Load().Replica().AwaitOrigin(ctx) }
		handle.policyLog, err = events.OpenPolicyLog(ctx, handle.name.Namespace, log, awaitOrigin, r.Catalog, logger)
	}
	if err != nil {
		r.closeLog(handle, log)
		return nil, err
	}
	return log, nil
}

// openLog opens a handle's log, and acts on any delete that it has missed.
func (r *Registry) openLog(ctx context.Context, handle *topicHandle, o storage.LogOptions) (*storage.Log, error) {
	for {
		log, err := r.openOrCreate(ctx, handle, o)
		if err != nil {
			return nil, err
		}
		// Nothing can append to the log meanwhile, since it has no topic yet.
		var shouldDelete bool
		handle.generation, err = policy.ParseGeneration(log.Generation())
		if err == nil {
			shouldDelete, handle.deleteConflict, err = r.Deletions.Check(ctx, handle.name, handle.generation, log)
		}
		if err != nil {
			r.closeLog(handle, log)
			return nil, err
		}
		if !shouldDelete {
			return log, nil
		}
		if err := r.discardLog(handle, log); err != nil {
			return nil, err
		}
	}
}

func (r *Registry) openOrCreate(ctx context.Context, handle *topicHandle, o storage.LogOptions) (*storage.Log, error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if handle.create && handle.createErr == nil {
		// A log made in a generation that is over would be taken for the deleted topic.
		if err := r.Catalog.Refresh(ctx); err != nil {
			return nil, err
		}
		if err := r.Deletions.ApplyRemote(ctx, handle.name); err != nil {
			return nil, err
		}
		o.Generation = r.Catalog.Deletes.Generations(handle.name).Current.String()
		_, o.Create = r.Catalog.Namespaces.Get(handle.name.Namespace)
		if parent, index := handle.name.Partition(); index >= 0 {
			if err := r.Catalog.Partitions.RecordUsed(ctx, parent); err != nil {
				return nil, err
			}
		}
	}
	return r.Storage.OpenLog(ctx, handle.name.LogName(), o)
}

// closeLog is for a log that no topic has been made of.
func (r *Registry) closeLog(handle *topicHandle, log *storage.Log) {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Close(ctx); err != nil {
		r.Logger.Warn("the topic did not close cleanly", "topic", handle.name.String(), "error", err)
	}
}

func (r *Registry) noteDiscarded(handle *topicHandle) {
	r.Logger.Info("deleted this region's copy of a deleted topic", "topic", handle.name.String())
}

func (r *Registry) discardLog(handle *topicHandle, log *storage.Log) error {
	ctx, cancel := context.WithTimeout(r.tasks.Context(), closeTimeout)
	defer cancel()
	if err := log.Delete(ctx); err != nil {
		return err
	}
	r.noteDiscarded(handle)
	if events.IsTopic(handle.name) {
		return r.Events.Withdraw(ctx, handle.name.Namespace, handle.lease.Guard)
	}
	return nil
}

// startClose starts closing or deleting a handle's topic, and reports false if that
// had been started before. It does not block.
func (r *Registry) startClose(handle *topicHandle, deleteLog bool) bool {
	if state(handle.state.Swap(int32(closing))) == closing {
		return false
	}
	handle.endLoad()
	return r.tasks.Go(func(ctx context.Context) {
		<-handle.loaded
		if handle.loadErr != nil {
			return
		}
		ctx, cancel := context.WithTimeout(ctx, closeTimeout)
		defer cancel()
		if handle.policyLog != nil {
			handle.policyLog.Close()
		}
		handle.closeErr = handle.topic.Load().Close(ctx, func(ctx context.Context) bool {
			handle.discarded = !deleteLog && r.endedByDelete(ctx, handle)
			return deleteLog || handle.discarded
		})
		if handle.closeErr != nil {
			handle.discarded = false
			r.Logger.Warn("the topic did not close cleanly", "topic", handle.name.String(), "error", handle.closeErr)
		} else if handle.discarded {
			r.noteDiscarded(handle)
		}
		r.releaseHandle(handle)
	})
}

func (r *Registry) releaseHandle(handle *topicHandle) {
	handle.state.Store(int32(closing))
	r.mu.Lock()
	last := r.handles.remove(handle.name)
	r.mu.Unlock()
	if last {
		r.Rules.Forget(handle.name.Namespace)
	}
	close(handle.released)
}

// reload closes a topic and loads it again. It does not block.
func (r *Registry) reload(handle *topicHandle) {
	r.startClose(handle, false)
	r.tasks.Go(func(ctx context.Context) {
		// The pause keeps a log that fails as soon as it opens from spinning.
		if tasks.Await(ctx, handle.released) && !handle.discarded && tasks.Sleep(ctx, minRetryDelay) {
			r.retryLoad(ctx, handle.lease, func() error { return r.loadInBackground(ctx, handle.name, handle.lease) })
		}
	})
}

// loadInBackground loads a topic that no client has asked for, and waits for that. A topic that has been deleted is no
// error.
func (r *Registry) loadInBackground(ctx context.Context, name names.Topic, lease *cluster.BundleLease) error {
	_, err := r.load(ctx, name, lease, false)
	return errcode.Ignore(errcode.NotFound, err)
}

// retryLoad repeats an attempt until it succeeds or the lease ends.
func (r *Registry) retryLoad(ctx context.Context, lease *cluster.BundleLease, attempt func() error) {
	for pauses := (tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay}); ctx.Err() == nil; {
		err := attempt()
		if err == nil || lease.Ended() || ctx.Err() != nil {
			return
		}
		pause := pauses.Next()
		r.Logger.Warn("a topic cannot be loaded yet", "retry", pause, "error", err)
		tasks.Sleep(ctx, pause)
	}
}

func await(ctx context.Context, event <-chan struct{}, name names.Topic) error {
	if !tasks.Await(ctx, event) {
		return errcode.Unavailable.Errorf("waiting for topic %s: %v", name, ctx.Err())
	}
	return nil
}
