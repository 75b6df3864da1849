package messageid

import (
	"cmp"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/storage"
)

func drawID(t *rapid.T) portableID {
	return portableID{
		order: rapid.Int64Range(0, orderOf(maxEpoch(), 1<<40)).Draw(t, "order"), logTag: rapid.Uint16Range(0, 1<<15-1).Draw(t, "tag"),
		entryKey: entryKey{rapid.Uint64Range(0, keyMask).Draw(t, "number"), rapid.Bool().Draw(t, "unnumbered")}, adjust: unadjusted,
	}
}

func TestIDsSurviveWhatClientsDoWithThem(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		i, other := drawID(t), drawID(t)
		for change, s := range map[int64]adjustment{-1: minusOne, 0: unadjusted, 1: plusOne} {
			p := i.encode()
			p.Entry += change
			if got, err := decode(p); !p.Portable() || p.WithFailoverEpoch(7) != p || err != nil || got != i.adjusted(s) {
				t.Fatalf("%+v with %d added reads as %+v, %v", i, change, got, err)
			}
		}
		if want := cmp.Compare(i.order, other.order); want != 0 && cmp.Compare(i.encode().Ledger, other.encode().Ledger) != want {
			t.Fatalf("%+v and %+v are out of order", i, other)
		}
		index := rapid.Int64Range(0, 1<<40).Draw(t, "index")
		if epoch := epochAbove(i.order, index); orderOf(epoch, index) <= i.order || epoch > 0 && orderOf(epoch-1, index) > i.order {
			t.Fatalf("%d is not the lowest epoch that puts index %d above %d", epoch, index, i.order)
		}
	})
}

func FuzzDecode(f *testing.F) {
	f.Add(int64(storage.PortableBit+77), int64(storage.PortableBit+9))
	f.Fuzz(func(t *testing.T, ledger, entry int64) {
		p := storage.Position{Ledger: ledger, Entry: entry}
		if i, err := decode(p); p.Portable() && err == nil && i.encode() != p {
			t.Fatalf("%v reads as %+v, which is written %v", p, i, i.encode())
		}
	})
}

func TestTheClockKeepsStepWithAFasterOneThatItBelieves(t *testing.T) {
	c := epochClock{started: time.Now()}
	ahead := c.now() + ticks(time.Hour)
	c.observe(ahead)
	c.observe(ahead - 1000)
	c.observe(maxEpoch() + ticks(time.Hour))
	c.observeSubscription(ahead + ticks(2*maxStep))
	c.started = c.started.Add(-time.Minute)
	if got := c.now() - ahead; got < ticks(time.Minute) || got > ticks(30*time.Minute) {
		t.Fatalf("a minute later it is %v beyond what it heard", time.Duration(got)*storage.LedgerTick)
	}
}
