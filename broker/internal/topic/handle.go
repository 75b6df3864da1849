package topic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const (
	loadTimeout  = 30 * time.Second
	closeTimeout = 10 * time.Second

	minRetryDelay = 50 * time.Millisecond
	maxRetryDelay = 5 * time.Second
)

// topicHandle tracks a topic on this node, from the start of loading to the end of closing. A name has one handle at a
// time, and so one open log.
type topicHandle struct {
	name       names.Topic
	lease      *cluster.BundleLease
	policySync *policySync
	create     bool
	createErr  error // why the topic is not made after all, if it is missing
	cancelLoad context.CancelFunc

	topic    atomic.Pointer[Topic]
	loaded   chan struct{} // closed once topic or loadErr is final
	loadErr  error
	released chan struct{} // closed once the name is free and closeErr is final
	closeErr error
	closing  bool // guarded by Registry.mu

	// These are final before topic is set.
	policyLog      *events.PolicyLog // if this is the topic of a namespace's events
	deleteConflict *deleteConflict   // if the topic has been deleted elsewhere

	resolveMu          sync.Mutex // guards the rest
	generation         policy.Generation
	adopting, deleting bool
}

// load returns the handle of an open topic. Those who ask at once share one load,
// which goes on if they give up.
func (r *Registry) load(ctx context.Context, name names.Topic, lease *cluster.BundleLease, create bool) (*topicHandle, error) {
	for {
		handle := r.handleFor(name, lease, create)
		if handle == nil {
			return nil, errUnloading(name)
		}
		if err := await(ctx, handle.loaded, name); err != nil {
			return nil, err
		}
		if handle.lease != lease || (handle.loadErr == nil && r.deletedSinceLoad(handle)) {
			r.startClose(handle, false)
		} else if handle.loadErr != nil && (handle.create || !create) && (create || handle.createErr == nil) {
			return nil, handle.loadErr
		} else if handle.loadErr == nil && !r.isClosing(handle) {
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
	if handle := r.handles[name]; handle != nil {
		return handle
	}
	ctx, abort := context.WithCancel(r.tasks.Context())
	handle := &topicHandle{
		name: name, lease: lease, policySync: r.policySyncs[lease], create: create, cancelLoad: abort,
		loaded: make(chan struct{}), released: make(chan struct{}),
	}
	if !r.tasks.Go(func(context.Context) { r.runLoad(ctx, handle) }) {
		abort()
		return nil
	}
	r.handles[name] = handle
	return handle
}

func (r *Registry) runLoad(ctx context.Context, handle *topicHandle) {
	defer close(handle.loaded)
	defer handle.cancelLoad()
	logger := r.logger.With("topic", handle.name.String())
	if handle.create {
		var release func()
		release, handle.createErr = r.reserveTopic(ctx, handle.name)
		defer release()
	}
	log, err := r.prepare(ctx, handle, logger)
	if err != nil {
		handle.loadErr = refuse(Unavailable, "loading topic %s: %v", handle.name, err)
		if errors.Is(err, storage.ErrNoLog) {
			handle.loadErr = cmp.Or(handle.createErr, refuse(NotFound, "topic %s does not exist", handle.name))
		}
		r.releaseHandle(handle)
		return
	}
	t := r.newTopic(handle.name, log, logger)
	// The topic is published before its policies are read, so a change is applied either here or by resolveAll.
	handle.topic.Store(t)
	r.resolve(handle)
	t.replica.Subscriptions().Serve(subscriptionHost{t, r})
	if handle.policyLog != nil {
		handle.policyLog.Notify()
	}
	if handle.deleteConflict != nil {
		r.reportDeleteConflict(handle)
	}
}

// prepare opens a handle's log, and reads what the topic needs before it may serve.
func (r *Registry) prepare(ctx context.Context, handle *topicHandle, logger *slog.Logger) (*storage.Log, error) {
	log, err := r.openLog(ctx, handle, storage.LogOptions{
		Guard: handle.lease.Guard, NonPersistent: !handle.name.Persistent,
		OnAppend: func() {
			if t := handle.topic.Load(); t != nil {
				t.appended()
				if handle.policyLog != nil {
					handle.policyLog.Notify()
				}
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
		if err = r.awaitPolicySync(ctx, handle); err != nil {
			err = fmt.Errorf("its namespace's topic policies cannot be read yet: %w", err)
		} else {
			err = r.inheritSubscriptions(ctx, handle, log)
		}
	} else if err = r.events.Announce(ctx, handle.name.Namespace, handle.generation, handle.lease.Guard); err == nil {
		// Nothing is written to the policy log before the handle has its topic.
		awaitOrigin := func(ctx context.Context) error { return handle.topic.Load().replica.AwaitOrigin(ctx) }
		handle.policyLog, err = events.OpenPolicyLog(ctx, handle.name.Namespace, log, awaitOrigin, r.catalog, logger)
	}
	if err != nil {
		r.closeLog(handle, log)
		return nil, err
	}
	return log, nil
}

// startClose starts closing or deleting a handle's topic, and reports false if that
// had been started before. It does not block.
func (r *Registry) startClose(handle *topicHandle, deleting bool) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if handle.closing {
		return false
	}
	handle.closing = true
	handle.cancelLoad()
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
		t := handle.topic.Load()
		handle.closeErr = t.close(ctx, deleting)
		if handle.closeErr != nil {
			t.logger.Warn("the topic did not close cleanly", "error", handle.closeErr)
		}
		r.releaseHandle(handle)
	})
}

func (r *Registry) releaseHandle(handle *topicHandle) {
	r.mu.Lock()
	defer r.mu.Unlock()
	handle.closing = true
	delete(r.handles, handle.name)
	close(handle.released)
}

func (r *Registry) isClosing(handle *topicHandle) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return handle.closing
}

// reload closes a topic and loads it again. It does not block.
func (r *Registry) reload(handle *topicHandle) {
	r.startClose(handle, false)
	r.tasks.Go(func(ctx context.Context) {
		// The pause keeps a log that fails as soon as it opens from spinning.
		if await(ctx, handle.released, handle.name) == nil && tasks.Sleep(ctx, minRetryDelay) {
			r.retryLoad(ctx, handle.lease, func() error { return r.loadInBackground(ctx, handle.name, handle.lease) })
		}
	})
}

// loadInBackground loads a topic that no client has asked for, and waits for that. A topic that has been deleted is no
// error.
func (r *Registry) loadInBackground(ctx context.Context, name names.Topic, lease *cluster.BundleLease) error {
	if _, err := r.load(ctx, name, lease, false); CodeOf(err) != NotFound {
		return err
	}
	return nil
}

// retryLoad repeats an attempt until it succeeds or the lease ends.
func (r *Registry) retryLoad(ctx context.Context, lease *cluster.BundleLease, attempt func() error) {
	for pause := minRetryDelay; ; pause = min(2*pause, maxRetryDelay) {
		err := attempt()
		if err == nil || lease.Ended() || ctx.Err() != nil {
			return
		}
		r.logger.Warn("a topic cannot be loaded yet", "retry", pause, "error", err)
		if !tasks.Sleep(ctx, pause) {
			return
		}
	}
}

func await(ctx context.Context, event <-chan struct{}, name names.Topic) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return refuse(Unavailable, "waiting for topic %s: %v", name, ctx.Err())
	}
}
