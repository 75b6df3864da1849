package dispatch

import "github.com/RoaringBitmap/roaring/v2/roaring64"

// lane is a set of entries that were passed over and wait for the same thing. It
// holds only their indexes, compressed as a cursor's acks are, and they are read
// again when their turn comes. So the other consumers can get far ahead
// of a stuck one: until their tenant has used up its memory for that.
//
// The due entry is the lowest in any lane whose wait is over. That keeps each key
// in order: whatever holds one of its entries back holds the later ones too.
type lane = roaring64.Bitmap

// due returns the index of the entry to deal with next, which may not exist yet.
func (c *core) due() int64 {
	for c.lane = c.firstLane(); c.lane != nil; c.lane = c.firstLane() {
		index := int64(c.lane.Minimum())
		if c.acks.NextUnacked(index) == index {
			return index
		}
		c.lane.Remove(uint64(index))
		c.acked(index)
	}
	for c.next = c.acks.NextUnacked(c.next); c.delays.waiting.Contains(uint64(c.next)); {
		c.next = c.acks.NextUnacked(c.next + 1)
	}
	return c.next
}

// firstLane returns the lane that has the due entry, or nil if that is a new one.
func (c *core) firstLane() *lane {
	first := earlier(c.firstOwed(), &c.replay)
	if !c.spare.IsEmpty() && c.readyFrom(0) != nil {
		first = earlier(first, &c.spare)
	}
	return first
}

// earlier returns the lane with the lower entry. The first is nil rather than empty, and so is the result.
func earlier(first, other *lane) *lane {
	if !other.IsEmpty() && (first == nil || other.Minimum() < first.Minimum()) {
		return other
	}
	return first
}

// nearby is the widest gap between two wanted entries that one read spans.
const nearby = 64

// worthReading returns how many entries to read from the due one, up to a limit.
// Those that come due out of a long backlog lie far apart.
func (c *core) worthReading(limit int64) int64 {
	if c.lane == nil || limit <= 1 {
		return limit
	}
	indexes := c.lane.Iterator()
	first := int64(indexes.Next())
	last := first
	for indexes.HasNext() {
		index := int64(indexes.Next())
		if index-last > nearby || index-first >= limit {
			break
		}
		last = index
	}
	return last - first + 1
}

// take moves on from the due entry.
func (c *core) take(index int64) {
	if index >= c.next {
		c.next = index + 1
	} else {
		c.lane.Remove(uint64(index))
		c.laneMoves++
	}
}

// mayPassOver reports whether the due entry can wait in a lane, which may be nil, for the sake of later ones.
func (c *core) mayPassOver(it item, in *lane) bool {
	return in != nil && !c.sated() && (it.index < c.next || !c.clogged())
}

// passOver has the due entry wait in a lane.
func (c *core) passOver(it item, in *lane) {
	c.take(it.index)
	in.Add(uint64(it.index))
	c.laneMoves++
	if it.first {
		c.noteChunk(nil, it)
	}
}

// reconsider ends the wait of a lane, which may be nil.
func (c *core) reconsider(l *lane) {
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
	for index, a := range c.assemblies.byFirst {
		if index < first {
			c.endAssembly(a)
		}
	}
	for _, l := range append(c.lanes(), &c.delays.waiting) {
		l.RemoveRange(0, uint64(first))
	}
}

func (c *core) lanes() []*lane {
	lanes := []*lane{&c.replay, &c.spare, &c.unowned}
	for _, m := range c.members {
		lanes = append(lanes, &m.queue, &m.chunks)
	}
	for _, t := range c.tenures {
		if t.parked != nil {
			lanes = append(lanes, t.parked)
		}
	}
	return lanes
}
