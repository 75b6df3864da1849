package badgerfile

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/pb"
	"github.com/dgraph-io/badger/v4/y"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/pagecache"
)

// Badger panics on some damage to its files, in goroutines of its own, and answers other damage by
// deleting data, so the files are checked before it is given them.

// ErrDamaged reports a file whose contents are not what was written.
var ErrDamaged = errors.New("stored data is damaged")

const (
	valueLogSuffix = ".vlog"
	walSuffix      = ".mem"
	tableSuffix    = ".sst"
	draftSuffix    = ".tmp"

	// Both kinds of log start with an encryption key's id, which is zero here, and an unused nonce.
	LogHeaderSize = 20
	keyIDSize     = 8
)

// ValueLogPath returns the path of a value log. They are numbered from 1.
func ValueLogPath(dir string, number int) string {
	return filepath.Join(dir, fmt.Sprintf("%06d%s", number, valueLogSuffix))
}

// WALPath returns the path of the first write-ahead log, which is the only one while the memtable has room.
func WALPath(dir string) string { return filepath.Join(dir, "00001"+walSuffix) }

func IsValueLog(name string) bool { return strings.HasSuffix(name, valueLogSuffix) }

// Files returns the paths of all of an instance's files.
func Files(dir string) ([]string, error) { return filesWithSuffix(dir, "") }

func filesWithSuffix(dir, suffix string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var paths []string
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), suffix) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, err
}

// RemoveUnneeded removes what Badger does without or makes anew, so that damage to it costs nothing:
// a megabyte for a garbage collector that is never run, and an empty list of encryption keys.
func RemoveUnneeded(dir string) error {
	return removeAll(filepath.Join(dir, "DISCARD"), filepath.Join(dir, badger.KeyRegistryFileName))
}

func removeAll(paths ...string) error {
	for _, path := range paths {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	return nil
}

// verifyTables checks the footers of tables, since Badger panics on a bad one. A footer is:
//
//	index | index length (4) | checksum | checksum length (4)
func verifyTables(paths []string) error {
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		sum, data := cutField(data)
		index, _ := cutField(data)
		var checksum pb.Checksum
		if len(index) == 0 || proto.Unmarshal(sum, &checksum) != nil ||
			checksum.GetAlgo() != pb.Checksum_CRC32C || y.VerifyChecksum(index, &checksum) != nil {
			return fmt.Errorf("%w: %s has a bad index", ErrDamaged, path)
		}
	}
	return nil
}

// cutField takes a field that is followed by its length off the end of data.
func cutField(data []byte) (field, rest []byte) {
	end := len(data) - 4
	if end < 0 || int64(binary.BigEndian.Uint32(data[end:])) > int64(end) {
		return nil, nil
	}
	start := end - int(binary.BigEndian.Uint32(data[end:]))
	return data[start:end], data[:start]
}

// repairLogHeaders resets the key id in each log's header, damage to which would make the instance unreadable. It removes logs
// too short to hold an entry, as a crash can leave them, and returns the others.
func repairLogHeaders(dir, suffix string) ([]string, error) {
	paths, err := filesWithSuffix(dir, suffix)
	if err != nil {
		return nil, err
	}
	kept := paths[:0]
	for _, path := range paths {
		f, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		var header [LogHeaderSize]byte
		switch _, err = f.ReadAt(header[:], 0); {
		case errors.Is(err, io.EOF):
			err = os.Remove(path)
		case err == nil:
			kept = append(kept, path)
			if binary.BigEndian.Uint64(header[:]) != 0 {
				_, err = f.WriteAt(make([]byte, keyIDSize), 0)
			}
		}
		if err = errors.Join(err, f.Close()); err != nil {
			return nil, err
		}
	}
	return kept, nil
}

// TrimLog cuts the hole off the end of a log that Badger did not get to close, and returns its size.
// A killed process, or a failed sync, leaves records that can be read and are not on the disk. Afterwards there are none.
func TrimLog(path string) (int64, error) {
	if err := pagecache.Evict(path); err != nil {
		return 0, err
	}
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = f.Close() }()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	var end int64
	for end < size {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, syscall.ENXIO) {
			break
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			end = size // the file system does not tell holes apart
		}
	}
	// The last entry's checksum may end in zeros, which a file system is free to keep as a hole.
	end += LogHeaderSize
	if end >= size {
		return size, nil
	}
	return end, f.Truncate(end)
}

// Both of Badger's logs are a header followed by records:
//
//	flags (2) | key length | value length | expiry | key | inverted commit number (8) | value | CRC32C (4)
//
// The two lengths and the expiry are varints.
const (
	loggedKeySize   = KeySize + 8
	checksumSize    = 4
	maxRecordHeader = 2 + 3*binary.MaxVarintLen32
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// LoggedSize is exactly what a value of that size adds to the value log.
func LoggedSize(value int) int64 {
	var length [binary.MaxVarintLen64]byte
	return int64(4 + binary.PutUvarint(length[:], uint64(value)) + loggedKeySize + value + checksumSize)
}

// EachRecord visits the values in an instance's value logs, sound or not. A folder that is missing has none.
func EachRecord(dir string, visit func(value []byte, sound bool) error) error {
	paths, err := filesWithSuffix(dir, valueLogSuffix)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for i := 0; i < len(paths) && err == nil; i++ {
		// What cannot be read has nothing to salvage.
		_, _ = walkLog(paths[i], LogHeaderSize, func(_, value []byte, _, _ int64, sound bool) bool {
			err = visit(value, sound)
			return err == nil
		})
	}
	return err
}

// walkLog goes from one record to the next by their lengths, and never searches, since a message may hold bytes that
// pass for a record. It returns where visit or the records stopped it. A log that is missing is empty.
func walkLog(path string, from int64, visit func(key, value []byte, offset, length int64, sound bool) bool) (end int64, err error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return from, nil
	} else if err != nil {
		return from, err
	}
	defer func() { _ = file.Close() }()
	reader := bufio.NewReaderSize(io.NewSectionReader(file, from, math.MaxInt64), 256<<10)
	var buffer bytes.Buffer // grows with what is there, not with what a header claims
	for end = from; ; end += int64(buffer.Len()) {
		header, err := reader.Peek(maxRecordHeader)
		if err != nil && !errors.Is(err, io.EOF) {
			return end, err
		}
		keyAt, valueAt, sumAt, ok := parseRecordHeader(header)
		if !ok {
			return end, nil
		}
		buffer.Reset()
		if _, err := io.CopyN(&buffer, reader, int64(sumAt+checksumSize)); errors.Is(err, io.EOF) {
			return end, nil
		} else if err != nil {
			return end, err
		}
		record := buffer.Bytes()
		sound := binary.BigEndian.Uint32(record[sumAt:]) == crc32.Checksum(record[:sumAt], castagnoli)
		if !visit(record[keyAt:valueAt], record[valueAt:sumAt], end, int64(len(record)), sound) {
			return end, nil
		}
	}
}

func parseRecordHeader(header []byte) (keyAt, valueAt, sumAt int, ok bool) {
	var fields [3]uint64
	keyAt = 2
	for i := range fields {
		var width int
		fields[i], width = binary.Uvarint(header[min(keyAt, len(header)):])
		if width <= 0 {
			return 0, 0, 0, false
		}
		keyAt += width
	}
	key, value := fields[0], fields[1]
	return keyAt, keyAt + int(key), keyAt + int(key+value), key > 0 && key <= loggedKeySize && value <= MaxValueSize
}
