package replicator

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// logView is what the protocol needs of a log. None of these methods does I/O.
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
	RetentionReport() *storage.RetentionReport
	OriginLists() storage.OriginLists
}

// logParts is the logView of a storage.Log.
type logParts struct {
	*storage.Origins
	*storage.Sequences
	*storage.Replication
	*storage.Trimmer
}

// protocol is the state machine of one log's replication. It decides what the log sends to other regions, and tracks
// what they hold. It does no I/O and reads no clock. After any event, its owner calls step and carries out the actions
// that step returns.
type protocol struct {
	log logView
	// self is the log's current origin. readOrigin sets it.
	self   storage.Origin
	origin originCheck
	// catchUp is nil unless this region has been the only writer.
	catchUp   *catchUp
	localList []string
	streams   []*peerStream
	stalls    []*stall
	lists     originListState
	// announcedRetentionReport is the log's retention report as of the last step.
	announcedRetentionReport *storage.RetentionReport
	// receiving is the queue of a request that is between holdBack and keepHeldBack.
	receiving *holdbackQueue
	// random starts a stream's serials, so that a response to an earlier owner matches nothing.
	random func() uint64
	// paused, unless nil, reports whether a region must for now be sent neither entries nor marks: see pausedPeers.
	paused func(region string) bool
	// onAcked is called for each request with this log's own entries that a peer has acked. Its sequence numbers are
	// counted across all of the log's own origins.
	onAcked func(region string, f inflightRequest)
}

type actions struct {
	// probes are the streams on which to send a request with no entries.
	probes []*peerStream
	// gaps are to be appended to the log.
	gaps []storage.Entry
	// release says that nextRelease has entries to be appended.
	release        bool
	originDecision originDecision
	// lists, unless nil, are to be stored in the log.
	lists storage.OriginLists
	// due is when to step again if nothing happens, or zero for never.
	due time.Time
}

func (a *actions) wakeAt(at time.Time) { a.due = earliest(a.due, at) }

// earliest returns the earlier of two times, the first of which may be unset.
func earliest(soFar, at time.Time) time.Time {
	if soFar.IsZero() || at.Before(soFar) {
		return at
	}
	return soFar
}

// pendingIO tracks work on the log that is done one at a time, and tried again after a pause if it fails.
type pendingIO struct {
	running bool
	retryAt time.Time
}

func (p *pendingIO) mayStart(now time.Time, a *actions) bool {
	if !p.running && now.Before(p.retryAt) {
		a.wakeAt(p.retryAt)
		return false
	}
	return !p.running
}

func (p *pendingIO) finish(now time.Time, err error) {
	p.running = false
	if err != nil {
		p.retryAt = now.Add(maxRetryDelay)
	}
}

func (pr *protocol) stream(region string) *peerStream {
	return find(pr.streams, func(s *peerStream) bool { return s.region == region })
}

// find returns the first item that matches, or nil.
func find[T any](items []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(items, matches); i >= 0 {
		return items[i]
	}
	return nil
}

func (pr *protocol) isPaused(region string) bool { return pr.paused != nil && pr.paused(region) }

// resetSilence keeps a region that is alive, but paused at either end, from counting as unreachable. Otherwise entries
// that only it holds would be skipped.
func (s *peerStream) resetSilence(now time.Time) {
	if !s.silentSince.IsZero() {
		s.silentSince = now
	}
}

func (pr *protocol) ensureStream(region string) *peerStream {
	s := pr.stream(region)
	if s == nil {
		p, serial := pr.log.Peer(region), pr.random()>>16
		s = &peerStream{
			region:      region,
			remote:      logState{incarnation: p.Incarnation, marks: p.Marks, retentionReport: p.RetentionReport},
			serial:      serial,
			staleSerial: serial,
			retry:       tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay, Exact: true},
		}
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

// setLocalList tells the peers at once of a change in this region's local list, since they relay by it.
func (pr *protocol) setLocalList(now time.Time, localList []string) {
	if !slices.Equal(pr.localList, localList) {
		pr.localList = localList
		for _, s := range pr.streams {
			if s.marksKnown {
				s.requestProbe(now)
			}
		}
	}
}

// linkUp has a stream probe its peer. The old link may have lost requests, or the region its disks.
func (pr *protocol) linkUp(now time.Time, region string) {
	if s := pr.stream(region); s != nil {
		s.interrupt(now)
		s.resetSilence(now)
	}
}

func (pr *protocol) step(now time.Time, up func(region string) bool) (a actions) {
	pr.checkOrigin(now, up, &a)
	if len(pr.streams) == 0 {
		pr.stalls = nil
		return a
	}
	pr.announceRetentionReport(now)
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

// syncOriginStreams gives a peer a stream for each origin in the log, and brings each up to the log's mark.
func (pr *protocol) syncOriginStreams(now time.Time, s *peerStream, marks storage.Marks) {
	if len(s.originStreams) < len(marks) {
		for _, origin := range marks.Origins() {
			if s.originStream(origin) == nil {
				at := position{sequence: s.remote.marks.Of(origin)}
				s.originStreams = append(s.originStreams, &originStream{origin: origin, open: pr.origin.own.Last(origin) > 0, acked: at, sent: at})
			}
		}
	}
	for _, ost := range s.originStreams {
		if !ost.behind() {
			ost.behindSince = now
		}
		ost.mark = marks.Of(ost.origin)
		if !pr.log.ShouldReplicate(s.region, ost.origin) {
			ost.mark = 0
		}
		if ost.mark > 0 && !ost.behind() {
			// Keep up with the other origins' entries, so as not to read through them later.
			ost.sent.index = max(ost.sent.index, pr.log.ReadStartAfter(ost.origin, ost.sent.sequence))
			if ost.acked.sequence == ost.sent.sequence {
				ost.acked = ost.sent
			}
		}
		ost.open = ost.open || slices.Contains(s.remote.wants, ost.origin)
		ost.awaitsOrigin = ost.behind() && pr.mustWait(ost.origin)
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
	ost := s.nextOriginStream()
	if ost == nil || pr.isPaused(s.region) {
		return readRequest{}, false
	}
	return readRequest{
		originStream: ost,
		from:         max(ost.sent.index, pr.log.ReadStartAfter(ost.origin, ost.sent.sequence)),
		sent:         ost.sent,
		mark:         ost.mark,
	}, true
}

// requestFromRead turns the result of a readRequest into the append request to send, if there is one.
func (pr *protocol) requestFromRead(now time.Time, s *peerStream, e readRequest, read []storage.Entry) *appendRequest {
	ost := e.originStream
	if !s.marksKnown || pr.isPaused(s.region) || s.originStream(ost.origin) != ost || ost.sent != e.sent || !ost.canSend() {
		return nil
	}
	idle := !s.hasInflight()
	entries := ost.takeEntries(read, e.mark, s.region)
	if len(entries) == 0 && !ost.blocked() {
		return nil
	}
	if idle && !s.probing() {
		s.probeAt, s.awaitingResponse = now.Add(responseTimeout), true
	}
	req := pr.nextRequest(s)
	req.origin = ost.origin
	req.originLocalList = pr.wantedLists()[ost.origin]
	req.entries = entries
	req.dependencies = pr.dependencies(s.region, read, entries)
	return req
}

// nextRequest returns a stream's next request, which must be sent before any later one.
func (pr *protocol) nextRequest(s *peerStream) *appendRequest {
	s.serial++
	req := &appendRequest{frameHeader: frameHeader{serial: s.serial, logState: pr.logStateFor(s.region)}}
	for _, ost := range s.originStreams {
		if len(ost.inflight) > 0 {
			req.sent.Set(ost.origin, ost.sent.sequence)
		}
	}
	return req
}

func (pr *protocol) logStateFor(region string) logState {
	st := logState{incarnation: pr.self.Incarnation, marks: pr.log.Marks(), gapEnds: pr.log.GapEnds(), localList: pr.localList}
	st.acked, st.retentionReport = pr.ackedAhead(region, st.marks), pr.log.RetentionReport()
	st.earlierOrigins, st.lists = pr.earlierOrigins(), pr.wantedLists()
	if s := pr.stream(region); s != nil {
		st.isSender = s.isPeer && !s.diverged
		for _, q := range s.heldBack {
			st.wants = append(st.wants, q.wants...)
		}
		for _, ost := range s.originStreams {
			if home := pr.stream(ost.origin.Region); ost.blocked() {
				ost.unavailable.originExpected = home != nil && home.isPeer
				st.unavailable = append(st.unavailable, ost.unavailable)
			}
		}
	}
	for _, stalled := range pr.stalls {
		st.wants = append(st.wants, stalled.origin)
	}
	return st
}

var errOtherIncarnation = errors.New("it knows another life of the sending region, and is asking which is the present one")

// handleRequest takes the sender's state from a request, and returns why its entries must not be stored, if so.
//
// Incarnations have no order, and a frame from a former one may arrive at any time. So a request cannot change which
// incarnation a region is known by: the current one is whichever answers a probe.
func (pr *protocol) handleRequest(now time.Time, req *appendRequest) error {
	if err := checkAppendRequest(req, pr.self.Region); err != nil {
		return err
	}
	s := pr.ensureStream(req.from.Region)
	if s.remote.incarnation != 0 && s.remote.incarnation != req.incarnation {
		s.requestProbe(now)
		return errOtherIncarnation
	}
	// It may be older than the last response, so it cannot lower a mark either.
	st := req.logState
	st.marks = mergeMarks(st.marks, s.remote.marks)
	st.gapEnds = mergeMarks(st.gapEnds, s.remote.gapEnds)
	st.retentionReport = s.retentionReportAfter(now, st.retentionReport)
	pr.updatePeerState(now, s, st)
	// A sender that was restored from a backup may give out again the sequence numbers above its own marks.
	s.heldBack = slices.DeleteFunc(s.heldBack, func(q *holdbackQueue) bool { return q.last() > req.marks.Of(q.origin) })
	return pr.admitList(req)
}

// mergeMarks changes neither, but may return the first.
func mergeMarks(a, b storage.Marks) storage.Marks {
	merged, copied := a, false
	for origin, mark := range b.All() {
		if had, known := a.Lookup(origin); known && had >= mark {
			continue
		}
		if !copied {
			merged, copied = a.Clone(), true
		}
		merged.Set(origin, mark)
	}
	return merged
}

// checkAppendRequest returns why a request is unfit for a region, if it is.
func checkAppendRequest(req *appendRequest, region string) error {
	if req.from.Region == "" || req.from.Region == region || req.incarnation == 0 || (len(req.entries) > 0 && req.origin.Region == "") {
		return errors.New("the entries do not come from another region")
	}
	for i := range req.entries {
		switch e := &req.entries[i]; {
		case e.Kind > storage.ControlEntry:
			return fmt.Errorf("entry %d is of kind %d, which this binary does not know", e.Sequence, e.Kind)
		case e.Kind == storage.Gap || (e.Kind == storage.Placeholder && meantFor(e, region)):
			return fmt.Errorf("entry %d is meant for this region, but came without its content", e.Sequence)
		}
	}
	return nil
}

func (pr *protocol) handleResponse(now time.Time, region, node string, resp *appendResponse) {
	s := pr.stream(region)
	if s == nil || resp.serial <= max(s.staleSerial, s.answeredSerial) || resp.serial > s.serial {
		return
	}
	s.probed, s.remotePaused = false, resp.paused
	if resp.paused {
		s.resetSilence(now)
	}
	if resp.incarnation != 0 {
		if resp.incarnation != s.remote.incarnation && s.remote.incarnation != 0 {
			s.originStreams, s.marksKnown, s.diverged = nil, false, false
		}
		s.answeredSerial, s.answeredAt, s.silentSince = resp.serial, now, time.Time{}
		s.firstAnswerAt = cmp.Or(s.firstAnswerAt, now)
		if s.probing() {
			s.silentSince = now
		}
		pr.learnLists(region, &resp.logState)
		pr.updatePeerState(now, s, resp.logState)
	}
	switch {
	case s.diverged:
	case resp.refusal != "":
		s.retryLater(now, resp.refusal)
	default:
		s.accepted(now, node, resp)
		if ost := s.originStream(resp.redundant); ost != nil && ost.acked.sequence >= pr.origin.own.Last(ost.origin) {
			ost.open, ost.behindSince = false, now // the peer is getting them elsewhere
		}
	}
}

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
	pr.log.SetPeer(s.region, storage.Peer{
		Incarnation:          st.incarnation,
		Marks:                st.marks,
		LocalReplicationList: st.localList,
		RetentionReport:      st.retentionReport,
	})
	lowered := false
	for _, ost := range s.originStreams {
		mark := st.marks.Of(ost.origin)
		lowered = lowered || mark < ost.acked.sequence
		if mark > ost.acked.sequence {
			s.retry.Reset()
		}
		for _, f := range ost.applyMark(now, mark) {
			s.messages, s.bytes = s.messages+f.messages, s.bytes+int64(f.size)
			if end, own := pr.origin.own.Count(ost.origin, f.end.sequence); own && pr.onAcked != nil {
				f.after, f.end.sequence = end-(f.end.sequence-f.after), end
				pr.onAcked(s.region, f)
			}
		}
	}
	if lowered {
		s.rewind()
	}
}
