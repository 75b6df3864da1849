package throttle

import (
	"math"
	"slices"
)

// Unbounded is the demand of a party that was held back, or of which nothing is known.
const Unbounded = int64(math.MaxInt64)

// Share returns one party's part of a limit that it has in common with others.
// Those that want less than an equal part get what they want, the rest divide
// what is left, and any surplus goes to all alike. Parties that know the same
// demands arrive at parts that add up to the limit.
func Share(limit, own int64, others []int64) int64 {
	demands := append(slices.Clone(others), own)
	slices.Sort(demands)
	parties := int64(len(demands))
	// A party that is idle keeps a little, so that it can start at once.
	least := limit / parties / 10
	left, part := limit, int64(0)
	for i, demand := range demands {
		wanted, equal := max(demand, least), left/(parties-int64(i))
		if wanted > equal {
			return max(1, min(max(own, least), equal))
		}
		left -= wanted
		if demand == own {
			part = wanted
		}
	}
	return max(1, part+left/parties)
}
