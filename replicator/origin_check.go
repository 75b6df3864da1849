package replicator

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// Everything between regions rests on a number never being given out twice: copies, acks, receipts and deletes.
// A log that has been put back from a copy would do that, and it cannot tell this from a restart. So it gives out
// no further number of its origin until every peer has said that it knows of none beyond the log's mark. If one
// does, or cannot be asked in time, the log starts a new origin, and the peers refill the old one.

const (
	// originWait bounds how long a producer waits for the peers to answer, and for what they have to give back.
	originWait = 5 * time.Second
	// linkWait is how long after a node's start a link that is down is expected to come up.
	linkWait = 3 * time.Second
)

// verdict is what an exchange wants stored about its log's origin. It decides nothing more until originStored.
type verdict int

const (
	undecided verdict = iota
	confirmOrigin
	extendUnchecked
	replaceOrigin
	noteReused
)

// originCheck is the part of an exchange that decides whether the log may go on under its origin.
type originCheck struct {
	storage.OriginState
	own storage.OwnOrigins
	// safe is the mark up to which the origin's numbers are the same in every region.
	safe uint64
	// elsewhere is the highest number of the origin that another region knows of and this log has not sent, or zero.
	elsewhere uint64

	// sharedWith has the regions that may have been sent entries of the origin. leftOut says that one of them
	// is no peer any more, and so is not asked.
	sharedWith []string
	leftOut    bool

	// linksDue is when the links should be up.
	linksDue time.Time
	// keepsOrder says that every node which may pass on this log's entries keeps the order of its origins.
	keepsOrder func() bool
	// acked has the highest number of each origin that another region's acks have named.
	acked func() storage.Marks

	// wantedAt is when a producer first waited, and ready says that none has to any more.
	wantedAt time.Time
	ready    bool
	// storing says that a verdict is out, and retryAt is when one that could not be stored may be given again.
	storing  bool
	retryAt  time.Time
	replaced bool
}

// readOrigin takes the origin from the log, at the start and after each verdict.
func (x *exchange) readOrigin(now time.Time) {
	c := &x.origin
	c.OriginState, c.own = x.log.OriginState(), x.log.Own()
	if c.own.Present() == x.self {
		return
	}
	c.replaced, x.self = x.self != storage.Origin{}, c.own.Present()
	if c.safe, c.elsewhere = x.log.Mark(x.self), 0; c.Unchecked != nil {
		c.safe = *c.Unchecked
	}
	c.sharedWith = x.log.Holding(x.self)
	for _, s := range x.streams {
		// The peer refills the origin that has ended once it hears of the new one.
		s.interrupt(now)
		s.diverged, s.trouble, s.answeredAt = false, "", time.Time{}
		s.inquire(now)
	}
}

func (c *originCheck) setPeers(regions []string) {
	c.leftOut = c.leftOut || slices.ContainsFunc(c.sharedWith, func(region string) bool { return !slices.Contains(regions, region) })
	c.sharedWith = regions
}

// originStored follows a verdict.
func (x *exchange) originStored(now time.Time, err error) {
	x.readOrigin(now)
	if x.origin.storing = false; err != nil {
		x.origin.retryAt = now.Add(lastRetry)
	}
}

// wantOrigin says that a producer waits.
func (x *exchange) wantOrigin(now time.Time) {
	if x.origin.wantedAt.IsZero() {
		x.origin.wantedAt = now
	}
}

// overtaken reports whether a standing shows numbers of the origin that this log has not sent.
func (x *exchange) overtaken(st *standing) bool {
	c, sent := &x.origin, x.log.Mark(x.self)
	// Acks may leave before their entries, so they show only what is beyond the mark.
	if acked := st.acked[x.self]; acked > sent {
		c.elsewhere = max(c.elsewhere, acked)
	}
	if c.Unchecked != nil {
		sent = c.safe
	}
	if theirs := st.marks[x.self]; theirs > sent {
		c.elsewhere = max(c.elsewhere, theirs)
	}
	return c.elsewhere > 0
}

// ackedAhead returns the numbers of a region's origins that acks have named and whose entries have not come.
func (x *exchange) ackedAhead(region string, marks storage.Marks) (ahead storage.Marks) {
	for origin, number := range x.origin.acked() {
		if origin.Region == region && number > marks[origin] {
			ahead = highest(ahead, storage.Marks{origin: number})
		}
	}
	return ahead
}

func (x *exchange) reviewOrigin(now time.Time, up func(region string) bool, a *actions) {
	c := &x.origin
	if c.storing {
		return
	}
	if now.Before(c.retryAt) {
		a.wakeAt(c.retryAt)
		return
	}
	if acked := c.acked()[x.self]; acked > c.safe && acked > x.log.Mark(x.self) {
		c.elsewhere = max(c.elsewhere, acked)
	}
	a.verdict = x.judgeOrigin(now, up, a)
	if c.storing = a.verdict != undecided; c.storing || c.ready || !c.Confirmed {
		return
	}
	// What was written after the copy comes before what is written now, if it can be had soon.
	deadline := c.wantedAt.Add(originWait)
	refilling := c.replaced && slices.ContainsFunc(x.streams, func(s *stream) bool {
		return up(s.region) && s.peer && (s.answeredAt.IsZero() || x.lacksOwn(s))
	})
	if c.ready = !refilling || (!c.wantedAt.IsZero() && !now.Before(deadline)); !c.ready && !c.wantedAt.IsZero() {
		a.wakeAt(deadline)
	}
}

// lacksOwn reports whether a peer has entries that were written in this region, and that this log has not.
func (x *exchange) lacksOwn(s *stream) bool {
	for origin, mark := range s.theirs.marks {
		if origin.Region == x.self.Region && mark > x.log.Mark(origin) {
			return true
		}
	}
	return false
}

func (x *exchange) judgeOrigin(now time.Time, up func(region string) bool, a *actions) verdict {
	c := &x.origin
	switch {
	case c.Reused.Pending():
		return replaceOrigin
	case c.elsewhere > 0 && (c.Confirmed || c.Unchecked != nil):
		return noteReused
	case c.elsewhere > 0:
		return replaceOrigin
	case c.Confirmed && c.Unchecked == nil:
		return undecided
	case !c.Confirmed && c.wantedAt.IsZero() && len(x.log.Marks()) == 0:
		return undecided // to ask would make the topic in the peers
	case !c.Confirmed && c.Unchecked == nil && c.leftOut && (c.keepsOrder() || x.peersHoldOwn()):
		return replaceOrigin
	}

	answers := x.askAboutOrigin(now, up)
	switch {
	case answers.given > 0 && answers.missing == 0:
		if !c.Confirmed && c.Unchecked == nil && c.keepsOrder() && slices.ContainsFunc(x.streams, x.lacksOwn) {
			return replaceOrigin // so that what follows the copy is stored after what was lost with it
		}
		return confirmOrigin
	case c.Unchecked != nil && answers.given > 0 && !c.keepsOrder():
		// Version 1 goes unchecked after an ordinary restart, and a peer that is away must not keep the entries from the others.
		if deadline := answers.first.Add(patience); answers.awaited > 0 && now.Before(deadline) {
			a.wakeAt(deadline)
			return undecided
		}
		return confirmOrigin
	case c.Confirmed || c.wantedAt.IsZero():
		return undecided
	}
	if deadline := c.wantedAt.Add(originWait); answers.awaited > 0 && now.Before(deadline) {
		if a.wakeAt(deadline); now.Before(c.linksDue) {
			a.wakeAt(c.linksDue)
		}
		return undecided
	}
	if answers.missing > 0 && c.Unchecked == nil && (c.keepsOrder() || x.peersHoldOwn()) {
		return replaceOrigin
	}
	return extendUnchecked
}

// answers counts the peers by whether they have given their standing since the log was opened.
type answers struct {
	given, missing int
	// awaited are those of the missing that may answer soon, and first is the time of the oldest answer.
	awaited int
	first   time.Time
}

// askAboutOrigin asks the peers that have not answered lately. An old answer is worth nothing: the peer may have
// been passed entries since, by a region that has then lost them.
func (x *exchange) askAboutOrigin(now time.Time, up func(region string) bool) (all answers) {
	var latest time.Time
	for _, s := range x.streams {
		if s.peer && s.answeredAt.After(latest) {
			latest = s.answeredAt
		}
	}
	for _, s := range x.streams {
		switch {
		case !s.peer:
		case !s.answeredAt.IsZero() && latest.Sub(s.answeredAt) < originWait:
			if all.given++; all.first.IsZero() || s.firstAnswerAt.Before(all.first) {
				all.first = s.firstAnswerAt
			}
		default:
			if all.missing++; up(s.region) || now.Before(x.origin.linksDue) {
				all.awaited++
			}
			if !s.inquiring() {
				s.inquire(now)
			}
		}
	}
	return all
}

// peersHoldOwn reports whether every peer is known to hold all that this log has numbered. A new origin
// then has nothing to overtake.
func (x *exchange) peersHoldOwn() bool {
	own := x.origin.own
	all := own.Held(x.log.Marks())
	return !slices.ContainsFunc(x.streams, func(s *stream) bool { return s.peer && own.Held(s.theirs.marks) < all })
}

// mustWait reports whether an origin's entries may not be sent yet.
func (x *exchange) mustWait(origin storage.Origin) bool {
	c := &x.origin
	return (origin == x.self && (c.Unchecked != nil || c.elsewhere > 0)) || (c.Reused.Pending() && origin.Region == x.self.Region)
}

// ownProgress is how far a peer is with the log's own entries, which are counted across its origins.
type ownProgress struct {
	// lane has the first that the peer lacks, or else is that of the present origin.
	*lane
	// held counts those that the peer has, and through those up to the lane's last.
	held, through uint64
}

func (x *exchange) ownProgress(s *stream) (p ownProgress) {
	var before uint64
	for _, o := range x.origin.own {
		if p.lane = s.lane(o.Origin); p.lane == nil {
			p.lane = &lane{origin: o.Origin}
		}
		if p.held, p.through = before+p.acked.sequence, before+min(p.mark, o.Last); p.acked.sequence < o.Last {
			break
		}
		before += o.Last
	}
	return p
}
