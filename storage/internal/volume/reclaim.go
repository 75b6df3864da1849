package volume

import (
	"errors"
	"maps"
	"os"
	"slices"
)

// copyable reports whether copying a sealed volume gains anything. One with nothing but damage is
// kept as it is until its ledgers are dropped or rewritten: it may be the only copy. Store.mu is held.
func (v *volume) copyable() bool {
	for _, ext := range v.extents {
		if ext.bytes > 0 && (len(ext.damaged) == 0 || len(ext.intact()) > 0) {
			return true
		}
	}
	return false
}

// copyForward replaces sealed volumes with one that holds what is alive in them, ledger by ledger.
// They are let go only when it is sealed and listed, so a crash leaves at worst two copies.
func (s *Store) copyForward(sources []*volume) error {
	extents := map[int64][]*ledgerExtent{}
	var live int64
	s.mu.RLock()
	for _, v := range sources {
		live += v.live
		for ledger, ext := range v.extents {
			extents[ledger] = append(extents[ledger], ext)
		}
	}
	s.mu.RUnlock()
	if s.space.measure()+s.space.ballastSize < live+2*slack {
		return s.space.errFull() // giving up the ballast would not help
	}
	if err := s.space.makeRoom(live + slack); err != nil {
		return err
	}

	w, err := s.newWriter()
	if err != nil {
		return err
	}
	w.tentative = true
	c := copier{store: s, writer: w}
	for _, ledger := range slices.Sorted(maps.Keys(extents)) {
		if err = c.copyLedger(extents[ledger]); err != nil {
			break
		}
	}
	if err == nil {
		err = c.flush()
	}
	if err == nil {
		err = s.seal(w.volume)
	}
	if err != nil {
		return errors.Join(err, s.remove(w.volume))
	}

	s.replace(extents, w.volume)
	var failures []error
	for _, v := range sources {
		if s.isDead(v) {
			failures = append(failures, s.remove(v))
		} else {
			failures = append(failures, s.deleteDataKeepRecords(v))
		}
	}
	return errors.Join(failures...)
}

// replace puts the target in the place of the extents that it was copied from. What is left of
// them is the record of what they lost.
func (s *Store) replace(extents map[int64][]*ledgerExtent, target *volume) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ledger, sources := range extents {
		if sources[0].volume.extents[ledger] != sources[0] {
			target.forget(ledger) // dropped meanwhile
		}
	}
	s.attach(target)
	for ledger, sources := range extents {
		for _, ext := range sources {
			if ext.volume.extents[ledger] != ext {
				continue
			}
			ext.volume.live -= ext.bytes
			ext.written, ext.bytes = slices.Clone(ext.damaged), 0
			if len(ext.damaged) == 0 && !ext.unsure {
				s.detach(ext)
			}
		}
	}
}

// copier writes to a volume that nobody else knows of yet.
type copier struct {
	store  *Store
	writer *writer
	group  commitGroup
}

func (c *copier) copyLedger(extents []*ledgerExtent) error {
	var confirmed Point
	for _, ext := range extents {
		confirmed = confirmed.max(ext.confirmed) // a sealed extent's does not change
	}
	var copied ranges
	for _, ext := range extents {
		err := c.store.walk(ext, copied, func(b Batch) error {
			copied = copied.add(Range{b.First, b.First + int64(len(b.Entries))})
			b.Confirmed = confirmed
			return c.add(b)
		})
		if err != nil {
			return err
		}
	}
	if len(copied) == 0 {
		return c.add(Batch{Ledger: extents[0].ledger, Confirmed: confirmed})
	}
	return nil
}

func (c *copier) add(b Batch) error {
	for rest, whole := c.group.add(b); !whole; rest, whole = c.group.add(rest) {
		if err := c.flush(); err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) flush() error {
	g, s := &c.group, c.store
	if len(g.packs) == 0 {
		return nil
	}
	defer g.reset()
	if s.closed.Load() {
		return ErrClosed
	}
	if err := s.space.makeRoom(int64(g.bytes) + c.writer.indexBytes); err != nil {
		return err
	}
	if err := c.writer.commit(g); errors.Is(err, ErrFull) {
		return err
	} else if err != nil {
		return s.fail(err)
	}
	for i := range g.packs {
		c.writer.volume.recordPack(g.packs[i].packKey, int64(g.packs[i].size))
	}
	s.metrics.copiedBytes.Add(float64(g.bytes))
	return nil
}

// remove deletes a volume that holds nothing needed. It is unlisted first, or it would be missed.
func (s *Store) remove(v *volume) error {
	_ = s.space.makeRoom(0) // the write tells whether that was enough
	if err := s.inventory.unlist(v.id); err != nil {
		return errors.Join(err, s.deleteDataKeepRecords(v))
	}
	return s.discard(v)
}

// discard deletes a volume that is not listed.
func (s *Store) discard(v *volume) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	s.mu.Lock()
	v.state = removed
	delete(s.volumes, v.id)
	s.mu.Unlock()
	s.closeSealed(v)
	var err error
	if w := v.writer; w != nil {
		// Closing writes a table. Without room for it, a leak is better than a SIGBUS.
		if s.space.makeRoom(w.indexBytes) == nil {
			err = w.close()
		}
	}
	v.db, v.writer, v.files, v.closed = nil, nil, nil, false
	return errors.Join(err, v.removeFiles())
}

// deleteDataKeepRecords deletes a volume's folder and keeps its records, which say what it lost.
func (s *Store) deleteDataKeepRecords(v *volume) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	s.closeSealed(v)
	v.files = nil
	s.mu.Lock()
	v.bytes = 0
	s.mu.Unlock()
	// The folder goes even if the record cannot be written, which may be for lack of space. An
	// outdated record then only claims entries that are dropped or intact elsewhere.
	return errors.Join(s.saveLocked(v), os.RemoveAll(v.dir))
}
