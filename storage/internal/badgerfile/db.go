// Package badgerfile holds all that depends on Badger's private file formats and habits.
//
// A bookie must sync once for each commit, survive a full disk, and tell a damaged entry from an absent one.
// Badger's API offers none of these, so this package works on its files:
//
//   - [DB] opens an instance with fixed options, and advises the kernel on the files that Badger has mapped.
//   - [ValueLog] and [WAL] predict where Badger will write, allocate those blocks first, and sync the value log.
//   - [Recovery] rebuilds the write-ahead log from the value logs after a crash, and keeps Badger from truncating them.
//   - [EachRecord] reads the values that Badger no longer returns because their checksums fail.
//
// This holds only for an instance that is used narrowly. It is written once, by one goroutine, and then only read.
// Nothing is deleted or overwritten, and no key is set twice in a commit. Keys, values and commits keep to the sizes
// below, and the index to [MaxIndexBytes]. A commit's number is [CommitBase] plus the [LoggedSize] of all values before it.
//
// A new version of Badger may be a change of format. TestBadgerVersionIsTheOneThatWasChecked fails until
// somebody has gone through its list.
package badgerfile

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
	KeySize = 34
	// MinValueSize is the size from which Badger is told to put a value in the value log, where every one must be.
	MinValueSize = 39
	// MaxValueSize keeps a commit inside the value log's mapping, which Badger would grow without locking out
	// readers. It is 60 MiB, and room for a header and a length.
	MaxValueSize = 60<<20 + MinValueSize + 4
	// MaxCommitBytes is about the most that the values of one commit add up to, unless there is only one.
	MaxCommitBytes = 4 << 20
)

const (
	// Badger makes each log a sparse file of twice its size. Small ones keep an instance that is being
	// written from looking like gigabytes.
	valueLogSize = 64 << 20
	memTableSize = 16 << 20

	// A read of minSweep bytes or more is likely to be followed by one of what comes next.
	minSweep = 256 << 10

	// Badger retries a failed flush for ever, so Close may never return on a bad disk.
	closeTimeout = 30 * time.Second
)

// DB is one Badger instance, in managed mode. Its user reads and writes through Badger's public API.
type DB struct {
	*badger.DB

	mu       sync.Mutex
	finished []mapping // of the value logs that are no longer written, which stay put until Close
	resident int       // bytes read since they were last released
	sweeping bool      // the last read was part of a sweep
}

// Open opens an instance. Files that already exist must have been checked, and are opened read-only:
// a writable open truncates the newest value log at its first bad checksum.
func Open(dir string, readOnly bool, logger *slog.Logger) (*DB, error) {
	db := &DB{}
	opts := badger.DefaultOptions(dir).
		WithReadOnly(readOnly).
		WithLogger(&badgerLog{logger: logger}).
		WithSyncWrites(false).            // it would sync both logs in turn, and only log a failure
		WithValueThreshold(MinValueSize). // every value goes to the value log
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
		valueLogs, err := repairLogHeaders(dir, valueLogSuffix)
		if err != nil {
			return nil, err
		}
		// An instance whose Close timed out may unmap them at any moment, and releasing what then
		// takes their place would erase it. Its mappings cannot be told from the new ones.
		if len(findMappings(valueLogs...)) == 0 {
			finished = valueLogs
		}
	}
	err := recoverPanics(func() (err error) {
		db.DB, err = badger.OpenManaged(opts)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", dir, err)
	}
	if readOnly {
		db.trackFinished(finished...)
	}
	return db, nil
}

// trackFinished records the mappings of value logs that are no longer written, so that reads can advise on them.
func (db *DB) trackFinished(paths ...string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, m := range findMappings(paths...) {
		m.forReading(db.sweeping)
		m.release()
		db.finished = append(db.finished, m)
	}
}

// AdviseRead is called after each read. It keeps a backlog from piling up in the process's resident set, and tells
// the kernel what kind of read to expect next. dense says that what follows in the files is likely to be wanted too.
func (db *DB) AdviseRead(bytes int, dense bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if sweeping := dense && bytes >= minSweep; sweeping != db.sweeping {
		db.sweeping = sweeping
		for _, m := range db.finished {
			m.forReading(sweeping)
		}
	}
	db.resident += bytes
	if db.resident >= releaseEvery {
		db.resident = 0
		for _, m := range db.finished {
			m.release()
		}
	}
}

// Close closes the instance, and gives up waiting after closeTimeout.
func (db *DB) Close() error {
	closed := make(chan error, 1)
	go func() { closed <- recoverPanics(db.DB.Close) }()
	select {
	case err := <-closed:
		return err
	case <-time.After(closeTimeout):
		return fmt.Errorf("%s did not close within %s", db.Opts().Dir, closeTimeout)
	}
}

// Iterate calls walk with an iterator over every version of the keys under prefix.
func (db *DB) Iterate(prefix []byte, walk func(*badger.Iterator)) error {
	return recoverPanics(func() error {
		txn := db.NewTransactionAt(math.MaxUint64, false)
		defer txn.Discard()
		it := txn.NewIterator(badger.IteratorOptions{Prefix: prefix, AllVersions: true})
		defer it.Close()
		walk(it)
		return nil
	})
}

// recoverPanics turns a panic, or a fault on a mapped file that was cut short or cannot be read, into an error.
func recoverPanics(f func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("badger panicked: %v", cause)
		}
	}()
	return f()
}

type badgerLog struct{ logger *slog.Logger }

// Errorf logs at debug level: the store reports what matters itself, once and not for every key.
func (l *badgerLog) Errorf(format string, args ...any) {
	l.logger.Debug("badger reported an error", "error", strings.TrimSpace(fmt.Sprintf(format, args...)))
}

func (l *badgerLog) Warningf(format string, args ...any) { l.Errorf(format, args...) }
func (*badgerLog) Infof(string, ...any)                  {}
func (*badgerLog) Debugf(string, ...any)                 {}
