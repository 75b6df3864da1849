package volume

import (
	"errors"
	"testing"
)

// fill writes to two ledgers, three parts to one, until the store refuses. It returns the rounds that succeeded.
func (f *fixture) fill(large, small int64) (rounds int64) {
	f.t.Helper()
	for ; ; rounds++ {
		err := f.send(f.batch(large, 300*rounds, 300*rounds+300))
		if err == nil {
			err = f.send(f.batch(small, 100*rounds, 100*rounds+100))
		}
		if f.overran.Load() {
			f.t.Fatalf("the store wrote to a full disk")
		}
		if err != nil {
			f.wantError(err, ErrFull)
			return rounds
		}
	}
}

func TestWritesStopBeforeTheDiskIsFullAndResume(t *testing.T) {
	f := newFixture(t, 0)
	f.leave(f.space.reserve + 5<<20)
	rounds := f.fill(1, 2)
	f.wantError(f.Writable(), ErrFull)
	f.must(f.barrier())
	f.wantEntries(1, 0, 300*rounds)

	urgent := int64(0)
	for ; ; urgent++ {
		b := f.batch(3, 500*urgent, 500*urgent+500)
		b.Urgent = true
		if err := f.send(b); err != nil {
			f.wantError(err, ErrFull)
			break
		}
	}
	if free := f.space.measure(); urgent < 10 || free < f.space.reserve/2-slack {
		t.Errorf("%d urgent batches left %d bytes of a reserve of %d", urgent, free, f.space.reserve)
	}

	f.taken.Store(0)
	f.settle()
	f.must(f.Writable())
	f.write(4, 0, 10)
}

func TestFullDiskIsReclaimedFromTheActiveVolume(t *testing.T) {
	f := newFixture(t, 0)
	f.leave(f.space.reserve + 6<<20)
	rounds := f.fill(1, 2)
	if f.active == nil || len(f.paths("*.seal")) > 0 {
		t.Fatal("the dead data should be in the active volume")
	}
	f.Drop(1)
	for range 2 {
		f.must(f.maintain(f.lastWrite)) // neither idleness nor grace is waited for
	}
	f.must(f.Writable())
	f.wantEntries(2, 0, 100*rounds)
	if f.overran.Load() {
		t.Error("the store wrote to a full disk")
	}
}

func TestBallastPaysForRecoveryOnAFullDisk(t *testing.T) {
	f := newFixture(t, 0)
	f.settle()
	f.write(1, 0, 100)
	f.crash()
	f.leave(0)
	f.open()
	f.wantEntries(1, 0, 100)
	f.wantError(f.Writable(), ErrFull)
	if len(f.paths(ballastName)) > 0 || f.overran.Load() {
		t.Error("the ballast was not given up first")
	}
	f.taken.Store(0)
	f.settle()
	if len(f.paths(ballastName)) == 0 {
		t.Error("the ballast was not made again")
	}
}

func TestRecoveryWaitsForSpace(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 100)
	f.write(2, 0, 100)
	f.crash()
	f.leave(0)
	f.open()
	f.wantUnreadable(1, 0, ErrDamaged)
	f.Drop(2)
	f.settle()
	f.taken.Store(0)
	f.settle()
	f.wantContents(1, false, Range{0, 100})
	f.wantContents(2, false)
	f.wantEntries(1, 0, 100)
}

func TestVolumeIsNotSealedWithoutRoomForItsTable(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 100)
	f.leave(0)
	if err := f.maintain(f.lastWrite.Add(idleAfter)); !errors.Is(err, ErrFull) || f.overran.Load() {
		t.Errorf("got %v", err)
	}
	f.wantEntries(1, 0, 100)
	f.taken.Store(0)
	f.settle()
	if len(f.paths("*.seal")) != 1 {
		t.Error("the volume was not sealed once there was room")
	}
}

func TestReserveFitsTheFileSystem(t *testing.T) {
	for _, c := range []struct{ total, asked, want int64 }{
		{1 << 40, defaultReserve, defaultReserve},
		{1 << 30, defaultReserve, 128 << 20},
		{32 << 20, defaultReserve, minReserve},
		{16 << 30, 10 << 30, 10 << 30},
	} {
		sp, err := newSpace(func() (int64, int64, error) { return c.total, c.total, nil }, c.asked, "")
		if err != nil || sp.reserve != c.want {
			t.Errorf("%+v: got %d, %v", c, sp.reserve, err)
		}
	}
}
