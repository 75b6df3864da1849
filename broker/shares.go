package broker

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/internal/memory"
)

var (
	shareLimitDesc   = prometheus.NewDesc("geminga_memory_share_limit_bytes", "Size of a share of memoryBudget that is charged to tenants.", []string{"share"}, nil)
	shareUsedDesc    = prometheus.NewDesc("geminga_memory_share_used_bytes", "What tenants hold of the share.", []string{"share"}, nil)
	shareLimitedDesc = prometheus.NewDesc("geminga_memory_share_limited_tenants", "Tenants that hold so much of the share that they are refused or paused.", []string{"share"}, nil)
)

// shareCollector reports the shares of memory that are charged to tenants.
type shareCollector memory.Shares

func (shareCollector) Describe(out chan<- *prometheus.Desc) {
	out <- shareLimitDesc
	out <- shareUsedDesc
	out <- shareLimitedDesc
}

func (c shareCollector) Collect(out chan<- prometheus.Metric) {
	for _, share := range memory.Shares(c).All() {
		out <- prometheus.MustNewConstMetric(shareLimitDesc, prometheus.GaugeValue, float64(share.Limit()), share.Name())
		out <- prometheus.MustNewConstMetric(shareUsedDesc, prometheus.GaugeValue, float64(share.Used()), share.Name())
		out <- prometheus.MustNewConstMetric(shareLimitedDesc, prometheus.GaugeValue, float64(len(share.NearlyFull())), share.Name())
	}
}
