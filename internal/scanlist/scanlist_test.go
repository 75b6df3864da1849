package scanlist

import (
	"slices"
	"testing"
)

// idleList returns a list of the numbers below count, none of which has been active lately.
func idleList(count int) (*List[int], []Handle[int]) {
	r, seats := &List[int]{}, make([]Handle[int], count)
	for i := range seats {
		r.Add(&seats[i], i)
	}
	for range activeRounds {
		r.Round()
	}
	return r, seats
}

func TestFewMembersAreInEveryRoundOnce(t *testing.T) {
	r, seats := idleList(4)
	seats[1].MarkActive()
	seats[2].MarkActive()
	seats[2].Remove()
	seats[2].Remove()
	seats[2].MarkActive()
	for range 2 * activeRounds {
		if round := slices.Sorted(slices.Values(r.Round())); !slices.Equal(round, []int{0, 1, 3}) {
			t.Fatalf("a round has %v", round)
		}
	}
}

func TestQuietMembersTakeTurnsAndStirredOnesDoNotWait(t *testing.T) {
	const turns = 4 * activeRounds
	r, seats := idleList(turns * idlePerRound)
	seats[7].MarkActive()
	seen := map[int]int{}
	for range turns {
		round := r.Round()
		if len(round) > idlePerRound+1 {
			t.Fatalf("a round has %d members", len(round))
		}
		for _, member := range round {
			seen[member]++
		}
	}
	if len(seen) != len(seats) || seen[7] != activeRounds+1 {
		t.Fatalf("%d of %d members had a turn, and the stirred one had %d", len(seen), len(seats), seen[7])
	}
}
