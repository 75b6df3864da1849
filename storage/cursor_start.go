package storage

// Began returns the place of the cursor's floor, but with Through only as far as the cursor was put or made to drop. The
// stubs that it has passed since stand for messages which other regions have yet to deliver.
func (c *Cursor) Began() Place {
	c.mu.Lock()
	floor, placed := c.acks.Floor(), c.placed
	c.mu.Unlock()
	p, released := c.log.PlaceOf(floor), c.log.Released()
	for origin, through := range p.Through {
		p.Through[origin] = min(through, max(placed[origin], released[origin]))
	}
	return p
}
