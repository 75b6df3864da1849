package volume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/stored"
)

// The store's own files (inventory, seal records, rosters) share one frame:
//
//	version (1) | kind (1) | body length (4) | body | CRC32C of all before it (4)
//
// No later version may change the frame: the checksum is what tells a newer version from a flipped bit.
const (
	formatVersion = 1
	frameOverhead = 10

	kindInventory = 'I'
	kindSeal      = 'S'
	kindRoster    = 'R'

	tempSuffix = ".tmp"
)

var errNewerFormat = errors.New("written by a newer Geminga")

func frame(dst []byte, kind byte, body []byte) []byte {
	start := len(dst)
	dst = binary.BigEndian.AppendUint32(append(dst, formatVersion, kind), uint32(len(body)))
	dst = append(dst, body...)
	return binary.BigEndian.AppendUint32(dst, crc32.Checksum(dst[start:], castagnoli))
}

// readFrame returns the body of the frame that starts a file, and whatever follows the frame.
func readFrame(path string, kind byte) (body, rest []byte, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	return parseFrame(path, kind, data)
}

func parseFrame(path string, kind byte, data []byte) (body, rest []byte, err error) {
	if len(data) < frameOverhead || int64(binary.BigEndian.Uint32(data[2:])) > int64(len(data)-frameOverhead) {
		return nil, nil, fmt.Errorf("%w: %s is cut short", ErrDamaged, path)
	}
	end := 6 + int(binary.BigEndian.Uint32(data[2:]))
	if binary.BigEndian.Uint32(data[end:]) != crc32.Checksum(data[:end], castagnoli) {
		return nil, nil, fmt.Errorf("%w: %s fails its checksum", ErrDamaged, path)
	}
	if data[0] > formatVersion {
		return nil, nil, fmt.Errorf("%s was %w: it has volume format version %d, and this binary reads up to %d",
			path, errNewerFormat, data[0], formatVersion)
	}
	if data[1] != kind {
		return nil, nil, fmt.Errorf("%w: %s holds another kind of record", ErrDamaged, path)
	}
	return data[6:end], data[end+4:], nil
}

// writeRecord replaces a file atomically and durably.
func writeRecord(path string, data []byte) error {
	return stored.ReplaceFile(path, tempSuffix, bytes.NewReader(data))
}

func appendRanges(dst []byte, rs ranges) []byte {
	return stored.AppendList(dst, rs, func(dst []byte, r Range) []byte { return stored.AppendInts(dst, r.First, r.End-r.First) })
}

// decoder reads a body, which is of unsigned varints. After a mistake it returns zeros, and finish reports it.
type decoder struct {
	stored.Fields
	badRange bool
}

func (d *decoder) ranges() ranges {
	var rs ranges
	for range d.Count() {
		first := d.Int()
		r := Range{first, first + d.Int()}
		if r.First < 0 || r.End < r.First {
			d.badRange = true
			return nil
		}
		rs = rs.add(r)
	}
	return rs
}

func (d *decoder) finish(path string) error {
	if d.badRange || d.Err() != nil || len(d.Rest()) > 0 {
		return fmt.Errorf("%w: %s is malformed", ErrDamaged, path)
	}
	return nil
}

const (
	inventoryName = "inventory"

	// ceilingStep is how far ahead of its ledgers an active volume's ceiling is set, so that few new
	// ledgers have to wait for the inventory to be written. An id's low 13 bits are its region's
	// tag, so this is 128 ledgers.
	ceilingStep = 128 << 13

	everyLedger = math.MaxInt64
)

// inventory lists the volumes that should exist, so that one is missed even if no file of it is
// left. Ledger ids only grow, so the highest id that a volume may hold, its ceiling, is enough to
// keep the doubt about such a loss from later ledgers. The file holds its frame twice.
//
//	doubted+1 | number of volumes | for each: id, ceiling+1
type inventory struct {
	path       string
	unreadable error        // why it could not be read at start-up
	doubted    atomic.Int64 // any ledger up to this id may have lost entries; -1 for none

	mu       sync.Mutex
	ceilings map[int64]int64
}

// read leaves the inventory empty after any error.
func (inv *inventory) read() error {
	inv.doubted.Store(-1)
	data, err := os.ReadFile(inv.path)
	if err != nil {
		return err
	}
	body, _, err := parseFrame(inv.path, kindInventory, data)
	if errors.Is(err, ErrDamaged) {
		body, _, err = parseFrame(inv.path, kindInventory, data[len(data)/2:])
	}
	if err != nil {
		return err
	}
	d := decoder{Fields: stored.Read(body)}
	doubted, ceilings := d.Int()-1, map[int64]int64{}
	for range d.Count() {
		id := d.Int()
		ceilings[id] = d.Int() - 1
	}
	if err := d.finish(inv.path); err != nil {
		return err
	}
	inv.doubted.Store(doubted)
	inv.ceilings = ceilings
	return nil
}

// replace changes the inventory durably or not at all. inv.mu is held, or the store is not open yet.
func (inv *inventory) replace(doubted int64, ceilings map[int64]int64) error {
	body := stored.AppendInts(nil, doubted+1, int64(len(ceilings)))
	for _, id := range slices.Sorted(maps.Keys(ceilings)) {
		body = stored.AppendInts(body, id, ceilings[id]+1)
	}
	if err := writeRecord(inv.path, frame(frame(nil, kindInventory, body), kindInventory, body)); err != nil {
		return err
	}
	inv.doubted.Store(doubted)
	inv.ceilings = ceilings
	return nil
}

func (inv *inventory) list(id, ceiling int64) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	ceilings := maps.Clone(inv.ceilings)
	ceilings[id] = ceiling
	return inv.replace(inv.doubted.Load(), ceilings)
}

func (inv *inventory) unlist(id int64) error {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if _, listed := inv.ceilings[id]; !listed {
		return nil
	}
	ceilings := maps.Clone(inv.ceilings)
	delete(ceilings, id)
	return inv.replace(inv.doubted.Load(), ceilings)
}

func ceilingAbove(ledger int64) int64 {
	return min(ledger, everyLedger-ceilingStep) + ceilingStep
}

// A roster is a small file beside a volume. It names the ledgers written to the volume and counts
// the bytes that were synced, because the end of a damaged log looks just like that of a torn one.
//
//	frame of: bytes in the value logs (8) | ledgers named by then (8)
//	then for each ledger: id (8) | CRC32C of the id (4)
//
// A ledger is synced here before its first entry is written. The counts are rewritten after each
// commit, and synced at checkpoints: they are exact after a crash of the process, and a lower bound
// after a loss of power.
type roster struct {
	file    *os.File
	named   map[int64]struct{}
	pending []byte // names not yet written
	header  []byte
}

const (
	rosterHeaderSize = frameOverhead + 16
	rosterNameSize   = 12
)

func createRoster(path string) (*roster, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	r := &roster{file: file, named: map[int64]struct{}{}}
	// A listed volume without a roster would put every ledger in doubt.
	if err := errors.Join(r.count(0), file.Sync()); err != nil {
		_ = file.Close()
		return nil, err
	}
	return r, nil
}

// name adds a ledger, which is durable after flush.
func (r *roster) name(ledger int64) {
	if _, ok := r.named[ledger]; ok {
		return
	}
	r.named[ledger] = struct{}{}
	r.pending = binary.BigEndian.AppendUint64(r.pending, uint64(ledger))
	r.pending = binary.BigEndian.AppendUint32(r.pending, crc32.Checksum(r.pending[len(r.pending)-8:], castagnoli))
}

// written is how many names are in the file. A commit that was refused leaves others pending.
func (r *roster) written() int { return len(r.named) - len(r.pending)/rosterNameSize }

func (r *roster) flush() error {
	if len(r.pending) == 0 {
		return nil
	}
	at := rosterHeaderSize + rosterNameSize*r.written()
	if _, err := r.file.WriteAt(r.pending, int64(at)); err != nil {
		return asFull(err)
	}
	r.pending = r.pending[:0]
	return r.file.Sync()
}

func (r *roster) count(logged int64) error {
	var body [16]byte
	binary.BigEndian.PutUint64(body[:], uint64(logged))
	binary.BigEndian.PutUint64(body[8:], uint64(r.written()))
	r.header = frame(r.header[:0], kindRoster, body[:])
	_, err := r.file.WriteAt(r.header, 0)
	return err
}

// raiseRoster records that more had been synced than a roster counts. One that cannot be read is doubt enough.
func raiseRoster(path string, logged int64) error {
	body, _, err := readFrame(path, kindRoster)
	if errors.Is(err, ErrDamaged) || errors.Is(err, os.ErrNotExist) || err == nil && len(body) != 16 {
		return nil
	} else if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	binary.BigEndian.PutUint64(body, uint64(logged))
	_, err = file.WriteAt(frame(nil, kindRoster, body), 0)
	return errors.Join(err, file.Sync(), file.Close())
}

func readRoster(path string) (ledgers []int64, logged int64, err error) {
	body, names, err := readFrame(path, kindRoster)
	if err != nil {
		return nil, 0, err
	}
	if len(body) != 16 {
		return nil, 0, fmt.Errorf("%w: %s is malformed", ErrDamaged, path)
	}
	for ; len(names) >= rosterNameSize; names = names[rosterNameSize:] {
		if binary.BigEndian.Uint32(names[8:]) == crc32.Checksum(names[:8], castagnoli) {
			ledgers = append(ledgers, int64(binary.BigEndian.Uint64(names)))
		}
	}
	// A bad name beyond the count was torn before anything was written under it.
	if uint64(len(ledgers)) < binary.BigEndian.Uint64(body[8:]) {
		return nil, 0, fmt.Errorf("%w: %s has lost names", ErrDamaged, path)
	}
	return ledgers, int64(binary.BigEndian.Uint64(body)), nil
}
