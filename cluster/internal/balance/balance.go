// Package balance decides which broker should own a bundle. It is arithmetic only: the caller measures, and carries out
// the moves.
//
// [Place] picks the broker for one bundle, and [Shed] what the most loaded broker should give away.
package balance

import (
	"cmp"
	"slices"
)

const (
	// A bundle weighs 1, and 1 more for each of these.
	topicsPerUnit = 50
	ratePerUnit   = 1000
	// A broker that is short of CPU or memory counts as carrying this much more than it does.
	overloadFactor = 2
	// A broker sheds only when it is this far above the lightest.
	tolerance = 1.25
	// A move must leave its target below this share of what the source had, so that noise cannot reverse it.
	margin = 0.9
)

// Weigh puts bundles, topics and messages per second on one scale.
func Weigh(bundles, topics int, rate float64) float64 {
	return float64(bundles) + float64(topics)/topicsPerUnit + rate/ratePerUnit
}

type Broker struct {
	Name       string
	Weight     float64
	Overloaded bool
}

// effectiveLoad is the weight that the broker would have with some more, scaled up if it is overloaded.
func (b Broker) effectiveLoad(extra float64) float64 {
	if b.Overloaded {
		return (b.Weight + extra) * overloadFactor
	}
	return b.Weight + extra
}

type Bundle struct {
	Weight float64
	// Eligible says which brokers may own it; nil means all.
	Eligible func(broker string) bool
}

// Place picks the broker that would have the lowest load with a bundle, and adds the bundle to its
// weight. Ties go to the earlier one. It returns -1 if none is eligible.
func Place(brokers []Broker, bundle Bundle) int {
	best := -1
	for i, b := range brokers {
		lighter := best < 0 || b.effectiveLoad(bundle.Weight) < brokers[best].effectiveLoad(bundle.Weight)
		if lighter && (bundle.Eligible == nil || bundle.Eligible(b.Name)) {
			best = i
		}
	}
	if best >= 0 {
		brokers[best].Weight += bundle.Weight
	}
	return best
}

// Move gives a bundle, by its place in the list, to another broker.
type Move struct {
	Bundle int
	To     string
}

// Shed returns what a broker should give away of its bundles.
//
// Only the most loaded broker sheds, so that two do not pick the same target
// at once. Each move leaves the target less loaded than the source was, by a
// margin, so no series of moves can lead back to where it began.
func Shed(brokers []Broker, self string, bundles []Bundle) (moves []Move) {
	if len(brokers) < 2 {
		return nil
	}
	source := slices.MaxFunc(brokers, func(a, b Broker) int { return cmp.Compare(a.effectiveLoad(0), b.effectiveLoad(0)) })
	if source.Name != self {
		return nil
	}
	others := slices.DeleteFunc(slices.Clone(brokers), func(b Broker) bool { return b.Name == self })
	mean := 0.0
	for _, b := range brokers {
		mean += b.effectiveLoad(0) / float64(len(brokers))
	}

	heaviestFirst := make([]int, len(bundles))
	for i := range heaviestFirst {
		heaviestFirst[i] = i
	}
	slices.SortStableFunc(heaviestFirst, func(a, b int) int { return cmp.Compare(bundles[b].Weight, bundles[a].Weight) })
	for _, bundle := range heaviestFirst {
		best := Place(others, bundles[bundle])
		if best < 0 {
			continue
		}
		weight, before, target := bundles[bundle].Weight, source.effectiveLoad(0), &others[best]
		if before > mean && before > tolerance*target.effectiveLoad(-weight) && target.effectiveLoad(0) < margin*before {
			source.Weight -= weight
			moves = append(moves, Move{Bundle: bundle, To: target.Name})
		} else {
			target.Weight -= weight
		}
	}
	return moves
}
