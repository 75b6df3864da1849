package judge

import "time"

// oneHome looks for a probe of which it is certain that its region served it between two receipts on one connection to
// another region. A region closes its clients when it gives a namespace up, so that other one had not.
// All times are of the clients' one clock, and only their order counts.
func (t *indexedHistory) oneHome(c *Check) {
	receipts := 0
	for _, outer := range t.Probes {
		receipts += len(outer.Receipts)
		if len(outer.Receipts) == 0 {
			continue
		}
		from, until := outer.Receipts[0].Until, time.Duration(0)
		for _, receipt := range outer.Receipts {
			from, until = min(from, receipt.Until), max(until, receipt.From)
		}
		for _, inner := range t.Probes {
			for _, receipt := range inner.Receipts {
				if inner.Region != outer.Region && from < receipt.From && receipt.Until < until {
					c.Failf("%s gave a receipt at %.1f s, while %s served one producer from %.1f s to %.1f s",
						inner.Region, receipt.Until.Seconds(), outer.Region, from.Seconds(), until.Seconds())
					break
				}
			}
		}
	}
	if receipts == 0 {
		c.unknownf("no region gave a probe a receipt")
	}
}
