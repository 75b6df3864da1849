package volume

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/stored"
)

// These give their inputs a right checksum, which the search would never find, to reach what lies behind it.

func FuzzPack(f *testing.F) {
	f.Add(uint8(2), uint8(1), uint16(99), []byte("\x00\x00\x00\x01\x00\x00\x00\x02abc"))
	f.Add(uint8(2), uint8(0), uint16(99), []byte("\x00\x00\x00\x01\x00\x00\x00\x09abc"))
	f.Add(uint8(2), uint8(1), uint16(0), []byte("\xff\xff\xff\xff\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, count, from uint8, room uint16, body []byte) {
		if from >= count {
			return
		}
		k := packKey{ledger: 1, Range: Range{0, int64(count)}}
		value := slices.Clip(append(appendKey([]byte{formatVersion, 0, 0, 0, 0}, k), body...))
		binary.BigEndian.PutUint32(value[1:], crc32.Checksum(value[5:], castagnoli))
		part, all := readBuffer{next: int64(from), end: k.End, room: int(room)}, readBuffer{end: k.End, room: len(value)}
		if !part.take(keyOf(value), k, value) {
			return
		}
		all.take(keyOf(value), k, value)
		if again := (&pack{packKey: k, entries: all.entries}).appendTo(nil); !bytes.Equal(again, value) ||
			len(part.entries) == 0 || !slices.EqualFunc(part.entries, all.entries[from:part.next], bytes.Equal) {
			t.Fatalf("it holds %q, and from entry %d on %q", all.entries, from, part.entries)
		}
	})
}

func FuzzRecord(f *testing.F) {
	sealed := &volume{bytes: 9, files: []fileInfo{{"1.sst", 4, 5}}, extents: map[int64]*ledgerExtent{
		7: {ledger: 7, bytes: 9, unsure: true, written: ranges{{0, 4}, {6, 9}}, damaged: ranges{{1, 2}}},
	}}
	f.Add(sealed.encodeSeal(), []byte{})
	f.Add([]byte{0, 2, 1, 9, 2, 9}, []byte{})                                                                            // an inventory
	f.Add(make([]byte, 16), binary.BigEndian.AppendUint32(make([]byte, 8), crc32.Checksum(make([]byte, 8), castagnoli))) // a roster
	wrapping := stored.AppendInts(nil, 0, 0, 1, 7, 0, 0, 0, 0, 2, 5, 1, -1<<63, 1, 0)
	f.Add(wrapping, []byte{})
	dir := filepath.Join(f.TempDir(), "volume")
	f.Fuzz(func(t *testing.T, body, tail []byte) {
		path := (&volume{dir: dir}).sealPath()
		write := func(kind byte, body []byte) {
			if err := os.WriteFile(path, append(frame(nil, kind, body), tail...), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		fuzztest.CheckAllocations(t, len(body)+len(tail), func() {
			_, _, _ = parseFrame(path, kindSeal, body)
			write(kindInventory, body)
			_ = (&inventory{path: path}).read()
			write(kindRoster, body)
			_, _, _ = readRoster(path)
		})
		v, ok := fuzztest.Decode(t, body, func(body []byte) (*volume, error) {
			write(kindSeal, body)
			v := &volume{dir: dir}
			return v, v.readSeal()
		})
		if !ok {
			return
		}
		for _, ext := range v.extents {
			for i, r := range ext.written {
				if found, _ := ext.written.find(r.First); found != r || i > 0 && ext.written[i-1].End >= r.First {
					t.Fatalf("these ranges are out of order: %v", ext.written)
				}
			}
		}
		write(kindSeal, v.encodeSeal())
		if again := (&volume{dir: dir}); again.readSeal() != nil || !bytes.Equal(again.encodeSeal(), v.encodeSeal()) {
			t.Fatal("it is not the same once written")
		}
	})
}
