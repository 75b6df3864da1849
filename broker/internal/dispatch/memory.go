package dispatch

import (
	"time"

	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	// About what the core spends, in bytes, on a pending ack, on a count of redeliveries, and on a chunked message.
	pendingAckCost, redeliveryCost, chunkedMessageCost = 64, 64, 512
	// While its tenant's account is nearly full, a consumer may still have pressureMaxPending entries unacked, and a
	// subscription's wait queues may still take pressureMaxQueueBytes. So consumers that ack go on, whatever others do.
	pressureMaxPending, pressureMaxQueueBytes = 1000, 256 << 10
	// Once the account is overdrawn, those two limits are divided by this, since there may be any number of consumers.
	overdrawnDivisor = 100

	// A subscription reports to the node only after so many bytes of change, and measures its wait queues after so many moves.
	reportStep, measureStep = 1 << 10, 4096
	// A map that has been so large is dropped once empty, since it never shrinks.
	largePendingAcks        = 1 << 14
	pressureRecheckInterval = time.Second
)

// trackingMemory is the memory in which a Shared or Key_Shared subscription remembers who holds an entry, how
// often it was sent, and which entries wait for a consumer that is stuck. The subscription's lock guards it.
type trackingMemory struct {
	charge memory.Charge
	timer  *time.Timer
}

// memoryPressure returns what to divide pressureMaxPending and pressureMaxQueueBytes by, or zero if they do not apply.
func (t *trackingMemory) memoryPressure() int {
	switch account := t.charge.Account; {
	case t.charge.Bytes() == 0 || !account.NearlyFull():
		return 0
	case account.Overdrawn():
		return overdrawnDivisor
	}
	return 1
}

// chargeTracking follows any change to the core. s.mu is held.
func (s *Subscription) chargeTracking() {
	t, c := &s.tracking, &s.core
	if t.charge.Account == nil || t.charge.Bytes() == 0 && !c.mode.IsShared() && len(c.redeliveries) == 0 {
		return
	}
	if c.queueMoves >= measureStep || c.queuesFull() {
		c.measureQueues()
	}
	c.peakPendingAcks = max(c.peakPendingAcks, len(c.pendingAcks))
	if len(c.pendingAcks) == 0 && c.peakPendingAcks > largePendingAcks {
		c.pendingAcks, c.peakPendingAcks = nil, 0
	}
	// When memory is short, a subscription with no consumers forgets its redelivery counts. That only delays a dead
	// letter.
	if len(c.redeliveries) == 0 || len(c.members) == 0 && t.charge.Account.Overdrawn() {
		c.forgetRedeliveries()
	}
	bytes := pendingAckCost*int64(len(c.pendingAcks)) + redeliveryCost*int64(len(c.redeliveries)) + c.queueBytes
	t.charge.Set(bytes / reportStep * reportStep)
	c.setMemoryPressure(t.memoryPressure())
	// Other subscriptions may end the pressure, and they do not notify this one, so it polls.
	if c.memoryPressure > 0 && t.timer == nil {
		t.timer = time.AfterFunc(pressureRecheckInterval, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			t.timer = nil
			if t.memoryPressure() != c.memoryPressure {
				s.wakePump()
			} else {
				s.chargeTracking()
			}
		})
	}
}

func (c *core) setMemoryPressure(memoryPressure int) {
	if memoryPressure != c.memoryPressure {
		c.memoryPressure = memoryPressure
		for _, m := range c.members {
			c.countUnacked(m, 0)
		}
	}
}

// atPendingLimit reports whether a member may be handed no further entry.
func (c *core) atPendingLimit(m *member) bool {
	return c.memoryPressure > 0 && m.entries >= pressureMaxPending/c.memoryPressure
}

// queuesFull reports whether memory is too short to postpone another entry.
func (c *core) queuesFull() bool {
	return c.memoryPressure > 0 && c.queueBytes >= int64(pressureMaxQueueBytes/c.memoryPressure)
}

func (c *core) measureQueues() {
	c.queueMoves, c.queueBytes = 0, chunkedMessageCost*int64(len(c.chunked.byFirst))
	for _, queue := range c.queues() {
		c.queueBytes += int64(queue.GetSizeInBytes())
	}
}

// About what the broker spends on a client including its connection's record of it, and on each of its parts, in bytes.
const (
	clientCost   = 1536
	propertyCost = 64
	rangeCost    = 32
)

// Footprint returns about how many bytes of memory a producer or a consumer of this name takes.
func (c Client) Footprint(name string) int64 {
	return clientCost + int64(len(name)) + PropertiesFootprint(c.Properties)
}

func PropertiesFootprint(properties map[string]string) (bytes int64) {
	for key, value := range properties {
		bytes += propertyCost + int64(len(key)+len(value))
	}
	return bytes
}

func (o ConsumerOptions) Footprint() int64 {
	return o.Client.Footprint(o.Name) + rangeCost*int64(len(o.Keys.Ranges))
}

func (s *Subscription) ConsumersFootprint() (bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.core.members {
		bytes += m.consumer.Client.Footprint(m.name)
		if view := m.consumer.View; view != nil {
			bytes += view.Footprint()
		}
	}
	return bytes + rangeCost*int64(len(s.core.ranges))
}
