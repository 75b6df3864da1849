package ledger

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	countDesc           = prometheus.NewDesc("geminga_ledgers", "The region's ledgers: OPEN, IN_RECOVERY or CLOSED.", []string{"state"}, nil)
	degradedDesc        = prometheus.NewDesc("geminga_ledgers_degraded", "The region's ledgers that have a member which is down, emptied or removed.", nil, nil)
	underReplicatedDesc = prometheus.NewDesc("geminga_ledgers_under_replicated", "The region's ledgers that have fewer members than copies are wanted, or are closed and not whole on this node though it is a member.", nil, nil)
	writableDesc        = prometheus.NewDesc("geminga_ledgers_writable", "1 while enough bookies take writes for this node to start a ledger.", nil, nil)
)

// Collector reports the region's ledgers from what this node knows already, so a scrape asks no bookie.
func (c *Client) Collector() prometheus.Collector { return collector{c} }

type collector struct{ client *Client }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- countDesc
	out <- degradedDesc
	out <- underReplicatedDesc
	out <- writableDesc
}

func (m collector) Collect(out chan<- prometheus.Metric) {
	c, counts, writable := m.client, map[State]float64{Open: 0, Recovering: 0, Closed: 0}, 0.0
	c.mu.Lock()
	for _, l := range c.known {
		counts[l.State]++
	}
	c.mu.Unlock()
	if c.watcher.Writable(Placement{}) == nil {
		writable = 1
	}
	for state, count := range counts {
		out <- prometheus.MustNewConstMetric(countDesc, prometheus.GaugeValue, count, string(state))
	}
	out <- prometheus.MustNewConstMetric(degradedDesc, prometheus.GaugeValue, float64(c.degraded(c.watcher.up())))
	out <- prometheus.MustNewConstMetric(underReplicatedDesc, prometheus.GaugeValue, float64(c.underReplicated()))
	out <- prometheus.MustNewConstMetric(writableDesc, prometheus.GaugeValue, writable)
}

func (c *Client) underReplicated() (count int) {
	local, entries := c.watcher.local, map[int64]int64{}
	c.mu.Lock()
	for _, l := range c.known {
		if len(l.Members) < c.watcher.WantedCopies(l) {
			count++
		} else if local != nil && l.State == Closed && slices.Contains(l.Members, local.ID) {
			entries[l.ID] = l.Entries
		}
	}
	c.mu.Unlock()
	for id, due := range entries {
		if _, short := local.lacks(Ledger{ID: id, State: Closed, Entries: due}); short {
			count++
		}
	}
	return count
}
