package dispatch

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/twmb/murmur3"

	"github.com/geminga-mq/geminga/internal/errcode"
)

// hashSlots is how many places keys hash to. Applications work out their sticky
// ranges from this number and from the hash, so both are Pulsar's.
const hashSlots = 1 << 16

// noKey stands in for the key of a message that has none.
var noKey = []byte("NONE_KEY")

func slotOf(key []byte) int32 {
	if key == nil {
		key = noKey
	}
	return int32(murmur3.Sum32(key) % hashSlots)
}

// Range is a run of hash slots, with both ends included.
type Range struct{ First, Last int32 }

func (r Range) String() string { return fmt.Sprintf("[%d, %d]", r.First, r.Last) }

func (r Range) size() int32 { return r.Last - r.First + 1 }

// Keys say which keys a Key_Shared consumer wants. An Exclusive one may name
// ranges too, and is then sent nothing else.
type Keys struct {
	Sticky     bool    // it names its ranges; otherwise the subscription deals them out
	Ranges     []Range // if Sticky
	OutOfOrder bool    // a key may move while its former consumer holds messages of it
}

// Check returns why the ranges would be wrong on any subscription, if they would.
func (k Keys) Check() error {
	if !k.Sticky {
		return nil
	}
	if len(k.Ranges) == 0 {
		return errcode.KeysTaken.Errorf("a sticky consumer needs at least one hash range")
	}
	ranges := slices.SortedFunc(slices.Values(k.Ranges), func(a, b Range) int { return cmp.Compare(a.First, b.First) })
	for i, r := range ranges {
		if r.First < 0 || r.First > r.Last || r.Last >= hashSlots {
			return errcode.KeysTaken.Errorf("hash range %v does not run upwards within [0, %d]", r, hashSlots-1)
		}
		if i > 0 && r.First <= ranges[i-1].Last {
			return errcode.KeysTaken.Errorf("hash ranges %v and %v overlap", ranges[i-1], r)
		}
	}
	return nil
}

// hashRanges say which member owns which hash slots. They are in order, and do not overlap.
type hashRanges []ownedRange

type ownedRange struct {
	Range
	owner *member
}

// overlapping returns the first owned range that overlaps r, or nil.
func (s hashRanges) overlapping(r Range) *ownedRange {
	if i := sort.Search(len(s), func(i int) bool { return s[i].Last >= r.First }); i < len(s) && s[i].First <= r.Last {
		return &s[i]
	}
	return nil
}

func (s hashRanges) owner(slot int32) *member {
	if found := s.overlapping(Range{slot, slot}); found != nil {
		return found.owner
	}
	return nil
}

// admit returns why a new consumer cannot have the ranges that it asks for, or nil.
func (s hashRanges) admit(k Keys) error {
	if !k.Sticky && len(s) == hashSlots {
		return errcode.KeysTaken.Errorf("each of the %d hash slots has a consumer already", hashSlots)
	}
	for _, r := range k.Ranges {
		if taken := s.overlapping(r); taken != nil {
			return taken.owner.consumer.Conflict(errcode.KeysTaken.Errorf("hash range %v overlaps %v of consumer %q", r, taken.Range, taken.owner.name))
		}
	}
	return nil
}

// add gives m the ranges that it names, or else half of the largest range, whose former owner it returns.
func (s *hashRanges) add(m *member) (donor *member) {
	switch {
	case m.keys.Sticky:
		for _, r := range m.keys.Ranges {
			*s = append(*s, ownedRange{r, m})
		}
	case len(*s) == 0:
		*s = hashRanges{{Range{0, hashSlots - 1}, m}}
	default:
		bySize := func(a, b ownedRange) int { return cmp.Compare(a.size(), b.size()) }
		largest := &(*s)[slices.Index(*s, slices.MaxFunc(*s, bySize))]
		half := Range{largest.First, largest.First + largest.size()/2 - 1}
		largest.First, donor = half.Last+1, largest.owner
		*s = append(*s, ownedRange{half, m})
	}
	slices.SortFunc(*s, func(a, b ownedRange) int { return cmp.Compare(a.First, b.First) })
	return donor
}

// remove takes m's slots away. If they were dealt to it, the smaller of its neighbours gets them.
func (s *hashRanges) remove(m *member) {
	all, owned := *s, func(r ownedRange) bool { return r.owner == m }
	if i := slices.IndexFunc(all, owned); i >= 0 && !m.keys.Sticky && len(all) > 1 {
		if i == 0 || i+1 < len(all) && all[i+1].size() <= all[i-1].size() {
			all[i+1].First = all[i].First
		} else {
			all[i-1].Last = all[i].Last
		}
	}
	*s = slices.DeleteFunc(all, owned)
}

// slotHolder says that a member holds unacked entries of a slot. Until it has none,
// nobody else is sent any: that is what keeps a key in order when its slot moves.
type slotHolder struct {
	consumer *member
	entries  int
	// waiting has the entries that wait for the slot's new owner, or is nil.
	waiting *waitQueue
}

// pickByKey is pick for Key_Shared.
func (c *core) pickByKey(info entryInfo) (*member, *waitQueue) {
	owner := c.ranges.owner(info.slot)
	if owner == nil {
		return nil, &c.unowned
	}
	if holder, ok := c.slotHolders[info.slot]; ok && holder.consumer != owner {
		if holder.waiting == nil {
			holder.waiting = &waitQueue{}
			c.slotHolders[info.slot] = holder
		}
		return nil, holder.waiting
	}
	if c.blocked || !owner.ready() {
		return nil, &owner.queue
	}
	return owner, nil
}

func (c *core) holdSlot(m *member, slot int32) {
	if c.mode == KeyShared && !m.keys.OutOfOrder {
		holder := c.slotHolders[slot]
		holder.consumer, holder.entries = m, holder.entries+1
		put(&c.slotHolders, slot, holder)
	}
}

func (c *core) releaseSlot(slot int32) {
	holder, ok := c.slotHolders[slot]
	holder.entries--
	if holder.entries > 0 {
		c.slotHolders[slot] = holder
		return
	}
	if ok && c.ranges.owner(slot) != holder.consumer {
		holder.consumer.drainedSlots++
	}
	delete(c.slotHolders, slot)
	c.requeue(holder.waiting)
}

func (c *core) assignRanges(m *member) {
	if c.mode != KeyShared && !m.keys.Sticky {
		return
	}
	if donor := c.ranges.add(m); donor != nil {
		c.requeue(&donor.queue)
	}
	c.requeue(&c.unowned)
}

func (c *core) releaseRanges(m *member) {
	c.ranges.remove(m)
	for slot, holder := range c.slotHolders {
		if holder.waiting != nil && c.ranges.owner(slot) == holder.consumer {
			c.requeue(holder.waiting)
		}
	}
}

// outsideRanges reports whether an entry is outside the ranges that an Exclusive consumer has named.
func (c *core) outsideRanges(info entryInfo) bool {
	return c.mode == Exclusive && len(c.ranges) > 0 && c.ranges.owner(info.slot) == nil
}
