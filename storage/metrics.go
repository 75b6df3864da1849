package storage

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	cacheReads, diskReads prometheus.Counter
	recoveries            prometheus.Counter
	evictedEntries        prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, c *cache) metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "geminga_log_cache_bytes", Help: "Size of the entries in the tail cache.",
	}, c.size)
	reads := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "geminga_log_read_entries_total", Help: "Entries read from logs, by where they came from.",
	}, []string{"source"})
	return metrics{
		cacheReads: reads.WithLabelValues("cache"),
		diskReads:  reads.WithLabelValues("bookie"),
		evictedEntries: factory.NewCounter(prometheus.CounterOpts{
			Name: "geminga_log_evicted_entries_total", Help: "Entries of topics with no subscription that were deleted early, because a disk was nearly full.",
		}),
		recoveries: factory.NewCounter(prometheus.CounterOpts{
			Name: "geminga_log_recoveries_total", Help: "Logs opened with a ledger that their last owner had not closed.",
		}),
	}
}
