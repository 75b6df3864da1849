package topic

import (
	"context"
	"math"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/storage"
)

// The policies on a topic's backlog: time to live, and the quotas by size and by
// age. The backlog is what a durable subscription has not acked or a peer has not
// got. Readers are left alone, since they come for what retention keeps.

const (
	// An eviction leaves this part of the quota filled, so that the next message does not cause another.
	afterEviction = 0.9

	scanEntries = 1024
	scanBytes   = 1 << 20
)

// checkBacklogQuota returns the refusal of a backlog quota that is exceeded and does not evict. It does no I/O.
func (t *Topic) checkBacklogQuota(r *rules, countPeers bool) error {
	var size int64
	var delay time.Duration
	// No backlog is larger than the log, which is the cheaper to ask.
	bySize := r.sizeQuota.blocks() && t.log.BytesFrom(0) > r.sizeQuota.limit
	if bySize {
		size = t.log.BytesFrom(t.slowestFloor())
	}
	if countPeers && (bySize || r.ageQuota.blocks()) {
		for _, peer := range t.replica.Stats() {
			size, delay = max(size, peer.BacklogBytes), max(delay, peer.Delay)
		}
		if r.ttl > 0 {
			delay = min(delay, r.ttl) // what is older has been given up
		}
	}
	// Where both are exceeded, a client is to hear of the one that fails its sends.
	var err error
	if bySize && size > r.sizeQuota.limit {
		err = refuse(r.sizeQuota.code(), "backlog quota exceeded: topic %s has a backlog of %d bytes, and policy backlogQuota (destination_storage) allows %d",
			t.name, size, r.sizeQuota.limit)
	}
	if r.ageQuota.blocks() && (t.overAgeQuota.Load() || delay > r.ageQuota.limit) && CodeOf(err) != QuotaRejectProducer {
		err = refuse(r.ageQuota.code(), "backlog quota exceeded: topic %s has a backlog older than the %v that policy backlogQuota (message_age) allows",
			t.name, r.ageQuota.limit)
	}
	return err
}

// slowestFloor returns the first index that a durable subscription has not acked, or one beyond any log.
func (t *Topic) slowestFloor() int64 {
	floor := int64(math.MaxInt64)
	for _, sub := range *t.subsSnapshot.Load() {
		if sub.cursor.Durable() {
			floor = min(floor, sub.cursor.Floor())
		}
	}
	return floor
}

// backlogStart returns an index at or before the oldest entry of the backlog, if there is one.
func (t *Topic) backlogStart(r *rules) (index int64, exists bool) {
	index = min(t.slowestFloor(), t.replicationFloor(r))
	_, end := t.log.Bounds()
	return index, index < end
}

// replicationFloor returns an index at or before the oldest entry that a peer has not got, whatever its origin, or one beyond the last.
func (t *Topic) replicationFloor(r *rules) int64 {
	if len(r.peers) == 0 {
		return math.MaxInt64
	}
	return t.log.FirstUnreplicated()
}

// checkBacklog drops what the policies say is too old or too much, and notes whether what stays is overdue.
func (t *Topic) checkBacklog(ctx context.Context, r *rules, now time.Time) error {
	if r.sizeQuota.evicts() {
		if err := t.evictBySize(ctx, r); err != nil {
			return err
		}
	}
	maxAge, cause := r.ttl, dispatch.Expired
	if maxAge > 0 && r.ttlFromDue {
		if err := t.expireFromDue(ctx, r, now); err != nil {
			return err
		}
		maxAge = 0
	}
	if r.ageQuota.evicts() && (maxAge == 0 || r.ageQuota.limit < maxAge) {
		maxAge, cause = r.ageQuota.limit, dispatch.Evicted
	}
	if maxAge > 0 {
		if err := t.dropOlder(ctx, r, now.Add(-maxAge).UnixMilli(), cause); err != nil {
			return err
		}
	}
	if !r.ageQuota.blocks() {
		t.overAgeQuota.Store(false)
		return nil
	}
	overdue, err := t.olderThan(ctx, &t.oldestUnacked, t.slowestFloor(), now.Add(-r.ageQuota.limit).UnixMilli())
	if err == nil {
		t.overAgeQuota.Store(overdue)
	}
	return err
}

func (t *Topic) evictBySize(ctx context.Context, r *rules) error {
	start, _ := t.backlogStart(r)
	if t.log.BytesFrom(start) <= r.sizeQuota.limit {
		return nil
	}
	size := t.log.BytesFrom(t.slowestFloor())
	for _, peer := range t.replica.Stats() {
		size = max(size, peer.KeptBytes)
	}
	if size <= r.sizeQuota.limit {
		return nil
	}
	_, end := t.log.Bounds()
	keep := int64(float64(r.sizeQuota.limit) * afterEviction)
	count := sort.Search(int(end-start), func(i int) bool { return t.log.BytesFrom(start+int64(i)) <= keep })
	return t.drop(ctx, start+int64(count), dispatch.Evicted)
}

// dropOlder drops the backlog up to its first entry that is not older than cutoff.
func (t *Topic) dropOlder(ctx context.Context, r *rules, cutoff int64, cause dispatch.Cause) error {
	low, _ := t.backlogStart(r)
	return t.findOlder(ctx, &t.oldestInBacklog, low, cutoff, func(below int64) error { return t.drop(ctx, below, cause) })
}

// findOlder looks for the first entry from low on that is not older than cutoff, and tells found how far it has come.
//
// Copies keep their origin's time, so a log is not in order of time, and an old
// copy says nothing of the entries before it. An old entry of this region's does,
// since they were there before it. So those are bisected, and the rest is read.
func (t *Topic) findOlder(ctx context.Context, last *timedIndex, low, cutoff int64, found func(below int64) error) error {
	if old, err := t.olderThan(ctx, last, low, cutoff); !old {
		return err
	}
	_, end := t.log.Bounds()
	for high := end; low < high; {
		middle := low + (high-low)/2
		entry, err := t.entryAt(ctx, middle)
		if err != nil {
			// An entry with no sound copy is as old as the next that can be read shows it to be.
			if entry, err = t.entryFrom(ctx, skipLostReader{t.log, t.log}, middle); err != nil {
				return err
			} else if entry == nil {
				high = middle
				continue
			}
		}
		if entry == nil || entry.Time < cutoff && t.log.StartedHere(entry) {
			low = middle + 1
		} else {
			high = middle
		}
	}
	for count := 1; ; count = min(2*count, scanEntries) {
		if err := found(low); err != nil {
			return err
		}
		entries, err := t.log.Read(ctx, low, count, scanBytes)
		if len(entries) == 0 || low >= end {
			return err
		}
		for i := range entries {
			if entries[i].Kind == storage.Message && entries[i].Time >= cutoff {
				return found(entries[i].Index)
			}
		}
		low = entries[len(entries)-1].Index + 1
	}
}

// timedIndex is an entry's index and time. The zero value is none.
type timedIndex struct{ index, time int64 }

// olderThan reports whether the entry at an index is older than cutoff. It reads
// that entry only once the last one that it read for the purpose has grown old.
func (t *Topic) olderThan(ctx context.Context, last *timedIndex, index, cutoff int64) (bool, error) {
	if known := last.time != 0 && (last.index == index || last.index < index && last.time >= cutoff); !known {
		entries, err := skipLostReader{t.log, t.log}.Read(ctx, index, 1, 1)
		if len(entries) == 0 {
			return false, err
		}
		*last = timedIndex{index: index, time: entries[0].Time}
	}
	return last.time < cutoff, nil
}

// drop takes the entries below an index off the backlog. Subscriptions count
// those that they had not acked, and peers those that they had not got.
func (t *Topic) drop(ctx context.Context, below int64, cause dispatch.Cause) error {
	// The lock keeps a seek from moving a cursor meanwhile.
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	defer t.unlockSubscriptions()
	for _, sub := range *t.subsSnapshot.Load() {
		if sub.cursor.Durable() {
			sub.Drop(below, cause)
		}
	}
	t.replica.SkipReplicationBelow(below, t.rules.Load().remoteAcks)
	return nil
}
