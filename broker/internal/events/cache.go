package events

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// policyCache is this node's copy of a policy log's state.
type policyCache struct {
	// Service.mu guards these.
	users int
	stop  context.CancelFunc // nil while nothing follows the policy log

	// applying is held from when an update is stored until the topics have applied it. So a caller that finds no newer
	// update knows that the topics are up to date.
	applying   sync.Mutex
	revision   atomic.Pointer[stateRevision]
	incomplete atomic.Bool

	mu       sync.Mutex
	topics   map[string]topicSets
	charged  int64
	released bool
}

// Follow keeps a namespace's policies cached for [Service.Cached], until Unfollow has been called as often. It does not
// block.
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

func (s *Service) Unfollow(namespace names.Namespace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	cache := s.caches[namespace]
	cache.users--
	if cache.users == 0 {
		delete(s.caches, namespace)
		cache.mu.Lock()
		s.charge(namespace, cache, -cache.charged)
		cache.released = true
		cache.mu.Unlock()
		if cache.stop != nil {
			cache.stop()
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
	cache := s.cacheOf(topic.Namespace)
	if cache == nil {
		return TopicPolicies{}
	}
	topic, _ = topic.Partition()
	cache.mu.Lock()
	sets := cache.topics[Key(topic)]
	cache.mu.Unlock()
	if sets == nil {
		return TopicPolicies{}
	}
	return sets.topicPolicies(s.catalog.Deletes.Generations(topic))
}

// Incomplete reports whether some events of a namespace have no sound copy, so that any of its topics may have a policy
// which Cached lacks.
func (s *Service) Incomplete(namespace names.Namespace) bool {
	cache := s.cacheOf(namespace)
	return cache != nil && cache.incomplete.Load()
}

// CatchUp returns once this node's topics have every change that was written in the region before the call.
func (s *Service) CatchUp(ctx context.Context, namespace names.Namespace) error {
	cache := s.cacheOf(namespace)
	if cache == nil {
		return nil
	}
	if used, err := s.hasEvents(ctx, namespace); !used {
		return err
	}
	for {
		known := cache.revision.Load()
		n, err := s.ask(ctx, rpcRequest{Namespace: namespace, Since: known})
		if err != nil || s.applyUpdate(namespace, cache, *known, n) {
			return err
		}
	}
}

// startFollowing is called with s.mu held.
func (s *Service) startFollowing(namespace names.Namespace) {
	cache := s.caches[namespace]
	if cache == nil || cache.stop != nil || s.flags[namespace].Revision == 0 {
		return
	}
	var ctx context.Context
	ctx, cache.stop = context.WithCancel(s.tasks.Context())
	s.tasks.Go(func(context.Context) { s.follow(ctx, namespace, cache) })
}

// follow goes on through any change of the policy log's owner. Meanwhile the topics keep the policies that they have.
func (s *Service) follow(ctx context.Context, namespace names.Namespace, cache *policyCache) {
	const warnAfter = 7 // failures in a row, which take about two seconds
	pauses := tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay}
	for failures := 0; s.keepFollowing(namespace, cache); {
		known := cache.revision.Load()
		n, err := s.ask(ctx, rpcRequest{Namespace: namespace, Poll: known})
		if err == nil {
			s.applyUpdate(namespace, cache, *known, n)
			failures = 0
			pauses.Reset()
			continue
		}
		if !pauses.Wait(ctx) {
			return
		}
		failures++
		if failures == warnAfter {
			s.logger.Warn("cannot follow a namespace's topic policies, and will keep trying", "namespace", namespace.String(), "error", err)
		}
	}
}

// keepFollowing reports whether the namespace is still in use and not deleted, and otherwise stops following it. If it
// is created again, its new flag starts that again.
func (s *Service) keepFollowing(namespace names.Namespace, cache *policyCache) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cache.users > 0 && s.flagIsCurrent(namespace, s.flags[namespace]) {
		return true
	}
	cache.stop()
	cache.stop = nil
	return false
}

// applyUpdate applies the answer to a request for the changes since the revision asked. It reports false if the answer
// and the cache have moved to different epochs since, as there is then no telling which is the later.
func (s *Service) applyUpdate(namespace names.Namespace, cache *policyCache, asked stateRevision, n update) bool {
	cache.applying.Lock()
	defer cache.applying.Unlock()
	held := cache.revision.Load()
	newEpoch := n.Cursor.Epoch != held.Epoch
	if newEpoch && asked.Epoch != held.Epoch {
		return false
	}
	if !newEpoch && n.Cursor.Version <= held.Version {
		return true
	}
	// It is set before the policies change and cleared after, so that no topic takes incomplete ones for whole.
	concernsAll := newEpoch || cache.incomplete.Load() != n.Incomplete
	cache.incomplete.CompareAndSwap(false, n.Incomplete)
	cache.mu.Lock()
	if newEpoch {
		cache.topics = make(map[string]topicSets, len(n.Topics))
		s.charge(namespace, cache, followingCost-cache.charged)
	}
	for topic, sets := range n.Topics {
		s.charge(namespace, cache, sets.footprint()-cache.topics[topic].footprint())
		cache.topics[topic] = sets
	}
	cache.mu.Unlock()
	cache.incomplete.Store(n.Incomplete)
	cache.revision.Store(&n.Cursor)
	s.host.Apply(namespace, func(topic string) bool { return concernsAll || n.Topics[topic] != nil })
	return true
}

const (
	// followingCost is about what a namespace's policy log and the goroutine that follows it take, in bytes.
	followingCost = 24 << 10
	// A set and a field take about so much besides their text.
	setCost, fieldCost = 640, 192
)

func (sets topicSets) footprint() (bytes int64) {
	for _, s := range sets {
		bytes += int64(setCost + 2*len(s.Topic))
		for name, f := range s.Fields {
			bytes += int64(fieldCost + len(name) + len(f.Value))
		}
	}
	return bytes
}

// charge counts more or fewer bytes for a cache that is in use. cache.mu is held.
func (s *Service) charge(namespace names.Namespace, cache *policyCache, bytes int64) {
	if !cache.released {
		cache.charged += bytes
		s.memory.Add(namespace.Tenant, bytes)
	}
}

// checkMemory refuses a change that sets a policy while its tenant is full. It is for the node that has the policy log:
// the one that took the admin call has checked before, but may not follow the namespace.
func (s *Service) checkMemory(r Change) error {
	account := s.memory.Account(r.Topic.Namespace.Tenant)
	defer account.Close()
	for _, value := range r.Values {
		if value != nil && string(value) != "null" && account.Full() {
			return account.Refusal()
		}
	}
	return nil
}
