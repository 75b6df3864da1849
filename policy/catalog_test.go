package policy_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/regiontest"
	"github.com/geminga-mq/geminga/policy"
)

var (
	shop   = names.Namespace{Tenant: "acme", Name: "shop"}
	orders = names.Topic{Persistent: true, Namespace: shop, Local: "orders"}
	both   = []string{"a", "b"}
	seed   = policy.Seed{
		Regions:    []policy.Region{{Name: "a"}, {Name: "b"}},
		Tenants:    []policy.Tenant{{Name: "acme"}},
		Namespaces: []policy.Namespace{{Name: shop, Replication: both}},
	}
	forever = &policy.Retention{Minutes: -1, Megabytes: -1}
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, node *cluster.Node) *policy.Catalog {
	t.Helper()
	c, err := policy.OpenCatalog(t.Context(), node.Store(), node.Region(), nil)
	must(t, err)
	t.Cleanup(c.Close)
	return c
}

func seedRecord(t *testing.T, region string) *policy.Catalog {
	t.Helper()
	c := open(t, regiontest.Named(t, region))
	must(t, c.Seed(t.Context(), seed))
	return c
}

func heal(t *testing.T, a, b *policy.Catalog) {
	t.Helper()
	// The third step carries the conflicts that the second has found.
	for _, pair := range [][2]*policy.Catalog{{a, b}, {b, a}, {a, b}} {
		batches, err := pair[0].Differences(pair[1].Digest())
		must(t, err)
		for _, batch := range batches {
			must(t, pair[1].Merge(t.Context(), batch))
		}
	}
	if !bytes.Equal(a.Digest(), b.Digest()) {
		t.Fatal("the regions still differ")
	}
}

func TestChangesMadeDuringACutMergeFieldByField(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	must(t, retain(t, a, shop, forever), a.CreatePartitioned(ctx, orders, 5))
	must(t, b.SetPolicies(ctx, shop, policy.Policies{Deduplication: new(true)}.Values()), b.CreatePartitioned(ctx, orders, 2))
	heal(t, a, b)
	n, _ := b.Namespace(shop)
	if n.Retention == nil || n.Deduplication == nil || b.Partitions(orders) != 5 {
		t.Fatalf("got %+v with %d partitions", n, b.Partitions(orders))
	}

	must(t, retain(t, b, shop, nil))
	heal(t, a, b)
	if n, _ := a.Namespace(shop); n.Retention != nil {
		t.Fatal("a removed policy came back")
	}
}

func TestMakingTheSameThingElsewhereUnsetsNothing(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	n := policy.Namespace{Name: names.Namespace{Tenant: "acme", Name: "twice"}, Replication: both}
	must(t, a.CreateNamespace(ctx, n), retain(t, a, n.Name, forever), b.CreateNamespace(ctx, n))
	heal(t, a, b)
	if got, _ := b.Namespace(n.Name); got.Retention == nil {
		t.Fatal("the retention was lost")
	}
}

func TestWhatIsMadeAgainInheritsNothing(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	unseen := names.Namespace{Tenant: "acme", Name: "unseen"}
	must(t, a.DeleteNamespace(ctx, shop), a.DeleteTenant(ctx, "acme"),
		a.CreateTenant(ctx, policy.Tenant{Name: "acme", Regions: both}), a.CreateNamespace(ctx, policy.Namespace{Name: shop}))
	must(t, retain(t, b, shop, forever), b.CreatePartitioned(ctx, orders, 9), b.CreateNamespace(ctx, policy.Namespace{Name: unseen}))
	heal(t, a, b)

	n, _ := b.Namespace(shop)
	if n.Retention != nil || !slices.Equal(n.Replication, []string{"a"}) || b.Partitions(orders) != 0 {
		t.Errorf("got %+v with %d partitions", n, b.Partitions(orders))
	}
	if got := b.Namespaces("acme"); !slices.Equal(got, []names.Namespace{shop}) {
		t.Errorf("the namespaces are %v", got)
	}
	must(t, b.CreatePartitioned(ctx, orders, 4), b.DeleteTopic(ctx, orders, nil, nil), b.CreatePartitioned(ctx, orders, 2))
	heal(t, a, b)
	if got := a.Partitions(orders); got != 2 || !slices.Equal(a.PartitionedTopics(shop), []names.Topic{orders}) {
		t.Errorf("got %d partitions of %v", got, a.PartitionedTopics(shop))
	}
}

func TestASeedNeverOverridesOrRevives(t *testing.T) {
	ctx, a := t.Context(), seedRecord(t, "a")
	made := names.Namespace{Tenant: "acme", Name: "made"}
	must(t, a.DeleteNamespace(ctx, shop), a.CreateNamespace(ctx, policy.Namespace{Name: made}),
		a.UpdateTenant(ctx, policy.Tenant{Name: "acme", Regions: []string{"a"}}), a.DeleteRegion(ctx, "b"))

	later := seed
	later.Namespaces = append([]policy.Namespace{{Name: made, Regions: both}}, seed.Namespaces...)
	b := open(t, regiontest.Named(t, "b"))
	must(t, b.Seed(ctx, later), a.Seed(ctx, later))
	heal(t, a, b)

	tenant, _ := b.Tenant("acme")
	n, _ := b.Namespace(made)
	if _, revived := b.Namespace(shop); revived || len(tenant.Regions) != 1 || len(n.Regions) != 0 || len(a.Regions()) != 1 {
		t.Fatalf("revived: %v; %+v; %+v; regions %v", revived, tenant, n, a.Regions())
	}
}

func TestARegionsOwnAddressesFollowItsSeedUntilAnAdminSetsThem(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	at := func(url string) policy.Seed { return policy.Seed{Regions: []policy.Region{{Name: "a", HTTP: url}}} }
	expect := func(want string) {
		t.Helper()
		heal(t, a, b)
		if got, _ := b.Region("a"); got.HTTP != want {
			t.Fatalf("the address is %q, want %q", got.HTTP, want)
		}
	}
	must(t, a.Seed(ctx, at("http://first")), a.Seed(ctx, at("http://2nd")), b.Seed(ctx, at("http://hearsay.example")))
	expect("http://2nd")
	must(t, b.UpdateRegion(ctx, policy.Region{Name: "a", HTTP: "http://set"}), a.Seed(ctx, at("http://third")))
	expect("http://set")
}

func TestNodesOfARegionWriteAtOnce(t *testing.T) {
	ctx, node := t.Context(), regiontest.Named(t, "a")
	catalogs := []*policy.Catalog{open(t, node), open(t, node), open(t, node)}
	must(t, catalogs[0].Seed(ctx, seed))
	var created atomic.Int32
	var writers sync.WaitGroup
	for i, c := range catalogs {
		writers.Go(func() {
			for j := range 10 {
				own := orders
				own.Local = fmt.Sprint("t", i, "-", j)
				if err := c.CreatePartitioned(ctx, own, 1); err != nil || c.Partitions(own) != 1 {
					t.Errorf("%v is not visible after its write: %v", own, err)
				}
				err := c.CreateTenant(ctx, policy.Tenant{Name: fmt.Sprint("contested", j), Regions: both, AdminRoles: []string{own.Local}})
				if err == nil {
					created.Add(1)
				} else if !errors.Is(err, policy.ErrExists) {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
	for _, c := range append(catalogs, open(t, node)) {
		must(t, c.Refresh(ctx))
		if got := len(c.PartitionedTopics(shop)); got != 30 || created.Load() != 10 {
			t.Fatalf("%d topics and %d creations, want 30 and 10", got, created.Load())
		}
	}
}

func TestWatchSeesTheChange(t *testing.T) {
	c := seedRecord(t, "a")
	var seen atomic.Int64
	defer c.Watch(func(policy.Change) { seen.Store(int64(c.Partitions(orders))) })()
	must(t, c.CreatePartitioned(t.Context(), orders, 2), c.GrowPartitioned(t.Context(), orders, 3))
	regiontest.Eventually(t, "the watcher has seen 3 partitions", func() bool { return seen.Load() == 3 })
}

func TestWatchSaysWhatChanged(t *testing.T) {
	ctx, node := t.Context(), regiontest.Named(t, "a")
	must(t, open(t, node).Seed(ctx, seed))
	c := open(t, node) // which has no change of the seed's left to tell of
	sibling, foreign := names.Namespace{Tenant: "acme", Name: "mail"}, names.Namespace{Tenant: "other", Name: "shop"}
	changes := make(chan policy.Change, 16)
	defer c.Watch(func(change policy.Change) { changes <- change })()
	for i, step := range []struct {
		write func() error
		want  [3]bool // shop, sibling, foreign
	}{
		{func() error { return retain(t, c, shop, forever) }, [3]bool{true}},
		{func() error { return c.CreatePartitioned(ctx, orders, 2) }, [3]bool{true}},
		{func() error { return c.DeleteTopic(ctx, orders, []string{"b"}, nil) }, [3]bool{true}},
		{func() error { return c.Archive(ctx, c.Tombstones()) }, [3]bool{true}},
		{func() error { return c.SetTenantLimit(ctx, "acme", policy.Bandwidth, 1) }, [3]bool{true, true}},
		{func() error { return c.SetRetired(ctx, "b", true) }, [3]bool{true, true, true}},
		{func() error { return c.RecordConflict(ctx, policy.Conflict{Subject: "x"}) }, [3]bool{}},
	} {
		must(t, step.write())
		change := <-changes
		if got := [3]bool{change.Affects(shop), change.Affects(sibling), change.Affects(foreign)}; got != step.want {
			t.Errorf("step %d affects %v, want %v: %+v", i, got, step.want, change)
		}
	}
}

func TestATenantBoundsItsNamespaces(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	if n, _ := c.Namespace(shop); !n.ServedIn("b") || !slices.Equal(c.PeersOf(shop, nil, "a"), []string{"b"}) {
		t.Fatalf("got %+v", n)
	}
	must(t, c.SetRegions(ctx, shop, both), c.SetReplication(ctx, shop, []string{"b"}))
	if n, _ := c.Namespace(shop); !n.ServedIn("a") || c.PeersOf(shop, nil, "a") != nil {
		t.Fatalf("a region off the replication list must serve and not copy: %+v", n)
	}
	narrowed, other := policy.Tenant{Name: "acme", Regions: []string{"a"}}, seedRecord(t, "b")
	if err := c.UpdateTenant(ctx, narrowed); !errors.Is(err, policy.ErrInUse) {
		t.Fatalf("dropping a region that a namespace uses: %v", err)
	}
	must(t, other.SetReplication(ctx, shop, []string{"a"}), other.UpdateTenant(ctx, narrowed), c.SetReplication(ctx, shop, both))
	heal(t, other, c)
	if n, _ := c.Namespace(shop); n.ServedIn("b") || c.PeersOf(shop, nil, "a") != nil || c.PeersOf(shop, nil, "b") != nil {
		t.Fatalf("a region that the tenant dropped is still in use: %+v", n)
	}
	must(t, c.SetRegions(ctx, shop, []string{"a"}), c.SetReplication(ctx, shop, nil))
}

func TestARefusalChangesNothing(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	must(t, c.CreatePartitioned(ctx, orders, 3))
	before, missing := c.Digest(), names.Namespace{Tenant: "acme", Name: "missing"}
	for i, refused := range [][2]error{
		{c.CreateRegion(ctx, policy.Region{Name: "b"}), policy.ErrExists},
		{c.CreateRegion(ctx, policy.Region{Name: "c", Geo: []string{"no-port"}}), policy.ErrInvalid},
		{c.UpdateRegion(ctx, policy.Region{Name: "c"}), policy.ErrNotFound},
		{c.DeleteRegion(ctx, "a"), policy.ErrInUse},
		{c.DeleteRegion(ctx, "b"), policy.ErrInUse},
		{c.CreateTenant(ctx, policy.Tenant{Name: "x"}), policy.ErrInvalid},
		{c.CreateTenant(ctx, policy.Tenant{Name: "x", Regions: []string{"c"}}), policy.ErrInvalid},
		{c.CreateTenant(ctx, policy.Tenant{Name: "x/y", Regions: both}), policy.ErrInvalid},
		{c.UpdateTenant(ctx, policy.Tenant{Name: "acme", Regions: both, AdminRoles: make([]string, 999)}), policy.ErrInvalid},
		{c.DeleteTenant(ctx, "acme"), policy.ErrInUse},
		{c.CreateNamespace(ctx, policy.Namespace{Name: shop}), policy.ErrExists},
		{c.CreateNamespace(ctx, policy.Namespace{Name: names.Namespace{Tenant: "x", Name: "y"}}), policy.ErrNotFound},
		{c.CreateNamespace(ctx, policy.Namespace{Name: missing, Bundles: 129}), policy.ErrInvalid},
		{c.SetReplication(ctx, shop, []string{"a", "c"}), policy.ErrForbidden},
		{c.SetReplication(ctx, shop, nil), policy.ErrInvalid},
		{c.SetRegions(ctx, shop, []string{"a"}), policy.ErrForbidden},
		{retain(t, c, shop, &policy.Retention{Minutes: 5}), policy.ErrInvalid},
		{retain(t, c, missing, forever), policy.ErrNotFound},
		{c.GrowPartitioned(ctx, orders, 2), policy.ErrInvalid},
		{c.CreatePartitioned(ctx, orders.WithPartition(0), 2), policy.ErrInvalid},
	} {
		if !errors.Is(refused[0], refused[1]) {
			t.Errorf("case %d: got %v, want %v", i, refused[0], refused[1])
		}
	}
	if !bytes.Equal(before, c.Digest()) {
		t.Error("the catalog changed")
	}
}

func TestANewerStoredFormatIsRefusedByName(t *testing.T) {
	node := regiontest.Node(t)
	_, err := node.Store().Commit(t.Context(), cluster.Change{Puts: []cluster.Record{{Key: "catalog/records/x", Value: []byte(`{"version":2}`)}}})
	must(t, err)
	if _, err := policy.OpenCatalog(t.Context(), node.Store(), "test", nil); err == nil || !strings.Contains(err.Error(), "catalog record has format version 2") {
		t.Fatalf("got %v", err)
	}
}

// retain sets a namespace's retention, or with nil removes it.
func retain(t *testing.T, c *policy.Catalog, name names.Namespace, retention *policy.Retention) error {
	return c.SetPolicies(t.Context(), name, policy.Values{"retention": policy.Policies{Retention: retention}.Values()["retention"]})
}
