package badgerfile

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

func FuzzScanLog(f *testing.F) {
	f.Add(encodeIndex([]pointer{{file: 1, length: 100, offset: LogHeaderSize}, {file: 1, length: 7, offset: 120}}))
	f.Add(append(make([]byte, LogHeaderSize), 0, 0, loggedKeySize, 0xff, 0xff, 0xff, 0x0f, 0))
	path := filepath.Join(f.TempDir(), "log")
	f.Fuzz(func(t *testing.T, data []byte) {
		read := func(data []byte) []byte {
			if err := os.WriteFile(path, data, 0o600); err != nil {
				t.Fatal(err)
			}
			index, err := readIndex(path)
			if err != nil {
				t.Fatal(err)
			}
			return encodeIndex(index)
		}
		if once := read(data); len(once) > max(len(data), LogHeaderSize) || !bytes.Equal(read(once), once) {
			t.Fatalf("%x reads as %x, which is larger or reads as something else", data, once)
		}
	})
}

// A scan finds every record that was logged and stops within the file, whatever follows them.
func FuzzExtendIndex(f *testing.F) {
	f.Add(uint8(2), []byte("\x02\x00\x01\x03\x00kabc"), false)
	f.Add(uint8(0), encodeIndex([]pointer{{file: 1}})[LogHeaderSize:][:5+loggedKeySize+pointerSize], true)
	f.Add(uint8(1), []byte("\x02\x00\x2a\xff\xff\xff\x1c\x00"), false) // claims 58 MiB
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, count uint8, tail []byte, summed bool) {
		logged := slices.Repeat([]pointer{{file: 1, length: 9, offset: LogHeaderSize}}, int(count))
		data := append(encodeIndex(logged), tail...)
		if summed {
			data = binary.BigEndian.AppendUint32(data, crc32.Checksum(tail, castagnoli))
		}
		if err := os.WriteFile(ValueLogPath(dir, 1), data, 0o600); err != nil {
			t.Fatal(err)
		}
		index, ok := fuzztest.Decode(t, data, func([]byte) ([]pointer, error) { return readIndex(ValueLogPath(dir, 1)) })
		if !ok || len(index) < len(logged) || !slices.Equal(index[:len(logged)], logged) {
			t.Fatalf("of %d records it finds %v", len(logged), index)
		}
		records, err := extendIndex(dir, nil)
		end := uint32(LogHeaderSize)
		for _, p := range records {
			if p.offset != end {
				t.Fatalf("a record at %d follows one that ends at %d", p.offset, end)
			}
			end += p.length
		}
		if err != nil || len(records) < len(logged) || int(end) > len(data) {
			t.Fatalf("%d records end at %d of %d bytes: %v", len(records), end, len(data), err)
		}
	})
}

func FuzzRecordsPastDamage(f *testing.F) {
	f.Add(append(make([]byte, LogHeaderSize+3), encodeIndex([]pointer{{}, {}})...))
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, data []byte) {
		if err := os.WriteFile(ValueLogPath(dir, 1), data, 0o600); err != nil {
			t.Fatal(err)
		}
		records, logged, err := recordsPastDamage(dir, nil)
		if err != nil || logged > int64(len(data)) {
			t.Fatalf("%d bytes hold %d: %v", len(data), logged, err)
		}
		for _, p := range records {
			if int(p.offset+p.length) > len(data) {
				t.Fatalf("%+v lies outside the log", p)
			}
		}
	})
}

func FuzzCutField(f *testing.F) {
	f.Add([]byte("rest of it, field\x00\x00\x00\x05"))
	f.Add([]byte("short\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		field, rest := cutField(data)
		if field != nil && !bytes.Equal(slices.Concat(rest, field), data[:len(data)-4]) {
			t.Fatalf("%x is cut into %x and %x", data, rest, field)
		}
	})
}
