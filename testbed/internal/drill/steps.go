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
	"github.com/geminga-mq/geminga/testbed/internal/review"
)

// faults are the verbs that a report counts.
var faults = []string{
	"kill", "stop", "pause", "cut", "cut-one-way", "isolate", "wipe", "corrupt", "truncate", "skew",
	"power-off", "fill", "hoard", "failover", "force-failover", "upgrade", "downgrade",
	"kill-majority", "grow", "starve", "damage", "put-back", "fill-metadata", "repoint", "isolate-outbound", "isolate-inbound",
}

// take carries out a step, and puts it on the timeline.
func (e *exercise) take(ctx context.Context, step plan.Step) error {
	if step.Verb == "wait" {
		// Each seed meets the deployment's timers at other moments.
		return sleep(ctx, time.Duration(float64(step.Duration())*(0.8+0.4*e.random.Float64())))
	}
	if e.site != nil {
		step = e.site.resolve(step)
	}
	event := review.Event{At: seconds(e.load.Now()), Step: step.String(), Fault: slices.Contains(faults, step.Verb)}
	e.history.Steps = append(e.history.Steps, e.load.Now())
	if event.Fault && e.plan.Automatic() {
		e.endPostings()
	}
	e.noteTroubles()
	remark, err := e.carryOut(ctx, step)
	e.noteTroubles()
	if err != nil {
		remark, err = "failed", fmt.Errorf("the step `%v` failed: %w", step, err)
	} else if event.Fault {
		e.result.Faults++
	}
	event.Until, event.Remark, event.Impaired = seconds(e.load.Now()), strings.ReplaceAll(remark, "\n", "; "), len(e.undoing()) > 0
	e.result.Events = append(e.result.Events, event)
	remark = event.Remark
	if remark != "" {
		remark = " (" + remark + ")"
	}
	fmt.Fprintf(e.Steps, "%6.1f s  %s%s\n", event.At, event.Step, remark)
	return err
}

func (e *exercise) carryOut(ctx context.Context, step plan.Step) (remark string, err error) {
	switch words := step.Words; step.Verb {
	case "progress":
		if len(words) == 0 {
			words = e.plan.Regions
		}
		e.awaitProgress(ctx, words)
		return "", ctx.Err()
	case "repaired":
		return "", e.awaitRepair(ctx)
	case "agree":
		return "", e.awaitAgreement(ctx)
	case "policy", "topic-policy":
		return "", e.changePolicy(ctx, step)
	case "failover", "force-failover":
		return e.failOver(ctx, judge.Move{From: words[0], To: words[1], Forced: step.Verb == "force-failover", Unfinalized: e.plan.Uses("upgrade")})
	case "failback":
		if e.plan.Automatic() {
			return e.bringHome(ctx, words[0])
		}
		return e.failBack(ctx, words[0])
	case "home":
		return e.awaitHome(ctx, words)
	case "unmoved":
		return e.expectUnmoved(ctx)
	case "repoint":
		return "", e.repoint(ctx, words[0], words[1])
	}
	return e.inject(ctx, step)
}

// undoing returns the steps that would end every fault that is in effect.
func (e *exercise) undoing() (steps []plan.Step) {
	if e.site != nil {
		steps = e.site.undoing()
	}
	for _, move := range slices.Backward(e.moves) {
		steps = append(steps, plan.Step{Verb: "failback", Words: []string{move.From}})
	}
	for _, region := range e.plan.Regions {
		if cmp.Or(e.repointed[region], region) != region {
			steps = append(steps, plan.Step{Verb: "repoint", Words: []string{region, region}})
		}
	}
	return steps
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
func (e *exercise) move(ctx context.Context, move judge.Move, undo bool) (remark string, err error) {
	request := map[string]any{"from": move.From, "to": move.To, "force": move.Forced && !undo, "undo": undo}
	began := time.Now()
	e.endPostings()
	err = e.eventually(ctx, func() error {
		var step failoverStep
		if err := e.admin.call(ctx, move.To, http.MethodPost, failoverPath(e.namespace), request, &step); err != nil || step.Stage == "done" {
			return err
		}
		return fmt.Errorf("it is at %q: %s", step.Stage, strings.Join(append(step.problems(), step.Detail), "; "))
	})
	return fmt.Sprintf("took %.1f s", time.Since(began).Seconds()), err
}

// post tells the judge where each region's clients are from now on.
func (e *exercise) post() {
	for _, region := range e.plan.Regions {
		e.history.Postings = append(e.history.Postings, judge.Posting{Region: region, Host: e.hostOf(region), Span: judge.Span{From: e.load.Now()}})
	}
}

// endPostings tells the judge that it is not known where the clients are, until the next post.
func (e *exercise) endPostings() {
	for i, posting := range e.history.Postings {
		e.history.Postings[i].Until = cmp.Or(posting.Until, e.load.Now())
	}
}

// hostOf names the region that is to serve the clients of another.
func (e *exercise) hostOf(region string) string {
	host := cmp.Or(e.home, e.repointed[region], region)
	for _, move := range e.moves {
		if move.From == host {
			host = move.To
		}
	}
	return host
}

func (e *exercise) failOver(ctx context.Context, move judge.Move) (remark string, err error) {
	if move.Forced {
		if _, down := e.site.outages[move.From]; !down {
			return "", fmt.Errorf("%s is running; kill it first", move.From)
		}
		e.noteBreak(move.From, func(b *judge.Break) { b.Left = true })
	}
	e.history.Moves, e.moves = append(e.history.Moves, move), append(e.moves, move)
	if remark, err = e.move(ctx, move, false); err != nil {
		return "", err
	}
	if move.Forced {
		e.site.pointClients(move.From, move.To)
	}
	e.post()
	return remark, nil
}

func (e *exercise) failBack(ctx context.Context, region string) (remark string, err error) {
	i := slices.IndexFunc(e.moves, func(m judge.Move) bool { return m.From == region })
	if i < 0 {
		return "", fmt.Errorf("the clients of %s have not been moved", region)
	}
	move := e.moves[i]
	if move.Forced {
		// Until the region has heard that it was left, it would serve the clients itself.
		err := e.eventually(ctx, func() error {
			var here, there string
			err := errors.Join(
				e.admin.call(ctx, move.From, http.MethodGet, failoverPath(e.namespace), nil, &here),
				e.admin.call(ctx, move.To, http.MethodGet, failoverPath(e.namespace), nil, &there),
			)
			if err == nil && here != there {
				return fmt.Errorf("%s has not heard of the move", region)
			}
			return err
		})
		if err != nil {
			return "", err
		}
		e.site.pointClients(region, region)
	}
	if remark, err = e.move(ctx, move, true); err == nil {
		e.moves = slices.Delete(e.moves, i, i+1)
		e.post()
	}
	return remark, err
}

// noteBreak tells the judge that the producers of a region that is down will go on without what it knew.
func (e *exercise) noteBreak(region string, describe func(*judge.Break)) {
	h, outage := &e.history, e.site.outages[region]
	i := slices.IndexFunc(h.Breaks, func(known judge.Break) bool { return known.Region == region && known.From == outage.From })
	if i < 0 {
		i, h.Breaks = len(h.Breaks), append(h.Breaks, outage)
	}
	describe(&h.Breaks[i])
}
