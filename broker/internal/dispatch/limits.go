package dispatch

import (
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
)

// Limits are what policies ask of a subscription. Zero is no limit.
type Limits struct {
	Rate throttle.Limit
	// How many messages one consumer, and all together, may hold unacked. Delivery
	// goes on once half are acked. They are for durable Shared and Key_Shared subscriptions only.
	UnackedByConsumer, Unacked int64
	// IgnoreDelays delivers delayed entries at once. DelayTick is the least time
	// between two wake-ups for them, and so how late one may be.
	IgnoreDelays bool
	DelayTick    time.Duration
	// Paused delivers nothing more. Acks go on.
	Paused bool
}

// SetLimits also holds for the present consumers.
func (s *Subscription) SetLimits(l Limits) {
	s.rate.Set(l.Rate)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cursor.Durable() {
		s.core.limitUnacked(l.UnackedByConsumer, l.Unacked)
	}
	s.core.ignoreDelays, s.core.paused, s.delayTimer.tick = l.IgnoreDelays, l.Paused, l.DelayTick
	s.wakePump()
}

func (c *core) countUnacked(m *member, messages int64) {
	m.unacked += messages
	c.unacked += messages
	was, allWere := m.blocked, c.blocked
	m.blocked = blocks(c.maxUnacked, m.unacked, was) || c.atPendingLimit(m)
	c.blocked = blocks(c.maxUnackedInAll, c.unacked, allWere)
	if allWere && !c.blocked {
		c.markAllReady()
	} else if was && !m.blocked {
		c.markReady(m)
	}
}

// limitUnacked changes the limits, and works out again who is blocked.
func (c *core) limitUnacked(each, inAll int64) {
	if each == c.maxUnacked && inAll == c.maxUnackedInAll {
		return
	}
	c.maxUnacked, c.maxUnackedInAll = each, inAll
	c.blocked = blocks(inAll, c.unacked, false)
	for _, m := range c.members {
		m.blocked = blocks(each, m.unacked, false) || c.atPendingLimit(m)
	}
	c.markAllReady()
}

// blocks reports whether a limit holds delivery back: from reaching it until being back at half of it.
func blocks(limit, unacked int64, blocked bool) bool {
	return limit > 0 && (unacked >= limit || blocked && unacked > limit/2)
}

// Outstanding reports whether a present consumer was sent anything that is not acked.
func (s *Subscription) Outstanding() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.core.outstanding()
}

// Cause is the policy that drops entries from a subscription.
type Cause int

const (
	// Expired entries have outlived their time to live.
	Expired Cause = iota
	// Evicted entries were beyond a backlog quota.
	Evicted
)

// Drop takes the entries below an index off the backlog, and counts those that were not acked.
func (s *Subscription) Drop(below int64, cause Cause) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || below <= s.cursor.Floor() {
		return
	}
	before := s.cursor.Floor() + s.cursor.Holes()
	s.cursor.Drop(below)
	s.dropped[cause].Add(time.Now(), s.cursor.Floor()+s.cursor.Holes()-before, 0)
	s.reconcile()
}

// IdleSince returns since when the subscription has had no consumer, if it has none.
func (s *Subscription) IdleSince() (since time.Time, idle bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastLeft, len(s.core.members) == 0
}

// Members returns the consumers, in no particular order.
func (s *Subscription) Members() []*Consumer {
	s.mu.Lock()
	defer s.mu.Unlock()
	consumers := make([]*Consumer, len(s.core.members))
	for i, m := range s.core.members {
		consumers[i] = m.consumer
	}
	return consumers
}

// Owns reports whether a consumer is, or was, one of this subscription's.
func (s *Subscription) Owns(c *Consumer) bool { return c.sub == s }

// Name returns the name that the client gave the consumer.
func (c *Consumer) Name() string { return c.member.name }

// Since returns when the consumer joined.
func (c *Consumer) Since() time.Time { return c.client.Since }

// Evict closes the consumer from the broker's side.
func (c *Consumer) Evict() {
	if c.leave() {
		c.sink.Evicted()
	}
}
