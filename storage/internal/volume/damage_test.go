package volume

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/dgraph-io/badger/v4"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

const (
	hurt, neighbour, bystander, latecomer = 5001, 5002, 5000, 9000 // ledgers

	valueLogs = "00000002/*.vlog"
	wals      = "00000002/*.mem"
	tables    = "00000002/*.sst"
	manifest  = "00000002/MANIFEST"
	seal      = "00000002.seal"
	roll      = "00000002.roster"
)

// twoVolumes puts a bystander in a sealed volume, and two ledgers in twenty packs of ten entries
// in the active one.
func twoVolumes(t *testing.T) *fixture {
	f := newFixture(t, 0)
	f.write(bystander, 0, 10)
	f.reopen()
	for first := int64(0); first < 100; first += 10 {
		f.write(hurt, first, first+10)
		f.write(neighbour, first, first+10)
	}
	return f
}

// readable counts the entries of twoVolumes' active volume that can be read. None may be wrong or absent.
func (f *fixture) readable() (count int) {
	f.t.Helper()
	for _, ledger := range []int64{hurt, neighbour} {
		lost := false
		for entry := range int64(100) {
			entries, err := f.Read(ledger, entry, entry+1, 0)
			if err != nil {
				f.wantError(err, ErrDamaged)
				lost = true
			} else if count++; !bytes.Equal(entries[0], f.content(ledger, entry)) {
				f.t.Fatalf("ledger %d, entry %d has the wrong content", ledger, entry)
			}
			if _, held := ranges(f.Contents(ledger).Ranges).find(entry); held != (err == nil) {
				f.t.Fatalf("ledger %d, entry %d: held is %t, but reading gave %v", ledger, entry, held, err)
			}
		}
		if lost && !f.Contents(ledger).Doubtful {
			f.t.Fatalf("ledger %d has lost entries but is not doubtful", ledger)
		}
	}
	return count
}

func TestDamageIsNeverAbsence(t *testing.T) {
	type harm map[string]func(string) error
	const sealedUp, crashed = false, true
	const (
		none   = iota // doubt is left once every entry is written again
		named         // about the volume's ledgers, since it is not known how far they went
		capped        // about every ledger up to the volume's ceiling
	)
	remove := os.RemoveAll
	for _, c := range []struct {
		name     string
		crash    bool
		harm     harm
		readable int
		doubt    int
	}{
		{"value log flipped", sealedUp, harm{valueLogs: flipAt(25_000)}, 190, none},
		{"value log's lengths flipped", sealedUp, harm{valueLogs: flipAt(badgerfile.LogHeaderSize + 3)}, 190, none},
		{"value log's header flipped", sealedUp, harm{valueLogs: flipAt(3)}, 200, none},
		{"value log truncated", sealedUp, harm{valueLogs: cutAt(55_000)}, 50, none},
		{"value log empty", sealedUp, harm{valueLogs: cutAt(0)}, 0, none},
		{"value log missing", sealedUp, harm{valueLogs: remove}, 0, none},
		{"table block flipped", sealedUp, harm{tables: flipAt(100)}, 0, none},
		{"table index flipped", sealedUp, harm{tables: flipAt(-40)}, 0, none},
		{"table truncated", sealedUp, harm{tables: cutAt(500)}, 0, none},
		{"table missing", sealedUp, harm{tables: remove}, 0, none},
		{"manifest flipped", sealedUp, harm{manifest: flipAt(-3)}, 0, none},
		{"manifest short", sealedUp, harm{manifest: cutAt(-2)}, 0, none},
		{"folder missing", sealedUp, harm{"00000002": remove}, 0, none},
		{"seal flipped", sealedUp, harm{seal: flipAt(20)}, 200, none},
		{"seal's version flipped", sealedUp, harm{seal: flipAt(0)}, 200, none},
		{"seal empty", sealedUp, harm{seal: cutAt(0)}, 200, none},
		{"seal missing", sealedUp, harm{seal: remove}, 200, none},
		{"roster missing", sealedUp, harm{roll: remove}, 200, none},
		{"inventory flipped", sealedUp, harm{inventoryName: flipAt(7)}, 200, none},
		{"seal and value log flipped", sealedUp, harm{seal: flipAt(20), valueLogs: flipAt(25_000)}, 190, none},
		{"seal and table block flipped", sealedUp, harm{seal: flipAt(20), tables: flipAt(100)}, 0, named},
		{"seal missing, table truncated", sealedUp, harm{seal: remove, tables: cutAt(500)}, 0, named},
		{"seal missing, manifest short", sealedUp, harm{seal: remove, manifest: cutAt(-2)}, 0, named},
		{"seal and folder missing", sealedUp, harm{seal: remove, "00000002": remove}, 0, named},
		{"seal and roster missing", sealedUp, harm{"00000002.*": remove}, 200, capped},
		{"every file missing", sealedUp, harm{"00000002*": remove}, 0, capped},
		{"inventory missing", sealedUp, harm{inventoryName: remove}, 200, capped},

		{"nothing", crashed, nil, 200, none},
		{"value log flipped", crashed, harm{valueLogs: flipAt(25_000)}, 190, none},
		{"value log truncated", crashed, harm{valueLogs: cutAt(55_000)}, 50, none},
		{"value log empty", crashed, harm{valueLogs: cutAt(0)}, 0, none},
		{"value log missing", crashed, harm{valueLogs: remove}, 0, none},
		{"manifest flipped", crashed, harm{manifest: flipAt(2)}, 200, none},
		{"key registry flipped", crashed, harm{"00000002/KEYREGISTRY": flipAt(20)}, 200, none},
		{"WAL's header flipped", crashed, harm{wals: flipAt(3)}, 200, none},
		{"WAL flipped", crashed, harm{wals: flipAt(1000)}, 200, none},
		{"WAL truncated", crashed, harm{wals: cutAt(1000)}, 200, none},
		{"WAL empty", crashed, harm{wals: cutAt(0)}, 200, none},
		{"WAL missing", crashed, harm{wals: remove}, 200, none},
		{"WAL missing, value log flipped", crashed, harm{wals: remove, valueLogs: flipAt(25_000)}, 190, named},
		{"WAL and value log truncated", crashed, harm{wals: cutAt(1000), valueLogs: cutAt(155_000)}, 150, named},
		{"folder missing", crashed, harm{"00000002": remove}, 0, named},
		{"roster flipped", crashed, harm{roll: flipAt(-6)}, 200, capped},
		{"every file missing", crashed, harm{"00000002*": remove}, 0, capped},
	} {
		if c.crash {
			c.name += " after a crash"
		}
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			f := twoVolumes(t)
			if c.crash {
				f.crash()
			} else {
				f.close()
			}
			for pattern, change := range c.harm {
				f.edit(pattern, change)
			}
			for range 2 {
				f.open()
				if got := f.readable(); got != c.readable {
					t.Fatalf("%d entries are readable, want %d", got, c.readable)
				}
				f.wantEntries(bystander, 0, 10)
				f.wantContents(bystander, c.doubt == capped, Range{0, 10})
				f.settle()
				f.close()
			}

			f.opts.Newest = latecomer - 1
			f.open()
			f.write(hurt, 0, 100)
			f.write(latecomer, 0, 1)
			f.settle()
			f.reopen()
			f.wantEntries(hurt, 0, 100)
			f.wantContents(hurt, c.doubt != none, Range{0, 100})
			f.wantContents(latecomer, false, Range{0, 1})

			for _, ledger := range f.Ledgers() {
				f.Drop(ledger)
			}
			f.settle()
			f.wantContents(hurt, false)
			if left := f.paths("0*"); len(left) > 0 {
				t.Errorf("left on disk: %v", left)
			}
		})
	}
}

func TestEveryFileFlippedLeavesEverythingInDoubt(t *testing.T) {
	f := twoVolumes(t)
	f.close()
	for _, pattern := range []string{"0*.*", "0*/*", inventoryName} {
		f.edit(pattern, flipAt(7))
		f.edit(pattern, flipAt(-7))
	}
	f.open()
	f.wantUnreadable(hurt, 0, ErrDamaged)
	f.wantContents(math.MaxInt64, true)

	repair := f.batch(bystander, 0, 10)
	repair.Urgent = true
	f.must(f.send(repair))
	f.wantContents(math.MaxInt64, true)

	// The bound that the first start is given stays, though later starts are given higher ones.
	for _, f.opts.Newest = range []int64{latecomer - 1, latecomer + 1} {
		f.reopen()
		f.wantUnreadable(hurt, 0, ErrDamaged)
		f.wantUnreadable(latecomer, 0, ErrAbsent)
	}
}

func TestHoldingIsUncheckedUntilTheFirstScrub(t *testing.T) {
	f := twoVolumes(t)
	f.opts.Newest = latecomer - 1
	f.reopen()
	if !f.Contents(hurt).Unchecked || f.Contents(latecomer).Unchecked {
		t.Errorf("an old ledger has %+v, and a new one %+v", f.Contents(hurt), f.Contents(latecomer))
	}
	f.must(f.Scrub(t.Context()))
	if f.Contents(hurt).Unchecked {
		t.Error("it is still unchecked")
	}
}

func TestCorruptValueThatBadgerReadsAsEmptyIsDamage(t *testing.T) {
	f := twoVolumes(t)
	f.edit(valueLogs, flipAt(500))
	f.must(f.active.db.Iterate(nil, func(it *badger.Iterator) {
		it.Rewind()
		if value, err := it.Item().ValueCopy(nil); len(value) > 0 || err != nil {
			t.Errorf("Badger now gives %d bytes and error %v", len(value), err)
		}
	}))
	f.wantUnreadable(hurt, 0, ErrDamaged)
	f.wantContents(hurt, true, Range{10, 100})

	// Into the same volume, and with other bounds.
	f.write(hurt, 0, 4)
	f.wantContents(hurt, true, Range{0, 4}, Range{10, 100})
	f.write(hurt, 3, 15)
	f.wantContents(hurt, false, Range{0, 100})
	f.wantEntries(hurt, 0, 100)
	f.crash()
	f.open()
	f.wantEntries(hurt, 0, 100)
}

func TestAnotherLedgersValueLogIsDamage(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 10)
	f.reopen()
	f.write(2, 0, 10)
	f.close()
	f.must(os.Rename(f.paths("00000001/*.vlog")[0], f.paths(valueLogs)[0]))
	f.open()
	f.wantUnreadable(2, 0, ErrDamaged)
}

func TestReadFallsBackToAnOlderVolume(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 10)
	f.reopen()
	f.write(1, 5, 15)
	f.reopen()
	f.edit(valueLogs, flipAt(500))
	f.wantEntries(1, 5, 10)
	f.wantUnreadable(1, 10, ErrDamaged)
	f.wantContents(1, true, Range{0, 10})
}

func TestScrubFindsDamageDurably(t *testing.T) {
	f := twoVolumes(t)
	f.reopen()
	f.edit(valueLogs, flipAt(25_000))
	f.edit("00000001/*.sst", flipAt(10))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	f.wantError(f.Scrub(cancelled), context.Canceled)
	f.must(f.Scrub(t.Context()))
	f.crash()
	f.open()
	f.wantContents(hurt, true, Range{0, 10}, Range{20, 100})
	f.wantContents(neighbour, false, Range{0, 100})
	f.wantContents(bystander, true)
}

func TestDoubtOutlivesTheVolumeThatWasCopiedForward(t *testing.T) {
	f := twoVolumes(t)
	f.write(latecomer, 0, 1000)
	f.reopen()
	f.edit(valueLogs, flipAt(25_000))
	f.Drop(latecomer)
	f.settle()
	if left := f.paths("00000002/*"); len(left) > 0 {
		t.Fatalf("left on disk: %v", left)
	}
	f.reopen()
	f.wantContents(hurt, true, Range{0, 10}, Range{20, 100})
	f.wantUnreadable(hurt, 10, ErrDamaged)
	f.write(hurt, 10, 20)
	f.settle()
	f.wantContents(hurt, false, Range{0, 100})
	if left := f.paths("00000002*"); len(left) > 0 {
		t.Errorf("left on disk: %v", left)
	}
}

func TestNewerFormatIsRefusedByName(t *testing.T) {
	raiseVersion := func(path string) error {
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		end := 6 + binary.BigEndian.Uint32(data[2:])
		data[0]++
		binary.BigEndian.PutUint32(data[end:], crc32.Checksum(data[:end], castagnoli))
		return os.WriteFile(path, data, 0o600)
	}
	for _, name := range []string{inventoryName, "00000001.seal", roll} {
		t.Run(name, func(t *testing.T) {
			f := twoVolumes(t)
			f.crash()
			f.edit(name, raiseVersion)
			before := f.paths("*/*")
			_, err := Open(f.opts)
			if !errors.Is(err, errNewerFormat) || !strings.Contains(err.Error(), name) || !strings.Contains(err.Error(), "version 2") {
				t.Errorf("got %v", err)
			}
			if after := f.paths("*/*"); !slices.Equal(before, after) {
				t.Errorf("the files went from %v to %v", before, after)
			}
		})
	}
}
