package ops

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/words"
)

// Topics creates topics, adds partitions to them, and acts on all of a topic's logs.
type Topics struct {
	*Options
	reader        *Reader
	subscriptions *Subscriptions
}

// Create makes a topic without partitions.
func (o *Topics) Create(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	if exists, err := o.Lookup.Exists(ctx, t.Name); err != nil {
		return err
	} else if exists || t.Partitions > 0 {
		return errcode.Exists.Errorf("topic %s already exists", t.Name)
	}
	return doAtOwner(ctx, o.Options, caller, t.Name, call(CreateTopicRoute), func() error {
		return o.Topics.WithTopicLimit(ctx, t.Name.Namespace, 1, func() error {
			_, err := o.Topics.Open(ctx, t.Name, true)
			return err
		})
	})
}

// CreatePartitioned records a topic's partition count. A partition gets its log when it is first used.
func (o *Topics) CreatePartitioned(ctx context.Context, t Topic, count int) error {
	if events.IsTopic(t.Name) {
		return errcode.NotAllowed.Errorf("%s holds the topic policies of its namespace, and cannot have partitions", t.Name)
	}
	if t.Partitions > 0 {
		return errcode.Exists.Errorf("the partitioned topic %s already exists", t.Name)
	}
	if exists, err := o.Storage.HasLog(ctx, t.Name.LogName()); err != nil {
		return err
	} else if exists {
		return errcode.Exists.Errorf("topic %s already exists, without partitions", t.Name)
	}
	return o.Topics.WithTopicLimit(ctx, t.Name.Namespace, count, func() error { return o.Catalog.Partitions.Create(ctx, t.Name, count) })
}

// Grow raises the partition count. If the first partition has durable subscriptions, it loads the new partitions at
// once, so that they inherit them, and waits until the replicated ones are replicated there too.
func (o *Topics) Grow(ctx context.Context, caller adminrpc.Caller, t Topic, count int) error {
	if err := t.RequirePartitions(); errcode.Of(err) == errcode.NotFound {
		return errcode.Conflict.Wrap(err)
	} else if err != nil {
		return err
	}
	if count < t.Partitions {
		return errcode.Unprocessable.Errorf("topic %s has %s, and the number cannot be lowered to %d", t.Name, words.Plural(t.Partitions, "partition", "partitions"), count)
	}
	first, err := o.reader.Stats(ctx, caller, t.Name.WithPartition(0))
	if err != nil {
		return err
	}
	had := t.Partitions
	if terminated, err := o.Directory.IsTerminated(ctx, t.Name); err != nil {
		return err
	} else if terminated && count > had {
		return errcode.NotAllowed.Errorf("topic %s has been terminated, so it takes no more partitions", t.Name)
	}
	grow := func() error { return o.Catalog.Partitions.Grow(ctx, t.Name, count) }
	if err := o.Topics.WithTopicLimit(ctx, t.Name.Namespace, count-had, grow); err != nil {
		return err
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(first.Subscriptions)), func(s stats.Subscription) bool { return s.IsDurable }) {
		return nil
	}
	if had >= count { // the request is repeated, to finish one that failed
		if had, err = o.Directory.FirstAddedPartition(ctx, t.Name); err != nil {
			return err
		}
	}
	t.Partitions = count
	return tasks.All(t.Logs()[min(had, count):], func(name names.Topic) error {
		partition := Topic{Name: name}
		inherited, err := o.reader.Subscriptions(ctx, caller, partition)
		for _, subscription := range inherited {
			if err == nil && first.Subscriptions[subscription].IsReplicated {
				err = o.awaitReplicated(ctx, caller, Subscription{partition, subscription})
			}
		}
		return err
	})
}

// awaitReplicated waits for the first partition's owner to replicate a subscription on a new partition. Doing that
// here would give it the current time, and so undo an unsubscribe that is still on its way from another region.
func (o *Topics) awaitReplicated(ctx context.Context, caller adminrpc.Caller, s Subscription) error {
	if o.Node.RegionVersion() < version.V2 { // the first partition's owner may not do so
		return o.subscriptions.SetReplicated(ctx, caller, s, true)
	}
	return adminrpc.Retry(ctx, caller, func() error {
		found, err := o.reader.Stats(ctx, caller, s.Topic.Name)
		if state, exists := found.Subscriptions[s.Name]; err == nil && exists && !state.IsReplicated {
			return fmt.Errorf("subscription %q is not replicated on %s yet", s.Name, s.Topic.Name)
		}
		return err
	})
}

// CreateMissedPartitions makes the log of each partition that has none, with the subscriptions that it inherits.
func (o *Topics) CreateMissedPartitions(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	if err := t.RequirePartitions(); err != nil {
		return err
	}
	_, err := o.reader.Subscriptions(ctx, caller, t) // asking loads each
	return err
}

// Unload closes a topic, so that its clients attach again.
func (o *Topics) Unload(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return tasks.All(t.Logs(), func(name names.Topic) error {
		return doAtOwner(ctx, o.Options, caller, name, call(UnloadTopicRoute), func() error { return o.Topics.Unload(ctx, name) })
	})
}

// Terminate makes a topic take no more messages, and returns the id of the last in each of its logs. AllPartitions
// says that the call is for a whole partitioned topic, or is a part of one that is.
func (o *Topics) Terminate(ctx context.Context, caller adminrpc.Caller, t Topic, allPartitions bool) ([]topic.MessageID, error) {
	c := call(TerminateRoute).withQuery("allPartitions=%t", allPartitions)
	return withEachLog(ctx, o.Options, caller, t, c, func(t *topic.Topic) (topic.MessageID, error) { return t.Terminate(ctx, allPartitions) })
}

func (o *Topics) Truncate(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, call(TruncateRoute), func(t *topic.Topic) error { return t.Truncate(ctx) })
}

func (o *Topics) Trim(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, call(TrimRoute).sinceV2("trimming on request"), func(t *topic.Topic) error { return t.Trim(ctx) })
}

func (o *Topics) Compact(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, call(CompactRoute), (*topic.Topic).Compact)
}

func (o *Topics) DropCompacted(ctx context.Context, caller adminrpc.Caller, t Topic) error {
	return o.changeEach(ctx, caller, t, call(DropCompactedRoute), func(t *topic.Topic) error { return t.Compaction().Drop() })
}

func (o *Topics) changeEach(ctx context.Context, caller adminrpc.Caller, t Topic, c ownerCall, work func(*topic.Topic) error) error {
	return tasks.All(t.Logs(), func(name names.Topic) error { return changeAtOwner(ctx, o.Options, caller, name, c, work) })
}

func (r *Reader) LostEntries(ctx context.Context, caller adminrpc.Caller, t Topic) (adminapi.LossReport, error) {
	reports, err := r.lostEntriesByLog(ctx, caller, t)
	return mergeReports(reports), err
}

func (r *Reader) lostEntriesByLog(ctx context.Context, caller adminrpc.Caller, t Topic) ([]adminapi.LossReport, error) {
	return tasks.Map(t.Logs(), func(name names.Topic) (adminapi.LossReport, error) {
		report, err := atOwner(ctx, r.Options, caller, name, call(LostEntriesRoute), func() (adminapi.LossReport, error) { return r.Losses.List(ctx, name) })
		if t.Partitions > 1 {
			err = errcode.Ignore(errcode.NotFound, err) // it has never been used
		}
		return report, err
	})
}

// GiveUpLostEntries gives up a topic's lost entries, unless there are more than the caller was shown and agreed to.
func (o *Topics) GiveUpLostEntries(ctx context.Context, caller adminrpc.Caller, t Topic, force bool, most int64) (none adminapi.LossReport, _ error) {
	targets, limits := t.Logs(), []int64{most}
	if t.Partitions > 1 {
		// A refusal must not come after some partitions have given theirs up.
		reports, err := o.reader.lostEntriesByLog(ctx, caller, t)
		all := mergeReports(reports)
		if err == nil && !force {
			err = all.Refusal()
		}
		if err == nil && all.Entries > most {
			err = fmt.Errorf("%w, because %s no sound copy by now: look again", adminapi.ErrNotGivenUp, words.Plural(all.Entries, "entry has", "entries have"))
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
	var reports []adminapi.LossReport
	for i, name := range targets {
		c := call(GiveUpRoute).withQuery("force=%t&maxEntries=%d", force, limits[i])
		report, err := atOwner(ctx, o.Options, caller, name, c, func() (adminapi.LossReport, error) { return o.Losses.GiveUp(ctx, name, force, limits[i]) })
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

func mergeReports(reports []adminapi.LossReport) adminapi.LossReport {
	all := adminapi.LossReport{Ledgers: []adminapi.LostLedger{}, Notices: []string{}}
	for _, report := range reports {
		all.GivenUp += report.GivenUp
		all.Notices = append(all.Notices, report.Notices...)
		for _, l := range report.Ledgers {
			if !slices.ContainsFunc(all.Ledgers, func(listed adminapi.LostLedger) bool { return listed.Ledger == l.Ledger }) {
				all.Entries += l.Count
				all.Ledgers = append(all.Ledgers, l)
			}
		}
	}
	return all
}
