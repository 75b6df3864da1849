package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// leastReadBack is how long the logs get to be read back, however short a plan's patience with recovery is.
const leastReadBack = 15 * time.Second

// settle stops the producers, and reads everything back until the checks hold or patience runs out.
// What was read is never forgotten, so waiting can only mend what was late.
func (e *exercise) settle(ctx context.Context) error {
	h := &e.recorder.history
	e.recorder.load.StopSending()
	h.Stopped = e.recorder.load.Now()
	err := e.admin.retry(ctx, e.recorder.load.Answered)
	if err == nil {
		e.recorder.load.SendLast()
		err = e.admin.retry(ctx, e.recorder.load.Answered)
	}
	if err != nil {
		h.Stalls = append(h.Stalls, err.Error())
	}
	if e.plan.Automatic() {
		if err := e.mover.endAutoFailover(ctx); err != nil {
			h.Redirected = e.plan.Regions
			e.judge(ctx)
			return fmt.Errorf("the regions' logs could not be read back: %w", err)
		}
	} else {
		// There are some only if a step that was to bring them back has failed.
		h.Redirected = slices.DeleteFunc(slices.Clone(e.plan.Regions), func(region string) bool { return e.mover.hostOf(region) == region })
	}
	e.recorder.load.Audit()
	if unread := e.readBack(ctx); unread != nil {
		e.judge(ctx)
		if judge.ReadBack(h) != nil {
			return cmp.Or(ctx.Err(), unread)
		}
	}
	_ = e.admin.retry(ctx, func() error { // the checks say what is wrong
		e.judge(ctx)
		if !judge.Holds(e.result.Checks) {
			return errors.New("a check fails")
		}
		return nil
	})
	return cmp.Or(ctx.Err(), judge.ReadBack(h))
}

// readBack waits until every log has been read to its end. A region's compacted topic is first compacted once more.
func (e *exercise) readBack(ctx context.Context) error {
	var uncompacted []string
	if e.plan.Runs(plan.Compaction) {
		uncompacted = slices.Clone(e.plan.Regions)
	}
	asked := map[string]bool{}
	return poll.Until(ctx, max(e.plan.Patience, leastReadBack), pollInterval, func() (err error) {
		uncompacted = slices.DeleteFunc(uncompacted, func(region string) bool {
			if unfinished := e.namespace.compact(ctx, region, asked); unfinished != nil {
				err = errors.Join(err, fmt.Errorf("%s has not compacted %s: %w", region, workload.Compacted, unfinished))
				return false
			}
			e.recorder.load.AuditCompacted(region)
			return true
		})
		e.recorder.load.Record(&e.recorder.history)
		return errors.Join(judge.ReadBack(&e.recorder.history), err)
	})
}

// judge completes the history as it stands, and puts the verdicts and figures into the result.
func (e *exercise) judge(ctx context.Context) {
	h := &e.recorder.history
	h.Changes, h.Policies = e.namespace.changes, e.namespace.readPolicies(ctx)
	h.Ledgers, h.Untrimmed = e.ledgers.readLedgers(ctx)
	h.Backlogs = e.namespace.readBacklogs(ctx, h.Logs)
	h.Statuses, h.Troubles = e.statuses.all(), e.ledgers.troubles.all
	if e.site != nil {
		h.Crashes = append(e.site.crashes.lines(), e.site.panics()...)
		e.faults.noteTroubles()
		h.Troubles = slices.Concat(e.faults.troubles.all, h.Troubles)
	}
	e.recorder.load.Record(h)
	e.result.Checks, e.result.Figures = judge.Judge(h), judge.Measure(h)
}
