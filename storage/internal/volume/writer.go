package volume

import (
	"errors"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const (
	maxCommitBytes = badgerfile.MaxCommitBytes // a larger entry goes alone
	maxCommitPacks = 4000
)

// commitGroup gathers entries into the packs of one commit. Its memory is reused.
type commitGroup struct {
	packs  []pack
	latest map[int64]int // each ledger's last pack
	bytes  int
	values []byte
}

// add takes as many of the batch's entries as the commit has room for, and returns the rest. A batch
// without entries makes a pack too, for the sake of its confirmed point.
func (g *commitGroup) add(b Batch) (rest Batch, whole bool) {
	for {
		size := 0
		if len(b.Entries) > 0 {
			size = lengthSize + len(b.Entries[0])
		}
		if len(g.packs) >= maxCommitPacks || len(g.packs) > 0 && g.bytes+size > maxCommitBytes {
			return b, false
		}
		p := g.packFor(b.Ledger, b.First, size)
		p.confirmed = p.confirmed.max(b.Confirmed)
		if len(b.Entries) > 0 {
			p.entries = append(p.entries, b.Entries[0])
			p.End++
			p.size += size
			g.bytes += size
			b.First, b.Entries = b.First+1, b.Entries[1:]
		}
		if len(b.Entries) == 0 {
			return b, true
		}
	}
}

func (g *commitGroup) packFor(ledger, entry int64, size int) *pack {
	if i, ok := g.latest[ledger]; ok {
		p := &g.packs[i]
		if p.End == entry && len(p.entries) < maxPackEntries && p.size+size <= maxPackBytes {
			return p
		}
	}
	if g.latest == nil {
		g.latest = map[int64]int{}
	}
	i := len(g.packs)
	g.latest[ledger] = i
	g.packs = slices.Grow(g.packs, 1)[:i+1]
	p := &g.packs[i]
	*p = pack{packKey{ledger: ledger, Range: Range{entry, entry}}, p.entries[:0], packHeaderSize}
	g.bytes += packHeaderSize
	return p
}

func (g *commitGroup) highestLedger() int64 {
	highest := int64(-1)
	for i := range g.packs {
		highest = max(highest, g.packs[i].ledger)
	}
	return highest
}

func (g *commitGroup) reset() {
	for i := range g.packs {
		clear(g.packs[i].entries)
	}
	clear(g.latest)
	g.packs, g.bytes = g.packs[:0], 0
	if cap(g.values) > 2*maxCommitBytes {
		g.values = nil
	}
}

// writer fills a new volume. One goroutine uses it at a time.
type writer struct {
	volume       *volume
	db           *badgerfile.DB
	roster       *roster
	valueLog     badgerfile.ValueLog
	index        badgerfile.WAL
	commits      uint64
	commitBase   uint64
	bytes        int64
	logged       int64 // in all value logs
	checkpointed int64 // the same, at the last checkpoint
	indexBytes   int64 // an upper estimate of the memtable, and of the table that sealing will write
	ceiling      int64 // as listed in the inventory
	// tentative says that nothing rests on the volume until it is sealed, so a crash may discard it.
	tentative bool

	keys map[packKey]struct{} // of the commit under way
}

// newWriter makes a volume that the store does not know of yet.
func (s *Store) newWriter() (*writer, error) {
	v := s.newVolume(s.lastID.Add(1))
	w := &writer{volume: v, ceiling: -1, keys: map[packKey]struct{}{}}
	var err error
	w.roster, err = createRoster(v.rosterPath())
	if err != nil {
		return nil, errors.Join(err, v.removeFiles())
	}
	w.db, err = badgerfile.Open(v.dir, false, v.logger)
	if err != nil {
		return nil, errors.Join(err, w.roster.file.Close(), v.removeFiles())
	}
	v.db, v.writer = w.db, w
	var indexErr, valueLogErr error
	w.index, indexErr = badgerfile.OpenWAL(v.dir)
	w.commitBase, err = badgerfile.CommitBase(v.dir)
	w.valueLog, valueLogErr = badgerfile.OpenValueLog(w.db)
	if err := errors.Join(err, indexErr, valueLogErr, stored.Sync(s.dir)); err != nil {
		return nil, errors.Join(err, s.discard(v))
	}
	return w, nil
}

// commit makes a group durable. After an error other than ErrFull the writer must not be used again.
func (w *writer) commit(g *commitGroup) error {
	number := w.commitBase + uint64(w.logged)
	txn := w.db.NewTransactionAt(number-1, true)
	defer txn.Discard()
	defer clear(w.keys)
	g.values = slices.Grow(g.values[:0], g.bytes)
	var logged int64
	for i := range g.packs {
		p := &g.packs[i]
		// Two recoverers may write the same pack at once, and Badger would log only one.
		if _, twice := w.keys[p.packKey]; twice {
			continue
		}
		w.keys[p.packKey] = struct{}{}
		w.roster.name(p.ledger)
		start := len(g.values)
		g.values = p.appendTo(g.values)
		value := g.values[start:]
		if err := txn.Set(keyOf(value), value); err != nil {
			return err
		}
		logged += badgerfile.LoggedSize(len(value))
	}
	if err := w.valueLog.Prefill(logged); err != nil {
		return asFull(err)
	}
	indexBytes := w.indexBytes + badgerfile.IndexBytesPerKey*int64(len(w.keys))
	if err := w.index.Prefill(indexBytes); err != nil {
		return asFull(err)
	}
	if err := w.roster.flush(); err != nil {
		return err
	}
	if err := txn.CommitAt(number, nil); err != nil {
		return err
	}
	if err := w.valueLog.Sync(logged); err != nil {
		return err
	}
	w.commits++
	w.bytes += int64(g.bytes)
	w.logged += logged
	w.indexBytes = indexBytes
	if w.tentative {
		return nil
	}
	return w.roster.count(w.logged)
}

// close leaves the volume's files complete and unchanging.
func (w *writer) close() error {
	err := errors.Join(w.valueLog.File.Close(), w.index.File.Close(), w.db.Close())
	if err == nil {
		err = w.roster.count(w.logged)
	}
	if err := errors.Join(err, w.roster.file.Sync(), w.roster.file.Close()); err != nil {
		return fmt.Errorf("close %s: %w", w.volume.dir, err)
	}
	return nil
}
