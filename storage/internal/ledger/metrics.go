package ledger

import "github.com/prometheus/client_golang/prometheus"

var (
	countDesc    = prometheus.NewDesc("geminga_ledgers", "The region's ledgers: OPEN, IN_RECOVERY or CLOSED.", []string{"state"}, nil)
	degradedDesc = prometheus.NewDesc("geminga_ledgers_degraded", "The region's ledgers that have a member which is down, emptied or removed.", nil, nil)
	writableDesc = prometheus.NewDesc("geminga_ledgers_writable", "1 while enough bookies take writes for this node to start a ledger.", nil, nil)
)

// Collector reports the region's ledgers from what this node knows already, so a scrape asks no bookie.
func (c *Client) Collector() prometheus.Collector { return collector{c} }

type collector struct{ client *Client }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- countDesc
	out <- degradedDesc
	out <- writableDesc
}

func (m collector) Collect(out chan<- prometheus.Metric) {
	c, counts, writable := m.client, map[State]float64{Open: 0, Recovering: 0, Closed: 0}, 0.0
	c.mu.Lock()
	for _, l := range c.known {
		counts[l.State]++
	}
	c.mu.Unlock()
	if c.roster.Writable(Placement{}) == nil {
		writable = 1
	}
	for state, count := range counts {
		out <- prometheus.MustNewConstMetric(countDesc, prometheus.GaugeValue, count, string(state))
	}
	out <- prometheus.MustNewConstMetric(degradedDesc, prometheus.GaugeValue, float64(c.degraded(c.roster.up())))
	out <- prometheus.MustNewConstMetric(writableDesc, prometheus.GaugeValue, writable)
}
