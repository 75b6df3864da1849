package volume

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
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
	records, _, err := s.readFolder()
	if err != nil {
		return nil, nil, err
	}
	for _, f := range records {
		if f.sealErr != nil {
			_, listed := s.inventory.ceilings[f.volume.id]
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
	if s.closing.Err() != nil {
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
		todo = todo.without(ranges{{0, todo[0].First + int64(len(entries))}})
	}
	return nil
}

const (
	// salvageInterval spaces the searches that reads start, and those that fail. Each reads all of a volume.
	salvageInterval = time.Minute
	// maxHeaders bounds those that are kept of one extent.
	maxHeaders = 4096
)

// salvageState is what has been done about a volume's damaged packs. Store.salvageMu guards it.
type salvageState struct {
	salvagedAt time.Time
	salvageErr error
	// searched is the damage that was known before the last search that ended well, by ledger.
	searched map[int64]ranges
}

// DamageReport is all that a store can say of a ledger that may have lost entries.
type DamageReport struct {
	Account
	// Unsure says that entries may have been lost beyond those known to be damaged.
	Unsure bool
	// Headers has, for some damaged entries, the part before their own checksum, which is proved sound.
	Headers map[int64][]byte
	// Pending says why entries that cannot be read now may be readable later.
	Pending string
}

// DamageReport first salvages what it can, of damage that no search has seen to yet.
func (s *Store) DamageReport(ledger int64) DamageReport {
	var f DamageReport
	s.mu.RLock()
	var damaged []*volume
	for _, ext := range s.ledgers[ledger] {
		if len(ext.damaged) > 0 && len(ext.damaged.without(s.intact(ledger))) > 0 {
			damaged = append(damaged, ext.volume)
		}
	}
	s.mu.RUnlock()
	for _, v := range damaged {
		if err := s.salvage(v, false); err != nil {
			f.Pending = fmt.Sprintf("its sound entries have yet to be salvaged: %v", err)
		}
	}

	f.Account, f.Headers = s.Account(ledger), map[int64][]byte{}
	s.mu.RLock()
	f.Unsure = s.doubted(ledger)
	var unopened []string
	for _, v := range s.volumes {
		ext := v.extents[ledger]
		if v.state == unrecovered && ext != nil || v.state == unidentified && s.doubted(ledger) {
			unopened = append(unopened, v.dir)
		}
		if ext != nil {
			f.Unsure = f.Unsure || ext.unsure
			maps.Copy(f.Headers, ext.headers)
		}
	}
	s.mu.RUnlock()
	if i := slices.IndexFunc(unopened, exists); i >= 0 {
		f.Pending = fmt.Sprintf("its volume %s cannot be opened", unopened[i])
	}
	return f
}

// Suspects returns the ledgers that the store has lost entries of, or may have. So may any up to doubted.
func (s *Store) Suspects() (ledgers []int64, doubted int64) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for ledger, extents := range s.ledgers {
		if slices.ContainsFunc(extents, func(ext *ledgerExtent) bool {
			return ext.unsure || len(ext.damaged) > 0 && len(ext.damaged.without(s.intact(ledger))) > 0
		}) {
			ledgers = append(ledgers, ledger)
		}
	}
	return ledgers, s.inventory.doubted.Load()
}

// salvage writes again the sound entries of a volume's damaged packs, and of those that a damaged index hides.
// Badger returns nothing of either, so they are looked for in its value logs. Fresh says that a read has just met damage.
func (s *Store) salvage(v *volume, fresh bool) error {
	if s.checksumAt == nil {
		return nil
	}
	s.salvageMu.Lock()
	defer s.salvageMu.Unlock()
	if time.Since(v.salvagedAt) < salvageInterval && (fresh || v.salvageErr != nil) {
		return v.salvageErr
	}
	known, news := map[int64]ranges{}, fresh
	s.mu.RLock()
	for ledger, ext := range v.extents {
		if len(ext.damaged) > 0 {
			known[ledger], news = slices.Clone(ext.damaged), news || len(ext.damaged.without(v.searched[ledger])) > 0
		}
	}
	s.mu.RUnlock()
	if !news {
		return nil
	}
	w := salvager{store: s, volume: v}
	err := badgerfile.EachRecord(v.dir, w.take)
	v.salvageErr = cmp.Or(w.await(), err)
	v.salvagedAt = time.Now()
	if v.salvageErr == nil {
		v.searched = known
	}
	return v.salvageErr
}

// salvager is one search of a volume.
type salvager struct {
	store  *Store
	volume *volume
	// writes are under way, with about so many bytes.
	writes []chan error
	bytes  int
}

// lacks reports whether a sound pack holds entries that cannot be read, as when the index is damaged.
func (w *salvager) lacks(value []byte) bool {
	if len(value) < packHeaderSize {
		return false
	}
	k, _ := parseKey(keyOf(value))
	w.store.mu.RLock()
	defer w.store.mu.RUnlock()
	ext := w.volume.extents[k.ledger]
	return ext != nil && ext.damaged.overlaps(k.Range)
}

// take only borrows the value.
func (w *salvager) take(value []byte, sound bool) error {
	if sound && !w.lacks(value) {
		return nil
	}
	s, v := w.store, w.volume
	k, entries, broken, ok := verifyPackEntries(bytes.Clone(value), s.checksumAt)
	if !ok {
		return nil
	}
	wanted := ranges{k.Range}
	s.mu.Lock()
	own := v.extents[k.ledger]
	if own == nil || len(wanted.without(own.written)) > 0 {
		s.mu.Unlock()
		return nil // dropped, or never acknowledged
	}
	for entry, header := range broken {
		if own.headers == nil {
			own.headers = map[int64][]byte{}
		}
		if len(own.headers) < maxHeaders {
			own.headers[entry] = bytes.Clone(header)
		}
		wanted = wanted.without(ranges{{entry, entry + 1}})
	}
	for _, ext := range s.ledgers[k.ledger] {
		if ext != own {
			wanted = wanted.without(ext.intact())
		}
	}
	s.mu.Unlock()

	for _, r := range wanted {
		batch := Batch{Ledger: k.ledger, First: r.First, Entries: entries[r.First-k.First : r.End-k.First], Confirmed: k.confirmed, Urgent: !sound}
		done := make(chan error, 1)
		s.Append(batch, func(err error) { done <- err })
		w.writes, w.bytes = append(w.writes, done), w.bytes+len(value)
	}
	if w.bytes < maxCommitBytes {
		return nil
	}
	return w.await()
}

// await returns once all that was salvaged is durable.
func (w *salvager) await() (failure error) {
	for _, done := range w.writes {
		select {
		case err := <-done:
			failure = cmp.Or(failure, err)
		case <-w.store.closing.Done():
			return ErrClosed
		}
	}
	w.writes, w.bytes = nil, 0
	return failure
}

// verifyPackEntries reports whether all the damage to a pack lies under checksums that its entries have of their own.
// If so, broken has the header of each entry that fails its own, and the other entries are sound.
//
// A CRC is linear. The difference between what an entry's checksum is and what it should be is also what its
// damage has done to the pack's checksum at that point. With that taken out, the pack's checksum covers the rest.
func verifyPackEntries(value []byte, checksumAt func(entry []byte) int) (k packKey, entries [][]byte, broken map[int64][]byte, ok bool) {
	if len(value) < packHeaderSize || value[0] != formatVersion {
		return k, nil, nil, false
	}
	k, _ = parseKey(keyOf(value))
	dataAt := packHeaderSize + lengthSize*int(k.End-k.First)
	if dataAt > len(value) || k.First < 0 {
		return k, nil, nil, false
	}
	sum, rest := crc32.Checksum(value[5:dataAt], castagnoli), value[dataAt:]
	// The damage may instead be to the entries' checksums themselves, and resealed is the pack's with those made anew.
	resealed, repairs := sum, map[int64][]byte{}
	broken = map[int64][]byte{}
	for id := k.First; id < k.End; id++ {
		size := int64(binary.BigEndian.Uint32(value[packHeaderSize+lengthSize*int(id-k.First):]))
		if size > int64(len(rest)) {
			return k, nil, nil, false
		}
		entry := rest[:size]
		entries, rest, sum = append(entries, entry), rest[size:], crc32.Update(sum, castagnoli, entry)
		if at := checksumAt(entry); at >= 0 && at+checksumSize <= len(entry) {
			actual := crc32.Checksum(entry[at+checksumSize:], castagnoli)
			if difference := actual ^ binary.BigEndian.Uint32(entry[at:]); difference != 0 {
				sum, broken[id], entry = sum^difference, entry[:at], bytes.Clone(entry)
				binary.BigEndian.PutUint32(entry[at:], actual)
				repairs[id] = entry
			}
		}
		resealed = crc32.Update(resealed, castagnoli, entry)
	}
	stored := binary.BigEndian.Uint32(value[1:])
	if len(rest) == 0 && resealed == stored {
		for id, entry := range repairs {
			entries[id-k.First] = entry
		}
		return k, entries, nil, true
	}
	return k, entries, broken, len(rest) == 0 && sum == stored
}
