package dispatch

import "time"

type traffic struct{ out, acked, redelivered, permitted Meter }

// Traffic is what a subscription or a consumer has been sent and has answered.
type Traffic struct{ Out, Acked, Redelivered, Permitted Reading }

func (t *traffic) read(now time.Time) Traffic {
	return Traffic{
		Out: t.out.Read(now), Acked: t.acked.Read(now), Redelivered: t.redelivered.Read(now),
		Permitted: t.permitted.Read(now),
	}
}

// Stats describe a subscription.
type Stats struct {
	Traffic
	Mode             Mode
	Expired, Evicted Reading // in entries
	Blocked          bool    // by the limit on all its unacked messages
	Delayed          int64   // entries that are held back until their time
	Keys             Keys    // how the consumers share keys, without any ranges
	Consumers        []ConsumerStats
}

// ConsumerStats describe a consumer.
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

// Stats returns the subscription's state.
func (s *Subscription) Stats(now time.Time) Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refreshBounds()
	s.wakePump() // for what that has found to be due
	stats := Stats{
		Delayed: int64(s.core.delayed.waiting.GetCardinality()),
		Traffic: s.traffic.read(now), Mode: s.core.mode, Blocked: s.core.blocked,
		Expired: s.dropped[Expired].Read(now), Evicted: s.dropped[Evicted].Read(now),
	}
	for _, m := range s.core.members {
		stats.Consumers = append(stats.Consumers, ConsumerStats{
			Traffic: m.consumer.traffic.read(now), Name: m.name, Client: m.consumer.client,
			Active: m == s.core.active, Permits: m.permits, Unacked: m.unacked, Blocked: m.blocked,
		})
	}
	if len(s.core.ranges) > 0 {
		s.core.describeKeys(&stats)
	}
	return stats
}

func (c *core) describeKeys(stats *Stats) {
	stats.Keys = Keys{Sticky: c.members[0].keys.Sticky, OutOfOrder: c.members[0].keys.OutOfOrder}
	of := make(map[*member]*ConsumerStats, len(c.members))
	for i, m := range c.members {
		of[m] = &stats.Consumers[i]
		of[m].Drained = m.drainedSlots
	}
	for _, sh := range c.ranges {
		of[sh.owner].Ranges = append(of[sh.owner].Ranges, sh.Range)
	}
	if stats.Keys.OutOfOrder {
		return
	}
	for _, h := range c.pendingAcks {
		if holder := of[h.consumer]; c.ranges.owner(h.slot) != h.consumer {
			put(&holder.Draining, h.slot, holder.Draining[h.slot]+h.messages)
		}
	}
}
