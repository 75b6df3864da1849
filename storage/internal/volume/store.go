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

	"github.com/geminga-mq/geminga/internal/stored"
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

	pending, finished *requestQueue
	queued            atomic.Int64
	failed            atomic.Pointer[error]

	writeMu   sync.Mutex
	active    *writer // nil until the next write
	group     commitGroup
	lastWrite time.Time
	sealSlots chan struct{}

	mu              sync.RWMutex
	volumes         map[int64]*volume
	ledgers         map[int64][]*ledgerExtent
	openVolumes     map[*volume]struct{} // sealed volumes that are open
	droppedDoubtful map[int64]struct{}   // ledgers that the inventory doubts, but that were dropped

	salvageMu  sync.Mutex
	checksumAt func(entry []byte) int

	maintenanceMu sync.Mutex
	wasBusy       bool
	wasFull       bool

	closed                      atomic.Bool
	closing                     context.Context // ends when Close is called
	stop                        context.CancelFunc
	workers, sealers, completer sync.WaitGroup
	closeOnce                   func() error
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
		finished:        newRequestQueue(),
		sealSlots:       make(chan struct{}, maxSealing),
		volumes:         map[int64]*volume{},
		ledgers:         map[int64][]*ledgerExtent{},
		openVolumes:     map[*volume]struct{}{},
		droppedDoubtful: map[int64]struct{}{},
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
	s.workers.Go(func() { s.pending.serve(s.commitAll) })
	s.workers.Go(func() { s.maintenanceLoop(maintenanceInterval) })
	s.workers.Go(func() { s.checkpointLoop(maintenanceInterval) })
	s.completer.Go(func() { s.finished.serve(s.complete) })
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
	s.closed.Store(true)
	s.stop()
	s.pending.close()
	s.workers.Wait()
	s.sealers.Wait()
	s.finished.close()
	s.completer.Wait()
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
	if s.closed.Load() {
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
	h := Contents{Doubtful: s.doubted(ledger), Unchecked: ledger < s.unchecked.Load()}
	intact := s.intact(ledger)
	for _, ext := range s.ledgers[ledger] {
		h.Confirmed = h.Confirmed.max(ext.confirmed)
		h.Doubtful = h.Doubtful || ext.unsure || len(ext.damaged.without(intact)) > 0
	}
	h.Ranges = intact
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
		s.droppedDoubtful[ledger] = struct{}{}
	}
}

// volumesIn returns the volumes in any of the given states, oldest first.
func (s *Store) volumesIn(states ...state) []*volume {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var found []*volume
	for _, v := range s.volumes {
		if slices.Contains(states, v.state) {
			found = append(found, v)
		}
	}
	slices.SortFunc(found, func(a, b *volume) int { return cmp.Compare(a.id, b.id) })
	return found
}

// The methods below need s.mu.

func (s *Store) doubted(ledger int64) bool {
	_, excused := s.droppedDoubtful[ledger]
	return ledger <= s.inventory.doubted.Load() && !excused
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
