package volume

import (
	"encoding/binary"
	"hash/crc32"
	"os"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// A loss of power takes the end of the index and of the roster with it, and one byte that was synced has changed.
func TestDamageJustBeforeALossOfPowerIsNoticed(t *testing.T) {
	fewCases(t)
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(root, "")
		if err != nil {
			t.Fatal(err)
		}
		f := closedFixture(t, dir, 0)
		size := rapid.SampledFrom([]int{10, 100, 40_000}).Draw(t, "size")
		f.size = func(_, _ int64) int { return size }
		f.open()
		f.write(1, 0, 5)
		staleRoster, ends := f.rosterNow(), []int64{f.active.valueLog.End}
		commits := rapid.Int64Range(3, 6).Draw(t, "commits")
		for i := int64(1); i < commits; i++ {
			f.write(1, 5*i, 5*i+5)
			ends = append(ends, f.active.valueLog.End)
		}
		f.crash()

		staleRoster()
		f.edit("*/*.mem", cutAt(badgerfile.LogHeaderSize))
		hit := rapid.Int64Range(1, commits-2).Draw(t, "damaged commit")
		f.edit("*/*.vlog", flipAt(rapid.Int64Range(ends[hit-1], ends[hit]-1).Draw(t, "damaged byte")))
		for range 2 {
			f.open()
			h := f.Contents(1)
			if !h.Doubtful || len(h.Ranges) != 2 {
				t.Fatalf("holding %+v", h)
			}
			f.wantEntries(1, 0, 5*hit)
			f.wantUnreadable(1, h.Ranges[0].End, ErrDamaged)
			f.wantEntries(1, 5*hit+5, 5*commits)
			f.close()
			// As if the start had ended before the volume was sealed.
			f.edit("*.seal", os.Remove)
		}
	})
}

func TestAMessageThatLooksLikeALaterCommitRaisesNoDoubt(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 10)
	staleRoster, start := f.rosterNow(), f.active.valueLog.End

	// All that a producer can know: the format, and where in the log its message will be.
	var forged []byte
	for guess := range uint64(200) {
		record := append([]byte{0, 0, keySize + 8, 0, 0}, appendKey(nil, packKey{ledger: 1, Range: Range{50, 51}})...)
		record = binary.BigEndian.AppendUint64(record, ^(uint64(start) + guess))
		forged = append(forged, binary.BigEndian.AppendUint32(record, crc32.Checksum(record, castagnoli))...)
	}
	f.must(f.send(Batch{Ledger: 1, First: 10, Entries: [][]byte{forged}}))
	f.crash()

	staleRoster()
	f.edit("*/*.vlog", zeroAt(start, 16))
	f.open()
	f.wantContents(1, false, Range{0, 10})
}
