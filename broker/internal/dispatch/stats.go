package dispatch

import (
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
)

// traffic has a meter for each kind of message that a subscription or a consumer counts.
type traffic [permitsMeter + 1]Meter

const (
	sentMeter = iota
	ackedMeter
	redeliveredMeter
	permitsMeter
)

// Traffic is what a subscription or a consumer has been sent and has answered.
type Traffic struct{ Out, Acked, Redelivered, Permitted Reading }

func (t *traffic) read(now time.Time) Traffic {
	return Traffic{Out: t[sentMeter].Read(now), Acked: t[ackedMeter].Read(now), Redelivered: t[redeliveredMeter].Read(now), Permitted: t[permitsMeter].Read(now)}
}

// count adds messages to a meter of the consumer, and to the same of its subscription.
func (c *Consumer) count(meter int, messages int64) {
	now := time.Now()
	c.traffic[meter].Add(now, messages, 0)
	c.sub.traffic[meter].Add(now, messages, 0)
}

type Stats struct {
	Traffic
	Mode             Mode
	Expired, Evicted Reading // in entries
	Blocked          bool    // by the limit on all its unacked messages
	Delayed          int64   // entries that are held back until their time
	Keys             Keys    // how the consumers share keys, without any ranges
	Consumers        []ConsumerStats
	Throttled        throttle.Pauses // by its own rate
}

type ConsumerStats struct {
	Traffic
	Name    string
	Client  Client
	Active  bool
	Permits int64
	Unacked int64 // counted in Shared and Key_Shared mode only
	Blocked bool  // by the unacked limit

	Ranges []Range
	// Draining counts its unacked messages in each slot that has moved to another consumer.
	Draining map[int32]int64
	Drained  int64 // how many such slots it has finished with
}

func (s *Subscription) Stats(now time.Time) Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refreshBounds()
	s.wakePump() // for what that has found to be due
	stats := Stats{
		Delayed: int64(s.core.delayed.waiting.GetCardinality()),
		Traffic: s.traffic.read(now), Mode: s.core.mode, Blocked: s.core.blocked, Throttled: s.rate.Pauses(),
		Expired: s.dropped[Expired].Read(now), Evicted: s.dropped[Evicted].Read(now),
	}
	for _, m := range s.core.members {
		stats.Consumers = append(stats.Consumers, m.consumer.stats(now))
	}
	if len(s.core.ranges) > 0 {
		s.core.describeKeys(&stats)
	}
	return stats
}

// Stats describes the consumer, but for its keys, and what its subscription has lost to a time to live.
func (c *Consumer) Stats(now time.Time) (_ ConsumerStats, expired Reading) {
	c.sub.mu.Lock()
	defer c.sub.mu.Unlock()
	return c.stats(now), c.sub.dropped[Expired].Read(now)
}

// stats is called with sub.mu held.
func (c *Consumer) stats(now time.Time) ConsumerStats {
	m := &c.member
	return ConsumerStats{
		Traffic: c.traffic.read(now), Name: m.name, Client: c.Client,
		Active: m == c.sub.core.active, Permits: m.permits, Unacked: m.unacked, Blocked: m.blocked, Drained: m.drainedSlots,
	}
}

func (c *core) describeKeys(stats *Stats) {
	stats.Keys = Keys{Sticky: c.members[0].keys.Sticky, OutOfOrder: c.members[0].keys.OutOfOrder}
	for _, r := range c.ranges {
		owner := &stats.Consumers[r.owner.index]
		owner.Ranges = append(owner.Ranges, r.Range)
	}
	if stats.Keys.OutOfOrder {
		return
	}
	for _, pending := range c.pendingAcks {
		if holder := &stats.Consumers[pending.consumer.index]; c.ranges.owner(pending.slot) != pending.consumer {
			put(&holder.Draining, pending.slot, holder.Draining[pending.slot]+pending.messages)
		}
	}
}

// RateWindow is how far back a rate looks: between one and two of these.
const RateWindow = 10 * time.Second

// Meter counts messages and bytes, and knows their recent rates with no timer:
// its windows move on when it is used. The zero Meter is ready.
type Meter struct {
	mu sync.Mutex
	// meterWindows is nil until something is counted. Most of a node's meters never count anything.
	*meterWindows
}

type meterWindows struct {
	start                    time.Time // of the current window
	last                     time.Time
	total, previous, current meterCounts
}

type meterCounts struct{ messages, bytes int64 }

type Reading struct {
	Messages, Bytes       int64
	MessageRate, ByteRate float64 // per second
	LastMillis            int64   // when it last counted, or zero
}

func (m *Meter) Add(now time.Time, messages, bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.meterWindows == nil {
		m.meterWindows = new(meterWindows)
	}
	m.advance(now)
	m.last = now
	m.total = meterCounts{m.total.messages + messages, m.total.bytes + bytes}
	m.current = meterCounts{m.current.messages + messages, m.current.bytes + bytes}
}

func (m *Meter) Read(now time.Time) Reading {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.meterWindows == nil {
		return Reading{}
	}
	m.advance(now)
	seconds := (RateWindow + max(0, now.Sub(m.start))).Seconds()
	return Reading{
		Messages: m.total.messages, Bytes: m.total.bytes, LastMillis: m.last.UnixMilli(),
		MessageRate: float64(m.previous.messages+m.current.messages) / seconds,
		ByteRate:    float64(m.previous.bytes+m.current.bytes) / seconds,
	}
}

func (m *meterWindows) advance(now time.Time) {
	switch age := now.Sub(m.start); {
	case age >= 2*RateWindow:
		m.start, m.previous, m.current = now, meterCounts{}, meterCounts{}
	case age >= RateWindow:
		m.start, m.previous, m.current = m.start.Add(RateWindow), m.current, meterCounts{}
	}
}
