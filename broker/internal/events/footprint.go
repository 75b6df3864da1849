package events

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
)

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
func (s *Service) checkMemory(r *writeRequest) error {
	if r == nil {
		return nil
	}
	account := s.memory.Account(r.Topic.Namespace.Tenant)
	defer account.Close()
	for _, value := range r.Values {
		if value != nil && string(value) != "null" && account.Full() {
			return account.Refusal()
		}
	}
	return nil
}

// pruneEvery spaces out the walks through all of a policy log's topics.
const pruneEvery = 2 * time.Second

// pruneUnderPressure has a policy log forget the policies of deleted topics, once its tenant has need of the memory.
func (s *Service) pruneUnderPressure(ctx context.Context, pl *PolicyLog) error {
	account := s.memory.Account(pl.namespace.Tenant)
	defer account.Close()
	if !account.HalfFull() {
		return nil
	}
	return pl.withLogLock(ctx, func(context.Context) error {
		if time.Since(pl.pruned) >= pruneEvery {
			pl.pruned = time.Now()
			pl.prune()
		}
		return nil
	})
}

// prune drops the topics that a snapshot would leave out. It starts a new epoch, since an update cannot express a
// removal. logLock is held.
func (pl *PolicyLog) prune() {
	// A lost event that comes back would be merged out of order, and needs the removals after it.
	if len(pl.missing) > 0 {
		return
	}
	global, local := pl.liveSets()
	pl.mu.Lock()
	defer pl.mu.Unlock()
	kept := map[string]versioned{}
	for _, s := range slices.Concat(global, local) {
		kept[s.Topic] = pl.topics[s.Topic]
	}
	if len(kept) < len(pl.topics) {
		pl.topics, pl.revision.Epoch = kept, rand.Uint64()|1
		pl.bumpRevision()
	}
}
