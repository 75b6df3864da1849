package volume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/dgraph-io/badger/v4"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// A pack is one Badger value: consecutive entries of a ledger. Integers are big-endian.
//
//	key    ledger (8) | end (8) | count (2) | confirmed entries (8) | confirmed bytes (8)
//	value  version (1) | CRC32C of the rest (4) | the key (34) | count lengths (4 each) | entries
//
// The first entry is end-count. Keys sort by end, so a forward seek finds the pack of an entry,
// and they say enough to rebuild a volume's seal record without reading a value. The value repeats
// its key because Badger does not check that a value pointer leads to the right value.
const (
	keySize        = badgerfile.KeySize
	packHeaderSize = 5 + keySize // not below badgerfile.MinValueSize
	lengthSize     = 4
	checksumSize   = 4
	maxEntrySize   = badgerfile.MaxValueSize - packHeaderSize - lengthSize

	// Reading one entry checks its whole pack. A larger entry is a pack of its own.
	maxPackBytes   = 16 << 10
	maxPackEntries = 1024 // bounds the search among overlapping packs
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type packKey struct {
	ledger int64
	Range
	confirmed Point
}

func appendKey(dst []byte, k packKey) []byte {
	dst = binary.BigEndian.AppendUint64(dst, uint64(k.ledger))
	dst = binary.BigEndian.AppendUint64(dst, uint64(k.End))
	dst = binary.BigEndian.AppendUint16(dst, uint16(k.End-k.First))
	dst = binary.BigEndian.AppendUint64(dst, uint64(k.confirmed.Entries))
	return binary.BigEndian.AppendUint64(dst, uint64(k.confirmed.Bytes))
}

// seekKey sorts just before the first pack that could hold entry.
func seekKey(ledger, entry int64) []byte {
	key := binary.BigEndian.AppendUint64(make([]byte, 0, 16), uint64(ledger))
	return binary.BigEndian.AppendUint64(key, uint64(entry)+1)
}

func parseKey(key []byte) (packKey, bool) {
	if len(key) != keySize {
		return packKey{}, false
	}
	number := func(at int) int64 { return int64(binary.BigEndian.Uint64(key[at:])) }
	end, count := number(8), int64(binary.BigEndian.Uint16(key[16:]))
	return packKey{number(0), Range{end - count, end}, Point{number(18), number(26)}}, true
}

// pack is a pack on its way to disk.
type pack struct {
	packKey
	entries [][]byte
	size    int // of the value
}

func (p *pack) appendTo(dst []byte) []byte {
	start := len(dst)
	dst = appendKey(append(dst, formatVersion, 0, 0, 0, 0), p.packKey)
	for _, entry := range p.entries {
		dst = binary.BigEndian.AppendUint32(dst, uint32(len(entry)))
	}
	for _, entry := range p.entries {
		dst = append(dst, entry...)
	}
	binary.BigEndian.PutUint32(dst[start+1:], crc32.Checksum(dst[start+5:], castagnoli))
	return dst
}

func keyOf(value []byte) []byte { return value[5:packHeaderSize:packHeaderSize] }

// readBuffer collects the entries of one read.
type readBuffer struct {
	entries   [][]byte
	next, end int64
	room      int // bytes still wanted; the first entry is taken whatever its size
	full      bool
}

func (r *readBuffer) done() bool { return r.full || r.next >= r.end }

// take copies what the run wants from a pack that holds r.next. It reports whether the value is
// the intact pack of that key.
func (r *readBuffer) take(key []byte, k packKey, value []byte) bool {
	dataAt := packHeaderSize + lengthSize*int(k.End-k.First)
	if len(value) < dataAt || value[0] != formatVersion || !bytes.Equal(keyOf(value), key) ||
		binary.BigEndian.Uint32(value[1:]) != crc32.Checksum(value[5:], castagnoli) {
		return false
	}
	length := func(entry int64) int {
		return int(binary.BigEndian.Uint32(value[packHeaderSize+lengthSize*int(entry-k.First):]))
	}
	left := len(value) - dataAt
	for entry := k.First; entry < k.End; entry++ {
		left -= length(entry)
		if entry < r.next {
			dataAt += length(entry)
		}
	}
	if left != 0 {
		return false
	}
	size, end := 0, r.next
	for ; end < min(k.End, r.end); end++ {
		first := end == r.next && len(r.entries) == 0
		if !first && size+length(end) > r.room {
			r.full = true
			break
		}
		size += length(end)
	}
	data := bytes.Clone(value[dataAt : dataAt+size])
	for r.room -= size; r.next < end; r.next++ {
		n := length(r.next)
		r.entries, data = append(r.entries, data[:n:n]), data[n:]
	}
	return true
}

const (
	maxCommitBytes = badgerfile.MaxCommitBytes // a larger entry goes alone
	maxCommitPacks = 4000
)

// commitGroup gathers entries into the packs of one commit. Its memory is reused.
type commitGroup struct {
	packs   []pack
	latest  map[int64]int // each ledger's last pack
	highest int64         // of its ledgers
	bytes   int
	values  []byte
	// following is how many bytes are known to wait for the next commit.
	following int64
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
	g.latest[ledger], g.highest = i, max(g.highest, ledger)
	g.packs = slices.Grow(g.packs, 1)[:i+1]
	p := &g.packs[i]
	*p = pack{packKey{ledger: ledger, Range: Range{entry, entry}}, p.entries[:0], packHeaderSize}
	g.bytes += packHeaderSize
	return p
}

func (g *commitGroup) reset() {
	for i := range g.packs {
		clear(g.packs[i].entries)
	}
	clear(g.latest)
	g.packs, g.highest, g.bytes = g.packs[:0], 0, 0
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

	// These are of the commit under way.
	keys    map[packKey]struct{}
	entries []badger.Entry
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
	w.entries = slices.Grow(w.entries[:0], len(g.packs))[:len(g.packs)]
	defer clear(w.entries)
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
		w.entries[i] = badger.Entry{Key: keyOf(value), Value: value}
		if err := txn.SetEntry(&w.entries[i]); err != nil {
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
	if err := w.valueLog.Sync(logged, g.following); err != nil {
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
