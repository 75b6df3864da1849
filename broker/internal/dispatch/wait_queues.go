package dispatch

import (
	"container/heap"
	"iter"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"github.com/bits-and-blooms/bitset"
)

// waitQueue is a set of postponed entries that wait for the same thing. It holds only their indexes, compressed as a
// cursor's acks are, and they are read again when they can be sent. So other consumers can get far ahead of a stuck
// one, until their tenant has used up its memory for that.
//
// The current entry is the lowest in any queue whose wait is over. That keeps each key in order: whatever holds one of
// its entries back holds the later ones too.
type waitQueue = roaring64.Bitmap

// nextToDispatch returns the index of the entry to deal with next, which may not exist yet.
func (c *core) nextToDispatch() int64 {
	for c.currentQueue = c.firstQueue(); c.currentQueue != nil; c.currentQueue = c.firstQueue() {
		index := int64(c.currentQueue.Minimum())
		if c.acks.NextUnacked(index) == index {
			return index
		}
		c.currentQueue.Remove(uint64(index))
		c.acked(index)
	}
	for c.next = c.acks.NextUnacked(c.next); c.delayed.waiting.Contains(uint64(c.next)); {
		c.next = c.acks.NextUnacked(c.next + 1)
	}
	return c.next
}

// firstQueue returns the wait queue that has the current entry, or nil if that is a new one.
func (c *core) firstQueue() *waitQueue {
	first := earlier(c.firstConsumerQueue(), &c.replay)
	if !c.awaitingConsumer.IsEmpty() && c.readyFrom(0) != nil {
		first = earlier(first, &c.awaitingConsumer)
	}
	return first
}

// earlier returns the wait queue with the lower entry. The first is nil rather than empty, and so is the result.
func earlier(first, other *waitQueue) *waitQueue {
	if !other.IsEmpty() && (first == nil || other.Minimum() < first.Minimum()) {
		return other
	}
	return first
}

// maxReadGap is the widest gap between two wanted entries that one read spans.
const maxReadGap = 64

// readSize returns how many entries to read from the current one, up to a limit. Queued entries may lie far apart, as
// when delayed ones come due in a long backlog.
func (c *core) readSize(limit int64) int64 {
	if c.currentQueue == nil || limit <= 1 {
		return limit
	}
	indexes := c.currentQueue.Iterator()
	first := int64(indexes.Next())
	last := first
	for indexes.HasNext() {
		index := int64(indexes.Next())
		if index-last > maxReadGap || index-first >= limit {
			break
		}
		last = index
	}
	return last - first + 1
}

// advancePast moves on from the current entry.
func (c *core) advancePast(index int64) {
	if index >= c.next {
		c.next = index + 1
	} else {
		c.currentQueue.Remove(uint64(index))
		c.queueMoves++
	}
}

// mayPostpone reports whether the current entry can wait in a wait queue, which may be nil, for the sake of later ones.
func (c *core) mayPostpone(info entryInfo, in *waitQueue) bool {
	return in != nil && !c.noDemand() && (info.index < c.next || !c.queuesFull())
}

func (c *core) postpone(info entryInfo, in *waitQueue) {
	c.advancePast(info.index)
	in.Add(uint64(info.index))
	c.queueMoves++
	if info.first {
		c.noteChunk(nil, info)
	}
}

// requeue moves the entries of a queue, which may be nil, to replay, so that a consumer is picked for them again.
func (c *core) requeue(queue *waitQueue) {
	if queue != nil && !queue.IsEmpty() {
		c.replay.Or(queue)
		queue.Clear()
	}
}

// trimmed tells the core that the entries before first are acked or gone.
func (c *core) trimmed(first int64) {
	c.next = max(c.next, first)
	if first <= c.first {
		return
	}
	c.first = first
	for index, message := range c.chunked.byFirst {
		if index < first {
			c.endChunkedMessage(message)
		}
	}
	for _, queue := range append(c.queues(), &c.delayed.waiting) {
		queue.RemoveRange(0, uint64(first))
	}
}

func (c *core) queues() []*waitQueue {
	queues := []*waitQueue{&c.replay, &c.awaitingConsumer, &c.unowned}
	for _, m := range c.members {
		queues = append(queues, &m.queue, &m.chunks)
	}
	for _, holder := range c.slotHolders {
		if holder.waiting != nil {
			queues = append(queues, holder.waiting)
		}
	}
	return queues
}

// readyConsumers finds the members that can be sent something without looking at the others, so that an entry costs the
// same among a thousand consumers as among ten.
//
// It may list a member that is not ready, but never misses one that is. Whatever could make a member ready calls
// core.markReady, and one that is no longer ready is removed when it is next looked at.
type readyConsumers struct {
	// candidates has a bit for each index in core.members.
	candidates bitset.BitSet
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
		c.ready.candidates.Set(uint(m.index))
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
	c.ready.candidates.ClearAll()
	for index, m := range c.members {
		m.index = index
		c.markReady(m)
	}
}

// receiversFrom yields the members that can receive something, in order from an index.
func (c *core) receiversFrom(index int) iter.Seq[*member] {
	return func(yield func(*member) bool) {
		candidates := &c.ready.candidates
		for i, ok := candidates.NextSet(uint(index)); ok; i, ok = candidates.NextSet(i + 1) {
			if m := c.members[i]; !m.canReceive() {
				candidates.Clear(i)
			} else if !yield(m) {
				return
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
