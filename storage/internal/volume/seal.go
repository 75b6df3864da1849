package volume

import (
	"errors"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/stored"
)

// A seal record says what a finished volume holds, so that the store starts without opening it.
//
//	bytes | number of files   | for each: name, size, CRC32C
//	      | number of ledgers | for each: id, bytes, confirmed entries, confirmed bytes, unsure (0 or 1),
//	                                      ranges written, ranges damaged
func (v *volume) encodeSeal() []byte {
	var e encoder
	e.put(v.bytes, int64(len(v.files)))
	for _, f := range v.files {
		e.text(f.name)
		e.put(f.size, int64(f.checksum))
	}
	e.put(int64(len(v.extents)))
	for _, ledger := range slices.Sorted(maps.Keys(v.extents)) {
		ext := v.extents[ledger]
		var unsure int64
		if ext.unsure {
			unsure = 1
		}
		e.put(ledger, ext.bytes, ext.confirmed.Entries, ext.confirmed.Bytes, unsure)
		e.ranges(ext.written)
		e.ranges(ext.damaged)
	}
	return e
}

// readSeal loads the volume from its seal record, or leaves it as it was.
func (v *volume) readSeal() error {
	body, _, err := readFrame(v.sealPath(), kindSeal)
	if err != nil {
		return err
	}
	d := decoder{Fields: stored.Read(body)}
	bytes, files := d.Int(), make([]fileInfo, d.Count())
	for i := range files {
		files[i] = fileInfo{name: d.Text(), size: d.Int(), checksum: uint32(d.Int())}
	}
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
	v.state, v.unsaved = sealed, true
	s.mu.Unlock()
	return errors.Join(err, s.saveLocked(v))
}

// save brings a sealed volume's record up to date.
func (s *Store) save(v *volume) error {
	s.mu.RLock()
	unsaved := v.unsaved
	s.mu.RUnlock()
	if !unsaved {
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
	v.unsaved = false
	s.mu.Unlock()
	err := writeRecord(v.sealPath(), frame(nil, kindSeal, body))
	if err != nil {
		s.mu.Lock()
		v.unsaved = true
		s.mu.Unlock()
	}
	return err
}
