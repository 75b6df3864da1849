package judge

import (
	"maps"
	"slices"
)

func (t *indexedHistory) compacts() bool {
	return slices.ContainsFunc(t.Producers, func(p Producer) bool { return p.Compacted })
}

// compacted goes by a consumer that read the topic compacted once the faults were over and the regions level.
func (t *indexedHistory) compacted(c *Check) {
	for i := range t.Producers {
		if p := &t.Producers[i]; p.Compacted {
			for _, region := range t.Regions {
				t.latestValues(c, p, region)
			}
		}
	}
	t.sameValues(c)
}

// sameValues wants one value of each key in all regions, whichever producer's it is.
func (t *indexedHistory) sameValues(c *Check) {
	values := map[string]map[string]Message{} // by key and region
	t.eachSend(func(p *Producer, _ Message, s Send) {
		if p.Compacted && s.Outcome == Receipted {
			values[s.Key] = map[string]Message{}
		}
	})
	var regions []string
	for _, log := range t.Logs {
		if !log.Compacted || !log.Whole {
			continue
		}
		regions = append(regions, log.Region)
		for _, read := range log.Reads {
			if _, s := t.sent(read.Message); values[s.Key] != nil {
				values[s.Key][log.Region] = read.Message
			}
		}
	}
	excused := map[[2]string]bool{}
	t.eachSend(func(p *Producer, m Message, s Send) {
		for _, region := range regions {
			if p.Compacted && (t.beyondRefill(region, p, m, s) || t.destroyed(p, m, s)) {
				excused[[2]string{s.Key, region}] = true
			}
		}
	})
	for _, key := range slices.Sorted(maps.Keys(values)) {
		bound := slices.DeleteFunc(slices.Clone(regions), func(region string) bool { return excused[[2]string{key, region}] })
		if slices.ContainsFunc(bound, func(region string) bool {
			value, ok := values[key][region]
			return !ok || value != values[key][bound[0]]
		}) {
			c.Failf("the key %s should have one value in %v, and has %v", key, bound, values[key])
		}
	}
}

func (t *indexedHistory) latestValues(c *Check, p *Producer, region string) {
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
	ordered := !t.interleaves(region, p) && !slices.ContainsFunc(t.breaks(p.Region), func(b Break) bool { return !t.seamless(b) })
	superseded, kept := 0, 0
	for number, s := range p.Sends {
		m := Message{p.Name, number}
		switch value, ok := values[s.Key]; {
		case t.superseded[m]:
			superseded++
			if t.holds(region, m) {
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

func (t *indexedHistory) drained(c *Check) {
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
