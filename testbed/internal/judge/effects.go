package judge

import "cmp"

// These checks hold the steps to their word. A move that moved nobody, or a cut that was bypassed, breaks no other.

// servedWhereAssigned goes by the origins in the logs. So it also shows a log that was read from another region than its own.
func (t *indexedHistory) servedWhereAssigned(c *Check) {
	for _, log := range t.Logs {
		for _, read := range log.Reads {
			p, s := t.sent(read.Message)
			if p == nil || s.Outcome != Receipted {
				continue
			}
			for _, assignment := range t.Assignments {
				if origin := cmp.Or(read.From, log.Region); assignment.Region == p.Region && assignment.covers(s.Sent, max(s.Done, s.Resent)) && origin != assignment.Host {
					c.Failf("%s has %v from %s, though at %.1f s %s was to serve its producer", log.Region, read.Message, origin, s.Sent.Seconds(), assignment.Host)
				}
			}
		}
	}
}

func (t *indexedHistory) nothingCrossesCuts(c *Check) {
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
