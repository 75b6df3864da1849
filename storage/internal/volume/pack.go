package volume

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"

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

// appendTo appends the pack's value to dst.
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
