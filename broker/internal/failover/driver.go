package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// These count in units of [Options.Second].
const (
	// How long each region's driver waits before its first step. Most moves have ended by then.
	sourceDriverDelay, targetDriverDelay = 2, 5
	// How long the other region may fail to answer. The source cancels first, so if both regions are up, the target
	// hears of that before it would force the move.
	cancelAfter, forceAfter = 10, 20
	// maxHandoverWait is how long clients wait for a hand-over while both regions answer. The target cancels it only
	// if the source has not, as when the source has version 1.
	maxHandoverWait, maxHandoverWaitInTarget = 120, 150
)

// driver takes one move to its end, even if its caller has gone. Every broker of the two regions runs one for each
// unfinished move, and only the first live broker of each region acts. Either region can end the move alone: the
// source by cancelling it, and the target by forcing it.
type driver struct {
	*Options
	name names.Namespace
	move policy.Move

	waitingSince, failingSince time.Time // since when the clients have waited, and a region has not answered; zero if not
}

// regionError is a region's failure to answer.
type regionError struct {
	region string
	cause  error
}

func (e regionError) Error() string { return fmt.Sprintf("region %s: %v", e.region, e.cause) }
func (e regionError) Unwrap() error { return e.cause }

func (d *driver) inSource() bool { return d.Node.Region() == d.move.From }

// isolated reports whether there are regions besides the move's two, and this one reaches none of them. The source is then
// more likely to be serving its clients again than to be lost.
func (d *driver) isolated() bool {
	others := slices.DeleteFunc(d.Catalog.Regions.Voters(), func(region string) bool { return region == d.move.From || region == d.move.To })
	return len(others) > 0 && !slices.ContainsFunc(others, d.Links.Up)
}

// run returns when ctx ends, which is when the move has.
func (d *driver) run(ctx context.Context) {
	pause := targetDriverDelay * d.Second
	if d.inSource() {
		pause = sourceDriverDelay * d.Second
	}
	for ; tasks.Sleep(ctx, pause); pause = d.Second {
		members := d.Node.Members()
		if first := slices.IndexFunc(members, func(m cluster.Member) bool { return m.Broker }); first < 0 || members[first].Name != d.Node.Self().Name {
			d.failingSince = time.Time{}
		} else if err := d.step(ctx); err != nil && ctx.Err() == nil {
			d.Logger.Warn("a move is held up", "namespace", d.name.String(), "from", d.move.From, "to", d.move.To, "error", err)
		}
	}
}

func (d *driver) step(ctx context.Context) error {
	state := d.Catalog.Failovers.Get(d.name)
	n, exists := d.Catalog.Namespaces.Get(d.name)
	if unfinished := state.UnfinishedMove(); !exists || unfinished == nil || *unfinished != d.move {
		return nil
	}
	if state.Handover != nil && d.waitingSince.IsZero() {
		d.waitingSince = time.Now()
	}
	m := resumeMove(d.Options, n, state)
	limited, cancel := context.WithTimeout(ctx, stepTimeout)
	err := m.advance(limited, state)
	outOfTime := limited.Err() != nil
	cancel()
	if state.Handover == nil || !m.handingOver() {
		return err
	}

	// A step that times out, as with very many topics, does not show that either region has failed.
	silent, failed := errors.AsType[regionError](m.handoverErr)
	if !failed || outOfTime || !d.inSource() && silent.region != d.move.From {
		d.failingSince = time.Time{}
	} else if d.failingSince.IsZero() {
		d.failingSince = time.Now()
	}
	over := func(since time.Time, seconds int) bool {
		return !since.IsZero() && time.Since(since) > time.Duration(seconds)*d.Second
	}
	ctx, cancel = context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	lease, _ := d.Leases.Status(d.name)
	switch {
	case lease.CutOff: // it could not serve the clients either way, and the majority may have moved them
	case d.inSource() && (over(d.failingSince, cancelAfter) || over(d.waitingSince, maxHandoverWait)), over(d.waitingSince, maxHandoverWaitInTarget):
		return d.Catalog.Failovers.CancelMove(ctx, d.name, policy.MoveCause{Automatic: true, Reason: fmt.Sprintf("the hand-over was held up: %v", errors.Join(m.handoverErr, err))})
	// Under autoFailover, only a majority may say that the source is lost.
	case !d.inSource() && over(d.failingSince, forceAfter) && n.AutoFailover == nil && !d.isolated():
		return d.Catalog.Failovers.ForceMove(ctx, d.name, d.move, policy.MoveCause{Automatic: true, Reason: fmt.Sprintf("%s was lost during a planned move", d.move.From)})
	}
	return err
}
