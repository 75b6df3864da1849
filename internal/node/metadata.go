package node

import (
	"context"
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
)

// metadataKeys counts at each scrape, which a silent store must not hold up for long.
func metadataKeys(store *cluster.Store) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "geminga_metadata_keys", Help: "Records in the region's metadata store; NaN if it does not answer.",
	}, func() float64 {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		count, err := store.Count(ctx)
		if err != nil {
			return math.NaN()
		}
		return float64(count)
	})
}
