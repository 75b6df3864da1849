package node

import (
	"context"
	"log/slog"
	"math"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

var (
	descs prom.Descs

	infoDesc          = descs.New("geminga_node_info", "Always 1.", "node", "rack", "version")
	peerDesc          = descs.New("geminga_node_peer_up", "1 while this node holds another of its region to be alive.", "peer")
	detachedDesc      = descs.New("geminga_node_detached", "1 while this broker has lost the metadata store, and so serves no topic.")
	awaitedDesc       = descs.New("geminga_metadata_members_awaited", "Nodes that are to keep the region's metadata, and have not joined it.")
	regionVersionDesc = descs.New("geminga_region_version", "The region's version, which says what its nodes may write.")
	maxVersionDesc    = descs.New("geminga_node_max_version", "The highest region version that this node's build has.")
	expiryDesc        = descs.New("geminga_certificate_expiry_timestamp_seconds", "When the certificate that a setting names expires.", "setting")

	keysDesc  = descs.New("geminga_metadata_keys", "Records in the region's metadata store; NaN if it does not answer.")
	fileDesc  = descs.New("geminga_metadata_file_bytes", "The largest metadata member's database file; NaN if none answers.")
	usedDesc  = descs.New("geminga_metadata_used_bytes", "What records and their history take of that file.")
	quotaDesc = descs.New("geminga_metadata_quota_bytes", "The setting `metadata.quota`, or etcd's own quota if that is less.")
	fullDesc  = descs.New("geminga_metadata_full", "1 while the metadata store is full, and new topics and admin writes are refused.")
)

// regionCollector reports the node's place in its region, and how full the region's metadata store is.
type regionCollector struct {
	member       *cluster.Node
	certificates map[string]*certs.Store // by setting
}

func (regionCollector) Describe(out chan<- *prometheus.Desc) { descs.Describe(out) }

func (s regionCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	self, store := s.member.Self(), s.member.Store()
	gauge(infoDesc, 1, self.Name, self.Rack, version.String())
	gauge(detachedDesc, prom.OneIf(s.member.Detached()))
	gauge(awaitedDesc, float64(len(s.member.MetadataMembers().Awaited)))
	gauge(regionVersionDesc, float64(s.member.RegionVersion()))
	gauge(maxVersionDesc, version.Newest)
	for _, peer := range s.member.RegisteredNodes() {
		if peer.Name != self.Name {
			gauge(peerDesc, prom.OneIf(peer.Alive), peer.Name)
		}
	}
	for setting, certificate := range s.certificates {
		gauge(expiryDesc, float64(certificate.Expiry().Unix()), setting)
	}

	usage := store.Usage()
	gauge(fileDesc, valueIf(usage.Quota > 0, usage.Size))
	gauge(usedDesc, valueIf(usage.Quota > 0, usage.InUse))
	gauge(quotaDesc, valueIf(usage.Quota > 0, usage.Quota))
	gauge(fullDesc, prom.OneIf(store.Full() != nil))
	ctx, cancel := context.WithTimeout(context.Background(), time.Second) // a silent store must not hold up a scrape for long
	defer cancel()
	keys, err := store.Count(ctx)
	gauge(keysDesc, valueIf(err == nil, keys))
}

func valueIf(known bool, value int64) float64 {
	if known {
		return float64(value)
	}
	return math.NaN()
}

// enforceMemoryBudget has the garbage collector stay within the budget, and the buffers within what tenants leave of it.
// When what is still in use leaves the collector too little room to work in, it warns, and the tenants that hold most are stopped.
func (n *Node) enforceMemoryBudget(budget config.Size, logger *slog.Logger) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(memory.Budget(budget).SoftLimit())
	}
	batch.SetBudget(memory.Budget(budget).Decompressing())
	n.shares = memory.Budget(budget).Shares()
	n.labelled.MustRegister(prom.Gauge("geminga_memory_budget_bytes", "The setting memoryBudget.", func() int64 { return int64(budget) }))

	watcher := tasks.NewGroup()
	n.onClose(watcher.Stop)
	inUse := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	growth := 100 // percent
	var warned time.Time
	watcher.Every(time.Second/4, func(context.Context) {
		metrics.Read(inUse)
		// Setting the growth stops the world.
		wanted := heapGrowth(int64(inUse[0].Value.Uint64()), n.shares.Topics.Used())
		if wanted != growth && os.Getenv("GOGC") == "" {
			growth = wanted
			debug.SetGCPercent(growth)
		}
		used := config.Size(inUse[0].Value.Uint64() + inUse[1].Value.Uint64())
		memory.Budget(budget).Balance(n.shares, int64(used))
		if memory.Short() && time.Since(warned) >= time.Minute {
			warned = time.Now()
			logger.Warn("the node is short of memory and slows down: raise memoryBudget", "used", used/config.MiB*config.MiB, "budget", budget)
		}
	})
}

const (
	// largeHeap is where room for as much garbage as live data, Go's default, begins to cost more than it saves.
	largeHeap = 64 << 20
	// Topics are full of pointers, unlike messages. Once they take manyTopics bytes, each collection is slow and delays
	// messages, so garbage may have up to garbageRoom.
	manyTopics, garbageRoom = 4 << 20, 128 << 20
)

// heapGrowth returns by how many percent the heap may grow between collections. It has few values, so it seldom changes.
func heapGrowth(live, topics int64) int {
	switch {
	case topics >= manyTopics:
		return min(max(int(4*garbageRoom/max(live, 1))*25, 50), 150)
	case live > largeHeap:
		return 50
	}
	return 100
}
