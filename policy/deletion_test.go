package policy_test

import (
	"maps"
	"testing"

	"github.com/geminga-mq/geminga/policy"
)

func TestADeleteEndsATopicOnlyAmongItsReplicas(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	partition := orders.WithPartition(2)
	must(t, a.Partitions.Create(ctx, orders, 3))
	heal(t, a, b)
	must(t, b.Partitions.RecordUsed(ctx, orders))
	first := b.Deletes.Generations(partition).Current

	// Region b serves the namespace, but is no peer of the topic, and misses both deletes.
	must(t, a.Deletes.DeleteTopic(ctx, partition, []string{"c"}, map[string]uint64{"one": 4}), a.Deletes.DeleteTopic(ctx, orders, []string{"c"}, nil))
	must(t, a.Deletes.DeleteTopic(ctx, partition, []string{"c"}, map[string]uint64{"two": 5}))
	if next := a.Deletes.Generations(partition); !next.IsDeleted(first) || next.IsDeleted(next.Current) || !b.Deletes.Generations(partition).IsAhead(next.Current) {
		t.Errorf("in a, got %+v", next)
	}
	heal(t, a, b)
	unaffected := b.Deletes.Generations(partition)
	if unaffected.IsDeleted(first) || unaffected.Current != a.Deletes.Generations(partition).Current || a.Partitions.Count(orders) != 0 || b.Partitions.Count(orders) != 3 {
		t.Errorf("in b, got %+v with %d partitions", unaffected, b.Partitions.Count(orders))
	}

	// A later delete that does not affect b brings back nothing which an earlier one ended there.
	must(t, a.Deletes.DeleteTopic(ctx, orders, []string{"b"}, nil), a.Deletes.DeleteTopic(ctx, orders, []string{"c"}, nil))
	heal(t, a, b)
	if generations := b.Deletes.Generations(partition); !generations.IsDeleted(first) || !generations.IsDeleted(unaffected.Current) || b.Partitions.Count(orders) != 0 {
		t.Errorf("in b, got %+v with %d partitions", generations, b.Partitions.Count(orders))
	}

	last := a.Deletes.Generations(partition).Current
	must(t, a.Namespaces.Delete(ctx, shop))
	heal(t, a, b)
	if d := b.Deletes.Latest(partition); !b.Deletes.Generations(partition).IsDeleted(last) || !maps.Equal(d.Seen, map[string]uint64{"one": 4, "two": 5}) {
		t.Errorf("once the namespace has gone, got %+v", d)
	}
	for _, g := range []policy.Generation{first, last} {
		if parsed, err := policy.ParseGeneration(g.String()); err != nil || parsed != g {
			t.Errorf("%v reads as %v, %v", g, parsed, err)
		}
	}
	if _, err := policy.ParseGeneration("1.2.3.4.5"); err == nil {
		t.Error("a longer generation was taken")
	}
}
