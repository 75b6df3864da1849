package replicator

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// logView is a log as an exchange sees it. None of these does I/O.
type logView interface {
	Own() storage.OwnOrigins
	OriginState() storage.OriginState
	MarksBefore(index int64) storage.Marks
	RegionsHolding(origin storage.Origin) []string
	Mark(origin storage.Origin) uint64
	PendingMark(origin storage.Origin) uint64
	Marks() storage.Marks
	GapEnds() storage.Marks
	ReadStartAfter(origin storage.Origin, mark uint64) int64
	Peer(region string) storage.Peer
	SetPeer(region string, p storage.Peer)
	ShouldReplicate(region string, origin storage.Origin) bool
	Holdings() *storage.Holdings
	OriginLists() storage.OriginLists
}

// protocol decides everything that one log says to other regions, and what it
// believes of them. It does no I/O and reads no clock. After any event, its
// owner calls step and does what that returns.
type protocol struct {
	log logView
	// self is the log's present origin. readOrigin sets it.
	self   storage.Origin
	origin originCheck
	// localList is this region's own replication list for the topic, if it has one.
	localList []string
	streams   []*peerStream
	stalls    []*stall
	lists     originListState
	// announcedHoldings is the log's holdings as of the last step.
	announcedHoldings *storage.Holdings
	// receiving is the queue of an offer that is between holdBack and keepHeldBack.
	receiving *holdbackQueue
	// random starts a stream's serials, so that a report to an earlier owner matches nothing.
	random func() uint64
	// paused, unless nil, says that a region is for now to be sent no entries and told no marks.
	paused func(region string) bool
	// onAcked is told of each flight of this log's own entries that a peer has confirmed,
	// with its numbers counted across the log's origins.
	onAcked func(region string, f inflightRequest)
}

// actions are what an exchange wants done.
type actions struct {
	// probes are the streams on which to send an offer with no entries.
	probes []*peerStream
	// gaps are to be appended to the log.
	gaps []storage.Entry
	// release says that nextRelease has entries to be appended.
	release bool
	// originDecision is to be stored in the log.
	originDecision originDecision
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

func (pr *protocol) stream(region string) *peerStream {
	for _, s := range pr.streams {
		if s.region == region {
			return s
		}
	}
	return nil
}

func (pr *protocol) isPaused(region string) bool { return pr.paused != nil && pr.paused(region) }

// resetSilence keeps a region that is there, but cannot be asked or cannot answer yet, from counting as
// out of reach. What only it holds would be passed over.
func (s *peerStream) resetSilence(now time.Time) {
	if !s.silentSince.IsZero() {
		s.silentSince = now
	}
}

func (pr *protocol) ensureStream(region string) *peerStream {
	s := pr.stream(region)
	if s == nil {
		p, serial := pr.log.Peer(region), pr.random()>>16
		s = &peerStream{region: region, remote: logState{incarnation: p.Incarnation, marks: p.Marks, holdings: p.Holdings}, serial: serial, staleSerial: serial}
		pr.streams = append(pr.streams, s)
	}
	return s
}

func (pr *protocol) setPeers(regions []string) {
	pr.origin.setPeers(regions)
	pr.streams = slices.DeleteFunc(pr.streams, func(s *peerStream) bool { return s.isPeer != slices.Contains(regions, s.region) })
	for _, region := range regions {
		pr.ensureStream(region).isPeer = true
	}
}

// setLocalList tells the peers at once of a change in this region's own list, since they relay by it.
func (pr *protocol) setLocalList(now time.Time, only []string) {
	if !slices.Equal(pr.localList, only) {
		pr.localList = only
		for _, s := range pr.streams {
			if s.marksKnown {
				s.requestProbe(now)
			}
		}
	}
}

// linkUp has a stream ask where it is. The old link may have lost offers, or the region its disks.
func (pr *protocol) linkUp(now time.Time, region string) {
	if s := pr.stream(region); s != nil {
		s.interrupt(now)
		if !s.silentSince.IsZero() {
			s.silentSince = now
		}
	}
}

func (pr *protocol) step(now time.Time, up func(region string) bool) (a actions) {
	pr.checkOrigin(now, up, &a)
	if len(pr.streams) == 0 {
		pr.stalls = nil
		return a
	}
	pr.announceHoldings(now)
	pr.checkLists(now, &a)
	marks := pr.log.Marks()
	pr.streams = slices.DeleteFunc(pr.streams, func(s *peerStream) bool { return !s.isPeer && s.unreachable(now) })
	for _, s := range pr.streams {
		if pr.isPaused(s.region) && up(s.region) {
			s.resetSilence(now)
		}
	}
	pr.checkStalls(now, marks, &a)
	pr.checkHoldbacks(now, up, &a)
	for _, s := range pr.streams {
		if s.isPeer {
			pr.syncOriginStreams(now, s, marks)
		}
		// While the link is down nothing is due: its coming up is an event.
		if !up(s.region) || pr.isPaused(s.region) {
			continue
		}
		if s.shouldProbe(now) || s.stateChanged {
			a.probes, s.stateChanged = append(a.probes, s), false
		}
		if s.awaitingResponse {
			a.wakeAt(s.probeAt)
		}
	}
	return a
}

// syncOriginStreams brings a peer's lanes up to the log's marks.
func (pr *protocol) syncOriginStreams(now time.Time, s *peerStream, marks storage.Marks) {
	if len(s.originStreams) < len(marks) {
		for _, origin := range slices.SortedFunc(maps.Keys(marks), storage.Origin.Compare) {
			if s.originStream(origin) == nil {
				at := position{sequence: s.remote.marks[origin]}
				s.originStreams = append(s.originStreams, &originStream{origin: origin, open: pr.origin.own.Last(origin) > 0, acked: at, sent: at})
			}
		}
	}
	for _, l := range s.originStreams {
		if !l.behind() {
			l.behindSince = now
		}
		l.mark = marks[l.origin]
		if !pr.log.ShouldReplicate(s.region, l.origin) {
			l.mark = 0
		}
		if l.mark > 0 && !l.behind() {
			// Keep up with the other origins' entries, so as not to read through them later.
			l.sent.index = max(l.sent.index, pr.log.ReadStartAfter(l.origin, l.sent.sequence))
			if l.acked.sequence == l.sent.sequence {
				l.acked = l.sent
			}
		}
		l.open = l.open || slices.Contains(s.remote.wants, l.origin)
		l.awaitsOrigin = l.behind() && pr.mustWait(l.origin)
	}
}

// readRequest is a read of the log that a stream is waiting for.
type readRequest struct {
	originStream *originStream
	// from is the index to read from.
	from int64
	// These are as they were before the read.
	sent position
	mark uint64
}

func (pr *protocol) nextRead(s *peerStream) (readRequest, bool) {
	l := s.nextOriginStream()
	if l == nil || pr.isPaused(s.region) {
		return readRequest{}, false
	}
	return readRequest{originStream: l, from: max(l.sent.index, pr.log.ReadStartAfter(l.origin, l.sent.sequence)), sent: l.sent, mark: l.mark}, true
}

// requestFromRead takes what an errand has read, and returns the offer to send, if there is one.
func (pr *protocol) requestFromRead(now time.Time, s *peerStream, e readRequest, read []storage.Entry) *appendRequest {
	l := e.originStream
	if !s.marksKnown || pr.isPaused(s.region) || s.originStream(l.origin) != l || l.sent != e.sent || !l.canSend() {
		return nil
	}
	idle := !s.hasInflight()
	entries := l.takeEntries(read, e.mark, s.region)
	if len(entries) == 0 && !l.blocked() {
		return nil
	}
	if idle && !s.probing() {
		s.probeAt, s.awaitingResponse = now.Add(responseTimeout), true
	}
	o := pr.nextRequest(s)
	o.origin, o.originLocalList, o.entries = l.origin, pr.wantedLists()[l.origin], entries
	o.dependencies = pr.dependencies(s.region, read, entries)
	return o
}

// nextRequest returns a stream's next offer, which must be sent before any later one.
func (pr *protocol) nextRequest(s *peerStream) *appendRequest {
	s.serial++
	o := &appendRequest{frameHeader: frameHeader{serial: s.serial, sent: storage.Marks{}, logState: pr.logStateFor(s.region)}}
	for _, l := range s.originStreams {
		if len(l.inflight) > 0 {
			o.sent[l.origin] = l.sent.sequence
		}
	}
	return o
}

// logStateFor returns what to tell a region.
func (pr *protocol) logStateFor(region string) logState {
	st := logState{incarnation: pr.self.Incarnation, marks: pr.log.Marks(), passed: pr.log.GapEnds(), localList: pr.localList}
	st.acked, st.holdings = pr.ackedAhead(region, st.marks), pr.log.Holdings()
	st.earlierOrigins, st.lists = pr.earlierOrigins(), pr.wantedLists()
	if s := pr.stream(region); s != nil {
		st.isSender = s.isPeer && !s.diverged
		for _, q := range s.heldBack {
			st.wants = append(st.wants, q.wants...)
		}
		for _, l := range s.originStreams {
			if home := pr.stream(l.origin.Region); l.blocked() {
				l.unavailable.originExpected = home != nil && home.isPeer
				st.unavailable = append(st.unavailable, l.unavailable)
			}
		}
	}
	for _, held := range pr.stalls {
		st.wants = append(st.wants, held.origin)
	}
	return st
}

var errOtherIncarnation = errors.New("it knows another life of the sending region, and is asking which is the present one")

// handleRequest takes the standing in an offer, and returns why its entries must not be stored, if so.
//
// Lives have no order, and a frame of a former one may come at any time. So an
// offer cannot change a region's life: the present one is whichever answers.
func (pr *protocol) handleRequest(now time.Time, o *appendRequest) error {
	if err := checkAppendRequest(o, pr.self.Region); err != nil {
		return err
	}
	s := pr.ensureStream(o.from.Region)
	if s.remote.incarnation != 0 && s.remote.incarnation != o.incarnation {
		s.requestProbe(now)
		return errOtherIncarnation
	}
	// It may be older than the last report, so it cannot lower a mark either.
	st := o.logState
	st.marks, st.passed = mergeMarks(st.marks, s.remote.marks), mergeMarks(st.passed, s.remote.passed)
	st.holdings = s.holdingsAfter(now, st.holdings)
	pr.updatePeerState(now, s, st)
	// A sender that has been put back may give out again the numbers that no mark shows it.
	s.heldBack = slices.DeleteFunc(s.heldBack, func(q *holdbackQueue) bool { return q.last() > o.marks[q.origin] })
	return pr.admitList(o)
}

func mergeMarks(a, b storage.Marks) storage.Marks {
	merged := make(storage.Marks, len(a))
	maps.Copy(merged, a)
	for origin, mark := range b {
		merged[origin] = max(merged[origin], mark)
	}
	return merged
}

// checkAppendRequest returns why an offer is unfit for a region, if it is.
func checkAppendRequest(o *appendRequest, region string) error {
	if o.from.Region == "" || o.from.Region == region || o.incarnation == 0 || (len(o.entries) > 0 && o.origin.Region == "") {
		return errors.New("the entries do not come from another region")
	}
	for i := range o.entries {
		switch e := &o.entries[i]; {
		case e.Kind > storage.ControlEntry:
			return fmt.Errorf("entry %d is of kind %d, which this binary does not know", e.Sequence, e.Kind)
		case e.Kind == storage.Gap || (e.Kind == storage.Placeholder && meantFor(e, region)):
			return fmt.Errorf("entry %d is meant for this region, but came without its content", e.Sequence)
		}
	}
	return nil
}

// handleResponse takes a report from a node of another region.
func (pr *protocol) handleResponse(now time.Time, region, node string, r *appendResponse) {
	s := pr.stream(region)
	if s == nil || r.serial <= max(s.staleSerial, s.answeredSerial) || r.serial > s.serial {
		return
	}
	s.probed, s.remotePaused = false, r.paused
	if r.paused {
		s.resetSilence(now)
	}
	if r.incarnation != 0 {
		if r.incarnation != s.remote.incarnation && s.remote.incarnation != 0 {
			s.originStreams, s.marksKnown, s.diverged = nil, false, false
		}
		s.answeredSerial, s.answeredAt, s.silentSince = r.serial, now, time.Time{}
		if s.firstAnswerAt.IsZero() {
			s.firstAnswerAt = now
		}
		if s.probing() {
			s.silentSince = now
		}
		pr.learnLists(region, &r.logState)
		pr.updatePeerState(now, s, r.logState)
	}
	switch {
	case s.diverged:
	case r.refusal != "":
		s.retryLater(now, r.refusal)
	default:
		s.accepted(now, node, r)
		if l := s.originStream(r.redundant); l != nil && l.acked.sequence >= pr.origin.own.Last(l.origin) {
			l.open, l.behindSince = false, now // the peer is getting them elsewhere
		}
	}
}

// updatePeerState replaces what is known of a region.
func (pr *protocol) updatePeerState(now time.Time, s *peerStream, st logState) {
	if s.diverged {
		return
	}
	if pr.peerIsAhead(&st) {
		// Its marks would be taken for those of this log's entries.
		s.interrupt(now)
		s.diverged = true
		s.refusal = "the topic was put back from a copy, and is starting a new origin"
		return
	}
	s.remote = st
	pr.log.SetPeer(s.region, storage.Peer{Incarnation: st.incarnation, Marks: st.marks, LocalReplicationList: st.localList, Holdings: st.holdings})
	lowered := false
	for _, l := range s.originStreams {
		mark := st.marks[l.origin]
		lowered = lowered || mark < l.acked.sequence
		if mark > l.acked.sequence {
			s.retryDelay = 0
		}
		for _, f := range l.applyMark(now, mark) {
			s.messages, s.bytes = s.messages+f.messages, s.bytes+int64(f.size)
			if end, own := pr.origin.own.Count(l.origin, f.end.sequence); own && pr.onAcked != nil {
				f.after, f.end.sequence = end-(f.end.sequence-f.after), end
				pr.onAcked(s.region, f)
			}
		}
	}
	if lowered {
		s.rewind()
	}
}
