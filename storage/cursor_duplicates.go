package storage

import (
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// A resent message counts as a new write of its key, and compaction may keep it in place of the original. So the
// cursor of a consumer that reads compacted does not take such a copy as acked. Its view decides what to deliver.

// SetReadCompacted says whether the consumer that becomes the active one reads compacted. If so, it
// unacks the duplicate copies that may have replaced an original which is still to be delivered.
func (c *Cursor) SetReadCompacted(compacted bool) {
	c.log.mu.Lock()
	defer c.log.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	due := roaring64.New()
	unacked := func(original OriginalRef) bool { return !c.acks.Acked(original.Index) }
	for _, r := range c.log.summary.duplicateCopies.from(c.acks.Floor()) {
		if compacted && c.acks.Acked(r.index) && (!c.readCompacted || slices.ContainsFunc(r.originals, unacked)) {
			due.Add(uint64(r.index))
		}
	}
	if !due.IsEmpty() || compacted != c.readCompacted {
		c.acks.Unack(due)
		c.readCompacted = compacted
		c.redeliveries.forgotten = c.redeliveries.forgotten || !due.IsEmpty() // only a whole write takes an ack back
		c.markDirty()
	}
}

// undelivered returns the indexes of the entries that count as acked from the start. The log's mu is held.
func (c *Cursor) undelivered() *roaring64.Bitmap {
	summary := &c.log.summary
	if !c.readCompacted || len(summary.duplicateCopies) == 0 {
		return summary.hidden
	}
	indexes := summary.hidden.Clone()
	for _, r := range summary.duplicateCopies {
		indexes.Remove(uint64(r.index))
	}
	return indexes
}

// deferAcksOfOriginals has other regions learn that an original is acked only once its duplicate copy is. They would
// otherwise skip a message of which the consumer has passed only the place, since compaction has kept the copy.
func (c *Cursor) deferAcksOfOriginals(newAcks *acks.Set) {
	c.log.mu.Lock()
	defer c.log.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.readCompacted || len(c.log.summary.duplicateCopies) == 0 {
		return
	}
	first := c.acks.Floor()
	for from := range newAcks.Runs(0) {
		first = min(first, from)
		break
	}
	deferred := roaring64.New()
	for _, r := range c.log.summary.duplicateCopies.from(first) {
		for _, original := range r.originals {
			if !c.acks.Acked(r.index) {
				deferred.Add(uint64(original.Index))
			} else if newAcks.Acked(r.index) && c.acks.Acked(original.Index) {
				newAcks.Ack(original.Index)
			}
		}
	}
	newAcks.Unack(deferred)
}
