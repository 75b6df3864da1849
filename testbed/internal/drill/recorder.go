package drill

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

// recorder holds the clients, and the history in which the steps note what the judge must know of them.
type recorder struct {
	load     *workload.Workload
	history  judge.History
	patience time.Duration
}

func (r *recorder) awaitProgress(ctx context.Context, regions []string) {
	since := r.load.Now()
	r.await(ctx, since, func() error { return r.load.Progressed(regions, since) })
}

// await leaves a stall for the judge if the clients do not show progress in time.
func (r *recorder) await(ctx context.Context, since time.Duration, progressed func() error) {
	if err := poll.Until(ctx, r.patience, pollInterval, progressed); err != nil {
		r.history.Stalls = append(r.history.Stalls, fmt.Sprintf("from %.1f s: %v", since.Seconds(), err))
	}
}

// noteBreak tells the judge that the producers of a region that is down will go on without what it knew.
func (r *recorder) noteBreak(outage judge.Break, describe func(*judge.Break)) {
	h := &r.history
	i := slices.IndexFunc(h.Breaks, func(known judge.Break) bool { return known.Region == outage.Region && known.From == outage.From })
	if i < 0 {
		i, h.Breaks = len(h.Breaks), append(h.Breaks, outage)
	}
	describe(&h.Breaks[i])
}
