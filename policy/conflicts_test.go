package policy_test

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func limitProducers(t *testing.T, c *policy.Catalog, name names.Namespace, limit int) error {
	return c.Namespaces.SetPolicies(t.Context(), name, policy.Policies{MaxProducers: &limit}.Values())
}

// pull passes on what one region holds and the other lacks, in that direction alone.
func pull(t *testing.T, to, from *policy.Catalog) {
	t.Helper()
	batches, err := from.Differences(to.Digest())
	must(t, err)
	for _, batch := range batches {
		must(t, to.Merge(t.Context(), batch))
	}
}

func conflictsOf(t *testing.T, c *policy.Catalog) []policy.Conflict {
	t.Helper()
	conflicts, err := c.Conflicts.List(t.Context())
	must(t, err)
	return conflicts
}

// expectConflicts heals, and compares what each region lists with lines of "kind subject field lost kept".
func expectConflicts(t *testing.T, a, b *policy.Catalog, want ...string) {
	t.Helper()
	heal(t, a, b)
	for _, c := range []*policy.Catalog{a, b} {
		var got []string
		for _, x := range conflictsOf(t, c) {
			got = append(got, strings.TrimSpace(fmt.Sprintln(x.Kind, x.Subject, x.Field, x.Lost.Value, x.Kept.Value)))
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Fatalf("got conflicts %q, want %q", got, want)
		}
	}
}

// stampLater makes b's next change later than all of a's, which it does not hear of.
func stampLater(t *testing.T, a, b *policy.Catalog) {
	must(t, a.Tenants.SetLimit(t.Context(), "acme", policy.Bandwidth, 0), b.Merge(t.Context(), a.ExportTopicRecords(names.Topic{Namespace: names.Namespace{Tenant: "acme"}})))
}

func TestOnlyAConcurrentChangeIsAConflict(t *testing.T) {
	a, b := seedRecord(t, "a"), seedRecord(t, "b")
	must(t, limitProducers(t, a, shop, 1))
	heal(t, a, b)
	must(t, limitProducers(t, b, shop, 2), limitProducers(t, b, shop, 3), retain(t, a, shop, forever), retain(t, b, shop, forever))
	expectConflicts(t, a, b)

	must(t, limitProducers(t, a, shop, 4))
	stampLater(t, a, b)
	must(t, limitProducers(t, b, shop, 5))
	pull(t, a, b) // so the losing value never reaches b
	expectConflicts(t, a, b, "overridden namespace/acme/shop maxProducersPerTopic 4 5")
	if got := conflictsOf(t, b)[0]; got.Lost.Region != "a" || got.Kept.Region != "b" || got.FoundBy != "a" {
		t.Errorf("got %+v", got)
	}
}

func TestReplacingAWholeTenantOverridesOnlyWhatItChanges(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	must(t, a.Tenants.Create(ctx, policy.Tenant{Name: "zeta", Regions: []string{"a"}, AdminRoles: []string{"old"}}))
	heal(t, a, b)
	must(t, a.Tenants.Update(ctx, policy.Tenant{Name: "zeta", Regions: []string{"a"}, AdminRoles: []string{"new"}}),
		b.Tenants.Update(ctx, policy.Tenant{Name: "zeta", Regions: both, AdminRoles: []string{"old"}}))
	expectConflicts(t, a, b)
	if got, _ := a.Tenants.Get("zeta"); !slices.Equal(got.Regions, both) || got.AdminRoles[0] != "new" {
		t.Errorf("got %+v", got)
	}
}

func TestTheSmallerPartitionCountIsWhatIsOverridden(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	must(t, a.Partitions.Create(ctx, orders, 10))
	stampLater(t, a, b)
	must(t, b.Partitions.Create(ctx, orders, 9))
	const conflict = "overridden persistent://acme/shop/orders partitions 9 10"
	expectConflicts(t, a, b, conflict)
	must(t, b.Partitions.Grow(ctx, orders, 11))
	expectConflicts(t, a, b, conflict)
}

func TestADeleteOverridesOnlyWhatItHadNotHeardOf(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	known := orders
	known.Local = "known"
	must(t, retain(t, b, shop, forever), b.Partitions.Create(ctx, known, 2))
	heal(t, a, b)
	must(t, a.Namespaces.Delete(ctx, shop), a.Tenants.Delete(ctx, "acme"))
	must(t, limitProducers(t, b, shop, 7), b.Namespaces.SetPolicies(ctx, shop, policy.Values{"deduplication": nil}), b.Partitions.Create(ctx, orders, 3))
	pull(t, b, a)
	expectConflicts(t, a, b, "overridden namespace/acme/shop maxProducersPerTopic 7", "overridden persistent://acme/shop/orders partitions 3")
}

func TestAnImpossibleChangeIsListedUntilItIsPutRight(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	wide := policy.Namespace{Name: names.Namespace{Tenant: "acme", Name: "wide"}, Replication: both}
	must(t, a.Namespaces.Delete(ctx, shop), a.Tenants.Update(ctx, policy.Tenant{Name: "acme", Regions: []string{"a"}}), b.Namespaces.Create(ctx, wide))
	expectConflicts(t, a, b, `impossible namespace/acme/wide replication "b"`)
	if peers := a.Namespaces.PeersOf(wide.Name, both, "a"); peers != nil {
		t.Errorf("data would go to %v, which the tenant does not allow", peers)
	}
	must(t, b.Namespaces.SetReplication(ctx, wide.Name, []string{"a"}))
	expectConflicts(t, a, b)
}

func TestNotedConflictsAreDurableBoundedAndListedOnce(t *testing.T) {
	node := regiontest.Named(t, "a")
	c := open(t, node)
	for i := range 203 {
		conflict := policy.Conflict{Kind: policy.Impossible, Subject: strconv.Itoa(i)}
		if i == 202 {
			conflict.Reason = strings.Repeat("é", 9999)
			must(t, c.Conflicts.Record(t.Context(), conflict))
		}
		must(t, c.Conflicts.Record(t.Context(), conflict))
	}
	got := conflictsOf(t, open(t, node))
	if len(got) != 200 || got[0].Subject != "3" || got[199].Subject != "202" || len(got[199].Reason) > 600 {
		t.Fatalf("got %d, from %+v to %+v", len(got), got[0], got[len(got)-1])
	}
}

// world is three regions that change one tenant at random and hear of each other now and then.
type world struct {
	t       *testing.T
	random  *rand.Rand
	regions []*policy.Catalog
	topic   names.Topic
	marks   []uint64
	sent    [][]byte // every state of every record
}

func (w *world) change(c *policy.Catalog) error {
	ctx, name, n := w.t.Context(), w.topic.Namespace, w.random.IntN(5)+1
	some := [][]string{{"a"}, {"b"}, both}[n%3]
	changes := []func() error{
		func() error { return c.Tenants.Create(ctx, policy.Tenant{Name: name.Tenant, Regions: both}) },
		func() error { return c.Tenants.Update(ctx, policy.Tenant{Name: name.Tenant, Regions: some}) },
		func() error { return c.Tenants.SetLimit(ctx, name.Tenant, policy.DefaultTTL, int64(n)) },
		func() error { return c.Tenants.Delete(ctx, name.Tenant) },
		func() error { return c.Namespaces.Create(ctx, policy.Namespace{Name: name, Replication: both}) },
		func() error { return c.Namespaces.SetReplication(ctx, name, some) },
		func() error { return limitProducers(w.t, c, name, n) },
		func() error { return c.Namespaces.SetPolicies(ctx, name, policy.Values{"maxProducersPerTopic": nil}) },
		func() error {
			return c.Namespaces.SetPolicies(ctx, name, policy.Policies{Properties: map[string]string{some[0]: fmt.Sprint(n)}}.Values())
		},
		func() error { return c.Namespaces.Delete(ctx, name) },
		func() error { return c.Partitions.Create(ctx, w.topic, n) },
		func() error { return c.Partitions.Grow(ctx, w.topic, n) },
		func() error { return c.Deletes.DeleteTopic(ctx, w.topic, some, map[string]uint64{"origin": uint64(n)}) },
	}
	return changes[w.random.IntN(len(changes))]()
}

func (w *world) record() {
	for i, c := range w.regions {
		var batches [][]byte
		batches, w.marks[i] = c.Changes(w.marks[i])
		w.sent = slices.AppendSeq(w.sent, bytes.Lines(bytes.Join(batches, nil)))
	}
}

// view is what a catalog says of the topic, in so far as that does not depend on which region asks.
func (w *world) view(c *policy.Catalog) []any {
	tenant, _ := c.Tenants.Get(w.topic.Namespace.Tenant)
	namespace, _ := c.Namespaces.Get(w.topic.Namespace)
	return []any{tenant, namespace, c.Deletes.Generations(w.topic).Current, c.Deletes.Latest(w.topic), string(c.ExportTopicRecords(w.topic))}
}

func TestCatalogsAgreeInAnyOrderOfArrival(t *testing.T) {
	regions, latecomer := []*policy.Catalog{seedRecord(t, "a"), seedRecord(t, "b"), seedRecord(t, "c")}, seedRecord(t, "d")
	for seed := range uint64(12) {
		name := names.Namespace{Tenant: fmt.Sprint("t", seed), Name: "n"}
		w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), regions: regions, topic: names.Topic{Persistent: true, Namespace: name, Local: "x"}}
		for _, c := range regions {
			_, mark := c.Changes(math.MaxUint64)
			w.marks = append(w.marks, mark)
			must(t, c.Tenants.Create(t.Context(), policy.Tenant{Name: name.Tenant, Regions: both}), c.Namespaces.Create(t.Context(), policy.Namespace{Name: name, Replication: both}))
		}
		for range 30 {
			c := regions[w.random.IntN(len(regions))]
			w.record()
			if w.random.IntN(3) == 0 {
				must(t, c.Merge(t.Context(), w.sent[w.random.IntN(len(w.sent))]))
			} else if err := w.change(c); !isRefusal(err) {
				must(t, err)
			}
		}
		w.record()
		all := append(slices.Clone(regions), latecomer)
		for _, c := range all {
			for _, i := range w.random.Perm(len(w.sent)) {
				must(t, c.Merge(t.Context(), w.sent[i]))
			}
		}
		for _, c := range regions {
			if got, want := w.view(c), w.view(latecomer); !reflect.DeepEqual(got, want) {
				t.Fatalf("seed %d: the catalogs differ:\n%+v\n%+v", seed, got, want)
			}
		}
	}
}

func isRefusal(err error) bool {
	kinds := []errcode.Code{errcode.NotFound, errcode.Exists, errcode.Conflict, errcode.Invalid, errcode.Forbidden}
	return slices.Contains(kinds, errcode.Of(err)) || err != nil && strings.Contains(err.Error(), "catching up")
}

// Each write sets a value of its own. A model keeps which writes each region has heard of.
func TestEveryLostWriteIsListedAndNoOther(t *testing.T) {
	regions := []*policy.Catalog{seedRecord(t, "a"), seedRecord(t, "b"), seedRecord(t, "c")}
	for seed := range uint64(25) {
		random, name := rand.New(rand.NewPCG(seed, 1)), names.Namespace{Tenant: "acme", Name: fmt.Sprint("n", seed)}
		must(t, regions[0].Namespaces.Create(t.Context(), policy.Namespace{Name: name}))
		pull(t, regions[1], regions[0])
		pull(t, regions[2], regions[0])
		heard := []map[int]bool{{}, {}, {}}
		var follows []map[int]bool // by write
		for step := range 12 {
			if at, from := random.IntN(3), random.IntN(3); at == from || step == 0 {
				must(t, limitProducers(t, regions[at], name, len(follows)))
				heard[at][len(follows)] = true
				follows = append(follows, maps.Clone(heard[at]))
			} else {
				pull(t, regions[at], regions[from])
				maps.Copy(heard[at], heard[from])
			}
		}
		heal(t, regions[0], regions[1])
		heal(t, regions[1], regions[2])
		heal(t, regions[0], regions[1])
		n, _ := regions[2].Namespaces.Get(name)
		for write := range follows {
			replaced, rivalled := false, false
			for other := range follows {
				replaced = replaced || other != write && follows[other][write]
				rivalled = rivalled || !follows[other][write] && !follows[write][other]
			}
			listed := slices.ContainsFunc(conflictsOf(t, regions[0]), func(c policy.Conflict) bool {
				return c.Subject == "namespace/"+name.String() && c.Lost.Value == strconv.Itoa(write)
			})
			if lost := !replaced && write != *n.MaxProducers; lost && !listed || listed && !rivalled {
				t.Fatalf("seed %d, write %d: lost %v, listed %v, rivalled %v", seed, write, lost, listed, rivalled)
			}
		}
	}
}
