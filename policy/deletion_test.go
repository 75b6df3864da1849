package policy_test

import (
	"maps"
	"testing"

	"github.com/geminga-mq/geminga/policy"
)

func TestADeleteEndsATopicOnlyAmongItsReplicas(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	partition := orders.WithPartition(2)
	must(t, a.CreatePartitioned(ctx, orders, 3))
	heal(t, a, b)
	must(t, b.RecordPartitionsUsed(ctx, orders))
	first := b.Generations(partition).Current

	// Region b serves the namespace, but is no peer of the topic, and misses both deletes.
	must(t, a.DeleteTopic(ctx, partition, []string{"c"}, map[string]uint64{"one": 4}), a.DeleteTopic(ctx, orders, []string{"c"}, nil))
	must(t, a.DeleteTopic(ctx, partition, []string{"c"}, map[string]uint64{"two": 5}))
	if next := a.Generations(partition); !next.IsDeleted(first) || next.IsDeleted(next.Current) || !b.Generations(partition).IsAhead(next.Current) {
		t.Errorf("in a, got %+v", next)
	}
	heal(t, a, b)
	unaffected := b.Generations(partition)
	if unaffected.IsDeleted(first) || unaffected.Current != a.Generations(partition).Current || a.Partitions(orders) != 0 || b.Partitions(orders) != 3 {
		t.Errorf("in b, got %+v with %d partitions", unaffected, b.Partitions(orders))
	}

	// A later delete that does not affect b brings back nothing which an earlier one ended there.
	must(t, a.DeleteTopic(ctx, orders, []string{"b"}, nil), a.DeleteTopic(ctx, orders, []string{"c"}, nil))
	heal(t, a, b)
	if generations := b.Generations(partition); !generations.IsDeleted(first) || !generations.IsDeleted(unaffected.Current) || b.Partitions(orders) != 0 {
		t.Errorf("in b, got %+v with %d partitions", generations, b.Partitions(orders))
	}

	last := a.Generations(partition).Current
	must(t, a.DeleteNamespace(ctx, shop))
	heal(t, a, b)
	if d := b.Deletion(partition); !b.Generations(partition).IsDeleted(last) || !maps.Equal(d.Seen, map[string]uint64{"one": 4, "two": 5}) {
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
