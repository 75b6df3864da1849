package replicator

import (
	"cmp"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// Copies, acks, receipts and deletes all rely on no sequence number being given out twice. A log that was restored from
// a backup would do that, and it cannot tell a restore from a restart. So after a start it gives out no number of its
// origin until every peer has said that it knows of none beyond the log's mark. If one does, or cannot be asked in
// time, the log starts a new origin, and the peers send back what it lost of the old one.

const (
	// originWait bounds how long a producer waits for the peers to answer, and for what they have to give back.
	originWait = 5 * time.Second
	// linkWait is how long after a node's start a link that is down is expected to come up.
	linkWait = 3 * time.Second
)

// originDecision is what the protocol wants stored about its log's origin. It makes no other until originStored is
// called.
type originDecision int

const (
	undecided originDecision = iota
	confirmOrigin
	extendUnchecked
	replaceOrigin
	recordReused
)

// originCheck is the part of the protocol that decides whether the log may go on under its origin.
type originCheck struct {
	storage.OriginState
	own storage.OwnOrigins
	// safeMark is the mark up to which the origin's numbers are the same in every region.
	safeMark uint64
	// remoteHighest is the highest number of the origin that another region knows of and this log has not sent, or zero.
	remoteHighest uint64

	// sharedWith has the regions that may have been sent entries of the origin. peerRemoved says that one of them is no
	// longer a peer, and so is not asked.
	sharedWith  []string
	peerRemoved bool

	// linksDue is when the links should be up.
	linksDue time.Time
	// keepsOrder says that every node which may pass on this log's entries keeps the order of its origins.
	keepsOrder func() bool
	// acked has the highest number of each origin that another region's acks have named.
	acked func() storage.Marks

	// wantedAt is when a producer first waited, and ready says that none has to any more.
	wantedAt time.Time
	ready    bool
	// storing says that a decision is being stored, and retryAt is when to decide again after that has failed.
	storing  bool
	retryAt  time.Time
	replaced bool
}

// readOrigin takes the origin from the log, at the start and after each decision.
func (pr *protocol) readOrigin(now time.Time) {
	c := &pr.origin
	c.OriginState, c.own = pr.log.OriginState(), pr.log.Own()
	if c.own.Current() == pr.self {
		return
	}
	c.replaced, pr.self = pr.self != storage.Origin{}, c.own.Current()
	c.safeMark, c.remoteHighest = pr.log.Mark(pr.self), 0
	if c.Unchecked != nil {
		c.safeMark = *c.Unchecked
	}
	c.sharedWith = pr.log.RegionsHolding(pr.self)
	for _, s := range pr.streams {
		// The peer refills the origin that has ended once it hears of the new one.
		s.interrupt(now)
		s.diverged, s.refusal, s.answeredAt = false, "", time.Time{}
		s.requestProbe(now)
	}
}

func (c *originCheck) setPeers(regions []string) {
	c.peerRemoved = c.peerRemoved || slices.ContainsFunc(c.sharedWith, func(region string) bool { return !slices.Contains(regions, region) })
	c.sharedWith = regions
}

// originStored is called once a decision has been stored, or has failed to be.
func (pr *protocol) originStored(now time.Time, err error) {
	pr.readOrigin(now)
	pr.origin.storing = false
	if err != nil {
		pr.origin.retryAt = now.Add(maxRetryDelay)
	}
}

// wantOrigin says that a producer waits.
func (pr *protocol) wantOrigin(now time.Time) { pr.origin.wantedAt = cmp.Or(pr.origin.wantedAt, now) }

// peerIsAhead reports whether a peer's state shows sequence numbers of the current origin that this log has not sent.
func (pr *protocol) peerIsAhead(st *logState) bool {
	c, sent := &pr.origin, pr.log.Mark(pr.self)
	// Acks may leave before their entries, so they show only what is beyond the mark.
	if acked := st.acked[pr.self]; acked > sent {
		c.remoteHighest = max(c.remoteHighest, acked)
	}
	if c.Unchecked != nil {
		sent = c.safeMark
	}
	if theirs := st.marks[pr.self]; theirs > sent {
		c.remoteHighest = max(c.remoteHighest, theirs)
	}
	return c.remoteHighest > 0
}

// ackedAhead returns the numbers of a region's origins that acks have named and whose entries have not come.
func (pr *protocol) ackedAhead(region string, marks storage.Marks) (ahead storage.Marks) {
	for origin, number := range pr.origin.acked() {
		if origin.Region == region && number > marks[origin] {
			raiseMark(&ahead, origin, number)
		}
	}
	return ahead
}

func (pr *protocol) checkOrigin(now time.Time, up func(region string) bool, a *actions) {
	c := &pr.origin
	if c.storing {
		return
	}
	if now.Before(c.retryAt) {
		a.wakeAt(c.retryAt)
		return
	}
	if acked := c.acked()[pr.self]; acked > c.safeMark && acked > pr.log.Mark(pr.self) {
		c.remoteHighest = max(c.remoteHighest, acked)
	}
	a.originDecision = pr.decideOrigin(now, up, a)
	c.storing = a.originDecision != undecided
	if c.storing || c.ready || !c.Confirmed {
		return
	}
	// Entries that were lost in the restore should come before new ones, so producers wait a little for them.
	deadline := c.wantedAt.Add(originWait)
	refilling := c.replaced && slices.ContainsFunc(pr.streams, func(s *peerStream) bool {
		return up(s.region) && s.isPeer && (s.answeredAt.IsZero() || pr.lacksOwnEntries(s))
	})
	c.ready = !refilling || (!c.wantedAt.IsZero() && !now.Before(deadline))
	if !c.ready && !c.wantedAt.IsZero() {
		a.wakeAt(deadline)
	}
}

// lacksOwnEntries reports whether a peer has entries that were written in this region, and that this log has not.
func (pr *protocol) lacksOwnEntries(s *peerStream) bool {
	for origin, mark := range s.remote.marks {
		if origin.Region == pr.self.Region && mark > pr.log.Mark(origin) {
			return true
		}
	}
	return false
}

func (pr *protocol) decideOrigin(now time.Time, up func(region string) bool, a *actions) originDecision {
	c := &pr.origin
	switch {
	case c.Reused.Pending():
		return replaceOrigin
	case c.remoteHighest > 0 && (c.Confirmed || c.Unchecked != nil):
		return recordReused
	case c.remoteHighest > 0:
		return replaceOrigin
	case c.Confirmed && c.Unchecked == nil:
		return undecided
	case !c.Confirmed && c.wantedAt.IsZero() && len(pr.log.Marks()) == 0:
		return undecided // to ask would make the topic in the peers
	case !c.Confirmed && c.Unchecked == nil && c.peerRemoved && (c.keepsOrder() || pr.peersHoldOwnEntries()):
		return replaceOrigin
	}

	answers := pr.probeAboutOrigin(now, up)
	switch {
	case answers.given > 0 && answers.missing == 0:
		if !c.Confirmed && c.Unchecked == nil && c.keepsOrder() && slices.ContainsFunc(pr.streams, pr.lacksOwnEntries) {
			return replaceOrigin // so that new entries are stored after those lost in the restore
		}
		return confirmOrigin
	case c.Unchecked != nil && answers.given > 0 && !c.keepsOrder():
		// Version 1 goes unchecked after an ordinary restart, and a peer that is away must not keep the entries from the others.
		if deadline := answers.first.Add(responseTimeout); answers.awaited > 0 && now.Before(deadline) {
			a.wakeAt(deadline)
			return undecided
		}
		return confirmOrigin
	case c.Confirmed || c.wantedAt.IsZero():
		return undecided
	}
	if deadline := c.wantedAt.Add(originWait); answers.awaited > 0 && now.Before(deadline) {
		a.wakeAt(deadline)
		if now.Before(c.linksDue) {
			a.wakeAt(c.linksDue)
		}
		return undecided
	}
	if answers.missing > 0 && c.Unchecked == nil && (c.keepsOrder() || pr.peersHoldOwnEntries()) {
		return replaceOrigin
	}
	return extendUnchecked
}

// originAnswers counts the peers by whether they have reported their log's state since this log was opened.
type originAnswers struct {
	given, missing int
	// awaited are those of the missing that may answer soon, and first is the time of the oldest answer.
	awaited int
	first   time.Time
}

// probeAboutOrigin asks the peers that have not answered lately. An old answer is worth nothing: the peer may have
// been passed entries since, by a region that has then lost them.
func (pr *protocol) probeAboutOrigin(now time.Time, up func(region string) bool) (all originAnswers) {
	var latest time.Time
	for _, s := range pr.streams {
		if s.isPeer && s.answeredAt.After(latest) {
			latest = s.answeredAt
		}
	}
	for _, s := range pr.streams {
		switch {
		case !s.isPeer:
		case !s.answeredAt.IsZero() && latest.Sub(s.answeredAt) < originWait:
			all.given++
			all.first = earliest(all.first, s.firstAnswerAt)
		default:
			all.missing++
			if up(s.region) || now.Before(pr.origin.linksDue) {
				all.awaited++
			}
			if !s.probing() {
				s.requestProbe(now)
			}
		}
	}
	return all
}

// peersHoldOwnEntries reports whether every peer is known to hold all that this log has numbered. A new origin
// then has nothing to overtake.
func (pr *protocol) peersHoldOwnEntries() bool {
	own := pr.origin.own
	all := own.Held(pr.log.Marks())
	return !slices.ContainsFunc(pr.streams, func(s *peerStream) bool { return s.isPeer && own.Held(s.remote.marks) < all })
}

// mustWait reports whether an origin's entries may not be sent yet.
func (pr *protocol) mustWait(origin storage.Origin) bool {
	c := &pr.origin
	return (origin == pr.self && (c.Unchecked != nil || c.remoteHighest > 0)) || (c.Reused.Pending() && origin.Region == pr.self.Region)
}

// ownProgress is how far a peer is with the log's own entries, which are counted across its origins.
type ownProgress struct {
	// originStream is that of the first entry that the peer lacks, or else of the current origin.
	*originStream
	// held counts the entries that the peer has, and through those up to the end of that origin.
	held, through uint64
}

func (pr *protocol) ownProgress(s *peerStream) (p ownProgress) {
	var before uint64
	for _, o := range pr.origin.own {
		p.originStream = s.originStream(o.Origin)
		if p.originStream == nil {
			p.originStream = &originStream{origin: o.Origin}
		}
		p.held, p.through = before+p.acked.sequence, before+min(p.mark, o.Last)
		if p.acked.sequence < o.Last {
			break
		}
		before += o.Last
	}
	return p
}
