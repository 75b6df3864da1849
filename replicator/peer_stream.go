package replicator

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

const (
	// streamWindow bounds what one topic has on its way to one peer: 360 MB/s at 80 ms.
	// It is below peerWindow, so that a topic which gets no answer does not stop the others.
	streamWindow = 28 << 20
	// responseTimeout is how long a stream waits for a report before it asks for one.
	responseTimeout = time.Second
	// A stream that is refused or held up asks again after a pause that doubles between these.
	minRetryDelay, maxRetryDelay = 50 * time.Millisecond, 2 * time.Second
	// A peer that may lack another origin's entries is asked every pollInterval, and
	// is sent them once its mark has stood still for relayDelay.
	pollInterval, relayDelay = 500 * time.Millisecond, time.Second
)

// peerStream decides what one log sends to one other region, and when it asks for a report.
//
// The peer's marks are the only truth: the stream sends on from there, and when a
// report shows that something was lost it starts a new session from there again.
// Sending an entry twice is harmless, since the peer drops what it already has.
type peerStream struct {
	region string
	// isPeer is false for a region that sends to this one and gets nothing back.
	isPeer        bool
	remote        logState
	originStreams []*originStream

	// heldBack has the region's entries that wait for others. The last of its own came at arrivedAt, from the origin arriving.
	heldBack  []*holdbackQueue
	arriving  storage.Origin
	arrivedAt time.Time
	// stateChanged says that the region is to be given this log's standing at once.
	stateChanged bool

	// serial is that of the last offer. Reports on those up to stale are ignored.
	serial, staleSerial uint64
	// answeredSerial is the last offer that the region has given its standing for.
	answeredSerial uint64
	// answeredAt is when it last did, and firstAnswerAt when it first did.
	answeredAt, firstAnswerAt time.Time
	// probeSerial is an offer that has to be answered, or one after it, and silentSince how long that has taken.
	probeSerial uint64
	silentSince time.Time
	// marksKnown says that the peer has reported in this session, or in ending the last.
	marksKnown bool
	// node is the peer's owner of the topic, or empty if any node will have to find it.
	node string
	// refusal is the peer's last refusal, and withheld says that it only waits for a subscription to be confirmed.
	refusal      string
	remotePaused bool
	// diverged says that the peer knows of numbers that this log has not sent. It lasts until the origin is replaced.
	diverged bool

	// probeAt is when to ask for a report, if one is expected and has not come.
	probeAt          time.Time
	awaitingResponse bool
	probed           bool
	probeInterval    time.Duration // between the last two questions
	retryDelay       time.Duration

	// messages and bytes count what has arrived.
	messages, bytes int64
}

func (s *peerStream) originStream(origin storage.Origin) *originStream {
	for _, l := range s.originStreams {
		if l.origin == origin {
			return l
		}
	}
	return nil
}

// inflightBytes returns the bytes that have not been reported on. Those that the peer holds back
// do not count: they would leave no room for what they wait for.
func (s *peerStream) inflightBytes() (size int) {
	for _, l := range s.originStreams {
		size += l.inflightBytesAbove(l.received)
	}
	return size
}

func (s *peerStream) hasInflight() bool {
	return slices.ContainsFunc(s.originStreams, func(l *originStream) bool { return len(l.inflight) > 0 })
}

// nextOriginStream returns a lane that has something to send and room to send it, if there is one.
// It is the one furthest back in the log, so that the peer has little to hold back.
func (s *peerStream) nextOriginStream() (next *originStream) {
	for _, l := range s.originStreams {
		if l.canSend() && (next == nil || l.sent.index < next.sent.index) && (l.received == 0 || l.inflightBytesAbove(0) < streamWindow) {
			next = l
		}
	}
	if next == nil || !s.marksKnown || s.diverged || s.inflightBytes() >= streamWindow {
		return nil
	}
	return next
}

// requestProbe has the stream ask until it gets a standing from after now.
func (s *peerStream) requestProbe(now time.Time) {
	if !s.probing() && s.refusal == "" {
		s.probeAt, s.probed, s.awaitingResponse = now, false, true
	}
	s.probeSerial = s.serial + 1
	if s.silentSince.IsZero() {
		s.silentSince = now
	}
}

func (s *peerStream) probing() bool { return s.answeredSerial < s.probeSerial }

// needsResponse holds even with nothing to send: a peer that was out of sight may have been rebuilt.
// For a peer that is known to be level it does not, so an idle topic costs nothing.
func (s *peerStream) needsResponse() bool {
	return !s.diverged && (s.probing() || slices.ContainsFunc(s.originStreams, func(l *originStream) bool {
		return !s.marksKnown || len(l.inflight) > 0 || (l.behind() && !l.canSend())
	}))
}

// shouldProbe reports whether it is time to ask for a report, and takes it that one is asked for.
func (s *peerStream) shouldProbe(now time.Time) bool {
	was := s.awaitingResponse
	s.awaitingResponse = s.needsResponse()
	if s.awaitingResponse && !was && s.marksKnown {
		// The origin has only just sent the peer what it sent here.
		s.probeAt, s.probed = now.Add(pollInterval), false
	}
	if !s.awaitingResponse || now.Before(s.probeAt) {
		return false
	}
	if s.probed && s.probeInterval >= responseTimeout/2 {
		s.node = "" // it may have died
	}
	// Just after a link comes up, the way back often has not, and the first report is lost.
	s.probeInterval = min(2*s.probeInterval, responseTimeout)
	if !s.probed {
		s.probeInterval = responseTimeout / 8
	}
	s.probed, s.probeAt = true, now.Add(s.probeInterval)
	if s.silentSince.IsZero() {
		s.silentSince = now
	}
	return true
}

// accepted follows a report that is no refusal, once the lanes have settled on its marks.
func (s *peerStream) accepted(now time.Time, node string, r *appendResponse) {
	lost := !s.marksKnown
	for _, l := range s.originStreams {
		l.received = min(r.received[l.origin], r.sent[l.origin])
		lost = lost || max(l.acked.sequence, l.received) < r.sent[l.origin]
		if l.behind() && now.Sub(l.behindSince) >= relayDelay {
			l.open = true
		}
	}
	if lost {
		s.rewind()
	}
	s.marksKnown, s.node, s.refusal = true, node, ""
	switch {
	case s.probing():
		s.probeAt = now
	case s.hasInflight():
		s.probeAt = now.Add(responseTimeout)
	case slices.ContainsFunc(s.originStreams, (*originStream).blocked):
		s.probeAt = now.Add(s.backOff())
	default:
		s.probeAt = now.Add(pollInterval)
	}
}

func (s *peerStream) backOff() time.Duration {
	s.retryDelay = min(max(2*s.retryDelay, minRetryDelay), maxRetryDelay)
	return s.retryDelay
}

// retryLater gives up on what is in flight, and waits a little longer each time before asking again.
func (s *peerStream) retryLater(now time.Time, trouble string) {
	s.interrupt(now.Add(s.backOff()))
	s.refusal = trouble
}

// interrupt gives up on what is in flight, and asks where the peer is at the given time.
func (s *peerStream) interrupt(askAt time.Time) {
	s.rewind()
	s.marksKnown, s.node, s.probed, s.probeAt = false, "", false, askAt
}

func (s *peerStream) rewind() {
	s.staleSerial = s.serial
	for _, l := range s.originStreams {
		l.rewind()
	}
}
