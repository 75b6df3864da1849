package policy_test

import (
	"testing"

	"github.com/geminga-mq/geminga/policy"
)

// Clients may have followed the step that loses. They drop the winner's messages unless its ids are higher.
func TestTheRegionThatWinsTheClientsHasTheHighestCount(t *testing.T) {
	toB, toC := policy.Move{From: "a", To: "b"}, policy.Move{From: "a", To: "c"}
	for what, race := range map[string]func(first, second *policy.Catalog) (winner string){
		"two forced moves": func(first, second *policy.Catalog) string {
			must(t, first.ForceMove(t.Context(), shop, toB, policy.Cause{}))
			stampLater(t, first, second)
			must(t, second.ForceMove(t.Context(), shop, toC, policy.Cause{}))
			return "c"
		},
		"a move that is ended and called off": func(first, second *policy.Catalog) string {
			must(t, first.BeginMove(t.Context(), shop, toB, policy.Cause{}))
			heal(t, first, second)
			must(t, first.FinishMove(t.Context(), shop, toB))
			stampLater(t, first, second)
			must(t, second.CancelMove(t.Context(), shop, policy.Cause{}))
			return "a"
		},
	} {
		first, second := seeded(t, "a"), seeded(t, "b")
		winner := race(first, second)
		heal(t, first, second)
		f := first.Failover(shop)
		if f.Home("a") != winner || f.Counts[winner] <= f.Counts["b"] {
			t.Errorf("%s: the clients are in %s, and the counts are %v", what, f.Home("a"), f.Counts)
		}
		must(t, first.ForceMove(t.Context(), shop, policy.Move{From: winner, To: "b"}, policy.Cause{}))
		if next := first.Failover(shop).Counts; next[winner] != f.Counts[winner] || next["b"] <= next[winner] {
			t.Errorf("%s: the next move takes the counts from %v to %v", what, f.Counts, next)
		}
	}
}

func TestANamespaceIsMovedAnyNumberOfTimes(t *testing.T) {
	c, move := seeded(t, "a"), policy.Move{From: "a", To: "b"}
	for range 1<<10 + 1 {
		must(t, c.ForceMove(t.Context(), shop, move, policy.Cause{}))
		move.From, move.To = move.To, move.From
	}
	if f := c.Failover(shop); f.Home("a") != "b" || f.Counts["b"] != policy.MaxMoves {
		t.Errorf("the clients are in %s, and the counts are %v", f.Home("a"), f.Counts)
	}
}

// A source that is cut off calls a move off by itself, possibly long after the clients have been sent to the target.
func TestAnAutomaticCallOffYieldsToAnEndThatItHadNotHeardOf(t *testing.T) {
	move := policy.Move{From: "a", To: "b"}
	for _, automatic := range []bool{true, false} {
		for what, end := range map[string]func(*policy.Catalog) error{
			"forced":   func(c *policy.Catalog) error { return c.ForceMove(t.Context(), shop, move, policy.Cause{}) },
			"finished": func(c *policy.Catalog) error { return c.FinishMove(t.Context(), shop, move) },
		} {
			source, target := seeded(t, "a"), seeded(t, "b")
			must(t, source.BeginMove(t.Context(), shop, move, policy.Cause{}))
			heal(t, source, target)
			must(t, end(target))
			stampLater(t, target, source)
			must(t, source.CancelMove(t.Context(), shop, policy.Cause{Automatic: automatic}))
			if f := source.Failover(shop); f.Unfinished() != nil {
				t.Errorf("%s: the source has not called the move off: %v", what, f.Last)
			}
			heal(t, source, target)
			for _, c := range []*policy.Catalog{source, target} {
				if f := c.Failover(shop); (f.Home("a") == "b") != automatic {
					t.Errorf("%s, and called off with automatic %t: the clients are in %s", what, automatic, f.Home("a"))
				}
			}
		}
	}
}
