package storage

import (
	"reflect"
	"testing"

	"pgregory.net/rapid"
)

func TestAttributesMergeInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		regions := []string{"a", "b", "c"}
		held := map[string]*Attributes{}
		for range rapid.IntRange(0, 20).Draw(t, "steps") {
			region, text := rapid.SampledFrom(regions).Draw(t, "region"), rapid.SampledFrom(regions).Draw(t, "value")
			change := map[string]*Attributes{
				"type": held[region].WithType(region, text), "properties": held[region].WithProperties(region, map[string]string{"k": text}),
			}[rapid.SampledFrom([]string{"type", "properties", "exchange"}).Draw(t, "step")]
			if change == nil {
				held[region] = held[region].merge(held[text])
				continue
			}
			held[region] = held[region].merge(change)
			if !reflect.DeepEqual(held[region], change) {
				t.Fatalf("a region's own change %v gave %v", change, held[region])
			}
		}
		one, other := held["a"].merge(held["b"]).merge(held["c"]), held["c"].merge(held["b"].merge(held["a"]))
		if !reflect.DeepEqual(one, other) || one.merge(other) != one {
			t.Fatalf("%v and %v differ", one, other)
		}
	})
}
