package volume

import "os"

const indexRunway = 64 << 10

// indexLog follows Badger's write-ahead log, to give it its blocks before Badger writes them through a mapping.
type indexLog struct {
	file *os.File
	// zeroed is never below where Badger will write next.
	zeroed int64
}

func openIndexLog(dir string) (indexLog, error) {
	file, err := os.OpenFile(firstWALPath(dir), os.O_WRONLY, 0)
	return indexLog{file: file, zeroed: int64(os.Getpagesize())}, err // the header has taken the first page
}

// prefill sees to it that records of so many bytes in all have their blocks.
func (l *indexLog) prefill(size int64) error {
	// Badger clears the header of the record that would come next.
	for l.zeroed < logHeaderSize+size+2*maxRecordHeader {
		if _, err := l.file.WriteAt(zeros[:indexRunway], l.zeroed); err != nil {
			return asFull(err)
		}
		l.zeroed += indexRunway
	}
	return nil
}
