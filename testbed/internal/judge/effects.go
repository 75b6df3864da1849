package judge

import "cmp"

// These checks hold the steps to their word. A move that moved nobody, or a cut that was bypassed, breaks no other.

// posted goes by the origins in the logs. So it also shows a log that was read from another region than its own.
func (t *trial) posted(c *Check) {
	for _, log := range t.Logs {
		for _, read := range log.Reads {
			p, s := t.sent(read.Message)
			if p == nil || s.Outcome != Receipted {
				continue
			}
			for _, posting := range t.Postings {
				if origin := cmp.Or(read.From, log.Region); posting.Region == p.Region && posting.covers(s.Sent, max(s.Done, s.Resent)) && origin != posting.Host {
					c.Failf("%s has %v from %s, though at %.1f s %s was to serve its producer", log.Region, read.Message, origin, s.Sent.Seconds(), posting.Host)
				}
			}
		}
	}
}

func (t *trial) severed(c *Check) {
	for _, cut := range t.Cuts {
		for _, consumer := range t.Consumers {
			for _, read := range consumer.Reads {
				if p, s := t.sent(read.Message); p != nil && read.From == cut.Region && cut.covers(s.Sent, read.At) {
					c.Failf("%s got %v from %s at %.1f s, while that was cut off", consumer.Name, read.Message, cut.Region, read.At.Seconds())
				}
			}
		}
	}
}
