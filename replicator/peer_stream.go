package replicator

import (
	"cmp"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// streamWindow bounds what one topic has on its way to one peer: 360 MB/s at 80 ms.
	// It is below peerWindow, so that a topic which gets no answer does not stop the others.
	streamWindow = 28 << 20
	// responseTimeout is how long a stream waits for a response before it sends a probe.
	responseTimeout = time.Second
	// A stream that is refused or held up asks again after a pause that doubles between these.
	minRetryDelay, maxRetryDelay = 50 * time.Millisecond, 2 * time.Second
	// A peer that may lack another origin's entries is asked now and then, and
	// is sent them once its mark has stood still for relayDelay.
	minPollInterval, maxPollInterval, relayDelay = 500 * time.Millisecond, 4 * time.Second, time.Second
)

// peerStream decides what one log sends to one other region, and when it sends a probe. It has the job that a
// follower's progress has in Raft, with one originStream for each origin.
//
// The peer's marks are the only truth: the stream sends on from there, and rewinds to there when a response shows that
// something was lost. Sending an entry twice is harmless, since the peer drops what it already has.
type peerStream struct {
	region string
	// isPeer is false for a region that sends to this one and gets nothing back.
	isPeer        bool
	remote        logState
	originStreams []*originStream

	// heldBack has the entries from this region that wait for their dependencies. arrivedAt is when the last entries
	// that it wrote itself came, and arriving is their origin.
	heldBack  []*holdbackQueue
	arriving  storage.Origin
	arrivedAt time.Time
	// stateChanged says that the region is to be sent this log's state at once.
	stateChanged bool

	// serial is that of the last request. Responses to those up to staleSerial are ignored.
	serial, staleSerial uint64
	// answeredSerial is that of the last request which the region answered with its log's state.
	answeredSerial uint64
	// answeredAt is when it last did, and firstAnswerAt when it first did.
	answeredAt, firstAnswerAt time.Time
	// The stream probes until the request with probeSerial, or a later one, is answered. silentSince is when it began
	// to wait for an answer.
	probeSerial uint64
	silentSince time.Time
	// marksKnown says that the peer has responded since the stream was last interrupted. Until then no entries are
	// sent.
	marksKnown bool
	// node is the peer's owner of the topic, or empty if any node will have to find it.
	node string
	// refusal is the peer's last refusal, and remotePaused says that it only waits for a subscription to be confirmed.
	refusal      string
	remotePaused bool
	// diverged says that the peer knows of numbers that this log has not sent. It lasts until the origin is replaced.
	diverged bool

	// probeAt is when to send a probe, if a response is awaited and has not come.
	probeAt          time.Time
	awaitingResponse bool
	probed           bool
	probeInterval    time.Duration // between the last two probes
	probePauses      tasks.Backoff
	pollInterval     time.Duration // unless it is below minPollInterval
	retry            tasks.Backoff

	// messages and bytes count what has arrived.
	messages, bytes int64
}

func (s *peerStream) originStream(origin storage.Origin) *originStream {
	return find(s.originStreams, func(ost *originStream) bool { return ost.origin == origin })
}

// inflightBytes returns the bytes that the peer has not acked. Those that it holds back do not count: they would leave
// no room in the window for what they wait for.
func (s *peerStream) inflightBytes() (size int) {
	for _, ost := range s.originStreams {
		size += ost.inflightBytesAbove(ost.received)
	}
	return size
}

func (s *peerStream) hasInflight() bool {
	return slices.ContainsFunc(s.originStreams, func(ost *originStream) bool { return len(ost.inflight) > 0 })
}

// nextOriginStream returns an origin that has something to send and room to send it, if there is one. It picks the one
// furthest back in the log, so that the peer has little to hold back.
func (s *peerStream) nextOriginStream() (next *originStream) {
	for _, ost := range s.originStreams {
		if ost.canSend() && (next == nil || ost.sent.index < next.sent.index) && (ost.received == 0 || ost.inflightBytesAbove(0) < streamWindow) {
			next = ost
		}
	}
	if next == nil || !s.marksKnown || s.diverged || s.inflightBytes() >= streamWindow {
		return nil
	}
	return next
}

// requestProbe has the stream probe until the peer answers a request that was sent after now.
func (s *peerStream) requestProbe(now time.Time) {
	if !s.probing() && s.refusal == "" {
		s.probeAt, s.probed, s.awaitingResponse = now, false, true
	}
	s.probeSerial = s.serial + 1
	s.silentSince = cmp.Or(s.silentSince, now)
}

func (s *peerStream) probing() bool { return s.answeredSerial < s.probeSerial }

// needsResponse may be true with nothing to send, since a peer that was out of touch may have been rebuilt. It is false
// for a peer that is known to be caught up, so an idle topic costs nothing.
func (s *peerStream) needsResponse() bool {
	return !s.diverged && (s.probing() || slices.ContainsFunc(s.originStreams, func(ost *originStream) bool {
		return !s.marksKnown || len(ost.inflight) > 0 || (ost.behind() && !ost.canSend())
	}))
}

// stillOnLink says that the link is working on some of the last requests. If the peer has answered all before them, it
// is not late, however slow the link is. To ask again would only add to the queue.
func (s *peerStream) stillOnLink(now time.Time, requests int) {
	if s.serial-uint64(requests) > max(s.answeredSerial, s.staleSerial) {
		return
	}
	s.resetSilence(now)
	asksAgain := s.probed || s.marksKnown && !s.probing()
	if asksAgain && !now.Before(s.probeAt) {
		s.probeAt = now.Add(responseTimeout / 2)
	}
}

// shouldProbe reports whether it is time to send a probe. If so, it assumes that the caller sends one.
func (s *peerStream) shouldProbe(now time.Time) bool {
	was := s.awaitingResponse
	s.awaitingResponse = s.needsResponse()
	if s.awaitingResponse && !was && s.marksKnown {
		// The origin has only just sent the peer what it sent here.
		s.probeAt, s.probed = now.Add(max(s.pollInterval, minPollInterval)), false
	}
	if !s.awaitingResponse || now.Before(s.probeAt) {
		return false
	}
	if s.probed && s.probeInterval >= responseTimeout/2 {
		s.node = "" // it may have died
	}
	if !s.probed {
		// Just after a link comes up, the way back often has not, and the first response is lost.
		s.probePauses = tasks.Backoff{Min: responseTimeout / 8, Max: responseTimeout, Exact: true}
	}
	s.probeInterval = s.probePauses.Next()
	s.probed, s.probeAt = true, now.Add(s.probeInterval)
	s.silentSince = cmp.Or(s.silentSince, now)
	return true
}

// accepted takes a response that is no refusal, once its marks have been applied.
func (s *peerStream) accepted(now time.Time, node string, resp *appendResponse) {
	lost := !s.marksKnown
	for _, ost := range s.originStreams {
		ost.received = min(resp.received.Of(ost.origin), resp.sent.Of(ost.origin))
		lost = lost || max(ost.acked.sequence, ost.received) < resp.sent.Of(ost.origin)
		if ost.behind() && now.Sub(ost.behindSince) >= relayDelay {
			ost.open = true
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
		s.probeAt = now.Add(s.retry.Next())
	default:
		s.probeAt = now.Add(max(s.pollInterval, minPollInterval))
	}
}

// retryLater gives up on what is in flight, and waits a little longer each time before asking again.
func (s *peerStream) retryLater(now time.Time, refusal string) {
	s.interrupt(now.Add(s.retry.Next()))
	s.refusal = refusal
}

// interrupt gives up on what is in flight, and asks where the peer is at the given time.
func (s *peerStream) interrupt(probeAt time.Time) {
	s.rewind()
	s.marksKnown, s.node, s.probed, s.probeAt = false, "", false, probeAt
}

func (s *peerStream) rewind() {
	s.staleSerial = s.serial
	for _, ost := range s.originStreams {
		ost.rewind()
	}
}

// originStream is the part of a peerStream that carries one origin's entries.
type originStream struct {
	origin storage.Origin
	// mark is this log's mark for the origin, or zero if the origin is not to be replicated to the peer.
	mark uint64
	// open says that entries are sent as they come, which this log's own always are. Those of another origin are
	// relayed only once the peer asks for them, or has been stuck behind them since behindSince for relayDelay.
	open        bool
	behindSince time.Time
	// awaitsOrigin says that nothing may be sent until the origin is checked, since its sequence numbers may stand for
	// other entries elsewhere.
	awaitsOrigin bool

	// acked is what the peer holds, and sent what it will hold if nothing is lost.
	acked, sent position
	inflight    []inflightRequest
	// received is how far the peer last said it had the entries, counting those that it holds back. It is zero unless
	// that was beyond its mark.
	received uint64
	// unavailable is the last run of sequence numbers that this log was found unable to supply.
	unavailable unavailableRange
}

// position is a sequence number of the origin, and an index of the log at or before the entry that follows it.
type position struct {
	sequence uint64
	index    int64
}

// inflightRequest is an append request that the peer's mark does not cover yet.
type inflightRequest struct {
	// after is the number before its first entry.
	after uint64
	end   position
	size  int
	// tally counts its entries as this log holds them, and messages those that went with their content.
	tally    storage.MessageCount
	messages int64
	// oldest and newest are the times of its first and last entries.
	oldest, newest int64
}

func (f *inflightRequest) age(now time.Time) time.Duration { return now.Sub(time.UnixMilli(f.newest)) }

func (ost *originStream) behind() bool { return ost.acked.sequence < ost.mark }

// blocked says that the peer has to get its next numbers elsewhere, or skip them.
func (ost *originStream) blocked() bool {
	return ost.behind() && !ost.awaitsOrigin && ost.unavailable.blocks(ost.sent.sequence)
}

func (ost *originStream) canSend() bool {
	return ost.open && !ost.awaitsOrigin && ost.sent.sequence < ost.mark && !ost.blocked()
}

// meantFor reports whether a region is to have an entry's content. Its origin's
// region always is, which matters once that has been rebuilt.
func meantFor(e *storage.Entry, region string) bool {
	return e.ReplicateTo == nil || e.Origin.Region == region || slices.Contains(e.ReplicateTo, region)
}

// placeholderOf returns all that a region learns of an entry that is not meant for it.
func placeholderOf(e *storage.Entry) storage.Entry {
	return storage.Entry{
		Index:       e.Index,
		Kind:        storage.Placeholder,
		Origin:      e.Origin,
		Sequence:    e.Sequence,
		Time:        e.Time,
		Stamp:       e.Stamp,
		Seen:        e.Seen,
		ReplicateTo: e.ReplicateTo,
	}
}

// takeEntries takes the entries that were read from sent.index on, and returns those to send to a peer. It stops at the
// first that it cannot supply: one that was trimmed or skipped here, or a placeholder for a message that the peer is to
// have. mark is the log's mark from before the read.
func (ost *originStream) takeEntries(read []storage.Entry, mark uint64, peer string) (entries []storage.Entry) {
	f, lacked := inflightRequest{after: ost.sent.sequence}, ost.sent.sequence
	if len(read) == 0 {
		lacked = mark
	}
	for _, e := range read {
		if e.Origin == ost.origin && e.Sequence > ost.sent.sequence {
			if e.Kind == storage.Gap || (e.Kind == storage.Placeholder && meantFor(&e, peer)) {
				lacked = e.Sequence
			} else if e.Sequence > ost.sent.sequence+1 {
				lacked = e.Sequence - 1
				break
			} else {
				f.tally.Add(&e)
				if !meantFor(&e, peer) {
					e = placeholderOf(&e)
				}
				f.size, f.messages = f.size+entrySize(&e), f.messages+int64(e.Count)
				entries, ost.sent.sequence = append(entries, e), e.Sequence
			}
		}
		ost.sent.index = e.Index + 1
	}
	if lacked > ost.sent.sequence {
		ost.unavailable = unavailableRange{origin: ost.origin, after: ost.sent.sequence, through: lacked}
	}
	if len(entries) > 0 {
		f.end, f.oldest, f.newest = ost.sent, entries[0].Time, entries[len(entries)-1].Time
		ost.inflight = append(ost.inflight, f)
	}
	return entries
}

// applyMark takes the peer's mark, and returns the requests that it acks. If the mark has gone down, the caller must
// rewind the stream.
func (ost *originStream) applyMark(now time.Time, mark uint64) (arrived []inflightRequest) {
	if mark == ost.acked.sequence {
		return nil
	}
	if mark < ost.acked.sequence {
		ost.acked.index = 0 // the peer has lost entries, and the log will have to say where they are
	}
	count := 0
	for ; count < len(ost.inflight) && ost.inflight[count].end.sequence <= mark; count++ {
		ost.acked = ost.inflight[count].end
	}
	arrived, ost.inflight = ost.inflight[:count], ost.inflight[count:]
	ost.acked.sequence, ost.behindSince = mark, now
	if mark > ost.sent.sequence {
		ost.sent.sequence = mark // it has got them elsewhere, or skipped them
		ost.acked = ost.sent
	}
	return arrived
}

func (ost *originStream) rewind() { ost.sent, ost.inflight, ost.received = ost.acked, nil, 0 }

func (ost *originStream) inflightBytesAbove(number uint64) (size int) {
	for i := range ost.inflight {
		if ost.inflight[i].end.sequence > number {
			size += ost.inflight[i].size
		}
	}
	return size
}
