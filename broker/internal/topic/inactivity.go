package topic

import (
	"context"
	"errors"
	"time"
)

// The policies that delete what nobody uses. Times count from when the topic was
// loaded at the earliest, so a restart or a move can only put a deletion off.

// expired reports whether a durable subscription has had no consumer for longer than the policy allows.
// A replicated one never has: its consumers may be in another region.
func (s *subscription) expired(r *rules, now time.Time) bool {
	if r.subscriptionExpiry <= 0 || !s.cursor.Durable() || s.cursor.IsReplicated() {
		return false
	}
	since, idle := s.IdleSince()
	return idle && now.Sub(since) > r.subscriptionExpiry
}

func (t *Topic) expireSubscriptions(ctx context.Context, r *rules, now time.Time) (err error) {
	for _, sub := range *t.subsSnapshot.Load() {
		if sub.expired(r, now) {
			err = errors.Join(err, t.expire(ctx, sub, now))
		}
	}
	return err
}

func (t *Topic) expire(ctx context.Context, sub *subscription, now time.Time) error {
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	defer t.unlockSubscriptions()
	// Under the lock, no consumer can join between this check and the deletion.
	name, backlog := sub.cursor.Name(), sub.cursor.Backlog()
	t.mu.Lock()
	due := t.subs[name] == sub && sub.expired(t.rules.Load(), now)
	t.mu.Unlock()
	if !due {
		return nil
	}
	if err := t.remove(ctx, name, nil, false); err != nil {
		return err
	}
	t.logger.Info("deleted a subscription under policy subscriptionExpirationTime", "subscription", name, "backlog", backlog)
	return nil
}

// touch notes that the topic is in use.
func (t *Topic) touch() { t.lastUsed.Store(time.Now().UnixMilli()) }

// inactive reports whether the policy on inactive topics would delete this one. t.mu is held.
func (t *Topic) inactive(r *rules, now time.Time) bool {
	if !r.inactive.Delete || t.closed || len(t.producers) > 0 || t.hasCompactedState(r) {
		return false
	}
	last := time.UnixMilli(t.lastUsed.Load())
	for _, sub := range t.subs {
		since, idle := sub.IdleSince()
		if !idle || !r.inactive.CaughtUp || sub.cursor.Backlog() > 0 || sub.cursor.IsReplicated() {
			return false
		}
		if since.After(last) {
			last = since
		}
	}
	unused := now.Sub(last)
	if unused <= r.inactive.After {
		return false
	}
	first, end := t.log.Bounds()
	keep := r.retention
	if first < end && keep.Size != 0 && (keep.Time < 0 || unused <= keep.Time) || t.log.AwaitsSubscription(now) {
		return false
	}
	// A region that only receives has no peers, but it has the others' marks.
	for origin := range t.log.Marks() {
		if origin.Region != t.region {
			return false
		}
	}
	return len(r.peers) == 0
}

// closeIfInactive stops admitting clients, if the topic is to be deleted.
func (t *Topic) closeIfInactive(ctx context.Context, now time.Time) bool {
	// A subscription that is being made is not in sight yet.
	if t.lockSubscriptions(ctx) != nil {
		return false
	}
	defer t.unlockSubscriptions()
	t.mu.Lock()
	defer t.mu.Unlock()
	inactive := t.inactive(t.rules.Load(), now)
	t.closed = t.closed || inactive
	return inactive
}

// deleteIfInactive deletes a topic and its schemas in this region only, and leaves its policies.
func (r *Registry) deleteIfInactive(ctx context.Context, t *Topic, now time.Time) error {
	r.mu.Lock()
	handle := r.handles[t.name]
	r.mu.Unlock()
	if handle == nil || handle.topic.Load() != t || !t.closeIfInactive(ctx, now) {
		return nil
	}
	if err := r.dropSchemas(ctx, t.name); err != nil {
		r.reload(handle)
		return err
	}
	if !r.startClose(handle, true) {
		return nil
	}
	if err := await(r.tasks.Context(), handle.released, t.name); err != nil {
		return err
	}
	if handle.closeErr != nil {
		r.reload(handle)
		return handle.closeErr
	}
	t.logger.Info("deleted a topic under policy inactiveTopicPolicies")
	return nil
}
