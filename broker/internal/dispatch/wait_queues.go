package dispatch

import (
	"github.com/RoaringBitmap/roaring/v2/roaring64"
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

// postpone has the current entry wait in a wait queue.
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
