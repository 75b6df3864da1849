package judge

import "slices"

func (t *indexedHistory) order(c *Check) {
	for _, log := range t.Logs {
		t.inOrder(c, log.Region, log.Region+" stores", log.Reads)
		for _, other := range t.Logs {
			if other.Topic == log.Topic && other.Region != log.Region {
				t.inWritersOrder(c, log, other)
			}
		}
	}
	for _, consumer := range t.Consumers {
		if !consumer.Ordered {
			continue
		}
		var firsts []Read
		seen := map[Message]bool{}
		for _, read := range consumer.Reads {
			// A local message waits in its region for a consumer that has moved away.
			if p, _ := t.sent(read.Message); p != nil && !seen[read.Message] && (!p.Local || !t.moved(consumer.Region) && !t.moved(p.Region)) {
				firsts, seen[read.Message] = append(firsts, read), true
			}
		}
		t.inOrder(c, consumer.Region, consumer.Name+" got", firsts)
	}
}

// inOrder holds each producer's messages to their order. That starts afresh at a
// break that is not seamless, since what the region had not copied comes late.
func (t *indexedHistory) inOrder(c *Check, region, who string, reads []Read) {
	type run struct {
		producer, origin string
		breaks           int
	}
	last := map[run]int{}
	for _, read := range reads {
		p, s := t.sent(read.Message)
		if p == nil || t.unordered(p, s) {
			continue
		}
		r := run{producer: p.Name}
		if t.interleaves(region, p) {
			r.origin = read.From
		}
		for _, b := range t.breaks(p.Region) {
			if s.Sent > b.Until && !t.seamless(b) {
				r.breaks++
			}
		}
		if before, ok := last[r]; ok && read.Number < before {
			c.Failf("%s %v after #%d", who, read.Message, before)
		}
		last[r] = read.Number
	}
}

// inWritersOrder holds across every break: what a region had of a producer when
// it wrote that producer's next message comes before that message everywhere.
func (t *indexedHistory) inWritersOrder(c *Check, writer, other Log) {
	// A log that was refilled does not show what its region held at the time.
	if writer.Compacted || slices.ContainsFunc(t.Breaks, func(b Break) bool {
		return b.Region == writer.Region && b.Wiped || b.Copied > 0
	}) {
		return
	}
	index := map[Message]int{}
	for i, read := range slices.Backward(other.Reads) {
		index[read.Message] = i
	}
	previous := map[string]Read{}
	for _, read := range writer.Reads {
		p, s := t.sent(read.Message)
		before, follows := previous[read.Producer]
		at, held := index[read.Message]
		if !held || p == nil || t.unordered(p, s) || t.interleaves(other.Region, p) || follows && read.Number <= before.Number {
			continue
		}
		if follows && read.From == "" && before.From != "" && at < index[before.Message] {
			c.Failf("%s stores %v before #%d, which %s held when it wrote that", other.Region, read.Message, before.Number, writer.Region)
		}
		previous[read.Producer] = read
	}
}

// unordered reports whether a send has no place in its producer's order: it may be stored twice, or
// its producer gave up on it and went on in another region.
func (t *indexedHistory) unordered(p *Producer, s Send) bool {
	return t.resends(p, s) > 0 || s.Outcome != Receipted && slices.ContainsFunc(t.breaks(p.Region), func(b Break) bool { return s.Sent <= b.Until })
}

// interleaves reports whether a region may mix what a producer wrote before a move with what it wrote after.
func (t *indexedHistory) interleaves(region string, p *Producer) bool {
	return t.moved(p.Region) && slices.ContainsFunc(t.Moves, func(m Move) bool {
		return m.Unfinalized && (m.Forced || m.From != region && m.To != region)
	})
}
