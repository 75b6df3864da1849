package storage

import (
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/stored"
)

func TestMarksActAsAMapAndAreReadInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var marks Marks
		model := map[Origin]uint64{}
		for range rapid.IntRange(0, 12).Draw(t, "changes") {
			origin := Origin{rapid.SampledFrom([]string{"east", "west"}).Draw(t, "region"), rapid.Uint64Range(1, 3).Draw(t, "incarnation")}
			if mark := rapid.Uint64Range(0, 5).Draw(t, "mark"); rapid.Bool().Draw(t, "raise") {
				marks.Raise(origin, mark)
				model[origin] = max(model[origin], mark)
			} else {
				marks.Set(origin, mark)
				model[origin] = mark
			}
		}
		if len(marks) != len(model) || !maps.Equal(maps.Collect(marks.All()), model) {
			t.Fatalf("got %v, want %v", marks, model)
		}
		fields := stored.Read(rapid.Permutation(slices.Clone(marks)).Draw(t, "order").append(nil))
		read := readMarks(&fields)
		for origin, mark := range model {
			if got, named := read.Lookup(origin); !named || got != mark || !read.Equal(marks) {
				t.Fatalf("read %v, want %v", read, model)
			}
		}
	})
}
