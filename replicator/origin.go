package replicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
	"golang.org/x/sync/errgroup"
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
	linksDue   time.Time
	keepsOrder func() bool
	acked      func() storage.Marks

	// wantedAt is when a producer first waited, and ready says that none has to any more.
	wantedAt  time.Time
	ready     bool
	pendingIO // of a decision
	replaced  bool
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

func (pr *protocol) originStored(now time.Time, err error) {
	pr.readOrigin(now)
	pr.origin.finish(now, err)
}

// wantOrigin says that a producer waits.
func (pr *protocol) wantOrigin(now time.Time) { pr.origin.wantedAt = cmp.Or(pr.origin.wantedAt, now) }

// peerIsAhead reports whether a peer's state shows sequence numbers of the current origin that this log has not sent.
func (pr *protocol) peerIsAhead(st *logState) bool {
	c, sent := &pr.origin, pr.log.Mark(pr.self)
	// Acks may leave before their entries, so they show only what is beyond the mark.
	if acked := st.acked.Of(pr.self); acked > sent {
		c.remoteHighest = max(c.remoteHighest, acked)
	}
	if c.Unchecked != nil {
		sent = c.safeMark
	}
	if theirs := st.marks.Of(pr.self); theirs > sent {
		c.remoteHighest = max(c.remoteHighest, theirs)
	}
	return c.remoteHighest > 0
}

// ackedAhead returns the numbers of a region's origins that acks have named and whose entries have not come.
func (pr *protocol) ackedAhead(region string, marks storage.Marks) (ahead storage.Marks) {
	for origin, number := range pr.origin.acked().All() {
		if origin.Region == region && number > marks.Of(origin) {
			ahead.Raise(origin, number)
		}
	}
	return ahead
}

func (pr *protocol) checkOrigin(now time.Time, up func(region string) bool, a *actions) {
	c := &pr.origin
	if !c.mayStart(now, a) {
		return
	}
	if acked := c.acked().Of(pr.self); acked > c.safeMark && acked > pr.log.Mark(pr.self) {
		c.remoteHighest = max(c.remoteHighest, acked)
	}
	a.originDecision = pr.decideOrigin(now, up, a)
	c.running = a.originDecision != undecided
	if c.running || c.ready || !c.Confirmed {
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
	for origin, mark := range s.remote.marks.All() {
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

func (pr *protocol) mustWait(origin storage.Origin) bool {
	c := &pr.origin
	return (origin == pr.self && (c.Unchecked != nil || c.remoteHighest > 0)) || (c.Reused.Pending() && origin.Region == pr.self.Region)
}

// ownProgress is how far a peer is with the log's own entries, which are counted across its origins.
type ownProgress struct {
	// originStream is a copy of that of the first entry that the peer lacks, or else of the current origin.
	originStream
	// held counts the entries that the peer has, and through those up to the end of that origin.
	held, through uint64
}

func (pr *protocol) ownProgress(s *peerStream) (p ownProgress) {
	var before uint64
	for _, o := range pr.origin.own {
		p.originStream = originStream{origin: o.Origin}
		if ost := s.originStream(o.Origin); ost != nil {
			p.originStream = *ost
		}
		p.held, p.through = before+p.acked.sequence, before+min(p.mark, o.Last)
		if p.acked.sequence < o.Last {
			break
		}
		before += o.Last
	}
	return p
}

// reusedWarningPeriod is the least time for which stats tell of numbers that were given out twice.
const reusedWarningPeriod = 24 * time.Hour

// AwaitOrigin returns once the log may number entries, and comes before every append that takes a number.
// It takes time only after the node has started, until the peers have been heard or given up on.
func (t *Topic) AwaitOrigin(ctx context.Context) error {
	select {
	case <-t.originReady:
		return nil
	default:
	}
	t.update((*protocol).wantOrigin)
	select {
	case <-t.originReady:
		return nil
	case <-t.tasks.Context().Done():
		return errors.New("the topic is being unloaded")
	case <-ctx.Done():
		return fmt.Errorf("asking the other regions what they hold of this one's messages: %w", ctx.Err())
	}
}

// keepsOrder reports whether every node that may send or relay this log's entries keeps their causal order. One of
// version 1 does not. t.mu is held.
func (t *Topic) keepsOrder() bool {
	return t.service.regionVersion() >= version.V2 && !slices.ContainsFunc(t.protocol.streams, func(s *peerStream) bool {
		return s.isPeer && t.service.links.Version(s.region) == version.V1
	})
}

// storeOriginDecision has the log store what the protocol has decided. t.mu is held.
func (t *Topic) storeOriginDecision(decision originDecision) {
	safe, remoteHighest, logger := t.protocol.origin.safeMark, t.protocol.origin.remoteHighest, t.service.logger
	origin, diverged := t.protocol.self, t.protocol.divergedRegions()
	askOthers := decision == extendUnchecked && len(t.senders) == 0 && t.hooks.Others != nil && t.keepsOrder()
	t.tasks.Go(func(ctx context.Context) {
		if askOthers {
			decision = t.decideWithoutPeers(ctx, origin, safe)
		}
		var err error
		switch decision {
		case confirmOrigin:
			unchecked := t.log.Origins.OriginState().Unchecked != nil
			if err = t.log.Origins.Confirm(ctx); unchecked && err == nil {
				for _, region := range t.subscriptions.peerRegions() {
					t.subscriptions.resync(region) // to send what withholdAcks has kept from it
				}
			}
		case extendUnchecked:
			err = t.log.Origins.ExtendUnchecked(ctx)
		case recordReused:
			for _, region := range diverged {
				safe = t.lastInCommon(ctx, region, origin, safe, min(remoteHighest, t.log.Sequences.Mark(origin)))
			}
			if err = t.log.Origins.RecordReused(ctx, safe, remoteHighest); err == nil {
				return // the topic is loaded again
			}
		case replaceOrigin:
			if remoteHighest > 0 {
				logger.Warn("a topic was put back from a copy: it starts a new origin, and is refilled", "topic", t.name, "missing", remoteHighest-safe)
			} else {
				logger.Info("a topic starts a new origin, since not all of its peers have confirmed the last", "topic", t.name)
			}
			err = t.log.Origins.Replace(ctx)
		}
		if err != nil && ctx.Err() == nil {
			logger.Warn("a topic takes no producers until its origin is stored", "topic", t.name, "error", err)
		}
		t.update(func(pr *protocol, now time.Time) { pr.originStored(now, err) })
	})
}

// divergedRegions returns the regions that hold sequence numbers which this log has also given out, at a time when it
// had no peer to check with.
func (pr *protocol) divergedRegions() (regions []string) {
	for _, s := range pr.streams {
		if s.diverged && pr.origin.Unchecked != nil {
			regions = append(regions, s.region)
		}
	}
	return regions
}

// lastInCommon searches, from known up to last, for the highest sequence number that stands for the same entry here and
// in a region. All below it then do too. The log cannot tell at which start it was restored, so most of what it wrote
// unchecked may have come with the backup, and would reach the peers twice if it were appended again.
func (t *Topic) lastInCommon(ctx context.Context, region string, origin storage.Origin, known, last uint64) uint64 {
	for first := known + 1; first <= last && t.hooks.Fetch != nil; {
		middle := first + (last-first)/2
		theirs, err := t.hooks.Fetch(ctx, region, origin, middle, last)
		if err != nil {
			break
		}
		if len(theirs) == 0 || theirs[0].Sequence < middle || theirs[0].Sequence > last {
			last = middle - 1
			continue
		}
		e := &theirs[0]
		switch ours, err := t.ReadForRestore(ctx, origin.Region, origin, e.Sequence, e.Sequence); {
		case err != nil:
			return known
		case len(ours) == 0: // trimmed
			first = e.Sequence + 1
		case ours[0].Time == e.Time:
			known, first = e.Sequence, e.Sequence+1
		default:
			last = middle - 1
		}
	}
	return known
}

// withholdReused turns the entries whose numbers stand for other messages elsewhere into gaps, so that
// no peer is given them. Their messages go under the next origin. The entries may be shared, and are not changed.
func withholdReused(entries []storage.Entry, reused *storage.Reused) []storage.Entry {
	if reused == nil {
		return entries
	}
	entries = slices.Clone(entries)
	for i := range entries {
		if reused.Covers(&entries[i]) {
			entries[i].Kind = storage.Gap
		}
	}
	return entries
}

// withholdAcks removes from an update the acks of sequence numbers that stand, or may stand, for other messages in
// another region, which would then never deliver those. The rest must still be sent: a peer that lacks the subscription
// is paused, and so could not be asked about the origin.
func withholdAcks(update *progress.State, log *storage.Log) *progress.State {
	state, present := log.Origins.OriginState(), log.Origin()
	if state.Unchecked != nil {
		update = update.WithoutAcks(present, *state.Unchecked+1, math.MaxUint64)
	}
	if reused := state.Reused; reused != nil {
		last := reused.Through
		if reused.Pending() {
			last = math.MaxUint64
		}
		update = update.WithoutAcks(storage.Origin{Region: present.Region, Incarnation: reused.Incarnation}, reused.After+1, last)
	}
	return update
}

// reusedProblem says which messages this log can never get, if any. It does so while the log keeps those that have their numbers.
func (t *Topic) reusedProblem(now time.Time) string {
	reused, region := t.protocol.origin.Reused, t.protocol.self.Region
	if reused.Missing() == 0 {
		return ""
	}
	origin := storage.Origin{Region: region, Incarnation: reused.Incarnation}
	if now.Sub(time.UnixMilli(reused.Found)) > reusedWarningPeriod && t.log.Sequences.TrimmedThrough().Of(origin) >= reused.Through {
		return ""
	}
	return fmt.Sprintf("%s was put back from a copy, and lacks %d entries of %s that its peers have: once nothing is unsent, rebuild it from empty disks to get them",
		region, reused.Missing(), t.name)
}

func (subs *Subscriptions) recordAcked(sets ...storage.SequenceSet) {
	acked := subs.highestAcked()
	for _, numbers := range sets {
		acked = mergeMarks(acked, numbers.Highest())
	}
	subs.acked.Store(&acked)
}

// highestAcked does not block. The marks must not be changed.
func (subs *Subscriptions) highestAcked() storage.Marks { return *subs.acked.Load() }

// OtherRegions are those that may hold a topic's entries without being its peers: a log that was restored from a backup
// does not know what peers it has had since.
type OtherRegions interface {
	// Regions does not block.
	Regions() []string
	// Highest returns what Topic.Highest does in a region, or zero if that has no such topic.
	Highest(ctx context.Context, region string, origin storage.Origin) (uint64, error)
}

// Highest returns the highest number of an origin that the log holds, or that another region's acks have named.
func (t *Topic) Highest(origin storage.Origin) uint64 {
	return max(t.log.Sequences.PendingMark(origin), t.subscriptions.highestAcked().Of(origin))
}

// decideWithoutPeers asks the other regions in the place of peers. The origin's numbers are the same everywhere up to safe.
func (t *Topic) decideWithoutPeers(ctx context.Context, origin storage.Origin, safe uint64) originDecision {
	regions := t.hooks.Others.Regions()
	if len(regions) == 0 {
		return extendUnchecked
	}
	ctx, cancel := context.WithTimeout(ctx, originWait)
	defer cancel()
	highest := make([]uint64, len(regions))
	asking, ctx := errgroup.WithContext(ctx)
	for i, region := range regions {
		asking.Go(func() (err error) {
			// A link that is down gets the time to come up after the node's start.
			for !t.service.links.Up(region) && time.Since(t.service.started) < linkWait && ctx.Err() == nil {
				tasks.Sleep(ctx, timerInterval)
			}
			highest[i], err = t.hooks.Others.Highest(ctx, region, origin)
			return err
		})
	}
	switch {
	case asking.Wait() == nil && slices.Max(highest) <= safe:
		return confirmOrigin
	case t.log.Origins.OriginState().Unchecked != nil:
		return extendUnchecked // a new origin would let the unchecked entries be sent
	}
	return replaceOrigin
}
