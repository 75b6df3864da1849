package storage

import "github.com/RoaringBitmap/roaring/v2/roaring64"

// MessagesAckedAhead returns the indexes of the messages that a replicated subscription has wholly acked beyond its floor.
func (c *Cursor) MessagesAckedAhead() *roaring64.Bitmap {
	l := c.log
	l.mu.Lock()
	defer l.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.replicated == nil || c.acks.Holes() == 0 {
		return roaring64.New()
	}
	from := max(c.acks.Floor(), l.chain.first)
	acked := indexRange(from, l.chain.end)
	acked.AndNot(c.acks.Unacked(from, l.chain.end))
	acked.AndNot(l.summary.hidden)
	return acked
}
