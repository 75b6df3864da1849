package replicator

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// world runs one topic's exchanges in several regions, on a clock and a network of its own.
// It stands in for Topic, sender and the log, and uses the real frames.
type world struct {
	random *rand.Rand
	now    time.Time
	agenda []appointment // by time
	sites  []*site
	// members are the regions on the replication list and not retired. Each site hears of a change in its own time.
	members []string
	cut     map[[2]string]bool
	// lossy says that frames are lost and late.
	lossy    bool
	lastPost time.Time
	// extraDelay is added to the way between two regions.
	extraDelay map[[2]string]time.Duration
	// mixed says that the links of the second site have version 1.
	mixed bool
	// independent says that each region has a retention of its own.
	independent bool
	// room is the memory that a site has for entries that it holds back.
	room int

	audit      audit
	flaw       flaw
	passengers []passenger
	failure    error
}

// passenger is a further protocol that rides on the simulation. It sends through world.post,
// draws from world.random, and reports through world.failf.
type passenger interface {
	// act does one random thing in a running site, such as an ack or a seek.
	act(s *site)
	// started follows each start of a site. After a wipe, its log is a new one.
	started(s *site)
	// linkedUp follows the link to a peer coming up.
	linkedUp(s *site, peer string)
	// step follows every event in a running site. Use world.poke to be stepped later.
	step(s *site)
	// copied follows a copy being made of a log's folders.
	copied(from, to *memoryLog)
	// acked returns the highest number of each origin that a log takes for acked.
	acked(l *memoryLog) storage.Marks
	// hold returns the index from which a site must trim nothing.
	hold(s *site) int64
	// verify runs at the end, long after the last fault.
	verify()
}

type appointment struct {
	at time.Time
	do func()
}

func (w *world) failf(format string, args ...any) {
	if w.failure == nil {
		w.failure = fmt.Errorf("at %s: %s", w.now.Format("04:05.000"), fmt.Sprintf(format, args...))
	}
}

func (w *world) after(delay time.Duration, do func()) {
	at := w.now.Add(delay)
	i := sort.Search(len(w.agenda), func(i int) bool { return w.agenda[i].at.After(at) })
	w.agenda = slices.Insert(w.agenda, i, appointment{at, do})
}

// within runs do in a site after a delay, unless it has crashed meanwhile, and then steps it.
func (w *world) within(s *site, delay time.Duration, do func()) {
	pr := s.exchange
	w.after(delay, func() {
		if pr != nil && s.exchange == pr {
			do()
			w.step(s)
		}
	})
}

func (w *world) poke(s *site, delay time.Duration) { w.within(s, delay, func() {}) }

func (w *world) run(span time.Duration) {
	end := w.now.Add(span)
	for events := 0; len(w.agenda) > 0 && !w.agenda[0].at.After(end) && w.failure == nil; events++ {
		next := w.agenda[0]
		w.now, w.agenda = next.at, w.agenda[1:]
		next.do()
		if events > 200_000 {
			w.failf("the regions never stop talking")
		}
	}
	w.now = end
}

func (w *world) upTo(most time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(most)))
}

func (w *world) site(name string) *site {
	return w.sites[slices.IndexFunc(w.sites, func(s *site) bool { return s.name == name })]
}

func pair(a, b string) [2]string { return [2]string{min(a, b), max(a, b)} }

func (w *world) linked(a, b string) bool {
	return !w.cut[pair(a, b)] && w.site(a).running() && w.site(b).running()
}

// post sends a datagram, which may be lost, or overtaken, or outlive its sender by far.
func (w *world) post(from *site, to string, deliver func(to *site)) {
	delay := 40*time.Millisecond + w.extraDelay[pair(from.name, to)]
	if w.lossy {
		switch luck := w.random.IntN(100); {
		case luck < 15:
			return
		case luck < 20:
			delay += w.upTo(20 * time.Second)
		case luck < 50:
			delay += w.upTo(200 * time.Millisecond)
		}
	}
	if s := w.site(to); w.linked(from.name, to) {
		w.after(delay, func() {
			if s.running() && !w.cut[pair(from.name, to)] {
				deliver(s)
				w.step(s)
			}
		})
	}
}

// site is one region's copy of the topic.
type site struct {
	name string
	// only is its own replication list, if it has one.
	only, peers []string
	log         *memoryLog
	exchange    *protocol // nil while it is down
	due         time.Time
	reading     map[*peerStream]bool
	// waiting are the messages that have no receipt yet.
	waiting []unreceipted
	// unsent counts the messages whose producers wait to be let in.
	unsent int
	// backup is a copy of its folders, if it has one, and downUntil is when that has been put back.
	backup    *memoryLog
	downUntil time.Time
}

func (s *site) running() bool { return s.exchange != nil }

// memoryLog stands in for a log's ledgers. The real storage.Sequencer admits its entries, and storage.TrimRules trim it.
type memoryLog struct {
	origin    storage.Origin
	own       storage.OwnOrigins
	state     storage.OriginState
	putBackAt time.Time
	// members is the replication list as it was when the log was copied, until its origin has been decided on.
	members []string
	// entries has all that were ever durable, by index. Those below first are trimmed.
	entries          []storage.Entry
	first, forfeited int64
	// expired is the highest that forfeited has been, which a crash forgets.
	expired       int64
	marks, passed storage.Marks
	// queue is not yet durable.
	queue     []func()
	sequencer storage.Sequencer
	// heard is lost in a crash, but for what has been saved.
	heard, saved storage.Peers
	// The entries below unneeded have been declared so. RetentionReport is nil once that, or what the log lacks, has changed.
	unneeded        int64
	retentionReport *storage.RetentionReport
	independent     bool
	lists           storage.OriginLists
	flaw            *flaw
}

func (l *memoryLog) Mark(origin storage.Origin) uint64 { return l.marks.Of(origin) }
func (l *memoryLog) Marks() storage.Marks              { return l.marks.Clone() }
func (l *memoryLog) GapEnds() storage.Marks            { return l.passed.Clone() }
func (l *memoryLog) Peer(region string) storage.Peer   { return l.heard[region] }
func (l *memoryLog) end() int64                        { return int64(len(l.entries)) }

func (l *memoryLog) ShouldReplicate(region string, origin storage.Origin) bool {
	return l.heard.ShouldReplicate(region, origin) && l.lists.Allow(region, origin) && (!l.flaw.noRelay || origin == l.origin)
}

func (l *memoryLog) SetPeer(region string, p storage.Peer) { l.heard[region] = p }

// ReadStartAfter is as coarse as a log with ledgers of four entries.
func (l *memoryLog) ReadStartAfter(origin storage.Origin, mark uint64) int64 {
	if l.marks.Of(origin) > mark {
		for i := l.first; i < l.end(); i++ {
			if e := &l.entries[i]; e.Origin == origin && e.Sequence > mark {
				return max(i-i%4, l.first, l.forfeited)
			}
		}
	}
	return l.end()
}

// start runs a site, on a new log if it has none.
func (w *world) start(s *site) {
	if s.log != nil {
		// Now and then it is a node that was running all along which takes the log over.
		s.log.state.Confirmed = (s.log.state.Confirmed && w.random.IntN(3) == 0) || w.flaw.trustsOrigin
	} else {
		origin := storage.Origin{Region: s.name, Incarnation: w.random.Uint64() | 1}
		s.log = &memoryLog{origin: origin, marks: storage.Marks{}, passed: storage.Marks{}, saved: storage.Peers{}, flaw: &w.flaw}
		s.log.own, s.log.state.Confirmed = storage.FirstOrigin(origin), true
		w.audit.logs = append(w.audit.logs, s.log)
	}
	l := s.log
	l.independent = w.independent
	l.queue, l.heard, l.forfeited = nil, maps.Clone(l.saved), 0
	l.sequencer = storage.Sequencer{Stored: &l.marks, Pending: l.marks.Clone(), Clock: l.sequencer.Clock}
	s.exchange = &protocol{log: l, localList: s.only, random: w.random.Uint64}
	s.exchange.origin = originCheck{linksDue: w.now.Add(linkWait), keepsOrder: func() bool { return true }, acked: func() (acked storage.Marks) {
		for _, p := range w.passengers {
			if !w.flaw.overlooksAcks {
				acked = p.acked(l)
			}
		}
		return acked
	}}
	s.exchange.readOrigin(w.now)
	if s.unsent > 0 {
		s.exchange.wantOrigin(w.now) // their producers come back
	}
	s.due, s.reading = time.Time{}, map[*peerStream]bool{}
	if l.members != nil {
		s.exchange.setPeers(s.peersAmong(l.members))
	}
	w.learnMembers(s)
	for _, p := range w.passengers {
		p.started(s)
	}
	for _, other := range w.sites {
		w.linkUp(s, other)
	}
	w.step(s)
}

func (w *world) linkUp(a, b *site) {
	if a != b && w.linked(a.name, b.name) {
		w.audit.troubled[pair(a.name, b.name)] = w.now
		for _, p := range w.passengers {
			p.linkedUp(a, b.name)
			p.linkedUp(b, a.name)
		}
		w.within(a, 0, func() { a.exchange.linkUp(w.now, b.name) })
		w.within(b, 0, func() {
			if !w.flaw.noAskingAtLinkUp {
				b.exchange.linkUp(w.now, a.name)
			}
		})
	}
}

// crash stops a site. Some of what it had not confirmed may be recovered.
func (w *world) crash(s *site) {
	s.exchange = nil
	for _, store := range s.log.queue[:w.random.IntN(len(s.log.queue)+1)] {
		store()
	}
	for i := range s.waiting {
		s.waiting[i].Duplicate = true // its producer sends it again
	}
}

func (s *site) peersAmong(members []string) []string {
	return slices.DeleteFunc(slices.Clone(members), func(name string) bool {
		return name == s.name || (s.only != nil && !slices.Contains(s.only, name))
	})
}

func (w *world) learnMembers(s *site) {
	s.peers = s.peersAmong(w.members)
	s.exchange.setPeers(s.peers)
}

func (w *world) step(s *site) {
	pr := s.exchange
	for _, p := range w.passengers {
		p.step(s)
	}
	actions := pr.step(w.now, func(region string) bool { return w.linked(s.name, region) })
	if actions.originDecision != undecided {
		w.store(s, actions.originDecision)
	}
	for ; pr.origin.ready && s.unsent > 0; s.unsent-- {
		w.publish(s)
	}
	if actions.lists != nil {
		w.storeLists(s, actions.lists)
	}
	if actions.release {
		w.within(s, 0, func() { w.appendReleases(s, "") })
	}
	for _, st := range actions.probes {
		w.sendOffer(s, st, pr.nextRequest(st))
	}
	for _, gap := range actions.gaps {
		w.passOver(s, gap)
	}
	for _, st := range pr.streams {
		w.pump(s, st)
	}
	if due := actions.due; !due.IsZero() && (!s.due.After(w.now) || due.Before(s.due)) {
		s.due = due
		w.poke(s, max(due.Sub(w.now), time.Millisecond))
	}
	w.giveReceipts(s)
}

func (w *world) passOver(s *site, gap storage.Entry) {
	w.auditGap(s, gap)
	_ = w.append(s, gap, func() {}) // one that has been overtaken is refused
}

// pump reads for a stream, which takes a moment.
func (w *world) pump(s *site, st *peerStream) {
	if s.reading[st] {
		return
	}
	e, due := s.exchange.nextRead(st)
	s.reading[st] = due
	if !due {
		return
	}
	from := min(max(e.from, s.log.first), s.log.end())
	read := slices.Clone(s.log.entries[from:min(from+1+w.random.Int64N(8), s.log.end())])
	if w.flaw.read != nil {
		for i := range read {
			w.flaw.read(&read[i], st.region)
		}
	}
	w.within(s, w.upTo(3*time.Millisecond), func() {
		s.reading[st] = false
		if s.exchange.stream(st.region) == st {
			if o := s.exchange.requestFromRead(w.now, st, e, read); o != nil {
				w.sendOffer(s, st, o)
			}
		}
	})
}

func (w *world) sendOffer(s *site, st *peerStream, o *appendRequest) {
	o.from.Region, w.lastPost = s.name, w.now
	o.isV2 = !w.mixed || (s.name != "b" && st.region != "b")
	frame := bytes.Join(o.encode(), nil)
	w.post(s, st.region, func(to *site) {
		o, err := decodeAppendRequest(frame)
		if err != nil {
			w.failf("an offer: %v", err)
			return
		}
		w.receive(to, o)
	})
}

func (w *world) receive(s *site, o *appendRequest) {
	pr, life, redundant := s.exchange, o.incarnation, storage.Origin{}
	answer := func(refusal error) {
		r := &appendResponse{frameHeader: frameHeader{isV2: o.isV2, serial: o.serial, sent: o.sent, logState: pr.logStateFor(o.from.Region)}, redundant: redundant}
		r.received = pr.receivedMarks(o, r.marks)
		if refusal != nil {
			r.refusal = refusal.Error()
		}
		if pr.isPaused(o.from.Region) {
			r.logState, r.refusal, r.paused = logState{}, "shut", true
		}
		w.sendReport(s, o.from.Region, r)
	}
	if w.flaw.frame != nil {
		w.flaw.frame(w, s, o.from.Region, &o.logState)
	}
	if w.flaw.offer != nil {
		w.flaw.offer(w, s, o)
	}
	err := pr.handleRequest(w.now, o)
	if w.flaw.storesBeforeList && errors.Is(err, errListUnsaved) {
		err = nil
	}
	if err == nil && w.lossy && w.random.IntN(20) == 0 {
		err = errors.New("it is full")
	}
	if err != nil {
		answer(err)
		return
	}
	w.auditIncarnation(s, o, life)
	if pr.holdBack(w.now, o) {
		redundant = o.origin
	}
	w.appendReleases(s, o.from.Region)
	w.enqueue(s, func() {
		if s.exchange == pr {
			answer(nil)
		}
	})
}

func (w *world) sendReport(s *site, to string, r *appendResponse) {
	if w.flaw.earlyMarks && r.incarnation != 0 {
		r.marks = s.log.sequencer.Pending
	}
	frame := r.encode()
	w.post(s, to, func(to *site) {
		r, err := decodeAppendResponse(frame)
		if err != nil {
			w.failf("a report: %v", err)
			return
		}
		if w.flaw.frame != nil {
			w.flaw.frame(w, to, s.name, &r.logState)
		}
		to.exchange.handleResponse(w.now, s.name, "", r)
	})
}

// append numbers an entry that starts in a site, or admits a copy. stored runs once it is durable.
func (w *world) append(s *site, e storage.Entry, stored func()) error {
	l := s.log
	now, clock := w.now.Add(skews[s.name]), l.sequencer.Clock
	if e.Origin == (storage.Origin{}) {
		e.Time = now.UnixMilli()
		l.sequencer.Number(&e, l.origin, true)
	} else {
		if err := l.sequencer.AdmitCopy(&e, l.origin, now); err != nil && !errors.Is(err, w.flaw.tolerated) {
			return err
		}
		l.sequencer.Pending.Set(e.Origin, e.Sequence) // for a refusal that is tolerated
		if w.flaw.wallClock {
			l.sequencer.Clock = clock
		}
	}
	w.enqueue(s, func() {
		e.Index = l.end()
		w.auditEntry(s, &e)
		l.entries = append(l.entries, e)
		if !e.Local {
			l.marks.Set(e.Origin, e.Sequence)
		}
		if e.Kind == storage.Gap {
			l.passed.Set(e.Origin, e.Sequence)
			l.retentionReport = nil
		}
		stored()
	})
	return nil
}

// enqueue runs store after all that a site's log has taken before.
func (w *world) enqueue(s *site, store func()) {
	l := s.log
	l.queue = append(l.queue, store)
	if len(l.queue) > 1 {
		return
	}
	delay := w.upTo(5 * time.Millisecond)
	if w.lossy && w.random.IntN(10) == 0 {
		delay = w.upTo(2 * time.Second)
	}
	w.within(s, delay, func() {
		queue := l.queue
		l.queue = nil
		for _, store := range queue {
			store()
		}
	})
}
