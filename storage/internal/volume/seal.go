package volume

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/geminga-mq/geminga/internal/pagecache"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// A seal record says what a finished volume holds, so that the store starts without opening it.
//
//	bytes | number of files   | for each: name, size, CRC32C
//	      | number of ledgers | for each: id, bytes, confirmed entries, confirmed bytes, unsure (0 or 1),
//	                                      ranges written, ranges damaged
func (v *volume) encodeSeal() []byte {
	body := stored.AppendInts(nil, v.bytes, int64(len(v.files)))
	for _, f := range v.files {
		body = stored.AppendInts(stored.AppendBytes(body, f.name), f.size, int64(f.checksum))
	}
	body = stored.AppendInt(body, int64(len(v.extents)))
	for _, ledger := range slices.Sorted(maps.Keys(v.extents)) {
		ext := v.extents[ledger]
		body = stored.AppendInts(body, ledger, ext.bytes, ext.confirmed.Entries, ext.confirmed.Bytes)
		body = stored.AppendBool(body, ext.unsure)
		body = appendRanges(appendRanges(body, ext.written), ext.damaged)
	}
	return body
}

// readSeal loads the volume from its seal record, or leaves it as it was.
func (v *volume) readSeal() error {
	body, _, err := readFrame(v.sealPath(), kindSeal)
	if err != nil {
		return err
	}
	d := decoder{Fields: stored.Read(body)}
	bytes := d.Int()
	files := stored.ReadList(&d.Fields, func() fileInfo { return fileInfo{name: d.Text(), size: d.Int(), checksum: uint32(d.Int())} })
	extents, live := map[int64]*ledgerExtent{}, int64(0)
	for range d.Count() {
		ext := &ledgerExtent{volume: v, ledger: d.Int(), bytes: d.Int(), confirmed: Point{d.Int(), d.Int()}}
		ext.unsure, ext.written, ext.damaged = d.Int() != 0, d.ranges(), d.ranges()
		extents[ext.ledger] = ext
		live += ext.bytes
	}
	if err := d.finish(v.sealPath()); err != nil {
		return err
	}
	v.state, v.bytes, v.live, v.files, v.extents = sealed, bytes, live, files, extents
	return nil
}

// seal finishes a volume that is no longer written to. Without room for its table the volume stays
// open and readable, and seal can be called again.
func (s *Store) seal(v *volume) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if w := v.writer; w != nil {
		if err := s.space.makeRoom(w.indexBytes); err != nil {
			return err
		}
		v.writer, v.db = nil, nil
		if err := w.close(); err != nil {
			return s.fail(err)
		}
		v.closed = true
	}
	if !v.closed {
		return nil
	}
	if s.failure() != nil {
		if err := evictFiles(v.dir); err != nil {
			return err
		}
	}
	files, err := describeFiles(v.dir)
	if err != nil {
		return err
	}
	v.files, v.closed = files, false
	s.mu.RLock()
	ceiling := v.highestLedger()
	s.mu.RUnlock()
	// Listing comes first, because a sealed volume may be unlisted at any moment.
	err = s.inventory.list(v.id, ceiling)
	s.mu.Lock()
	v.state = sealed
	s.mu.Unlock()
	return errors.Join(err, s.saveLocked(v))
}

// save brings a sealed volume's record up to date.
func (s *Store) save(v *volume) error {
	if !v.unsaved.Load() {
		return nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	return s.saveLocked(v)
}

func (s *Store) saveLocked(v *volume) error {
	s.mu.Lock()
	if v.state != sealed {
		s.mu.Unlock()
		return nil
	}
	body := v.encodeSeal()
	v.unsaved.Store(false)
	s.mu.Unlock()
	err := writeRecord(v.sealPath(), frame(nil, kindSeal, body))
	if err != nil {
		v.unsaved.Store(true)
	}
	return err
}

type fileInfo struct {
	name     string
	size     int64
	checksum uint32 // zero for a value log, whose packs have their own
}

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
		if err := stored.Sync(path); err != nil {
			return nil, err
		}
		files[i], err = describeFile(path)
		if err != nil {
			return nil, err
		}
	}
	return files, stored.Sync(dir)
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
	if badgerfile.IsValueLog(info.name) {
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
		if badgerfile.IsValueLog(want.name) {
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
