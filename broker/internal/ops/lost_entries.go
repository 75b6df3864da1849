package ops

import (
	"context"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// LostEntries lists the entries of a topic that have no sound copy.
func (r *Reader) LostEntries(ctx context.Context, caller adminrpc.Caller, t Topic) (losses.Report, error) {
	reports, err := r.lostEntriesByLog(ctx, caller, t)
	return mergeReports(reports), err
}

func (r *Reader) lostEntriesByLog(ctx context.Context, caller adminrpc.Caller, t Topic) ([]losses.Report, error) {
	return tasks.Map(t.Logs(), func(name names.Topic) (losses.Report, error) {
		report, err := atOwner(ctx, r.owners, caller, name, call(LostEntriesRoute), func() (losses.Report, error) { return r.losses.List(ctx, name) })
		if t.Partitions > 1 {
			err = errcode.Ignore(errcode.NotFound, err) // it has never been used
		}
		return report, err
	})
}

// GiveUpLostEntries gives up a topic's lost entries, unless there are more than the caller was shown and agreed to.
func (o *Topics) GiveUpLostEntries(ctx context.Context, caller adminrpc.Caller, t Topic, force bool, most int64) (none losses.Report, _ error) {
	targets, limits := t.Logs(), []int64{most}
	if t.Partitions > 1 {
		// A refusal must not come after some partitions have given theirs up.
		reports, err := o.reader.lostEntriesByLog(ctx, caller, t)
		all := mergeReports(reports)
		if err == nil && !force {
			err = all.Refusal()
		}
		if err == nil && all.Entries > most {
			err = fmt.Errorf("%w, because %d entries have no sound copy by now: look again", losses.ErrNotGivenUp, all.Entries)
		}
		if err != nil {
			return none, err
		}
		targets, limits = nil, nil
		for i, report := range reports {
			if len(report.Ledgers)+len(report.Notices) > 0 {
				targets, limits = append(targets, t.Name.WithPartition(i)), append(limits, report.Entries)
			}
		}
	}
	// One at a time, since partitions share their schemas.
	var reports []losses.Report
	for i, name := range targets {
		c := call(GiveUpRoute).withQuery("force=%t&maxEntries=%d", force, limits[i])
		report, err := atOwner(ctx, o.owners, caller, name, c, func() (losses.Report, error) { return o.losses.GiveUp(ctx, name, force, limits[i]) })
		if t.Partitions > 1 {
			err = errcode.Ignore(errcode.NotFound, err) // it has never been used, and had only a schema to lose
		}
		if err != nil {
			return none, err
		}
		reports = append(reports, report)
	}
	return mergeReports(reports), nil
}

func mergeReports(reports []losses.Report) losses.Report {
	all := losses.Report{Ledgers: []losses.Ledger{}, Notices: []string{}}
	for _, report := range reports {
		all.GivenUp += report.GivenUp
		all.Notices = append(all.Notices, report.Notices...)
		for _, l := range report.Ledgers {
			if !slices.ContainsFunc(all.Ledgers, func(listed losses.Ledger) bool { return listed.Ledger == l.Ledger }) {
				all.Entries += l.Count
				all.Ledgers = append(all.Ledgers, l)
			}
		}
	}
	return all
}
