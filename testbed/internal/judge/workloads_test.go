package judge

import (
	"slices"
	"testing"
	"time"
)

// seek has east's clients seek to a message, and get some.
func (h *History) seek(byTime bool, target, got string) {
	h.Seeking, h.Assignments = true, []Assignment{{Region: east, Host: east}}
	h.Seeks = append(h.Seeks, Seek{Region: east, Topic: "t", Target: reads(east, target)[0], ByTime: byTime, Reads: reads(east, got)})
}

// compact adds "k" #0 to #3 under the keys oak, elm, ash and elm, and what each region then gives compacted.
func (h *History) compact(words string) {
	p := Producer{Name: "k", Region: west, Topic: "c", Compacted: true}
	for _, key := range []string{"oak", "elm", "ash", "elm"} {
		p.Sends = append(p.Sends, Send{Sent: time.Second, Done: 1010 * ms, Outcome: Receipted, Key: key})
	}
	h.Producers, h.Backlogs = append(h.Producers, p), map[string]int64{}
	for _, region := range h.Regions {
		h.Logs = append(h.Logs, Log{Region: region, Topic: "c", Compacted: true, Whole: true, Reads: reads(region, words)})
		h.Backlogs[region] = 0
	}
}

// giveUp has west give up #1, which had not left it.
func (h *History) giveUp() {
	h.allHold("p0 p2 p3")
	h.Producers[0].Sends[1].Place = "9:1:0"
	h.Damaged, h.GivenUp = 1, map[string]int{west: 1}
}

// putBack has west go back, between #2 and #3, to a copy from before #1.
func (h *History) putBack() {
	h.Breaks = []Break{{Region: west, From: 2500 * ms, Until: 2600 * ms, Copied: 500 * ms}}
}

// tell has each region give its verdict once a second for a minute, from 5 s on.
func (h *History) tell(healthy func(region string, second int) bool) {
	for second := 5; second < 65; second++ {
		for _, region := range h.Regions {
			at := time.Duration(second) * time.Second
			h.Statuses = append(h.Statuses, Status{Region: region, Asked: at, Answered: at + ms, Healthy: healthy(region, second)})
		}
	}
}

func always(string, int) bool { return true }

func TestEachWorkloadHasACheckThatFails(t *testing.T) {
	lateReceipt := func(h *History) { h.Producers[1].Sends[0].Done = time.Minute }
	lateDelivery := func(h *History) { (*h.got(east))[3].At = time.Minute }
	for _, c := range []struct {
		name, fails string
		spoil       func(*History)
	}{
		{"a cumulative ack of what never came", "skipped", func(h *History) {
			h.Consumers = append(h.Consumers, Consumer{Name: "cumulative", Region: east, Topic: "t", Ordered: true, Reads: slices.Delete(reads(east, "p0 p1 p2 p3"), 1, 3)})
		}},

		{"an overlapping batch dropped whole", "every receipted", func(h *History) { h.Producers[0].Sends[0].Resent = 3 * time.Second; h.allHold("p0 p3") }},
		{"an overlapping batch stored whole", "twice", func(h *History) { h.Producers[0].Sends[1].Resent = 3 * time.Second; h.allHold("p0 p1 p1 p2 p3") }},
		{"an overlap sent to a region that could not know it", "", func(h *History) {
			h.loseWest(false)
			h.Assignments = []Assignment{{west, west, Span{0, 2002 * ms}}}
			h.Producers[0].Sends[1].Resent = 3 * time.Second
			h.allHold("p0 p1 p1@east p2@east p3@east")
			h.holds(east, "p0 p1@east p2@east p3@east p1")
		}},

		{"seeks", "", func(h *History) { h.seek(false, "p1", "p1 p2"); h.seek(true, "p2", "p2 p3") }},
		{"a seek into a batch", "", func(h *History) {
			(*h.log(east))[1].Place, (*h.got(east))[1].Place = "4:0:1", "4:0:1"
			h.seek(false, "p1", "p0 p1 p2")
		}},
		{"a seek that goes too far", "seek", func(h *History) { h.seek(false, "p1", "p2 p3") }},
		{"a seek that falls short", "seek", func(h *History) { h.seek(false, "p1", "p0 p1") }},
		{"a hole after a seek", "seek", func(h *History) { h.seek(false, "p1", "p1 p3") }},
		{"a seek by time that passes a later time", "seek", func(h *History) { (*h.log(east))[0].Published = 9; h.seek(true, "p2", "p2 p3") }},

		{"compaction", "", func(h *History) { h.compact("k0 k2 k3") }},
		{"a key compacted away", "latest value", func(h *History) { h.compact("k2 k3") }},
		{"a stale value", "latest value", func(h *History) { h.compact("k0 k2 k3"); h.Logs[4].Reads = reads(east, "k0 k1 k2") }},
		{"a backlog that acks do not clear", "backlog", func(h *History) { h.compact("k0 k2 k3"); h.Backlogs[east] = 1 }},

		{"a message given up", "", func(h *History) { h.giveUp() }},
		{"more missing than was listed", "every receipted", func(h *History) { h.giveUp(); h.allHold("p0 p3") }},
		{"a message given up that another region holds", "every receipted", func(h *History) { h.giveUp(); h.holds(east, "p0 p1 p2 p3") }},
		{"more given up than was damaged", "given up", func(h *History) {
			h.giveUp()
			h.allHold("p0 p3")
			h.Producers[0].Sends[2].Place, h.GivenUp[west] = "9:2:0", 2
		}},

		{"a region put back and refilled", "", func(h *History) { h.putBack(); h.holds(west, "p0 p3 p1 p2 l0") }},
		{"what had not left a region that is put back", "", func(h *History) { h.putBack(); h.allHold("p0 p1 p3") }},
		{"a region put back and not refilled", "every receipted", func(h *History) { h.putBack(); h.holds(west, "p0 p3 l0") }},
		{"what a region wrote once it was put back stays there", "every receipted", func(h *History) { h.putBack(); h.holds(east, "p0 p1 p2") }},
		{"a message from before the copy", "every receipted", func(h *History) { h.putBack(); h.allHold("p1 p2 p3") }},

		{"all is well, and is said to be", "", func(h *History) { h.tell(always) }},
		{"well while a producer is stuck", "status", func(h *History) { lateReceipt(h); h.tell(always) }},
		{"well while a consumer is stuck", "status", func(h *History) { lateDelivery(h); h.tell(always) }},
		{"one region owns up to a stuck consumer", "", func(h *History) {
			lateDelivery(h)
			h.tell(func(region string, _ int) bool { return region != west })
		}},
		{"a long wait on a machine that answers seldom", "", func(h *History) {
			lateReceipt(h)
			h.tell(always)
			h.Statuses = slices.DeleteFunc(h.Statuses, func(s Status) bool { return s.Asked/time.Second%3 != 0 })
		}},
		{"well while a ledger lacks a copy", "status", func(h *History) {
			h.Troubles = []Trouble{{east, "ledger 7 lacked a copy", Span{5 * time.Second, 50 * time.Second}}}
			h.tell(func(region string, _ int) bool { return region == east })
		}},
		{"a trouble that is noticed in time", "", func(h *History) {
			h.Troubles = []Trouble{{east, "east-1 did not run", Span{5 * time.Second, 50 * time.Second}}}
			h.tell(func(_ string, second int) bool { return second < 20 || second > 50 })
		}},
		{"well while cut off", "status", func(h *History) { h.Cuts = []Cut{{west, Span{From: 4 * time.Second}}}; h.tell(always) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := sound()
			c.spoil(h)
			expectOnly(t, h, c.fails)
		})
	}
}

func TestAllIsNotWellInTheEndIfAMessageIsMissing(t *testing.T) {
	for _, healthy := range []bool{true, false} {
		h := sound()
		h.holds(east, "p0 p2 p3")
		h.tell(func(region string, _ int) bool { return healthy || region != east })
		if c := named(t, h, "status"); c.Holds == healthy {
			t.Errorf("east says healthy: %v; %+v", healthy, c)
		}
	}
}

func TestWhatTheStepsDestroyedIsCountedApart(t *testing.T) {
	h := sound()
	h.giveUp()
	if f := Measure(h); *f.Lost != 0 || f.Destroyed != 1 {
		t.Errorf("%d are lost and %d destroyed", *f.Lost, f.Destroyed)
	}
}
