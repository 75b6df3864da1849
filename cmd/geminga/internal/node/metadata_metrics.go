package node

import (
	"math"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
)

// metadataSpace reports how much of its quota the metadata store takes.
func metadataSpace(store *cluster.Store) []prometheus.Collector {
	size := func(name, help string, of func(cluster.Usage) int64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 {
			if usage := store.Usage(); usage.Quota > 0 {
				return float64(of(usage))
			}
			return math.NaN()
		})
	}
	return []prometheus.Collector{
		size("geminga_metadata_file_bytes", "The largest metadata member's database file; NaN if none answers.",
			func(u cluster.Usage) int64 { return u.Size }),
		size("geminga_metadata_used_bytes", "What records and their history take of that file.",
			func(u cluster.Usage) int64 { return u.InUse }),
		size("geminga_metadata_quota_bytes", "The setting `metadata.quota`, or etcd's own quota if that is less.",
			func(u cluster.Usage) int64 { return u.Quota }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "geminga_metadata_full", Help: "1 while the metadata store is full, and new topics and admin writes are refused.",
		}, func() float64 {
			if store.Full() != nil {
				return 1
			}
			return 0
		}),
	}
}
