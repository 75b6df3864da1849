package volume

import (
	"fmt"
	"log/slog"
	"math"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/options"
)

const (
	// Badger makes each log a sparse file of twice its size. Small ones keep a volume that is being
	// written from looking like gigabytes.
	valueLogSize = 64 << 20
	memTableSize = 16 << 20

	// maxEntrySize keeps a commit inside the value log's mapping. Badger would grow the mapping
	// without locking out readers.
	maxEntrySize = 60 << 20

	// A read of minSweep bytes or more is likely to be followed by one of what comes next.
	minSweep = 256 << 10

	// Badger retries a failed flush for ever, so Close may never return on a bad disk.
	closeTimeout = 30 * time.Second
)

// database is one Badger instance.
type database struct {
	*badger.DB
	log *badgerLog

	mu       sync.Mutex
	settled  []mapping // of the value logs that are no longer written, which stay put until Close
	resident int       // bytes read since they were last shed
	sweeping bool      // the last read was part of a sweep
}

func openDatabase(dir string, readOnly bool, logger *slog.Logger) (*database, error) {
	db := &database{log: &badgerLog{logger: logger}}
	opts := badger.DefaultOptions(dir).
		WithReadOnly(readOnly).
		WithLogger(db.log).
		WithSyncWrites(false).              // it would sync both logs in turn, and only log a failure
		WithValueThreshold(packHeaderSize). // every pack goes to the value log
		WithValueLogFileSize(valueLogSize).
		WithMemTableSize(memTableSize).
		WithNumMemtables(3).
		WithNumCompactors(2).
		WithDetectConflicts(false).
		WithCompression(options.None).
		WithBlockCacheSize(0).
		WithBloomFalsePositive(0). // reads seek; they never look a key up
		WithMetricsEnabled(false).
		WithBypassLockGuard(true).     // the store locks the folder above
		WithVerifyValueChecksum(true). // without it, a flipped length leaks a lock that Close needs
		WithChecksumVerificationMode(options.OnBlockRead)
	var finished []string
	if readOnly {
		finished, _ = filesWithSuffix(dir, valueLogSuffix) // it only costs the advice
		// An instance whose Close timed out may unmap them at any moment, and shedding what then
		// takes their place would erase it. Its mappings cannot be told from the new ones.
		if len(findMappings(finished...)) > 0 {
			finished = nil
		}
	}
	err := contain(func() (err error) {
		db.DB, err = badger.OpenManaged(opts)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", dir, err)
	}
	if readOnly {
		db.settle(finished...)
	}
	return db, nil
}

// settle notes value logs that are no longer written.
func (db *database) settle(paths ...string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, m := range findMappings(paths...) {
		m.forReading(db.sweeping)
		m.shed()
		db.settled = append(db.settled, m)
	}
}

// touched keeps a backlog that is being read from piling up in the process's resident set, and
// tells the kernel what kind of read to expect next.
func (db *database) touched(bytes int, dense bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if sweeping := dense && bytes >= minSweep; sweeping != db.sweeping {
		db.sweeping = sweeping
		for _, m := range db.settled {
			m.forReading(sweeping)
		}
	}
	db.resident += bytes
	if db.resident >= shedEvery {
		db.resident = 0
		for _, m := range db.settled {
			m.shed()
		}
	}
}

func (db *database) close() error {
	closed := make(chan error, 1)
	go func() { closed <- contain(db.Close) }()
	select {
	case err := <-closed:
		return err
	case <-time.After(closeTimeout):
		return fmt.Errorf("%s did not close within %s", db.Opts().Dir, closeTimeout)
	}
}

// iterate calls walk with an iterator over every version of the keys under prefix.
func (db *database) iterate(prefix []byte, walk func(*badger.Iterator)) error {
	return contain(func() error {
		txn := db.NewTransactionAt(math.MaxUint64, false)
		defer txn.Discard()
		it := txn.NewIterator(badger.IteratorOptions{Prefix: prefix, AllVersions: true})
		defer it.Close()
		walk(it)
		return nil
	})
}

// read fills r from the packs of a ledger. Where it stops at an entry that no intact pack holds, it
// returns the entries from there that are certain to be no better off. A dense ledger has
// so much of the volume that what lies after its packs is worth reading ahead.
func (db *database) read(ledger int64, dense bool, r *readBuffer) (unreadable Range) {
	key := seekKey(ledger, r.next)
	resume := int64(math.MaxInt64) // the lowest start of a pack that was passed over
	touched := 0
	err := db.iterate(key[:8], func(it *badger.Iterator) {
		for it.Seek(key); it.Valid() && !r.done(); it.Next() {
			item := it.Item()
			k, ok := parseKey(item.Key())
			switch {
			case !ok || k.End <= r.next || k.First == k.End:
			case k.End-r.next > 2*maxPackEntries:
				return
			case k.First > r.next:
				resume = min(resume, k.First)
			default:
				// Badger gives an empty value and no error for one that it cannot read.
				_ = item.Value(func(value []byte) error {
					touched += len(value)
					if r.take(item.Key(), k, value) {
						resume = math.MaxInt64
					}
					return nil
				})
			}
		}
	})
	db.touched(touched, dense)
	if err != nil {
		db.log.logger.Warn("a read of a volume faulted", "error", err)
	}
	if r.done() {
		return Range{}
	}
	return Range{r.next, r.next + min(resume-r.next, maxPackEntries)}
}

// contain turns a panic, or a fault on a mapped file that was cut short or cannot be read, into an error.
func contain(f func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("badger panicked: %v", cause)
		}
	}()
	return f()
}

// badgerLog is Badger's logger.
type badgerLog struct{ logger *slog.Logger }

// Errorf logs at debug level: the store reports what matters itself, once and not for every key.
func (l *badgerLog) Errorf(format string, args ...any) {
	l.logger.Debug("badger reported an error", "error", strings.TrimSpace(fmt.Sprintf(format, args...)))
}

func (l *badgerLog) Warningf(format string, args ...any) { l.Errorf(format, args...) }
func (*badgerLog) Infof(string, ...any)                  {}
func (*badgerLog) Debugf(string, ...any)                 {}
