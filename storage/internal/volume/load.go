package volume

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/dgraph-io/badger/v4"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// volumeRecords is what the records say of a volume at start-up.
type volumeRecords struct {
	volume  *volume
	sealErr error

	ledgers   []int64
	logged    int64
	rosterErr error
}

// load rebuilds the store's picture of its volumes. It reads every record before it changes any
// file, so that a store written by a newer binary is left as it was.
func (s *Store) load(newest int64) error {
	records, temporaries, err := s.readFolder()
	if err != nil {
		return err
	}
	inv := s.inventory
	for _, path := range temporaries {
		if err := os.Remove(path); err != nil {
			return err
		}
	}

	var kept, suspects []*volume
	doubted, ceilings := inv.doubted.Load(), map[int64]int64{}
	for _, f := range records {
		v := f.volume
		s.lastID.Store(v.id)
		ceiling, listed := inv.ceilings[v.id]
		if !listed && inv.unreadable == nil && f.sealErr != nil && f.logged == 0 {
			// The crash came before its first commit, while it was being copied to, or during its removal.
			if err := v.removeFiles(); err != nil {
				return err
			}
			continue
		}
		if s.restore(f) {
			suspects = append(suspects, v)
		}
		if !listed {
			ceiling = -1
		}
		if f.sealErr != nil && f.rosterErr != nil {
			doubted = max(doubted, ceiling, v.highestLedger())
			v.logger.Error("the volume's records are lost, so it may have held more than is found",
				"seal", f.sealErr, "roster", f.rosterErr, "doubtful_up_to_ledger", doubted)
		} else if v.state == sealed {
			ceiling = -1
		}
		ceilings[v.id] = max(ceiling, v.highestLedger())
		kept = append(kept, v)
	}
	if inv.unreadable != nil && len(records) > 0 {
		doubted = everyLedger
		s.logger.Error("the inventory is lost, so a missing volume would go unnoticed; every ledger so far is doubtful",
			"error", inv.unreadable)
	}

	doubted = min(doubted, newest)

	// The doubt goes to disk before any seal record does, which would hide the reason for it.
	required := inv.unreadable != nil || doubted != inv.doubted.Load()
	if required || !maps.Equal(ceilings, inv.ceilings) {
		_ = s.space.makeRoom(0) // the write tells whether that was enough
		if err := inv.replace(doubted, ceilings); err != nil && required {
			return err
		}
		inv.ceilings = ceilings // if not written now, then with the next change
	}
	for _, v := range kept {
		s.attach(v)
	}
	for _, v := range suspects {
		s.assessDamage(v)
	}
	for _, v := range s.volumesIn(sealed) {
		if err := s.save(v); err != nil {
			v.logger.Warn("cannot write the seal record yet", "error", err)
		}
	}
	return nil
}

// isIncompatible tells a record that is in order but not ours to read from one that is damaged.
func isIncompatible(err error) bool {
	return errors.Is(err, errNewerFormat) || errors.Is(err, os.ErrPermission)
}

// readFolder reads the inventory, and in order the records of every volume that is listed or has left a file.
func (s *Store) readFolder() (records []volumeRecords, temporaries []string, err error) {
	s.inventory = &inventory{path: filepath.Join(s.dir, inventoryName), ceilings: map[int64]int64{}}
	s.inventory.unreadable = s.inventory.read()
	if isIncompatible(s.inventory.unreadable) {
		return nil, nil, s.inventory.unreadable
	}
	entries, err := os.ReadDir(s.dir)
	if err != nil {
		return nil, nil, err
	}
	ids := slices.Collect(maps.Keys(s.inventory.ceilings))
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasSuffix(name, tempSuffix) {
			temporaries = append(temporaries, filepath.Join(s.dir, name))
		}
		name = strings.TrimSuffix(strings.TrimSuffix(name, sealSuffix), rosterSuffix)
		if id, err := strconv.ParseUint(name, 10, 62); err == nil && len(name) >= 8 {
			ids = append(ids, int64(id))
		}
	}
	slices.Sort(ids)
	for _, id := range slices.Compact(ids) {
		f, err := readRecords(s.newVolume(id))
		if err != nil {
			return nil, nil, err
		}
		records = append(records, f)
	}
	return records, temporaries, nil
}

func readRecords(v *volume) (volumeRecords, error) {
	f := volumeRecords{volume: v, sealErr: v.readSeal()}
	if f.sealErr == nil || isIncompatible(f.sealErr) {
		return f, f.sealErr
	}
	f.ledgers, f.logged, f.rosterErr = readRoster(v.rosterPath())
	if isIncompatible(f.rosterErr) {
		return f, f.rosterErr
	}
	return f, nil
}

// restore settles the state of a volume that is not attached yet. It reports whether the volume's
// files are plainly not what they were.
func (s *Store) restore(f volumeRecords) (suspect bool) {
	v := f.volume
	if f.sealErr == nil {
		if len(v.files) == 0 {
			_ = os.RemoveAll(v.dir) // left by a crash; removing the volume tries again
		}
		return !sizesMatch(v.dir, v.files)
	}
	if !errors.Is(f.sealErr, os.ErrNotExist) {
		v.logger.Warn("rebuilding the volume's seal record", "error", f.sealErr)
	}
	whole, suspect, err := s.recoverVolume(v, f.logged)
	switch {
	case err == nil:
		v.state = sealed
		v.unsaved.Store(true)
	case f.rosterErr != nil && exists(v.dir):
		v.state = unidentified
	default:
		v.state = unrecovered
	}
	if err != nil {
		v.postponed = errors.Is(err, ErrFull) && f.rosterErr == nil
		v.logger.Error("cannot open the volume; its ledgers are doubtful", "error", err)
	} else if !whole {
		v.logger.Error("the volume has lost acknowledged commits; its ledgers are doubtful")
	}
	if !whole {
		for _, ledger := range f.ledgers {
			ext, _ := v.extentOf(ledger)
			ext.unsure = true
		}
	}
	return suspect
}

// assessDamage finds out at once what a missing or shortened file has cost, and accepts the value logs
// as they are now, so that the next start is quick again.
func (s *Store) assessDamage(v *volume) {
	if err := s.inspect(v, func(Batch) error { return nil }); err != nil {
		v.logger.Warn("cannot assess the damage to the volume", "error", err)
		return
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.files = slices.DeleteFunc(v.files, func(f fileInfo) bool { return badgerfile.IsValueLog(f.name) && !sizesMatch(v.dir, []fileInfo{f}) })
	v.unsaved.Store(true)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, os.ErrNotExist)
}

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
