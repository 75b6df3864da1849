package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/audit"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

type watchedNamespace struct {
	state      policy.Failover
	stopDriver context.CancelFunc // nil without one
	// clientsReturnedAt is when another region last stopped sending its clients here.
	clientsReturnedAt time.Time
}

func (s *Service) reconcileAll() {
	all := s.Catalog.Failovers.All()
	s.mu.Lock()
	defer s.mu.Unlock()
	for name := range s.namespaces {
		all[name] = policy.Failover{} // it may have been deleted
	}
	for name := range all {
		s.reconcile(name)
	}
}

// reconcile acts on what has changed in a namespace's failover state since the last call. It runs a driver for an
// unfinished move, adds each move to the audit, and closes the clients that a move has left in the wrong region. s.mu is held.
func (s *Service) reconcile(name names.Namespace) *watchedNamespace {
	now, here := s.Catalog.Failovers.Get(name), s.Node.Region()
	watched := s.namespaces[name]
	if watched == nil {
		watched = &watchedNamespace{}
		s.namespaces[name] = watched
	}
	before := watched.state
	watched.state = now

	if now.LastMove != nil && (before.LastMove == nil || *before.LastMove != *now.LastMove) {
		s.running.Go(func(ctx context.Context) { s.record(ctx, name, *now.LastMove) })
	}
	// A region that redirects its own clients has already closed them all, and redirects every lookup.
	if now.Home(here) == here && slices.ContainsFunc(before.RegionsRedirectedTo(here), func(region string) bool { return now.Home(region) != here }) {
		watched.clientsReturnedAt = time.Now()
		if !before.Leaving(here) { // or the hand-over has closed them
			s.running.Go(func(context.Context) { s.Topics.CloseClients(name) })
		}
	}

	move := now.UnfinishedMove()
	if watched.stopDriver != nil && (move == nil || *move != *before.UnfinishedMove() || before.Handover != nil && now.Epochs[move.To] != before.Epochs[move.To]) {
		watched.stopDriver()
		watched.stopDriver = nil
	}
	if watched.stopDriver == nil && move != nil && (move.From == here || move.To == here) {
		ctx, stop := context.WithCancel(s.running.Context())
		watched.stopDriver = stop
		s.running.Go(func(context.Context) { (&driver{Options: &s.Options, name: name, move: *move}).run(ctx) })
	}
	if now.LastTarget == "" && now.LastMove == nil {
		delete(s.namespaces, name)
	}
	return watched
}

// record tries again for a while, since moves are made when things are broken.
func (s *Service) record(ctx context.Context, name names.Namespace, report policy.MoveReport) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	err := tasks.Retry(ctx, tasks.Backoff{Min: time.Second, Max: time.Second}, func() error {
		return errcode.Unavailable.Wrap(audit.Log{Node: s.Node}.RecordMove(ctx, name, report)) // a full store may have room again
	})
	if err != nil && s.running.Context().Err() == nil {
		s.Logger.Warn("a move could not be recorded", "namespace", name.String(), "move", report.String(), "error", err)
	}
}

// ConnectionIsStale reports whether a connection was opened before this region last returned another region's clients.
// A load balancer or DNS may have sent the client here in place of that region, so it should reconnect before its
// lookup is answered.
func (s *Service) ConnectionIsStale(name names.Namespace, opened time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.namespaces[name] != nil && opened.Before(s.reconcile(name).clientsReturnedAt)
}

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
		if !d.Node.IsFirstBroker() {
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
	switch {
	case d.Leases.Status(d.name).CutOff: // it could not serve the clients either way, and the majority may have moved them
	case d.inSource() && (over(d.failingSince, cancelAfter) || over(d.waitingSince, maxHandoverWait)), over(d.waitingSince, maxHandoverWaitInTarget):
		return d.Catalog.Failovers.CancelMove(ctx, d.name, policy.MoveCause{Automatic: true, Reason: fmt.Sprintf("the hand-over was held up: %v", errors.Join(m.handoverErr, err))})
	// Under autoFailover, only a majority may say that the source is lost.
	case !d.inSource() && over(d.failingSince, forceAfter) && n.AutoFailover == nil && !d.isolated():
		return d.Catalog.Failovers.ForceMove(ctx, d.name, d.move, policy.MoveCause{Automatic: true, Reason: fmt.Sprintf("%s was lost during a planned move", d.move.From)})
	}
	return err
}
