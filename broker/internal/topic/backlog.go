package topic

import (
	"context"
	"math"
	"sort"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/errcode"
)

// afterEviction is the part of a quota that an eviction leaves filled, so that the next message does not cause another.
const afterEviction = 0.9

// backlog applies time to live, and the quotas by size and by age. The backlog is what a durable subscription has not
// acked or a peer has not got. Readers are left alone, since they come for what retention keeps.
type backlog struct {
	*resources
	subs *Subscriptions
	// overAgeQuota says that a subscription was beyond the quota by age when it was last checked.
	overAgeQuota atomic.Bool
	// oldestRead is the entry that OldestInBacklog last read, or nil while there is no backlog.
	oldestRead atomic.Pointer[timedIndex]
	// Only the round of checks uses these.
	oldestInBacklog, oldestUnacked, oldestUnexpired timedIndex
}

func (b *backlog) needsCheck(r *rules.Rules) bool {
	if r.TTL > 0 || r.SizeQuota.Limit > 0 || r.AgeQuota.Limit > 0 {
		if _, end := b.log.Bounds(); b.start(r) < end {
			return true
		}
	}
	return b.overAgeQuota.Load()
}

// start returns an index at or before the oldest entry of the backlog, or one beyond the last.
func (b *backlog) start(r *rules.Rules) int64 { return min(b.slowestFloor(), b.replicationFloor(r)) }

// checkQuota returns the refusal of a backlog quota that is exceeded and does not evict. It does no I/O.
func (b *backlog) checkQuota(r *rules.Rules, countPeers bool) error {
	var size int64
	var delay time.Duration
	// No backlog is larger than the log, which is the cheaper to ask.
	bySize := r.SizeQuota.Blocks() && b.log.BytesFrom(0) > r.SizeQuota.Limit
	if bySize {
		size = b.log.BytesFrom(b.slowestFloor())
	}
	if countPeers && (bySize || r.AgeQuota.Blocks()) {
		for _, peer := range b.replica.Stats() {
			size, delay = max(size, peer.BacklogBytes), max(delay, peer.Delay)
		}
		if r.TTL > 0 {
			delay = min(delay, r.TTL) // what is older has been given up
		}
	}
	// Where both are exceeded, a client is to hear of the one that fails its sends.
	var err error
	if bySize && size > r.SizeQuota.Limit {
		err = r.SizeQuota.Code().Errorf("backlog quota exceeded: topic %s has a backlog of %d bytes, and policy backlogQuota (destination_storage) allows %d",
			b.name, size, r.SizeQuota.Limit)
	}
	if r.AgeQuota.Blocks() && (b.overAgeQuota.Load() || delay > r.AgeQuota.Limit) && errcode.Of(err) != errcode.QuotaRejectProducer {
		err = r.AgeQuota.Code().Errorf("backlog quota exceeded: topic %s has a backlog older than the %v that policy backlogQuota (message_age) allows",
			b.name, r.AgeQuota.Limit)
	}
	return err
}

// slowestFloor returns the first index that a durable subscription has not acked, or one beyond any log.
func (b *backlog) slowestFloor() int64 {
	floor := int64(math.MaxInt64)
	for _, sub := range b.subs.All() {
		if sub.cursor.Durable() {
			floor = min(floor, sub.cursor.Floor())
		}
	}
	return floor
}

// replicationFloor returns an index at or before the oldest entry that a peer has not got, whatever its origin, or one beyond the last.
func (b *backlog) replicationFloor(r *rules.Rules) int64 {
	if len(r.Peers) == 0 {
		return math.MaxInt64
	}
	return b.log.Replication.FirstUnreplicated()
}

// check drops what the policies say is too old or too much, and notes whether what stays is overdue.
func (b *backlog) check(ctx context.Context, r *rules.Rules, now time.Time) error {
	if r.SizeQuota.Evicts() {
		if err := b.evictBySize(ctx, r); err != nil {
			return err
		}
	}
	maxAge, cause := r.TTL, dispatch.Expired
	if maxAge > 0 && r.TTLFromDue {
		if err := b.expireFromDue(ctx, r, now); err != nil {
			return err
		}
		maxAge = 0
	}
	if r.AgeQuota.Evicts() && (maxAge == 0 || r.AgeQuota.Limit < maxAge) {
		maxAge, cause = r.AgeQuota.Limit, dispatch.Evicted
	}
	if maxAge > 0 {
		drop := func(below int64) error { return b.drop(ctx, below, cause) }
		if err := b.subs.messages.findOlder(ctx, &b.oldestInBacklog, b.start(r), now.Add(-maxAge).UnixMilli(), drop); err != nil {
			return err
		}
	}
	if !r.AgeQuota.Blocks() {
		b.overAgeQuota.Store(false)
		return nil
	}
	overdue, err := b.subs.messages.olderThan(ctx, &b.oldestUnacked, b.slowestFloor(), now.Add(-r.AgeQuota.Limit).UnixMilli())
	if err == nil {
		b.overAgeQuota.Store(overdue)
	}
	return err
}

func (b *backlog) evictBySize(ctx context.Context, r *rules.Rules) error {
	start := b.start(r)
	if b.log.BytesFrom(start) <= r.SizeQuota.Limit {
		return nil
	}
	size := b.log.BytesFrom(b.slowestFloor())
	for _, peer := range b.replica.Stats() {
		size = max(size, peer.KeptBytes)
	}
	if size <= r.SizeQuota.Limit {
		return nil
	}
	_, end := b.log.Bounds()
	keep := int64(float64(r.SizeQuota.Limit) * afterEviction)
	count := sort.Search(int(end-start), func(i int) bool { return b.log.BytesFrom(start+int64(i)) <= keep })
	return b.drop(ctx, start+int64(count), dispatch.Evicted)
}

// drop takes the entries below an index off the backlog. Subscriptions count
// those that they had not acked, and peers those that they had not got.
func (b *backlog) drop(ctx context.Context, below int64, cause dispatch.Cause) error {
	// The lock keeps a seek from moving a cursor meanwhile.
	return b.subs.change(ctx, func() error {
		for _, sub := range b.subs.All() {
			if sub.cursor.Durable() {
				sub.Drop(below, cause)
			}
		}
		b.replica.SkipReplicationBelow(below, b.rules.Load().RemoteAcks)
		return nil
	})
}

// expireFromDue applies a time to live that starts when a message is due. A
// delayed message may outlive many after it, so the backlog does not lose a prefix.
func (b *backlog) expireFromDue(ctx context.Context, r *rules.Rules, now time.Time) error {
	cutoff, owed := now.Add(-r.TTL).UnixMilli(), b.replicationFloor(r)
	low := owed
	for _, sub := range b.subs.All() {
		if sub.cursor.Durable() {
			low = min(low, sub.ExpiryScanEnd())
		}
	}
	expire := func(below int64) error {
		return b.subs.change(ctx, func() error {
			for _, sub := range b.subs.All() {
				if sub.cursor.Durable() {
					sub.ExpireFromDue(below, cutoff)
				}
			}
			// A peer can only be spared a prefix. What it is sent too late expires there.
			if owed < below {
				b.replica.SkipReplicationBelow(b.log.FirstDueAfter(owed, below, cutoff-1), b.rules.Load().RemoteAcks)
			}
			return nil
		})
	}
	// What was spared before grows old whether or not anything else has.
	if err := expire(0); err != nil {
		return err
	}
	return b.subs.messages.findOlder(ctx, &b.oldestUnexpired, low, cutoff, expire)
}
