// Package volume is a bookie's entry store, a [Store]. It uses only Badger's public API, and leaves
// Badger's files to package badgerfile.
//
// Entries go, by group commit, into the active volume: a Badger instance that is written once,
// sealed, and from then on only read. Nothing is ever deleted from one, because Badger does not
// reliably give the space back. A volume is removed whole, after what still lives in it has been
// copied forward.
//
//	inventory        which volumes there should be
//	ballast          space to give up when another program fills the disk
//	00000001/        Badger's files
//	00000001.roster  the ledgers written to the volume, and how much of it was synced
//	00000001.seal    what the finished volume holds, and the checksums of its index
//
// The store knows what it should hold from these records and not from Badger, which reports most
// damage as a missing key or an empty value. That is how it tells "absent" from "damaged".
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const defaultVolumeSize = 512 << 20

// Store holds the entries of many ledgers. Its methods may be called from any goroutine.
//
// Locks are taken in this order: maintenanceMu, salvageMu, writeMu, a volume's mu, mu.
type Store struct {
	dir        string
	volumeSize int64
	queueSize  int64
	logger     *slog.Logger
	metrics    *metrics
	lock       *flock.Flock
	space      *space
	inventory  *inventory
	lastID     atomic.Int64
	unchecked  atomic.Int64 // the ledgers below it
	reading    readActivity

	pending *requestQueue
	queued  atomic.Int64
	failed  atomic.Pointer[error]

	writeMu   sync.Mutex
	active    *writer // nil until the next write
	group     commitGroup
	lastWrite time.Time
	sealSlots chan struct{}

	mu              sync.RWMutex
	volumes         map[int64]*volume
	ledgers         map[int64][]*ledgerExtent
	openVolumes     map[*volume]struct{} // sealed volumes that are open
	droppedDoubtful map[int64]bool       // ledgers that the inventory doubts, but that were dropped

	salvageMu  sync.Mutex
	checksumAt func(entry []byte) int

	maintenanceMu sync.Mutex
	wasBusy       bool
	wasFull       bool

	closing          context.Context // ends when Close is called
	stop             context.CancelFunc
	workers, sealers sync.WaitGroup
	closeOnce        func() error
}

// Open opens or creates a store. Damage does not make it fail; a newer format does.
func Open(opts Options) (*Store, error) {
	return open(opts, probeDisk, maintenanceInterval)
}

func open(opts Options, probe func(dir string) (free, total int64, err error), maintenanceInterval time.Duration) (*Store, error) {
	if opts.Dir == "" || opts.VolumeSize < 0 || opts.Reserve < 0 || opts.Limit < 0 {
		return nil, errors.New("a volume store needs a folder, and sizes that are not negative")
	}
	dir, err := makeFolder(opts.Dir)
	if err != nil {
		return nil, err
	}
	s := &Store{
		dir:             dir,
		volumeSize:      cmp.Or(opts.VolumeSize, defaultVolumeSize),
		queueSize:       cmp.Or(opts.QueueSize, defaultQueueSize),
		logger:          cmp.Or(opts.Logger, slog.New(slog.DiscardHandler)),
		metrics:         newMetrics(),
		lock:            flock.New(filepath.Join(dir, "lock")),
		pending:         newRequestQueue(),
		sealSlots:       make(chan struct{}, maxSealing),
		volumes:         map[int64]*volume{},
		ledgers:         map[int64][]*ledgerExtent{},
		openVolumes:     map[*volume]struct{}{},
		droppedDoubtful: map[int64]bool{},
	}
	s.closing, s.stop = context.WithCancel(context.Background())
	s.unchecked.Store(opts.Newest)
	s.closeOnce = sync.OnceValue(s.close)
	s.space, err = newSpace(s.limited(probe, opts.Limit),
		cmp.Or(opts.Reserve, defaultReserve), filepath.Join(dir, ballastName))
	if err != nil {
		return nil, err
	}
	// A volume must fit in the reserve, or a full disk could not be reclaimed.
	s.volumeSize = min(s.volumeSize, s.space.total/16)
	if locked, err := s.lock.TryLock(); err != nil {
		return nil, err
	} else if !locked {
		return nil, fmt.Errorf("%s is in use by another process", dir)
	}
	if err = s.load(cmp.Or(opts.Newest, everyLedger)); err == nil {
		err = s.metrics.register(opts.Metrics, s)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.checksumAt = opts.ChecksumAt // only now, since salvaging waits for the committer
	s.workers.Go(s.commitLoop)
	s.workers.Go(func() { s.maintenanceLoop(maintenanceInterval) })
	s.workers.Go(func() { s.checkpointLoop(maintenanceInterval) })
	return s, nil
}

// makeFolder returns the folder's real path, which is the one that the kernel names mappings by.
func makeFolder(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	if err := stored.Sync(filepath.Dir(dir)); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// Close completes the accepted batches and seals the active volume.
func (s *Store) Close() error { return s.closeOnce() }

func (s *Store) close() error {
	s.stop()
	s.pending.close()
	s.workers.Wait()
	s.sealers.Wait()
	s.metrics.unregister()

	var failures []error
	for _, v := range s.volumesIn(writing, sealed) {
		failures = append(failures, s.seal(v), s.save(v))
		v.mu.Lock()
		s.closeSealed(v)
		v.mu.Unlock()
	}
	return errors.Join(append(failures, s.lock.Unlock())...)
}

// Writable returns why a batch that is not urgent would be refused now, or nil.
func (s *Store) Writable() error {
	if s.closing.Err() != nil {
		return ErrClosed
	}
	if err := s.failure(); err != nil {
		return err
	}
	if s.space.full.Load() {
		return s.space.errFull()
	}
	return nil
}

// Contents returns what the store has of a ledger. Doubt about known entries ends when they are
// written again; doubt about a loss of unknown extent ends when the ledger is dropped.
func (s *Store) Contents(ledger int64) Contents {
	s.mu.RLock()
	defer s.mu.RUnlock()
	h := Contents{Ranges: s.intact(ledger), Doubtful: s.doubted(ledger), Unchecked: ledger < s.unchecked.Load()}
	for _, ext := range s.ledgers[ledger] {
		h.Confirmed = h.Confirmed.max(ext.confirmed)
		h.Doubtful = h.Doubtful || ext.unsure || len(ext.damaged.without(h.Ranges)) > 0
	}
	return h
}

// Ledgers returns, in order, the ledgers that the store holds or knows it has lost entries of.
func (s *Store) Ledgers() []int64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Sorted(maps.Keys(s.ledgers))
}

// Drop forgets a ledger, and its space comes back in the background. Nothing is written: after a
// restart, or a batch that was still queued, Ledgers may name it again.
func (s *Store) Drop(ledger int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, ext := range s.ledgers[ledger] {
		ext.volume.forget(ledger)
	}
	delete(s.ledgers, ledger)
	if s.doubted(ledger) {
		s.droppedDoubtful[ledger] = true
	}
}

// volumesIn returns the volumes in any of the given states, oldest first.
func (s *Store) volumesIn(states ...state) []*volume {
	s.mu.RLock()
	defer s.mu.RUnlock()
	found := slices.DeleteFunc(slices.Collect(maps.Values(s.volumes)), func(v *volume) bool { return !slices.Contains(states, v.state) })
	slices.SortFunc(found, func(a, b *volume) int { return cmp.Compare(a.id, b.id) })
	return found
}

// sum adds up a figure of every volume.
func (s *Store) sum(of func(*volume) int64) (total int64) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, v := range s.volumes {
		total += of(v)
	}
	return total
}

// The methods below need s.mu.

func (s *Store) doubted(ledger int64) bool {
	return ledger <= s.inventory.doubted.Load() && !s.droppedDoubtful[ledger]
}

func (s *Store) intact(ledger int64) ranges {
	var all ranges
	for _, ext := range s.ledgers[ledger] {
		all = all.add(ext.intact()...)
	}
	return all
}

func (s *Store) attach(v *volume) {
	s.volumes[v.id] = v
	for ledger, ext := range v.extents {
		s.ledgers[ledger] = append(s.ledgers[ledger], ext)
	}
}

func (s *Store) detach(ext *ledgerExtent) {
	ext.volume.forget(ext.ledger)
	s.ledgers[ext.ledger] = slices.DeleteFunc(s.ledgers[ext.ledger], func(other *ledgerExtent) bool { return other == ext })
	if len(s.ledgers[ext.ledger]) == 0 {
		delete(s.ledgers, ext.ledger)
	}
}

// The store's errors are wrapped with their cause; match them with errors.Is.
var (
	// ErrAbsent means that the store certainly does not hold the entry.
	ErrAbsent = errors.New("no such entry")
	// ErrDamaged means that the entry cannot be read here, though it may have been stored.
	ErrDamaged = badgerfile.ErrDamaged
	// ErrFull means that free space is down to the reserve. It passes when space returns.
	ErrFull = errors.New("disk is full")
	ErrBusy = errors.New("write queue is full")
	// ErrFailed means that a write did not reach the disk. After a failed sync
	// it lasts until the store is reopened.
	ErrFailed = errors.New("storage has failed")
	ErrClosed = errors.New("storage is closed")
)

// Point is a prefix of a ledger.
type Point struct{ Entries, Bytes int64 }

func (p Point) max(other Point) Point {
	if other.Entries > p.Entries {
		return other
	}
	return p
}

// Range is a run of entry ids. End is exclusive.
type Range struct{ First, End int64 }

// Batch is a run of consecutive entries of one ledger. An entry may be written any number of
// times, but always with the same bytes: a read returns whichever copy is intact.
type Batch struct {
	Ledger, First int64
	// Entries are only read, and not after the batch completes.
	Entries [][]byte
	// Confirmed is what the writer had confirmed when it sent the batch. It is stored with the entries.
	Confirmed Point
	// Urgent lets the batch use half of the disk reserve.
	Urgent bool
}

type Contents struct {
	// Ranges are durable, sorted and merged. Known damage is left out.
	Ranges []Range
	// Confirmed is the highest point stored with any entry.
	Confirmed Point
	// Doubtful says that entries may have been lost, so that a gap in Ranges proves nothing.
	Doubtful bool
	// Unchecked says that the ledger is older than Options.Newest, and no Scrub has ended since the
	// store was opened: damage done while it was closed may not show in Ranges yet.
	Unchecked bool
}

// Options configure a store. Only Dir is required.
type Options struct {
	Dir string
	// VolumeSize is the size at which a volume is sealed: 512 MiB by default, and at most a
	// sixteenth of the file system.
	VolumeSize int64
	// QueueSize bounds the bytes that wait to be written: 256 MiB by default.
	QueueSize int64
	// Reserve is the free space below which writes are refused: 1 GiB by default. Up to that
	// size it is cut to an eighth of a small file system; a larger one is taken as given.
	Reserve int64
	// Newest, if set, is at least the id of every ledger made so far. Ids only grow, so
	// a loss found at this start casts no doubt on the ledgers above it.
	Newest int64
	// Limit, if set, makes the store act as on a disk of that size, or the real one if that is tighter.
	Limit int64
	// ChecksumAt, if set, returns where an entry has a big-endian CRC-32C of all that follows it, or -1.
	// By those, the sound entries of a damaged pack are salvaged.
	ChecksumAt func(entry []byte) int
	Logger     *slog.Logger
	Metrics    prometheus.Registerer
}

const metricPrefix = "geminga_volume_"

type metrics struct {
	commitSeconds                     prometheus.Histogram
	writtenBytes, copiedBytes, damage prometheus.Counter
	unregister                        func()
}

func newMetrics() *metrics {
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: metricPrefix + name, Help: help})
	}
	return &metrics{
		commitSeconds: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    metricPrefix + "commit_seconds",
			Help:    "Time to write and sync one group of entries.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 16),
		}),
		writtenBytes: counter("written_bytes_total", "Bytes appended to volumes."),
		copiedBytes:  counter("copied_bytes_total", "Bytes copied forward to reclaim space."),
		damage:       counter("damage_total", "Times that stored entries were found damaged."),
		unregister:   func() {},
	}
}

func (m *metrics) register(r prometheus.Registerer, s *Store) error {
	if r == nil {
		return nil
	}
	sum := func(of func(*volume) int64) func() int64 { return func() int64 { return s.sum(of) } }
	all := prometheus.NewRegistry()
	all.MustRegister(
		m.commitSeconds, m.writtenBytes, m.copiedBytes, m.damage,
		prom.Gauge(metricPrefix+"instances", "Volumes on disk.", sum(func(*volume) int64 { return 1 })),
		prom.Gauge(metricPrefix+"stored_bytes", "Bytes in volumes, dropped ledgers included.", sum(func(v *volume) int64 { return v.bytes })),
		prom.Gauge(metricPrefix+"live_bytes", "Bytes in volumes that belong to ledgers not dropped.", sum(func(v *volume) int64 { return v.live })),
		prom.Gauge(metricPrefix+"queued_bytes", "Bytes waiting to be written.", s.queued.Load),
		prom.Gauge(metricPrefix+"free_bytes", "Free space on the volumes' file system.", s.space.free.Load),
		prom.Gauge(metricPrefix+"writable", "1 unless the disk is full or has failed.", func() float64 { return prom.OneIf(s.Writable() == nil) }),
	)
	if err := r.Register(all); err != nil {
		return err
	}
	m.unregister = func() { r.Unregister(all) }
	return nil
}
