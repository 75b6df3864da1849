package topic

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/rules"
)

// What a node does for its topics once a round, so that none needs a timer. Only one round runs at a time.

// Measure brings up to date the topic's memory charges, and the rates that are relative to what it takes in.
func (t *Topic) Measure(now time.Time) {
	t.updateRelativeRates(now)
	t.producers.writes.forgetIfIdle(now)
	u, waiting := quota.Usage{ReplicatedSubscriptions: t.replica.Subscriptions().Count()}, false
	for _, sub := range t.subs.All() {
		sought := sub.soughtAt.Load() != nil
		waiting = sub.CheckAckState(now) || sought || waiting
		u.Subscriptions++
		u.SubscriptionNames += int64(len(sub.cursor.Name()))
		u.Clients += sub.ConsumersFootprint() + dispatch.PropertiesFootprint(sub.Properties())
		// A reader whose acks were refused has just been closed, and one that sought may not come back. One that is being made is neither.
		if sought || !sub.cursor.Durable() && sub.AckState().Refused > 0 {
			t.subs.dropIfUnused(sub)
		}
	}
	for _, p := range t.producers.All() {
		u.Clients += p.Client.Footprint(p.Name)
	}
	if t.footprint.LogStateNearlyFull() {
		t.log.Shrink(now)
	}
	u.LogState, u.ProducerNames = t.log.Footprint()
	t.footprint.Set(u)
	// Memory may be freed by another topic, which does not notify this one, so it stays in the periodic checks.
	if waiting || t.footprint.GrowthBlocked() != nil || t.footprint.CheckNewProducerName() != nil {
		t.scanHandle.MarkActive()
	}
}

func (t *Topic) updateRelativeRates(now time.Time) {
	if !t.rules.Load().Rates.Relative() {
		return
	}
	t.scanHandle.MarkActive()
	t.applyMu.Lock()
	defer t.applyMu.Unlock()
	if t.Closed() {
		return
	}
	r, own := t.rules.Load(), t.producers.in.Read(now)
	in := rules.InboundRate{Messages: own.MessageRate, Bytes: own.ByteRate}
	for _, peer := range t.Peers(now) {
		in.Messages += peer.In.MessageRate
		in.Bytes += peer.In.ByteRate
	}
	t.subs.rate.Set(in.Limit(r.Rates.Topic))
	t.replica.SetRate(new(in.Absolute(r.Rates.Replicator)).PerSecond())
	for _, sub := range t.subs.All() {
		sub.SetLimits(r.LimitsOf(sub.cursor.Name(), in))
	}
}

// NeedsCheck reports whether Check or CloseIfInactive may have something to do. It does no I/O.
func (t *Topic) NeedsCheck(now time.Time) bool {
	r := t.rules.Load()
	switch {
	case t.backlog.needsCheck(r), t.subs.lacksReplication(r), t.ids.NeedsSave(), t.footprint.GrowthBlocked() != nil,
		t.name.Persistent && t.compactor.Due(r.CompactionThreshold, now),
		slices.ContainsFunc(t.subs.All(), func(s *Subscription) bool { return s.expired(r, now) }):
		return true
	}
	defer t.lockClients()()
	return t.inactive(r, now) || t.Terminated() && t.subs.consumers() > 0
}

// Check applies the policies that depend on time, as of now.
func (t *Topic) Check(ctx context.Context, now time.Time) (err error) {
	t.scanHandle.MarkActive()
	r := t.rules.Load()
	for _, sub := range t.subs.All() {
		if sub.expired(r, now) {
			err = errors.Join(err, t.subs.deleteIfExpired(ctx, sub, now))
		}
	}
	err = errors.Join(err, t.backlog.check(ctx, r, now))
	if t.subs.lacksReplication(r) {
		err = errors.Join(err, t.subs.ReplicateAll(ctx, nil))
	}
	t.EvictIfRefused()
	if t.name.Persistent {
		err = errors.Join(err, t.compactor.StartIfDue(t.rules.Load().CompactionThreshold, now))
	}
	err = errors.Join(err, t.ids.Save(ctx))
	t.subs.announceEnds()
	return err
}

// inactive reports whether the policy on inactive topics would delete this one. lockClients is held. Times count from
// when the topic was loaded at the earliest, so a restart or a move can only put a deletion off.
func (t *Topic) inactive(r *rules.Rules, now time.Time) bool {
	if !r.Inactive.Delete || t.Closed() || len(t.producers.attached) > 0 || t.hasCompactedState(r) {
		return false
	}
	unused := now.Sub(time.UnixMilli(t.lastUsed.Load()))
	for _, sub := range t.subs.All() {
		since, idle := sub.IdleSince()
		if !idle || !r.Inactive.CaughtUp || sub.cursor.Backlog() > 0 || sub.cursor.IsReplicated() {
			return false
		}
		unused = min(unused, now.Sub(since))
	}
	if unused <= r.Inactive.After {
		return false
	}
	first, end := t.log.Bounds()
	keep := r.Retention
	if first < end && keep.Size != 0 && (keep.Time < 0 || unused <= keep.Time) || t.log.Trimmer.AwaitsSubscription(now) {
		return false
	}
	// A region that only receives has no peers, but it has the others' marks.
	for origin := range t.log.Sequences.Marks().All() {
		if origin.Region != t.env.Region {
			return false
		}
	}
	return len(r.Peers) == 0
}

// hasCompactedState reports whether the topic has messages that compaction keeps, or has yet to look at.
func (t *Topic) hasCompactedState(r *rules.Rules) bool {
	info, compacted := t.log.Compactor.Info()
	return info.Entries > 0 || (compacted || r.CompactionThreshold > 0) && t.log.BytesFrom(info.Horizon) > 0
}

// CloseIfInactive stops admitting clients, if the topic is to be deleted.
func (t *Topic) CloseIfInactive(ctx context.Context, now time.Time) bool {
	// A subscription that is being made is not in sight yet.
	if t.subs.lockChanges(ctx) != nil {
		return false
	}
	defer t.subs.unlockChanges()
	defer t.lockClients()()
	inactive := t.inactive(t.rules.Load(), now)
	if inactive {
		t.closed.Store(true)
	}
	return inactive
}
