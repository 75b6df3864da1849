package dispatch

import (
	"testing"

	"github.com/geminga-mq/geminga/internal/memory"
)

// handOutAll deals with due entries until nobody takes one, and returns how many there were.
func handOutAll(c *core, slot func(index int64) int32) (count int) {
	for ; count < 100*pressureMaxPending; count++ {
		it := entryInfo{index: c.nextToDispatch(), messages: 1}
		it.slot = slot(it.index)
		if m, wait := c.pick(it); m != nil {
			c.markSent(m, it)
		} else if c.mayPostpone(it, wait) {
			c.postpone(it, wait)
		} else {
			break
		}
	}
	return count
}

func TestConsumersThatNeverAckShareOneBound(t *testing.T) {
	// The hoarder holds between two thirds and three quarters of it.
	account, anySlot := memory.NewShare("unacked messages", 20*pressureMaxPending*pendingAckCost*10/7).Account("tenant"), func(int64) int32 { return 0 }
	subscribe := func(permits int64) *Subscription {
		s := &Subscription{core: core{coreConfig: coreConfig{acks: ackSet{}}}, tracking: trackingMemory{charge: memory.Charge{Account: account}}}
		s.mu.Lock()
		t.Cleanup(func() {
			if s.tracking.timer != nil {
				s.tracking.timer.Stop()
			}
		})
		s.core.join(&member{}, Shared)
		s.core.permit(s.core.members[0], permits)
		handOutAll(&s.core, anySlot)
		s.chargeTracking()
		return s
	}
	hoarder, modest := subscribe(20*pressureMaxPending), subscribe(pressureMaxPending/2)
	for _, s := range []*Subscription{hoarder, modest} {
		s.core.permit(s.core.members[0], 10*pressureMaxPending)
	}
	if more := handOutAll(&hoarder.core, anySlot); more != 0 {
		t.Errorf("the consumer that filled the bound got %d more", more)
	}
	handOutAll(&modest.core, anySlot)
	if len(modest.core.pendingAcks) != pressureMaxPending {
		t.Errorf("another holds %d, want its ration", len(modest.core.pendingAcks))
	}
	modest.core.acked(0)
	if handOutAll(&modest.core, anySlot) != 1 {
		t.Error("its ack did not let one more through")
	}

	account.Add(1 << 20)
	modest.chargeTracking()
	if !modest.core.atPendingLimit(&member{entries: pressureMaxPending / overdrawnDivisor}) {
		t.Error("the ration is no smaller once the account is overdrawn")
	}
	account.Add(-1 << 20)

	hoarder.core.leave(hoarder.core.members[0])
	hoarder.chargeTracking()
	modest.chargeTracking()
	if handOutAll(&modest.core, anySlot) < 9*pressureMaxPending {
		t.Error("it is still held back after the other has left")
	}
}

func TestEntriesBehindAStuckKeyHaveABound(t *testing.T) {
	c := core{coreConfig: coreConfig{acks: ackSet{}}}
	stuck, idle := &member{}, &member{}
	c.join(stuck, KeyShared)
	c.join(idle, KeyShared)
	c.permit(idle, 1)
	stuckSlot := func(int64) int32 { return hashSlots - 1 }
	for index := range uint64(pressureMaxQueueBytes) {
		stuck.queue.Add(100 * index)
	}
	c.next = 100 * pressureMaxQueueBytes
	c.measureQueues()
	if handOutAll(&c, stuckSlot) == 0 {
		t.Error("nothing was passed over, though the node has room")
	}
	c.setMemoryPressure(1)
	if handOutAll(&c, stuckSlot) != 0 {
		t.Error("entries were passed over, though the node has no room")
	}
}
