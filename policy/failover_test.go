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
			must(t, first.Failovers.ForceMove(t.Context(), shop, toB, policy.MoveCause{}))
			stampLater(t, first, second)
			must(t, second.Failovers.ForceMove(t.Context(), shop, toC, policy.MoveCause{}))
			return "c"
		},
		"a move that is ended and called off": func(first, second *policy.Catalog) string {
			must(t, first.Failovers.BeginMove(t.Context(), shop, toB, policy.MoveCause{}))
			heal(t, first, second)
			must(t, first.Failovers.FinishMove(t.Context(), shop, toB))
			stampLater(t, first, second)
			must(t, second.Failovers.CancelMove(t.Context(), shop, policy.MoveCause{}))
			return "a"
		},
	} {
		first, second := seedRecord(t, "a"), seedRecord(t, "b")
		winner := race(first, second)
		heal(t, first, second)
		f := first.Failovers.Get(shop)
		if f.Home("a") != winner || f.Epochs[winner] <= f.Epochs["b"] {
			t.Errorf("%s: the clients are in %s, and the counts are %v", what, f.Home("a"), f.Epochs)
		}
		must(t, first.Failovers.ForceMove(t.Context(), shop, policy.Move{From: winner, To: "b"}, policy.MoveCause{}))
		if next := first.Failovers.Get(shop).Epochs; next[winner] != f.Epochs[winner] || next["b"] <= next[winner] {
			t.Errorf("%s: the next move takes the counts from %v to %v", what, f.Epochs, next)
		}
	}
}

func TestANamespaceIsMovedAnyNumberOfTimes(t *testing.T) {
	c, move := seedRecord(t, "a"), policy.Move{From: "a", To: "b"}
	for range 1<<10 + 1 {
		must(t, c.Failovers.ForceMove(t.Context(), shop, move, policy.MoveCause{}))
		move.From, move.To = move.To, move.From
	}
	if f := c.Failovers.Get(shop); f.Home("a") != "b" || f.Epochs["b"] != policy.MaxFailoverEpoch {
		t.Errorf("the clients are in %s, and the counts are %v", f.Home("a"), f.Epochs)
	}
}

// A source that is cut off calls a move off by itself, possibly long after the clients have been sent to the target.
func TestAnAutomaticCallOffYieldsToAnEndThatItHadNotHeardOf(t *testing.T) {
	move := policy.Move{From: "a", To: "b"}
	for _, automatic := range []bool{true, false} {
		for what, end := range map[string]func(*policy.Catalog) error{
			"forced": func(c *policy.Catalog) error {
				return c.Failovers.ForceMove(t.Context(), shop, move, policy.MoveCause{})
			},
			"finished": func(c *policy.Catalog) error { return c.Failovers.FinishMove(t.Context(), shop, move) },
		} {
			source, target := seedRecord(t, "a"), seedRecord(t, "b")
			must(t, source.Failovers.BeginMove(t.Context(), shop, move, policy.MoveCause{}))
			heal(t, source, target)
			must(t, end(target))
			stampLater(t, target, source)
			must(t, source.Failovers.CancelMove(t.Context(), shop, policy.MoveCause{Automatic: automatic}))
			if f := source.Failovers.Get(shop); f.UnfinishedMove() != nil {
				t.Errorf("%s: the source has not called the move off: %v", what, f.LastMove)
			}
			heal(t, source, target)
			for _, c := range []*policy.Catalog{source, target} {
				if f := c.Failovers.Get(shop); (f.Home("a") == "b") != automatic {
					t.Errorf("%s, and called off with automatic %t: the clients are in %s", what, automatic, f.Home("a"))
				}
			}
		}
	}
}
