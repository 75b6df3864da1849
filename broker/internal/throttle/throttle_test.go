package throttle

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

// pass sends entries as fast as the chain lets them, and returns how long that took on the test's clock.
func pass(c Chain, entries int, messages, bytes int64) time.Duration {
	start := time.Now()
	for range entries {
		for pause := c.Pause(); pause > 0; pause = c.Pause() {
			time.Sleep(pause)
		}
		c.Spend(messages, bytes)
	}
	return time.Since(start).Round(time.Second / 10)
}

func TestRates(t *testing.T) {
	for name, c := range map[string]struct {
		limit           Limit
		entries         int
		messages, bytes int64
		want            time.Duration
	}{
		"no limit":                    {Limit{Messages: -1}, 1000, 1000, 1 << 20, 0},
		"a burst of one period":       {Limit{Messages: 10}, 10, 1, 0, 0},
		"messages":                    {Limit{Messages: 10}, 60, 1, 0, 5 * time.Second},
		"a long period":               {Limit{Messages: 2, Period: time.Minute}, 4, 1, 0, time.Minute},
		"the tighter of the two":      {Limit{Messages: 100, Bytes: 1000}, 31, 1, 100, 2 * time.Second},
		"entries above the allowance": {Limit{Bytes: 1000}, 3, 1, 10_000, 19 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var throttle Throttle
				throttle.Set(c.limit)
				if took := pass(Chain{new(Throttle), &throttle}, c.entries, c.messages, c.bytes); took != c.want {
					t.Errorf("took %v, want %v", took, c.want)
				}
			})
		})
	}
}

func TestSettingALimitAgainForgivesNoDebt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var throttle Throttle
		chain := Chain{&throttle}
		throttle.Set(Limit{Bytes: 100})
		chain.Spend(1, 1100)
		throttle.Set(Limit{Bytes: 200})
		if took := pass(chain, 1, 1, 1000); took != 5*time.Second {
			t.Errorf("the debt took %v to pay", took)
		}
		if demand := throttle.Demand(time.Second).Bytes; demand != Unbounded {
			t.Errorf("after being held back, the demand is %d", demand)
		}
		chain.Spend(1, 200)
		if demand := throttle.Demand(2 * time.Second).Bytes; demand != 125 {
			t.Errorf("at 100 bytes a second, the demand is %d", demand)
		}
		throttle.Set(Limit{})
		if pause := chain.Pause(); pause != 0 {
			t.Errorf("with no limit, the pause is %v", pause)
		}
	})
}

func TestSharesAddUpToTheLimitAndAreFair(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		limit := rapid.Int64Range(1000, 1<<40).Draw(t, "limit")
		demands := rapid.SliceOfN(rapid.OneOf(rapid.Int64Range(0, limit), rapid.Just(Unbounded)), 1, 9).Draw(t, "demands")
		parties, total := int64(len(demands)), int64(0)
		for i, own := range demands {
			share := Share(limit, own, slices.Delete(slices.Clone(demands), i, i+1))
			total += share
			if share < min(own, limit/parties) {
				t.Fatalf("party %d gets only %d", i, share)
			}
		}
		if total > limit || total < limit-parties {
			t.Fatalf("the shares add up to %d", total)
		}
	})
}
