package audit

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

func TestDeletedTenantsShareOneAllowanceOfRecordedCalls(t *testing.T) {
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) { testDeletedTenants(t, kind) })
	}
}

func testDeletedTenants(t *testing.T, kind Kind) {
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
	calls := []cluster.Record{{Key: string(kind) + "acme/0"}, {Key: string(kind) + "~/0"}}
	for i := range maxRecords + 150 {
		calls = append(calls, cluster.Record{Key: fmt.Sprintf("%sgone-%d/%019d", string(kind), i%7, i)})
	}
	for some := range slices.Chunk(calls, pruneBatchSize) {
		if _, err := store.Commit(ctx, cluster.Change{Puts: some}); err != nil {
			t.Fatal(err)
		}
	}
	if err := (&Log{Node: node}).Prune(ctx, catalog); err != nil {
		t.Fatal(err)
	}
	left, err := store.List(ctx, string(kind))
	for i, call := range calls {
		if kept := slices.ContainsFunc(left, func(r cluster.Record) bool { return r.Key == call.Key }); kept != (i < 2 || i >= 152) {
			t.Fatalf("%s is kept: %v, %v", call.Key, kept, err)
		}
	}
}

func write(t *testing.T, l *Log, kind Kind, record Record) {
	t.Helper()
	record.Tenant = "acme"
	if err := l.Write(t.Context(), kind, record); err != nil {
		t.Fatal(err)
	}
}

// flood makes more calls of a kind than a tenant's allowance.
func flood(t *testing.T, l *Log, kind Kind) {
	t.Helper()
	var calls []cluster.Record
	for range maxRecords + 1 {
		call := Record{Time: time.Now().UTC(), Tenant: "acme", Policy: "flood"}
		calls = append(calls, cluster.Record{Key: fmt.Sprintf("%sacme/%019d-%d", kind, call.Time.UnixNano(), len(calls)), Value: format.Marshal(call)})
	}
	for some := range slices.Chunk(calls, pruneBatchSize) {
		if _, err := l.Node.Store().Commit(t.Context(), cluster.Change{Puts: some}); err != nil {
			t.Fatal(err)
		}
	}
	write(t, l, kind, Record{Policy: "flood"})
}

func policiesBesideFlood(records []Record) (policies []string) {
	for _, record := range records {
		if record.Policy != "flood" {
			policies = append(policies, record.Policy)
		}
	}
	return policies
}

func TestCallsPushOutOnlyThoseOfTheirOwnKind(t *testing.T) {
	l := &Log{Node: regiontest.Named(t, "a")}
	write(t, l, Catalog, Record{Policy: "grant"})
	write(t, l, Topics, Record{Policy: "delete"})
	write(t, l, Subscriptions, Record{Policy: "reset"})
	for floods, c := range []struct {
		kind Kind
		left []string
	}{{Subscriptions, []string{"grant", "delete"}}, {Topics, []string{"grant"}}} {
		flood(t, l, c.kind)
		all, err := l.All(t.Context())
		if left := policiesBesideFlood(all); !slices.Equal(left, c.left) || len(all) != len(left)+(floods+1)*maxRecords {
			t.Errorf("after a flood of %s, %v are left among %d records: %v", c.kind, left, len(all), err)
		}
	}
	// A node of version 1 lists and trims whatever is under this prefix.
	if seen, err := l.Node.Store().List(t.Context(), "changes/"); len(seen) != 1 {
		t.Errorf("a node of version 1 sees %d records: %v", len(seen), err)
	}
}

func TestATenantNeverSeesTheCallsOfAnEarlierOneOfItsName(t *testing.T) {
	l := &Log{Node: regiontest.Named(t, "a")}
	write(t, l, Topics, Record{Policy: "former"})
	write(t, l, Catalog, Record{Method: http.MethodDelete})
	write(t, l, Topics, Record{Policy: "present"})
	if all, err := l.All(t.Context()); !slices.Equal(policiesBesideFlood(all), []string{"former", "", "present"}) {
		t.Errorf("a superuser sees %v, %v", all, err)
	}
	flood(t, l, Catalog)
	if own, err := l.OfTenants(t.Context(), []string{"acme"}); !slices.Equal(policiesBesideFlood(own), []string{"present"}) {
		t.Errorf("the tenant sees %q, %v", policiesBesideFlood(own), err)
	}
}
