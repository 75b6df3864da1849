package judge

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	west, east, south = "west", "east", "south"
	ms                = time.Millisecond
)

// sound is a history with nothing wrong. West sends "p" #0 to #3, one a second; #4 is unknown and #5 failed.
// Its consumer gets each after 20 ms, and the others' after 100 ms. It also sends the local "l" #0.
func sound() *History {
	h := &History{
		Regions: []string{west, east, south}, Stopped: 3500 * ms, Watched: true,
		Producers: []Producer{{Name: "p", Region: west, Topic: "t"}, {Name: "l", Region: west, Topic: "t", Local: true}},
		Changes:   []Change{{"limit", west, "1", 0}, {"limit", west, "2", 1}, {"limit", west, "3", 1}, {"limit", east, "4", 1}},
		Policies:  map[string]map[string]string{"limit": {west: "3", east: "3", south: "3"}},
		Ledgers:   map[string][]int64{west: nil, east: nil, south: nil},
	}
	for at := time.Duration(0); at < 4*time.Second; at += time.Second {
		h.Producers[0].Sends = append(h.Producers[0].Sends, Send{Sent: at, Done: at + 10*ms, Outcome: Receipted})
	}
	h.Producers[0].Sends = append(h.Producers[0].Sends, Send{Sent: 3100 * ms, Done: 3400 * ms, Outcome: Unknown}, Send{Sent: 3200 * ms, Done: 3200 * ms, Outcome: Failed})
	h.Producers[1].Sends = []Send{{Sent: 3000 * ms, Done: 3010 * ms, Outcome: Receipted}}
	for _, region := range h.Regions {
		h.Logs = append(h.Logs, Log{Region: region, Topic: "t", Whole: true})
		h.Statuses = append(h.Statuses, Status{Region: region, Answered: ms, Healthy: true})
		h.Consumers = append(h.Consumers, Consumer{Name: region, Region: region, Topic: "t", Ordered: true})
		h.holds(region, "p0 p1 p2 p3")
	}
	h.holds(west, "p0 p1 p2 p3 l0")
	return h
}

// reads makes deliveries from words such as "p3", or "p3@east" for one that was written in east.
func reads(region, words string) (list []Read) {
	for i, word := range strings.Fields(words) {
		name, origin, moved := strings.Cut(word, "@")
		if !moved {
			origin = west
		}
		read := Read{Message: Message{name[:1], int(name[1] - '0')}, Place: fmt.Sprintf("%d:%d:0", len(region), i), Published: int64(name[1] - '0')}
		read.At = time.Duration(read.Number)*time.Second + 20*ms
		if origin != region {
			read.From, read.At = origin, read.At+80*ms
		}
		list = append(list, read)
	}
	return list
}

func (h *History) log(region string) *[]Read { return &h.Logs[slices.Index(h.Regions, region)].Reads }
func (h *History) got(region string) *[]Read {
	return &h.Consumers[slices.Index(h.Regions, region)].Reads
}

// holds sets what a region stores, and has its consumer get just that.
func (h *History) holds(region, words string) {
	*h.log(region), *h.got(region) = reads(region, words), reads(region, words)
}

func (h *History) allHold(words string) {
	h.holds(west, words+" l0")
	h.holds(east, words)
	h.holds(south, words)
}

// loseWest has west go down while #2 waits for its receipt, and its clients forced over to east.
func (h *History) loseWest(wiped bool) {
	h.Moves, h.Breaks = []Move{{From: west, To: east, Forced: true}}, []Break{{Region: west, From: 2002 * ms, Until: 2005 * ms, Wiped: wiped, Left: true}}
}

// trim leaves only the consumers to tell what the regions held. Each ack is confirmed in 10 ms.
func (h *History) trim() {
	h.Logs = nil
	for i := range h.Consumers {
		h.Consumers[i].Trimmed = true
		for j, read := range h.Consumers[i].Reads {
			h.Consumers[i].Reads[j].Acked = read.At + 10*ms
		}
	}
}

// redeliver has east's consumer get its nth message again, just behind the one at index after.
func (h *History) redeliver(n, after int) {
	*h.got(east) = slices.Insert(*h.got(east), after+1, (*h.got(east))[n])
}

// moveWest has west's clients move to east between #1 and #2.
func (h *History) moveWest() {
	h.Moves = []Move{{From: west, To: east}}
	h.Assignments = []Assignment{{west, west, Span{0, 1200 * ms}}, {west, east, Span{From: 1800 * ms}}}
	h.Producers[1].Sends[0] = Send{Sent: 0, Done: 10 * ms, Outcome: Receipted}
}

func TestEachFaultFailsItsCheckAndNoOther(t *testing.T) {
	for _, c := range []struct {
		name, fails string
		spoil       func(*History)
	}{
		{"nothing is wrong", "", func(*History) {}},
		{"an unknown send is stored everywhere", "", func(h *History) { h.allHold("p0 p1 p2 p3 p4") }},
		{"a message is delivered again", "", func(h *History) { *h.got(east) = append(*h.got(east), (*h.got(east))[1:]...) }},
		{"a concurrent change wins", "", func(h *History) { h.Policies["limit"] = map[string]string{west: "4", east: "4", south: "4"} }},

		{"a hole", "every receipted", func(h *History) { h.allHold("p0 p2 p3") }},
		{"a missing tail in one region", "every receipted", func(h *History) { h.holds(south, "p0 p1") }},
		{"a lost local message", "every receipted", func(h *History) { h.holds(west, "p0 p1 p2 p3") }},
		{"a region that holds nothing", "every receipted", func(h *History) { h.holds(south, "") }},
		{"an unknown send in one region", "the same messages", func(h *History) { h.holds(east, "p0 p1 p2 p3 p4") }},
		{"a duplicate", "twice", func(h *History) { h.holds(east, "p0 p1 p1 p2 p3") }},
		{"a swap in a log", "order", func(h *History) { h.holds(east, "p0 p2 p1 p3"); h.Consumers[1].Ordered = false }},
		{"a swap in delivery", "order", func(h *History) { slices.Reverse(*h.got(east)) }},
		{"a number never sent", "not sent", func(h *History) { h.holds(east, "p0 p1 p2 p3 p9") }},
		{"a producer that never was", "not sent", func(h *History) { h.holds(east, "p0 x0 p1 p2 p3") }},
		{"a damaged payload", "not sent", func(h *History) { *h.got(east) = append(*h.got(east), Read{Message: Message{"p", -1}}) }},
		{"a failed send", "not sent", func(h *History) { h.allHold("p0 p1 p2 p3 p5") }},
		{"another topic's message", "not sent", func(h *History) {
			h.Producers[1].Topic = "u"
			for _, region := range h.Regions {
				h.Logs = append(h.Logs, Log{Region: region, Topic: "u", Whole: true})
			}
		}},
		{"a dirty read", "once read", func(h *History) { *h.got(east) = reads(east, "p0 p1 p2 p3 p4") }},
		{"a changed id", "once read", func(h *History) { (*h.got(east))[1].Place = "elsewhere" }},
		{"a portable id among positions", "once read", func(h *History) { (*h.got(east))[1].Place = "71:0" }},
		{"a portable id after a seek", "", func(h *History) { h.Consumers[1].Sought, (*h.got(east))[1].Place = true, "71:0" }},
		{"a portable id after finalizing", "", func(h *History) { h.Finalized, (*h.got(east))[1].Place = true, "71:0" }},
		{"a changed position after finalizing", "once read", func(h *History) { h.Finalized, (*h.got(east))[1].Place = true, "7:1:0" }},
		{"a changed position after a seek", "once read", func(h *History) { h.Consumers[1].Sought, (*h.got(east))[1].Place = true, "7:1:0" }},
		{"a changed portable id after a seek", "once read", func(h *History) {
			h.redeliver(1, 1)
			h.Consumers[1].Sought, (*h.got(east))[1].Place, (*h.got(east))[2].Place = true, "71:0", "72:0"
		}},
		{"a local message copied", "stays local", func(h *History) { h.holds(east, "p0 p1 p2 p3 l0") }},
		{"a local message only abroad", "stays local", func(h *History) { h.holds(west, "p0 p1 p2 p3"); h.holds(east, "p0 p1 p2 p3 l0@east") }},
		{"a skip", "skipped", func(h *History) { *h.got(east) = slices.Delete(*h.got(east), 1, 2) }},
		{"policies that differ", "policies", func(h *History) { h.Policies["limit"][south] = "4" }},
		{"an earlier round wins", "policies", func(h *History) { h.Policies["limit"] = map[string]string{west: "1", east: "1", south: "1"} }},
		{"a region's earlier change wins", "policies", func(h *History) { h.Policies["limit"] = map[string]string{west: "2", east: "2", south: "2"} }},
		{"a missing copy", "copies", func(h *History) { h.Ledgers[east] = []int64{7} }},
		{"no receipt after healing", "progress", func(h *History) { h.Healed = 3050 * ms }},
		{"a stall under a fault", "progress", func(h *History) { h.Stalls = []string{"no receipt"} }},
		{"a crash", "crashed", func(h *History) { h.Crashes = []string{"west-1 has ended"} }},

		{"a trimmed topic", "", func(h *History) { h.trim() }},
		{"a message trimmed unread", "every receipted", func(h *History) { h.holds(east, "p0 p2 p3"); h.trim() }},
		{"a duplicate that is trimmed since", "twice", func(h *History) { h.holds(east, "p0 p1 p1 p2 p3"); h.trim() }},
		{"a delivery that crossed its ack", "", func(h *History) { h.trim(); h.redeliver(1, 1) }},
		{"a confirmed ack forgotten", "confirmed ack", func(h *History) { h.trim(); h.redeliver(1, 2) }},
		{"acks never confirmed", "confirmed ack", func(h *History) { h.trim(); *h.got(south) = reads(south, "p0 p1 p2 p3") }},
		{"an acked ledger kept", "trimmed", func(h *History) { h.trim(); h.Untrimmed = map[string][]int64{east: {7}} }},

		{"a move", "", func(h *History) { h.moveWest(); h.allHold("p0 p1 p2@east p3@east") }},
		{"a move that moved nobody", "served where", func(h *History) { h.moveWest() }},
		{"another region's log", "served where", func(h *History) {
			h.Assignments = []Assignment{{Region: west, Host: west}}
			h.holds(south, "p0@south p1@south p2@south p3@south")
		}},
		{"a cut", "", func(h *History) { h.Cuts = []Cut{{west, Span{1050 * ms, 2050 * ms}}} }},
		{"a cut that leaks", "crosses", func(h *History) { h.Cuts = []Cut{{west, Span{1050 * ms, 2500 * ms}}} }},

		{"a resend after a loss", "", func(h *History) {
			h.loseWest(false)
			h.allHold("p0 p2@east p3@east p1 p2")
			h.holds(west, "p0 p1 p2 p2@east p3@east l0")
		}},
		{"a resend after a loss, behind the ack of the first copy", "", func(h *History) {
			h.loseWest(false)
			h.allHold("p0 p1 p2 p3@east p2@east")
			h.trim()
		}},
		{"two resends after one loss", "twice", func(h *History) { h.loseWest(false); h.allHold("p0 p1 p2 p2@east p2@east p3@east") }},
		{"a duplicate from before a loss", "twice", func(h *History) { h.loseWest(false); h.allHold("p0 p1 p1@east p2@east p3@east") }},
		{"a swap before a loss", "order", func(h *History) { h.loseWest(false); h.allHold("p1 p0 p2@east p3@east") }},
		{"a receipted message wiped", "every receipted", func(h *History) { h.loseWest(true); h.allHold("p0 p2@east p3@east") }},
		{"an unreceipted message read and wiped", "", func(h *History) {
			h.loseWest(true)
			h.Producers[0].Sends[2].Outcome = Unknown
			h.allHold("p0 p1 p3@east")
			*h.got(west) = reads(west, "p0 p1 p2 p3@east l0")
		}},
		{"an unreceipted message read and gone from a sound disk", "once read", func(h *History) {
			h.loseWest(false)
			h.Producers[0].Sends[2].Outcome = Unknown
			h.allHold("p0 p1 p3@east")
			*h.got(west) = reads(west, "p0 p1 p2 p3@east l0")
		}},
		{"a bystander interleaves a move", "order", func(h *History) { h.Moves = []Move{{From: west, To: east}}; h.holds(south, "p0 p2@east p1 p3@east") }},
		{"it does so before the upgrade is finalized", "", func(h *History) {
			h.Moves = []Move{{From: west, To: east, Unfinalized: true}}
			h.holds(south, "p0 p2@east p1 p3@east")
		}},
		{"the target interleaves a move", "order", func(h *History) { h.Moves = []Move{{From: west, To: east}}; h.holds(east, "p0 p2@east p1 p3@east") }},
		{"a duplicate in a planned move", "twice", func(h *History) { h.Moves = []Move{{From: west, To: east}}; h.allHold("p0 p1 p1@east p2 p3") }},
		{"a local message on both sides of a move", "stays local", func(h *History) {
			h.Moves = []Move{{From: west, To: east}}
			h.holds(east, "p0 p1 p2 p3 l0@east")
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := sound()
			c.spoil(h)
			expectOnly(t, h, c.fails)
		})
	}
}

// expectOnly wants the check with those words in its name to fail, and every other to hold.
func expectOnly(t *testing.T, h *History, fails string) {
	t.Helper()
	checks := Judge(h)
	for _, check := range checks {
		if meant := fails != "" && strings.Contains(check.Name, fails); check.Holds == meant || check.Unknown != "" {
			t.Errorf("%q holds: %v; %v %s", check.Name, check.Holds, check.Examples, check.Unknown)
		}
	}
	if Holds(checks) != (fails == "") {
		t.Errorf("the history holds: %v", Holds(checks))
	}
}

func TestAnEmptyHistoryDoesNotPass(t *testing.T) {
	if Holds(Judge(new(History))) {
		t.Error("it passed")
	}
}

func TestFigures(t *testing.T) {
	h := sound()
	h.allHold("p0 p2 p2 p3")
	h.Steps = []time.Duration{500 * ms, 2050 * ms, 2500 * ms}
	f := Measure(h)
	// #1 is lost, so it is still at risk at the second step, when #2 is on its way.
	got := fmt.Sprint(f.Receipted, f.Unknown, f.Failed, *f.AtRisk, *f.Lost, *f.Repeated, f.Redelivered, f.SecondsWithoutService)
	if want := "5 1 1 2 1 1 3 3"; got != want {
		t.Errorf("the figures are %s, not %s", got, want)
	}
	if got, want := fmt.Sprint(f.Regions[0].Throughput, f.Regions[1].Lag), "[2 0 2 0 2 0 4 0] [0 0 1 1 1 1 1 1]"; got != want {
		t.Errorf("the timelines are %s, not %s", got, want)
	}
}

func TestACopyThatNoConsumerWasThereToReadIsNotAtRisk(t *testing.T) {
	h := sound()
	h.Moves, h.Steps = []Move{{From: east, To: west}, {From: south, To: west}}, []time.Duration{h.Stopped}
	*h.got(east), *h.got(south) = *h.got(west), *h.got(west)
	if atRisk := *Measure(h).AtRisk; atRisk != 0 {
		t.Errorf("%d are at risk", atRisk)
	}
}
