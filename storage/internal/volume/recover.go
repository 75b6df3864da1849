package volume

import (
	"bytes"
	"errors"
	"path/filepath"

	"github.com/dgraph-io/badger/v4"
)

// decoyValueLog is above the number of any real value log.
const decoyValueLog = 900_000

// recoverVolume fills in a volume that has no usable seal record, from its keys alone, which is quick
// whatever its size. whole says that the index covers the bytes that the roster saw synced; suspect,
// that the value logs are too short for it.
func (s *Store) recoverVolume(v *volume, synced int64) (whole, suspect bool, err error) {
	if err := removeNeedless(v.dir); err != nil {
		return false, false, err
	}
	valueLogs, err := mendLogs(v.dir, valueLogSuffix)
	if err != nil {
		return false, false, err
	}
	var valueLogBytes int64
	for _, path := range valueLogs {
		size, err := trimLog(path)
		if err != nil {
			return false, false, err
		}
		valueLogBytes += size
	}
	if synced, err = s.replayWAL(v, synced); err != nil {
		return false, false, err
	}
	tables, err := filesWithSuffix(v.dir, tableSuffix)
	if err != nil {
		return false, false, err
	}
	if err := verifyTables(tables); err != nil {
		return false, false, err
	}
	db, err := openDatabase(v.dir, true, v.logger)
	if err != nil {
		return false, false, err
	}

	// Badger ends an iteration quietly at a bad block, so the keys are counted.
	var unseen, pointedAt int64
	for _, table := range db.Tables() {
		unseen += int64(table.KeyCount)
	}
	err = db.iterate(nil, func(it *badger.Iterator) {
		for it.Rewind(); it.Valid(); it.Next() {
			if k, ok := parseKey(it.Item().Key()); ok {
				v.recordPack(k, it.Item().ValueSize())
				unseen--
				pointedAt += it.Item().EstimatedSize()
			}
		}
	})
	whole = unseen == 0 && pointedAt >= synced
	if err = errors.Join(err, db.close()); err == nil {
		v.files, err = describeFiles(v.dir)
	}
	if err != nil {
		clear(v.extents)
		v.bytes, v.live = 0, 0
		return false, false, err
	}
	return whole, pointedAt > valueLogBytes, nil
}

// replayWAL turns what a crash left in the logs into a table. This is the only time that Badger
// opens written data for writing. It returns the bytes that are known to have been synced.
func (s *Store) replayWAL(v *volume, synced int64) (int64, error) {
	wals, err := mendLogs(v.dir, walSuffix)
	if err != nil {
		return synced, err
	}
	tables, err := filesWithSuffix(v.dir, tableSuffix)
	if err != nil || len(wals) == 0 && len(tables) > 0 {
		return synced, err
	}
	// A volume's first log holds all of its index, so Badger can make the other files anew, whatever
	// state they are in. Once that log is gone, they are all there is.
	var stale []string
	if len(tables) == 0 || wals[0] == firstWALPath(v.dir) {
		stale = append(tables, filepath.Join(v.dir, badger.ManifestFilename))
	} else if err := verifyTables(tables); err != nil {
		return synced, err
	}
	if len(wals) == 0 || len(wals) == 1 && wals[0] == firstWALPath(v.dir) {
		if synced, err = mendIndex(v, synced, s.space.makeRoom); err != nil {
			return synced, err
		}
		wals = []string{firstWALPath(v.dir)}
	}
	var walBytes int64
	for _, path := range wals {
		size, err := trimLog(path)
		if err != nil {
			return synced, err
		}
		walBytes += size
	}
	if err := s.space.makeRoom(walBytes); err != nil {
		return synced, err
	}
	// Badger scans the newest value log and truncates it at the first bad checksum, with all the
	// intact entries behind. It is given an empty one to scan instead.
	decoys := []string{valueLogPath(v.dir, decoyValueLog), valueLogPath(v.dir, decoyValueLog+1)}
	if err := removeAll(append(stale, decoys...)...); err != nil {
		return synced, err
	}
	if err := writeFile(decoys[0], bytes.NewReader(make([]byte, logHeaderSize))); err != nil {
		return synced, err
	}
	db, err := openDatabase(v.dir, false, v.logger)
	if err != nil {
		return synced, err
	}
	if err := db.close(); err != nil {
		return synced, err
	}
	return synced, errors.Join(removeAll(decoys...), removeNeedless(v.dir))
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
	for _, sh := range old.extents {
		s.detach(sh)
	}
	s.attach(f.volume)
	return nil
}
