package events

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
)

const (
	// followingCost is about what a namespace's journal and the goroutine that follows it take, in bytes.
	followingCost = 24 << 10
	// A set and a field take about so much besides their text.
	setCost, fieldCost = 640, 192
)

func (h topicSets) footprint() (bytes int64) {
	for _, s := range h {
		bytes += int64(setCost + 2*len(s.Topic))
		for name, f := range s.Fields {
			bytes += int64(fieldCost + len(name) + len(f.Value))
		}
	}
	return bytes
}

// charge counts more or fewer bytes for a view that is in use. v.mu is held.
func (s *Service) charge(namespace names.Namespace, v *policyCache, bytes int64) {
	if !v.released {
		v.charged += bytes
		s.memory.Add(namespace.Tenant, bytes)
	}
}

// checkMemory refuses a change that sets a policy while its tenant is full. It is for the node that has the journal:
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

// pruneEvery spaces out the walks through all of a journal's topics.
const pruneEvery = 2 * time.Second

// pruneUnderPressure has a journal forget the policies of deleted topics, once its tenant has need of the memory.
func (s *Service) pruneUnderPressure(ctx context.Context, j *PolicyLog) error {
	account := s.memory.Account(j.namespace.Tenant)
	defer account.Close()
	if !account.HalfFull() {
		return nil
	}
	return j.withLogLock(ctx, func(context.Context) error {
		if time.Since(j.pruned) >= pruneEvery {
			j.pruned = time.Now()
			j.prune()
		}
		return nil
	})
}

// prune keeps the topics that a snapshot would. Followers start afresh, since news cannot name a removal. The caller has the turn.
func (j *PolicyLog) prune() {
	// A lost event that comes back would be merged out of order, and needs the removals after it.
	if len(j.missing) > 0 {
		return
	}
	global, local := j.liveSets()
	j.mu.Lock()
	defer j.mu.Unlock()
	kept := map[string]versioned{}
	for _, s := range slices.Concat(global, local) {
		kept[s.Topic] = j.topics[s.Topic]
	}
	if len(kept) < len(j.topics) {
		j.topics, j.revision.Spell = kept, rand.Uint64()|1
		j.bumpRevision()
	}
}
