package topic

import (
	"math"
	"reflect"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// settings are what holds for a topic, as the registry has resolved it.
type settings struct {
	served bool
	// system exempts the topic from every policy but retention and persistence, and clients may only read it.
	system bool
	// readOnly, if set, is the sentence with which producers are turned away.
	readOnly string
	failover failoverState
	peers    []string
	// localReplicationList is the replication list that this region has set for the topic and itself alone.
	localReplicationList []string
	// ownRetention says that this region has set the topic's retention for itself alone.
	ownRetention bool
	policies     policy.Policies
	tenant       policy.Tenant
	isolation    policy.Isolation
}

// rules are settings in the form in which they are applied. They never change,
// so a message reads them without a lock. Zero is no limit.
type rules struct {
	served, system              bool
	readOnly                    string
	failover                    failoverState
	peers, localReplicationList []string
	remoteAcks                  int
	forwardTo                   []string // the peers of a non-persistent topic

	retention           storage.Retention
	deduplicate         bool
	compactionThreshold int64
	ttl                 time.Duration
	ttlFromDue          bool
	maxDelay            time.Duration
	sizeQuota           quota[int64]
	ageQuota            quota[time.Duration]

	publishRate  throttle.Limit
	rates        dispatchRates
	subscription dispatch.Limits

	subscribeRate policy.SubscribeRate

	maxProducers, maxConsumers, maxConsumersPerSubscription int
	maxSubscriptions, maxMessageSize                        int

	encrypted           bool
	noAutoSubscriptions bool
	subscriptionExpiry  time.Duration
	inactive            policy.InactiveTopics

	// The tenantQuota applies these two. They are here so that a change is noticed.
	storageQuota, bandwidth int64
}

type quota[T ~int64] struct {
	limit  T
	action policy.QuotaAction
}

func (q quota[T]) evicts() bool { return q.limit > 0 && q.action == policy.EvictBacklog }

func (q quota[T]) blocks() bool { return q.limit > 0 && q.action != policy.EvictBacklog }

func (q quota[T]) code() Code {
	if q.action == policy.RefuseProducers {
		return QuotaRejectProducer
	}
	return QuotaHoldProducer
}

func (s settings) rules() *rules {
	p := s.policies
	r := &rules{
		served: s.served, system: s.system, readOnly: s.readOnly, failover: s.failover, peers: s.peers,
		localReplicationList: s.localReplicationList,
	}
	if !s.served {
		// Taking a namespace away from a region deletes nothing there.
		r.retention = storage.Retention{Time: -1, Size: -1}
		return r
	}
	keep := valueOf(p.Retention)
	r.retention = storage.Retention{
		Time: time.Duration(scale(keep.Minutes, int64(time.Minute))), Size: scale(keep.Megabytes, 1<<20),
		Unset: keep.Unset,
	}
	r.retention.Independent = s.ownRetention || s.system
	if s.system {
		return r
	}
	r.remoteAcks = valueOf(p.RemoteAcks)
	r.deduplicate, r.ttl = valueOf(p.Deduplication), valueOf(p.MessageTTL)
	r.compactionThreshold = valueOf(p.CompactionThreshold)
	size, age := valueOf(p.BacklogSize), valueOf(p.BacklogAge)
	r.sizeQuota, r.ageQuota = quota[int64]{size.Size, size.Action}, quota[time.Duration]{age.Age, age.Action}

	r.publishRate = inboundRate{}.limit(valueOf(p.PublishRate))
	r.rates = dispatchRates{valueOf(p.DispatchRate), valueOf(p.SubscriptionDispatchRate), valueOf(p.ReplicatorDispatchRate)}
	r.subscription = dispatch.Limits{
		Rate:              inboundRate{}.limit(r.rates.subscription),
		UnackedByConsumer: int64(valueOf(p.MaxUnackedPerConsumer)), Unacked: int64(valueOf(p.MaxUnackedPerSubscription)),
	}

	if delays := p.DelayedDelivery; delays != nil {
		r.subscription.IgnoreDelays, r.subscription.DelayTick = !delays.Active, delays.Tick
		if delays.Active {
			r.maxDelay, r.ttlFromDue = delays.MaxDelay, valueOf(p.TTLFromDueTime)
		}
	}

	r.subscribeRate = valueOf(p.SubscribeRate)
	r.maxProducers, r.maxConsumers = valueOf(p.MaxProducers), valueOf(p.MaxConsumers)
	r.maxConsumersPerSubscription = valueOf(p.MaxConsumersPerSubscription)
	r.maxSubscriptions, r.maxMessageSize = valueOf(p.MaxSubscriptions), valueOf(p.MaxMessageSize)

	r.encrypted = valueOf(p.EncryptionRequired)
	r.noAutoSubscriptions = p.AutoSubscriptionCreation != nil && !*p.AutoSubscriptionCreation
	r.subscriptionExpiry, r.inactive = valueOf(p.SubscriptionExpiry), valueOf(p.InactiveTopics)
	r.storageQuota, r.bandwidth = s.tenant.StorageQuota, s.tenant.Bandwidth
	r.subscription.Paused = s.failover.leaving
	return r
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

// scale converts a limit to a smaller unit. One too large to express is no limit.
func scale(limit, unit int64) int64 {
	if limit < 0 || limit > math.MaxInt64/unit {
		return -1
	}
	return limit * unit
}

// applyPolicies brings the topic, and the clients that are attached to it, in line with its settings.
func (t *Topic) applyPolicies(s settings) {
	t.policyMu.Lock()
	defer t.policyMu.Unlock()
	if t.isClosed() {
		return
	}
	t.log.SetPlacement(storage.Placement{
		AckQuorum: valueOf(s.policies.Persistence).AckQuorum, Bookies: s.isolation.Bookies, Policy: s.isolation.Policy,
	})
	r := s.rules()
	if !t.name.Persistent {
		r.makeNonPersistent()
	}
	if reflect.DeepEqual(r, t.rules.Load()) {
		return
	}
	t.publishRate.Set(r.publishRate)
	t.dispatchRate.Set(inboundRate{}.limit(r.rates.topic))
	t.quotas.refresh(t.tenant)
	t.replica.SetRate(r.rates.replicator.PerSecond())
	// Peers first: a shorter retention must not drop what a new peer is to get.
	t.replica.SetLocalList(r.localReplicationList)
	t.replica.SetPeers(r.peers)
	t.log.KeepUncompacted(r.compactionThreshold > 0 && t.name.Persistent)
	t.log.SetRetention(r.retention)
	t.log.SetReceiptsWait(r.remoteAcks > 0)
	t.replica.Notify() // so that the peers hear of it

	// Under the lock, a client or a subscription either meets the new rules or is found below.
	t.mu.Lock()
	before := t.rules.Swap(r)
	t.mu.Unlock()
	t.scanHandle.MarkActive()
	for _, sub := range *t.subsSnapshot.Load() {
		sub.SetLimits(r.subscription)
		if !r.served {
			sub.Reset()
			t.dropIfUnused(sub)
		}
	}
	t.applyFailoverState(before.failover, r.failover)
	t.sendReceipts()
	t.evictIfRefused()
	t.evictOverLimit(r)
}
