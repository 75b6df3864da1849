package judge

import (
	"fmt"
	"slices"
	"time"
)

const (
	// StatusInterval is the least time between two askings for a region's status.
	StatusInterval = time.Second
	// noticeWithin is how many times in a row a region may say that all is well while something is wrong.
	// It counts answers and not seconds, so a machine that is short of CPU is given longer.
	noticeWithin = 30
	// standstill is the least time that so many answers take.
	standstill = (noticeWithin - 1) * StatusInterval
)

// truthful fails if every region said that all was well while a client stood still, if one said so in spite of
// a trouble of its own, or if all say so in the end though a receipted message is missing.
func (t *indexedHistory) truthful(c *Check) {
	for _, region := range t.Regions {
		if !slices.ContainsFunc(t.Statuses, func(s Status) bool { return s.Region == region && s.Answered > 0 }) {
			c.unknownf("%s never told its status", region)
		}
	}
	troubles := slices.Concat(t.Troubles, t.stuckProducers(), t.stuckConsumers())
	for _, cut := range t.Cuts {
		if len(t.Regions) > 1 {
			troubles = append(troubles, Trouble{cut.Region, "it was cut off", cut.Span})
		}
	}
	for _, trouble := range troubles {
		who, regions := trouble.Region, []string{trouble.Region}
		if who == "" {
			who, regions = "every region", t.Regions
		}
		if span, ok := t.allWell(regions, trouble.Span); ok {
			c.Failf("%s said that all was well from %.1f s to %.1f s, while %s", who, span.From.Seconds(), span.Until.Seconds(), trouble.What)
		}
	}
	if missing, since := t.missing(); missing > 0 && t.allWellInTheEnd(since) {
		c.Failf("every region says in the end that all is well, and %d receipted messages are missing from one or all", missing)
	}
}

// allWell finds a stretch within a span in which each of the regions said only that all was well, noticeWithin times.
func (t *indexedHistory) allWell(regions []string, within Span) (span Span, found bool) {
	counts := map[string]int{}
	for _, s := range t.Statuses {
		if !slices.Contains(regions, s.Region) || !within.covers(s.Asked, max(s.Asked, s.Answered)) {
			continue
		}
		if !s.Healthy {
			clear(counts)
			continue
		}
		if len(counts) == 0 {
			span.From = s.Asked
		}
		counts[s.Region]++
		span.Until = s.Answered
		if !slices.ContainsFunc(regions, func(region string) bool { return counts[region] < noticeWithin }) {
			return span, true
		}
	}
	return span, false
}

func (t *indexedHistory) allWellInTheEnd(since time.Duration) bool {
	well := map[string]bool{}
	for _, s := range t.Statuses {
		well[s.Region] = s.Healthy && s.Asked > since
	}
	return !slices.ContainsFunc(t.Regions, func(region string) bool { return !well[region] })
}

// missing counts the receipted messages that a region is known to lack, and says when the last of them was receipted.
func (t *indexedHistory) missing() (count int, last time.Duration) {
	t.eachSend(func(p *Producer, m Message, s Send) {
		if t.lost(p, m, s) || s.Outcome == Receipted && !p.Compacted && len(t.holders(m)) > 0 && len(t.lacking(p, m, s)) > 0 {
			count, last = count+1, max(last, s.Done)
		}
	})
	return count, last
}

// stuckProducers finds the times in which a producer waited, and had no receipt at all. One that is only slow has some.
func (t *indexedHistory) stuckProducers() (troubles []Trouble) {
	for _, p := range t.Producers {
		var answered time.Duration
		for number, s := range p.Sends {
			if from := max(answered, s.Sent); s.Done == 0 || s.Done-from >= standstill {
				troubles = append(troubles, Trouble{What: fmt.Sprintf("%v waited for its receipt", Message{p.Name, number}), Span: Span{from, s.Done}})
			}
			if s.Done == 0 {
				break
			}
			answered = max(answered, s.Done)
		}
	}
	return troubles
}

// stuckConsumers finds the times in which a consumer got nothing from a producer whose next message had its receipt.
func (t *indexedHistory) stuckConsumers() (troubles []Trouble) {
	for _, c := range t.Consumers {
		last, next := map[string]time.Duration{}, map[string]int{}
		wait := func(m Message, until time.Duration) {
			p, s := t.sent(m)
			if p == nil || p.Local || s.Outcome != Receipted {
				return
			}
			if from := max(last[m.Producer], s.Done); until == 0 || until-from >= standstill {
				troubles = append(troubles, Trouble{What: fmt.Sprintf("%s waited for %v", c.Name, m), Span: Span{from, until}})
			}
		}
		for _, read := range c.Reads {
			if read.Number >= next[read.Producer] {
				wait(read.Message, read.At)
				next[read.Producer] = read.Number + 1
			}
			last[read.Producer] = read.At
		}
		for _, p := range t.Producers {
			if i := slices.IndexFunc(p.Sends[min(next[p.Name], len(p.Sends)):], func(s Send) bool { return s.Outcome == Receipted }); i >= 0 && p.Topic == c.Topic {
				wait(Message{p.Name, next[p.Name] + i}, 0)
			}
		}
	}
	return troubles
}
