package registry

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"

	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

var shop, lab = names.Namespace{Tenant: "acme", Name: "shop"}, names.Namespace{Tenant: "acme", Name: "lab"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start returns the registry of a one-node region, with no frontend.
func start(t *testing.T) *Registry {
	t.Parallel()
	ctx, logger, node := t.Context(), slog.New(slog.DiscardHandler), regiontest.Node(t)
	o := Options{Node: node, Memory: memory.Budget(memory.Default).Shares(), Logger: logger}
	o.Storage = must(storage.Open(ctx, storage.Options{Node: node, Dir: t.TempDir()}))
	t.Cleanup(func() { o.Storage.Close() })
	o.Catalog = must(policy.OpenCatalog(ctx, node.Store(), "test", logger))
	t.Cleanup(o.Catalog.Close)
	check(t, o.Catalog.Seed(ctx, policy.Seed{Tenants: []policy.Tenant{{Name: "acme"}}, Namespaces: []policy.Namespace{{Name: shop}, {Name: lab}}}))
	o.Links = must(geo.Start(ctx, geo.Options{Region: "test", Node: node.Self().Name, Listen: "127.0.0.1:0", Catalog: o.Catalog}))
	t.Cleanup(func() { o.Links.Close() })

	o.Replicator = replicator.New(o.Links, node.RegionVersion, o.Catalog.Regions.Retired, memory.Default, logger)
	o.Directory = directory.New("test", o.Catalog, o.Storage, logger)
	o.Leases = home.Start(home.Options{Node: node, Catalog: o.Catalog, Links: o.Links, Logger: logger})
	o.Rules = rules.NewResolver("test", o.Catalog, o.Leases.Lease)
	o.Events = must(events.Start(ctx, node, o.Catalog, o.Memory.Metadata, logger))
	o.Schemas = must(schema.Open(ctx, schema.Options{
		Node: node, Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Memory: o.Memory.Metadata, Logger: logger,
		Rules: func(_ context.Context, name names.Topic) (schema.Rules, error) {
			return o.Rules.Schema(name, o.Events.Cached(name)), nil
		},
	}))
	o.Losses = must(losses.Start(ctx, losses.Options{Region: "test", Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Schemas: o.Schemas, Logger: logger}))
	o.IDs = must(messageid.StartRegions(ctx, node, o.Links, logger))
	o.Deletions = deletion.Start(deletion.Options{
		Region: "test", Catalog: o.Catalog, Storage: o.Storage, Directory: o.Directory, Events: o.Events, Schemas: o.Schemas,
		Unloadable: o.Losses.BlocksLoading, Logger: logger,
	})
	for _, stop := range []func(){o.Replicator.Close, o.Directory.Close, o.Leases.Close, o.Events.Close, o.Schemas.Close, o.Losses.Close, o.IDs.Close, o.Deletions.Close} {
		t.Cleanup(stop)
	}
	r := must(Start(ctx, o))
	t.Cleanup(func() { r.Close(context.Background()) })
	return r
}

func create(t *testing.T, r *Registry, namespace names.Namespace, count int) (topics []*topic.Topic) {
	for i := range count {
		topics = append(topics, must(r.Open(t.Context(), names.Topic{Persistent: true, Namespace: namespace, Local: fmt.Sprint("t", i)}, true)))
	}
	return topics
}

func limitProducers(limit int) policy.Values { return policy.Policies{MaxProducers: &limit}.Values() }

func TestAChangeToANamespaceTouchesOnlyItsTopics(t *testing.T) {
	r := start(t)
	changed, others := create(t, r, shop, 2), create(t, r, lab, 2)
	awaitLimit := func(topics []*topic.Topic, limit int) {
		for _, one := range topics {
			regiontest.Eventually(t, "the change is applied", func() bool { return one.Rules().MaxProducers == limit })
		}
	}
	// Changes are applied in order, so none that concerns the others is left after this.
	check(t, r.Catalog.Namespaces.SetPolicies(t.Context(), shop, limitProducers(1)))
	awaitLimit(changed, 1)
	check(t, r.Catalog.Namespaces.SetPolicies(t.Context(), shop, limitProducers(2)))
	awaitLimit(changed, 2)

	// A change that looked at one of the others would wait here for ever, and hold up the next.
	for _, other := range others {
		handle := r.handleOf(other.Name())
		handle.resolveMu.Lock()
		defer handle.resolveMu.Unlock()
	}
	for limit := 3; limit <= 5; limit++ {
		check(t, r.Catalog.Namespaces.SetPolicies(t.Context(), shop, limitProducers(limit)))
		awaitLimit(changed, limit)
	}
}

func TestTopicsShareRulesUntilTheyHavePoliciesOfTheirOwn(t *testing.T) {
	r := start(t)
	first := create(t, r, shop, 1)[0]
	check(t, r.Catalog.Namespaces.SetPolicies(t.Context(), lab, limitProducers(1)))
	topics := create(t, r, shop, 3)
	if first.Rules() != topics[1].Rules() || first.Rules() != topics[2].Rules() {
		t.Fatal("each topic has rules of its own")
	}
	check(t, r.Events.Write(t.Context(), events.Change{Topic: first.Name(), Values: limitProducers(7)}))
	if own, other := first.Rules().MaxProducers, topics[1].Rules().MaxProducers; own != 7 || other != 0 {
		t.Fatalf("the topic's limit is %d, and its neighbour's %d", own, other)
	}
	// A client meets a change at once, whether or not the watcher has come round.
	check(t, r.Catalog.Namespaces.SetPolicies(t.Context(), shop, limitProducers(3)))
	if topics = create(t, r, shop, 2); topics[0].Rules().MaxProducers != 7 || topics[1].Rules().MaxProducers != 3 {
		t.Fatalf("the limits are %d and %d", topics[0].Rules().MaxProducers, topics[1].Rules().MaxProducers)
	}
}

func TestANameHasOneTopicThroughRacingOpensUnloadsAndDeletes(t *testing.T) {
	r := start(t)
	name := create(t, r, shop, 1)[0].Name()
	var opened sync.Map
	var racing sync.WaitGroup
	open := func() error {
		one, err := r.Open(t.Context(), name, true)
		if err == nil {
			opened.Store(one, true)
		}
		return err
	}
	unload := func() error { return r.Unload(t.Context(), name) }
	remove := func() error { return r.Delete(t.Context(), name, false, "") }
	for _, step := range []func() error{open, open, unload, remove, remove} {
		racing.Go(func() {
			for range 10 {
				if err := errcode.Ignore(errcode.NotFound, errcode.Ignore(errcode.Unavailable, step())); err != nil {
					t.Error(err)
				}
			}
		})
	}
	racing.Wait()

	last := must(r.Open(t.Context(), name, true))
	for one := range opened.Range {
		if one != last && !one.(*topic.Topic).Closed() {
			t.Fatal("an earlier topic of the name is still open")
		}
	}
	check(t, last.Subscriptions().Create(t.Context(), "s", topic.Earliest, nil))
	check(t, r.Delete(t.Context(), name, false, ""))
	if _, err := r.Open(t.Context(), name, false); errcode.Of(err) != errcode.NotFound || len(r.Loaded()) > 0 {
		t.Fatalf("after the delete, opening gives %v, and %d topics are loaded", err, len(r.Loaded()))
	}
}

func TestADeleteElsewhereTouchesOnlyItsTopicAndPartitions(t *testing.T) {
	r, ctx := start(t), t.Context()
	parent := names.Topic{Persistent: true, Namespace: shop, Local: "partitioned"}
	check(t, r.Catalog.Partitions.Create(ctx, parent, 2))
	topics := create(t, r, shop, 3)
	deleteElsewhere := func(name names.Topic, logs ...*topic.Topic) {
		check(t, r.Catalog.Deletes.DeleteTopic(ctx, name, []string{"other"}, nil))
		for _, one := range logs {
			regiontest.Eventually(t, "the log has gone", func() bool { return !must(r.Storage.HasLog(ctx, one.Name().LogName())) })
		}
	}
	// Changes are applied in order, so none that concerns the whole namespace is left after this.
	deleteElsewhere(topics[0].Name(), topics[0])

	// A change that looked at the neighbour would wait here for ever, and hold up the next.
	neighbour := r.handleOf(topics[2].Name())
	neighbour.resolveMu.Lock()
	defer neighbour.resolveMu.Unlock()
	deleteElsewhere(topics[1].Name(), topics[1])
	deleteElsewhere(parent, must(r.Open(ctx, parent.WithPartition(0), true)), must(r.Open(ctx, parent.WithPartition(1), true)))
}
