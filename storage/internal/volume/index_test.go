package volume

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// zeroAt is a write that never reached the disk.
func zeroAt(offset, size int64) func(string) error {
	return func(path string) error {
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = file.WriteAt(make([]byte, size), offset)
		return err
	}
}

func (f *fixture) rosterNow() (restore func()) {
	data, err := os.ReadFile(f.active.volume.rosterPath())
	f.must(err)
	path := f.active.volume.rosterPath()
	return func() { f.must(os.WriteFile(path, data, 0o600)) }
}

// Whatever a loss of power leaves of the index, the roster and the commit under way, every
// acknowledged entry is there, and nothing is in doubt.
func TestPowerLossKeepsWhatWasAcknowledged(t *testing.T) {
	fewCases(t)
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(root, "")
		if err != nil {
			t.Fatal(err)
		}
		f := closedFixture(t, dir, 0)
		size := rapid.SampledFrom([]int{0, 100, 40_000}).Draw(t, "size")
		f.size = func(_, _ int64) int { return size }
		f.open()
		var acknowledged int64
		var rosters []func()
		for range rapid.IntRange(1, 6).Draw(t, "commits") {
			f.write(1, acknowledged, acknowledged+5)
			acknowledged += 5
			rosters = append(rosters, f.rosterNow())
		}
		start := f.active.valueLog.End
		f.write(1, acknowledged, acknowledged+10)
		end := f.active.valueLog.End
		f.crash()

		rosters[rapid.IntRange(0, len(rosters)-1).Draw(t, "roster")]()
		f.edit("*/*.mem", zeroAt(rapid.Int64Range(0, 2000).Draw(t, "hole in the index"), 64))
		if rapid.Bool().Draw(t, "torn") {
			f.edit("*/*.vlog", zeroAt(rapid.Int64Range(start, end-1).Draw(t, "tear"), 512))
		}
		for range 2 {
			f.open()
			h := f.Contents(1)
			if h.Doubtful || len(h.Ranges) == 0 || h.Ranges[0].First != 0 || h.Ranges[0].End < acknowledged {
				t.Fatalf("holding %+v, with %d entries acknowledged", h, acknowledged)
			}
			for _, r := range h.Ranges {
				f.wantEntries(1, r.First, r.End)
			}
			f.wantUnreadable(1, h.Ranges[0].End, ErrAbsent)
			f.close()
		}
	})
}

func TestDamageBeforeTheLastCommitIsNoTear(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 10)
	staleRoster := f.rosterNow()
	f.write(1, 10, 20)
	f.write(1, 20, 30)
	f.crash()
	staleRoster()
	f.edit("*/*.vlog", flipAt(15_000))
	f.open()
	f.wantUnreadable(1, 10, ErrDamaged)
	f.wantEntries(1, 20, 30)
}

func TestIndexIsMadeAgainAcrossValueLogs(t *testing.T) {
	f := closedFixture(t, t.TempDir(), 0)
	f.capacity = 16 << 30
	f.size = func(_, _ int64) int { return 5 << 20 }
	f.open()
	f.write(1, 0, 15)
	f.crash()
	f.edit("*/*.mem", os.Remove)
	f.open()
	f.wantContents(1, false, Range{0, 15})
	f.wantEntries(1, 12, 15)
}

// A commit that finds the disk full has named its ledgers, and sealing then counts.
func TestARosterCountsOnlyTheNamesThatItHasWritten(t *testing.T) {
	f := closedFixture(t, t.TempDir(), 0)
	r, err := createRoster(filepath.Join(f.opts.Dir, "roster"))
	f.must(err)
	defer r.file.Close()
	r.name(1)
	f.must(r.flush())
	r.name(2)
	f.must(r.count(100))
	if ledgers, _, err := readRoster(r.file.Name()); err != nil || !slices.Equal(ledgers, []int64{1}) {
		t.Fatalf("it names %v: %v", ledgers, err)
	}
}

func TestCheckpointsDoNotWaitForMaintenance(t *testing.T) {
	f := closedFixture(t, t.TempDir(), 0)
	var err error
	f.Store, err = open(f.opts, f.probe, time.Millisecond)
	f.must(err)
	defer f.close()
	f.maintenanceMu.Lock() // as while a large volume is copied
	defer f.maintenanceMu.Unlock()
	f.write(1, 0, 10)
	checkpointed := func() bool {
		f.writeMu.Lock()
		defer f.writeMu.Unlock()
		return f.active.checkpointed > 0
	}
	for deadline := time.Now().Add(10 * time.Second); !checkpointed(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("there was no checkpoint")
		}
	}
}
