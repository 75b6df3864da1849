package volume

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	defaultReserve = 1 << 30
	minReserve     = 8 << 20

	ballastName    = "ballast"
	maxBallastSize = 16 << 20

	// slack covers a volume's small files, and the kernel's allocating more than was written.
	slack = 2 << 20
)

// space keeps the store off a full disk. Badger writes through memory maps, where running out of
// space is a SIGBUS and not an error.
//
// Ordinary writes stop at the reserve and urgent ones at half of it. The rest is for sealing and
// copying forward. Should another program take that too, the ballast is given up.
type space struct {
	probe          func() (free, total int64, err error)
	total, reserve int64
	ballastPath    string
	ballastSize    int64

	free atomic.Int64
	full atomic.Bool

	ballastMu sync.Mutex
}

func probeDisk(dir string) (free, total int64, err error) {
	var fs syscall.Statfs_t
	if err := syscall.Statfs(dir, &fs); err != nil {
		return 0, 0, fmt.Errorf("measure the free space of %s: %w", dir, err)
	}
	return int64(fs.Bavail * uint64(fs.Bsize)), int64(fs.Blocks * uint64(fs.Bsize)), nil
}

// limited measures the store's disk as if it held at most limit bytes.
func (s *Store) limited(probe func(dir string) (free, total int64, err error), limit int64) func() (int64, int64, error) {
	return func() (int64, int64, error) {
		free, total, err := probe(s.dir)
		if limit == 0 {
			return free, total, err
		}
		left := limit - ballastFor(limit) - s.sum(func(v *volume) int64 { return v.bytes })
		return min(free, max(left, 0)), min(total, limit), err
	}
}

func ballastFor(total int64) int64 { return min(maxBallastSize, total/16) }

func newSpace(probe func() (int64, int64, error), reserve int64, ballastPath string) (*space, error) {
	_, total, err := probe()
	if err != nil {
		return nil, err
	}
	if reserve <= defaultReserve {
		reserve = max(min(reserve, total/8), minReserve)
	}
	sp := &space{probe: probe, total: total, reserve: reserve, ballastPath: ballastPath, ballastSize: ballastFor(total)}
	sp.measure()
	return sp, nil
}

// measure returns the free space. A disk that cannot be measured counts as full.
func (sp *space) measure() int64 {
	free, _, err := sp.probe()
	if err != nil {
		free = 0
	}
	sp.free.Store(free)
	// The gap between the two marks keeps producers from being let in and out by every few bytes.
	if free < sp.reserve {
		sp.full.Store(true)
	} else if free >= sp.reserve+min(sp.reserve/8, 64<<20) {
		sp.full.Store(false)
	}
	return free
}

// admit decides on a write that would leave so many bytes free.
func (sp *space) admit(left int64, urgent bool) error {
	if urgent && left >= sp.reserve/2 || left >= sp.reserve && !sp.full.Load() {
		return nil
	}
	sp.full.Store(true)
	return sp.errFull()
}

func (sp *space) errFull() error {
	return fmt.Errorf("%w: %d MiB are free and %d MiB are kept in reserve", ErrFull, sp.free.Load()>>20, sp.reserve>>20)
}

// makeRoom is for work that keeps data readable or frees space, which may use all there is.
func (sp *space) makeRoom(bytes int64) error {
	if sp.measure() >= bytes+slack {
		return nil
	}
	sp.ballastMu.Lock()
	defer sp.ballastMu.Unlock()
	if err := os.RemoveAll(sp.ballastPath); err != nil {
		return err
	}
	if sp.measure() >= bytes+slack {
		return nil
	}
	return sp.errFull()
}

// keepBallast makes the ballast if it is missing and the disk can well afford it.
func (sp *space) keepBallast() error {
	sp.ballastMu.Lock()
	defer sp.ballastMu.Unlock()
	if _, err := os.Stat(sp.ballastPath); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if sp.measure() < sp.reserve+2*sp.ballastSize {
		return nil
	}
	return stored.ReplaceFile(sp.ballastPath, tempSuffix, incompressible(sp.ballastSize))
}

// incompressible bytes take their full size on any file system.
func incompressible(size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{}), size)
}

// asFull marks the failure of a write for lack of space, which may be tried again.
func asFull(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}

// maxMargin bounds how far above its reserve a disk counts as low.
const maxMargin = 1 << 30

// lowMark is the free space below which room is to be made, so that it comes before the reserve is reached.
func (sp *space) lowMark() int64 { return sp.reserve + min(sp.reserve, maxMargin) }

func (sp *space) low() bool { return sp.free.Load() < sp.lowMark() }

// Size returns that of the disk, or the store's limit if that is less.
func (s *Store) Size() int64 { return s.space.total }

// Shortage returns how many bytes of ledgers must yet be dropped for the disk not to be low, and how
// many of dropped ones are about to be given back. Both are zero unless it is low.
func (s *Store) Shortage() (wanted, returning int64) {
	free := s.space.measure()
	if !s.space.low() {
		return 0, 0
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, v := range s.volumes {
		if s.worthCopyingWhenLow(v) {
			returning += v.bytes - v.live
		}
	}
	return max(s.space.lowMark()-free-returning, 0), returning
}

// worthCopyingWhenLow needs s.mu.
func (s *Store) worthCopyingWhenLow(v *volume) bool {
	return v.bytes-v.live >= max(min(1<<20, s.volumeSize/16), v.bytes/8)
}
