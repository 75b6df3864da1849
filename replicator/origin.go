package replicator

import (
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
				t.subscriptions.releaseAcks()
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

// releaseAcks sends the peers what withholdAcks has kept from them.
func (subs *Subscriptions) releaseAcks() {
	_, peers := subs.all()
	for _, region := range peers {
		subs.resync(region)
	}
}

// reusedProblem says which messages this log can never get, if any. It does so while the log keeps those that have their numbers.
func (t *Topic) reusedProblem(now time.Time) string {
	reused, region := t.protocol.origin.Reused, t.protocol.self.Region
	if reused.Missing() == 0 {
		return ""
	}
	origin := storage.Origin{Region: region, Incarnation: reused.Incarnation}
	if now.Sub(time.UnixMilli(reused.Found)) > reusedWarningPeriod && t.log.Sequences.TrimmedThrough()[origin] >= reused.Through {
		return ""
	}
	return fmt.Sprintf("%s was put back from a copy, and lacks %d entries of %s that its peers have: once nothing is unsent, rebuild it from empty disks to get them",
		region, reused.Missing(), t.name)
}

// recordAcked raises the highest numbers that other regions' acks have named.
func (subs *Subscriptions) recordAcked(sets ...storage.SequenceSet) {
	acked := subs.highestAcked()
	for _, numbers := range sets {
		acked = mergeMarks(acked, numbers.Highest())
	}
	subs.acked.Store(&acked)
}

// highestAcked does not block. The marks must not be changed.
func (subs *Subscriptions) highestAcked() storage.Marks {
	if acked := subs.acked.Load(); acked != nil {
		return *acked
	}
	return nil
}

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
	return max(t.log.Sequences.PendingMark(origin), t.subscriptions.highestAcked()[origin])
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
			t.service.awaitLink(ctx, region)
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

// awaitLink gives a link that is down the time to come up after the node's start.
func (s *Service) awaitLink(ctx context.Context, region string) {
	for !s.links.Up(region) && time.Since(s.started) < linkWait && ctx.Err() == nil {
		tasks.Sleep(ctx, timerInterval)
	}
}
