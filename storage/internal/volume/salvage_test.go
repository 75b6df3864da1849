package volume

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"testing"

	"pgregory.net/rapid"
)

const testHeaderSize = 3

func afterTestHeader([]byte) int { return testHeaderSize }

func TestSalvageKeepsOnlyWhatIsSound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := pack{packKey: packKey{ledger: 7, Range: Range{10, 10}}}
		for _, payload := range rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), 8, 40), 1, 8).Draw(t, "payloads") {
			entry := binary.BigEndian.AppendUint32([]byte{1, 2, byte(p.End)}, crc32.Checksum(payload, castagnoli))
			p.entries, p.End = append(p.entries, append(entry, payload...)), p.End+1
		}
		value, onlyPayloads := p.appendTo(nil), rapid.Bool().Draw(t, "only payloads")
		for range rapid.IntRange(1, 3).Draw(t, "flips") {
			at := rapid.IntRange(0, len(value)-1).Draw(t, "at")
			if onlyPayloads {
				at = len(value) - 1
				for _, entry := range p.entries[rapid.IntRange(1, len(p.entries)).Draw(t, "entry"):] {
					at -= len(entry)
				}
			}
			value[at] ^= byte(rapid.IntRange(1, 255).Draw(t, "mask"))
		}
		k, entries, broken, ok := verifyPackEntries(value, afterTestHeader)
		if !ok && onlyPayloads || ok && k != p.packKey {
			t.Fatalf("proved %v, with the key %+v", ok, k)
		}
		for i := 0; ok && i < len(entries); i++ {
			header, lost := broken[k.First+int64(i)]
			if lost && !bytes.Equal(header, p.entries[i][:testHeaderSize]) || !lost && !bytes.Equal(entries[i], p.entries[i]) {
				t.Fatalf("entry %d is %x with the header %x, and was %x", i, entries[i], header, p.entries[i])
			}
		}
	})
}

func FuzzProvePack(f *testing.F) {
	p := pack{packKey: packKey{Range: Range{0, 1}}, entries: [][]byte{[]byte("abc\x00\x00\x00\x00message")}}
	f.Add(p.appendTo(nil))
	f.Fuzz(func(t *testing.T, value []byte) {
		if k, entries, _, ok := verifyPackEntries(value, afterTestHeader); ok && int64(len(entries)) != k.End-k.First {
			t.Fatalf("%d entries for %+v", len(entries), k)
		}
	})
}
