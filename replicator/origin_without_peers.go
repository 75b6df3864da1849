package replicator

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/storage"
)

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
		time.Sleep(timerInterval)
	}
}
