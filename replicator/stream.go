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
	// patience is how long a stream waits for a report before it asks for one.
	patience = time.Second
	// A stream that is refused or held up asks again after a pause that doubles between these.
	firstRetry, lastRetry = 50 * time.Millisecond, 2 * time.Second
	// A peer that may lack another origin's entries is asked every pollInterval, and
	// is sent them once its mark has stood still for relayDelay.
	pollInterval, relayDelay = 500 * time.Millisecond, time.Second
)

// stream decides what one log sends to one other region, and when it asks for a report.
//
// The peer's marks are the only truth: the stream sends on from there, and when a
// report shows that something was lost it starts a new session from there again.
// Sending an entry twice is harmless, since the peer drops what it already has.
type stream struct {
	region string
	// peer is false for a region that sends to this one and gets nothing back.
	peer   bool
	theirs standing
	lanes  []*lane

	// heldBack has the region's entries that wait for others. The last of its own came at arrivedAt, from the origin arriving.
	heldBack  []*holdback
	arriving  storage.Origin
	arrivedAt time.Time
	// news says that the region is to be given this log's standing at once.
	news bool

	// serial is that of the last offer. Reports on those up to stale are ignored.
	serial, stale uint64
	// answered is the last offer that the region has given its standing for.
	answered uint64
	// answeredAt is when it last did, and firstAnswerAt when it first did.
	answeredAt, firstAnswerAt time.Time
	// inquiry is an offer that has to be answered, or one after it, and silentSince how long that has taken.
	inquiry     uint64
	silentSince time.Time
	// known says that the peer has reported in this session, or in ending the last.
	known bool
	// node is the peer's owner of the topic, or empty if any node will have to find it.
	node string
	// trouble is the peer's last refusal, and withheld says that it only waits for a subscription to be confirmed.
	trouble  string
	withheld bool
	// diverged says that the peer knows of numbers that this log has not sent. It lasts until the origin is replaced.
	diverged bool

	// askAt is when to ask for a report, if one is expected and has not come.
	askAt     time.Time
	expecting bool
	asked     bool
	waited    time.Duration // between the last two questions
	retry     time.Duration

	// messages and bytes count what has arrived.
	messages, bytes int64
}

func (s *stream) lane(origin storage.Origin) *lane {
	for _, l := range s.lanes {
		if l.origin == origin {
			return l
		}
	}
	return nil
}

// flying returns the bytes that have not been reported on. Those that the peer holds back
// do not count: they would leave no room for what they wait for.
func (s *stream) flying() (size int) {
	for _, l := range s.lanes {
		size += l.sizeAbove(l.taken)
	}
	return size
}

func (s *stream) inFlight() bool {
	return slices.ContainsFunc(s.lanes, func(l *lane) bool { return len(l.flights) > 0 })
}

// nextLane returns a lane that has something to send and room to send it, if there is one.
// It is the one furthest back in the log, so that the peer has little to hold back.
func (s *stream) nextLane() (next *lane) {
	for _, l := range s.lanes {
		if l.canSend() && (next == nil || l.sent.index < next.sent.index) && (l.taken == 0 || l.sizeAbove(0) < streamWindow) {
			next = l
		}
	}
	if next == nil || !s.known || s.diverged || s.flying() >= streamWindow {
		return nil
	}
	return next
}

// inquire has the stream ask until it gets a standing from after now.
func (s *stream) inquire(now time.Time) {
	if !s.inquiring() && s.trouble == "" {
		s.askAt, s.asked, s.expecting = now, false, true
	}
	if s.inquiry = s.serial + 1; s.silentSince.IsZero() {
		s.silentSince = now
	}
}

func (s *stream) inquiring() bool { return s.answered < s.inquiry }

// expectsReport holds even with nothing to send: a peer that was out of sight may have been rebuilt.
// For a peer that is known to be level it does not, so an idle topic costs nothing.
func (s *stream) expectsReport() bool {
	return !s.diverged && (s.inquiring() || slices.ContainsFunc(s.lanes, func(l *lane) bool {
		return !s.known || len(l.flights) > 0 || (l.behind() && !l.canSend())
	}))
}

// shouldAsk reports whether it is time to ask for a report, and takes it that one is asked for.
func (s *stream) shouldAsk(now time.Time) bool {
	was := s.expecting
	if s.expecting = s.expectsReport(); s.expecting && !was && s.known {
		// The origin has only just sent the peer what it sent here.
		s.askAt, s.asked = now.Add(pollInterval), false
	}
	if !s.expecting || now.Before(s.askAt) {
		return false
	}
	if s.asked && s.waited >= patience/2 {
		s.node = "" // it may have died
	}
	// Just after a link comes up, the way back often has not, and the first report is lost.
	if s.waited = min(2*s.waited, patience); !s.asked {
		s.waited = patience / 8
	}
	s.asked, s.askAt = true, now.Add(s.waited)
	if s.silentSince.IsZero() {
		s.silentSince = now
	}
	return true
}

// accepted follows a report that is no refusal, once the lanes have settled on its marks.
func (s *stream) accepted(now time.Time, node string, r *report) {
	lost := !s.known
	for _, l := range s.lanes {
		l.taken = min(r.taken[l.origin], r.sent[l.origin])
		lost = lost || max(l.acked.sequence, l.taken) < r.sent[l.origin]
		if l.behind() && now.Sub(l.behindSince) >= relayDelay {
			l.open = true
		}
	}
	if lost {
		s.restart()
	}
	s.known, s.node, s.trouble = true, node, ""
	switch {
	case s.inquiring():
		s.askAt = now
	case s.inFlight():
		s.askAt = now.Add(patience)
	case slices.ContainsFunc(s.lanes, (*lane).blocked):
		s.askAt = now.Add(s.backOff())
	default:
		s.askAt = now.Add(pollInterval)
	}
}

func (s *stream) backOff() time.Duration {
	s.retry = min(max(2*s.retry, firstRetry), lastRetry)
	return s.retry
}

// pause gives up on what is in flight, and waits a little longer each time before asking again.
func (s *stream) pause(now time.Time, trouble string) {
	s.interrupt(now.Add(s.backOff()))
	s.trouble = trouble
}

// interrupt gives up on what is in flight, and asks where the peer is at the given time.
func (s *stream) interrupt(askAt time.Time) {
	s.restart()
	s.known, s.node, s.asked, s.askAt = false, "", false, askAt
}

func (s *stream) restart() {
	s.stale = s.serial
	for _, l := range s.lanes {
		l.rewind()
	}
}
