package audit

import (
	"fmt"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

func TestDeletedTenantsShareOneAllowanceOfRecordedCalls(t *testing.T) {
	node := regiontest.Named(t, "a")
	ctx, store := t.Context(), node.Store()
	catalog, err := policy.OpenCatalog(ctx, store, "a", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer catalog.Close()
	if err := catalog.Seed(ctx, policy.Seed{Tenants: []policy.Tenant{{Name: "acme"}}}); err != nil {
		t.Fatal(err)
	}
	calls := []cluster.Record{{Key: keyPrefix + "acme/0"}, {Key: keyPrefix + "~/0"}}
	for i := range maxRecords + 150 {
		calls = append(calls, cluster.Record{Key: fmt.Sprintf("%sgone-%d/%019d", keyPrefix, i%7, i)})
	}
	for some := range slices.Chunk(calls, pruneBatchSize) {
		if _, err := store.Commit(ctx, cluster.Change{Puts: some}); err != nil {
			t.Fatal(err)
		}
	}
	if err := (&Log{Node: node}).Prune(ctx, catalog); err != nil {
		t.Fatal(err)
	}
	left, err := store.List(ctx, keyPrefix)
	for i, call := range calls {
		if kept := slices.ContainsFunc(left, func(r cluster.Record) bool { return r.Key == call.Key }); kept != (i < 2 || i >= 152) {
			t.Fatalf("%s is kept: %v, %v", call.Key, kept, err)
		}
	}
}
