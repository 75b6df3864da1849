package geo

import (
	"cmp"
	"math"
	"time"
)

const (
	// Rates are in bytes a second.
	minRate, initialRate = 8 << 10, 16 << 10
	maxWindow            = 32 << 20

	// targetDelay is how long bytes are meant to queue on their way to the other region, in all buffers together.
	// A queue below noDelay may be mere noise.
	targetDelay, noDelay = 100 * time.Millisecond, 20 * time.Millisecond
	// Two times that differ by less than sameDelay may be those of one route.
	sameDelay = 5 * time.Millisecond
	// Each halving of a broker's rate below fastRate lets it queue for fairnessDelay longer. So the slowest of several
	// gains on the others, until their parts of the link are about equal.
	fairnessDelay, fastRate = 8 * time.Millisecond, 64 << 20
	// Until a link is found full, the rate grows by up to maxGain each round trip, or by maxLeap if packets cross it fast.
	// A shaper lets a burst through at any speed, so that alone is not to be trusted further.
	maxGain, maxLeap = 4.5, 16
	// A message waits for a processor several times on its way, and only some of those waits can be seen.
	stallsOnTheWay, maxStalls, stallDecay = 3, 1500 * time.Millisecond, 5 * time.Second
	// burstTime is how much of its rate a sender may save up, since timers are coarse.
	burstTime = 10 * time.Millisecond
	// An estimate falls within about idleDecay to the rate that is used, since others may take its part of the link.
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
	// capacity is a rate that the link has shown it can carry. It outlasts idleness, and applies while there is no queue.
	capacity float64
	// stalls is how much of a delay may be due to busy machines at the two ends, and not to the link.
	stalls time.Duration
	// fullAt is when the link was last seen to have a queue.
	fullAt time.Duration
	// standing is a delay that yielding did not shorten, and peakRate the highest rate since that was found.
	standing, starvedSince time.Duration
	peakRate               float64
	former                 formerRate
}

// formerRate is what an earlier connection had found of a link. It is zero once it has been taken up or refuted.
type formerRate struct {
	estimate, capacity float64
	wasFull            bool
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

// restart forgets what is in flight. It puts the rate aside, since a new connection may take another route. The shortest
// round trip stays, since other brokers may be keeping a queue.
func (w *window) restart(now, roundTrip time.Duration) {
	if w.capacity > w.former.capacity {
		w.former = formerRate{estimate: w.estimate, capacity: w.capacity, wasFull: !w.isProbing(w.measuredAt)}
	}
	if (roundTrip - w.baseRoundTrip).Abs() > sameDelay+w.baseRoundTrip/16 {
		w.former = formerRate{}
	}
	w.estimate, w.capacity, w.gain, w.flight, w.flightBytes = initialRate, 0, 1, nil, 0
	w.fullAt, w.starvedSince = 0, now
	w.baseRoundTrip = min(cmp.Or(w.baseRoundTrip, roundTrip), roundTrip)
}

func (w *window) rate() float64 {
	return min(max(w.estimate*w.gain, minRate), cmp.Or(w.limit, math.MaxFloat64))
}

func (w *window) bytesIn(span time.Duration) int { return int(w.rate() * span.Seconds()) }

// isOpen is false while acks are overdue. The time that it is shut is not made up for, since the link may be the cause.
func (w *window) isOpen() bool {
	open := w.flightBytes < w.size()
	w.heldUp = w.heldUp && open
	return open
}

// size has room for a round trip, and for acks to be late by twice the target at the measured rate.
func (w *window) size() int {
	return min(max(w.bytesIn(w.roundTrip+w.stalls+time.Duration(float64(2*targetDelay)/min(max(w.gain, 1), maxGain))), minPacketSize), maxWindow)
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

// path is what is known of the way to one node.
type path struct {
	known bool
	// base is the shortest time that the way takes, plus the difference between the two clocks.
	base time.Duration
	// last is the latest ack, and clumpSentAt when the first of the packets that arrived together with its own was sent.
	last        ack
	clumpSentAt time.Duration
}

// stall returns how long packets were evidently held up by something other than a queue. A full link spaces them out,
// whereas a process that has waited for a processor, or TCP for a lost segment, passes them on all at once.
func (p *path) stall(a ack, spacing time.Duration) time.Duration {
	if a.arrivedAt-p.last.arrivedAt >= min(a.sentAt-p.last.sentAt, spacing)/8 || p.clumpSentAt == 0 {
		p.clumpSentAt = a.sentAt
	}
	p.last = a
	return a.sentAt - p.clumpSentAt
}

// acked sets the rate by what an ack says of one transmission.
func (w *window) acked(a ack, way *path) {
	t := w.crossed(a.sentAt)
	if t.sentAt != a.sentAt {
		return
	}
	now, lastQueueing, before := a.heardAt, w.queueing, w.rate()
	// What a packet adds to the round trip of a ping is at least the time that the link took to carry it.
	carrying := max((now - a.sentAt - w.baseRoundTrip).Abs(), time.Microsecond)
	w.measureDelays(a, way, t.bytes)
	hasQueue := w.queueing > w.standing+w.stalls+noDelay
	if hasQueue {
		w.fullAt = now
	}

	// Over too short a time, a clump of packets would pass for a high rate.
	measured := float64(t.ahead) / max(w.arrivedAt-t.since, w.baseRoundTrip/2, burstTime, min(w.stalls, w.roundTrip)).Seconds()
	halvings := max(math.Log2(fastRate/max(w.estimate, minRate)), 0)
	target := max(targetDelay, w.standing+targetDelay/2) + w.stalls + time.Duration(halvings*float64(fairnessDelay))
	// Samples are smoothed, since a stalled process at either end makes some far too low.
	switch elapsed := float64(now - w.measuredAt); {
	case measured > w.estimate && w.queueing < target/2 && lastQueueing < target/2:
		w.estimate = measured
	case measured > w.estimate || w.queueing > target || t.heldUp && hasQueue:
		w.estimate += (measured - w.estimate) * min(elapsed/float64(w.baseRoundTrip+targetDelay), 1)
		if hasQueue {
			w.capacity = w.estimate
		}
	case w.estimate > initialRate:
		w.estimate -= (w.estimate - max(measured, initialRate)) * min(elapsed/float64(idleDecay), 1)
	}
	w.capacity = max(w.capacity, w.estimate)
	if w.fullAt == 0 {
		leap := maxLeap * float64(t.ahead) / max(w.roundTrip, targetDelay).Seconds()
		w.capacity = max(w.capacity, min(float64(t.bytes)/carrying.Seconds()/2, leap))
	}
	if t.bytes >= minPacketSize/2 {
		w.resume(now, t.bytes, carrying)
	}

	w.gain = w.gainAt(now, target)
	if ahead := w.sendAt - now; ahead > 0 && w.rate() > before {
		w.sendAt = now + time.Duration(float64(ahead)*before/w.rate())
	}
	w.measuredAt = now
	w.checkStarved(now, t.heldUp && 0.6 < w.gain && w.gain < 1.02)
}

// resume goes back to the rate of the last connection if the first large packet of this one has crossed as fast.
func (w *window) resume(now time.Duration, bytes int, carrying time.Duration) {
	f := w.former
	w.former = formerRate{}
	if f.capacity == 0 || float64(bytes) < f.capacity*(carrying*4/5-sameDelay).Seconds() {
		return
	}
	// A packet that took less than sameDelay refutes no rate, though the link may now be a hundred times slower.
	warranted := 1.5 * float64(bytes) / carrying.Seconds()
	w.estimate, w.capacity = max(w.estimate, min(f.estimate, warranted)), max(w.capacity, min(f.capacity, warranted))
	if f.wasFull && f.estimate <= warranted {
		w.fullAt = now
	}
}

// isProbing reports whether the link has had no queue lately.
func (w *window) isProbing(now time.Duration) bool {
	return w.fullAt == 0 || now-w.fullAt > 4*w.roundTrip+2*targetDelay
}

// gainAt returns how much faster than the estimate to send.
func (w *window) gainAt(now, target time.Duration) float64 {
	if w.isProbing(now) {
		// The link's rate is far from found. To overshoot for a round trip queues three times the target.
		// Several brokers may return to their capacity at once, so each risks no more than the target for that.
		probing := min(1+float64(3*targetDelay)/float64(w.roundTrip), maxGain)
		return max(probing, w.capacity/w.estimate*min(float64(targetDelay)/float64(w.baseRoundTrip), 1))
	}
	// The queue is brought to its target over two round trips, in which it counts little itself and stalls count much.
	// Any faster, and the rate would swing.
	settling := 2*w.baseRoundTrip + (w.roundTrip-w.baseRoundTrip)/2 + targetDelay + 3*w.stalls
	return 1 + float64(target-w.queueing)/float64(settling)
}

// measureDelays splits the time that some bytes took into distance, queueing and stalls.
func (w *window) measureDelays(a ack, way *path, bytes int) {
	oneWay, elapsed := a.arrivedAt-a.sentAt, a.heardAt-w.measuredAt
	w.roundTrip = max(a.heardAt-a.sentAt, 1)
	w.baseRoundTrip = min(cmp.Or(w.baseRoundTrip, w.roundTrip), w.roundTrip)
	if !way.known {
		// The way to a new node has the link's queue. If that was not measured lately, only the round trip tells of it.
		if elapsed > time.Second {
			w.queueing = w.roundTrip - w.baseRoundTrip
		}
		*way = path{known: true, base: oneWay - w.queueing}
	}
	// The queue is no shorter than nothing, and no longer than what the round trip has gained. That corrects for drift.
	w.queueing = min(max(oneWay-way.base, 0), w.roundTrip-w.baseRoundTrip)
	way.base, w.arrivedAt = oneWay-w.queueing, a.sentAt+w.queueing
	w.standing = min(w.standing, w.queueing)

	clump := way.stall(a, time.Duration(float64(bytes)/w.estimate*float64(time.Second)))
	w.stalls -= time.Duration(float64(w.stalls) * min(float64(elapsed)/float64(stallDecay), 1))
	w.stalls = min(max(w.stalls, stallsOnTheWay*max(a.stall, clump)), maxStalls)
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
