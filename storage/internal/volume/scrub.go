package volume

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"
)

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
