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

// topicHandle is one spell of a topic being on this node, from the start of loading to
// the end of closing. A name has one slot at a time, and so one open log.
type topicHandle struct {
	name       names.Topic
	lease      *cluster.BundleLease
	policySync *policySync
	create     bool
	createErr  error              // why the topic is not made after all, if it is missing
	cancelLoad context.CancelFunc // of the load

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

// load returns the slot of an open topic. Those who ask at once share one load,
// which goes on if they give up.
func (r *Registry) load(ctx context.Context, name names.Topic, lease *cluster.BundleLease, create bool) (*topicHandle, error) {
	for {
		s := r.handleFor(name, lease, create)
		if s == nil {
			return nil, errUnloading(name)
		}
		if err := await(ctx, s.loaded, name); err != nil {
			return nil, err
		}
		if s.lease != lease || (s.loadErr == nil && r.deletedSinceLoad(s)) {
			r.startClose(s, false)
		} else if s.loadErr != nil && (s.create || !create) && (create || s.createErr == nil) {
			return nil, s.loadErr
		} else if s.loadErr == nil && !r.isClosing(s) {
			return s, nil
		}
		if err := await(ctx, s.released, name); err != nil {
			return nil, err
		}
	}
}

// handleFor returns a name's slot, starting a load if it has none. It returns nil
// once the lease has ended, so Release sees every slot that it has to close.
func (r *Registry) handleFor(name names.Topic, lease *cluster.BundleLease, create bool) *topicHandle {
	r.mu.Lock()
	defer r.mu.Unlock()
	if lease.Ended() {
		return nil
	}
	if s := r.handles[name]; s != nil {
		return s
	}
	ctx, abort := context.WithCancel(r.tasks.Context())
	s := &topicHandle{
		name: name, lease: lease, policySync: r.policySyncs[lease], create: create, cancelLoad: abort,
		loaded: make(chan struct{}), released: make(chan struct{}),
	}
	if !r.tasks.Go(func(context.Context) { r.runLoad(ctx, s) }) {
		abort()
		return nil
	}
	r.handles[name] = s
	return s
}

func (r *Registry) runLoad(ctx context.Context, s *topicHandle) {
	defer close(s.loaded)
	defer s.cancelLoad()
	logger := r.logger.With("topic", s.name.String())
	if s.create {
		var release func()
		release, s.createErr = r.reserveTopic(ctx, s.name)
		defer release()
	}
	log, err := r.prepare(ctx, s, logger)
	if err != nil {
		s.loadErr = refuse(Unavailable, "loading topic %s: %v", s.name, err)
		if errors.Is(err, storage.ErrNoLog) {
			s.loadErr = cmp.Or(s.createErr, refuse(NotFound, "topic %s does not exist", s.name))
		}
		r.releaseHandle(s)
		return
	}
	t := r.newTopic(s.name, log, logger)
	// In this order, a change of policy is seen either here or by whoever brings the news.
	s.topic.Store(t)
	r.resolve(s)
	t.replica.Subscriptions().Serve(subscriptionHost{t, r})
	if s.policyLog != nil {
		s.policyLog.Notify()
	}
	if s.deleteConflict != nil {
		r.reportDeleteConflict(s)
	}
}

// prepare opens a slot's log, and reads what the topic needs before it may serve.
func (r *Registry) prepare(ctx context.Context, s *topicHandle, logger *slog.Logger) (*storage.Log, error) {
	log, err := r.openLog(ctx, s, storage.LogOptions{
		Guard: s.lease.Guard, NonPersistent: !s.name.Persistent,
		OnAppend: func() {
			if t := s.topic.Load(); t != nil {
				t.appended()
				if s.policyLog != nil {
					s.policyLog.Notify()
				}
			}
		},
		OnFail: func(err error) {
			logger.Warn("reloading a topic whose log has failed", "error", err)
			r.reload(s)
		},
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	if !events.IsTopic(s.name) {
		if err = r.awaitPolicySync(ctx, s); err != nil {
			err = fmt.Errorf("its namespace's topic policies cannot be read yet: %w", err)
		} else {
			err = r.inheritSubscriptions(ctx, s, log)
		}
	} else if err = r.events.Announce(ctx, s.name.Namespace, s.generation, s.lease.Guard); err == nil {
		// Nothing is written to the journal before the slot has its topic.
		awaitOrigin := func(ctx context.Context) error { return s.topic.Load().replica.AwaitOrigin(ctx) }
		s.policyLog, err = events.OpenPolicyLog(ctx, s.name.Namespace, log, awaitOrigin, r.catalog, logger)
	}
	if err != nil {
		r.closeLog(s, log)
		return nil, err
	}
	return log, nil
}

// startClose starts closing or deleting a slot's topic, and reports false if that
// had been started before. It does not block.
func (r *Registry) startClose(s *topicHandle, deleting bool) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s.closing {
		return false
	}
	s.closing = true
	s.cancelLoad()
	return r.tasks.Go(func(ctx context.Context) {
		<-s.loaded
		if s.loadErr != nil {
			return
		}
		ctx, cancel := context.WithTimeout(ctx, closeTimeout)
		defer cancel()
		if s.policyLog != nil {
			s.policyLog.Close()
		}
		t := s.topic.Load()
		s.closeErr = t.close(ctx, deleting)
		if s.closeErr != nil {
			t.logger.Warn("the topic did not close cleanly", "error", s.closeErr)
		}
		r.releaseHandle(s)
	})
}

func (r *Registry) releaseHandle(s *topicHandle) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.closing = true
	delete(r.handles, s.name)
	close(s.released)
}

func (r *Registry) isClosing(s *topicHandle) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return s.closing
}

// reload closes a topic and loads it again. It does not block.
func (r *Registry) reload(s *topicHandle) {
	r.startClose(s, false)
	r.tasks.Go(func(ctx context.Context) {
		// The pause keeps a log that fails as soon as it opens from spinning.
		if await(ctx, s.released, s.name) == nil && tasks.Sleep(ctx, minRetryDelay) {
			r.retryLoad(ctx, s.lease, func() error { return r.loadInBackground(ctx, s.name, s.lease) })
		}
	})
}

// loadInBackground loads a topic for no client, unless it has been deleted.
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
