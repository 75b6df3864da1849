package volume

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/geminga-mq/geminga/internal/pagecache"
	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// fileInfo describes a file of a sealed volume.
type fileInfo struct {
	name     string
	size     int64
	checksum uint32 // zero for a value log, whose packs have their own
}

func (f fileInfo) isValueLog() bool { return badgerfile.IsValueLog(f.name) }

// describeFiles lists the files of a closed volume, once their names and sizes are durable.
func describeFiles(dir string) ([]fileInfo, error) {
	if err := badgerfile.RemoveUnneeded(dir); err != nil {
		return nil, err
	}
	paths, err := badgerfile.Files(dir)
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
	paths, err := badgerfile.Files(dir)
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
