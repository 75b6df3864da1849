package storage

import (
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// To most subscriptions the copies of a resent message are one message, and an ack of either counts for both. To one
// that is read compacted each copy is a write of its key, and the later may win it back from another value. So its
// cursor stops at a duplicate copy, and takes an ack for the copy that it names. Its view decides what to deliver.

// shareAcks adds to a set of indexes the originals of those of the copy's messages that are among some acks, and the
// copy's own duplicates. It reports whether any are among them.
func (d *duplicateCopy) shareAcks(acked SequenceSet, indexes *acks.Set) bool {
	if fresh := newMessages(d.originals, d.count); fresh != nil {
		indexes.AckPart(d.index, fresh)
	}
	remaining := batchMask(acked.Remaining(d.origin, d.sequence))
	if remaining == nil && !acked.Has(d.origin, d.sequence) {
		return false
	}
	for _, r := range d.originals {
		mask, some := fullMask(r.OriginalCount), false
		for i := range r.Length {
			if !remaining.has(r.At + i) {
				mask.clear(r.OriginalAt + i)
				some = true
			}
		}
		if some {
			indexes.AckPart(r.Index, mask)
		}
	}
	return true
}

func (d *duplicateCopy) anyOriginal(is func(index int64) bool) bool {
	return slices.ContainsFunc(d.originals, func(r OriginalRef) bool { return is(r.Index) })
}

// SharesMessages reports whether some of a batch's messages are in another entry too, which is not simply its copy.
func (c *Cursor) SharesMessages(index int64) bool {
	c.log.mu.Lock()
	copies := c.log.summary.duplicateCopies.from(index)
	c.log.mu.Unlock()
	return slices.ContainsFunc(copies, func(d duplicateCopy) bool {
		alike := len(d.originals) == 1 && d.originals[0].Length == d.count && d.originals[0].OriginalCount == d.count
		return !alike && (d.index == index || d.anyOriginal(func(original int64) bool { return original == index }))
	})
}

// SetReadCompacted says whether the consumer that becomes the active one reads compacted. If so, the cursor takes back
// what it has acked of a resent message only because of its other copy.
func (c *Cursor) SetReadCompacted(compacted bool) {
	c.mu.Lock()
	state := c.replicated
	c.mu.Unlock()
	if state == nil {
		c.unackCopies(compacted, false)
		return
	}
	state.Lock()
	defer state.Unlock()
	acked := state.Acked()
	if changed := c.unackCopies(compacted, true); changed {
		c.ApplyRemoteAcks(acked)
	}
}

// unackCopies reports whether the cursor has changed its kind of consumer. A replicated one then unacks every copy of
// every resent message, since its replicated state knows which have been acked themselves.
func (c *Cursor) unackCopies(compacted, replicated bool) (changed bool) {
	l := c.log
	c.lockWithLog()
	defer c.unlockWithLog()
	changed, c.readCompacted, c.hadConsumer = compacted != c.readCompacted, compacted, true
	due := roaring64.New()
	unacked := func(index int64) bool { return !c.acks.Acked(index) }
	unack := func(index int64) {
		if origin, number := l.summary.sequenceIndex.numberAt(index); index >= l.chain.first && number > c.skippedThrough.Of(origin) {
			due.Add(uint64(index))
		}
	}
	for _, d := range l.summary.duplicateCopies {
		switch {
		case !compacted:
		case changed && replicated:
			unack(d.index)
			for _, r := range d.originals {
				unack(r.Index)
			}
		case d.index < c.acks.Floor():
		// Compaction may have kept the copy in place of an original that is still to be delivered.
		case c.acks.Acked(d.index) && d.anyOriginal(unacked), changed && l.summary.hidden.Contains(uint64(d.index)):
			due.Add(uint64(d.index))
		}
	}
	if changed || !due.IsEmpty() {
		c.acks.Unack(due)
		c.redeliveries.forgotten = c.redeliveries.forgotten || !due.IsEmpty() // only a whole write takes an ack back
		c.markDirty()
	}
	return changed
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

// sequencesOf translates some of the cursor's acks, which it may change, for other regions. There a message that is a
// duplicate here may be the one that is delivered, so passing it is no ack. A cursor that is read compacted does ack
// it, but that is told only once the original is acked too, since a message with no key is delivered only from there.
func (c *Cursor) sequencesOf(indexes *acks.Set) SequenceSet {
	l := c.log
	c.lockWithLog()
	v, passed, told := l.Sequences.view(), roaring64.New(), acks.From(0)
	unacked := func(index int64) bool { return !c.acks.Acked(index) }
	named := func(index int64) bool { return indexes.Acked(index) || indexes.Remaining(index) != nil }
	for _, d := range c.copiesAmong(indexes) {
		if c.readCompacted && c.acks.Acked(d.index) && !d.anyOriginal(unacked) && (named(d.index) || d.anyOriginal(named)) {
			told.Ack(d.index)
		} else if fresh := newMessages(d.originals, d.count); fresh != nil && named(d.index) {
			mask, remaining := fullMask(d.count), batchMask(indexes.Remaining(d.index))
			for at := range d.count {
				if fresh.has(at) && !remaining.has(at) {
					mask.clear(at)
				}
			}
			passed.Add(uint64(d.index))
			if !slices.Equal(mask, fullMask(d.count)) {
				told.AckPart(d.index, mask)
			}
		}
	}
	indexes.Unack(l.summary.hidden)
	c.unlockWithLog()
	indexes.Unack(passed)
	indexes.Union(told)
	return v.toSequences(indexes, v.first)
}

// copiesAmong returns the duplicate copies that some acks may concern. The log's mu is held.
func (c *Cursor) copiesAmong(indexes *acks.Set) duplicateCopies {
	copies := c.log.summary.duplicateCopies
	if len(copies) == 0 {
		return nil
	}
	first := indexes.Last()
	for from := range indexes.Runs(0) {
		first = from
		break
	}
	for index := range indexes.Partial() {
		first = min(first, index)
	}
	copies = copies.from(first)
	if c.readCompacted {
		return copies // an original's ack may be what a later copy has waited for
	}
	return copies[:len(copies)-len(copies.from(indexes.Last()+1))]
}
