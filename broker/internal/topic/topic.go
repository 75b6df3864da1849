package topic

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dedup"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Topic is one loaded topic. While nothing happens on it, it has no goroutine or timer.
type Topic struct {
	name         names.Topic
	region       string
	logger       *slog.Logger
	log          *storage.Log
	replica      *replicator.Topic
	receipts     receipts
	ids          *messageid.Topic
	otherRegions servingRegions
	// forwarder stands in for replica if the topic is non-persistent.
	forwarder *forwarder

	compactor compactor
	// maxSubscriptions is the node's limit, which no policy lifts.
	maxSubscriptions int
	footprint        footprint

	in, out dispatch.Meter
	// unsplittableBatches counts those that deduplication had to store whole.
	unsplittableBatches atomic.Int64
	// subsSnapshot is a copy of subs that appends can walk without a lock.
	subsSnapshot atomic.Pointer[[]*subscription]
	// handoverBarrier is nil until a move has closed the clients.
	handoverBarrier atomic.Pointer[handoverBarrier]
	// subscriptionLock is held while a subscription is made, moved or deleted, which can take I/O.
	subscriptionLock chan struct{}

	policyMu                  sync.Mutex // orders changes of policy, and keeps them ahead of closing
	rules                     atomic.Pointer[rules]
	quotas                    *tenantQuotas
	tenant                    *tenantQuota
	publishRate, dispatchRate throttle.Throttle
	publishing                throttle.Chain    // publishRate and the tenant's bandwidth
	attempts                  subscribeAttempts // of consumers to attach
	lastUsed                  atomic.Int64      // in Unix milliseconds
	// overAgeQuota says that a subscription was beyond the quota by age when it was last checked.
	overAgeQuota atomic.Bool
	scanHandle   scanlist.Handle[*Topic]
	// Only the registry's round of checks uses these.
	oldestInBacklog, oldestUnacked, oldestUnexpired timedIndex

	mu        sync.Mutex
	closed    bool
	producers map[string]*Producer
	access    exclusiveAccess
	subs      map[string]*subscription

	ratesMu   sync.Mutex
	loadedAt  time.Time
	peerRates map[string]rateSamples
}

// newTopic returns a topic that takes no clients or copies until its policies are applied.
func (r *Registry) newTopic(name names.Topic, log *storage.Log, logger *slog.Logger) *Topic {
	t := &Topic{
		name: name, region: r.node.Region(), log: log, logger: logger, loadedAt: time.Now(),
		quotas: r.enforcer.tenants, tenant: r.enforcer.tenants.acquire(name.Namespace.Tenant),
		forwarder: r.forwarder, maxSubscriptions: r.maxSubscriptions, otherRegions: servingRegions{r, name.Namespace},
		subscriptionLock: make(chan struct{}, 1), producers: map[string]*Producer{}, subs: map[string]*subscription{},
	}
	t.ids = r.ids.Open(name.String(), log)
	t.footprint.open(r.memory, name)
	t.rules.Store(&rules{})
	log.SetProducerFormat(dedup.Format{})
	log.IndexTimes()
	t.compactor.semaphore = r.enforcer.compactions
	t.publishing = throttle.Chain{&t.publishRate, &t.tenant.bandwidth}
	for _, cursor := range log.Cursors() {
		t.subs[cursor.Name()] = t.newSubscription(cursor)
	}
	t.subsChanged()
	t.receipts.ofNode = &r.enforcer.waitingReceipts
	t.replica = r.replicator.Attach(name.String(), log, replicator.Hooks{
		Admit: t.checkCopiesAllowed, Schemas: r.schemas.Gate(name), OnPeerMarks: t.sendReceipts,
		Fetch:  (&fetcher{registry: r, topic: t}).ask,
		Others: originMarks{r, name}, AdmitAcks: t.footprint.admitAcks,
	})
	t.measure(time.Now())
	r.enforcer.scanList.Add(&t.scanHandle, t)
	return t
}

// Name returns the topic's name.
func (t *Topic) Name() names.Topic { return t.name }

// appended tells everyone who reads the log that it has grown.
func (t *Topic) appended() {
	for _, sub := range *t.subsSnapshot.Load() {
		sub.Notify()
	}
	t.replica.Notify()
	t.scanHandle.MarkActive()
	// A fast producer would be far beyond the quota by the next round of checks.
	if t.rules.Load().sizeQuota.blocks() {
		t.evictIfRefused()
	}
}

// subsChanged follows every change of t.subs. t.mu is held.
func (t *Topic) subsChanged() {
	t.subsSnapshot.Store(new(slices.Collect(maps.Values(t.subs))))
	t.touch()
	t.scanHandle.MarkActive()
}

// checkAdmitting returns why the topic takes no clients, if so. t.mu is held.
func (t *Topic) checkAdmitting() error {
	switch {
	case t.closed:
		return errUnloading(t.name)
	case !t.rules.Load().served:
		return errNotServed(t.name.Namespace, t.region)
	}
	return t.rules.Load().failover.refusal(t.name)
}

// The C++ client keeps its connection when it reads "is being unloaded".
func errUnloading(name names.Topic) error {
	return refuse(Unavailable, "topic %s is being unloaded", name)
}

func errNotServed(namespace names.Namespace, region string) error {
	return refuse(NotAllowed, "namespace %s is not served in region %s", namespace, region)
}

func (t *Topic) evictProducers() {
	t.mu.Lock()
	producers := slices.Collect(maps.Values(t.producers))
	t.mu.Unlock()
	for _, p := range producers {
		p.Evict()
	}
}

// closeIfUnused stops admitting clients, unless there are some or a peer is behind.
func (t *Topic) closeIfUnused() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if consumers := t.consumers(); len(t.producers)+consumers > 0 {
		return refuse(Busy, "topic %s has %d producers and %d consumers", t.name, len(t.producers), consumers)
	}
	for region, peer := range t.replica.Stats() {
		if peer.Backlog > 0 {
			return refuse(Busy, "topic %s has %d entries that region %s has yet to get", t.name, peer.Backlog, region)
		}
	}
	t.closed = true
	return nil
}

// close evicts the clients, and closes or deletes the log.
func (t *Topic) close(ctx context.Context, deleting bool) error {
	t.policyMu.Lock()
	t.mu.Lock()
	t.closed = true
	for _, sub := range t.subs {
		sub.stopSeekGrace()
	}
	t.mu.Unlock()
	t.policyMu.Unlock()

	t.scanHandle.Remove()
	t.evictProducers()
	for _, sub := range *t.subsSnapshot.Load() {
		sub.Close(nil)
	}
	t.compactor.stop()
	t.awaitReceipts(ctx)
	t.replica.Close()
	t.quotas.release(t.tenant)
	t.footprint.close()
	if deleting {
		return t.log.Delete(ctx)
	}
	return t.log.Close(ctx)
}
