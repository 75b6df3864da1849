package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

const (
	lostEntriesPath = "/lostEntries"
	// The status names this many ledgers, and this many runs of entries in each.
	maxLossesInStatus = 20
)

func (a *api) listLostEntries(r *request) (any, error) {
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	reports, err := mapConcurrently(targets, func(name names.Topic) (losses.Report, error) { return a.lostEntriesOf(r, name, len(targets) > 1) })
	return mergeReports(reports), err
}

func (a *api) lostEntriesOf(r *request, name names.Topic, partition bool) (losses.Report, error) {
	report, err := atOwner(a, r, name, forwardedCall{method: get, path: lostEntriesPath}, func() (losses.Report, error) { return a.Losses.List(r.ctx, name) })
	if partition {
		err = ignoreStatus(http.StatusNotFound, err) // it has never been used
	}
	return report, err
}

// giveUpLostEntries gives up a topic's lost entries. The query's maxEntries is how many the caller was shown, so that
// it gives up no more than it agreed to.
func (a *api) giveUpLostEntries(r *request) (any, error) {
	most, err := parseInt(cmp.Or(r.query.Get("maxEntries"), fmt.Sprint(math.MaxInt64)), "maxEntries", 0)
	if err != nil {
		return nil, err
	}
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	force, limits, partitioned := r.boolQuery("force"), []int64{most}, len(targets) > 1
	if partitioned {
		// A refusal must not come after some partitions have given theirs up.
		reports, err := mapConcurrently(targets, func(name names.Topic) (losses.Report, error) { return a.lostEntriesOf(r, name, true) })
		all := mergeReports(reports)
		if err == nil && !force {
			err = all.Refusal()
		}
		if err == nil && all.Entries > most {
			err = fmt.Errorf("%w, because %d entries have no sound copy by now: look again", losses.ErrNotGivenUp, all.Entries)
		}
		if err != nil {
			return nil, asConflict(err)
		}
		var affected []names.Topic
		limits = nil
		for i, report := range reports {
			if len(report.Ledgers)+len(report.Notices) > 0 {
				affected, limits = append(affected, targets[i]), append(limits, report.Entries)
			}
		}
		targets = affected
	}
	// One at a time, since partitions share their schemas.
	var reports []losses.Report
	for i, name := range targets {
		c := forwardedCall{method: post, path: fmt.Sprintf("%s?force=%t&maxEntries=%d", lostEntriesPath, force, limits[i])}
		report, err := atOwner(a, r, name, c, func() (losses.Report, error) {
			report, err := a.Losses.GiveUp(r.ctx, name, force, limits[i])
			return report, asConflict(err)
		})
		if partitioned {
			err = ignoreStatus(http.StatusNotFound, err) // it has never been used, and had only a schema to lose
		}
		if err != nil {
			return nil, err
		}
		reports = append(reports, report)
	}
	return mergeReports(reports), nil
}

func asConflict(err error) error {
	if errors.Is(err, losses.ErrNotGivenUp) {
		return statusErrorf(http.StatusConflict, "%v", err)
	}
	return err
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

// lossProblems describes the region's lost entries, for its status.
func (a *api) lossProblems(ctx context.Context) (problems []string) {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	lost, notices, err := a.Losses.Survey(ctx)
	for _, l := range lost {
		problems = append(problems, describeLoss(l))
	}
	for _, name := range slices.SortedFunc(maps.Keys(notices), func(a, b names.Topic) int { return cmp.Compare(a.String(), b.String()) }) {
		problems = append(problems, fmt.Sprintf("topic %s: %s; %s clears this", name, strings.Join(notices[name], "; "), giveUpCommand(name.String())))
	}
	if more := len(problems) - maxLossesInStatus; more > 0 {
		problems = append(problems[:maxLossesInStatus], fmt.Sprintf("%d more ledgers have entries with no sound copy; `geminga ledgers verify` lists them", more))
	}
	if err != nil {
		problems = append(problems, fmt.Sprintf("some ledgers may have lost entries, and could not be looked into: %v", err))
	}
	return problems
}

func giveUpCommand(topic string) string {
	return "`geminga ledgers give-up " + strings.TrimPrefix(topic, "persistent://") + "`"
}

func describeLoss(l losses.Ledger) string {
	what := fmt.Sprint("ledger ", l.Ledger)
	switch {
	case l.Cursor != "":
		what += fmt.Sprintf(" (cursor %s)", l.Cursor)
	case l.Component != "managed-ledger":
		what += " (" + l.Component + ")"
	}
	switch l.Count {
	case 0:
		what = "the end of " + what
	case 1:
		what = fmt.Sprintf("entry %d of %s", l.Entries[0][0], what)
	default:
		what = fmt.Sprintf("%d entries (%s) of %s", l.Count, storage.RangesText(l.Entries), what)
	}
	if len(l.UnreachableNodes) > 0 {
		return fmt.Sprintf("topic %s: no sound copy of %s is within reach; bring back node %s, or else see %s",
			l.Topic, what, strings.Join(l.UnreachableNodes, ", "), giveUpCommand(l.Topic))
	}
	return fmt.Sprintf("topic %s: no sound copy of %s is left here; unless another region gives it back, see %s", l.Topic, what, giveUpCommand(l.Topic))
}
