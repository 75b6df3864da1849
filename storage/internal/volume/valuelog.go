package volume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"
)

const (
	// A commit below smallCommit waits for the disk's latency, not its bandwidth.
	smallCommit = 32 << 10
	// What is zeroed ahead of small commits doubles between these, for as long as no large one comes.
	// The commit that zeroes it is slow, so a long runway keeps those rare.
	minRunway, maxRunway = 64 << 10, 1 << 20
	// shedEvery bounds the bytes of a volume that stay resident after being written or read.
	shedEvery = 8 << 20
)

// zeros is never written to, so it takes no memory.
var zeros [1 << 20]byte

// valueLog follows the file that Badger appends a volume's packs to. It is the volume's journal:
// the only file that a commit syncs.
type valueLog struct {
	db       *database
	number   int
	file     *os.File
	mappings []mapping
	end      int64 // where Badger will write next
	zeroed   int64
	runway   int64
	shed     int64
}

// loggedSize is exactly what a pack of that size adds to the value log.
func loggedSize(value int) int64 {
	var length [binary.MaxVarintLen64]byte
	return int64(4 + binary.PutUvarint(length[:], uint64(value)) + loggedKeySize + value + checksumSize)
}

// follow moves on to the file that Badger has just begun, and whose name it does not make durable.
func (l *valueLog) follow() error {
	dir := l.db.Opts().Dir
	file, err := os.OpenFile(valueLogPath(dir, l.number+1), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	*l = valueLog{db: l.db, number: l.number + 1, file: file, mappings: findMappings(file.Name()), end: logHeaderSize}
	for _, m := range l.mappings {
		m.forWriting()
	}
	return syncPath(dir)
}

// prefill writes zeros where the next commit will go, which makes an error of a disk that another
// program has just filled.
//
// For a large commit, Badger would fault the pages in one by one, at twice the processor time; the
// zeros are overwritten before they reach the disk. Ahead of a small one they do reach it, so that
// the commits which follow allocate no block and do not wait for the file system's own journal.
func (l *valueLog) prefill(size int64) error {
	page, end := int64(os.Getpagesize()), l.end+size
	if size >= smallCommit {
		l.runway = 0
	}
	if end <= l.zeroed {
		return nil
	}
	step := int64(len(zeros)) // aligned writes let the kernel use large folios
	if size < smallCommit {
		l.runway = min(max(2*l.runway, minRunway), maxRunway)
		step, end = page, end+l.runway
	}
	end = roundUp(end, page)
	for at := max(roundUp(l.end, page), l.zeroed); at < end; at = l.zeroed {
		n := min(end-at, step-at%step)
		if _, err := l.file.WriteAt(zeros[:n], at); err != nil {
			return asFull(err)
		}
		l.zeroed = at + n
	}
	return nil
}

// asFull marks the failure of a write for lack of space, which may be tried again.
func asFull(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// sync makes a commit of that size durable.
func (l *valueLog) sync(size int64) error {
	if err := syncMapped(l.db, l.file); err != nil {
		return err
	}
	l.end += size
	if l.end > valueLogSize {
		return l.finish()
	}
	if l.end-l.shed >= shedEvery {
		l.shed = l.end
		for _, m := range l.mappings {
			m.shed()
		}
	}
	return nil
}

// finish follows Badger, which starts the next file at the end of the commit that fills one.
func (l *valueLog) finish() error {
	if info, err := l.file.Stat(); err != nil {
		return err
	} else if info.Size() != l.end {
		return fmt.Errorf("%s ends at %d, not at %d as expected", l.file.Name(), info.Size(), l.end)
	}
	l.db.settle(l.file.Name())
	if err := l.file.Close(); err != nil {
		return err
	}
	return l.follow()
}
