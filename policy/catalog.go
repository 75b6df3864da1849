package policy

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Catalog is one node's access to its region's copy of the catalog. It keeps that copy in step with the metadata store
// and with other regions, and its parts each read and write one subject. Reads come from memory and return values that
// are the caller's own. A write returns once it is durable and visible to this node's reads.
type Catalog struct {
	Regions     *Regions
	Tenants     *Tenants
	Issuers     *Issuers
	Namespaces  *Namespaces
	Defaults    *Defaults
	Partitions  *Partitions
	Permissions *Permissions
	Isolation   *IsolationPolicies
	Groups      *ResourceGroups
	Deletes     *Deletes
	Tombstones  *Tombstones
	Failovers   *Failovers
	Terms       *Terms
	Conflicts   *Conflicts

	replica
	store    *store
	watchers sync.Map // its keys are *watcher
}

// OpenCatalog loads the catalog from the metadata of the named region, and follows it until Close.
func OpenCatalog(ctx context.Context, metadata *cluster.Store, region string, logger *slog.Logger) (*Catalog, error) {
	s := &store{region: region}
	c := &Catalog{replica: s, store: s}
	// A part uses only those above it.
	c.Regions = &Regions{s}
	c.Terms = &Terms{s, c.Regions}
	c.Failovers = &Failovers{s, c.Terms}
	c.Namespaces = &Namespaces{s, c.Regions, c.Terms}
	c.Tenants = &Tenants{s, c.Regions, c.Namespaces}
	c.Issuers = &Issuers{store: s, tenants: c.Tenants}
	c.Defaults = &Defaults{s, c.Tenants, c.Namespaces}
	c.Partitions = &Partitions{s, c.Namespaces}
	c.Permissions = &Permissions{s}
	c.Isolation = &IsolationPolicies{store: s}
	c.Groups = &ResourceGroups{s}
	c.Deletes = &Deletes{s, c.Regions, c.Namespaces}
	c.Tombstones = &Tombstones{s}
	c.Conflicts = &Conflicts{s, c.Regions, c.Tenants, c.Namespaces}

	var err error
	s.Replica, err = record.Open(ctx, metadata, region, parentKey, cmp.Or(logger, slog.New(slog.DiscardHandler)), c.changed)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Close stops following the store, and ends every watch.
func (c *Catalog) Close() {
	c.store.Close()
	for w := range c.watchers.Range {
		w.(*watcher).running.Stop()
	}
}

// replica has the catalog's methods that know nothing of what its records mean. The bytes that regions exchange are
// opaque and versioned, and may be lost, repeated or reordered on the way.
type replica interface {
	// Refresh catches up with writes made through the region's other nodes. Call it before refusing a
	// request because something was not found.
	Refresh(ctx context.Context) error
	// Revision rises with each commit that this node's reads see whole.
	Revision() int64
	// Sequence rises at the moment of any change to what this node's reads see. So what is derived from reads that follow
	// a call holds for as long as the number stays the same.
	Sequence() uint64
	// Digest describes the whole catalog in 8 KiB. Catalogs that agree have equal digests.
	Digest() []byte
	// Differences returns batches that hold whatever the catalog with that digest lacks, and a little more.
	Differences(digest []byte) (batches [][]byte, err error)
	// Changes returns batches with the records that have changed since the call that returned the sequence number after,
	// and the number to pass to the next call. A number above all others yields only the current one.
	Changes(after uint64) (batches [][]byte, sequence uint64)
	// HasRecords reports whether merging in another region's batch would change nothing.
	HasRecords(batch []byte) bool
}

// Merge applies a batch from another region, and records the conflicts that it reveals.
func (c *Catalog) Merge(ctx context.Context, batch []byte) error {
	return c.store.AddBatch(ctx, batch, c.Conflicts.causedBy)
}

// ExportTopicRecords returns this region's records of a topic, its namespace and its tenant as one batch, for
// HasRecords in another region. The topic's own name may be empty, and its namespace's too.
func (c *Catalog) ExportTopicRecords(topic names.Topic) []byte {
	return c.store.Batch(append(topicPath(topic), deletionKey(topic))...)
}

// Change says which parts of the catalog have changed. It is empty if only the list of conflicts has.
type Change struct {
	// Everything is set by a change to a region, since its defaults, its isolation policies and its retirement bear on
	// every namespace.
	Everything bool
	Tenants    map[string]bool
	Namespaces map[names.Namespace]bool
	// Topics has, by namespace, those whose partitions, grants or deletes have changed. A partition counts as its topic.
	Topics map[names.Namespace]map[names.Topic]bool
}

// AffectsAllOf reports whether what the catalog says of a namespace, and so of each of its topics, may have changed.
func (c Change) AffectsAllOf(namespace names.Namespace) bool {
	return c.Everything || c.Tenants[namespace.Tenant] || c.Namespaces[namespace]
}

// Affects reports whether what the catalog says of a namespace or of any of its topics may have changed.
func (c Change) Affects(namespace names.Namespace) bool {
	return c.AffectsAllOf(namespace) || c.Topics[namespace] != nil
}

func (c *Change) add(key string) {
	switch kind, name, _ := strings.Cut(key, "/"); kind + "/" {
	case conflictsPrefix:
	case tenantPrefix:
		c.Tenants = record.WithEntry(c.Tenants, name, true)
	case namespacePrefix:
		namespace, _ := names.ParseNamespace(name) // one that cannot be parsed has no topics
		c.Namespaces = record.WithEntry(c.Namespaces, namespace, true)
	case topicPrefix, deletionPrefix:
		topic, _ := names.TopicOfLog(name)
		topic, _ = topic.Partition()
		c.Topics = record.WithEntry(c.Topics, topic.Namespace, record.WithEntry(c.Topics[topic.Namespace], topic, true))
	default:
		c.Everything = true
	}
}

// Watch calls changed after the catalog has changed, from one goroutine, and once for all the changes made while it
// ran. Stop waits for a call under way, so changed must not call it.
func (c *Catalog) Watch(changed func(Change)) (stop func()) {
	w := &watcher{wake: make(chan struct{}, 1), running: tasks.NewGroup()}
	w.running.OnSignal(w.wake, func(context.Context) { changed(w.takePending()) })
	w.running.OnStop(func() { c.watchers.Delete(w) })
	c.watchers.Store(w, nil)
	return w.running.Stop
}

// changed is told the keys of each commit.
func (c *Catalog) changed(keys []string) {
	c.Isolation.patterns.Clear()
	for w := range c.watchers.Range {
		w.(*watcher).notify(keys)
	}
}

// A watcher has a goroutine of its own, so that a slow one delays no other.
type watcher struct {
	running *tasks.Group
	wake    chan struct{}

	mu      sync.Mutex
	pending Change
}

func (w *watcher) notify(keys []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, key := range keys {
		w.pending.add(key)
	}
	tasks.Signal(w.wake)
}

func (w *watcher) takePending() (change Change) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change, w.pending = w.pending, Change{}
	return change
}

// Seeds are stamped before any time that a clock reads, and belong to the first generation. So
// wherever they meet an admin's change or delete, they lose.
const seedMillis = 0

// Seed is what a node's configuration enters into the catalog.
type Seed struct {
	Regions    []Region    // this region is added if it is not listed; credentials in geo addresses are left out
	Tenants    []Tenant    // one with no regions allows them all
	Namespaces []Namespace // one with no regions is served in all of its tenant's, and not replicated
}

// Seed makes whatever the catalog has never held. Every region may seed alone, and they still converge;
// a seed never overrides or revives what an admin changed or deleted. The one thing that it updates is
// this region's own addresses, until an admin sets them.
func (c *Catalog) Seed(ctx context.Context, seed Seed) error {
	if err := c.Refresh(ctx); err != nil {
		return err
	}
	if err := c.seedRegions(ctx, seed.Regions); err != nil {
		return err
	}
	if err := c.seedTenants(ctx, seed.Tenants); err != nil {
		return err
	}
	return c.seedNamespaces(ctx, seed.Namespaces)
}

func (c *Catalog) seedRegions(ctx context.Context, regions []Region) error {
	records := []record.Record{seedRecord(regionPath(c.store.region), nil)}
	for _, region := range regions {
		region.Geo = slices.Clone(region.Geo)
		for i, address := range region.Geo {
			region.Geo[i] = geoaddr.Public(address)
		}
		if held, _ := c.Regions.Get(region.Name); region.Name == c.store.region && region.Listeners == nil && held.Listeners != nil {
			region.Listeners = map[string]string{} // nil would keep those that it no longer has
		}
		if err := region.check(); err != nil {
			return fmt.Errorf("configured region: %w", err)
		}
		r := seedRecord(regionPath(region.Name), region.fields())
		if region.Name == c.store.region {
			r = c.restampAboveSeeds(r)
		}
		records = append(records, r)
	}
	return c.store.Add(ctx, records)
}

// restampAboveSeeds stamps r above the other regions' seeds for the same record, because a region knows its own
// addresses best.
func (c *Catalog) restampAboveSeeds(r record.Record) record.Record {
	held, _ := c.store.Get(r.Key)
	for name, f := range r.Fields {
		former := held.Fields[name]
		if former.Stamp.Counter == 0 || !bytes.Equal(former.Value, f.Value) {
			r = r.With(name, f.Value, hlc.Stamp{Millis: seedMillis, Counter: former.Stamp.Counter + 1})
		}
	}
	return r
}

func (c *Catalog) seedTenants(ctx context.Context, tenants []Tenant) error {
	var records []record.Record
	for _, t := range tenants {
		if _, held := c.store.Get(tenantPrefix + t.Name); held {
			continue
		}
		if len(t.Regions) == 0 {
			t.Regions = c.Regions.Names()
		}
		if err := c.Tenants.check(t); err != nil {
			return fmt.Errorf("configured tenant: %w", err)
		}
		records = append(records, seedRecord(tenantPath(t.Name), t.fields()))
	}
	return c.store.Add(ctx, records)
}

func (c *Catalog) seedNamespaces(ctx context.Context, namespaces []Namespace) error {
	var records []record.Record
	for _, n := range namespaces {
		if _, held := c.store.Get(namespacePrefix + n.Name.String()); held {
			continue
		}
		// The tenant may be yet to arrive from another region, or an admin may have narrowed or deleted
		// it. None of that should stop a node from starting; reads keep within the tenant's regions.
		tenant, _ := c.Tenants.Get(n.Name.Tenant)
		if len(n.Regions) == 0 && len(n.Replication) == 0 {
			n.Regions = tenant.Regions
			if n.Name.Region != "" {
				n.Regions = []string{n.Name.Region}
			} else if len(n.Regions) == 0 {
				n.Regions = c.Regions.Names()
			}
		}
		n.tenantRegions = slices.Concat(n.Regions, n.Replication)
		if err := cmp.Or(n.check(), n.checkRegions(nil)); err != nil {
			return fmt.Errorf("configured namespace: %w", err)
		}
		records = append(records, seedRecord(namespacePath(n.Name), n.fields()))
	}
	return c.store.Add(ctx, records)
}

func seedRecord(path record.Path, values fields) record.Record {
	r := record.Record{Key: path[len(path)-1], Generation: make([]uint64, len(path)), Live: true}
	for name, value := range values {
		if with := r.With(name, value, hlc.Stamp{Millis: seedMillis}); !isEmptyValue(with.Fields[name]) {
			r = with
		}
	}
	return r
}
