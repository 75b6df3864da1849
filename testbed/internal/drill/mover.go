package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
)

// mover moves the clients between regions, and tells the judge which region is to serve them at each time.
type mover struct {
	plan      *plan.Plan
	admin     admin
	namespace *namespace
	site      *site // nil on a deployment that is not the drill's own, where no move is forced
	recorder  *recorder

	moves []judge.Move // that have yet to be undone
	// repointed has the region that each one's service URL was last pointed at.
	repointed map[string]string
	// home is the region that was last seen to serve, under autoFailover.
	home string
}

func newMover(p *plan.Plan, ns *namespace, s *site, r *recorder) *mover {
	m := &mover{plan: p, admin: ns.admin, namespace: ns, site: s, recorder: r, repointed: map[string]string{}}
	if p.Automatic() {
		m.home = p.AutoFailover[0]
	}
	return m
}

func failoverPath(namespace string) string { return "/geminga/v1/failover/" + namespace }

// failoverStep is what the route says each time it is asked to go on.
type failoverStep struct {
	Stage, Detail string
	Checks        []struct{ Name, Result, Detail string }
}

func (s failoverStep) problems() (problems []string) {
	for _, check := range s.Checks {
		if check.Result == "failed" {
			problems = append(problems, check.Name+": "+check.Detail)
		}
	}
	return problems
}

// move asks the target until the move is done. One that is refused is asked for again, as an operator would.
func (m *mover) move(ctx context.Context, move judge.Move, undo bool) (remark string, err error) {
	request := map[string]any{"from": move.From, "to": move.To, "force": move.Forced && !undo, "undo": undo}
	began := time.Now()
	m.endAssignments()
	err = m.admin.retry(ctx, func() error {
		var step failoverStep
		if err := m.admin.call(ctx, move.To, http.MethodPost, failoverPath(m.namespace.name), request, &step); err != nil || step.Stage == "done" {
			return err
		}
		return fmt.Errorf("it is at %q: %s", step.Stage, strings.Join(append(step.problems(), step.Detail), "; "))
	})
	return fmt.Sprintf("took %.1f s", time.Since(began).Seconds()), err
}

// assign tells the judge where each region's clients are from now on.
func (m *mover) assign() {
	for _, region := range m.plan.Regions {
		m.recorder.history.Assignments = append(m.recorder.history.Assignments, judge.Assignment{Region: region, Host: m.hostOf(region), Span: judge.Span{From: m.recorder.load.Now()}})
	}
}

// endAssignments tells the judge that it is not known where the clients are, until the next assign.
func (m *mover) endAssignments() {
	for i, assignment := range m.recorder.history.Assignments {
		m.recorder.history.Assignments[i].Until = cmp.Or(assignment.Until, m.recorder.load.Now())
	}
}

// hostOf names the region that is to serve the clients of another.
func (m *mover) hostOf(region string) string {
	host := cmp.Or(m.home, m.repointed[region], region)
	for _, move := range m.moves {
		if move.From == host {
			host = move.To
		}
	}
	return host
}

func (m *mover) failOver(ctx context.Context, move judge.Move) (remark string, err error) {
	if move.Forced {
		outage, down := m.site.outages[move.From]
		if !down {
			return "", fmt.Errorf("%s is running; kill it first", move.From)
		}
		m.recorder.noteBreak(outage, func(b *judge.Break) { b.Left = true })
	}
	m.recorder.history.Moves, m.moves = append(m.recorder.history.Moves, move), append(m.moves, move)
	if remark, err = m.move(ctx, move, false); err != nil {
		return "", err
	}
	if move.Forced {
		m.site.pointClients(move.From, move.To)
	}
	m.assign()
	return remark, nil
}

func (m *mover) failBack(ctx context.Context, region string) (remark string, err error) {
	i := slices.IndexFunc(m.moves, func(m judge.Move) bool { return m.From == region })
	if i < 0 {
		return "", fmt.Errorf("the clients of %s have not been moved", region)
	}
	move := m.moves[i]
	if move.Forced {
		// Until the region has heard that it was left, it would serve the clients itself.
		err := m.admin.retry(ctx, func() error {
			var here, there string
			err := errors.Join(
				m.admin.call(ctx, move.From, http.MethodGet, failoverPath(m.namespace.name), nil, &here),
				m.admin.call(ctx, move.To, http.MethodGet, failoverPath(m.namespace.name), nil, &there),
			)
			if err == nil && here != there {
				return fmt.Errorf("%s has not heard of the move", region)
			}
			return err
		})
		if err != nil {
			return "", err
		}
		m.site.pointClients(region, region)
	}
	if remark, err = m.move(ctx, move, true); err == nil {
		m.moves = slices.Delete(m.moves, i, i+1)
		m.assign()
	}
	return remark, err
}

// repoint has the service URL of a region's clients lead to another, as a balancer or a change in DNS would. No region is told.
func (m *mover) repoint(ctx context.Context, of, to string) error {
	left, began := m.hostOf(of), m.recorder.load.Now()
	m.endAssignments()
	m.recorder.history.Moves = append(m.recorder.history.Moves, judge.Move{From: of, To: to})
	m.site.pointClients(of, to)
	m.repointed[of] = to
	if outage, down := m.site.outages[left]; down {
		m.recorder.noteBreak(outage, func(b *judge.Break) { b.Left = true })
	} else if left != m.hostOf(of) {
		if err := m.admin.retry(ctx, func() error { return m.namespace.unloadClients(ctx, of, left) }); err != nil {
			return err
		}
		m.recorder.history.Breaks = append(m.recorder.history.Breaks, judge.Break{Region: left, From: began, Until: m.recorder.load.Now()})
	}
	m.assign()
	return nil
}

// undoMoves returns the steps that would bring every region's clients back.
func (m *mover) undoMoves() (steps []plan.Step) {
	for _, move := range slices.Backward(m.moves) {
		steps = append(steps, plan.Step{Verb: "failback", Words: []string{move.From}})
	}
	for _, region := range m.plan.Regions {
		if cmp.Or(m.repointed[region], region) != region {
			steps = append(steps, plan.Step{Verb: "repoint", Words: []string{region, region}})
		}
	}
	return steps
}

// How a drill follows a namespace that fails over by itself. It learns the home as a client does: from who gives receipts.

const autoFailoverPolicy = "autoFailover"

// awaitHome waits until one of the regions serves, and every client has made progress. If that is another
// region than before, the judge is told that the home was lost at some time since the last fault began.
func (m *mover) awaitHome(ctx context.Context, regions []string) (remark string, err error) {
	home, began := "", m.recorder.load.Now()
	err = m.admin.retry(ctx, func() error {
		home = m.recorder.load.Serving(regions, began)
		if home == "" {
			return fmt.Errorf("none of %v serves the namespace", regions)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	m.endAssignments()
	if home != m.home {
		from := m.recorder.history.Assignments[len(m.recorder.history.Assignments)-1].Until
		m.recorder.history.Breaks = append(m.recorder.history.Breaks, judge.Break{Region: m.home, From: from, Until: m.recorder.load.Now(), Left: true})
	}
	m.home = home
	m.recorder.awaitProgress(ctx, m.plan.Regions)
	m.assign()
	return fmt.Sprintf("%s serves every client after %.1f s", home, (m.recorder.load.Now() - began).Seconds()), ctx.Err()
}

// expectUnmoved has the judge hold every message since the home was last seen to have been written there.
func (m *mover) expectUnmoved(ctx context.Context) (remark string, err error) {
	assignments := m.recorder.history.Assignments
	for i := len(assignments) - len(m.plan.Regions); i < len(assignments); i++ {
		assignments[i].Until = 0
	}
	return m.awaitHome(ctx, []string{m.home})
}

// bringHome makes a region the home by a planned move, unless it is.
func (m *mover) bringHome(ctx context.Context, region string) (remark string, err error) {
	if remark, err = m.awaitHome(ctx, m.plan.AutoFailover); err != nil || m.home == region {
		return remark, err
	}
	if remark, err = m.move(ctx, judge.Move{From: m.home, To: region}, false); err != nil {
		return "", err
	}
	m.home = region
	_, err = m.awaitHome(ctx, []string{region})
	return remark, err
}

// endAutoFailover lets each region answer for itself again, so that its own logs can be read.
func (m *mover) endAutoFailover(ctx context.Context) error {
	m.endAssignments()
	err := m.admin.retry(ctx, func() error {
		return m.admin.call(ctx, m.plan.Regions[0], http.MethodDelete, m.namespace.policyPath(autoFailoverPolicy), nil, nil)
	})
	if err != nil {
		return err
	}
	return m.admin.retry(ctx, func() error {
		for _, region := range m.plan.Regions {
			if owner, err := m.site.owner(ctx, m.admin, m.namespace.name, region); err != nil {
				return err
			} else if !slices.Contains(m.plan.NodesOf(region), owner) {
				return fmt.Errorf("with no %s, the lookups of %s still lead to %s", autoFailoverPolicy, region, owner)
			}
		}
		return nil
	})
}
