package judge

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

const maxExamples = 5

// Check is one promise, and how often it was broken.
type Check struct {
	Name     string   `json:"name"`
	Holds    bool     `json:"holds"`
	Problems int      `json:"problems"`
	Examples []string `json:"examples,omitempty"`
	// Unknown says which data was lacking, if no problem was found and yet the check cannot be said to hold.
	Unknown string `json:"unknown,omitempty"`
}

// Failf records one problem.
func (c *Check) Failf(format string, args ...any) {
	c.Holds, c.Unknown = false, ""
	c.Problems++
	if len(c.Examples) < maxExamples {
		c.Examples = append(c.Examples, fmt.Sprintf(format, args...))
	}
}

// unknownf records that data is lacking. A problem that is found all the same outweighs that.
func (c *Check) unknownf(format string, args ...any) {
	if c.Holds {
		c.Holds, c.Unknown = false, fmt.Sprintf(format, args...)
	}
}

var checks = []struct {
	name  string
	apply func(*indexedHistory, *Check)
	// needsLogs says that it can hold only if every log was read back.
	needsLogs bool
	// concerns says whether the drill did anything that the check is about. Nil is always.
	concerns func(*indexedHistory) bool
}{
	{"every receipted message is in every region", (*indexedHistory).receipted, true, nil},
	{"the regions hold the same messages", (*indexedHistory).sameEverywhere, true, func(t *indexedHistory) bool { return len(t.Regions) > 1 }},
	{"nothing is stored twice", (*indexedHistory).once, true, nil},
	{"order holds per producer", (*indexedHistory).order, true, nil},
	{"nothing appears that was not sent", (*indexedHistory).genuine, true, nil},
	{"a message once read stays", (*indexedHistory).stays, true, nil},
	{"a local message stays local", (*indexedHistory).local, true, (*indexedHistory).sendsLocally},
	{"no consumer skipped a message", func(t *indexedHistory, c *Check) { t.delivered(c, false) }, true, nil},
	{"no reader missed a message", func(t *indexedHistory, c *Check) { t.delivered(c, true) }, true, (*indexedHistory).reads},
	{"a confirmed ack holds", (*indexedHistory).acks, false, (*indexedHistory).confirmsAcks},
	{"what is acked is trimmed", (*indexedHistory).trimmed, false, (*indexedHistory).trims},
	{"a seek goes to its message", (*indexedHistory).sought, false, func(t *indexedHistory) bool { return t.Seeking }},
	{"compaction keeps each key's latest value, the same in every region", (*indexedHistory).compacted, false, (*indexedHistory).compacts},
	{"acking what is compacted leaves no backlog", (*indexedHistory).drained, false, (*indexedHistory).compacts},
	{"only what was damaged is given up", (*indexedHistory).onlyDamageGivenUp, true, func(t *indexedHistory) bool { return len(t.GivenUp) > 0 }},
	{"clients are served where they were sent", (*indexedHistory).servedWhereAssigned, true, nil},
	{"two regions never serve at once", (*indexedHistory).oneHome, false, func(t *indexedHistory) bool { return t.AutoFailover }},
	{"nothing crosses a cut", (*indexedHistory).nothingCrossesCuts, false, func(t *indexedHistory) bool { return len(t.Cuts) > 0 && len(t.Regions) > 1 }},
	{"policies agree", (*indexedHistory).policies, false, nil},
	{"every ledger has its copies", (*indexedHistory).copies, false, nil},
	{"progress resumed unaided", (*indexedHistory).progress, false, nil},
	{"status says all is well only when it is", (*indexedHistory).truthful, false, nil},
	{"no node crashed", (*indexedHistory).crashes, false, func(t *indexedHistory) bool { return t.Watched }},
}

// Judge applies every check that concerns the history.
func Judge(h *History) (results []Check) {
	t := indexHistory(h)
	unread := ReadBack(h)
	for _, check := range checks {
		if check.concerns != nil && !check.concerns(t) {
			continue
		}
		result := Check{Name: check.name, Holds: true}
		if check.needsLogs && unread != nil {
			result.unknownf("%v", unread)
		}
		check.apply(t, &result)
		results = append(results, result)
	}
	return results
}

// Holds reports whether all the checks do.
func Holds(checks []Check) bool {
	return !slices.ContainsFunc(checks, func(c Check) bool { return !c.Holds })
}

func (t *indexedHistory) receipted(c *Check) {
	t.eachSend(func(p *Producer, m Message, s Send) {
		switch holders := t.holders(m); {
		case s.Outcome != Receipted || p.Compacted:
		case t.lost(p, m, s):
			c.Failf("%v, receipted at %.1f s, is in no region", m, s.Done.Seconds())
		case len(holders) > 0 && len(t.lacking(p, m, s)) > 0:
			c.Failf("%v, receipted at %.1f s, is only in %v", m, s.Done.Seconds(), holders)
		}
	})
}

// sameEverywhere is about the sends whose outcome is unknown. They may go either way, but the same way everywhere.
func (t *indexedHistory) sameEverywhere(c *Check) {
	t.eachSend(func(p *Producer, m Message, s Send) {
		if holders := t.holders(m); s.Outcome == Unknown && !p.Compacted && len(holders) > 0 && len(t.lacking(p, m, s)) > 0 {
			c.Failf("%v, which had no receipt, is only in %v", m, holders)
		}
	})
}

func (t *indexedHistory) once(c *Check) {
	t.eachSend(func(p *Producer, m Message, s Send) {
		for _, region := range t.Regions {
			if places := t.places[region][m]; len(places) > 1 && len(places) > 1+t.resends(p, s) {
				c.Failf("%s holds %v at %v", region, m, places)
			}
		}
	})
	// No break excuses a region that takes from a producer what it already holds.
	for _, log := range t.Logs {
		if slices.ContainsFunc(t.Breaks, func(b Break) bool { return b.Region == log.Region && (b.Wiped || b.Copied > 0) }) {
			continue
		}
		copied := map[Message]bool{}
		for _, read := range log.Reads {
			if p, s := t.sent(read.Message); read.From != "" {
				copied[read.Message] = true
			} else if p != nil && copied[read.Message] && t.resends(p, s) > 0 {
				c.Failf("%s stored %v again at %s, though it held a copy", log.Region, read.Message, read.Place)
			}
		}
	}
}

func (t *indexedHistory) genuine(c *Check) {
	inspect := func(who, topic string, reads []Read) {
		for _, read := range reads {
			switch p, s := t.sent(read.Message); {
			case p == nil:
				c.Failf("%s %v at %s, which nobody sent", who, read.Message, read.Place)
			case p.Topic != topic:
				c.Failf("%s %v in %s, and it was sent to %s", who, read.Message, topic, p.Topic)
			case s.Outcome == Failed:
				c.Failf("%s %v, whose send failed", who, read.Message)
			}
		}
	}
	for _, log := range t.Logs {
		inspect(log.Region+" stores", log.Topic, log.Reads)
	}
	for _, consumer := range t.Consumers {
		inspect(consumer.Name+" got", consumer.Topic, consumer.Reads)
	}
	for _, seek := range t.Seeks {
		inspect("a seek in "+seek.Region+" got", seek.Topic, seek.Reads)
	}
}

func (t *indexedHistory) stays(c *Check) {
	for _, consumer := range t.Consumers {
		hosts, sameIDs := t.hosts(consumer.Region), t.keepsIDs(consumer.Region)
		portableIDs := map[Message][]string{}
		for _, read := range consumer.Reads {
			p, s := t.sent(read.Message)
			if p == nil || !t.readBack(p.Topic, hosts...) {
				continue
			}
			// A region delivers a message before others hold it. Only the receipt promises that it outlives the region.
			forfeit := s.Outcome != Receipted && slices.ContainsFunc(t.breaks(p.Region), func(b Break) bool { return b.Wiped && s.Sent <= b.Until })
			switch places := t.places[consumer.Region][read.Message]; {
			case !slices.ContainsFunc(hosts, func(region string) bool { return t.holds(region, read.Message) }):
				if !forfeit && !t.destroyed(p, read.Message, s) {
					c.Failf("%s got %v at %.1f s, and %s no longer has it", consumer.Name, read.Message, read.At.Seconds(), consumer.Region)
				}
			case sameIDs && (consumer.Sought || t.Finalized) && isPortable(read.Place) && !slices.ContainsFunc(places, isPortable):
				// The log was read back by position, so these ids can be compared only with each other.
				if ids := portableIDs[read.Message]; !slices.Contains(ids, read.Place) {
					portableIDs[read.Message] = append(ids, read.Place)
					if len(ids) >= len(places) {
						c.Failf("%s got %v at %v, and then at %s", consumer.Name, read.Message, ids, read.Place)
					}
				}
			case sameIDs && !slices.Contains(places, read.Place):
				c.Failf("%s got %v at %s, and it is now at %v", consumer.Name, read.Message, read.Place, places)
			}
		}
	}
}

// isPortable reports whether a place is that of a portable id, which is recorded without its ledger.
func isPortable(place string) bool { return strings.Count(place, ":") == 1 }

func (t *indexedHistory) sendsLocally() bool {
	return slices.ContainsFunc(t.Producers, func(p Producer) bool { return p.Local })
}

func (t *indexedHistory) local(c *Check) {
	t.eachSend(func(p *Producer, m Message, s Send) {
		if !p.Local {
			return
		}
		holders, hosts := t.holders(m), t.hosts(p.Region)
		if len(holders) > 1+t.resends(p, s) || slices.ContainsFunc(holders, func(region string) bool { return !slices.Contains(hosts, region) }) {
			c.Failf("%v is in %v", m, holders)
		}
	})
	for _, consumer := range t.Consumers {
		for _, read := range consumer.Reads {
			if p, _ := t.sent(read.Message); p != nil && p.Local && read.From != "" {
				c.Failf("%s got %v as a copy from %s", consumer.Name, read.Message, read.From)
			}
		}
	}
}

func (t *indexedHistory) reads() bool {
	return slices.ContainsFunc(t.Consumers, func(c Consumer) bool { return c.Reader })
}

// delivered holds what each application got against what its region stores. Where that could not be read back, a
// receipted message counts as skipped once a later one of its producer has come in order.
func (t *indexedHistory) delivered(c *Check, readers bool) {
	for _, consumer := range t.Consumers {
		if consumer.Reader != readers {
			continue
		}
		got, highest := map[Message]bool{}, map[string]int{}
		for _, read := range consumer.Reads {
			got[read.Message], highest[read.Producer] = true, max(highest[read.Producer], read.Number)
		}
		if consumer.Ordered && !t.readBack(consumer.Topic, consumer.Region) && t.keepsIDs(consumer.Region) {
			t.eachSend(func(p *Producer, m Message, s Send) {
				if s.Outcome == Receipted && m.Number < highest[p.Name] && !got[m] && len(t.breaks(p.Region)) == 0 && !t.destroyed(p, m, s) {
					c.Failf("%s never got %v, though it got #%d", consumer.Name, m, highest[p.Name])
				}
			})
			continue
		}
		for _, log := range t.Logs {
			if log.Region != consumer.Region || log.Topic != consumer.Topic {
				continue
			}
			for _, read := range log.Reads {
				// A reader has one position, which a move takes past the local messages of the region that it left.
				if p, _ := t.sent(read.Message); !got[read.Message] && (!readers || p == nil || !p.Local || !t.moved(consumer.Region)) {
					c.Failf("%s never got %v, which is at %s", consumer.Name, read.Message, read.Place)
				}
			}
		}
	}
}

func (t *indexedHistory) confirms(c Consumer) bool { return c.Trimmed && len(t.breaks(c.Region)) == 0 }
func (t *indexedHistory) confirmsAcks() bool       { return slices.ContainsFunc(t.Consumers, t.confirms) }

// acks looks for a message that comes again after its ack was confirmed. A delivery may have been on its way by
// then, so it counts only behind one of a message that was sent later still. Acks may go with a lost region.
func (t *indexedHistory) acks(c *Check) {
	for _, consumer := range t.Consumers {
		if !t.confirms(consumer) {
			continue
		}
		acked, latestSent := map[Message]time.Duration{}, time.Duration(0)
		for _, read := range consumer.Reads {
			p, s := t.sent(read.Message)
			if p == nil || t.resends(p, s) > 0 {
				continue
			}
			if at := acked[read.Message]; at == 0 {
				acked[read.Message] = read.Acked
			} else if at < latestSent {
				c.Failf("%s got %v again at %.1f s; its ack was confirmed at %.1f s", consumer.Name, read.Message, read.At.Seconds(), at.Seconds())
			}
			latestSent = max(latestSent, s.Sent)
		}
		if !slices.ContainsFunc(consumer.Reads, func(r Read) bool { return r.Acked > t.Healed }) {
			c.Failf("%s had no ack confirmed after the last fault was undone", consumer.Name)
		}
	}
}

func (t *indexedHistory) trims() bool {
	return slices.ContainsFunc(t.Consumers, func(c Consumer) bool { return c.Trimmed })
}

func (t *indexedHistory) trimmed(c *Check) {
	for _, region := range t.Regions {
		if _, answered := t.Ledgers[region]; !answered {
			c.unknownf("%s did not list its ledgers", region)
		}
		for _, id := range t.Untrimmed[region] {
			c.Failf("%s still has ledger %d", region, id)
		}
	}
}

func (t *indexedHistory) policies(c *Check) {
	// Changes of one round may have been concurrent, so any region's last one may win. Earlier rounds may not.
	rounds, winners := map[string]int{}, map[string]map[string]string{}
	for _, change := range t.Changes {
		if winners[change.Policy] == nil || change.Round > rounds[change.Policy] {
			rounds[change.Policy], winners[change.Policy] = change.Round, map[string]string{}
		}
		winners[change.Policy][change.Region] = change.Value
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(t.Policies)), maps.Keys(winners))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		values, allowed := t.Policies[name], slices.Sorted(maps.Values(winners[name]))
		tellers := slices.Sorted(maps.Keys(values))
		for _, region := range t.Regions {
			switch value, answered := values[region]; {
			case !answered:
				c.unknownf("%s did not tell the value of %s", region, name)
			case value != values[tellers[0]]:
				c.Failf("%s is %q in %s, and %q in %s", name, values[tellers[0]], tellers[0], value, region)
			case len(allowed) > 0 && !slices.Contains(allowed, value):
				c.Failf("%s is %q in %s, and was last set to one of %v", name, value, region, allowed)
			}
		}
	}
}

func (t *indexedHistory) copies(c *Check) {
	for _, region := range t.Regions {
		lacking, answered := t.Ledgers[region]
		if !answered {
			c.unknownf("%s did not list its ledgers", region)
		}
		for _, id := range lacking {
			c.Failf("ledger %d of %s is under-replicated", id, region)
		}
	}
}

func (t *indexedHistory) progress(c *Check) {
	for _, stall := range t.Stalls {
		c.Failf("%s", stall)
	}
	if len(t.Producers) == 0 {
		c.Failf("there was no producer")
	}
	for _, p := range t.Producers {
		if !slices.ContainsFunc(p.Sends, func(s Send) bool { return s.Outcome == Receipted && s.Sent >= t.Healed }) {
			c.Failf("%s had no receipt for anything that it sent after the last fault was undone, at %.1f s", p.Name, t.Healed.Seconds())
		}
	}
}

func (t *indexedHistory) crashes(c *Check) {
	for _, crash := range t.Crashes {
		c.Failf("%s", crash)
	}
}
