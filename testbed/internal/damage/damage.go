// Package damage flips bytes in stored messages. Most of a bookie's files is unused space, indexes
// and cursors, where a flip at random would prove nothing. So it looks for the messages themselves,
// which are stored as their producers sent them:
//
//	0x0e01 | u32 checksum | u32 size of the metadata | metadata, starting with the producer's name | payload
package damage

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
)

const (
	// perFile is the most messages that are hit in one file. They are spread from its first to its last.
	perFile = 8

	headerSize  = 10
	maxMetadata = 1 << 20
	// The metadata's first two fields are required: the producer's name, and the sequence id.
	nameTag, sequenceTag = 0x0a, 0x10

	chunkSize = 4 << 20
	overlap   = headerSize + 256
)

var magic = []byte{0x0e, 0x01}

// Messages damages some of the messages in each file under dir, and returns how many.
func Messages(dir string) (hit int, err error) {
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil || !entry.Type().IsRegular() {
			return err
		}
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		count, err := damageFile(file)
		hit += count
		return cmp.Or(err, file.Close())
	})
	return hit, err
}

func damageFile(file *os.File) (hit int, err error) {
	payloads, err := findPayloads(file)
	if err != nil {
		return 0, err
	}
	count := min(len(payloads), perFile)
	for i := range count {
		// The byte before the payload too, since a payload may be empty.
		at, pair := payloads[i*(len(payloads)-1)/max(count-1, 1)]-1, make([]byte, 2)
		n, _ := file.ReadAt(pair, at)
		if n == 0 {
			continue // a crash cut the message short
		}
		for j := range pair {
			pair[j] ^= byte(1 + rand.N(255)) // with a fixed mask, a second run would undo the first
		}
		if _, err := file.WriteAt(pair[:n], at); err != nil {
			return hit, err
		}
		hit++
	}
	return hit, nil
}

// findPayloads returns the offset at which each message's payload starts.
func findPayloads(file io.ReaderAt) (offsets []int64, err error) {
	buffer := make([]byte, chunkSize+overlap)
	for base := int64(0); ; base += chunkSize {
		n, err := file.ReadAt(buffer, base)
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		for at := 0; ; at++ {
			skip := bytes.Index(buffer[at:n], magic)
			at += skip
			if skip < 0 || at >= chunkSize {
				break
			}
			if size, ok := metadataSize(buffer[at:n]); ok {
				offsets = append(offsets, base+int64(at+headerSize+size))
			}
		}
		if n <= chunkSize {
			return offsets, nil
		}
	}
}

// metadataSize reports whether data starts as a message does.
func metadataSize(data []byte) (size int, ok bool) {
	if len(data) < headerSize+2 || data[headerSize] != nameTag {
		return 0, false
	}
	size = int(binary.BigEndian.Uint32(data[headerSize-4:]))
	nameSize, width := binary.Uvarint(data[headerSize+1:])
	if size > maxMetadata || width <= 0 || nameSize >= uint64(size) {
		return 0, false
	}
	next := headerSize + 1 + width + int(nameSize)
	return size, next >= len(data) || data[next] == sequenceTag
}
