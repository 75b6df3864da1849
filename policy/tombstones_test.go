package policy_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func archive(t *testing.T, c *policy.Catalog) {
	t.Helper()
	must(t, c.Tombstones.Archive(t.Context(), c.Tombstones.List()), c.Tombstones.RemoveArchived(t.Context()))
	if left := c.Tombstones.List(); len(left) > 0 {
		t.Fatalf("%v are left", left)
	}
}

func keysOf(t *testing.T, node *cluster.Node) (keys []string) {
	records, err := node.Store().List(t.Context(), "catalog/records/")
	must(t, err)
	for _, record := range records {
		keys = append(keys, record.Key)
	}
	return keys
}

func TestArchivedDeletesTakeNoKeysAndStillHold(t *testing.T) {
	ctx, node, stale := t.Context(), regiontest.Named(t, "a"), seedRecord(t, "b")
	a := open(t, node)
	must(t, a.Seed(ctx, seed))
	before := len(keysOf(t, node))
	gone := policy.Namespace{Name: names.Namespace{Tenant: "acme", Name: "gone"}, Replication: both}
	topics := []names.Topic{{Persistent: true, Namespace: gone.Name, Local: "x"}}
	for i := range 60 {
		topics = append(topics, names.Topic{Persistent: true, Namespace: shop, Local: fmt.Sprint("t", i)})
	}
	must(t, a.Namespaces.Create(ctx, gone), a.Tenants.Create(ctx, policy.Tenant{Name: "other", Regions: both}))
	for _, topic := range topics {
		must(t, a.Partitions.Create(ctx, topic, 3))
	}
	heal(t, a, stale)
	for _, topic := range topics {
		must(t, a.Deletes.DeleteTopic(ctx, topic, []string{"b"}, map[string]uint64{"one": 4}))
	}
	must(t, a.Namespaces.Delete(ctx, gone.Name), a.Tenants.Delete(ctx, "other"))
	current := a.Deletes.Generations(topics[1]).Current
	archive(t, a)
	// There is a page for the tenants, one for acme's namespaces and one for shop's topics.
	if keys := keysOf(t, node); len(keys) != before+3 {
		t.Errorf("there were %d keys, and now are %v", before, keys)
	}

	a = open(t, node)
	must(t, a.Seed(ctx, policy.Seed{Tenants: []policy.Tenant{{Name: "other"}}}), a.Partitions.Create(ctx, topics[1], 2))
	heal(t, stale, a)
	for _, c := range []*policy.Catalog{a, stale} {
		if got := c.Partitions.Topics(shop); !slices.Equal(got, topics[1:2]) || c.Partitions.Count(topics[1]) != 2 {
			t.Errorf("the topics are %v", got)
		}
		if !slices.Equal(c.Tenants.Names(), []string{"acme"}) || !slices.Equal(c.Namespaces.Names("acme"), []names.Namespace{shop}) {
			t.Errorf("there are %v and %v", c.Tenants.Names(), c.Namespaces.Names("acme"))
		}
		for _, topic := range topics {
			if first := (policy.Generation{}); !c.Deletes.Generations(topic).IsDeleted(first) || !c.Tombstones.IsArchived(topic, first) {
				t.Fatalf("%s has %+v", topic, c.Deletes.Generations(topic))
			}
		}
		conflicts, err := c.Conflicts.List(ctx)
		if generations := c.Deletes.Generations(topics[1]); err != nil || len(conflicts) > 0 || generations.Current != current || c.Tombstones.IsArchived(topics[1], current) {
			t.Errorf("the topic that was made again has %+v, with the conflicts %v, %v", generations, conflicts, err)
		}
	}
}

// step is one thing that an admin, a link or a collector does in one of two regions.
type step struct{ Region, Verb, Name int }

// Two pairs of regions go through the same steps, and one of them archives whenever it likes.
func TestArchivingChangesNothingThatIsRead(t *testing.T) {
	ctx := t.Context()
	plain, archiving := []*policy.Catalog{seedRecord(t, "a"), seedRecord(t, "b")}, []*policy.Catalog{seedRecord(t, "a"), seedRecord(t, "b")}
	random := rand.New(rand.NewPCG(1, 2))
	topic := func(n int) names.Topic {
		return names.Topic{Persistent: true, Namespace: names.Namespace{Tenant: "acme", Name: fmt.Sprint("n", n/2)}, Local: fmt.Sprint("t", n%2)}
	}
	do := func(pair []*policy.Catalog, s step) error {
		c, name := pair[s.Region], topic(s.Name)
		switch {
		case s.Verb < 4:
			return c.Namespaces.Create(ctx, policy.Namespace{Name: name.Namespace, Replication: both})
		case s.Verb < 5:
			return c.Namespaces.Delete(ctx, name.Namespace)
		case s.Verb < 9:
			return c.Partitions.Create(ctx, name, s.Verb-4)
		case s.Verb < 13:
			return c.Deletes.DeleteTopic(ctx, name, both, nil)
		case s.Verb < 14:
			return c.Deletes.DeleteTopic(ctx, name.WithPartition(0), both, nil)
		case s.Verb < 17:
			heal(t, c, pair[1-s.Region])
		case pair[0] == archiving[0]:
			archive(t, c)
		}
		return nil
	}
	read := func(c *policy.Catalog) (all string) {
		for n := range 4 {
			all += fmt.Sprintln(c.Deletes.Generations(topic(n).WithPartition(0)), c.Partitions.Count(topic(n)))
		}
		return all + fmt.Sprint(c.Namespaces.Names("acme"))
	}
	for i := range 250 {
		s := step{random.IntN(2), random.IntN(20), random.IntN(4)}
		if want, got := do(plain, s), do(archiving, s); (want == nil) != (got == nil) {
			t.Fatalf("step %d, %+v: %v", i, s, errors.Join(want, got))
		}
		for region := range plain {
			if want, got := read(plain[region]), read(archiving[region]); got != want {
				t.Fatalf("after step %d, %+v, region %d reads\n%s\nand not\n%s", i, s, region, got, want)
			}
		}
	}
}
