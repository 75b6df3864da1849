// Package failover moves a namespace's clients from one region to another.
//
// All that a move remembers is in the catalog, so any node of any region can take it a step further,
// and a step that was interrupted can be taken again. The brokers of its two regions do so until it has ended.
package failover

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// stepTimeout is below the half minute for which callers wait.
const stepTimeout = 25 * time.Second

// Options are the parts of a node that a Service works on.
type Options struct {
	Node    *cluster.Node
	Catalog *policy.Catalog
	Links   *geo.Links
	Topics  *topic.Registry
	Auth    *auth.Authenticator
	Logger  *slog.Logger
	// Record adds a stage of a move to the audit. It may be given the same one again.
	Record func(context.Context, names.Namespace, policy.MoveReport) error
	// Second is the unit of the brokers' patience with a move; a second if zero.
	Second time.Duration
}

// Service leads the moves that this node is asked for, and does its part in the others.
type Service struct {
	Options
	stops        []func()
	watcher      moveWatcher
	terminations terminationAnnouncer
}

// Start has the node answer other nodes' questions until Close.
func Start(o Options) *Service {
	o.Second = cmp.Or(o.Second, time.Second)
	s := &Service{Options: o}
	s.watcher = moveWatcher{service: s, running: tasks.NewGroup(), namespaces: map[names.Namespace]*watchedNamespace{}}
	s.terminations.service = s
	s.stops = []func(){
		geo.HandleRPC(o.Links, terminationSubject, s.handleTermination), o.Links.OnUp(s.terminations.linkUp),
		geo.HandleRPC(o.Links, regionSubject, s.handleRegionQuery), geo.HandleRPC(o.Links, brokerSubject, s.handleBrokerQuery),
		o.Catalog.Watch(s.watcher.reconcileAll), s.watcher.running.Stop,
	}
	s.watcher.reconcileAll()
	s.watcher.running.Every(o.Second, s.terminations.announceAll)
	return s
}

// Close stops answering, and leaves the unfinished moves to other nodes.
func (s *Service) Close() {
	for _, stop := range s.stops {
		stop()
	}
}

// Request is what an operator asks for.
type Request struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Undo brings back the clients of From. It needs no regions if the namespace has one move to undo.
	Undo bool `json:"undo"`
	// Force moves the clients without the region that has them.
	Force      bool `json:"force"`
	DryRun     bool `json:"dryRun"`
	SkipChecks bool `json:"skipChecks"`
	// Follow asks after the move of an earlier step, with the From and To of its Progress, and never begins it anew.
	Follow bool `json:"follow,omitempty"`
	// By is the caller's role.
	By string `json:"-"`
}

// Stage says how far a move has come.
type Stage string

// Asking again takes a move on from CatchingUp and HandingOver. The others are ends.
const (
	Refused     Stage = "refused"
	Ready       Stage = "ready" // in a dry run
	CatchingUp  Stage = "catching up"
	HandingOver Stage = "handing over"
	Done        Stage = "done"
)

// Progress is the outcome of one step.
type Progress struct {
	// The clients go from one to the other, so an undo has them the other way round.
	From   string  `json:"from,omitempty"`
	To     string  `json:"to,omitempty"`
	Stage  Stage   `json:"stage"`
	Detail string  `json:"detail"`
	Checks []Check `json:"checks,omitempty"`
	// Unfinished says that the move goes on by itself, and that the next request should only follow it.
	Unfinished bool `json:"unfinished,omitempty"`
}

// Step takes a move as far as it goes in a few seconds. A caller that gives up does not interrupt it.
func (s *Service) Step(ctx context.Context, namespace names.Namespace, request Request) (Progress, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
	defer cancel()
	n, exists := s.Catalog.Namespace(namespace)
	if !exists {
		return Progress{}, &topic.Error{Code: topic.NotFound, Reason: fmt.Sprintf("namespace %s does not exist", namespace)}
	}
	state := s.Catalog.Failover(namespace)
	if request.Follow {
		m := &moveStep{Service: s, namespace: n, Move: policy.Move{From: request.From, To: request.To}, progress: Progress{From: request.From, To: request.To}}
		err := m.follow(ctx)
		return m.progress, err
	}
	p, err := planFor(n, state, request)
	if err != nil {
		return Progress{}, &topic.Error{Code: topic.Invalid, Reason: err.Error()}
	}
	m := &moveStep{Service: s, namespace: n, Move: p.move, request: request, progress: Progress{From: p.move.From, To: p.move.To}}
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
	// A step that another node has overtaken reports no end, and its caller must not begin the move anew either.
	progress.Unfinished = m.handoverErr != nil || !request.DryRun && m.unfinished()
	return progress, err
}

// AwaitRegions returns the regions of a namespace that, after a few seconds, do not act on its policy autoFailover as this node knows it.
func (s *Service) AwaitRegions(ctx context.Context, n policy.Namespace) []string {
	m := &moveStep{Service: s, namespace: n}
	_, silent := m.queryRegions(ctx, slices.DeleteFunc(s.Catalog.Voters(), func(region string) bool { return !n.ServedIn(region) }))
	return silent
}

// outcome has the caller ask again if the step has only run out of time, as with very many
// topics. What it did is kept, and an error would leave the clients waiting for the operator.
func (m *moveStep) outcome(ctx context.Context, err error) (Progress, error) {
	if err != nil && ctx.Err() != nil {
		m.setStage(HandingOver, "the step took longer than %v: %v", stepTimeout, err)
		return m.progress, nil
	}
	return m.progress, err
}

type action int

const (
	actionMove    action = iota // the clients have to move
	actionCancel                // the move has begun, but no client has left
	actionConfirm               // they are where they were asked to be
)

type plan struct {
	action action
	move   policy.Move
}

// planFor works out which clients a request is about, from where they are now.
func planFor(n policy.Namespace, state policy.Failover, r Request) (plan, error) {
	if r.Undo {
		r.From, r.To = moveToUndo(state, r.From, r.To)
	}
	// Under autoFailover even the present home may need the operator's word, to serve without a majority.
	vouched := r.Force && state.Term.Home != ""
	switch {
	case r.From == "" && r.Undo:
		return plan{}, fmt.Errorf("namespace %s has %d moves to undo: name the region whose clients are to come back, with --from", n.Name, len(state.Redirects))
	case r.From == "" || r.To == "" && !r.Undo:
		return plan{}, fmt.Errorf("name the two regions, with --from and --to")
	case r.From == r.To && !vouched:
		return plan{}, fmt.Errorf("the clients of %.255s cannot move to the same region", r.From)
	}
	for _, region := range []string{r.From, cmp.Or(r.To, r.From)} {
		if !n.ServedIn(region) {
			return plan{}, fmt.Errorf("namespace %s is not served in region %.255q", n.Name, region)
		}
	}

	home, under := state.Home(r.From), state.UnfinishedMove()
	p := plan{move: policy.Move{From: home, To: r.To}}
	switch {
	case vouched && (r.Undo && home == r.From || !r.Undo && home == r.To):
		return plan{actionMove, policy.Move{From: home, To: home}}, nil
	case r.Undo && under != nil && under.From == r.From && !under.Back:
		return plan{actionCancel, policy.Move{From: under.To, To: r.From}}, nil
	case r.Undo && home == r.From:
		return plan{actionConfirm, policy.Move{From: r.To, To: r.From}}, nil
	case r.Undo:
		p.move = policy.Move{From: home, To: r.From, Back: true}
	case home == r.To && under != nil && *under == policy.Move{From: home, To: r.From, Back: true}:
		return plan{actionCancel, policy.Move{From: r.From, To: r.To}}, nil
	case home == r.To:
		return plan{actionConfirm, policy.Move{From: r.From, To: r.To}}, nil
	case home != r.From:
		return plan{}, fmt.Errorf("the clients of %s are in %s now: move them from there", r.From, home)
	}
	if under != nil && *under != p.move && !r.Force {
		return plan{}, fmt.Errorf("namespace %s is being moved from %s to %s: finish or undo that first", n.Name, under.From, under.To)
	}
	if term := state.Term; term.Home != "" && !slices.Contains(term.Regions, p.move.To) {
		return plan{}, fmt.Errorf("the policy autoFailover of namespace %s names %v: add %s to it first", n.Name, term.Regions, p.move.To)
	}
	return p, nil
}

// moveToUndo returns the regions of the move that an undo means. It may name them either way round, or not at all.
func moveToUndo(state policy.Failover, from, to string) (string, string) {
	moves := maps.Clone(state.Redirects)
	if under := state.UnfinishedMove(); under != nil && !under.Back {
		moves = map[string]string{under.From: under.To}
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
