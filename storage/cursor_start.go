package storage

// StartPosition returns the place of the cursor's floor, but with Through only as far as the cursor was put or made to drop. The
// stubs that it has passed since stand for messages which other regions have yet to deliver.
func (c *Cursor) StartPosition() GlobalPosition {
	c.mu.Lock()
	floor, placed := c.acks.Floor(), c.skippedThrough
	c.mu.Unlock()
	p, released := c.log.GlobalPositionOf(floor), c.log.TrimmedThrough()
	for origin, through := range p.Through {
		p.Through[origin] = min(through, max(placed[origin], released[origin]))
	}
	return p
}
