package cluster

import (
	"math"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/internal/prom"
)

// balanceCounts are what a broker has done with its bundles since it started.
type balanceCounts struct{ sheddingRounds, shed, split atomic.Int64 }

// Collectors returns the balancer's metrics, under the names of Pulsar's load manager.
func (o *Ownership) Collectors() []prometheus.Collector {
	percent := func(share func(Load) float64) func() float64 {
		return func() float64 {
			for _, node := range o.node.liveNodes() {
				if node.Name == o.node.self.Name {
					return math.Round(100 * share(node.Load))
				}
			}
			return 0
		}
	}
	counter := func(name, help string, count *atomic.Int64) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return float64(count.Load()) })
	}
	return []prometheus.Collector{
		prom.Gauge("pulsar_lb_cpu_usage", "Percent of its cores that the node uses, as the balancer sees it.", percent(func(l Load) float64 { return l.CPU })),
		prom.Gauge("pulsar_lb_memory_usage", "Percent of its container's or machine's memory that is in use, as the balancer sees it.", percent(func(l Load) float64 { return l.Memory })),
		counter("pulsar_lb_unload_broker_total", "Times that this broker has shed load.", &o.counts.sheddingRounds),
		counter("pulsar_lb_unload_bundle_total", "Bundles that this broker has shed.", &o.counts.shed),
		counter("pulsar_lb_bundles_split_total", "Bundles that this broker has split.", &o.counts.split),
	}
}
