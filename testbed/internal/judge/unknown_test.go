package judge

import (
	"slices"
	"strings"
	"testing"
)

func named(t *testing.T, h *History, words string) Check {
	t.Helper()
	checks := Judge(h)
	i := slices.IndexFunc(checks, func(c Check) bool { return strings.Contains(c.Name, words) })
	if i < 0 {
		t.Fatalf("no check has %q in its name", words)
	}
	return checks[i]
}

func (h *History) unread(regions ...string) {
	for i, log := range h.Logs {
		if slices.Contains(regions, log.Region) {
			h.Logs[i].Reads, h.Logs[i].Whole = log.Reads[:1], false
		}
	}
}

func TestLogsThatCouldNotBeReadBackProveNothing(t *testing.T) {
	for _, regions := range [][]string{{south}, {west, east, south}} {
		h := sound()
		h.unread(regions...)
		for _, words := range []string{"every receipted", "the same messages", "twice", "order", "not sent", "once read", "stays local", "skipped", "served where"} {
			if c := named(t, h, words); c.Holds || c.Problems > 0 || !strings.Contains(c.Unknown, "t in south could not be read back") {
				t.Errorf("without %v: %+v", regions, c)
			}
		}
		if f := Measure(h); f.Lost != nil || f.Repeated != nil || ReadBack(h) == nil {
			t.Errorf("without %v, the figures are %+v", regions, f)
		}
	}
}

func TestAConsumerThatStandsForALogMustHaveReachedItsEnd(t *testing.T) {
	h := sound()
	h.holds(west, "p0 p1")
	h.trim()
	if c := named(t, h, "every receipted"); c.Unknown == "" || Measure(h).Lost != nil {
		t.Errorf("%+v", c)
	}
}

func TestWhatTheApplicationMissedIsFoundWithoutALog(t *testing.T) {
	h := sound()
	h.unread(east)
	*h.got(east) = slices.Delete(*h.got(east), 1, 3)
	if c := named(t, h, "skipped"); c.Problems != 2 || c.Unknown != "" {
		t.Errorf("%+v", c)
	}
}

func TestACheckWithNoDataIsUnknown(t *testing.T) {
	for _, c := range []struct {
		check string
		spoil func(*History)
	}{
		{"policies", func(h *History) { delete(h.Policies["limit"], west) }},
		{"policies", func(h *History) { h.Policies = nil }},
		{"copies", func(h *History) { delete(h.Ledgers, east) }},
		{"trimmed", func(h *History) { h.trim(); delete(h.Ledgers, east) }},
		{"status", func(h *History) { h.Statuses[1] = Status{Region: east} }},
		{"seek", func(h *History) { h.Seeking = true }},
		{"seek", func(h *History) { h.seek(false, "p1", "") }},
		{"latest value", func(h *History) { h.compact("k0 k1 k2 k3") }},
		{"latest value", func(h *History) { h.compact("k0 k2 k3"); h.unread(east) }},
		{"backlog", func(h *History) { h.compact("k0 k2 k3"); delete(h.Backlogs, east) }},
	} {
		h := sound()
		c.spoil(h)
		if got := named(t, h, c.check); got.Holds || got.Problems > 0 || got.Unknown == "" {
			t.Errorf("%+v", got)
		}
	}
}

func TestACheckOfWhatNeverHappenedIsLeftOut(t *testing.T) {
	for _, c := range Judge(sound()) {
		for _, words := range []string{"cut", "seek", "compact", "trimmed", "confirmed", "given up"} {
			if strings.Contains(c.Name, words) {
				t.Errorf("%+v", c)
			}
		}
	}
}

// A reader that asks a region whose clients are still elsewhere is given that other region's log.
func TestTheLogOfARegionWhoseClientsHaveNotComeBackProvesNothing(t *testing.T) {
	for what, prepare := range map[string]func(*History){"retained": func(*History) {}, "trimmed": (*History).trim} {
		h := sound()
		h.Moves, h.Redirected = []Move{{From: west, To: east}}, []string{west}
		*h.log(west), *h.got(west) = *h.log(east), *h.got(east)
		prepare(h)
		for _, words := range []string{"every receipted", "once read", "served where", "skipped"} {
			if c := named(t, h, words); c.Holds || c.Problems > 0 || !strings.Contains(c.Unknown, "in west could not be read back") {
				t.Errorf("%s: %+v", what, c)
			}
		}
		if f := Measure(h); f.Lost != nil {
			t.Errorf("%s: %d messages are lost", what, *f.Lost)
		}
	}
}
