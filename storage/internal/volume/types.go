package volume

import (
	"errors"
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// The store's errors are wrapped with their cause; match them with errors.Is.
var (
	// ErrAbsent means that the store certainly does not hold the entry.
	ErrAbsent = errors.New("no such entry")
	// ErrDamaged means that the entry cannot be read here, though it may have been stored.
	ErrDamaged = badgerfile.ErrDamaged
	// ErrFull means that free space is down to the reserve. It passes when space returns.
	ErrFull = errors.New("disk is full")
	// ErrBusy means that the write queue is at its bound.
	ErrBusy = errors.New("write queue is full")
	// ErrFailed means that a write did not reach the disk. After a failed sync
	// it lasts until the store is reopened.
	ErrFailed = errors.New("storage has failed")
	// ErrClosed means that Close was called.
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

// Contents is what the store has of one ledger.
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
