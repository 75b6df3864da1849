package node

import (
	"context"
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/version"
)

var (
	infoDesc          = prometheus.NewDesc("geminga_node_info", "Always 1.", []string{"node", "rack", "version"}, nil)
	peerDesc          = prometheus.NewDesc("geminga_node_peer_up", "1 while this node holds another of its region to be alive.", []string{"peer"}, nil)
	detachedDesc      = prometheus.NewDesc("geminga_node_detached", "1 while this broker has lost the metadata store, and so serves no topic.", nil, nil)
	awaitedDesc       = prometheus.NewDesc("geminga_metadata_members_awaited", "Nodes that are to keep the region's metadata, and have not joined it.", nil, nil)
	regionVersionDesc = prometheus.NewDesc("geminga_region_version", "The region's version, which says what its nodes may write.", nil, nil)
	maxVersionDesc    = prometheus.NewDesc("geminga_node_max_version", "The highest region version that this node's build has.", nil, nil)
	expiryDesc        = prometheus.NewDesc("geminga_certificate_expiry_timestamp_seconds", "When the certificate that a setting names expires.", []string{"setting"}, nil)
)

// regionCollector reports the node's place in its region.
type regionCollector struct {
	member       *cluster.Node
	certificates map[string]*certs.Store // by setting
}

func (regionCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{infoDesc, regionVersionDesc, maxVersionDesc, peerDesc, detachedDesc, awaitedDesc, expiryDesc} {
		out <- desc
	}
}

func (s regionCollector) Collect(out chan<- prometheus.Metric) {
	whether := func(desc *prometheus.Desc, holds bool, labels ...string) {
		value := 0.0
		if holds {
			value = 1
		}
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	self := s.member.Self()
	whether(infoDesc, true, self.Name, self.Rack, version.String())
	whether(detachedDesc, s.member.Detached())
	out <- prometheus.MustNewConstMetric(awaitedDesc, prometheus.GaugeValue, float64(len(s.member.MetadataMembers().Awaited)))
	out <- prometheus.MustNewConstMetric(regionVersionDesc, prometheus.GaugeValue, float64(s.member.RegionVersion()))
	out <- prometheus.MustNewConstMetric(maxVersionDesc, prometheus.GaugeValue, version.Newest)
	for _, peer := range s.member.RegisteredNodes() {
		if peer.Name != self.Name {
			whether(peerDesc, peer.Alive, peer.Name)
		}
	}
	for setting, store := range s.certificates {
		out <- prometheus.MustNewConstMetric(expiryDesc, prometheus.GaugeValue, float64(store.Expiry().Unix()), setting)
	}
}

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
