package events

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// policyCache is this node's copy of a journal's state.
type policyCache struct {
	// Service.mu guards these.
	users int
	stop  context.CancelFunc // nil while nothing follows the journal

	// applying is held from taking news in until the topics have it, so that whoever finds
	// nothing new knows that they do.
	applying sync.Mutex
	revision atomic.Pointer[stateRevision]
	// incomplete says that the journal lacks events.
	incomplete atomic.Bool

	mu       sync.Mutex
	topics   map[string]topicSets
	charged  int64
	released bool
}

// Follow keeps a namespace's policies at hand for Own, until Leave has been called as often. It does not block.
func (s *Service) Follow(namespace names.Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.caches[namespace] == nil {
		s.caches[namespace] = &policyCache{}
		s.caches[namespace].revision.Store(&stateRevision{})
	}
	s.caches[namespace].users++
	s.startFollowing(namespace)
}

// Unfollow undoes one Follow.
func (s *Service) Unfollow(namespace names.Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.caches[namespace]
	v.users--
	if v.users == 0 {
		delete(s.caches, namespace)
		v.mu.Lock()
		s.charge(namespace, v, -v.charged)
		v.released = true
		v.mu.Unlock()
		if v.stop != nil {
			v.stop()
		}
	}
}

func (s *Service) cacheOf(namespace names.Namespace) *policyCache {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.caches[namespace]
}

// Cached returns a topic's policies as far as this node has followed them. Those of a partition are its topic's.
func (s *Service) Cached(topic names.Topic) TopicPolicies {
	v := s.cacheOf(topic.Namespace)
	if v == nil {
		return TopicPolicies{}
	}
	topic, _ = topic.Partition()
	v.mu.Lock()
	h := v.topics[Key(topic)]
	v.mu.Unlock()
	if h == nil {
		return TopicPolicies{}
	}
	return h.topicPolicies(s.catalog.Generations(topic))
}

// CatchUp returns once this node's topics have every change that was written in the region before the call.
func (s *Service) CatchUp(ctx context.Context, namespace names.Namespace) error {
	v := s.cacheOf(namespace)
	if v == nil {
		return nil
	}
	if used, err := s.hasEvents(ctx, namespace); !used {
		return err
	}
	for {
		known := v.revision.Load()
		n, err := s.ask(ctx, rpcRequest{Namespace: namespace, Since: known})
		if err != nil || s.applyUpdate(namespace, v, *known, n) {
			return err
		}
	}
}

// startFollowing is called with s.mu held.
func (s *Service) startFollowing(namespace names.Namespace) {
	v := s.caches[namespace]
	if v == nil || v.stop != nil || s.flags[namespace].Revision == 0 {
		return
	}
	var ctx context.Context
	ctx, v.stop = context.WithCancel(s.tasks.Context())
	s.tasks.Go(func(context.Context) { s.follow(ctx, namespace, v) })
}

// follow goes on through any change of the journal's owner. Meanwhile the topics keep the policies that they have.
func (s *Service) follow(ctx context.Context, namespace names.Namespace, v *policyCache) {
	for pause := minRetryDelay; s.keepFollowing(namespace, v); {
		known := v.revision.Load()
		n, err := s.ask(ctx, rpcRequest{Namespace: namespace, Poll: known})
		if err == nil {
			s.applyUpdate(namespace, v, *known, n)
			pause = minRetryDelay
			continue
		}
		if !tasks.Sleep(ctx, pause) {
			return
		}
		if pause < maxRetryDelay && 2*pause >= maxRetryDelay {
			s.logger.Warn("cannot follow a namespace's topic policies, and will keep trying", "namespace", namespace.String(), "error", err)
		}
		pause = min(2*pause, maxRetryDelay)
	}
}

// keepFollowing stops following a namespace that has been deleted. The flag of its next life starts that again.
func (s *Service) keepFollowing(namespace names.Namespace, v *policyCache) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if v.users > 0 && s.flagIsCurrent(namespace, s.flags[namespace]) {
		return true
	}
	v.stop()
	v.stop = nil
	return false
}

// applyUpdate applies the answer to a call that named a cursor. It reports false if the view has meanwhile moved
// to a third spell, since there is then no telling which is the later.
func (s *Service) applyUpdate(namespace names.Namespace, v *policyCache, asked stateRevision, n update) bool {
	v.applying.Lock()
	defer v.applying.Unlock()
	held := v.revision.Load()
	afresh := n.Cursor.Spell != held.Spell
	if afresh && asked.Spell != held.Spell {
		return false
	}
	if !afresh && n.Cursor.Version <= held.Version {
		return true
	}
	// It is set before the policies change and cleared after, so that no topic takes incomplete ones for whole.
	concernsAll := afresh || v.incomplete.Load() != n.Incomplete
	v.incomplete.CompareAndSwap(false, n.Incomplete)
	v.mu.Lock()
	if afresh {
		v.topics = make(map[string]topicSets, len(n.Topics))
		s.charge(namespace, v, followingCost-v.charged)
	}
	for topic, h := range n.Topics {
		s.charge(namespace, v, h.footprint()-v.topics[topic].footprint())
		v.topics[topic] = h
	}
	v.mu.Unlock()
	v.incomplete.Store(n.Incomplete)
	v.revision.Store(&n.Cursor)
	s.host.Apply(namespace, func(topic string) bool { return concernsAll || n.Topics[topic] != nil })
	return true
}
