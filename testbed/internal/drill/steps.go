package drill

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
	"github.com/geminga-mq/geminga/testbed/internal/review"
)

// faultVerbs are the verbs that a report counts.
var faultVerbs = []string{
	"kill", "stop", "pause", "cut", "cut-one-way", "isolate", "wipe", "corrupt", "truncate", "skew",
	"power-off", "fill", "hoard", "failover", "force-failover", "upgrade", "downgrade",
	"kill-majority", "grow", "starve", "damage", "put-back", "fill-metadata", "repoint", "isolate-outbound", "isolate-inbound",
}

// take carries out a step, and puts it on the timeline.
func (e *exercise) take(ctx context.Context, step plan.Step) error {
	if step.Verb == "wait" {
		// Each seed meets the deployment's timers at other moments.
		return poll.Sleep(ctx, time.Duration(float64(step.Duration())*(0.8+0.4*e.random.Float64())))
	}
	if e.site != nil {
		step = e.faults.resolve(step)
	}
	event := review.Event{At: seconds(e.recorder.load.Now()), Step: step.String(), Fault: slices.Contains(faultVerbs, step.Verb)}
	e.recorder.history.Steps = append(e.recorder.history.Steps, e.recorder.load.Now())
	if event.Fault && e.plan.Automatic() {
		e.mover.endAssignments()
	}
	remark, err := e.carryOut(ctx, step)
	if err != nil {
		remark, err = "failed", fmt.Errorf("the step `%v` failed: %w", step, err)
	} else if event.Fault {
		e.result.Faults++
	}
	event.Until, event.Remark, event.Impaired = seconds(e.recorder.load.Now()), strings.ReplaceAll(remark, "\n", "; "), len(e.undoing()) > 0
	e.result.Events = append(e.result.Events, event)
	remark = event.Remark
	if remark != "" {
		remark = " (" + remark + ")"
	}
	fmt.Fprintf(e.Steps, "%6.1f s  %s%s\n", event.At, event.Step, remark)
	return err
}

func (e *exercise) carryOut(ctx context.Context, step plan.Step) (remark string, err error) {
	if e.site != nil {
		e.faults.noteTroubles()
		defer e.faults.noteTroubles()
	}
	switch words := step.Words; step.Verb {
	case "progress":
		if len(words) == 0 {
			words = e.plan.Regions
		}
		e.recorder.awaitProgress(ctx, words)
		return "", ctx.Err()
	case "repaired":
		return "", e.ledgers.awaitRepair(ctx)
	case "agree":
		return "", e.namespace.awaitAgreement(ctx)
	case "policy", "topic-policy":
		return "", e.namespace.changePolicy(ctx, step)
	case "failover", "force-failover":
		return e.mover.failOver(ctx, judge.Move{From: words[0], To: words[1], Forced: step.Verb == "force-failover", Unfinalized: e.plan.Uses("upgrade")})
	case "failback":
		if e.plan.Automatic() {
			return e.mover.bringHome(ctx, words[0])
		}
		return e.mover.failBack(ctx, words[0])
	case "home":
		return e.mover.awaitHome(ctx, words)
	case "unmoved":
		return e.mover.expectUnmoved(ctx)
	case "repoint":
		return "", e.mover.repoint(ctx, words[0], words[1])
	}
	return e.faults.inject(ctx, step)
}

// undoing returns the steps that would end every fault that is in effect.
func (e *exercise) undoing() (steps []plan.Step) {
	if e.site != nil {
		steps = e.faults.undoFaults()
	}
	return append(steps, e.mover.undoMoves()...)
}
