package failover

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// stepTimeout is below the 30 seconds that callers wait by default.
const stepTimeout = 25 * time.Second

// Options are the parts of a node that a Service works on.
type Options struct {
	Node      *cluster.Node
	Catalog   *policy.Catalog
	Links     *geo.Links
	Topics    *registry.Registry
	Directory *directory.Directory
	Ownership *cluster.Ownership
	Leases    *home.Keeper
	Schemas   *schema.Registry
	Auth      *auth.Authenticator
	Logger    *slog.Logger
	// Record adds a stage of a move to the audit. It may be given the same one again.
	Record func(context.Context, names.Namespace, policy.MoveReport) error
	// Second is the unit of the drivers' timeouts, which tests shorten. It is one second if zero.
	Second time.Duration
}

// Service is a broker's part in all moves. It takes the steps that this node is asked for, and reports on them.
type Service struct {
	Options
	watcher *moveWatcher
	stops   []func()
}

// Start has the node answer other nodes' queries, and drive unfinished moves, until Close.
func Start(o Options) *Service {
	o.Second = cmp.Or(o.Second, time.Second)
	running := tasks.NewGroup()
	watcher := &moveWatcher{Options: &o, running: running, namespaces: map[names.Namespace]*watchedNamespace{}}
	terminations := &terminationAnnouncer{Options: &o}
	queries := responder{&o, terminations, new(handoverBarriers)}
	stops := []func(){
		geo.HandleRPC(o.Links, terminationSubject, terminations.receive), o.Links.OnUp(terminations.linkUp),
		geo.HandleRPC(o.Links, regionSubject, queries.answerForRegion), geo.HandleRPC(o.Links, brokerSubject, queries.answerForBroker),
		o.Catalog.Watch(func(policy.Change) { watcher.reconcileAll() }), running.Stop,
	}
	watcher.reconcileAll()
	running.Every(o.Second, terminations.announceAll)
	running.Every(o.Second, queries.barriers.forgetClosed)
	return &Service{o, watcher, stops}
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
	// Follow asks for the progress of a move that an earlier step began, and never begins a new one. From and To are
	// those of that step's Progress.
	Follow bool `json:"follow,omitempty"`
	// By is the caller's role.
	By string `json:"-"`
}

// Stage says how far a move has come.
type Stage string

// A move in CatchingUp or HandingOver goes on when the caller asks again. The other stages are final.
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
	n, exists := s.Catalog.Namespaces.Get(namespace)
	if !exists {
		return Progress{}, errcode.NotFound.Errorf("namespace %s does not exist", namespace)
	}
	state := s.Catalog.Failovers.Get(namespace)
	if request.Follow {
		m := &moveStep{Options: &s.Options, namespace: n, Move: policy.Move{From: request.From, To: request.To}, progress: Progress{From: request.From, To: request.To}}
		err := m.follow(ctx)
		return m.progress, err
	}
	p, err := planFor(n, state, request)
	if err != nil {
		return Progress{}, err
	}
	m := &moveStep{Options: &s.Options, namespace: n, Move: p.move, request: request, progress: Progress{From: p.move.From, To: p.move.To}}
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
	_, silent := m.queryRegions(ctx, slices.DeleteFunc(s.Catalog.Regions.Voters(), func(region string) bool { return !n.ServedIn(region) }))
	return silent
}
