package badgerfile

import (
	"fmt"
	"math/bits"
	"os"
	"sync"

	"github.com/geminga-mq/geminga/internal/pagecache"
	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	// A commit below smallCommit waits for the disk's latency, not its bandwidth.
	smallCommit = 64 << 10
	// What is zeroed ahead of small commits doubles between these, for as long as no large one comes.
	// The commit that zeroes it is slow, so a long runway keeps those rare.
	minRunway, maxRunway = 64 << 10, 1 << 20
	// maxRunwayFolio bounds the pieces in which the runway is written, each of which a sync writes whole.
	maxRunwayFolio = 32 << 10
	// A commit of minUnmapped is unmapped before its sync, in one step. The sync would otherwise protect its pages one
	// by one, and interrupt the other cores for each.
	minUnmapped = 16 << 10
	// releaseEvery bounds the bytes of an instance that stay resident after being written or read.
	releaseEvery = 8 << 20
)

// zeros is never written to, so it takes no memory.
var zeros [1 << 20]byte

// ValueLog follows the file that Badger appends values to, through a descriptor of its own.
// It is the only file that a commit syncs.
type ValueLog struct {
	Number int
	File   *os.File
	End    int64 // where Badger will write next
	// Unread says that nobody is likely to read soon what is being written.
	Unread bool

	db       *DB
	mappings []mapping
	zeroed   int64
	runway   int64
	released int64
}

// OpenValueLog follows the first value log of a new instance. After an error, File may still need closing.
func OpenValueLog(db *DB) (ValueLog, error) {
	l := ValueLog{db: db}
	err := l.follow()
	return l, err
}

// follow moves on to the file that Badger has just begun, and whose name it does not make durable.
func (l *ValueLog) follow() error {
	dir := l.db.Opts().Dir
	file, err := os.OpenFile(ValueLogPath(dir, l.Number+1), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	*l = ValueLog{db: l.db, Number: l.Number + 1, File: file, mappings: findMappings(file.Name()), End: LogHeaderSize}
	for _, m := range l.mappings {
		m.forWriting()
	}
	return stored.Sync(dir)
}

// Prefill writes zeros where the next commit will go, which makes an error of a disk that another
// program has just filled.
//
// For a large commit, Badger would fault the pages in one by one, at twice the processor time; the
// zeros are overwritten before they reach the disk. Ahead of a small one they do reach it, so that
// the commits which follow allocate no block and do not wait for the file system's own journal.
func (l *ValueLog) Prefill(size int64) error {
	page, end := int64(os.Getpagesize()), l.End+size
	if size >= smallCommit {
		l.runway = 0
	}
	if end <= l.zeroed {
		return nil
	}
	step := int64(len(zeros)) // aligned writes let the kernel use large folios
	if size < smallCommit {
		l.runway = min(max(2*l.runway, minRunway), maxRunway)
		// A page fault and a write-back cost about the same for a folio of any size, so one is as large as a commit.
		step = max(min(int64(1)<<bits.Len64(uint64(size/2)), maxRunwayFolio), page)
		end = roundUp(end+l.runway, step)
	}
	end = roundUp(end, page)
	for at := max(roundUp(l.End, page), l.zeroed); at < end; at = l.zeroed {
		n := min(end-at, step-at%step)
		if _, err := l.File.WriteAt(zeros[:n], at); err != nil {
			return err
		}
		l.zeroed = at + n
	}
	return nil
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// Sync makes a commit of that size durable. While it waits for the disk, it prefills for the next, if that is known to be large.
func (l *ValueLog) Sync(size, next int64) error {
	ended := l.End+size > valueLogSize
	if ended {
		// Badger has cut the file and its mapping short. Other memory may lie there now, which releasing would erase.
		l.mappings, next = nil, 0
	}
	if size >= minUnmapped {
		for _, m := range l.mappings {
			m.part(l.End, l.End+size).release()
		}
	}
	var prefilling sync.WaitGroup
	if next >= smallCommit {
		prefilling.Go(func() { _ = l.Prefill(size + next) }) // the next commit meets any error again
	}
	err := syncMapped(l.db, l.File)
	prefilling.Wait()
	if err != nil {
		return err
	}
	l.End += size
	if ended {
		return l.finish()
	}
	if l.End-l.released >= releaseEvery {
		l.release()
	}
	return nil
}

// release takes what has been synced out of the resident set. A stream of large commits that nobody reads leaves the
// page cache too. It would push all else out, and the kernel fills a page that it has just freed far faster than a cold one.
func (l *ValueLog) release() {
	for _, m := range l.mappings {
		m.release()
	}
	if l.Unread && l.runway == 0 {
		const folio = int64(len(zeros))                           // only whole ones are dropped
		_ = pagecache.Drop(l.File, l.released/folio*folio, l.End) // it is only advice
	}
	l.released = l.End
}

// finish follows Badger, which starts the next file at the end of the commit that fills one.
func (l *ValueLog) finish() error {
	if info, err := l.File.Stat(); err != nil {
		return err
	} else if info.Size() != l.End {
		return fmt.Errorf("%s ends at %d, not at %d as expected", l.File.Name(), info.Size(), l.End)
	}
	l.db.trackFinished(l.File.Name())
	l.release()
	if err := l.File.Close(); err != nil {
		return err
	}
	return l.follow()
}

const (
	// IndexBytesPerKey is an upper estimate of what a key takes in the memtable, the write-ahead log or a table.
	IndexBytesPerKey = 144
	// MaxIndexBytes is where the user must stop writing. The memtable then never fills, so an instance has one
	// write-ahead log and never compacts.
	MaxIndexBytes = memTableSize - 2<<20

	walRunway = 64 << 10
)

// WAL follows Badger's write-ahead log, to give it its blocks before Badger writes them through a mapping.
type WAL struct {
	File *os.File
	// zeroed is never below where Badger will write next.
	zeroed int64
}

// OpenWAL follows the write-ahead log of a new instance, and tells the kernel that it is written in small pieces.
func OpenWAL(dir string) (WAL, error) {
	file, err := os.OpenFile(WALPath(dir), os.O_WRONLY, 0)
	for _, m := range findMappings(WALPath(dir)) {
		m.forWriting()
	}
	return WAL{File: file, zeroed: int64(os.Getpagesize())}, err // the header has taken the first page
}

// Prefill sees to it that records of so many bytes in all have their blocks.
func (l *WAL) Prefill(size int64) error {
	// Badger clears the header of the record that would come next.
	for l.zeroed < LogHeaderSize+size+2*maxRecordHeader {
		if _, err := l.File.WriteAt(zeros[:walRunway], l.zeroed); err != nil {
			return err
		}
		l.zeroed += walRunway
	}
	return nil
}
