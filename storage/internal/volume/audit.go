package volume

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// Account is what a store has of one ledger, as an operator is told.
type Account struct {
	// Intact and Damaged do not overlap. Damage is known only once a read has met it.
	Intact, Damaged []Range
	Confirmed       Point
}

// Account reads nothing.
func (s *Store) Account(ledger int64) Account {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var a Account
	var damaged ranges
	for _, ext := range s.ledgers[ledger] {
		a.Confirmed, damaged = a.Confirmed.max(ext.confirmed), damaged.add(ext.damaged...)
	}
	a.Intact = s.intact(ledger)
	a.Damaged = damaged.without(a.Intact)
	return a
}

// Check reads a ledger's entries from first on, so that damage to them becomes known. It returns where
// to go on if the deadline came first, and otherwise 0.
func (s *Store) Check(ledger, first int64, deadline time.Time) (resume int64, err error) {
	for todo := ranges(s.Contents(ledger).Ranges).without(ranges{{0, first}}); len(todo) > 0; {
		next := todo[0].First
		entries, err := s.Read(ledger, next, todo[0].End, walkBytes)
		done := ranges{{next, next + int64(len(entries))}}
		if err != nil {
			intact := ranges(s.Contents(ledger).Ranges)
			if _, still := intact.find(next); still {
				return 0, err // which is no verdict on the entry
			}
			done = todo.without(intact)
		}
		todo = todo.without(done)
		if len(todo) > 0 && time.Now().After(deadline) {
			return todo[0].First, nil
		}
	}
	return 0, nil
}

// InspectStopped accounts for every ledger in the folder of a store that is not open, and changes nothing there.
// Unreadable names the volumes that it had to leave out.
func InspectStopped(dir string) (accounts map[int64]Account, unreadable []string, err error) {
	s := &Store{dir: dir, logger: slog.New(slog.DiscardHandler), volumes: map[int64]*volume{}, ledgers: map[int64][]*ledgerExtent{}}
	s.inventory, err = readInventory(filepath.Join(dir, inventoryName))
	if isIncompatible(err) {
		return nil, nil, err
	}
	ids, _, err := s.listFolder()
	if err != nil {
		return nil, nil, err
	}
	for _, id := range ids {
		f, err := readRecords(s.newVolume(id))
		if err != nil {
			return nil, nil, err
		}
		if f.sealErr != nil {
			_, listed := s.inventory.ceilings[id]
			// A crash before a volume's first commit may leave files that never held anything.
			if whole, err := s.recoverCopy(f); (err != nil || !whole) && (listed || f.logged > 0) {
				unreadable = append(unreadable, f.volume.dir)
			}
		}
		s.attach(f.volume)
	}
	accounts = map[int64]Account{}
	for ledger := range s.ledgers {
		accounts[ledger] = s.Account(ledger)
	}
	return accounts, unreadable, nil
}

// recoverCopy recovers a copy of a volume that was never sealed, since recovery writes.
func (s *Store) recoverCopy(f volumeRecords) (whole bool, err error) {
	scratch, err := os.MkdirTemp("", "geminga-volume-")
	if err != nil {
		return false, err
	}
	v, original := f.volume, f.volume.dir
	defer func() { v.dir, err = original, errors.Join(err, os.RemoveAll(scratch)) }()
	paths, err := badgerfile.Files(original)
	if err != nil {
		return false, err
	}
	for _, path := range paths {
		if err := copySparse(path, filepath.Join(scratch, filepath.Base(path))); err != nil {
			return false, err
		}
	}
	probe := func() (free, total int64, err error) { return probeDisk(scratch) }
	s.space, err = newSpace(probe, minReserve, filepath.Join(scratch, ballastName))
	if err != nil {
		return false, err
	}
	v.dir = scratch
	whole, _, err = s.recoverVolume(v, f.logged)
	return whole, err
}

// copySparse leaves holes where a file is zeros, as most of a log that was being written is.
func copySparse(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	var size int64
	for block := make([]byte, 64<<10); err == nil; {
		var n int
		if n, err = source.Read(block); bytes.Count(block[:n], []byte{0}) < n {
			_, err = target.WriteAt(block[:n], size)
		}
		size += int64(n)
	}
	if errors.Is(err, io.EOF) {
		err = target.Truncate(size)
	}
	return errors.Join(err, target.Close())
}

const (
	scrubBytesPerSecond = 64 << 20
	walkBytes           = 1 << 20
)

// Scrub reads every live entry of the sealed volumes once, at 64 MiB a second. Damage that it finds
// is no error: it leaves Contents.Ranges, durably. An error means that the pass was not complete.
func (s *Store) Scrub(ctx context.Context) error {
	defer s.unchecked.Store(0)
	pace := func(b Batch) error {
		size, _ := b.check()
		select {
		case <-time.After(time.Duration(size) * time.Second / scrubBytesPerSecond):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-s.closing.Done():
			return ErrClosed
		}
	}
	var failures []error
	for _, v := range s.volumesIn(sealed) {
		err := s.inspect(v, pace)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		failures = append(failures, err)
	}
	if s.closed.Load() {
		return ErrClosed
	}
	return errors.Join(failures...)
}

// inspect reads all that a sealed volume should have, and saves what that taught.
func (s *Store) inspect(v *volume, visit func(Batch) error) error {
	v.mu.RLock()
	err := s.verify(v)
	v.mu.RUnlock()
	if err != nil && !errors.Is(err, ErrDamaged) {
		return err
	}
	s.mu.RLock()
	extents := slices.Collect(maps.Values(v.extents))
	s.mu.RUnlock()
	for _, ext := range extents {
		if err := s.walk(ext, nil, visit); err != nil {
			return err
		}
	}
	return s.save(v)
}

// walk visits the intact entries of a sealed extent, apart from those to skip. It passes over
// damage, which reading records, and stops early if the extent is dropped.
func (s *Store) walk(ext *ledgerExtent, skip ranges, visit func(Batch) error) error {
	s.mu.RLock()
	todo := ext.intact().without(skip)
	s.mu.RUnlock()
	for len(todo) > 0 {
		entries, err := s.readExtent(ext, todo[0].First, todo[0].End, walkBytes)
		s.mu.RLock()
		attached := ext.volume.extents[ext.ledger] == ext
		var gone ranges
		if len(entries) == 0 {
			gone = todo.without(ext.intact())
		}
		s.mu.RUnlock()
		switch {
		case !attached:
			return nil
		case len(gone) > 0:
			todo = todo.without(gone)
			continue
		case len(entries) == 0:
			return cmp.Or(err, ErrDamaged)
		}
		if err := visit(Batch{Ledger: ext.ledger, First: todo[0].First, Entries: entries}); err != nil {
			return err
		}
		todo[0].First += int64(len(entries))
		if todo[0].First == todo[0].End {
			todo = todo[1:]
		}
	}
	return nil
}
