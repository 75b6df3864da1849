package ledger

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
)

const (
	shortfallMethod = "bookie.shortfall"
	// The slowest member of a sound ledger is behind for a moment, which is no shortfall.
	catchUpTime = 500 * time.Millisecond
)

// Shortfall counts the ledgers that have fewer copies than they should.
type Shortfall struct {
	// Degraded ledgers have a member which is down, emptied or removed.
	Degraded int
	// TooFewMembers counts those that were made with fewer copies than are wanted now.
	TooFewMembers int
	// Incomplete has, by node, how many ledgers it is a member of and lacks entries of.
	Incomplete map[string]int
	// Silent are the nodes that count as up, and did not answer.
	Silent []string
}

// Shortfall makes one call to each bookie, however many ledgers there are. It reads no entries.
func (c *Client) Shortfall(ctx context.Context) Shortfall {
	up := c.watcher.up()
	s := Shortfall{Degraded: c.degraded(up), TooFewMembers: c.known.count(c.hasTooFewMembers), Incomplete: map[string]int{}}
	var request shortfallQuery
	for l := range c.known.all {
		request.Revision = max(request.Revision, l.Revision)
	}
	var mu sync.Mutex
	tasks.Each(slices.Collect(maps.Keys(up)), len(up), func(id bookie.ID) {
		var answer auditResponse
		err := c.call(ctx, id.Node(), shortfallMethod, auditFormat, request, &answer)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			s.Silent = append(s.Silent, id.Node())
		} else if len(answer.Ledgers) > 0 {
			s.Incomplete[id.Node()] = len(answer.Ledgers)
		}
	})
	slices.Sort(s.Silent)
	return s
}

// shortfallQuery has a bookie answer only once it knows the records as well as the asker does.
// Otherwise one that has just been made a member would say that it lacks nothing.
type shortfallQuery struct{ Revision int64 }

// up returns the bookies that are registered and not down.
func (bw *BookieWatcher) up() map[bookie.ID]bool {
	up := map[bookie.ID]bool{}
	for _, b := range bw.snapshot().bookies {
		if !b.down {
			up[b.ID] = true
		}
	}
	return up
}

func (c *Client) degraded(up map[bookie.ID]bool) int {
	return c.known.count(func(l Ledger) bool {
		return slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return !up[member] })
	})
}

// incomplete returns the ledgers that this bookie has yet to fill.
func (l *Local) incomplete(ctx context.Context, c *Client) []int64 {
	due := map[int64]int64{}
	for _, record := range slices.Collect(c.known.all) {
		if !slices.Contains(record.Members, l.ID) {
			continue
		}
		if final, short := l.lacks(record); short {
			due[record.ID] = final
		}
	}
	if len(due) > 0 && tasks.Sleep(ctx, catchUpTime) {
		maps.DeleteFunc(due, func(id, final int64) bool {
			_, known := c.known.get(id)
			return !known || len(Lacking(final, l.disk.Contents(id).Ranges)) == 0
		})
	}
	return slices.Collect(maps.Keys(due))
}

// lacks returns how many of a ledger's entries are final, and whether this bookie lacks any of those.
func (l *Local) lacks(record Ledger) (final int64, short bool) {
	contents := l.disk.Contents(record.ID)
	// Of an open ledger, only what its writer has confirmed is final.
	final = contents.Confirmed.Entries
	if record.State == Closed {
		final = record.Entries
	}
	return final, len(Lacking(final, contents.Ranges)) > 0
}

// RegisterMetrics reports the region's ledgers from what this node knows already, so a scrape asks no bookie.
func (c *Client) RegisterMetrics(registerer prometheus.Registerer) {
	if registerer == nil {
		return
	}
	gauge := func(name, help string, value func() int) {
		registerer.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) }))
	}
	byState := prometheus.NewDesc("geminga_ledgers", "The region's ledgers: OPEN, IN_RECOVERY or CLOSED.", []string{"state"}, nil)
	registerer.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for _, state := range []State{Open, Recovering, Closed} {
			count := c.known.count(func(l Ledger) bool { return l.State == state })
			out <- prometheus.MustNewConstMetric(byState, prometheus.GaugeValue, float64(count), string(state))
		}
	}))
	gauge("geminga_ledgers_degraded", "The region's ledgers that have a member which is down, emptied or removed.",
		func() int { return c.degraded(c.watcher.up()) })
	gauge("geminga_ledgers_under_replicated", "The region's ledgers that have fewer members than copies are wanted, or are closed and not whole on this node though it is a member.",
		c.underReplicated)
	gauge("geminga_ledgers_writable", "1 while enough bookies take writes for this node to start a ledger.", func() int {
		if c.watcher.Writable(Placement{}) != nil {
			return 0
		}
		return 1
	})
}

func (c *Client) underReplicated() (count int) {
	local, entries := c.watcher.local, map[int64]int64{}
	for l := range c.known.all {
		if c.hasTooFewMembers(l) {
			count++
		} else if local != nil && l.State == Closed && slices.Contains(l.Members, local.ID) {
			entries[l.ID] = l.Entries
		}
	}
	for id, due := range entries {
		if _, short := local.lacks(Ledger{ID: id, State: Closed, Entries: due}); short {
			count++
		}
	}
	return count
}
