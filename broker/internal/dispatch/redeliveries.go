package dispatch

// RedeliveryCounts is where a *storage.Cursor saves how often each entry has been sent again. The core has a copy.
type RedeliveryCounts interface {
	Redeliveries() map[int64]uint32
	SetRedeliveries(index int64, count uint32)
	ForgetRedeliveries()
}

func (c *core) loadRedeliveries() {
	if c.counts != nil {
		c.redeliveries = c.counts.Redeliveries()
	}
}

func (c *core) setRedeliveries(index int64, count uint32) {
	if count == 0 {
		delete(c.redeliveries, index)
	} else {
		put(&c.redeliveries, index, count)
	}
	if c.counts != nil {
		c.counts.SetRedeliveries(index, count)
	}
}

func (c *core) forgetRedeliveries() {
	if c.counts != nil && len(c.redeliveries) > 0 {
		c.counts.ForgetRedeliveries()
	}
	c.redeliveries = nil
}
