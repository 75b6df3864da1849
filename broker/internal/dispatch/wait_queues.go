package dispatch

import "github.com/RoaringBitmap/roaring/v2/roaring64"

// waitQueue is a set of entries that were passed over and wait for the same thing. It
// holds only their indexes, compressed as a cursor's acks are, and they are read
// again when their turn comes. So the other consumers can get far ahead
// of a stuck one: until their tenant has used up its memory for that.
//
// The due entry is the lowest in any lane whose wait is over. That keeps each key
// in order: whatever holds one of its entries back holds the later ones too.
type waitQueue = roaring64.Bitmap

// nextToDispatch returns the index of the entry to deal with next, which may not exist yet.
func (c *core) nextToDispatch() int64 {
	for c.dueQueue = c.firstQueue(); c.dueQueue != nil; c.dueQueue = c.firstQueue() {
		index := int64(c.dueQueue.Minimum())
		if c.acks.NextUnacked(index) == index {
			return index
		}
		c.dueQueue.Remove(uint64(index))
		c.acked(index)
	}
	for c.next = c.acks.NextUnacked(c.next); c.delayed.waiting.Contains(uint64(c.next)); {
		c.next = c.acks.NextUnacked(c.next + 1)
	}
	return c.next
}

// firstQueue returns the lane that has the due entry, or nil if that is a new one.
func (c *core) firstQueue() *waitQueue {
	first := earlier(c.firstConsumerQueue(), &c.replay)
	if !c.awaitingConsumer.IsEmpty() && c.readyFrom(0) != nil {
		first = earlier(first, &c.awaitingConsumer)
	}
	return first
}

// earlier returns the lane with the lower entry. The first is nil rather than empty, and so is the result.
func earlier(first, other *waitQueue) *waitQueue {
	if !other.IsEmpty() && (first == nil || other.Minimum() < first.Minimum()) {
		return other
	}
	return first
}

// maxReadGap is the widest gap between two wanted entries that one read spans.
const maxReadGap = 64

// readSize returns how many entries to read from the due one, up to a limit.
// Those that come due out of a long backlog lie far apart.
func (c *core) readSize(limit int64) int64 {
	if c.dueQueue == nil || limit <= 1 {
		return limit
	}
	indexes := c.dueQueue.Iterator()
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

// advancePast moves on from the due entry.
func (c *core) advancePast(index int64) {
	if index >= c.next {
		c.next = index + 1
	} else {
		c.dueQueue.Remove(uint64(index))
		c.queueMoves++
	}
}

// mayPostpone reports whether the due entry can wait in a lane, which may be nil, for the sake of later ones.
func (c *core) mayPostpone(it entryInfo, in *waitQueue) bool {
	return in != nil && !c.noDemand() && (it.index < c.next || !c.queuesFull())
}

// postpone has the due entry wait in a lane.
func (c *core) postpone(it entryInfo, in *waitQueue) {
	c.advancePast(it.index)
	in.Add(uint64(it.index))
	c.queueMoves++
	if it.first {
		c.noteChunk(nil, it)
	}
}

// requeue ends the wait of a lane, which may be nil.
func (c *core) requeue(l *waitQueue) {
	if l != nil && !l.IsEmpty() {
		c.replay.Or(l)
		l.Clear()
	}
}

// trimmed tells the core that the entries before first are acked or gone.
func (c *core) trimmed(first int64) {
	c.next = max(c.next, first)
	if first <= c.first {
		return
	}
	c.first = first
	for index, a := range c.chunked.byFirst {
		if index < first {
			c.endChunkedMessage(a)
		}
	}
	for _, l := range append(c.queues(), &c.delayed.waiting) {
		l.RemoveRange(0, uint64(first))
	}
}

func (c *core) queues() []*waitQueue {
	lanes := []*waitQueue{&c.replay, &c.awaitingConsumer, &c.unowned}
	for _, m := range c.members {
		lanes = append(lanes, &m.queue, &m.chunks)
	}
	for _, t := range c.slotHolders {
		if t.waiting != nil {
			lanes = append(lanes, t.waiting)
		}
	}
	return lanes
}
