package topic

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	defaultInterval = time.Second
	// maxConcurrentChecks and checkTimeout keep a topic that cannot be read from holding up the others for long.
	maxConcurrentChecks = 16
	checkTimeout        = 5 * time.Second
)

// enforcer is the registry's state for the policies that reach beyond one topic.
type enforcer struct {
	tenants  *tenantQuotas
	scanList scanlist.List[*Topic]
	checking sync.Mutex // held for a round of checks
	// creating has a lock for each namespace with a limit, which is held while its topics are counted and one is made.
	creating    sync.Map
	compactions chan struct{} // has a token for each that is running
	// waitingReceipts counts the receipts that policy remoteAcks holds back, in all topics.
	waitingReceipts atomic.Int64
}

// startEnforcing starts the node's two rounds, which spare each topic a timer of its own.
func (r *Registry) startEnforcing(interval time.Duration) {
	interval = cmp.Or(interval, defaultInterval)
	r.enforcer.compactions = make(chan struct{}, maxConcurrentCompactions)
	r.enforcer.tenants = newTenantQuotas(r.node, r.catalog)
	r.tasks.Every(interval, func(context.Context) { r.enforcer.tenants.rebalance(r.Loaded) })
	r.tasks.Every(interval, func(ctx context.Context) { r.checkTopics(ctx, r.enforcer.scanList.Round(), time.Now()) })
}

// CheckPolicies applies to every topic the policies that depend on time, as of now.
func (r *Registry) CheckPolicies(ctx context.Context, now time.Time) {
	r.checkTopics(ctx, r.Loaded(), now)
}

func (r *Registry) checkTopics(ctx context.Context, topics []*Topic, now time.Time) {
	r.enforcer.checking.Lock()
	defer r.enforcer.checking.Unlock()
	for _, t := range topics {
		t.updateRelativeRates(now)
		t.measure(now)
	}
	due := slices.DeleteFunc(topics, func(t *Topic) bool { return !t.needsCheck(now) })
	tasks.Each(due, maxConcurrentChecks, func(t *Topic) {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		defer cancel()
		t.scanHandle.MarkActive()
		rules := t.rules.Load()
		err := errors.Join(
			t.expireSubscriptions(ctx, rules, now),
			t.checkBacklog(ctx, rules, now),
			t.replicateUnderPolicy(ctx, rules),
		)
		t.evictIfRefused()
		err = errors.Join(err, t.compactIfDue(now), t.ids.Save(ctx))
		t.announceEnds()
		if rules.inactive.Delete {
			err = errors.Join(err, r.deleteIfInactive(ctx, t, now))
		}
		if err != nil && !t.isClosed() {
			t.logger.Warn("a policy could not be applied, and will be tried again", "error", err)
		}
	})
}

// needsCheck reports whether a policy may have something to do. It does no I/O.
func (t *Topic) needsCheck(now time.Time) bool {
	r := t.rules.Load()
	if r.ttl > 0 || r.sizeQuota.limit > 0 || r.ageQuota.limit > 0 {
		if _, exists := t.backlogStart(r); exists {
			return true
		}
	}
	if t.lacksReplication(r) {
		return true
	}
	if t.ids.NeedsSave() {
		return true
	}
	if t.overAgeQuota.Load() || t.footprint.growthBlocked() != nil || t.compactionDue(now) {
		return true
	}
	if slices.ContainsFunc(*t.subsSnapshot.Load(), func(s *subscription) bool { return s.expired(r, now) }) {
		return true
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.inactive(r, now) || t.terminated() && t.consumers() > 0
}

// evictIfRefused closes the producers that would not be let in now. Their clients
// keep asking, and so learn why. Pausing their sockets instead would also stop
// the acks, on the same connections, that could end the wait.
func (t *Topic) evictIfRefused() {
	if t.checkProducersAllowed() != nil {
		t.evictProducers()
	}
}

func (t *Topic) isClosed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.closed
}
