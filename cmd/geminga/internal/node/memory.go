package node

import (
	"context"
	"log/slog"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// enforceMemoryBudget has the garbage collector stay within the budget, and the buffers within what tenants leave of it.
// When what is still in use leaves the collector too little room to work in, it warns, and the tenants that hold most are stopped.
func (n *Node) enforceMemoryBudget(budget config.Size, registry prometheus.Registerer, logger *slog.Logger) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(memory.Budget(budget).SoftLimit())
	}
	batch.SetBudget(memory.Budget(budget).Decompressing())
	n.shares = memory.Budget(budget).Shares()
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{
		Name: "geminga_memory_budget_bytes", Help: "The setting memoryBudget.",
	}).Set(float64(budget))

	watcher := tasks.NewGroup()
	n.onClose(watcher.Stop)
	if os.Getenv("GOGC") == "" {
		watcher.Every(time.Second/4, paceCollector())
	}
	inUse := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	var warned time.Time
	watcher.Every(time.Second/4, func(context.Context) {
		metrics.Read(inUse)
		used := config.Size(inUse[0].Value.Uint64() + inUse[1].Value.Uint64())
		memory.Budget(budget).Balance(n.shares, int64(used))
		if memory.Short() && time.Since(warned) >= time.Minute {
			warned = time.Now()
			logger.Warn("the node is short of memory and slows down: raise memoryBudget", "used", used/config.MiB*config.MiB, "budget", budget)
		}
	})
}

// largeHeap is where room for as much garbage as live data, Go's default, begins to cost more than it saves.
const largeHeap = 64 << 20

// paceCollector returns a task that lets a large heap grow by only a half between collections.
func paceCollector() func(context.Context) {
	live, current := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}, 100
	return func(context.Context) {
		metrics.Read(live)
		percent := 100
		if live[0].Value.Uint64() > largeHeap {
			percent = 50
		}
		if percent != current { // setting it stops the world
			current = percent
			debug.SetGCPercent(percent)
		}
	}
}
