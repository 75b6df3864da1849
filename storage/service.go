package storage

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/scanlist"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
	"github.com/geminga-mq/geminga/storage/internal/workers"
)

// Options configure a node's storage. Only Node and Dir are required.
type Options struct {
	Node *cluster.Node
	// Dir holds this node's bookie.
	Dir string
	// Copies is how many bookies keep each ledger: an odd number, 1 by default. A majority must sync each entry.
	Copies int
	// RepairDelay is how long a bookie may be down before its ledgers are copied elsewhere.
	RepairDelay time.Duration
	// MemoryBudget is the whole node's, of which the storage's buffers take their shares; 1 GiB if zero.
	MemoryBudget int64
	// PublishBuffer is the broker's, for all of which the bookie's queue has room; a share of MemoryBudget if zero.
	PublishBuffer int64
	// CacheSize bounds the entries that all logs keep in memory, in bytes; a share of MemoryBudget if zero.
	CacheSize int64
	// LedgerSize is the size at which a log moves on to a new ledger.
	LedgerSize int64
	// VolumeSize is the size at which the bookie moves on to a new volume.
	VolumeSize int64
	// DiskReserve is the free space below which the bookie refuses messages.
	DiskReserve int64
	// DiskLimit, if set, is the most that the bookie may use, its reserve included.
	DiskLimit int64
	// UnsubscribedRetention is how long a log with no subscription and no retention policy keeps a ledger; 24 hours if zero.
	UnsubscribedRetention time.Duration

	// Metadata, if set, stands in for the store of Node in all that logs and blob sets do, so that a test can stall or
	// fail a commit.
	Metadata Metadata

	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// Metadata is what logs need of a cluster.Store.
type Metadata interface {
	ledger.Metadata
	List(ctx context.Context, prefix string) ([]cluster.Record, error)
	Watch(ctx context.Context, prefix string, apply func(cluster.Record)) (stop func(), err error)
	CheckRoom(ctx context.Context) error
}

// Service is one node's access to the region's logs, and its bookie if it has one.
type Service struct {
	node       *cluster.Node
	store      Metadata
	logger     *slog.Logger
	ledgerSize int64
	timing     timing
	metrics    metrics

	local         *ledger.Local
	bookieWatcher *ledger.BookieWatcher
	ledgers       *ledger.Client
	cache         cache
	ledgerReader  ledgerReader
	tasks         *tasks.Group
	evictor       evictor
	// workers act on what the bookies confirm, so that no log waits for another.
	workers *workers.Pool
	// indexing lets one log at a time read what no client has asked for.
	indexing *semaphore.Weighted
	// measureBackoffUntil is the time, in Unix nanoseconds, until which nobody waits for a log to measure what is only in it.
	measureBackoffUntil atomic.Int64

	openLogs scanlist.List[*Log]
}

func Open(ctx context.Context, opts Options) (*Service, error) {
	t := defaultTiming
	t.unsubscribedRetention = cmp.Or(opts.UnsubscribedRetention, t.unsubscribedRetention)
	return open(ctx, opts, t)
}

func open(ctx context.Context, opts Options, t timing) (*Service, error) {
	budget := memory.Budget(opts.MemoryBudget)
	s := &Service{
		store: cmp.Or[Metadata](opts.Metadata, opts.Node.Store()), ledgerReader: ledgerReader{limiter: newReadLimiter(budget.Reading())},
		node: opts.Node, logger: cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)), timing: t,
		ledgerSize: cmp.Or(opts.LedgerSize, 64<<20), cache: cache{budget: cmp.Or(opts.CacheSize, budget.Cache())},
		tasks: tasks.NewGroup(), workers: workers.NewPool(), indexing: semaphore.NewWeighted(1),
	}
	s.evictor.service, s.ledgerReader.service, s.cache.workers = s, s, s.workers
	s.metrics = newMetrics(opts.Metrics, &s.cache)
	if err := s.start(ctx, opts); err != nil {
		_ = s.Close() // the first error is the one to tell
		return nil, err
	}
	s.tasks.Every(t.tick, s.checkLogs)
	return s, nil
}

func (s *Service) start(ctx context.Context, opts Options) (err error) {
	network := bookie.Connect(s.node, "", nil)
	if s.node.Self().Bookie {
		s.local, err = ledger.OpenLocal(ctx, s.node, volume.Options{
			Dir: opts.Dir, QueueSize: memory.Budget(opts.MemoryBudget).BookieQueue(opts.PublishBuffer), VolumeSize: opts.VolumeSize, Reserve: opts.DiskReserve, Limit: opts.DiskLimit,
			ChecksumAt: checksumAt, Logger: s.logger, Metrics: opts.Metrics,
		})
		if err != nil {
			return err
		}
		network = bookie.Connect(s.node, s.local.ID, s.local.Bookie)
	}
	quorum := ledger.Quorum{Write: max(opts.Copies, 1), Ack: opts.Copies/2 + 1}
	s.bookieWatcher, err = ledger.NewBookieWatcher(ctx, s.node, network, quorum, cmp.Or(opts.RepairDelay, time.Minute), s.local)
	if err != nil {
		return err
	}
	s.ledgers, err = ledger.NewClient(ctx, s.node, network, s.bookieWatcher)
	if err != nil {
		return err
	}
	s.ledgers.RegisterMetrics(opts.Metrics)
	s.ledgers.ServeEvictions(s.tasks, &s.evictor)
	if s.local != nil {
		// Space comes back a ledger at a time, so a small disk needs small ones.
		s.ledgerSize = min(s.ledgerSize, s.local.DiskSize()/16)
		s.local.StartEvicting(s.ledgers)
		s.local.ServeAudits(s.ledgers)
		s.local.StartGarbageCollector(s.ledgers)
		s.local.StartRepair(s.ledgers, s.logger, opts.Metrics)
	}
	return nil
}

// Close stops the storage. Logs are to be closed first.
func (s *Service) Close() (err error) {
	s.tasks.Stop()
	if s.local != nil {
		err = s.local.Close()
	}
	s.workers.Close()
	if s.ledgers != nil {
		s.ledgers.Close()
	}
	if s.bookieWatcher != nil {
		s.bookieWatcher.Close()
	}
	return err
}

// checkLogs is the one timer that all logs share.
func (s *Service) checkLogs(context.Context) {
	logs, now := s.openLogs.Round(), time.Now()
	s.cache.evict(now)
	for _, l := range logs {
		l.checkHousekeeping(now)
	}
}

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
