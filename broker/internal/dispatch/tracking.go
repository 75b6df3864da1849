package dispatch

import (
	"sync/atomic"
	"time"
)

const (
	// heldCost is about what core.held spends on an entry.
	heldCost = 64
	// While a node's Tracking is used up, a consumer may still hold ration entries, and a subscription
	// may still fill its lanes to laneRation bytes. So those that ack go on, whatever the others do.
	ration, laneRation = 1000, 256 << 10

	// A subscription reports to the node only after so many bytes of change, and measures its lanes after so many moves.
	reportStep, measureStep = 16 << 10, 4096
	// A map that has been so large is dropped once empty, since it never shrinks.
	largeHeld = 1 << 14
	recheck   = time.Second
)

// Tracking bounds the memory in which all of a node's Shared and Key_Shared subscriptions
// remember who holds an entry, and which entries wait for a consumer that is stuck.
type Tracking struct {
	Limit int64
	used  atomic.Int64
}

// tracked is a subscription's part in that. Its lock guards it.
type tracked struct {
	node     *Tracking // nil for no bound
	reported int64
	timer    *time.Timer
}

// track follows any change to the core. s.mu is held.
func (s *Subscription) track() {
	t, c := &s.tracked, &s.core
	if t.node == nil || t.reported == 0 && !c.mode.Spreads() {
		return
	}
	if c.laneMoves >= measureStep || c.clogged() {
		c.measureLanes()
	}
	if c.mostHeld = max(c.mostHeld, len(c.held)); len(c.held) == 0 && c.mostHeld > largeHeld {
		c.held, c.mostHeld = nil, 0
	}
	size := (heldCost*int64(len(c.held)) + c.laneBytes) / reportStep * reportStep
	if size != t.reported {
		t.node.used.Add(size - t.reported)
		t.reported = size
	}
	c.setScarce(size > 0 && t.node.used.Load() >= t.node.Limit)
	// Other subscriptions may end the scarcity, and they do not know of this one.
	if c.scarce && t.timer == nil {
		t.timer = time.AfterFunc(recheck, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			t.timer = nil
			if t.node.used.Load() < t.node.Limit {
				s.stir()
			} else {
				s.track()
			}
		})
	}
}

func (c *core) setScarce(scarce bool) {
	if scarce != c.scarce {
		c.scarce = scarce
		for _, m := range c.members {
			c.countUnacked(m, 0)
		}
	}
}

// rationed reports whether a member may be handed no further entry.
func (c *core) rationed(m *member) bool { return c.scarce && m.entries >= ration }

// clogged reports whether no further entry may be passed over.
func (c *core) clogged() bool { return c.scarce && c.laneBytes >= laneRation }

func (c *core) measureLanes() {
	c.laneMoves, c.laneBytes = 0, 0
	for _, l := range c.lanes() {
		c.laneBytes += int64(l.GetSizeInBytes())
	}
}
