package failover

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// stepTimeout is below the 30 seconds that callers wait by default.
const stepTimeout = 25 * time.Second

type Options struct {
	registry.Options
	Topics *registry.Registry
	Auth   *auth.Authenticator
	// Second is the unit of the drivers' timeouts, which tests shorten. It is one second if zero.
	Second time.Duration
}

// Service is a broker's part in all moves. It takes the steps that this node is asked for, and reports on them. It also
// acts on the moves that reach this node through the catalog, whichever region made them (driver.go).
type Service struct {
	Options
	running *tasks.Group

	mu         sync.Mutex
	namespaces map[names.Namespace]*watchedNamespace
}

// Start has the node answer other nodes' queries, and drive unfinished moves, until Close.
func Start(o Options) *Service {
	o.Second = cmp.Or(o.Second, time.Second)
	s := &Service{Options: o, running: tasks.NewGroup(), namespaces: map[names.Namespace]*watchedNamespace{}}
	terminations := &terminationAnnouncer{Options: &o}
	queries := &responder{Options: &o, terminations: terminations}
	s.running.OnStop(
		geo.HandleRPC(o.Links, terminationSubject, terminations.receive),
		o.Links.OnUp(func(string) { terminations.announced.Clear() }), // the peer may have been rebuilt
		geo.HandleRPC(o.Links, regionSubject, queries.answerForRegion), geo.HandleRPC(o.Links, brokerSubject, queries.answerForBroker),
		o.Catalog.Watch(func(policy.Change) { s.reconcileAll() }),
	)
	s.reconcileAll()
	s.running.Every(o.Second, terminations.announceAll)
	s.running.Every(o.Second, queries.forgetBarriers)
	return s
}

// Close stops answering, and leaves the unfinished moves to other nodes.
func (s *Service) Close() { s.running.Stop() }

// Step takes a move as far as it goes in a few seconds. A caller that gives up does not interrupt it.
func (s *Service) Step(ctx context.Context, namespace names.Namespace, request adminapi.MoveRequest) (adminapi.MoveProgress, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
	defer cancel()
	n, exists := s.Catalog.Namespaces.Get(namespace)
	if !exists {
		return adminapi.MoveProgress{}, errcode.NotFound.Errorf("namespace %s does not exist", namespace)
	}
	state := s.Catalog.Failovers.Get(namespace)
	if request.Follow {
		m := &moveStep{Options: &s.Options, namespace: n, Move: policy.Move{From: request.From, To: request.To}}
		m.progress = adminapi.MoveProgress{From: m.From, To: m.To}
		err := m.follow(ctx)
		return m.progress, err
	}
	p, err := planFor(n, state, request)
	if err != nil {
		return adminapi.MoveProgress{}, err
	}
	m := &moveStep{Options: &s.Options, namespace: n, Move: p.move, request: request, progress: adminapi.MoveProgress{From: p.move.From, To: p.move.To}}
	switch {
	case p.action == actionConfirm:
		err = m.awaitServing(ctx)
	case p.action == actionCancel:
		err = m.cancel(ctx)
	case request.Force:
		err = m.force(ctx)
	default:
		err = m.advance(ctx, state)
	}
	progress, err := m.outcome(ctx, err)
	// If another node has taken the move further, this step does not report its end. The caller must then follow the
	// move, and not begin a new one.
	progress.Unfinished = m.handoverErr != nil || !request.DryRun && m.unfinished()
	return progress, err
}

// AwaitRegions waits a few seconds for a namespace's regions to apply its policy autoFailover as this node knows it,
// and returns those that have not.
func (s *Service) AwaitRegions(ctx context.Context, n policy.Namespace) []string {
	m := &moveStep{Options: &s.Options, namespace: n}
	_, silent := m.queryOtherRegions(ctx)
	return silent
}

type action int

const (
	actionMove    action = iota // the clients have to move
	actionCancel                // the move has begun, but no client has left
	actionConfirm               // they are where they were asked to be
)

// plan is what a request comes to, given where the clients are.
type plan struct {
	action action
	move   policy.Move
}

// planFor works out which clients a request is about, from where they are now.
func planFor(n policy.Namespace, state policy.Failover, r adminapi.MoveRequest) (plan, error) {
	if r.Undo {
		r.From, r.To = moveToUndo(state, r.From, r.To)
	}
	// Under autoFailover, an operator may force a term on the current home too, so that it serves without a majority.
	forcesTerm := r.Force && state.Term.Home != ""
	switch {
	case r.From == "" && r.Undo:
		return plan{}, errcode.Invalid.Errorf("namespace %s has %d moves to undo: name the region whose clients are to come back, with --from", n.Name, len(state.Redirects))
	case r.From == "" || r.To == "" && !r.Undo:
		return plan{}, errcode.Invalid.Errorf("name the two regions, with --from and --to")
	case r.From == r.To && !forcesTerm:
		return plan{}, errcode.Invalid.Errorf("the clients of %.255s cannot move to the same region", r.From)
	}
	for _, region := range []string{r.From, cmp.Or(r.To, r.From)} {
		if !n.ServedIn(region) {
			return plan{}, errcode.Invalid.Errorf("namespace %s is not served in region %.255q", n.Name, region)
		}
	}

	home, unfinished := state.Home(r.From), state.UnfinishedMove()
	p := plan{move: policy.Move{From: home, To: r.To}}
	switch {
	case forcesTerm && (r.Undo && home == r.From || !r.Undo && home == r.To):
		return plan{actionMove, policy.Move{From: home, To: home}}, nil
	case r.Undo && unfinished != nil && unfinished.From == r.From && !unfinished.Back:
		return plan{actionCancel, policy.Move{From: unfinished.To, To: r.From}}, nil
	case r.Undo && home == r.From:
		return plan{actionConfirm, policy.Move{From: r.To, To: r.From}}, nil
	case r.Undo:
		p.move = policy.Move{From: home, To: r.From, Back: true}
	case home == r.To && unfinished != nil && *unfinished == policy.Move{From: home, To: r.From, Back: true}:
		return plan{actionCancel, policy.Move{From: r.From, To: r.To}}, nil
	case home == r.To:
		return plan{actionConfirm, policy.Move{From: r.From, To: r.To}}, nil
	case home != r.From:
		return plan{}, errcode.Invalid.Errorf("the clients of %s are in %s now: move them from there", r.From, home)
	}
	if unfinished != nil && *unfinished != p.move && !r.Force {
		return plan{}, errcode.Invalid.Errorf("namespace %s is being moved from %s to %s: finish or undo that first", n.Name, unfinished.From, unfinished.To)
	}
	if term := state.Term; term.Home != "" && !slices.Contains(term.Regions, p.move.To) {
		return plan{}, errcode.Invalid.Errorf("the policy autoFailover of namespace %s names %v: add %s to it first", n.Name, term.Regions, p.move.To)
	}
	return p, nil
}

// moveToUndo returns the regions of the move that an undo means. It may name them either way round, or not at all.
func moveToUndo(state policy.Failover, from, to string) (string, string) {
	moves := maps.Clone(state.Redirects)
	if unfinished := state.UnfinishedMove(); unfinished != nil && !unfinished.Back {
		moves = map[string]string{unfinished.From: unfinished.To}
	} else if state.Term.Home != "" {
		// However many moves it took, the way back leads to the policy's first region.
		return cmp.Or(from, state.Term.Regions[0]), to
	}
	switch {
	case from == "" && to == "" && len(moves) == 1:
		from = slices.Collect(maps.Keys(moves))[0]
		return from, moves[from]
	case moves[from] == "" && moves[to] != "" && (from == "" || moves[to] == from):
		return to, moves[to]
	}
	return from, to
}
