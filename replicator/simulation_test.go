package replicator

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/storage"
)

var (
	schedules = flag.Uint64("schedules", 50, "how many schedules the simulation runs")
	firstSeed = flag.Uint64("schedule", 0, "the first of them")
)

func newWorld(random *rand.Rand, f flaw, regions []string) *world {
	w := &world{random: random, now: time.Unix(3600, 0), cut: map[[2]string]bool{}, flaw: f, members: regions, room: streamWindow}
	w.audit = audit{
		published: map[storage.Origin][]storage.Entry{}, storedAt: map[holding]time.Time{}, troubled: map[[2]string]time.Time{},
		earlier: map[storage.Origin]storage.OwnOrigins{}, writerHeld: map[number]storage.Marks{}, excused: map[overtaking]bool{},
		lists: map[storage.Origin][]string{}, hadList: map[string][]string{}, trimmedAmong: map[holding][]string{},
	}
	for _, name := range regions {
		w.sites = append(w.sites, &site{name: name})
	}
	return w
}

// simulate runs one seed: faults for a minute or two, and then none.
func simulate(seed uint64, f flaw, passengers ...func(*world) passenger) *world {
	w := newWorld(rand.New(rand.NewPCG(seed, 0)), f, []string{"a", "b", "c", "d"}[:3+seed%2])
	w.audit.remoteAcks, w.mixed = w.random.IntN(3), seed%11 == 10
	w.independent = seed%4 >= 2
	if seed%5 == 4 {
		w.room = 0
	}
	if w.random.IntN(3) == 0 {
		w.members = w.members[:len(w.members)-1] // it joins late
	}
	if w.random.IntN(6) == 0 {
		w.sites[0].only = []string{"a", "b", "d"}
		w.audit.hadList["a"] = w.sites[0].only
	}
	for _, board := range passengers {
		w.passengers = append(w.passengers, board(w))
	}
	for _, name := range w.members {
		w.start(w.site(name))
	}
	for range 120 {
		w.happen()
		pause := w.upTo(300 * time.Millisecond)
		if w.random.IntN(15) == 0 {
			pause = w.upTo(2 * unreachableAfter)
		}
		w.run(pause)
		if w.failure != nil {
			return w
		}
	}

	w.setLossy(false)
	w.heal()
	w.run(restoreTime)
	for _, name := range w.members {
		if s := w.site(name); !s.running() {
			w.start(s)
		}
	}
	w.run(5 * time.Minute)
	w.auditEnd()
	for _, p := range w.passengers {
		p.verify()
	}
	return w
}

// happen does one random thing.
func (w *world) happen() {
	s := w.site(w.members[w.random.IntN(len(w.members))])
	luck := w.random.IntN(110)
	if !s.running() {
		if luck < 30 && w.now.After(s.downUntil) {
			w.start(s)
		} else if luck >= 100 && s.log != nil {
			s.backup = w.copyOf(s.log)
		}
		return
	}
	switch l := s.log; {
	case luck >= 105 && s.backup != nil:
		w.putBack(s)
	case luck >= 100:
		s.backup = w.copyOf(l)
	case luck < 45:
		s.unsent += 1 + w.random.IntN(3)
		s.exchange.wantOrigin(w.now)
	case luck < 57:
		w.trim(s, w.random.Int64N(l.end()+1))
	case luck < 62: // a time to live
		l.forfeited = max(l.forfeited, min(w.random.Int64N(l.end()+1), s.exchange.skippableBelow(w.holdersToKeepFor())))
		l.expired = max(l.expired, l.forfeited)
	case luck < 67:
		l.saved = maps.Clone(l.heard)
	case luck < 70:
		w.auditDelete(s)
	case luck < 78:
		w.cut[pair(s.name, w.sites[w.random.IntN(len(w.sites))].name)] = true
	case luck < 82:
		w.heal()
	case luck < 88:
		w.setLossy(!w.lossy)
	case luck < 93:
		w.crash(s)
	case luck < 96: // it is rebuilt from empty disks
		w.crash(s)
		s.log, s.backup, s.waiting, s.only = nil, nil, nil, nil
	case luck < 97 && len(w.members) > 2:
		w.crash(s)
		w.setMembers(slices.DeleteFunc(slices.Clone(w.members), func(name string) bool { return name == s.name }))
	default:
		if late := w.sites[len(w.sites)-1]; late.log == nil && !slices.Contains(w.members, late.name) {
			w.setMembers(append(slices.Clone(w.members), late.name))
		}
	}
	for _, p := range w.passengers {
		if s.running() {
			p.act(s)
		}
	}
	if s.running() {
		w.step(s)
	}
}

func (w *world) holdersToKeepFor() int {
	if w.flaw.expireUnreceipted {
		return 0
	}
	return w.audit.remoteAcks
}

func (w *world) publish(s *site) {
	e := storage.Entry{Count: 1, Data: fmt.Appendf(nil, "%s-%x", s.name, w.random.Uint32())}
	switch w.random.IntN(8) {
	case 0:
		e.Local = true
	case 1, 2, 3:
		for _, other := range w.sites {
			if w.random.IntN(2) == 0 {
				e.ReplicateTo = append(e.ReplicateTo, other.name)
			}
		}
	}
	l := s.log
	claim := PendingReceipt{After: l.own.Held(l.marks), ReplicateTo: e.ReplicateTo}
	_ = w.append(s, e, func() { // a log refuses only copies
		claim.Through = l.own.Held(l.marks)
		if w.audit.remoteAcks > 0 && !e.Local {
			s.waiting = append(s.waiting, unreceipted{claim, l.origin, l.marks.Of(l.origin)})
		}
	})
}

func (w *world) setLossy(lossy bool) { w.lossy, w.audit.lossyAt = lossy, w.now }

func (w *world) heal() {
	was := w.cut
	w.cut = map[[2]string]bool{}
	for i, a := range w.sites {
		for _, b := range w.sites[:i] {
			if was[pair(a.name, b.name)] {
				w.linkUp(a, b)
			}
		}
	}
}

func (w *world) setMembers(members []string) {
	w.members = members
	for _, s := range w.sites {
		w.within(s, w.upTo(time.Second), func() { w.learnMembers(s) })
	}
}

func TestSimulation(t *testing.T) {
	t.Parallel()
	var relayed, gaps, receipts, restores, heldBack int
	for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
		w := simulate(seed, flaw{})
		if w.failure != nil {
			t.Fatalf("-schedule %d: %v", seed, w.failure)
		}
		relayed, gaps, receipts = relayed+w.audit.relayed, gaps+w.audit.gaps, receipts+w.audit.receipts
		restores, heldBack = restores+w.audit.restores, heldBack+w.audit.heldBack
	}
	if *schedules > 20 && (relayed == 0 || gaps == 0 || receipts == 0 || restores == 0 || heldBack == 0) {
		t.Errorf("the schedules had %d relayed offers, %d gaps, %d receipts, %d restores and %d offers held back", relayed, gaps, receipts, restores, heldBack)
	}
}

// flaw takes a rule out. It leaves the code as it is, and changes what goes in and out
// so that a region acts as it would without the rule.
type flaw struct {
	noRelay, keepOnlyOwn, earlyMarks, noAskingAtLinkUp, expireUnreceipted bool
	trustsOrigin, overlooksAcks, wallClock                                bool
	keepsNothingForPeers, declaresAtTrim, storesBeforeList                bool
	// tolerated is a refusal of a copy that the log overlooks.
	tolerated error
	read      func(e *storage.Entry, peer string)
	frame     func(w *world, to *site, from string, st *logState)
	offer     func(w *world, to *site, o *appendRequest)
	claim     func(*PendingReceipt)
	sight     func(*SeenRange)
}

// believeHoles has a region skip some of the unavailable ranges that it is told of, without asking anyone.
func believeHoles(believed func(h unavailableRange, from string) bool) func(*world, *site, *appendRequest) {
	return func(w *world, to *site, o *appendRequest) {
		for _, h := range o.unavailable {
			if believed(h, o.from.Region) && h.origin != to.log.origin {
				w.passOver(to, storage.Entry{Kind: storage.Gap, Origin: h.origin, GapStart: h.after + 1, Sequence: h.through})
			}
		}
	}
}

func dropDependencies(dropped func(*appendRequest, dependency) bool) func(*world, *site, *appendRequest) {
	return func(_ *world, _ *site, o *appendRequest) {
		o.dependencies = slices.DeleteFunc(o.dependencies, func(d dependency) bool { return dropped(o, d) })
	}
}

func TestSimulationFailsWithoutEachRule(t *testing.T) {
	tier.Full(t)
	t.Parallel()
	for _, c := range []struct {
		rule, failure string
		// seed is where the search starts, so that it is short.
		seed uint64
		flaw
	}{
		{"a log drops what it has", "order", 0, flaw{tolerated: storage.ErrDuplicate}},
		{"a log takes only the next number", "order", 3, flaw{tolerated: storage.ErrOutOfOrder}},
		{"a mark is reported once it is durable", "receipt", 53, flaw{earlyMarks: true}},
		{"other origins are relayed", "stall", 6, flaw{noRelay: true}},
		{"other origins are kept for peers", "trim", 3, flaw{keepOnlyOwn: true}},
		{"a peer is asked when its link comes up", "stall", 655, flaw{noAskingAtLinkUp: true}},
		{"content goes only to its audience", "leak", 0, flaw{read: func(e *storage.Entry, _ string) {
			if e.Kind == storage.Message {
				e.ReplicateTo = nil
			}
		}}},
		{"a stub does not satisfy a region that it names", "stub", 1, flaw{read: func(e *storage.Entry, peer string) {
			if e.Kind == storage.Placeholder && meantFor(e, peer) {
				e.ReplicateTo = []string{"elsewhere"}
			}
		}}},
		{"a relay keeps to the origin's own list", "leak", 7, flaw{frame: func(_ *world, _ *site, _ string, st *logState) { st.localList = nil }}},
		{"a list is stored before its entries", "leak", 57, flaw{storesBeforeList: true}},
		{"a list goes with its entries", "leak", 7, flaw{offer: func(_ *world, _ *site, o *appendRequest) { o.originLocalList = nil }, frame: func(_ *world, _ *site, _ string, st *logState) { st.lists = nil }}},
		{"a gap waits for a peer that is away", "absent peer has it", 3, flaw{frame: func(_ *world, _ *site, _ string, st *logState) { st.retentionReport = nil }}},
		{"entries are declared unneeded before the peers have done so", "pinned", 0, flaw{declaresAtTrim: true}},
		{"a gap waits for the origin", "origin has it", 3, flaw{offer: believeHoles(func(unavailableRange, string) bool { return true })}},
		{"a gap waits for peers within reach", "peer has it", 487, flaw{offer: believeHoles(func(h unavailableRange, from string) bool { return h.origin.Region == from })}},
		{"a former life is not heard", "former life", 31, flaw{offer: func(_ *world, to *site, o *appendRequest) {
			if s := to.exchange.stream(o.from.Region); s != nil && s.remote.incarnation != 0 {
				o.incarnation = s.remote.incarnation
			}
		}}},
		{"a report may lower a mark", "stall", 3, flaw{frame: func(_ *world, to *site, from string, st *logState) {
			st.marks = mergeMarks(st.marks, to.log.heard[from].Marks)
		}}},
		{"a stub is no remote ack", "receipt", 1, flaw{claim: func(c *PendingReceipt) { c.ReplicateTo = nil }}},
		{"a gap is no remote ack", "receipt", 265, flaw{frame: func(_ *world, _ *site, _ string, st *logState) { st.gapEnds = st.gapEnds[:0] }}},
		{"what has no receipt does not expire", "receipt", 390, flaw{expireUnreceipted: true}},
		{"an origin goes on only once the peers have confirmed it", "reuse", 0, flaw{trustsOrigin: true}},
		{"a region's earlier origins are stored first", "overtaking", 2, flaw{offer: dropDependencies(func(o *appendRequest, d dependency) bool {
			return d.origin.Region == o.origin.Region
		})}},
		{"an entry waits for what its writer held", "causal", 0, flaw{offer: dropDependencies(func(o *appendRequest, d dependency) bool {
			return d.origin.Region != o.origin.Region
		})}},
		{"each entry of an offer has its own dependencies", "causal", 15, flaw{offer: dropDependencies(func(o *appendRequest, d dependency) bool {
			return d.from > o.entries[0].Sequence
		})}},
		{"what a peer is not owed is no dependency", "stall", 4, flaw{offer: func(w *world, _ *site, o *appendRequest) {
			for origin, mark := range o.marks.All() {
				if len(o.entries) > 0 && origin.Region != o.origin.Region && w.audit.lists[origin] != nil {
					o.dependencies = slices.Insert(o.dependencies, 0, dependency{from: o.entries[0].Sequence, origin: origin, mark: min(mark, 1)})
				}
			}
		}}},
		{"ranks part senders that wait for each other", "stall", 414, flaw{offer: func(_ *world, to *site, o *appendRequest) {
			for _, s := range to.exchange.streams {
				s.heldBack = slices.DeleteFunc(s.heldBack, func(q *holdbackQueue) bool { return len(o.entries) > 0 && q.origin != o.origin })
			}
		}}},
		{"a stamp is above those that the log holds", "rank", 0, flaw{wallClock: true}},
		{"a delete has not seen what it passed over", "delete", 0, flaw{sight: func(s *SeenRange) { s.Passed = 0 }}},
		{"a delete has not seen its stubs", "delete", 0, flaw{sight: func(s *SeenRange) { s.Regions = []string{"a", "b", "c", "d"} }}},
	} {
		t.Run(c.rule, func(t *testing.T) {
			t.Parallel()
			for seed := c.seed; seed < c.seed+1000; seed++ {
				if err := simulate(seed, c.flaw).failure; err != nil && strings.Contains(err.Error(), ": "+c.failure) {
					t.Logf("schedule %d: %v", seed, err)
					return
				}
			}
			t.Error("no schedule shows that the rule is needed")
		})
	}
}
