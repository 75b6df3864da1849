package judge

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// indexedHistory is a history with its indexes.
type indexedHistory struct {
	*History
	producers map[string]*Producer
	// places has, by region, the ids under which each message is stored.
	places map[string]map[Message][]string
	// whole has the logs that were read to their end.
	whole map[regionTopic]bool
	// copied has the messages of which a consumer got a copy that came from another region.
	copied map[Message]bool
	// givenUp has the messages in the entries that were given up.
	givenUp map[Message]bool
	// superseded has the messages that a later receipted one of their key replaces, or that one of another producer may.
	superseded map[Message]bool
}

type regionTopic struct{ region, topic string }

func indexHistory(recorded *History) *indexedHistory {
	h := new(*recorded)
	h.Logs = slices.DeleteFunc(slices.Clone(h.Logs), func(log Log) bool { return slices.Contains(h.Redirected, log.Region) })
	t := &indexedHistory{
		History: h, producers: map[string]*Producer{}, places: map[string]map[Message][]string{}, whole: h.wholeLogs(),
		copied: map[Message]bool{}, givenUp: map[Message]bool{}, superseded: map[Message]bool{},
	}
	for i := range h.Producers {
		t.producers[h.Producers[i].Name] = &h.Producers[i]
	}
	for _, region := range h.Regions {
		t.places[region] = map[Message][]string{}
	}
	for _, log := range h.Logs {
		for _, read := range log.Reads {
			t.places[log.Region][read.Message] = append(t.places[log.Region][read.Message], read.Place)
		}
	}
	for _, consumer := range h.Consumers {
		places, keepsIDs := t.places[consumer.Region], h.keepsIDs(consumer.Region)
		for _, read := range consumer.Reads {
			if read.From != "" {
				t.copied[read.Message] = true
			}
			if known := places[read.Message]; consumer.Trimmed && (len(known) == 0 || keepsIDs && !slices.Contains(known, read.Place)) {
				places[read.Message] = append(known, read.Place)
			}
		}
	}
	for region, listed := range h.GivenUp {
		t.findGivenUp(region, listed)
	}
	byKey := map[string][]Message{}
	t.eachSend(func(p *Producer, m Message, s Send) {
		if p.Compacted && s.Outcome == Receipted {
			byKey[s.Key] = append(byKey[s.Key], m)
		}
	})
	for _, messages := range byKey {
		for i, m := range messages {
			t.superseded[m] = i < len(messages)-1 || m.Producer != messages[0].Producer
		}
	}
	return t
}

// wholeLogs says of each log whether it was read to its end. A consumer stands for a trimmed
// topic's log once it has got the last receipted message of its own region.
func (h *History) wholeLogs() map[regionTopic]bool {
	whole := map[regionTopic]bool{}
	for _, log := range h.Logs {
		whole[regionTopic{log.Region, log.Topic}] = log.Whole
	}
	for _, c := range h.Consumers {
		if !c.Trimmed {
			continue
		}
		whole[regionTopic{c.Region, c.Topic}] = !slices.ContainsFunc(h.Producers, func(p Producer) bool {
			if p.Region != c.Region || p.Topic != c.Topic {
				return false
			}
			last := len(p.Sends) - 1
			for last >= 0 && p.Sends[last].Outcome != Receipted {
				last--
			}
			return last >= 0 && !slices.ContainsFunc(c.Reads, func(r Read) bool { return r.Producer == p.Name && r.Number >= last })
		})
	}
	for log := range whole {
		whole[log] = whole[log] && !slices.Contains(h.Redirected, log.region)
	}
	return whole
}

// ReadBack says which topics could not be read to their end, and where.
func ReadBack(h *History) error {
	var unread []string
	whole := h.wholeLogs()
	for _, p := range h.Producers {
		for _, region := range h.Regions {
			if name := p.Topic + " in " + region; !whole[regionTopic{region, p.Topic}] && !slices.Contains(unread, name) {
				unread = append(unread, name)
			}
		}
	}
	switch {
	case len(whole) == 0:
		return errors.New("the logs could not be read back")
	case len(unread) > 0:
		return fmt.Errorf("%s could not be read back", strings.Join(unread, ", "))
	}
	return nil
}

func (t *indexedHistory) readBack(topic string, regions ...string) bool {
	return !slices.ContainsFunc(regions, func(region string) bool { return !t.whole[regionTopic{region, topic}] })
}

// findGivenUp takes a region's messages that are now nowhere for those that it gave up, unless they fill more entries
// than it listed. It has to count, since the list is of positions, which a client's ids do not show.
func (t *indexedHistory) findGivenUp(region string, listed int) {
	gone := map[Message]string{}
	note := func(m Message, place string) {
		if p, _ := t.sent(m); p != nil && p.Region == region && !p.Compacted && len(t.holders(m)) == 0 && t.readBack(p.Topic, t.Regions...) {
			gone[m] = p.Topic + " " + entryOf(Read{Place: place})
		}
	}
	t.eachSend(func(_ *Producer, m Message, s Send) {
		if s.Outcome == Receipted {
			note(m, s.Place)
		}
	})
	// The receipt of a duplicate names no entry.
	for _, consumer := range t.Consumers {
		for _, read := range consumer.Reads {
			if consumer.Region == region {
				note(read.Message, read.Place)
			}
		}
	}
	if len(slices.Compact(slices.Sorted(maps.Values(gone)))) <= listed {
		for m := range gone {
			t.givenUp[m] = true
		}
	}
}

// sent finds a message's send. The producer is nil if there was none.
func (t *indexedHistory) sent(m Message) (*Producer, Send) {
	if p := t.producers[m.Producer]; p != nil && m.Number >= 0 && m.Number < len(p.Sends) {
		return p, p.Sends[m.Number]
	}
	return nil, Send{}
}

func (t *indexedHistory) eachSend(visit func(*Producer, Message, Send)) {
	for i := range t.Producers {
		for number, send := range t.Producers[i].Sends {
			visit(&t.Producers[i], Message{t.Producers[i].Name, number}, send)
		}
	}
}

func (t *indexedHistory) holds(region string, m Message) bool { return len(t.places[region][m]) > 0 }

func (t *indexedHistory) holders(m Message) []string {
	return slices.DeleteFunc(slices.Clone(t.Regions), func(region string) bool { return !t.holds(region, m) })
}

// resends counts the breaks after which a producer had to send a message again to a region that could not know it.
func (t *indexedHistory) resends(p *Producer, s Send) (count int) {
	for _, b := range t.breaks(p.Region) {
		if b.caught(s) && !t.seamless(b) {
			count++
		}
	}
	return count
}

// destroyed reports whether the steps left a message without a copy: it was damaged and given up,
// or it had not left its region when that went back to an earlier copy of its folders.
func (t *indexedHistory) destroyed(p *Producer, m Message, s Send) bool {
	return (t.givenUp[m] || t.undone(p, s) && !t.copied[m]) && len(t.holders(m)) == 0
}

func (t *indexedHistory) undone(p *Producer, s Send) bool {
	return slices.ContainsFunc(t.breaks(p.Region), func(b Break) bool { return b.undid(s) })
}

// lost reports whether a receipted message is known to be in no region, when it should be in some.
func (t *indexedHistory) lost(p *Producer, m Message, s Send) bool {
	return s.Outcome == Receipted && len(t.holders(m)) == 0 && t.readBack(p.Topic, t.Regions...) &&
		!t.superseded[m] && !t.destroyed(p, m, s) && (p.Local || len(t.lacking(p, m, s)) > 0)
}

// lacking returns the regions that are known to lack a replicated message, and could have had it.
func (t *indexedHistory) lacking(p *Producer, m Message, s Send) []string {
	return slices.DeleteFunc(slices.Clone(t.Regions), func(region string) bool {
		return p.Local || t.holds(region, m) || !t.readBack(p.Topic, region) || t.beyondRefill(region, p, m, s)
	})
}

// beyondRefill reports whether a region may be without a message of a topic that has no retention, because disks
// were emptied or went back to a copy: the other regions need no longer have had it to give.
func (t *indexedHistory) beyondRefill(region string, p *Producer, m Message, s Send) bool {
	trimmed := slices.ContainsFunc(t.Consumers, func(c Consumer) bool { return c.Trimmed && c.Topic == p.Topic })
	if !trimmed && !p.Compacted {
		return false
	}
	return t.undone(p, s) && !t.copied[m] || slices.ContainsFunc(t.Breaks, func(b Break) bool {
		return b.Region == region && s.Sent <= b.Until && (b.Copied > 0 || b.Wiped && p.Compacted)
	})
}

func (t *indexedHistory) onlyDamageGivenUp(c *Check) {
	if len(t.givenUp) > t.Damaged {
		c.Failf("%d messages were given up, and the damage can have reached only %d", len(t.givenUp), t.Damaged)
	}
}
