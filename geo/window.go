package geo

import (
	"cmp"
	"math"
	"time"
)

const (
	// Rates are in bytes a second.
	minRate, initialRate = 8 << 10, 32 << 10
	maxWindow            = 32 << 20

	// targetDelay is how long bytes are meant to queue on their way to the other region, in all buffers together.
	// A queue below noDelay may be mere noise.
	targetDelay, noDelay = 100 * time.Millisecond, 20 * time.Millisecond
	// Each halving of a broker's rate below fastRate lets it queue for fairnessDelay longer. So the slowest of several
	// gains on the others, until their parts of the link are about equal.
	fairnessDelay, fastRate = 8 * time.Millisecond, 64 << 20
	// A message waits for a processor several times at each end.
	stallsOnTheWay, maxStalls = 2, 500 * time.Millisecond
	// burstTime is how much of its rate a sender may save up, since timers are coarse.
	burstTime = 10 * time.Millisecond
	// A rate that is not used falls to what is within about idleDecay, since others may take its part of the link.
	idleDecay = 10 * time.Second
	// starvedAfter is how long a sender yields to a queue that will not shrink.
	starvedAfter = 5 * time.Second
)

// window is one broker's congestion control for a link. It paces the sender at the rate at which bytes are arriving:
// somewhat faster while they queue for less than targetDelay, and slower while they queue for more. So the link is never
// idle, and whatever is sent next, on any connection, waits about that long. Brokers that share a link see the same
// queue, and keep to the target together. What is in flight is bounded too, for when acks stop.
//
// Rate and delay are measured one way, by the receiver's clock, since acks wait behind the other direction's data.
// All other times are on this node's monotonic clock.
type window struct {
	// estimate is the rate at which bytes have lately arrived, and gain how much faster they are to be sent.
	estimate, gain float64
	limit          float64 // the operator's, or zero
	sendAt         time.Duration
	heldUp         bool // of the last transmission

	// flight has what may still be on the link, in order. A link is taken for one queue: once something has crossed it,
	// so has all that was sent earlier, to any node. A node that does not answer therefore holds up no other.
	flight      []transmission
	flightBytes int
	lastSent    time.Duration

	// These are as last measured. arrivedAt is when that transmission arrived, less the shortest time that the way takes.
	roundTrip, queueing, arrivedAt, measuredAt time.Duration
	baseRoundTrip                              time.Duration // the shortest seen, or zero
	// stalls is how much of a delay may be due to busy machines at the two ends, and not to the link.
	stalls time.Duration
	// fullAt is when the link was last seen to have a queue.
	fullAt time.Duration
	// standing is a delay that yielding did not shorten, and peakRate the highest rate since that was found.
	standing, starvedSince time.Duration
	peakRate               float64
}

type transmission struct {
	sentAt time.Duration
	bytes  int
	// ahead is the bytes, its own included, that will have arrived between since and its own arrival.
	ahead int
	since time.Duration
	// heldUp says that more was waiting, so that its rate is the link's and not just the sender's.
	heldUp bool
}

// restart forgets what is in flight and the rate, as for a new connection. The shortest round trip stays, since other
// brokers may be keeping a queue.
func (w *window) restart(now time.Duration) {
	w.estimate, w.gain, w.flight, w.flightBytes = initialRate, 1, nil, 0
	w.fullAt, w.starvedSince = 0, now
}

func (w *window) rate() float64 {
	return min(max(w.estimate*w.gain, minRate), cmp.Or(w.limit, math.MaxFloat64))
}

// bytesIn returns how much is sent in a time.
func (w *window) bytesIn(span time.Duration) int { return int(w.rate() * span.Seconds()) }

// isOpen is false while acks are overdue. The time that it is shut is not made up for, since the link may be the cause.
func (w *window) isOpen() bool {
	open := w.flightBytes < w.size()
	w.heldUp = w.heldUp && open
	return open
}

// size has room for a round trip, and for acks to be late by twice the target at the measured rate.
func (w *window) size() int {
	return min(max(w.bytesIn(w.roundTrip+w.stalls+time.Duration(float64(2*targetDelay)/max(w.gain, 1))), minPacketSize), maxWindow)
}

// pace puts off the next transmission by the time that some bytes take at a rate.
func (w *window) pace(now time.Duration, bytes int, rate float64) {
	saved := burstTime
	if w.heldUp {
		saved = 2*targetDelay + w.stalls // it was to go on at once, and a busy machine has kept it waiting
	}
	w.sendAt = max(w.sendAt, now-saved) + time.Duration(float64(bytes)/rate*float64(time.Second))
}

// send counts a transmission, and returns a time that identifies it.
func (w *window) send(now time.Duration, bytes int, heldUp bool) time.Duration {
	if len(w.flight) == 0 && now > w.sendAt+burstTime {
		w.arrivedAt = max(w.arrivedAt, now+w.queueing-w.roundTrip) // the time that it was idle does not count
	}
	w.pace(now, bytes, w.rate())
	w.heldUp = heldUp
	w.lastSent = max(now, w.lastSent+1)
	w.flightBytes += bytes
	w.flight = append(w.flight, transmission{sentAt: w.lastSent, bytes: bytes, ahead: w.flightBytes, since: w.arrivedAt, heldUp: heldUp})
	return w.lastSent
}

// crossed hears that something which was sent at a time has arrived. It returns the last transmission that this covers.
func (w *window) crossed(sentAt time.Duration) (last transmission) {
	for len(w.flight) > 0 && w.flight[0].sentAt <= sentAt {
		last, w.flight = w.flight[0], w.flight[1:]
		w.flightBytes -= last.bytes
	}
	return last
}

// oneWayBase is the shortest time that the way to one node takes, plus the difference between the two clocks.
type oneWayBase struct {
	known bool
	delay time.Duration
}

// acked sets the rate by what an ack says of one transmission.
func (w *window) acked(a ack, base *oneWayBase) {
	t := w.crossed(a.sentAt)
	if t.sentAt != a.sentAt {
		return
	}
	now, oneWay, lastQueueing := a.heardAt, a.arrivedAt-a.sentAt, w.queueing
	w.roundTrip = max(now-a.sentAt, 1)
	w.baseRoundTrip = min(cmp.Or(w.baseRoundTrip, w.roundTrip), w.roundTrip)
	if !base.known {
		// The way to a new node has the link's queue. If that was not measured lately, only the round trip tells of it.
		if now-w.measuredAt > time.Second {
			w.queueing = w.roundTrip - w.baseRoundTrip
		}
		*base = oneWayBase{known: true, delay: oneWay - w.queueing}
	}
	// The queue is no shorter than nothing, and no longer than what the round trip has gained. That corrects for drift.
	w.queueing = min(max(oneWay-base.delay, 0), w.roundTrip-w.baseRoundTrip)
	base.delay, w.arrivedAt = oneWay-w.queueing, a.sentAt+w.queueing
	w.standing = min(w.standing, w.queueing)
	w.stalls = min(stallsOnTheWay*a.stall, maxStalls)
	hasQueue := w.queueing > w.standing+w.stalls+noDelay
	if hasQueue {
		w.fullAt = now
	}

	measured := float64(t.ahead) / max(w.arrivedAt-t.since, w.baseRoundTrip/2, burstTime).Seconds()
	halvings := max(math.Log2(fastRate/max(w.estimate, minRate)), 0)
	target := max(targetDelay, w.standing+targetDelay/2) + w.stalls + time.Duration(halvings*float64(fairnessDelay))
	// The queue is brought to its target over two round trips. Any faster, and the rate would swing.
	settling, before := 2*w.roundTrip+targetDelay, w.rate()
	w.gain = 1 + float64(target-w.queueing)/float64(settling)
	if w.fullAt == 0 || now-w.fullAt > 2*settling {
		// The link's rate is far from found. To overshoot for a round trip queues three times the target.
		w.gain = min(1+float64(3*targetDelay)/float64(w.roundTrip), 4.5)
	}

	// Samples are smoothed, since a stalled process at either end makes some far too low.
	elapsed := float64(now - w.measuredAt)
	switch {
	case measured > w.estimate && w.queueing < target/2 && lastQueueing < target/2:
		w.estimate = measured
	case measured > w.estimate || w.queueing > target || t.heldUp && hasQueue:
		w.estimate += (measured - w.estimate) * min(elapsed/float64(w.baseRoundTrip+targetDelay), 1)
	case w.estimate > initialRate:
		w.estimate -= (w.estimate - max(measured, initialRate)) * min(elapsed/float64(idleDecay), 1)
	}
	if ahead := w.sendAt - now; ahead > 0 {
		w.sendAt = now + time.Duration(float64(ahead)*before/w.rate())
	}
	w.measuredAt = now
	w.checkStarved(now, t.heldUp && 0.6 < w.gain && w.gain < 1.02)
}

// checkStarved accepts a delay that yielding does not shorten: other traffic keeps a queue, or the route has grown
// longer. Brokers that merely share a slow link must not do so, or they would raise each other's targets in turn.
func (w *window) checkStarved(now time.Duration, hasYielded bool) {
	w.peakRate = max(w.peakRate, w.estimate)
	tooSlow := w.estimate < max(w.peakRate/8, 1.5*minRate)
	if !hasYielded || !tooSlow || w.queueing < max(w.standing, targetDelay)*5/4+w.stalls {
		w.starvedSince = now
	} else if now-w.starvedSince > starvedAfter {
		w.standing, w.peakRate = w.queueing, 0
	}
}
