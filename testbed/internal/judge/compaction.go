package judge

import "slices"

func (t *trial) compacts() bool {
	return slices.ContainsFunc(t.Producers, func(p Producer) bool { return p.Compacted })
}

// compacted goes by a consumer that read the topic compacted once the faults were over. Each key has one producer.
func (t *trial) compacted(c *Check) {
	for i := range t.Producers {
		if p := &t.Producers[i]; p.Compacted {
			for _, region := range t.Regions {
				t.latestValues(c, p, region)
			}
		}
	}
}

func (t *trial) latestValues(c *Check, p *Producer, region string) {
	if !t.readBack(p.Topic, region) {
		c.unknownf("%s in %s could not be read back", p.Topic, region)
		return
	}
	log := t.Logs[slices.IndexFunc(t.Logs, func(log Log) bool { return log.Region == region && log.Topic == p.Topic })]
	values := map[string]int{}
	for _, read := range log.Reads {
		if sender, s := t.sent(read.Message); sender == p {
			values[s.Key] = read.Number
		}
	}
	// Where order is not promised, neither is which value comes last.
	ordered := len(t.breaks(p.Region)) == 0 && !t.interleaves(region, p)
	superseded, kept := 0, 0
	for number, s := range p.Sends {
		m := Message{p.Name, number}
		switch value, ok := values[s.Key]; {
		case t.superseded[m]:
			if superseded++; t.holds(region, m) {
				kept++
			}
		case s.Outcome != Receipted || t.beyondRefill(region, p, m, s) || t.destroyed(p, m, s):
		case !ok:
			c.Failf("%s has no value for the key %s, whose latest is %v", region, s.Key, m)
		case ordered && value < number:
			c.Failf("%s has #%d for the key %s, whose latest is %v", region, value, s.Key, m)
		}
	}
	if p.Region == region && kept == superseded {
		c.unknownf("%s compacted none of the %d messages that later ones replace", region, superseded)
	}
}

func (t *trial) drained(c *Check) {
	for _, log := range t.Logs {
		switch backlog, answered := t.Backlogs[log.Region]; {
		case !log.Compacted:
		case !log.Whole:
			c.unknownf("%s in %s could not be read back", log.Topic, log.Region)
		case !answered:
			c.unknownf("%s did not tell the backlog", log.Region)
		case backlog > 0:
			c.Failf("%s has a backlog of %d, and the consumer has acked all that it got", log.Region, backlog)
		}
	}
	if !slices.ContainsFunc(t.Logs, func(log Log) bool { return log.Compacted }) {
		c.unknownf("nothing was read compacted")
	}
}
