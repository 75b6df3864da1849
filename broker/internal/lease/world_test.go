package lease

import (
	"cmp"
	"container/heap"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/policy"
)

// The world runs the real machines. It models their clocks, the network, and each region's catalog, which is
// linearizable within its region and merges with the others' as the real one does.

const (
	step  = 50 * time.Millisecond
	after = 3 * time.Second

	slowest, fastest = 0.9901, 1.0099 // rates of clocks
)

// entry is one namespace in one region's catalog.
type entry struct {
	terms             map[string]int
	forced, confirmed int
	// The policy and the voters each merge to the higher stamp. No regions is no policy.
	regions, voters          []string
	after                    time.Duration
	policyStamp, votersStamp int
}

func (e entry) term() policy.Term {
	if len(e.regions) == 0 {
		return policy.Term{}
	}
	t := policy.Term{Home: e.regions[0], Regions: e.regions, After: e.after, Voters: e.voters}
	for _, region := range e.regions {
		if e.terms[region] > t.Number {
			t.Number, t.Home = e.terms[region], region
		}
	}
	t.Forced = e.forced == t.Number && e.confirmed < t.Number
	return t
}

func (e entry) withHome(home string) entry {
	terms := map[string]int{home: 1}
	for region, number := range e.terms {
		terms[region], terms[home] = max(terms[region], number), max(terms[home], number+1)
	}
	e.terms = terms
	return e
}

func (e entry) merge(other entry) entry {
	terms := map[string]int{}
	maps.Copy(terms, e.terms)
	for region, number := range other.terms {
		terms[region] = max(terms[region], number)
	}
	e.terms, e.forced, e.confirmed = terms, max(e.forced, other.forced), max(e.confirmed, other.confirmed)
	if other.policyStamp > e.policyStamp {
		e.regions, e.after, e.policyStamp = other.regions, other.after, other.policyStamp
	}
	if other.votersStamp > e.votersStamp {
		e.voters, e.votersStamp = other.voters, other.votersStamp
	}
	return e
}

// catalog is never changed in place, so a copy of it is a backup.
type catalog struct {
	entries map[string]entry
	// members counts each region's joins and retirements. It votes while that is odd.
	members map[string]int
}

func (c catalog) with(name string, e entry) catalog {
	entries := map[string]entry{}
	maps.Copy(entries, c.entries)
	entries[name] = e
	return catalog{entries, c.members}
}

func (c catalog) merge(other catalog) catalog {
	merged := catalog{map[string]entry{}, maps.Clone(c.members)}
	maps.Copy(merged.entries, c.entries)
	for name, e := range other.entries {
		merged.entries[name] = merged.entries[name].merge(e)
	}
	for region, count := range other.members {
		merged.members[region] = max(merged.members[region], count)
	}
	return merged
}

func (c catalog) voters() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.members)), func(region string) bool { return c.members[region]%2 == 0 })
}

type site struct {
	name    string
	catalog catalog
	brokers []*broker
	// noMetadata fails every read and write, and unsynced keeps the catalog from the other regions'.
	noMetadata, unsynced bool
}

type broker struct {
	Address
	site    *site
	machine *Machine // nil while it is down
	offset  Time
	rate    float64
	// A paused broker runs nothing, and its leases run out by its clock.
	pausedUntil time.Duration
	// A detached broker cannot read its region's metadata.
	reading, detached bool
	leases            map[string]Time
}

type event struct {
	at    time.Duration
	order int
	run   func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(e[i].at, e[j].at), cmp.Compare(e[i].order, e[j].order)) < 0
}
func (e *events) Push(x any) { *e = append(*e, x.(event)) }
func (e *events) Pop() (last any) {
	last, *e = (*e)[len(*e)-1], (*e)[:len(*e)-1]
	return last
}

type world struct {
	*rand.Rand
	without rule
	now     time.Duration
	events  events
	counter int
	sites   []*site
	cut     map[[2]string]bool // from, to
	// Messages take latency. One in lossRate is lost, and as many take up to lateBy more.
	latency, lateBy time.Duration
	lossRate        int
	// onSend sees each message that leaves a broker, and may hold it up.
	onSend func(from Address, e Envelope) (delay time.Duration)

	takeOvers int
	violation error
}

// newWorld starts regions a, b and so on, each with so many brokers. The first voting of them are in the catalog.
func newWorld(seed uint64, without rule, voting int, brokers ...int) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), without: without, cut: map[[2]string]bool{}, latency: 40 * time.Millisecond}
	members := map[string]int{}
	for i, count := range brokers {
		s := &site{name: string(rune('a' + i)), catalog: catalog{members: members}}
		if i < voting {
			members[s.name] = 1
		}
		for j := range count {
			b := &broker{Address: Address{s.name, fmt.Sprint(s.name, j)}, site: s}
			s.brokers = append(s.brokers, b)
			w.start(b)
		}
		w.sites = append(w.sites, s)
	}
	w.every(5*step, w.syncCatalogs)
	return w
}

func (w *world) site(name string) *site { return w.sites[name[0]-'a'] }

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.Int64N(int64(limit) + 1))
}

func (w *world) later(delay time.Duration, run func()) {
	w.counter++
	heap.Push(&w.events, event{w.now + delay, w.counter, run})
}

func (w *world) every(pause time.Duration, run func()) {
	w.later(pause, func() { run(); w.every(pause, run) })
}

func (w *world) run(span time.Duration) {
	end := w.now + span
	for w.violation == nil && w.events[0].at <= end {
		e := heap.Pop(&w.events).(event)
		w.now = e.at
		e.run()
	}
	w.now = end
}

func (w *world) clock(b *broker) Time { return b.offset + Time(float64(w.now)*b.rate) }

// setRate changes a clock's rate, with no jump.
func (w *world) setRate(b *broker, rate float64) {
	b.offset, b.rate = w.clock(b)-Time(float64(w.now)*rate), rate
}

// on runs something in a broker's current incarnation, once it is not paused.
func (w *world) on(b *broker, delay time.Duration, run func()) {
	machine := b.machine
	w.later(delay, func() {
		switch {
		case machine == nil || b.machine != machine:
		case b.pausedUntil > w.now:
			w.on(b, b.pausedUntil-w.now+w.upTo(time.Millisecond), run)
		default:
			run()
		}
	})
}

func (w *world) start(b *broker) {
	if b.machine != nil {
		return
	}
	b.offset, b.rate = w.upTo(1000*time.Hour), []float64{slowest, 1, fastest}[w.IntN(3)]
	b.machine, b.reading, b.pausedUntil = New(b.Address, w.Uint64(), w.clock(b)), false, 0
	b.machine.disabledRule = w.without
	var tick func()
	tick = func() {
		w.read(b)
		w.act(b, b.machine.Tick(w.clock(b)))
		w.decide(b)
		w.on(b, Interval, tick)
	}
	w.on(b, w.upTo(Interval), tick)
}

func (w *world) kill(brokers ...*broker) {
	for _, b := range brokers {
		b.machine, b.leases = nil, nil
	}
}

// read takes the catalog as it is at some moment between its start and its end.
func (w *world) read(b *broker) {
	if b.reading || b.detached || b.site.noMetadata {
		return
	}
	began := w.clock(b)
	b.reading = true
	w.on(b, w.upTo(10*time.Millisecond), func() {
		view := &View{Terms: map[string]policy.Term{}, Regions: b.site.catalog.voters()}
		for name, e := range b.site.catalog.entries {
			if t := e.term(); t.Home != "" {
				view.Terms[name] = t
			}
		}
		var live []string
		for _, other := range b.site.brokers {
			view.Brokers = append(view.Brokers, other.Node)
			if other.machine != nil {
				live = append(live, other.Node)
			}
		}
		w.on(b, w.upTo(10*time.Millisecond), func() {
			b.reading = false
			b.machine.SetLive(live)
			b.machine.Read(began, w.clock(b), view)
			w.act(b, b.machine.Tick(w.clock(b)))
		})
	})
}

// act applies a broker's leases, checks them, and sends its messages.
func (w *world) act(b *broker, out []Envelope) {
	b.leases = maps.Collect(b.machine.Leases(w.clock(b)))
	for name := range b.leases {
		if serving := w.serving(name); len(serving) > 1 {
			w.violation = cmp.Or(w.violation, fmt.Errorf("at %v, %v all serve %s", w.now, serving, name))
		}
	}
	for _, e := range out {
		w.send(b, e)
	}
}

// serving returns the regions in which a broker holds a lease now.
func (w *world) serving(name string) (regions []string) {
	for _, s := range w.sites {
		if slices.ContainsFunc(s.brokers, func(b *broker) bool { return b.leases[name] > w.clock(b) }) {
			regions = append(regions, s.name)
		}
	}
	return regions
}

func (w *world) send(from *broker, e Envelope) {
	brokers := w.site(e.To.Region).brokers
	to := brokers[w.IntN(len(brokers))]
	if i := slices.IndexFunc(brokers, func(b *broker) bool { return b.Address == e.To }); i >= 0 {
		to = brokers[i]
	}
	delay := w.upTo(time.Millisecond)
	if to.site != from.site {
		delay += w.latency
	}
	if w.onSend != nil {
		delay += w.onSend(from.Address, e)
	}
	if w.cut[[2]string{from.Region, to.Region}] || w.cut[[2]string{from.Node, to.Node}] || w.lossRate > 0 && w.IntN(w.lossRate) == 0 {
		return
	}
	deliver := func() { w.act(to, to.machine.Receive(w.clock(to), from.Address, e.Message)) }
	if w.lossRate > 0 && w.IntN(w.lossRate) == 0 {
		w.on(to, delay+w.upTo(w.lateBy), deliver)
		if w.IntN(2) == 0 {
			return // otherwise it comes twice
		}
	}
	w.on(to, delay, deliver)
}

func (w *world) decide(b *broker) {
	decisions := b.machine.Decisions(w.clock(b))
	slices.SortFunc(decisions, func(x, y policy.TermChange) int { return cmp.Compare(x.Namespace.String(), y.Namespace.String()) })
	for _, d := range decisions {
		w.on(b, w.upTo(step), func() {
			s := b.site
			e := s.catalog.entries[d.Namespace.String()]
			if t := e.term(); s.noMetadata || t.Home == "" || t.Number != d.Term {
				return
			}
			switch {
			case d.TakeOver:
				e = e.withHome(s.name)
				w.takeOvers++
			case d.Confirm:
				e.confirmed = d.Term
			case d.Voters != nil:
				e.voters, e.votersStamp = d.Voters, w.counter
			}
			s.catalog = s.catalog.with(d.Namespace.String(), e)
		})
	}
}

func (w *world) syncCatalogs() {
	works := func(s *site) bool {
		return !s.noMetadata && !s.unsynced && slices.ContainsFunc(s.brokers, func(b *broker) bool { return b.machine != nil && b.pausedUntil <= w.now })
	}
	for _, from := range w.sites {
		for _, to := range w.sites {
			if from != to && works(from) && works(to) && !w.cut[[2]string{from.name, to.name}] {
				to.catalog = to.catalog.merge(from.catalog)
			}
		}
	}
}

// What an operator does, through one region.

func (w *world) setPolicy(through, name string, after time.Duration, regions ...string) {
	s := w.site(through)
	e := s.catalog.entries[name]
	before := e.term()
	w.counter++
	e.regions, e.after, e.policyStamp = regions, after, w.counter
	if before.Home == "" {
		e.voters, e.votersStamp = s.catalog.voters(), w.counter
	}
	if len(regions) > 0 && regions[0] != before.Home {
		e = e.withHome(regions[0])
	}
	s.catalog = s.catalog.with(name, e)
}

func (w *world) move(through, name, to string) {
	s := w.site(through)
	s.catalog = s.catalog.with(name, s.catalog.entries[name].withHome(to))
}

func (w *world) force(name, to string) {
	s := w.site(to)
	e := s.catalog.entries[name].withHome(to)
	w.counter++
	e.forced, e.voters, e.votersStamp = e.terms[to], s.catalog.voters(), w.counter
	s.catalog = s.catalog.with(name, e)
}

// joinOrRetire changes whether a region votes.
func (w *world) joinOrRetire(through, region string) {
	s := w.site(through)
	s.catalog.members = maps.Clone(s.catalog.members)
	s.catalog.members[region]++
}

// Faults.

// split cuts some regions off from all the others.
func (w *world) split(regions ...string) {
	for _, inside := range regions {
		for _, s := range w.sites {
			if !slices.Contains(regions, s.name) {
				w.cutLink(inside, s.name)
			}
		}
	}
}

func (w *world) cutLink(a, b string) { w.cut[[2]string{a, b}], w.cut[[2]string{b, a}] = true, true }

// putBack restarts a region with an earlier catalog, or with none.
func (w *world) putBack(s *site, earlier catalog) {
	w.kill(s.brokers...)
	s.catalog = earlier
	for _, b := range s.brokers {
		w.start(b)
	}
}

func (w *world) heal() {
	clear(w.cut)
	w.lossRate, w.onSend = 0, nil
	for _, s := range w.sites {
		s.noMetadata, s.unsynced = false, false
		for _, b := range s.brokers {
			b.pausedUntil, b.detached = min(b.pausedUntil, w.now), false
			w.start(b)
		}
	}
}
