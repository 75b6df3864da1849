package balance

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// region is the weights of each broker's bundles.
type region struct {
	bundles    [][]float64
	overloaded []bool
}

// round lets each broker shed, on readings that are off by up to noise, and returns how many bundles moved.
func (r *region) round(noise func() float64) (moved int) {
	brokers, seen := make([]Broker, len(r.bundles)), make([][]Bundle, len(r.bundles))
	for i, weights := range r.bundles {
		brokers[i] = Broker{Name: fmt.Sprint(i), Overloaded: i < len(r.overloaded) && r.overloaded[i]}
		for _, weight := range weights {
			seen[i] = append(seen[i], Bundle{Weight: 1 + (weight-1)*(1+noise())})
			brokers[i].Weight += seen[i][len(seen[i])-1].Weight
		}
	}
	for i, source := range brokers {
		for _, move := range Shed(brokers, source.Name, seen[i]) {
			to := slices.IndexFunc(brokers, func(b Broker) bool { return b.Name == move.To })
			r.bundles[to] = append(r.bundles[to], r.bundles[i][move.Bundle])
			r.bundles[i][move.Bundle] = 0
			moved++
		}
		r.bundles[i] = slices.DeleteFunc(r.bundles[i], func(weight float64) bool { return weight == 0 })
	}
	return moved
}

func exact() float64 { return 0 }

func (r *region) settle(t interface{ Fatalf(string, ...any) }) {
	for rounds := 0; r.round(exact) > 0; rounds++ {
		if rounds > 100 {
			t.Fatalf("bundles still move after %d rounds: %v", rounds, r.bundles)
		}
	}
}

func (r *region) counts() (counts []int) {
	for _, weights := range r.bundles {
		counts = append(counts, len(weights))
	}
	return counts
}

func idle(count int) []float64 { return slices.Repeat([]float64{1}, count) }

func TestSettlesOnAFairShare(t *testing.T) {
	for name, c := range map[string]struct {
		region region
		want   []int
	}{
		"a new node":                 {region{bundles: [][]float64{idle(6), idle(6), nil}}, []int{4, 4, 4}},
		"a node that is back":        {region{bundles: [][]float64{idle(2), idle(2), nil}}, []int{1, 2, 1}},
		"as even as it can be":       {region{bundles: [][]float64{idle(2), idle(1), idle(1)}}, []int{2, 1, 1}},
		"an overloaded node":         {region{bundles: [][]float64{idle(5), idle(5), idle(5)}, overloaded: []bool{true}}, []int{3, 6, 6}},
		"two busy bundles together":  {region{bundles: [][]float64{{40, 40}, nil}}, []int{1, 1}},
		"one bundle that is too big": {region{bundles: [][]float64{{90}, idle(3)}}, []int{1, 3}},
	} {
		c.region.settle(t)
		if !slices.Equal(c.region.counts(), c.want) {
			t.Errorf("%s: the brokers have %v bundles, want %v", name, c.region.counts(), c.want)
		}
	}
}

func TestNothingFlaps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		weight := rapid.OneOf(rapid.Just(1.0), rapid.Float64Range(1, 100))
		r := region{
			bundles:    rapid.SliceOfN(rapid.SliceOfN(weight, 0, 20), 2, 6).Draw(t, "bundles"),
			overloaded: rapid.SliceOfN(rapid.Bool(), 0, 3).Draw(t, "overloaded"),
		}
		r.settle(t)

		// Noisy readings may tip a few more moves that were nearly due, and then no more.
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		moved, bundles := 0, 0
		for range 300 {
			moved += r.round(func() float64 { return 0.1*random.Float64() - 0.05 })
		}
		for _, count := range r.counts() {
			bundles += count
		}
		if moved > bundles {
			t.Fatalf("5%% noise moved %d bundles %d times", bundles, moved)
		}
	})
}

func TestPlaceSpreadsFromTheLeastLoaded(t *testing.T) {
	brokers := []Broker{{Weight: 3}, {Weight: 1}, {Weight: 1, Overloaded: true}}
	var got []int
	for range 5 {
		got = append(got, Place(brokers, Bundle{Weight: 1}))
	}
	if want := []int{1, 1, 0, 1, 2}; !slices.Equal(got, want) {
		t.Errorf("placed on %v, want %v", got, want)
	}
}
