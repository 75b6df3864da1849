package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// leastReadBack is how long the logs get to be read back, however short a plan's patience with recovery is.
const leastReadBack = 15 * time.Second

// settle stops the producers, and reads everything back until the checks hold or patience runs out.
// What was read is never forgotten, so waiting can only mend what was late.
func (e *exercise) settle(ctx context.Context) error {
	h := &e.history
	e.load.StopSending()
	h.Stopped = e.load.Now()
	err := e.eventually(ctx, e.load.Answered)
	if err == nil {
		e.load.SendLast()
		err = e.eventually(ctx, e.load.Answered)
	}
	if err != nil {
		h.Stalls = append(h.Stalls, err.Error())
	}
	if e.plan.Automatic() {
		if err := e.endAutoFailover(ctx); err != nil {
			e.judge(ctx)
			return fmt.Errorf("the regions' logs could not be read back: %w", err)
		}
	}
	e.load.Audit()
	if unread := e.readBack(ctx); unread != nil {
		e.judge(ctx)
		if judge.ReadBack(h) != nil {
			return cmp.Or(ctx.Err(), unread)
		}
	}
	_ = e.eventually(ctx, func() error { // the checks say what is wrong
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
	return eventually(ctx, max(e.plan.Patience, leastReadBack), func() (err error) {
		uncompacted = slices.DeleteFunc(uncompacted, func(region string) bool {
			if unfinished := e.compact(ctx, region, asked); unfinished != nil {
				err = errors.Join(err, fmt.Errorf("%s has not compacted %s: %w", region, workload.Compacted, unfinished))
				return false
			}
			e.load.AuditCompacted(region)
			return true
		})
		e.load.Record(&e.history)
		return errors.Join(judge.ReadBack(&e.history), err)
	})
}

// compact asks for a compaction unless it has, and says why that has not succeeded yet.
func (e *exercise) compact(ctx context.Context, region string, asked map[string]bool) error {
	path := e.topicPath(workload.Compacted) + "/compaction"
	if !asked[region] {
		if err := e.level(ctx, workload.Compacted); err != nil {
			return err
		}
		if err := e.admin.call(ctx, region, http.MethodPut, path, nil, nil); err != nil {
			return err
		}
		asked[region] = true
	}
	var compaction struct{ Status, LastError string }
	if err := e.admin.call(ctx, region, http.MethodGet, path, nil, &compaction); err != nil || compaction.Status == "SUCCESS" {
		return err
	}
	asked[region] = compaction.Status == "RUNNING"
	return fmt.Errorf("its status is %s %s", compaction.Status, compaction.LastError)
}

// level says which region has entries of a topic that a peer lacks.
func (e *exercise) level(ctx context.Context, topic string) error {
	for _, region := range e.plan.Regions {
		var stats struct {
			Replication map[string]struct{ ReplicationBacklog, RelayBacklog int64 }
		}
		if err := e.admin.call(ctx, region, http.MethodGet, e.topicPath(topic)+"/stats", nil, &stats); err != nil {
			return err
		}
		for peer, lag := range stats.Replication {
			if lag.ReplicationBacklog+lag.RelayBacklog > 0 {
				return fmt.Errorf("%s has entries that %s lacks", region, peer)
			}
		}
	}
	return nil
}

// judge completes the history as it stands, and puts the verdicts and figures into the result.
func (e *exercise) judge(ctx context.Context) {
	h := &e.history
	h.Policies = e.readPolicies(ctx)
	h.Ledgers, h.Untrimmed = e.readLedgers(ctx)
	h.Backlogs = e.readBacklogs(ctx)
	if e.site != nil {
		h.Crashes = append(e.site.crashes.lines(), e.site.panics()...)
	}
	e.noteTroubles()
	h.Statuses, h.Troubles = e.statuses.all(), slices.Concat(e.siteTroubles.all, e.ledgerTroubles.all)
	e.load.Record(h)
	e.result.Checks, e.result.Figures = judge.Judge(h), judge.Measure(h)
}

// readBacklogs leaves out a region that does not answer.
func (e *exercise) readBacklogs(ctx context.Context) map[string]int64 {
	backlogs := map[string]int64{}
	for _, log := range e.history.Logs {
		var stats struct {
			Subscriptions map[string]struct{ MsgBacklog int64 }
		}
		if !log.Compacted || e.admin.call(ctx, log.Region, http.MethodGet, e.topicPath(log.Topic)+"/stats", nil, &stats) != nil {
			continue
		}
		if subscription, ok := stats.Subscriptions[workload.CompactedSubscription]; ok {
			backlogs[log.Region] = subscription.MsgBacklog
		}
	}
	return backlogs
}
