package volume

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dgraph-io/badger/v4"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// maxOpenVolumes bounds the sealed volumes that are open without being read just then.
const maxOpenVolumes = 16

// Read returns consecutive entries from first, up to end and up to maxBytes. It may return fewer,
// but never none. The entries are the caller's to keep.
//
// The error is ErrAbsent only if the store is certain that it does not hold first, and ErrDamaged otherwise.
func (s *Store) Read(ledger, first, end int64, maxBytes int) ([][]byte, error) {
	if first < 0 || end <= first {
		return nil, fmt.Errorf("ledger %d: entries %d up to %d are no range", ledger, first, end)
	}
	var tried []*ledgerExtent
	cause := errors.New("no intact copy is left")
	for {
		if s.closing.Err() != nil {
			return nil, ErrClosed
		}
		ext, absent := s.locate(ledger, first, tried)
		if absent {
			return nil, fmt.Errorf("ledger %d, entry %d: %w", ledger, first, ErrAbsent)
		}
		if ext == nil {
			return nil, fmt.Errorf("ledger %d, entry %d: %w: %w", ledger, first, ErrDamaged, cause)
		}
		entries, err := s.readExtent(ext, first, end, maxBytes)
		if len(entries) > 0 {
			s.reading.count(entries)
			return entries, nil
		}
		if err != nil {
			tried, cause = append(tried, ext), err
		}
	}
}

// readActivity tells whether the store has readers that the page cache is worth keeping for. The odd read, as of a
// topic that is loaded or deleted, does not count.
type readActivity struct {
	bytes atomic.Int64 // read since last
	last  atomic.Int64 // when they reached a commit's worth, in Unix nanoseconds
}

func (a *readActivity) count(entries [][]byte) {
	size := 0
	for _, entry := range entries {
		size += len(entry)
	}
	if a.bytes.Add(int64(size)) >= maxCommitBytes {
		a.bytes.Store(0)
		a.last.Store(time.Now().UnixNano())
	}
}

func (a *readActivity) idle(now time.Time) bool {
	return now.UnixNano()-a.last.Load() > int64(idleAfter)
}

// locate finds the newest extent, other than those tried, that should have the entry.
func (s *Store) locate(ledger, entry int64, tried []*ledgerExtent) (found *ledgerExtent, absent bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	absent = true
	for _, ext := range slices.Backward(s.ledgers[ledger]) {
		if _, ok := ext.intactFrom(entry); ok && !slices.Contains(tried, ext) {
			return ext, false
		}
		if _, written := ext.written.find(entry); written || ext.unsure {
			absent = false
		}
	}
	return nil, absent && !s.doubted(ledger)
}

// readExtent reads from one volume and records any damage that it meets. With neither entries nor
// an error, what is known of the extent has changed and the caller should look again.
func (s *Store) readExtent(ext *ledgerExtent, first, end int64, maxBytes int) ([][]byte, error) {
	v := ext.volume
	s.mu.RLock()
	intactEnd, ok := ext.intactFrom(first)
	rewrites, dense := ext.rewrites, ext.bytes >= v.bytes/4
	s.mu.RUnlock()
	if !ok {
		return nil, nil
	}
	db, err := s.acquire(v)
	if err != nil {
		return nil, err
	}
	r := readBuffer{next: first, end: min(end, intactEnd), room: maxBytes}
	unreadable := readPacks(db, v.logger, ext.ledger, dense, &r)
	v.mu.RUnlock()
	if unreadable == (Range{}) {
		return r.entries, nil
	}

	// Before the damage is known, so that nobody takes the pack's sound entries for lost.
	if err := s.salvage(v, true); err != nil {
		v.logger.Warn("cannot salvage the sound entries of damaged packs yet", "error", err)
	}
	unreadable.End = min(unreadable.End, intactEnd)
	s.mu.Lock()
	known := len(ext.damaged) > 0
	if ext.rewrites == rewrites {
		ext.damaged = ext.damaged.add(unreadable)
		v.unsaved.Store(true)
	}
	s.mu.Unlock()
	s.metrics.damage.Inc()
	if !known {
		v.logger.Error("entries are damaged", "ledger", ext.ledger, "from", unreadable.First)
	}
	return r.entries, nil
}

// acquire opens a volume if need be. It returns with v.mu held for reading, unless it fails.
func (s *Store) acquire(v *volume) (*badgerfile.DB, error) {
	v.lastRead.Store(time.Now().UnixNano())
	for {
		v.mu.RLock()
		if v.db != nil {
			return v.db, nil
		}
		v.mu.RUnlock()
		if err := s.openSealed(v); err != nil {
			return nil, err
		}
	}
}

// openSealed opens a sealed volume, always read-only: a writable open truncates at the first bad checksum.
func (s *Store) openSealed(v *volume) error {
	s.closeLeastRecentlyRead()
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case v.db != nil:
		return nil
	case s.closing.Err() != nil:
		return ErrClosed
	case len(v.files) == 0:
		return fmt.Errorf("%s cannot be opened", v.dir)
	}
	if err := s.verify(v); err != nil {
		return err
	}
	db, err := badgerfile.Open(v.dir, true, v.logger)
	if err != nil {
		return err
	}
	v.db = db
	s.mu.Lock()
	s.openVolumes[v] = struct{}{}
	s.mu.Unlock()
	return nil
}

// verify checks a sealed volume's index; without it no entry can be found. v.mu is held.
func (s *Store) verify(v *volume) error {
	err := verifyIndex(v.dir, v.files)
	if !errors.Is(err, ErrDamaged) {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	news := false
	for _, ext := range v.extents {
		news = news || len(ext.intact()) > 0
		ext.damaged = slices.Clone(ext.written)
	}
	if news {
		v.unsaved.Store(true)
		s.metrics.damage.Inc()
		v.logger.Error("the volume is damaged and none of its entries can be read", "error", err)
	}
	return err
}

// closeSealed closes a sealed volume until it is next read. v.mu is held.
func (s *Store) closeSealed(v *volume) {
	if v.db == nil || v.writer != nil {
		return
	}
	if err := v.db.Close(); err != nil {
		v.logger.Warn("cannot close the volume", "error", err)
	}
	v.db = nil
	s.mu.Lock()
	delete(s.openVolumes, v)
	s.mu.Unlock()
}

func (s *Store) closeLeastRecentlyRead() {
	s.mu.RLock()
	open := slices.Collect(maps.Keys(s.openVolumes))
	s.mu.RUnlock()
	if len(open) >= maxOpenVolumes {
		oldest := slices.MinFunc(open, func(a, b *volume) int { return cmp.Compare(a.lastRead.Load(), b.lastRead.Load()) })
		oldest.mu.Lock()
		defer oldest.mu.Unlock()
		s.closeSealed(oldest)
	}
}

// readPacks fills r from the packs of a ledger. Where it stops at an entry that no intact pack holds, it
// returns the entries from there that are certain to be no better off. A dense ledger has
// so much of the volume that what lies after its packs is worth reading ahead.
func readPacks(db *badgerfile.DB, logger *slog.Logger, ledger int64, dense bool, r *readBuffer) (unreadable Range) {
	key := seekKey(ledger, r.next)
	resume := int64(math.MaxInt64) // the lowest start of a pack that was passed over
	touched := 0
	err := db.Iterate(key[:8], func(it *badger.Iterator) {
		for it.Seek(key); it.Valid() && !r.done(); it.Next() {
			item := it.Item()
			k, ok := parseKey(item.Key())
			switch {
			case !ok || k.End <= r.next || k.First == k.End:
			case k.End-r.next > 2*maxPackEntries:
				return
			case k.First > r.next:
				resume = min(resume, k.First)
			default:
				// Badger gives an empty value and no error for one that it cannot read.
				_ = item.Value(func(value []byte) error {
					touched += len(value)
					if r.take(item.Key(), k, value) {
						resume = math.MaxInt64
					}
					return nil
				})
			}
		}
	})
	db.AdviseRead(touched, dense)
	if err != nil {
		logger.Warn("a read of a volume faulted", "error", err)
	}
	if r.done() {
		return Range{}
	}
	return Range{r.next, r.next + min(resume-r.next, maxPackEntries)}
}
