package dispatch

import (
	"container/heap"
	"iter"
	"math/bits"
	"slices"
)

// takers finds the members that can be sent something without looking at the others, so that an
// entry costs the same among a thousand consumers as among ten.
//
// It errs on one side only. Whatever could make a member a taker calls core.awaken, and
// one that has stopped being a taker is left out when it is next looked at.
type takers struct {
	// awake has a bit for each place in core.members.
	awake []uint64
	// owed holds those for which entries wait in a lane of their own.
	owed owed
}

// takes reports whether some entry could go to the member: any, or else its next chunk.
func (m *member) takes() bool { return m.open() && (!m.blocked || m.assembling > 0) }

func (c *core) permit(m *member, permits int64) {
	m.permits += permits
	c.awaken(m)
}

func (c *core) setBackedUp(m *member, backedUp bool) {
	m.backedUp = backedUp
	c.awaken(m)
}

// awaken has a member looked at again. It may be one that is leaving.
func (c *core) awaken(m *member) {
	if m.place < len(c.members) {
		c.takers.awake[m.place/64] |= 1 << (m.place % 64)
	}
	if m.queue.IsEmpty() && m.chunks.IsEmpty() {
		return
	}
	if m.owedFrom = 0; m.owedAt == 0 {
		heap.Push(&c.takers.owed, m)
	} else {
		heap.Fix(&c.takers.owed, m.owedAt-1)
	}
}

// awakenAll follows a change of the members, or of something that held them all back.
func (c *core) awakenAll() {
	words := (len(c.members) + 63) / 64
	c.takers.awake = slices.Grow(c.takers.awake[:0], words)[:words]
	clear(c.takers.awake)
	for place, m := range c.members {
		m.place = place
		c.awaken(m)
	}
}

// takersFrom yields the members that take something, in order from a place.
func (c *core) takersFrom(place int) iter.Seq[*member] {
	return func(yield func(*member) bool) {
		awake := c.takers.awake
		for i, wanted := place/64, ^uint64(0)<<(place%64); i < len(awake); i, wanted = i+1, ^uint64(0) {
			for left := awake[i] & wanted; left != 0; left &= left - 1 {
				bit := bits.TrailingZeros64(left)
				if m := c.members[64*i+bit]; !m.takes() {
					awake[i] &^= 1 << bit
				} else if !yield(m) {
					return
				}
			}
		}
	}
}

// readyFrom returns the first member from a place on that any entry may go to, or nil.
func (c *core) readyFrom(place int) *member {
	if c.blocked {
		return nil
	}
	for m := range c.takersFrom(place) {
		if m.ready() {
			return m
		}
	}
	return nil
}

// firstOwed returns, of the members' own lanes whose wait is over, the one with the lowest entry, or nil.
func (c *core) firstOwed() *lane {
	for all := &c.takers.owed; len(*all) > 0; {
		m := (*all)[0]
		var first *lane
		if m.open() {
			first = earlier(first, &m.chunks)
		}
		if m.ready() && !c.blocked {
			first = earlier(first, &m.queue)
		}
		switch {
		case first == nil:
			heap.Pop(all)
		case first.Minimum() == m.owedFrom:
			return first
		default:
			m.owedFrom = first.Minimum()
			heap.Fix(all, 0)
		}
	}
	return nil
}

// owed is a heap by member.owedFrom.
type owed []*member

func (o owed) Len() int           { return len(o) }
func (o owed) Less(i, j int) bool { return o[i].owedFrom < o[j].owedFrom }

func (o owed) Swap(i, j int) {
	o[i], o[j] = o[j], o[i]
	o[i].owedAt, o[j].owedAt = i+1, j+1
}

func (o *owed) Push(item any) {
	m := item.(*member)
	*o = append(*o, m)
	m.owedAt = len(*o)
}

func (o *owed) Pop() any {
	last := len(*o) - 1
	m := (*o)[last]
	*o, m.owedAt = slices.Delete(*o, last, last+1), 0
	return m
}
