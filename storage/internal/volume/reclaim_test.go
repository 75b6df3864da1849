package volume

import (
	"testing"
	"time"
)

func TestDiskComesBack(t *testing.T) {
	f := newFixture(t, 4<<20)
	for round := range int64(30) {
		for ledger := range int64(5) {
			f.write(ledger, 200*round, 200*round+200)
		}
		f.write(99, round, round+1)
	}
	for ledger := range int64(5) {
		f.Drop(ledger)
	}
	f.settle()
	limit := f.space.ballastSize + 256<<10
	if allocated, apparent := diskUse(f.opts.Dir); allocated > limit || apparent > limit {
		t.Errorf("%d bytes are allocated and %d apparent, in %v", allocated, apparent, f.paths("*/*"))
	}
	f.reopen()
	f.wantContents(99, false, Range{0, 30})
	f.wantEntries(99, 0, 30)
}

func TestMostlyDeadVolumeIsReclaimedWhileWritesGoOn(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 2000)
	f.write(2, 0, 10)
	f.Drop(1)
	now := f.lastWrite
	f.must(f.maintain(now))
	if f.active == nil {
		t.Fatal("sealed without grace")
	}
	f.must(f.maintain(now.Add(reclaimDelay)))
	f.write(2, 10, 20)
	f.must(f.maintain(now.Add(2 * reclaimDelay)))
	if left := f.paths("00000001*"); len(left) > 0 {
		t.Errorf("left on disk: %v", left)
	}
	f.wantEntries(2, 0, 20)
}

func TestTrickleDoesNotPileUpVolumes(t *testing.T) {
	f := newFixture(t, 0)
	for entry := range int64(3 * mergeCount) {
		f.write(1, entry, entry+1)
		f.settle()
		if seals := f.paths("*.seal"); len(seals) > mergeCount {
			t.Fatalf("%d volumes", len(seals))
		}
	}
	f.wantEntries(1, 0, 3*mergeCount)
}

func TestOpenVolumesAreBoundedAndIdleOnesClosed(t *testing.T) {
	f := newFixture(t, 1000)
	const count = maxOpenVolumes + 4
	for entry := range int64(count) {
		f.write(1, entry, entry+1)
	}
	f.sealers.Wait()
	f.wantEntries(1, 0, count)
	if len(f.openVolumes) != maxOpenVolumes {
		t.Errorf("%d volumes are open", len(f.openVolumes))
	}
	f.settle()
	if len(f.openVolumes) != 0 {
		t.Errorf("%d idle volumes are open", len(f.openVolumes))
	}
}

func TestStoreReclaimsByItself(t *testing.T) {
	f := closedFixture(t, t.TempDir(), 1000)
	s, err := open(f.opts, f.probe, time.Millisecond)
	f.must(err)
	f.Store = s
	defer f.close()
	f.write(1, 0, 10)
	f.Drop(1)
	poll, deadline := time.Tick(time.Millisecond), time.After(time.Minute)
	for len(f.paths("0*")) > 0 {
		select {
		case <-poll:
		case <-deadline:
			t.Fatalf("left on disk: %v", f.paths("0*"))
		}
	}
}
