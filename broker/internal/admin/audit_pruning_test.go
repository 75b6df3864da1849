package admin

import (
	"fmt"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

func TestDeletedTenantsShareOneAllowanceOfRecordedCalls(t *testing.T) {
	ctx, store := t.Context(), regiontest.Named(t, "a").Store()
	catalog, err := policy.OpenCatalog(ctx, store, "a", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer catalog.Close()
	if err := catalog.Seed(ctx, policy.Seed{Tenants: []policy.Tenant{{Name: "acme"}}}); err != nil {
		t.Fatal(err)
	}
	calls := []cluster.Record{{Key: auditPrefix + "acme/0"}, {Key: auditPrefix + "~/0"}}
	for i := range maxAuditRecords + 150 {
		calls = append(calls, cluster.Record{Key: fmt.Sprintf("%sgone-%d/%019d", auditPrefix, i%7, i)})
	}
	for some := range slices.Chunk(calls, pruneBatchSize) {
		if _, err := store.Commit(ctx, cluster.Change{Puts: some}); err != nil {
			t.Fatal(err)
		}
	}
	if err := PruneAuditRecords(ctx, store, catalog); err != nil {
		t.Fatal(err)
	}
	left, err := store.List(ctx, auditPrefix)
	for i, call := range calls {
		if kept := slices.ContainsFunc(left, func(r cluster.Record) bool { return r.Key == call.Key }); kept != (i < 2 || i >= 152) {
			t.Fatalf("%s is kept: %v, %v", call.Key, kept, err)
		}
	}
}
