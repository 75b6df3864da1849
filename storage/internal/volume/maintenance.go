package volume

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const (
	maintenanceInterval = 500 * time.Millisecond

	// idleAfter is when an unwritten active volume is sealed and an unread sealed one is closed.
	idleAfter = 10 * time.Second
	// reclaimDelay is how long a mostly dead volume is left alone. Where consumers keep up, the rest of it
	// is about to die too.
	reclaimDelay = 4 * time.Second

	// So many small volumes are merged into one.
	mergeCount = 8
)

func (s *Store) maintenanceLoop(every time.Duration) {
	const retryAfter = 10 * time.Second
	for pause := every; tasks.Sleep(s.closing, pause); {
		// A lack of space is reported once, and may end at any moment.
		if err := s.maintain(time.Now()); err == nil || errors.Is(err, ErrFull) || errors.Is(err, ErrClosed) {
			pause = every
		} else {
			s.logger.Warn("cannot tidy the volumes", "error", err)
			pause = retryAfter
		}
	}
}

// maintain does one round of sealing, removing and copying.
func (s *Store) maintain(now time.Time) error {
	s.maintenanceMu.Lock()
	defer s.maintenanceMu.Unlock()
	s.watchSpace()

	var failures []error
	for _, v := range s.unsealed(now) {
		failures = append(failures, s.seal(v))
	}
	for _, v := range s.volumesIn(sealed, unrecovered) {
		switch {
		case s.isDead(v):
			failures = append(failures, s.remove(v))
		case v.postponed:
			failures = append(failures, s.resumeRecovery(v))
		default:
			failures = append(failures, s.save(v))
		}
	}
	if sources := s.worthCopying(now); len(sources) > 0 && s.failure() == nil {
		failures = append(failures, s.copyForward(sources))
	}
	s.closeIdle(now)
	return errors.Join(append(failures, s.space.keepBallast())...)
}

// checkpointLoop runs apart from maintenance, of which a round may take seconds.
func (s *Store) checkpointLoop(every time.Duration) {
	for failing := false; tasks.Sleep(s.closing, every); {
		err := s.checkpoint()
		if err != nil && !failing {
			s.logger.Warn("cannot sync the active volume's index", "error", err)
		}
		failing = err != nil
	}
}

// checkpoint syncs the active volume's index and roster. No receipt rests on them, but after a loss
// of power they tell damage from a torn end, and spare recovery the reading of the values.
func (s *Store) checkpoint() error {
	s.writeMu.Lock()
	w := s.active
	if w == nil || w.checkpointed == w.logged {
		s.writeMu.Unlock()
		return nil
	}
	w.checkpointed = w.logged
	s.writeMu.Unlock()

	v := w.volume
	v.mu.RLock()
	defer v.mu.RUnlock()
	if v.writer == nil {
		return nil // sealed meanwhile
	}
	return errors.Join(stored.Sync(badgerfile.WALPath(v.dir)), w.roster.file.Sync())
}

func (s *Store) watchSpace() {
	s.space.measure()
	full := s.space.full.Load()
	if full && !s.wasFull {
		s.logger.Warn("refusing writes until there is space", "error", s.space.errFull())
	} else if !full && s.wasFull {
		s.logger.Info("there is space for writes again")
	}
	s.wasFull = full
}

// unsealed retires the active volume if it is idle, wasteful or failed, and returns every volume that is
// neither active nor sealed.
func (s *Store) unsealed(now time.Time) []*volume {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if w := s.active; w != nil {
		s.mu.RLock()
		wasteful := s.wasteful(w.volume, now)
		s.mu.RUnlock()
		if wasteful || now.Sub(s.lastWrite) >= idleAfter || s.failure() != nil {
			w.volume.wastefulSince = time.Time{}
			s.active = nil
		}
	}
	return slices.DeleteFunc(s.volumesIn(writing), func(v *volume) bool {
		return s.active != nil && v == s.active.volume
	})
}

// wasteful reports whether a volume holds enough dead data to be worth the copying. s.mu is held.
func (s *Store) wasteful(v *volume, now time.Time) bool {
	dead := v.bytes - v.live
	pressing := s.space.low() && s.worthCopyingWhenLow(v)
	if pressing && s.space.full.Load() {
		return true
	}
	if !pressing && (dead < min(1<<20, s.volumeSize/16) || dead <= v.bytes/2) {
		v.wastefulSince = time.Time{}
		return false
	}
	if v.wastefulSince.IsZero() {
		v.wastefulSince = now
	}
	return now.Sub(v.wastefulSince) >= reclaimDelay
}

// isDead reports whether nothing in a volume is needed, not even the knowledge of a loss. It lets
// go of extents that are all damage and were written again elsewhere.
func (s *Store) isDead(v *volume) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ledger, ext := range v.extents {
		if len(ext.damaged) == 0 || ext.unsure || len(ext.intact()) > 0 || len(ext.damaged.without(s.intact(ledger))) > 0 {
			return false
		}
		s.detach(ext)
	}
	return true
}

// worthCopying picks the sealed volumes to copy into one: the wasteful ones, and small ones once
// there are many. Those with the least to copy come first, as far as they fit.
func (s *Store) worthCopying(now time.Time) []*volume {
	var picked, small []*volume
	var smallBytes int64
	volumes := s.volumesIn(sealed)
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, v := range volumes {
		switch {
		case !v.copyable():
		case s.wasteful(v, now):
			picked = append(picked, v)
		case v.live < s.volumeSize/32:
			small, smallBytes = append(small, v), smallBytes+v.live
		}
	}

	byLive := func(a, b *volume) int { return cmp.Compare(a.live, b.live) }
	slices.SortStableFunc(small, byLive)
	// One that outweighs all the others stays, so that a trickle does not copy it again and again.
	for len(small) >= mergeCount && small[len(small)-1].live > smallBytes/2 {
		smallBytes -= small[len(small)-1].live
		small = small[:len(small)-1]
	}
	if len(small) >= mergeCount {
		picked = append(picked, small...)
	}
	slices.SortStableFunc(picked, byLive)

	// Urgent writes go on meanwhile, so a full disk is worked off one volume at a time.
	limit := s.volumeSize
	if s.space.full.Load() {
		limit = min(limit, s.space.free.Load()/4)
	}
	for i, v := range picked {
		limit -= v.live
		if limit < 0 && i > 0 {
			return picked[:i]
		}
	}
	return picked
}

// closeIdle closes the volumes that nobody reads. When the last one goes, the memory that Badger
// used is handed back: an idle process does not collect garbage for minutes.
func (s *Store) closeIdle(now time.Time) {
	inUse := func(v *volume) bool { return now.Sub(time.Unix(0, v.lastRead.Load())) < idleAfter }
	s.mu.RLock()
	idle := slices.DeleteFunc(slices.Collect(maps.Keys(s.openVolumes)), inUse)
	busy := len(s.openVolumes) > len(idle)
	s.mu.RUnlock()
	for _, v := range idle {
		v.mu.Lock()
		s.closeSealed(v)
		v.mu.Unlock()
	}
	s.writeMu.Lock()
	busy = busy || now.Sub(s.lastWrite) < idleAfter
	if !busy {
		s.group = commitGroup{}
	}
	s.writeMu.Unlock()
	if s.wasBusy && !busy {
		runtime.GC() // pools let go only on the second collection
		debug.FreeOSMemory()
	}
	s.wasBusy = busy
}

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
	if s.closing.Err() != nil {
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
