// Package tombstones removes the records that deletes leave in the metadata, once every region has acted on them.
//
// The collector of each region's first broker asks the other regions which tombstones they still need, and archives
// the rest. A tombstone is needed while any region has not heard of its delete, or still has a log that the delete has
// ended.
package tombstones

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/audit"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

const (
	subject = "tombstones"

	// interval is the pause between rounds. While some region still needs a tombstone, it doubles up to maxInterval.
	interval, maxInterval = 3 * time.Second, 5 * time.Minute
	roundTimeout          = time.Minute
	maxPerRequest         = 2000
	// reviewInterval is how often leftovers are looked for anyway: a namespace may come and go between two rounds.
	reviewInterval = 10 * time.Minute
)

// collector archives a region's tombstones if its node is the first broker by name, and answers other regions' in any
// case. Two that work at once only repeat each other.
type collector struct {
	*registry.Registry
	// changed says that the catalog has changed or a link has come up since the last round.
	changed atomic.Bool

	// Only the rounds use these. due is zero while nothing is left over.
	due    time.Time
	pauses tasks.Backoff
	// known has the tenants and namespaces as they were at the last review that left nothing, which was at reviewed.
	known    []string
	reviewed time.Time
}

// Start runs a collector until stop is called.
func Start(topics *registry.Registry) (stop func()) {
	c := &collector{Registry: topics, pauses: tasks.Backoff{Min: interval, Max: maxInterval}}
	c.changed.Store(true)
	running := tasks.NewGroup()
	running.OnStop(
		geo.HandleRPC(c.Links, subject, c.needed),
		c.Catalog.Watch(func(policy.Change) { c.changed.Store(true) }),
		c.Links.OnUp(func(string) { c.changed.Store(true) }),
	)
	running.Every(interval, c.tick)
	return running.Stop
}

func (c *collector) tick(ctx context.Context) {
	if !c.Node.IsFirstBroker() {
		return
	}
	if c.changed.Swap(false) || time.Since(c.reviewed) > reviewInterval {
		c.pauses.Reset()
	} else if c.due.IsZero() || time.Now().Before(c.due) {
		return
	}
	round, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	left, err := c.removeLeftovers(round)
	if c.Node.RegionVersion() >= version.V2 {
		needed, archiving := c.collect(round)
		left, err = left || needed, errors.Join(err, archiving, c.Catalog.Tombstones.RemoveArchived(round))
	}
	if err != nil && ctx.Err() == nil {
		c.Logger.Warn("the records of what has been deleted stay for now", "error", err)
	}
	c.due = time.Time{}
	if left || err != nil {
		c.due = time.Now().Add(c.pauses.Next())
	}
}

// collect archives the tombstones that no region needs, and reports whether any are left.
func (c *collector) collect(ctx context.Context) (left bool, err error) {
	others := slices.DeleteFunc(c.Catalog.Regions.Voters(), func(region string) bool { return region == c.Node.Region() })
	// A region that is cut off has yet to hear, and one of version 1 would never understand the archive.
	if slices.ContainsFunc(others, func(region string) bool { return c.Links.Version(region) < version.V2 }) {
		return false, nil
	}
	for tombstones := range slices.Chunk(c.Catalog.Tombstones.List(), maxPerRequest) {
		needed, err := c.needed(ctx, tombstones)
		for i := 0; i < len(others) && err == nil; i++ {
			var theirs []int
			theirs, err = geo.Call[[]int](ctx, c.Links, geo.Address{Region: others[i]}, subject, tombstones)
			needed = append(needed, theirs...)
		}
		if err != nil {
			return true, err
		}
		var spent []policy.Tombstone
		for i, t := range tombstones {
			if !slices.Contains(needed, i) {
				spent = append(spent, t)
			}
		}
		left = left || len(needed) > 0
		if len(spent) > 0 {
			if err := c.Catalog.Tombstones.Archive(ctx, spent); err != nil {
				return true, err
			}
		}
	}
	return left, nil
}

// needed returns the indexes of the tombstones that this region has not heard of, or for which it still has a deleted
// topic's log. Such a log has yet to be compared with what the deleting region had seen, or is kept as a conflict.
func (c *collector) needed(ctx context.Context, tombstones []policy.Tombstone) (places []int, err error) {
	if err := c.Catalog.Refresh(ctx); err != nil {
		return nil, err
	}
	// Asked before the logs are looked at, or a delete could come between the two.
	heard := make([]bool, len(tombstones))
	for i, t := range tombstones {
		heard[i] = c.Catalog.Tombstones.KnowsOfDelete(t)
	}
	listed, inUse := map[string]bool{}, map[string]bool{}
	for i, t := range tombstones {
		if prefix := t.LogPrefix(); heard[i] && !listed[prefix] {
			listed[prefix] = true
			if err := c.noteEndedLogs(ctx, prefix, inUse); err != nil {
				return nil, err
			}
		}
		if !heard[i] || inUse[t.Key] {
			places = append(places, i)
		}
	}
	return places, nil
}

func (c *collector) noteEndedLogs(ctx context.Context, prefix string, inUse map[string]bool) error {
	generations, err := c.Storage.Generations(ctx, prefix)
	for log, text := range generations {
		topic, notATopic := names.TopicOfLog(log)
		generation, unreadable := policy.ParseGeneration(text)
		if notATopic == nil && (unreadable != nil || c.Catalog.Deletes.Generations(topic).IsDeleted(generation)) {
			for _, key := range policy.TombstoneKeys(topic) {
				inUse[key] = true
			}
		}
	}
	return err
}

// removeLeftovers removes what a region has outside its catalog of the tenants and namespaces that have been deleted,
// wherever that was done. This needs no word from other regions. It reports whether any are left for later.
func (c *collector) removeLeftovers(ctx context.Context) (left bool, err error) {
	present := c.Catalog.Tenants.Names()
	for _, n := range c.Catalog.Namespaces.Of(present) {
		present = append(present, n.Name.String())
	}
	slices.Sort(present)
	gone := func(name string) bool {
		_, found := slices.BinarySearch(present, name)
		return !found
	}
	if time.Since(c.reviewed) > reviewInterval || slices.ContainsFunc(c.known, gone) {
		err = audit.Log{Node: c.Node}.Prune(ctx, c.Catalog)
		if err == nil {
			left, err = c.forgetBundles(ctx)
		}
		c.reviewed = time.Now()
		if left || err != nil {
			c.known = []string{""} // which is gone at the next round too
			return true, err
		}
	}
	c.known = present
	return false, nil
}

// forgetBundles deletes the bundles of deleted namespaces. It spares one that still has logs, since only a bundle's
// owner can delete or serve those.
func (c *collector) forgetBundles(ctx context.Context) (left bool, err error) {
	namespaces, err := c.Ownership().Namespaces(ctx)
	if err := cmp.Or(err, c.Catalog.Refresh(ctx)); err != nil {
		return true, err
	}
	for _, text := range namespaces {
		namespace, malformed := names.ParseNamespace(text)
		if _, exists := c.Catalog.Namespaces.Get(namespace); exists || malformed != nil {
			continue
		}
		logs, err := c.Storage.Logs(ctx, text+"/")
		if err == nil && len(logs) == 0 {
			err = c.Ownership().DeleteBundles(ctx, text)
		}
		left = left || len(logs) > 0
		if err != nil {
			return true, err
		}
	}
	return left, nil
}
