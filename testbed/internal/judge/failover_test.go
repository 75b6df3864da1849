package judge

import (
	"slices"
	"testing"
	"time"
)

// probe adds a producer of a region that sent at those seconds, and had each receipt 10 ms later.
func (h *History) probe(region string, seconds ...int) {
	p := Probe{Region: region}
	for _, second := range seconds {
		at := time.Duration(second) * time.Second
		p.Receipts = append(p.Receipts, Span{at, at + 10*ms})
	}
	h.AutoFailover, h.Probes = true, append(h.Probes, p)
}

func (h *History) read(words string) {
	h.Moves = []Move{{From: east, To: south}}
	h.Consumers = append(h.Consumers, Consumer{Name: "reader", Region: west, Topic: "t", Ordered: true, Reader: true, Reads: reads(west, words)})
}

// contest has east's "j" #0 go to the key ash too.
func (h *History) contest(words string) {
	h.compact(words)
	h.Producers = append(h.Producers, Producer{Name: "j", Region: east, Topic: "c", Compacted: true, Sends: []Send{{Sent: time.Second, Done: 1010 * ms, Outcome: Receipted, Key: "ash"}}})
}

func TestWhatAMoveMayNotCost(t *testing.T) {
	seamlessly := func(h *History) { h.loseWest(false); h.RemoteAcks = true }
	for _, c := range []struct {
		name, fails string
		spoil       func(*History)
	}{
		{"a loss under remoteAcks", "", func(h *History) { seamlessly(h); h.allHold("p0 p1 p2@east p3@east") }},
		{"a resend and its original under remoteAcks", "twice", func(h *History) {
			seamlessly(h)
			h.allHold("p0 p1 p2@east p2 p3@east")
		}},
		{"a receipted message late under remoteAcks", "order", func(h *History) { seamlessly(h); h.allHold("p0 p2@east p3@east p1") }},
		{"a send that was given up on comes late", "", func(h *History) {
			seamlessly(h)
			h.Producers[0].Sends[1].Outcome = Unknown
			h.allHold("p0 p2@east p3@east p1")
		}},
		{"a resend of what the survivor holds", "twice", func(h *History) { h.loseWest(false); h.allHold("p0 p1 p2 p2@east p3@east") }},
		{"a bystander has late what the survivor held", "order", func(h *History) {
			h.loseWest(false)
			h.allHold("p0 p1 p2@east p3@east")
			h.holds(south, "p0 p2@east p3@east p1")
		}},

		{"one home after another, and back", "", func(h *History) { h.probe(west, 1, 2); h.probe(east, 3, 4); h.probe(west, 5) }},
		{"a receipt that was on its way", "", func(h *History) {
			h.probe(west, 1, 2)
			h.probe(east, 3, 4)
			h.Probes[0].Receipts[1].Until = 5 * time.Second
		}},
		{"a home that wakes and serves on", "at once", func(h *History) { h.probe(west, 1, 2, 5); h.probe(east, 3, 4) }},
		{"a home that restarts and serves", "at once", func(h *History) { h.probe(west, 1); h.probe(east, 2, 4); h.probe(west, 3) }},

		{"a reader that repeats", "", func(h *History) { h.read("p0 p1 p0 p1 p2 p3 l0") }},
		{"a reader that skips", "no reader", func(h *History) { h.read("p0 p2 p3 l0") }},
		{"a reader that was moved past a local message", "", func(h *History) { h.read("p0 p1 p2 p3"); h.Moves[0].From = west }},

		{"either of two values of a key", "", func(h *History) { h.contest("k0 k2 k3") }},
		{"neither", "latest value", func(h *History) { h.contest("k0 k3") }},
		{"each region its own", "same in every region", func(h *History) {
			h.contest("k0 k2 k3")
			h.Logs[slices.IndexFunc(h.Logs, func(l Log) bool { return l.Compacted && l.Region == east })].Reads = reads(east, "k0 j0 k3")
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := sound()
			c.spoil(h)
			expectOnly(t, h, c.fails)
		})
	}
}

func TestProbesWithNoReceiptProveNothing(t *testing.T) {
	h := sound()
	h.probe(west)
	if c := named(t, h, "at once"); c.Holds || c.Unknown == "" {
		t.Errorf("%+v", c)
	}
}
