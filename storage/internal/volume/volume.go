package volume

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const (
	sealSuffix   = ".seal"
	rosterSuffix = ".roster"
)

type state int

const (
	writing      state = iota // has a writer, which may be waiting to be sealed
	sealed                    // read-only, and described by its seal record
	unrecovered               // would not open; only its roster says what it held
	unidentified              // would not open, and nothing says what it held, so it is never removed
	removed
)

// volume is one Badger instance, written once and removed whole.
type volume struct {
	id     int64
	dir    string
	logger *slog.Logger

	// mu is held for reading while db is in use. It is taken before Store.mu.
	mu       sync.RWMutex
	db       *badgerfile.DB // nil while a sealed volume rests
	writer   *writer
	closed   bool       // its writer is closed, but its files are not described yet
	files    []fileInfo // of a sealed volume; none if only its doubts are left
	lastRead atomic.Int64

	// Guarded by Store.mu.
	state   state
	extents map[int64]*ledgerExtent
	bytes   int64 // of every pack, dead or alive
	live    int64 // of the shares
	unsaved bool  // the seal record is behind

	// Guarded by Store.tidyMu.
	wastefulSince time.Time
	postponed     bool // unrecovered only for lack of space

	salvageState
}

// ledgerExtent is what one volume has of one ledger. It is guarded by Store.mu.
type ledgerExtent struct {
	volume    *volume
	ledger    int64
	written   ranges
	damaged   ranges // the part of written that is known to be unreadable
	unsure    bool   // more than written may have been acknowledged
	confirmed Point
	bytes     int64
	rewrites  int // lets a reader tell that the damage it met may have been mended since
	// headers has the sound start of some damaged entries. It is not saved.
	headers map[int64][]byte
}

func (sh *ledgerExtent) intact() ranges { return sh.written.without(sh.damaged) }

// intactFrom returns the end of the intact run that holds entry.
func (sh *ledgerExtent) intactFrom(entry int64) (end int64, ok bool) {
	r, ok := sh.written.find(entry)
	if i := sh.damaged.from(entry); ok && i < len(sh.damaged) {
		r.End = min(r.End, sh.damaged[i].First)
	}
	return r.End, ok && r.End > entry
}

func (s *Store) newVolume(id int64) *volume {
	name := fmt.Sprintf("%08d", id)
	return &volume{
		id:      id,
		dir:     filepath.Join(s.dir, name),
		logger:  s.logger.With("volume", name),
		extents: map[int64]*ledgerExtent{},
	}
}

// The records lie beside the volume's folder, so that they outlive it.
func (v *volume) sealPath() string   { return v.dir + sealSuffix }
func (v *volume) rosterPath() string { return v.dir + rosterSuffix }

// extentOf returns the volume's share of a ledger, and whether it had to be made.
func (v *volume) extentOf(ledger int64) (sh *ledgerExtent, made bool) {
	sh = v.extents[ledger]
	if sh != nil {
		return sh, false
	}
	sh = &ledgerExtent{volume: v, ledger: ledger}
	v.extents[ledger] = sh
	return sh, true
}

// recordPack records a durable pack.
func (v *volume) recordPack(k packKey, size int64) (sh *ledgerExtent, made bool) {
	sh, made = v.extentOf(k.ledger)
	if sh.written.overlaps(k.Range) {
		sh.rewrites++
		sh.damaged = sh.damaged.without(ranges{k.Range})
	}
	sh.written = sh.written.add(k.Range)
	sh.confirmed = sh.confirmed.max(k.confirmed)
	sh.bytes += size
	v.bytes += size
	v.live += size
	return sh, made
}

func (v *volume) forget(ledger int64) {
	if sh := v.extents[ledger]; sh != nil {
		v.live -= sh.bytes
		delete(v.extents, ledger)
	}
}

func (v *volume) highestLedger() int64 {
	highest := int64(-1)
	for ledger := range v.extents {
		highest = max(highest, ledger)
	}
	return highest
}

// removeFiles takes the records first: a folder without them is known for rubbish after a crash.
func (v *volume) removeFiles() error {
	for _, path := range []string{v.rosterPath(), v.sealPath()} {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	if err := syncPath(filepath.Dir(v.dir)); err != nil {
		return err
	}
	return os.RemoveAll(v.dir)
}
