package lease

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	firstSchedule = flag.Uint64("schedule", 0, "the seed of the first schedule")
	schedules     = flag.Uint64("schedules", 20, "how many schedules to run")
)

const ns = "t/n"

// chaos runs random faults and changes, under which no two regions may serve a namespace at once. It then ends the faults, and
// each namespace must be served by every broker of one region. Left out is only a forced move, on which an operator's word decides.
func chaos(seed uint64, without rule) error {
	shapes := [][]int{{1, 1, 1}, {2, 2, 2}, {1, 3, 1}, {1, 1, 1, 1, 1}, {2, 1, 2, 1}}
	shape := shapes[seed%uint64(len(shapes))]
	w := newWorld(seed, without, 3, shape...)
	w.lateBy = 3 * time.Second
	names := []string{"t/0", "t/1", "t/2"}
	anySite := func() *site { return w.sites[w.IntN(len(w.sites))] }
	anyBroker := func() *broker { s := anySite(); return s.brokers[w.IntN(len(s.brokers))] }
	setPolicy := func(through, name string) {
		regions := []string{"a", "b", "c"}
		w.Shuffle(3, func(i, j int) { regions[i], regions[j] = regions[j], regions[i] })
		w.setPolicy(through, name, time.Duration(2+w.IntN(4))*time.Second, regions[:2+w.IntN(2)]...)
	}
	for _, name := range names {
		setPolicy("a", name)
	}
	w.run(time.Second)
	backups := map[*site]catalog{}
	for range 50 {
		s, b, name := anySite(), anyBroker(), names[w.IntN(len(names))]
		switch w.IntN(20) {
		case 0:
			w.cut[[2]string{s.name, anySite().name}] = true
		case 1:
			w.cutLink(s.name, anySite().name)
		case 2:
			w.split(s.name)
		case 3:
			w.cutLink(b.Node, anyBroker().Node)
		case 4:
			w.kill(b)
		case 5:
			w.kill(s.brokers...)
		case 6:
			w.kill(b)
			w.start(b)
		case 7:
			b.pausedUntil = max(b.pausedUntil, w.now+w.upTo(8*time.Second))
		case 8:
			s.noMetadata, b.detached = w.IntN(2) == 0, true
		case 9:
			s.unsynced = true
		case 10:
			w.lossRate = 3 + w.IntN(10)
		case 11:
			// A copy from before a change of the regions would count majorities of a list that has been given up.
			w.putBack(s, catalog{backups[s].entries, s.catalog.members})
			backups[s] = anySite().catalog
		case 12, 13:
			if t := s.catalog.entries[name].term(); t.Home != "" {
				w.move(s.name, name, t.Regions[w.IntN(len(t.Regions))])
			}
		case 14:
			setPolicy(s.name, name)
		case 15:
			if w.IntN(3) == 0 {
				w.setPolicy(s.name, name, 0)
			}
		case 16:
			for _, other := range w.sites[3:] {
				if w.IntN(2) == 0 && len(w.sites) > 4 || other.name == "d" {
					w.joinOrRetire(s.name, other.name)
				}
			}
		default:
			w.heal()
		}
		w.run(w.upTo(3 * time.Second))
	}
	w.heal()
	w.run(25 * time.Second)
	for _, name := range names {
		if t := w.site("a").catalog.entries[name].term(); t.Home != "" {
			w.violation = cmp.Or(w.violation, w.servedBy(name, t.Home))
			if want := w.site("a").catalog.voters(); !slices.Equal(t.Voters, want) {
				w.violation = cmp.Or(w.violation, fmt.Errorf("the voters of %s are still %v, not %v", name, t.Voters, want))
			}
		}
	}
	return w.violation
}

// servedBy requires a lease on each running broker of one region, and none in any other.
func (w *world) servedBy(name, home string) error {
	for _, b := range w.site(home).brokers {
		if b.machine != nil && b.pausedUntil <= w.now && b.leases[name] <= w.clock(b) {
			return fmt.Errorf("at %v, broker %s does not serve %s, and %v do", w.now, b.Node, name, w.serving(name))
		}
	}
	if serving := w.serving(name); !slices.Equal(serving, []string{home}) {
		return fmt.Errorf("at %v, %v serve %s, and not just %s", w.now, serving, name, home)
	}
	return nil
}

// expect requires that a region serves, or none if it is empty, at every step of the span to come.
func (w *world) expect(home string, span time.Duration) {
	for end := w.now + span; w.violation == nil && w.now <= end; w.run(step) {
		if serving := w.serving(ns); home != "" {
			w.violation = w.servedBy(ns, home)
		} else if len(serving) > 0 {
			w.violation = fmt.Errorf("at %v, %v serves with no majority", w.now, serving)
		}
	}
}

// expectAfter gives the regions some time, and then requires a lasting outcome.
func (w *world) expectAfter(span time.Duration, home string) {
	w.run(span)
	w.expect(home, 2*after)
}

// A story starts with a serving a namespace whose standby is b.
type story struct {
	name    string
	brokers []int
	tell    func(w *world)
}

var (
	ones, threes = []int{1, 1, 1}, []int{3, 3, 3}
	fiveRegions  = []int{1, 1, 1, 1, 1}
)

const moveTakes = after + 1200*time.Millisecond

var stories = []story{
	{"a home that is killed is replaced, and does not take the namespace back", threes, func(w *world) {
		w.kill(w.site("a").brokers...)
		w.expectAfter(moveTakes, "b")
		w.heal()
		w.expect("b", 4*after)
	}},
	{"a home that is frozen does not serve when it wakes", ones, func(w *world) {
		w.site("a").brokers[0].pausedUntil = w.now + 2*after
		w.expectAfter(moveTakes, "b")
	}},
	{"a home that hears nothing is replaced", ones, func(w *world) {
		w.cut[[2]string{"b", "a"}], w.cut[[2]string{"c", "a"}] = true, true
		w.expectAfter(moveTakes, "b")
	}},
	{"a home that is not heard is replaced", ones, func(w *world) {
		w.cut[[2]string{"a", "b"}], w.cut[[2]string{"a", "c"}] = true, true
		w.expectAfter(moveTakes, "b")
	}},
	{"a home without metadata is replaced", threes, func(w *world) {
		w.site("a").noMetadata = true
		w.expectAfter(2*Interval+moveTakes, "b")
	}},
	{"a dead standby is passed over, and the list starts again after its end", fiveRegions, func(w *world) {
		w.joinOrRetire("a", "d")
		w.joinOrRetire("a", "e")
		w.setPolicy("a", ns, after, "a", "b", "c")
		w.expect("a", 3*after)
		w.kill(w.site("a").brokers[0], w.site("b").brokers[0])
		w.expectAfter(moveTakes, "c")
		w.heal()
		w.expect("c", 2*after)
		w.split("c")
		w.expectAfter(moveTakes, "a")
	}},
	{"one cut link or a blip changes nothing", ones, func(w *world) {
		for _, other := range []string{"b", "c"} {
			w.cutLink("a", other)
			w.expect("a", 3*after)
			w.heal()
			w.expect("a", time.Second)
			w.split("a")
			w.expect("a", after/2)
			w.heal()
			w.expect("a", time.Second)
		}
	}},
	{"the end of an outage of every link moves nothing", ones, func(w *world) {
		w.split("a")
		w.split("b")
		w.expectAfter(after, "")
		delete(w.cut, [2]string{"b", "c"})
		delete(w.cut, [2]string{"c", "b"})
		w.run(after / 2)
		w.heal()
		w.expectAfter(time.Second, "a")
	}},
	{"one broker's loss in each region changes nothing, and only delays a move", threes, func(w *world) {
		w.kill(w.site("a").brokers[0], w.site("b").brokers[1])
		w.site("c").brokers[0].pausedUntil = w.now + time.Hour
		w.expect("a", 2*after)
		w.kill(w.site("a").brokers...)
		w.expectAfter(moveTakes+voteExpiryWait+Interval, "b")
	}},
	{"a planned move does not wait for a lease to run out", threes, func(w *world) {
		w.move("c", ns, "b")
		w.expectAfter(after/2, "b")
	}},
	{"a region that has forgotten a term does not help its former home", ones, func(w *world) {
		c := w.site("c")
		backup := c.catalog
		w.split("a")
		w.expectAfter(moveTakes, "b")
		w.heal()
		w.cutLink("a", "b")
		c.unsynced = true
		w.putBack(c, backup)
		w.expectAfter(after, "")
		c.unsynced = false
		w.expectAfter(time.Second, "b")
	}},
	{"a forced move needs no majority, until one has voted", ones, func(w *world) {
		w.kill(w.site("a").brokers[0], w.site("c").brokers[0])
		w.expectAfter(after, "")
		w.force(ns, "b")
		w.expectAfter(2*Interval, "b")
		w.heal()
		w.expect("b", 3*after)
		w.split("b")
		w.expectAfter(moveTakes, "a")
	}},
	{"votes of a majority that has just been lost do not end the operator's word", ones, func(w *world) {
		w.kill(w.site("b").brokers[0], w.site("c").brokers[0])
		w.force(ns, "a")
		w.expect("a", 3*after)
	}},
	{"a forced move lets a home that a majority reaches stop first", ones, func(w *world) {
		w.cutLink("a", "b")
		w.run(after)
		w.force(ns, "b")
		w.expectAfter(after/2, "b")
	}},
	{"regions that are added on one side of a split make no second majority", fiveRegions, func(w *world) {
		w.split("a", "c")
		w.joinOrRetire("b", "d")
		w.joinOrRetire("b", "e")
		w.expect("a", 4*after)
	}},
	{"a retired region stops counting", fiveRegions, func(w *world) {
		w.kill(w.site("c").brokers...)
		w.joinOrRetire("a", "c")
		w.joinOrRetire("a", "d")
		w.expect("a", 3*after)
		w.kill(w.site("a").brokers...)
		w.expectAfter(moveTakes, "b")
	}},

	// In the rest an operator moves the namespace while a is cut off from b, and has yet to hear of it. Only votes keep the two apart.
	{"a vote runs out before the next is given, on the slowest clock", ones, func(w *world) {
		w.latency = 0
		for region, rate := range map[string]float64{"a": slowest, "b": fastest, "c": fastest} {
			w.setRate(w.site(region).brokers[0], rate)
		}
		w.run(time.Second)
		w.moveBehindItsBack()
		w.expectAfter(moveTakes, "b")
	}},
	{"replies come late", ones, func(w *world) {
		w.onSend = func(from Address, e Envelope) time.Duration {
			if e.To.Region == "a" {
				return time.Second
			}
			return 0
		}
		w.run(after)
		w.moveBehindItsBack()
		w.expectAfter(moveTakes, "b")
	}},
	{"a voter restarts", ones, func(w *world) {
		w.moveBehindItsBack()
		w.run(Interval)
		w.putBack(w.site("c"), w.site("c").catalog)
		w.expectAfter(voteExpiryWait+time.Second, "b")
	}},
	{"the two ask different brokers of a voter", []int{1, 1, 2}, func(w *world) {
		w.cutLink("a0", "c1")
		w.run(after)
		w.moveBehindItsBack()
		w.expectAfter(moveTakes, "b")
	}},
	{"a broker of a voter cannot read the catalog", []int{1, 1, 2}, func(w *world) {
		w.cutLink("b0", "c0")
		w.site("c").brokers[0].detached = true
		w.run(step)
		w.moveBehindItsBack()
		w.expectAfter(voteExpiryWait+time.Second, "b")
	}},
	{"a broker of a voter sleeps through a home that comes and goes", []int{1, 1, 2}, func(w *world) {
		c, before := w.site("c"), w.site("c").catalog
		c.brokers[0].pausedUntil = w.now + 2*voteExpiryWait
		w.cutLink("b0", "c0")
		w.moveBehindItsBack()
		w.run(2*voteExpiryWait - step)
		w.site("b").unsynced = true
		// Two writes of the policy that cross can bring a home back with no new term.
		c.catalog = before
		w.run(2 * after)
	}},
	{"a vote that was given up arrives when it is wanted again", ones, func(w *world) {
		a, before := w.site("a"), w.site("a").catalog
		w.onSend = func(from Address, e Envelope) time.Duration {
			if e.To.Region == "a" && e.Reply != nil {
				return 2 * time.Second
			}
			return 0
		}
		w.run(time.Second)
		w.move("a", ns, "b")
		w.run(1500 * time.Millisecond)
		a.catalog, a.unsynced = before, true
		w.run(2 * after)
	}},
}

func (w *world) moveBehindItsBack() {
	w.cutLink("a", "b")
	w.site("a").unsynced = true
	w.move("b", ns, "b")
}

func (s story) run(seed uint64, without rule) error {
	w := newWorld(seed, without, 3, s.brokers...)
	w.setPolicy("a", ns, after, "a", "b")
	w.run(voteExpiryWait + time.Second + w.upTo(Interval))
	w.expect("a", step)
	s.tell(w)
	return w.violation
}

const seedsPerStory = 2

func TestSimulation(t *testing.T) {
	t.Parallel()
	for seed := *firstSchedule; seed < *firstSchedule+*schedules; seed++ {
		if err := chaos(seed, 0); err != nil {
			t.Fatalf("-schedule %d: %v", seed, err)
		}
	}
}

func TestSimulationOfStories(t *testing.T) {
	t.Parallel()
	for _, s := range stories {
		for seed := range uint64(seedsPerStory) {
			if err := s.run(*firstSchedule+seed, 0); err != nil {
				t.Errorf("%s, with seed %d: %v", s.name, *firstSchedule+seed, err)
			}
		}
	}
}

func TestSimulationFailsWithoutEachRule(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		rule
		story string
	}{
		"a vote counts from its request":                      {countFromRequest, "replies come late"},
		"a vote is shortened for drift":                       {allowForDrift, "slowest clock"},
		"a vote counts from the voter's last read":            {countViewAge, "cannot read the catalog"},
		"a broker that starts gives no vote for a while":      {waitAfterStart, "a voter restarts"},
		"a broker waits for its own votes to run out":         {waitForOwnVotes, "slowest clock"},
		"a broker waits for the other brokers' votes":         {waitForOtherBrokers, "different brokers"},
		"a broker that has missed reads waits again":          {doubtAfterGap, "sleeps through"},
		"a vote that was given up does not count":             {dropReleasedVotes, "given up"},
		"a claim in an earlier term gets no vote":             {refuseEarlierTerms, "forgotten a term"},
		"a majority is one of the former regions too":         {needBothMajorities, "one side of a split"},
		"it takes a majority to find the home lost":           {needMajorityToMove, "one cut link"},
		"a broker without metadata gives no sign of its life": {stopWithoutMetadata, "without metadata"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := stories[slices.IndexFunc(stories, func(s story) bool { return strings.Contains(s.name, c.story) })]
			for seed := range uint64(100) {
				if err := s.run(seed, c.rule); err != nil && s.run(seed, 0) == nil {
					t.Logf("with seed %d: %v", seed, err)
					return
				}
			}
			t.Errorf("%q does not fail without this rule", s.name)
		})
	}
}

func TestTrafficDoesNotGrowWithTheNamespaces(t *testing.T) {
	t.Parallel()
	traffic := func(namespaces int) (bytes int) {
		w := newWorld(1, 0, 3, ones...)
		for i := range namespaces {
			w.setPolicy("a", fmt.Sprint("t/", i), after, "a", "b")
		}
		w.run(voteExpiryWait + time.Second)
		w.onSend = func(_ Address, e Envelope) time.Duration { bytes += len(e.Encode()); return 0 }
		w.run(time.Second)
		if err := w.servedBy(fmt.Sprint("t/", namespaces-1), "a"); err != nil {
			t.Error(err)
		}
		return bytes
	}
	if one, many := traffic(1), traffic(300); many > one+one/4 {
		t.Errorf("a second takes %d bytes for one namespace, and %d for many", one, many)
	}
}
