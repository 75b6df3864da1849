package volume

import (
	"errors"

	"github.com/dgraph-io/badger/v4"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// recoverVolume fills in a volume that has no usable seal record, from its keys alone, which is quick
// whatever its size. whole says that the index covers the bytes that the roster saw synced; suspect,
// that the value logs are too short for it.
func (s *Store) recoverVolume(v *volume, synced int64) (whole, suspect bool, err error) {
	synced, valueLogBytes, err := badgerfile.Recovery{
		Dir:         v.dir,
		Logger:      v.logger,
		Synced:      synced,
		RaiseSynced: func(logged int64) error { return raiseRoster(v.rosterPath(), logged) },
		MakeRoom:    s.space.makeRoom,
		WriteFile:   writeFile,
	}.Run()
	if err != nil {
		return false, false, err
	}
	db, err := badgerfile.Open(v.dir, true, v.logger)
	if err != nil {
		return false, false, err
	}

	// Badger ends an iteration quietly at a bad block, so the keys are counted.
	var unseen, pointedAt int64
	for _, table := range db.Tables() {
		unseen += int64(table.KeyCount)
	}
	err = db.Iterate(nil, func(it *badger.Iterator) {
		for it.Rewind(); it.Valid(); it.Next() {
			if k, ok := parseKey(it.Item().Key()); ok {
				v.recordPack(k, it.Item().ValueSize())
				unseen--
				pointedAt += it.Item().EstimatedSize()
			}
		}
	})
	whole = unseen == 0 && pointedAt >= synced
	if err = errors.Join(err, db.Close()); err == nil {
		v.files, err = describeFiles(v.dir)
	}
	if err != nil {
		clear(v.extents)
		v.bytes, v.live = 0, 0
		return false, false, err
	}
	return whole, pointedAt > valueLogBytes, nil
}

// resumeRecovery recovers a volume that there was no room to recover at start-up.
func (s *Store) resumeRecovery(old *volume) error {
	if s.space.full.Load() {
		return nil
	}
	old.postponed = false
	f, err := readRecords(s.newVolume(old.id))
	if err = errors.Join(err, f.rosterErr); err != nil {
		return err
	}
	s.restore(f) // any damage is found when it is read
	s.mu.Lock()
	defer s.mu.Unlock()
	for ledger := range f.volume.extents {
		if old.extents[ledger] == nil {
			f.volume.forget(ledger) // dropped meanwhile
		}
	}
	for _, ext := range old.extents {
		s.detach(ext)
	}
	s.attach(f.volume)
	return nil
}
