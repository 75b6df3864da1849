package storage

import (
	"context"

	"github.com/geminga-mq/geminga/cluster"
)

// A non-persistent log has a record, but no ledgers. It confirms an entry at once, and holds it only as long as
// the node's cache does. Its one segment stands for no ledger, and its cursors must not be durable.

// startNonPersistent gives the segment a ledger id such that positions grow from one opening of the log to the next.
func (l *Log) startNonPersistent(ctx context.Context) error {
	revision, err := l.records.commit(ctx, cluster.Change{})
	l.nonPersistent, l.chain.segments = true, []*segment{{Ledger: revision}}
	return err
}

// appendNonPersistentAndUnlock takes an entry that has been admitted or refused, and unlocks l.mu.
func (l *Log) appendNonPersistentAndUnlock(p *pendingAppend) {
	if p.raw != nil {
		s := l.chain.segments[0]
		p.entry.Index, p.entry.Position = l.chain.end, Position{Ledger: s.Ledger, Entry: s.Entries}
		s.Entries++
		l.chain.end++
		l.tail.add(&p.entry)
		l.readable.Store(l.chain.end)
		l.appended = true
	}
	l.outcomes = append(l.outcomes, outcome{done: p.done, position: p.entry.Position, err: p.err})
	l.runCallbacksAndUnlock()
}

// uncache drops the entries below an index from memory. A non-persistent log has then lost them. l.mu is held.
func (l *Log) uncache(below int64) {
	l.tail.dropBelow(below)
	if l.nonPersistent && below > l.chain.first {
		l.chain.first = below
		for _, c := range l.cursors {
			c.mu.Lock()
			before := c.acks.Floor() + c.acks.Holes()
			c.acks.AckBelow(below)
			c.missed += c.acks.Floor() + c.acks.Holes() - before
			c.mu.Unlock()
		}
	}
}

// Missed returns how many entries a non-persistent log has lost that the cursor had not acked.
func (c *Cursor) Missed() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.missed
}
