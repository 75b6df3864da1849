package badgerfile

import "os"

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
