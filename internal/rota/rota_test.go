package rota

import (
	"slices"
	"testing"
)

// quietRota returns a rota of the numbers below count, none of which has been stirred lately.
func quietRota(count int) (*Rota[int], []Seat[int]) {
	r, seats := &Rota[int]{}, make([]Seat[int], count)
	for i := range seats {
		r.Join(&seats[i], i)
	}
	for range attention {
		r.Round()
	}
	return r, seats
}

func TestFewMembersAreInEveryRoundOnce(t *testing.T) {
	r, seats := quietRota(4)
	seats[1].Stir()
	seats[2].Stir()
	seats[2].Leave()
	seats[2].Leave()
	seats[2].Stir()
	for range 2 * attention {
		if round := slices.Sorted(slices.Values(r.Round())); !slices.Equal(round, []int{0, 1, 3}) {
			t.Fatalf("a round has %v", round)
		}
	}
}

func TestQuietMembersTakeTurnsAndStirredOnesDoNotWait(t *testing.T) {
	const turns = 4 * attention
	r, seats := quietRota(turns * quietPerRound)
	seats[7].Stir()
	seen := map[int]int{}
	for range turns {
		round := r.Round()
		if len(round) > quietPerRound+1 {
			t.Fatalf("a round has %d members", len(round))
		}
		for _, member := range round {
			seen[member]++
		}
	}
	if len(seen) != len(seats) || seen[7] != attention+1 {
		t.Fatalf("%d of %d members had a turn, and the stirred one had %d", len(seen), len(seats), seen[7])
	}
}
