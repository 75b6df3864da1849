package events

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

var orders = names.Topic{Persistent: true, Namespace: names.Namespace{Tenant: "acme", Name: "shop"}, Local: "orders"}

// writer is a region that changes global policies, by a clock that may be far from the others'.
type writer struct {
	clock   *hlc.Clock
	history topicSets
	heard   map[int]bool // changes, by their place in the order in which they were made
	lost    []hlc.Stamp
}

func (w *writer) hear(s policySet) {
	var overrides []override
	w.history, _, overrides = w.history.with(s)
	for _, o := range overrides {
		w.lost = append(w.lost, o.lost.Stamp)
	}
	for _, f := range s.Fields {
		w.clock.Observe(f.Stamp)
	}
}

// made is a change, and the earlier ones that its region had heard of.
type made struct {
	policySet
	name  string
	field policyField
	knew  map[int]bool
}

func TestGlobalPoliciesAgreeInAnyOrderOfArrival(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var writers []*writer
		for _, region := range []string{"a", "b", "c"} {
			wall := time.UnixMilli(rapid.Int64Range(1, 4).Draw(t, "wall"))
			writers = append(writers, &writer{clock: hlc.New(region, func() time.Time { return wall }), heard: map[int]bool{}})
		}
		var changes []made
		for i := range rapid.IntRange(1, 25).Draw(t, "changes") {
			w := rapid.SampledFrom(writers).Draw(t, "writer")
			// It hears of each other region's changes in their order, up to some point.
			for _, from := range []string{"a", "b", "c"} {
				upTo := rapid.IntRange(0, len(changes)).Draw(t, "heard")
				for n, c := range changes[:upTo] {
					if c.field.Stamp.Region == from {
						w.hear(c.policySet)
						w.heard[n] = true
					}
				}
			}
			name := rapid.SampledFrom([]string{"x", "y"}).Draw(t, "name")
			value := json.RawMessage(rapid.SampledFrom([]string{"null", "1", "2", "3"}).Draw(t, "value"))
			r := writeRequest{Change: Change{Topic: orders, Global: true, Values: policy.Values{name: value}}, Call: strconv.Itoa(i)}
			e, _ := eventFor(r, w.history, policy.Generations{}, w.clock.Now())
			c := made{policySet: e.Change, name: name, field: e.Change.Fields[name], knew: map[int]bool{}}
			for n := range w.heard {
				c.knew[n] = true
			}
			changes = append(changes, c)
			w.hear(c.policySet)
			w.heard[i] = true
		}

		want := policy.Values{}
		latest := map[string]made{}
		for _, c := range changes {
			if c.field.Stamp.Compare(latest[c.name].field.Stamp) > 0 {
				latest[c.name] = c
				want[c.name] = c.field.Value
				if c.field.Value == nil {
					delete(want, c.name)
				}
			}
		}
		for _, w := range writers {
			// Some arrive twice, and some inside another region's snapshot.
			arriving := slices.Clone(rapid.SampledFrom(writers).Draw(t, "snapshot").history)
			for _, c := range changes {
				arriving = append(arriving, c.policySet)
			}
			for _, s := range rapid.Permutation(arriving).Draw(t, "order") {
				w.hear(s)
			}
			if got := w.history.topicPolicies(policy.Generations{}).Global; !reflect.DeepEqual(got, want) {
				t.Fatalf("got %s, want %s", got, want)
			}
		}
		for _, w := range writers[1:] {
			if !reflect.DeepEqual(w.history, writers[0].history) {
				t.Fatalf("the regions differ:\n%+v\n%+v", w.history, writers[0].history)
			}
		}

		// A change is listed as lost only if one that outranks it was made without hearing of it.
		for _, w := range writers {
			for _, stamp := range w.lost {
				n := slices.IndexFunc(changes, func(c made) bool { return c.field.Stamp == stamp })
				if !slices.ContainsFunc(changes, func(c made) bool {
					return c.name == changes[n].name && c.field.Stamp.Compare(stamp) > 0 && !c.knew[n]
				}) {
					t.Fatalf("change %d is listed as lost, though every later one knew of it", n)
				}
			}
		}
	})
}

func TestOnlyAChangeMadeUnawareIsOverridden(t *testing.T) {
	change := func(sets topicSets, region string, millis int64, value int) policySet {
		r := writeRequest{Change: Change{Topic: orders, Global: true, Values: policy.Values{"x": json.RawMessage(strconv.Itoa(value))}}, Call: fmt.Sprint(region, millis)}
		e, _ := eventFor(r, sets, policy.Generations{}, hlc.Stamp{Millis: millis, Region: region})
		return e.Change
	}
	first := change(nil, "a", 1, 10)
	for what, c := range map[string]struct {
		second     policySet
		overridden bool
	}{
		"knowing of the first": {change(topicSets{first}, "b", 2, 20), false},
		"unaware of it":        {change(nil, "b", 2, 20), true},
		"to the same value":    {change(nil, "b", 2, 10), false},
	} {
		for _, pair := range [][2]policySet{{first, c.second}, {c.second, first}} {
			merged, overrides := merge(pair[0], pair[1])
			if (len(overrides) == 1) != c.overridden || c.overridden && overrides[0].lost.Stamp.Region != "a" {
				t.Errorf("%s: got %+v", what, overrides)
			}
			if _, again := merge(merged, first); len(again) > 0 {
				t.Errorf("%s: a repeat is listed again", what)
			}
		}
	}
}
