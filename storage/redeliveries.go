package storage

import (
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/stored"
)

// redeliveries has how often each unacked entry has been sent again. It is saved at the end of a cursor's
// writes, where a node of version 1 does not look. The cursor's mu guards it.
type redeliveries struct {
	counts map[int64]uint32
	raised map[int64]uint32 // since the last write
	// forgotten says that a whole write is due, since changes can only raise a count.
	forgotten bool
}

// append encodes all counts, or those that were raised, as a list of: index, less the one before it | count.
func (r *redeliveries) append(dst []byte, whole bool) []byte {
	counts := r.raised
	r.raised = nil
	if whole {
		counts, r.forgotten = r.counts, false
	}
	if len(counts) == 0 {
		return dst
	}
	dst = stored.AppendInt(dst, int64(len(counts)))
	var last int64
	for _, index := range slices.Sorted(maps.Keys(counts)) {
		dst, last = stored.AppendInt(stored.AppendInt(dst, index-last), int64(counts[index])), index
	}
	return dst
}

// replay takes in the rest of a write.
func (r *redeliveries) replay(whole bool, fields *stored.Fields) {
	if whole {
		r.counts = nil
	}
	if len(fields.Rest()) == 0 {
		return
	}
	var index int64
	for range fields.Count() {
		index += fields.Int()
		raise(&r.counts, index, uint32(fields.Uint()))
	}
}

// Redeliveries returns the counts of the unacked entries that have one, by index.
func (c *Cursor) Redeliveries() map[int64]uint32 {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.redeliveries.counts, func(index int64, _ uint32) bool { return c.acks.Acked(index) })
	return maps.Clone(c.redeliveries.counts)
}

// SetRedeliveries raises an entry's count, which is saved as an ack is. Zero says that the entry is acked.
func (c *Cursor) SetRedeliveries(index int64, count uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &c.redeliveries
	if count == 0 {
		delete(r.counts, index)
		if len(r.counts) == 0 {
			r.counts = nil // a map never shrinks
		}
		return
	}
	raise(&r.counts, index, count)
	if c.Durable() {
		raise(&r.raised, index, count)
		c.markDirty()
	}
}

func raise(counts *map[int64]uint32, index int64, count uint32) {
	if *counts == nil {
		*counts = map[int64]uint32{}
	}
	(*counts)[index] = max((*counts)[index], count)
}

// ForgetRedeliveries sets every count to zero, as a seek does.
func (c *Cursor) ForgetRedeliveries() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.redeliveries.counts) > 0 {
		c.redeliveries = redeliveries{forgotten: true}
		c.markDirty()
	}
}
