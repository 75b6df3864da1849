package drill

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

// How a drill follows a namespace that fails over by itself. It learns the home as a client does: from who gives receipts.

const autoFailoverPolicy = "autoFailover"

// awaitHome waits until one of the regions serves, and every client has made progress. If that is another
// region than before, the judge is told that the home was lost at some time since the last fault began.
func (e *exercise) awaitHome(ctx context.Context, regions []string) (remark string, err error) {
	home, began := "", e.load.Now()
	err = e.eventually(ctx, func() error {
		home = e.load.Serving(regions, began)
		if home == "" {
			return fmt.Errorf("none of %v serves the namespace", regions)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	e.endPostings()
	if home != e.home {
		from := e.history.Postings[len(e.history.Postings)-1].Until
		e.history.Breaks = append(e.history.Breaks, judge.Break{Region: e.home, From: from, Until: e.load.Now(), Left: true})
	}
	e.home = home
	e.awaitProgress(ctx, e.plan.Regions)
	e.post()
	return fmt.Sprintf("%s serves every client after %.1f s", home, (e.load.Now() - began).Seconds()), ctx.Err()
}

// expectUnmoved has the judge hold every message since the home was last seen to have been written there.
func (e *exercise) expectUnmoved(ctx context.Context) (remark string, err error) {
	postings := e.history.Postings
	for i := len(postings) - len(e.plan.Regions); i < len(postings); i++ {
		postings[i].Until = 0
	}
	return e.awaitHome(ctx, []string{e.home})
}

// bringHome makes a region the home by a planned move, unless it is.
func (e *exercise) bringHome(ctx context.Context, region string) (remark string, err error) {
	if remark, err = e.awaitHome(ctx, e.plan.AutoFailover); err != nil || e.home == region {
		return remark, err
	}
	if remark, err = e.move(ctx, judge.Move{From: e.home, To: region}, false); err != nil {
		return "", err
	}
	e.home = region
	_, err = e.awaitHome(ctx, []string{region})
	return remark, err
}

// endAutoFailover lets each region answer for itself again, so that its own logs can be read.
func (e *exercise) endAutoFailover(ctx context.Context) error {
	e.endPostings()
	err := e.eventually(ctx, func() error {
		return e.admin.call(ctx, e.plan.Regions[0], http.MethodDelete, e.policyPath(autoFailoverPolicy), nil, nil)
	})
	if err != nil {
		return err
	}
	return e.eventually(ctx, func() error {
		for _, region := range e.plan.Regions {
			if owner, err := e.owner(ctx, e.admin, region); err != nil {
				return err
			} else if !slices.Contains(e.plan.NodesOf(region), owner) {
				return fmt.Errorf("with no %s, the lookups of %s still lead to %s", autoFailoverPolicy, region, owner)
			}
		}
		return nil
	})
}

// isolateOneWay stops what a region sends to all the others, or what they send to it.
func (e *exercise) isolateOneWay(ctx context.Context, region string, outbound bool) error {
	for _, other := range e.plan.Regions {
		pair := []string{region, other}
		if !outbound {
			slices.Reverse(pair)
		}
		if other == region {
			continue
		}
		if _, err := e.fault(ctx, "cut-one-way", pair...); err != nil {
			return err
		}
	}
	return nil
}
