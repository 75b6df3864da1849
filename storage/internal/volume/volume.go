package volume

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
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
	db       *badgerfile.DB // nil while a sealed volume is closed
	writer   *writer
	closed   bool       // its writer is closed, but its files are not described yet
	files    []fileInfo // of a sealed volume; none if only its doubts are left
	lastRead atomic.Int64
	unsaved  atomic.Bool // the seal record is behind

	// Guarded by Store.mu.
	state   state
	extents map[int64]*ledgerExtent
	bytes   int64 // of every pack, dead or alive
	live    int64 // of the extents

	// Guarded by Store.maintenanceMu.
	wastefulSince time.Time
	postponed     bool // unrecovered only for lack of space

	salvageState
}

// ledgerExtent is the entries that one volume has of one ledger. Store.mu guards it.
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

func (ext *ledgerExtent) intact() ranges { return ext.written.without(ext.damaged) }

// intactFrom returns the end of the intact run that holds entry.
func (ext *ledgerExtent) intactFrom(entry int64) (end int64, ok bool) {
	r, ok := ext.written.find(entry)
	if i := ext.damaged.from(entry); ok && i < len(ext.damaged) {
		r.End = min(r.End, ext.damaged[i].First)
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

func (v *volume) extentOf(ledger int64) (ext *ledgerExtent, made bool) {
	ext = v.extents[ledger]
	if ext != nil {
		return ext, false
	}
	ext = &ledgerExtent{volume: v, ledger: ledger}
	v.extents[ledger] = ext
	return ext, true
}

// recordPack records a durable pack.
func (v *volume) recordPack(k packKey, size int64) (ext *ledgerExtent, made bool) {
	ext, made = v.extentOf(k.ledger)
	if ext.written.overlaps(k.Range) {
		ext.rewrites++
		ext.damaged = ext.damaged.without(ranges{k.Range})
	}
	ext.written = ext.written.add(k.Range)
	ext.confirmed = ext.confirmed.max(k.confirmed)
	ext.bytes += size
	v.bytes += size
	v.live += size
	return ext, made
}

func (v *volume) forget(ledger int64) {
	if ext := v.extents[ledger]; ext != nil {
		v.live -= ext.bytes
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
	if err := stored.Sync(filepath.Dir(v.dir)); err != nil {
		return err
	}
	return os.RemoveAll(v.dir)
}

// ranges is a set of entry ids: sorted, with no range empty and no two touching.
type ranges []Range

// from returns the index of the first range that ends after entry.
func (rs ranges) from(entry int64) int {
	return sort.Search(len(rs), func(i int) bool { return rs[i].End > entry })
}

func (rs ranges) find(entry int64) (Range, bool) {
	if i := rs.from(entry); i < len(rs) && rs[i].First <= entry {
		return rs[i], true
	}
	return Range{}, false
}

func (rs ranges) overlaps(r Range) bool {
	i := rs.from(r.First)
	return r.First < r.End && i < len(rs) && rs[i].First < r.End
}

// add changes the set in place, as append does.
func (rs ranges) add(added ...Range) ranges {
	for _, r := range added {
		if r.First >= r.End {
			continue
		}
		i := rs.from(r.First - 1)
		j := i
		for ; j < len(rs) && rs[j].First <= r.End; j++ {
			r = Range{min(r.First, rs[j].First), max(r.End, rs[j].End)}
		}
		rs = slices.Replace(rs, i, j, r)
	}
	return rs
}

// without returns a new set.
func (rs ranges) without(cuts ranges) ranges {
	var rest ranges
	for _, r := range rs {
		for _, cut := range cuts[cuts.from(r.First):] {
			if cut.First >= r.End {
				break
			}
			if cut.First > r.First {
				rest = append(rest, Range{r.First, cut.First})
			}
			r.First = cut.End
		}
		if r.First < r.End {
			rest = append(rest, r)
		}
	}
	return rest
}

// Lacking returns those of the first count entries that are in none of the ranges, which may be in any order.
func Lacking(count int64, held ...[]Range) []Range {
	return ranges{{0, count}}.without(ranges{}.add(slices.Concat(held...)...))
}
