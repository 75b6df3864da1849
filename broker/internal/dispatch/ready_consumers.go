package dispatch

import (
	"container/heap"
	"iter"
	"math/bits"
	"slices"
)

// readyConsumers finds the members that can be sent something without looking at the others, so that an entry costs the
// same among a thousand consumers as among ten.
//
// It may list a member that is not ready, but never misses one that is. Whatever could make a member ready calls
// core.markReady, and one that is no longer ready is removed when it is next looked at.
type readyConsumers struct {
	// candidates has a bit for each index in core.members.
	candidates []uint64
	// withQueued holds the members that have entries in a wait queue of their own.
	withQueued queuedHeap
}

// canReceive reports whether some entry could go to the member: any, or else its next chunk.
func (m *member) canReceive() bool { return m.hasPermits() && (!m.blocked || m.partialMessages > 0) }

func (c *core) permit(m *member, permits int64) {
	m.permits += permits
	c.markReady(m)
}

func (c *core) setBackedUp(m *member, backedUp bool) {
	m.backedUp = backedUp
	c.markReady(m)
}

// markReady has a member looked at again. It may be one that is leaving.
func (c *core) markReady(m *member) {
	if m.index < len(c.members) {
		c.ready.candidates[m.index/64] |= 1 << (m.index % 64)
	}
	if m.queue.IsEmpty() && m.chunks.IsEmpty() {
		return
	}
	m.lowestQueued = 0
	if m.heapIndex == 0 {
		heap.Push(&c.ready.withQueued, m)
	} else {
		heap.Fix(&c.ready.withQueued, m.heapIndex-1)
	}
}

// markAllReady follows a change of the members, or of something that held them all back.
func (c *core) markAllReady() {
	words := (len(c.members) + 63) / 64
	c.ready.candidates = slices.Grow(c.ready.candidates[:0], words)[:words]
	clear(c.ready.candidates)
	for index, m := range c.members {
		m.index = index
		c.markReady(m)
	}
}

// receiversFrom yields the members that can receive something, in order from an index.
func (c *core) receiversFrom(index int) iter.Seq[*member] {
	return func(yield func(*member) bool) {
		candidates := c.ready.candidates
		for i, wanted := index/64, ^uint64(0)<<(index%64); i < len(candidates); i, wanted = i+1, ^uint64(0) {
			for left := candidates[i] & wanted; left != 0; left &= left - 1 {
				bit := bits.TrailingZeros64(left)
				if m := c.members[64*i+bit]; !m.canReceive() {
					candidates[i] &^= 1 << bit
				} else if !yield(m) {
					return
				}
			}
		}
	}
}

// readyFrom returns the first member from an index on that any entry may go to, or nil.
func (c *core) readyFrom(index int) *member {
	if c.blocked {
		return nil
	}
	for m := range c.receiversFrom(index) {
		if m.ready() {
			return m
		}
	}
	return nil
}

// firstConsumerQueue returns, of the members' own wait queues whose wait is over, the one with the lowest entry, or nil.
func (c *core) firstConsumerQueue() *waitQueue {
	for all := &c.ready.withQueued; len(*all) > 0; {
		m := (*all)[0]
		var first *waitQueue
		if m.hasPermits() {
			first = earlier(first, &m.chunks)
		}
		if m.ready() && !c.blocked {
			first = earlier(first, &m.queue)
		}
		switch {
		case first == nil:
			heap.Pop(all)
		case first.Minimum() == m.lowestQueued:
			return first
		default:
			m.lowestQueued = first.Minimum()
			heap.Fix(all, 0)
		}
	}
	return nil
}

// queuedHeap is a heap by member.lowestQueued.
type queuedHeap []*member

func (h queuedHeap) Len() int           { return len(h) }
func (h queuedHeap) Less(i, j int) bool { return h[i].lowestQueued < h[j].lowestQueued }

func (h queuedHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = i+1, j+1
}

func (h *queuedHeap) Push(item any) {
	m := item.(*member)
	*h = append(*h, m)
	m.heapIndex = len(*h)
}

func (h *queuedHeap) Pop() any {
	last := len(*h) - 1
	m := (*h)[last]
	*h, m.heapIndex = slices.Delete(*h, last, last+1), 0
	return m
}
