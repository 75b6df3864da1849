package policy_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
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
	must(t, retain(t, a, shop, forever), a.Partitions.Create(ctx, orders, 5))
	must(t, b.Namespaces.SetPolicies(ctx, shop, policy.Policies{Deduplication: new(true)}.Values()), b.Partitions.Create(ctx, orders, 2))
	heal(t, a, b)
	n, _ := b.Namespaces.Get(shop)
	if n.Retention == nil || n.Deduplication == nil || b.Partitions.Count(orders) != 5 {
		t.Fatalf("got %+v with %d partitions", n, b.Partitions.Count(orders))
	}

	must(t, retain(t, b, shop, nil))
	heal(t, a, b)
	if n, _ := a.Namespaces.Get(shop); n.Retention != nil {
		t.Fatal("a removed policy came back")
	}
}

func TestMakingTheSameThingElsewhereUnsetsNothing(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	n := policy.Namespace{Name: names.Namespace{Tenant: "acme", Name: "twice"}, Replication: both}
	must(t, a.Namespaces.Create(ctx, n), retain(t, a, n.Name, forever), b.Namespaces.Create(ctx, n))
	heal(t, a, b)
	if got, _ := b.Namespaces.Get(n.Name); got.Retention == nil {
		t.Fatal("the retention was lost")
	}
}

func TestWhatIsMadeAgainInheritsNothing(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	unseen := names.Namespace{Tenant: "acme", Name: "unseen"}
	must(t, a.Namespaces.Delete(ctx, shop), a.Tenants.Delete(ctx, "acme"),
		a.Tenants.Create(ctx, policy.Tenant{Name: "acme", Regions: both}), a.Namespaces.Create(ctx, policy.Namespace{Name: shop}))
	must(t, retain(t, b, shop, forever), b.Partitions.Create(ctx, orders, 9), b.Namespaces.Create(ctx, policy.Namespace{Name: unseen}))
	heal(t, a, b)

	n, _ := b.Namespaces.Get(shop)
	if n.Retention != nil || !slices.Equal(n.Replication, []string{"a"}) || b.Partitions.Count(orders) != 0 {
		t.Errorf("got %+v with %d partitions", n, b.Partitions.Count(orders))
	}
	if got := b.Namespaces.Names("acme"); !slices.Equal(got, []names.Namespace{shop}) {
		t.Errorf("the namespaces are %v", got)
	}
	must(t, b.Partitions.Create(ctx, orders, 4), b.Deletes.DeleteTopic(ctx, orders, nil, nil), b.Partitions.Create(ctx, orders, 2))
	heal(t, a, b)
	if got := a.Partitions.Count(orders); got != 2 || !slices.Equal(a.Partitions.Topics(shop), []names.Topic{orders}) {
		t.Errorf("got %d partitions of %v", got, a.Partitions.Topics(shop))
	}
}

func TestASeedNeverOverridesOrRevives(t *testing.T) {
	ctx, a := t.Context(), seedRecord(t, "a")
	made := names.Namespace{Tenant: "acme", Name: "made"}
	must(t, a.Namespaces.Delete(ctx, shop), a.Namespaces.Create(ctx, policy.Namespace{Name: made}),
		a.Tenants.Update(ctx, policy.Tenant{Name: "acme", Regions: []string{"a"}}), a.Regions.Delete(ctx, "b"))

	later := seed
	later.Namespaces = append([]policy.Namespace{{Name: made, Regions: both}}, seed.Namespaces...)
	b := open(t, regiontest.Named(t, "b"))
	must(t, b.Seed(ctx, later), a.Seed(ctx, later))
	heal(t, a, b)

	tenant, _ := b.Tenants.Get("acme")
	n, _ := b.Namespaces.Get(made)
	if _, revived := b.Namespaces.Get(shop); revived || len(tenant.Regions) != 1 || len(n.Regions) != 0 || len(a.Regions.Names()) != 1 {
		t.Fatalf("revived: %v; %+v; %+v; regions %v", revived, tenant, n, a.Regions.Names())
	}
}

func TestARegionsOwnAddressesFollowItsSeedUntilAnAdminSetsThem(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	at := func(url string) policy.Seed { return policy.Seed{Regions: []policy.Region{{Name: "a", HTTP: url}}} }
	expect := func(want string) {
		t.Helper()
		heal(t, a, b)
		if got, _ := b.Regions.Get("a"); got.HTTP != want {
			t.Fatalf("the address is %q, want %q", got.HTTP, want)
		}
	}
	must(t, a.Seed(ctx, at("http://first")), a.Seed(ctx, at("http://2nd")), b.Seed(ctx, at("http://hearsay.example")))
	expect("http://2nd")
	must(t, b.Regions.Update(ctx, policy.Region{Name: "a", HTTP: "http://set"}), a.Seed(ctx, at("http://third")))
	expect("http://set")
}

// A failover would send the listener's clients to an address at which nothing listens.
func TestARegionWithdrawsItsLastListener(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	for _, listeners := range []map[string]string{{"outside": "pulsar://a.example:7650"}, nil, nil, {"again": "pulsar://a.example:7650"}} {
		must(t, a.Seed(ctx, policy.Seed{Regions: []policy.Region{{Name: "a", Listeners: listeners}}}))
		heal(t, a, b)
		if got, _ := b.Regions.Get("a"); !maps.Equal(got.Listeners, listeners) {
			t.Fatalf("the listeners are %v, want %v", got.Listeners, listeners)
		}
	}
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
				if err := c.Partitions.Create(ctx, own, 1); err != nil || c.Partitions.Count(own) != 1 {
					t.Errorf("%v is not visible after its write: %v", own, err)
				}
				err := c.Tenants.Create(ctx, policy.Tenant{Name: fmt.Sprint("contested", j), Regions: both, AdminRoles: []string{own.Local}})
				if err == nil {
					created.Add(1)
				} else if errcode.Of(err) != errcode.Exists {
					t.Error(err)
				}
			}
		})
	}
	writers.Wait()
	for _, c := range append(catalogs, open(t, node)) {
		must(t, c.Refresh(ctx))
		if got := len(c.Partitions.Topics(shop)); got != 30 || created.Load() != 10 {
			t.Fatalf("%d topics and %d creations, want 30 and 10", got, created.Load())
		}
	}
}

func TestWatchSeesTheChange(t *testing.T) {
	c := seedRecord(t, "a")
	var seen atomic.Int64
	defer c.Watch(func(policy.Change) { seen.Store(int64(c.Partitions.Count(orders))) })()
	must(t, c.Partitions.Create(t.Context(), orders, 2), c.Partitions.Grow(t.Context(), orders, 3))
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
		{func() error { return c.Partitions.Create(ctx, orders, 2) }, [3]bool{true}},
		{func() error { return c.Deletes.DeleteTopic(ctx, orders, []string{"b"}, nil) }, [3]bool{true}},
		{func() error { return c.Tombstones.Archive(ctx, c.Tombstones.List()) }, [3]bool{true}},
		{func() error { return c.Tenants.SetLimit(ctx, "acme", policy.Bandwidth, 1) }, [3]bool{true, true}},
		{func() error { return c.Regions.SetRetired(ctx, "b", true) }, [3]bool{true, true, true}},
		{func() error { return c.Conflicts.Record(ctx, policy.Conflict{Subject: "x"}) }, [3]bool{}},
	} {
		must(t, step.write())
		change := <-changes
		if got := [3]bool{change.Affects(shop), change.Affects(sibling), change.Affects(foreign)}; got != step.want {
			t.Errorf("step %d affects %v, want %v: %+v", i, got, step.want, change)
		}
		if ofTopic := i == 1 || i == 2; ofTopic && (change.AffectsAllOf(shop) || !change.Topics[shop][orders]) {
			t.Errorf("step %d concerns one topic, and not %+v", i, change)
		}
	}
}

func TestATenantBoundsItsNamespaces(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	if n, _ := c.Namespaces.Get(shop); !n.ServedIn("b") || !slices.Equal(c.Namespaces.PeersOf(shop, nil, "a"), []string{"b"}) {
		t.Fatalf("got %+v", n)
	}
	must(t, c.Namespaces.SetRegions(ctx, shop, both), c.Namespaces.SetReplication(ctx, shop, []string{"b"}))
	if n, _ := c.Namespaces.Get(shop); !n.ServedIn("a") || c.Namespaces.PeersOf(shop, nil, "a") != nil {
		t.Fatalf("a region off the replication list must serve and not copy: %+v", n)
	}
	narrowed, other := policy.Tenant{Name: "acme", Regions: []string{"a"}}, seedRecord(t, "b")
	if err := c.Tenants.Update(ctx, narrowed); errcode.Of(err) != errcode.Conflict {
		t.Fatalf("dropping a region that a namespace uses: %v", err)
	}
	must(t, other.Namespaces.SetReplication(ctx, shop, []string{"a"}), other.Tenants.Update(ctx, narrowed), c.Namespaces.SetReplication(ctx, shop, both))
	heal(t, other, c)
	if n, _ := c.Namespaces.Get(shop); n.ServedIn("b") || c.Namespaces.PeersOf(shop, nil, "a") != nil || c.Namespaces.PeersOf(shop, nil, "b") != nil {
		t.Fatalf("a region that the tenant dropped is still in use: %+v", n)
	}
	must(t, c.Namespaces.SetRegions(ctx, shop, []string{"a"}), c.Namespaces.SetReplication(ctx, shop, nil))
}

func TestARefusalChangesNothing(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	must(t, c.Partitions.Create(ctx, orders, 3))
	before, missing := c.Digest(), names.Namespace{Tenant: "acme", Name: "missing"}
	for i, refused := range []struct {
		err  error
		want errcode.Code
	}{
		{c.Regions.Create(ctx, policy.Region{Name: "b"}), errcode.Exists},
		{c.Regions.Create(ctx, policy.Region{Name: "c", Geo: []string{"no-port"}}), errcode.Invalid},
		{c.Regions.Update(ctx, policy.Region{Name: "c"}), errcode.NotFound},
		{c.Regions.Delete(ctx, "a"), errcode.Conflict},
		{c.Regions.Delete(ctx, "b"), errcode.Conflict},
		{c.Tenants.Create(ctx, policy.Tenant{Name: "x"}), errcode.Invalid},
		{c.Tenants.Create(ctx, policy.Tenant{Name: "x", Regions: []string{"c"}}), errcode.Invalid},
		{c.Tenants.Create(ctx, policy.Tenant{Name: "x/y", Regions: both}), errcode.Invalid},
		{c.Tenants.Update(ctx, policy.Tenant{Name: "acme", Regions: both, AdminRoles: make([]string, 999)}), errcode.Invalid},
		{c.Tenants.Delete(ctx, "acme"), errcode.Conflict},
		{c.Namespaces.Create(ctx, policy.Namespace{Name: shop}), errcode.Exists},
		{c.Namespaces.Create(ctx, policy.Namespace{Name: names.Namespace{Tenant: "x", Name: "y"}}), errcode.NotFound},
		{c.Namespaces.Create(ctx, policy.Namespace{Name: missing, Bundles: 129}), errcode.Invalid},
		{c.Namespaces.SetReplication(ctx, shop, []string{"a", "c"}), errcode.Forbidden},
		{c.Namespaces.SetReplication(ctx, shop, nil), errcode.Invalid},
		{c.Namespaces.SetRegions(ctx, shop, []string{"a"}), errcode.Forbidden},
		{retain(t, c, shop, &policy.Retention{Minutes: 5}), errcode.Malformed},
		{retain(t, c, missing, forever), errcode.NotFound},
		{c.Partitions.Grow(ctx, orders, 2), errcode.Invalid},
		{c.Partitions.Create(ctx, orders.WithPartition(0), 2), errcode.Invalid},
	} {
		if errcode.Of(refused.err) != refused.want {
			t.Errorf("case %d: got %v, want %v", i, refused.err, refused.want)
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
	return c.Namespaces.SetPolicies(t.Context(), name, policy.Values{"retention": policy.Policies{Retention: retention}.Values()["retention"]})
}
