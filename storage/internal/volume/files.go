package volume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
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
// deleting data, so the files are looked at before it is given them.
const (
	valueLogSuffix = ".vlog"
	walSuffix      = ".mem"
	tableSuffix    = ".sst"

	// Both kinds of log start with an encryption key's id, which is zero here, and an unused nonce.
	logHeaderSize = 20
	keyIDSize     = 8
)

func valueLogPath(dir string, number int) string {
	return filepath.Join(dir, fmt.Sprintf("%06d%s", number, valueLogSuffix))
}

func firstWALPath(dir string) string { return filepath.Join(dir, "00001"+walSuffix) }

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

// removeNeedless removes what Badger does without or makes anew, so that damage to it costs nothing:
// a megabyte for a garbage collector that is never run, and an empty list of encryption keys.
func removeNeedless(dir string) error {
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

// fileInfo describes a file of a sealed volume.
type fileInfo struct {
	name     string
	size     int64
	checksum uint32 // zero for a value log, whose packs have their own
}

func (f fileInfo) isValueLog() bool { return strings.HasSuffix(f.name, valueLogSuffix) }

// describeFiles lists the files of a closed volume, once their names and sizes are durable.
func describeFiles(dir string) ([]fileInfo, error) {
	if err := removeNeedless(dir); err != nil {
		return nil, err
	}
	paths, err := filesWithSuffix(dir, "")
	if err != nil {
		return nil, err
	}
	files := make([]fileInfo, len(paths))
	for i, path := range paths {
		if err := syncPath(path); err != nil {
			return nil, err
		}
		files[i], err = describeFile(path)
		if err != nil {
			return nil, err
		}
	}
	return files, syncPath(dir)
}

// evictFiles has a closed volume read from the disk, and not from what a failed sync left in memory.
func evictFiles(dir string) error {
	paths, err := filesWithSuffix(dir, "")
	for _, path := range paths {
		err = errors.Join(err, pagecache.Evict(path))
	}
	return err
}

func describeFile(path string) (fileInfo, error) {
	info := fileInfo{name: filepath.Base(path)}
	f, err := os.Open(path)
	if err != nil {
		return info, err
	}
	defer func() { _ = f.Close() }()
	if info.isValueLog() {
		info.size, err = f.Seek(0, io.SeekEnd)
		return info, err
	}
	hash := crc32.New(castagnoli)
	info.size, err = io.Copy(hash, f)
	info.checksum = hash.Sum32()
	return info, err
}

// sizesMatch is the check that is cheap enough for every volume at start-up.
func sizesMatch(dir string, files []fileInfo) bool {
	for _, f := range files {
		if info, err := os.Stat(filepath.Join(dir, f.name)); err != nil || info.Size() != f.size {
			return false
		}
	}
	return true
}

// verifyIndex checks every file but the value logs. Only an error that matches ErrDamaged is a
// verdict on the files; another, such as a lack of descriptors, may pass.
func verifyIndex(dir string, files []fileInfo) error {
	for _, want := range files {
		if want.isValueLog() {
			continue
		}
		path := filepath.Join(dir, want.name)
		got, err := describeFile(path)
		switch {
		case errors.Is(err, os.ErrNotExist), errors.Is(err, syscall.EIO):
			return fmt.Errorf("%w: %w", ErrDamaged, err)
		case err != nil:
			return err
		case got != want:
			return fmt.Errorf("%w: %s has changed since it was sealed", ErrDamaged, path)
		}
	}
	return nil
}

// verifyTables stands in for verifyIndex where there is no seal record. Badger panics on a table
// with a bad footer: index | index length (4) | checksum | checksum length (4).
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

// mendLogs keeps a log's header, which says nothing, from costing the whole volume. It removes logs
// too short to hold an entry, as a crash can leave them, and returns the others.
func mendLogs(dir, suffix string) ([]string, error) {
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
		var header [logHeaderSize]byte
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

// trimLog cuts the hole off the end of a log that Badger did not get to close, and returns its size.
// A killed process, or a failed sync, leaves records that can be read and are not on the disk. Afterwards there are none.
func trimLog(path string) (int64, error) {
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
	end += logHeaderSize
	if end >= size {
		return size, nil
	}
	return end, f.Truncate(end)
}
