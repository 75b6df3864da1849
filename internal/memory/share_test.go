package memory

import (
	"fmt"
	"testing"

	"pgregory.net/rapid"
)

func TestTenantsThatStopWhenFullKeepToTheShare(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const limit, step = 1 << 20, 1 << 10
		share := NewShare("tests", limit)
		charges := make([]Charge, rapid.IntRange(1, 12).Draw(t, "tenants"))
		for i := range charges {
			charges[i].Account = share.Account(fmt.Sprint(i))
		}
		for range 100 {
			c := &charges[rapid.IntRange(0, len(charges)-1).Draw(t, "tenant")]
			steps := rapid.IntRange(-200, 1000).Draw(t, "steps")
			if steps < 0 {
				c.Set(max(c.Bytes()+int64(steps)*step, 0))
			}
			for ; steps > 0 && !c.Account.Full(); steps-- {
				c.Set(c.Bytes() + step)
			}
			if most := int64(limit + limit*full/guaranteed + len(charges)*step); share.Used() > most {
				t.Fatalf("%d bytes are used, want at most %d", share.Used(), most)
			}
			for _, other := range charges {
				if c.Account.Full() && (!c.Account.NearlyFull() || other.Bytes() >= c.Bytes() && !other.Account.Full()) {
					t.Fatalf("a tenant is full with %d bytes, and one with %d is not", c.Bytes(), other.Bytes())
				}
			}
		}
	})
}

func TestASmallTenantGoesOnWhateverAnotherHasLoaded(t *testing.T) {
	shares := Budget(64 << 20).Shares()
	large, small := shares.Topics.Account("large"), shares.Topics.Account("small")
	large.Add(4 << 20)
	small.Add(100 << 10)
	expect := func(when string, largeIsFull bool) {
		t.Helper()
		if large.Full() != largeIsFull || small.NearlyFull() {
			t.Errorf("%s, the large tenant is full: %t; the small one nearly: %t", when, large.Full(), small.NearlyFull())
		}
	}
	expect("with room", false)
	shares.SetShort(true)
	expect("while the node is short", true)
	shares.SetShort(false)
	large.Add(60 << 20)
	expect("beyond the share", true)
}
