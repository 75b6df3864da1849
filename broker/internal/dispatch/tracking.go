package dispatch

import (
	"time"

	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	// About what the core spends on an entry that is held, on a count of redeliveries, and on a chunked message.
	heldCost, redeliveryCost, assemblyCost = 64, 64, 512
	// While its tenant's account is nearly full, a consumer may still hold ration entries, and a subscription
	// may still fill its lanes to laneRation bytes. So those that ack go on, whatever the others do.
	ration, laneRation = 1000, 256 << 10
	// Once the account is overdrawn, the rations shrink to this part, since there may be any number of consumers.
	shortRation = 100

	// A subscription reports to the node only after so many bytes of change, and measures its lanes after so many moves.
	reportStep, measureStep = 1 << 10, 4096
	// A map that has been so large is dropped once empty, since it never shrinks.
	largeHeld = 1 << 14
	recheck   = time.Second
)

// tracked is the memory in which a Shared or Key_Shared subscription remembers who holds an entry, how
// often it was sent, and which entries wait for a consumer that is stuck. The subscription's lock guards it.
type tracked struct {
	charge memory.Charge
	timer  *time.Timer
}

// scarcity returns what the rations are divided by, or zero if there are none.
func (t *tracked) scarcity() int {
	switch account := t.charge.Account; {
	case t.charge.Bytes() == 0 || !account.NearlyFull():
		return 0
	case account.Overdrawn():
		return shortRation
	}
	return 1
}

// track follows any change to the core. s.mu is held.
func (s *Subscription) track() {
	t, c := &s.tracked, &s.core
	if t.charge.Account == nil || t.charge.Bytes() == 0 && !c.mode.Spreads() && len(c.redeliveries) == 0 {
		return
	}
	if c.laneMoves >= measureStep || c.clogged() {
		c.measureLanes()
	}
	if c.mostHeld = max(c.mostHeld, len(c.held)); len(c.held) == 0 && c.mostHeld > largeHeld {
		c.held, c.mostHeld = nil, 0
	}
	// Counts that no consumer is there to use up give way. That only puts off a dead letter.
	if len(c.redeliveries) == 0 || len(c.members) == 0 && t.charge.Account.Overdrawn() {
		c.forgetRedeliveries()
	}
	t.charge.Set((heldCost*int64(len(c.held)) + redeliveryCost*int64(len(c.redeliveries)) + c.laneBytes) / reportStep * reportStep)
	c.setScarcity(t.scarcity())
	// Other subscriptions may end the scarcity, and they do not know of this one.
	if c.scarcity > 0 && t.timer == nil {
		t.timer = time.AfterFunc(recheck, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			t.timer = nil
			if t.scarcity() != c.scarcity {
				s.stir()
			} else {
				s.track()
			}
		})
	}
}

func (c *core) setScarcity(scarcity int) {
	if scarcity != c.scarcity {
		c.scarcity = scarcity
		for _, m := range c.members {
			c.countUnacked(m, 0)
		}
	}
}

// rationed reports whether a member may be handed no further entry.
func (c *core) rationed(m *member) bool { return c.scarcity > 0 && m.entries >= ration/c.scarcity }

// clogged reports whether no further entry may be passed over.
func (c *core) clogged() bool { return c.scarcity > 0 && c.laneBytes >= int64(laneRation/c.scarcity) }

func (c *core) measureLanes() {
	c.laneMoves, c.laneBytes = 0, assemblyCost*int64(len(c.assemblies.byFirst))
	for _, l := range c.lanes() {
		c.laneBytes += int64(l.GetSizeInBytes())
	}
}
