package replicator

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// history is a log as an exchange sees it. None of these does I/O.
type history interface {
	Own() storage.OwnOrigins
	OriginState() storage.OriginState
	MarksBefore(index int64) storage.Marks
	Holding(origin storage.Origin) []string
	Mark(origin storage.Origin) uint64
	MarkAhead(origin storage.Origin) uint64
	Marks() storage.Marks
	Passed() storage.Marks
	After(origin storage.Origin, mark uint64) int64
	Peer(region string) storage.Peer
	SetPeer(region string, p storage.Peer)
	Owed(region string, origin storage.Origin) bool
	Holdings() *storage.Holdings
	OriginLists() storage.OriginLists
}

// exchange decides everything that one log says to other regions, and what it
// believes of them. It does no I/O and reads no clock. After any event, its
// owner calls step and does what that returns.
type exchange struct {
	log history
	// self is the log's present origin. readOrigin sets it.
	self   storage.Origin
	origin originCheck
	// only is this region's own replication list for the topic, if it has one.
	only    []string
	streams []*stream
	stalls  []*stall
	lists   listKeeper
	// told is the log's holdings as of the last step.
	told *storage.Holdings
	// receiving is the queue of an offer that is between holdBack and keepHeldBack.
	receiving *holdback
	// random starts a stream's serials, so that a report to an earlier owner matches nothing.
	random func() uint64
	// shut, unless nil, says that a region is for now to be sent no entries and told no marks.
	shut func(region string) bool
	// onArrival is told of each flight of this log's own entries that a peer has confirmed,
	// with its numbers counted across the log's origins.
	onArrival func(region string, f flight)
}

// actions are what an exchange wants done.
type actions struct {
	// asks are the streams on which to send an offer with no entries.
	asks []*stream
	// gaps are to be appended to the log.
	gaps []storage.Entry
	// release says that nextRelease has entries to be appended.
	release bool
	// verdict is to be stored in the log.
	verdict verdict
	// lists, unless nil, are to be stored in the log.
	lists storage.OriginLists
	// due is when to step again if nothing happens, or zero for never.
	due time.Time
}

func (a *actions) wakeAt(at time.Time) {
	if a.due.IsZero() || at.Before(a.due) {
		a.due = at
	}
}

func (x *exchange) stream(region string) *stream {
	for _, s := range x.streams {
		if s.region == region {
			return s
		}
	}
	return nil
}

func (x *exchange) isShut(region string) bool { return x.shut != nil && x.shut(region) }

// excuse keeps a region that is there, but cannot be asked or cannot answer yet, from counting as
// out of reach. What only it holds would be passed over.
func (s *stream) excuse(now time.Time) {
	if !s.silentSince.IsZero() {
		s.silentSince = now
	}
}

func (x *exchange) ensureStream(region string) *stream {
	s := x.stream(region)
	if s == nil {
		p, serial := x.log.Peer(region), x.random()>>16
		s = &stream{region: region, theirs: standing{life: p.Life, marks: p.Marks, holdings: p.Holdings}, serial: serial, stale: serial}
		x.streams = append(x.streams, s)
	}
	return s
}

func (x *exchange) setPeers(regions []string) {
	x.origin.setPeers(regions)
	x.streams = slices.DeleteFunc(x.streams, func(s *stream) bool { return s.peer != slices.Contains(regions, s.region) })
	for _, region := range regions {
		x.ensureStream(region).peer = true
	}
}

// setOnly tells the peers at once of a change in this region's own list, since they relay by it.
func (x *exchange) setOnly(now time.Time, only []string) {
	if !slices.Equal(x.only, only) {
		x.only = only
		for _, s := range x.streams {
			if s.known {
				s.inquire(now)
			}
		}
	}
}

// linkUp has a stream ask where it is. The old link may have lost offers, or the region its disks.
func (x *exchange) linkUp(now time.Time, region string) {
	if s := x.stream(region); s != nil {
		if s.interrupt(now); !s.silentSince.IsZero() {
			s.silentSince = now
		}
	}
}

func (x *exchange) step(now time.Time, up func(region string) bool) (a actions) {
	x.reviewOrigin(now, up, &a)
	if len(x.streams) == 0 {
		x.stalls = nil
		return a
	}
	x.tellHoldings(now)
	x.reviewLists(now, &a)
	marks := x.log.Marks()
	x.streams = slices.DeleteFunc(x.streams, func(s *stream) bool { return !s.peer && s.outOfReach(now) })
	for _, s := range x.streams {
		if x.isShut(s.region) && up(s.region) {
			s.excuse(now)
		}
	}
	x.reviewStalls(now, marks, &a)
	x.reviewHoldbacks(now, up, &a)
	for _, s := range x.streams {
		if s.peer {
			x.follow(now, s, marks)
		}
		// While the link is down nothing is due: its coming up is an event.
		if !up(s.region) || x.isShut(s.region) {
			continue
		}
		if s.shouldAsk(now) || s.news {
			a.asks, s.news = append(a.asks, s), false
		}
		if s.expecting {
			a.wakeAt(s.askAt)
		}
	}
	return a
}

// follow brings a peer's lanes up to the log's marks.
func (x *exchange) follow(now time.Time, s *stream, marks storage.Marks) {
	if len(s.lanes) < len(marks) {
		for _, origin := range slices.SortedFunc(maps.Keys(marks), storage.Origin.Compare) {
			if s.lane(origin) == nil {
				at := place{sequence: s.theirs.marks[origin]}
				s.lanes = append(s.lanes, &lane{origin: origin, open: x.origin.own.Last(origin) > 0, acked: at, sent: at})
			}
		}
	}
	for _, l := range s.lanes {
		if !l.behind() {
			l.behindSince = now
		}
		if l.mark = marks[l.origin]; !x.log.Owed(s.region, l.origin) {
			l.mark = 0
		}
		if l.mark > 0 && !l.behind() {
			// Keep up with the other origins' entries, so as not to read through them later.
			l.sent.index = max(l.sent.index, x.log.After(l.origin, l.sent.sequence))
			if l.acked.sequence == l.sent.sequence {
				l.acked = l.sent
			}
		}
		l.open = l.open || slices.Contains(s.theirs.wants, l.origin)
		l.waits = l.behind() && x.mustWait(l.origin)
	}
}

// errand is a read of the log that a stream is waiting for.
type errand struct {
	lane *lane
	// from is the index to read from.
	from int64
	// These are as they were before the read.
	sent place
	mark uint64
}

func (x *exchange) nextErrand(s *stream) (errand, bool) {
	l := s.nextLane()
	if l == nil || x.isShut(s.region) {
		return errand{}, false
	}
	return errand{lane: l, from: max(l.sent.index, x.log.After(l.origin, l.sent.sequence)), sent: l.sent, mark: l.mark}, true
}

// deliver takes what an errand has read, and returns the offer to send, if there is one.
func (x *exchange) deliver(now time.Time, s *stream, e errand, read []storage.Entry) *offer {
	l := e.lane
	if !s.known || x.isShut(s.region) || s.lane(l.origin) != l || l.sent != e.sent || !l.canSend() {
		return nil
	}
	idle := !s.inFlight()
	entries := l.pack(read, e.mark, s.region)
	if len(entries) == 0 && !l.blocked() {
		return nil
	}
	if idle && !s.inquiring() {
		s.askAt, s.expecting = now.Add(patience), true
	}
	o := x.offer(s)
	o.origin, o.originOnly, o.entries = l.origin, x.wantedLists()[l.origin], entries
	o.dependencies = x.dependencies(s.region, read, entries)
	return o
}

// offer returns a stream's next offer, which must be sent before any later one.
func (x *exchange) offer(s *stream) *offer {
	s.serial++
	o := &offer{header: header{serial: s.serial, sent: storage.Marks{}, standing: x.standing(s.region)}}
	for _, l := range s.lanes {
		if len(l.flights) > 0 {
			o.sent[l.origin] = l.sent.sequence
		}
	}
	return o
}

// standing returns what to tell a region.
func (x *exchange) standing(region string) standing {
	st := standing{life: x.self.Life, marks: x.log.Marks(), passed: x.log.Passed(), only: x.only}
	st.acked, st.holdings = x.ackedAhead(region, st.marks), x.log.Holdings()
	st.earlier, st.lists = x.earlierOrigins(), x.wantedLists()
	if s := x.stream(region); s != nil {
		st.sends = s.peer && !s.diverged
		for _, q := range s.heldBack {
			st.wants = append(st.wants, q.wants...)
		}
		for _, l := range s.lanes {
			if home := x.stream(l.origin.Region); l.blocked() {
				l.hole.expected = home != nil && home.peer
				st.holes = append(st.holes, l.hole)
			}
		}
	}
	for _, held := range x.stalls {
		st.wants = append(st.wants, held.origin)
	}
	return st
}

var errOtherLife = errors.New("it knows another life of the sending region, and is asking which is the present one")

// offered takes the standing in an offer, and returns why its entries must not be stored, if so.
//
// Lives have no order, and a frame of a former one may come at any time. So an
// offer cannot change a region's life: the present one is whichever answers.
func (x *exchange) offered(now time.Time, o *offer) error {
	if err := checkOffer(o, x.self.Region); err != nil {
		return err
	}
	s := x.ensureStream(o.from.Region)
	if s.theirs.life != 0 && s.theirs.life != o.life {
		s.inquire(now)
		return errOtherLife
	}
	// It may be older than the last report, so it cannot lower a mark either.
	st := o.standing
	st.marks, st.passed = highest(st.marks, s.theirs.marks), highest(st.passed, s.theirs.passed)
	st.holdings = s.holdingsAfter(now, st.holdings)
	x.believe(now, s, st)
	// A sender that has been put back may give out again the numbers that no mark shows it.
	s.heldBack = slices.DeleteFunc(s.heldBack, func(q *holdback) bool { return q.last() > o.marks[q.origin] })
	return x.admitList(o)
}

func highest(a, b storage.Marks) storage.Marks {
	merged := make(storage.Marks, len(a))
	maps.Copy(merged, a)
	for origin, mark := range b {
		merged[origin] = max(merged[origin], mark)
	}
	return merged
}

// checkOffer returns why an offer is unfit for a region, if it is.
func checkOffer(o *offer, region string) error {
	if o.from.Region == "" || o.from.Region == region || o.life == 0 || (len(o.entries) > 0 && o.origin.Region == "") {
		return errors.New("the entries do not come from another region")
	}
	for i := range o.entries {
		switch e := &o.entries[i]; {
		case e.Kind > storage.Note:
			return fmt.Errorf("entry %d is of kind %d, which this binary does not know", e.Sequence, e.Kind)
		case e.Kind == storage.Gap || (e.Kind == storage.Stub && meantFor(e, region)):
			return fmt.Errorf("entry %d is meant for this region, but came without its content", e.Sequence)
		}
	}
	return nil
}

// heard takes a report from a node of another region.
func (x *exchange) heard(now time.Time, region, node string, r *report) {
	s := x.stream(region)
	if s == nil || r.serial <= max(s.stale, s.answered) || r.serial > s.serial {
		return
	}
	if s.asked, s.withheld = false, r.withheld; r.withheld {
		s.excuse(now)
	}
	if r.life != 0 {
		if r.life != s.theirs.life && s.theirs.life != 0 {
			s.lanes, s.known, s.diverged = nil, false, false
		}
		s.answered, s.answeredAt, s.silentSince = r.serial, now, time.Time{}
		if s.firstAnswerAt.IsZero() {
			s.firstAnswerAt = now
		}
		if s.inquiring() {
			s.silentSince = now
		}
		x.hearList(region, &r.standing)
		x.believe(now, s, r.standing)
	}
	switch {
	case s.diverged:
	case r.refusal != "":
		s.pause(now, r.refusal)
	default:
		s.accepted(now, node, r)
		if l := s.lane(r.redundant); l != nil && l.acked.sequence >= x.origin.own.Last(l.origin) {
			l.open, l.behindSince = false, now // the peer is getting them elsewhere
		}
	}
}

// believe replaces what is known of a region.
func (x *exchange) believe(now time.Time, s *stream, st standing) {
	if s.diverged {
		return
	}
	if x.overtaken(&st) {
		// Its marks would be taken for those of this log's entries.
		s.interrupt(now)
		s.diverged = true
		s.trouble = "the topic was put back from a copy, and is starting a new origin"
		return
	}
	s.theirs = st
	x.log.SetPeer(s.region, storage.Peer{Life: st.life, Marks: st.marks, Only: st.only, Holdings: st.holdings})
	lowered := false
	for _, l := range s.lanes {
		mark := st.marks[l.origin]
		if lowered = lowered || mark < l.acked.sequence; mark > l.acked.sequence {
			s.retry = 0
		}
		for _, f := range l.settle(now, mark) {
			s.messages, s.bytes = s.messages+f.messages, s.bytes+int64(f.size)
			if end, own := x.origin.own.Count(l.origin, f.end.sequence); own && x.onArrival != nil {
				f.after, f.end.sequence = end-(f.end.sequence-f.after), end
				x.onArrival(s.region, f)
			}
		}
	}
	if lowered {
		s.restart()
	}
}
