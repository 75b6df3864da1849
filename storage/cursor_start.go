package storage

// StartPosition returns the position from which other regions are to start the subscription. It is that of the floor,
// but Through goes only as far as the cursor was moved or the log trimmed. The floor also passes placeholders, and
// those stand for messages which other regions have yet to deliver.
func (c *Cursor) StartPosition() GlobalPosition {
	c.mu.Lock()
	floor, skipped := c.acks.Floor(), c.skippedThrough
	c.mu.Unlock()
	p, released := c.log.GlobalPositionOf(floor), c.log.TrimmedThrough()
	for origin, through := range p.Through {
		p.Through[origin] = min(through, max(skipped[origin], released[origin]))
	}
	return p
}
