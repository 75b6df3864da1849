package policy

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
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
	Deletes     *Deletes
	Tombstones  *Tombstones
	Failovers   *Failovers
	Terms       *Terms
	Conflicts   *Conflicts

	store    *store
	watchers watchers
}

// OpenCatalog loads the catalog from the metadata of the named region, and follows it until Close.
func OpenCatalog(ctx context.Context, metadata *cluster.Store, region string, logger *slog.Logger) (*Catalog, error) {
	s := &store{region: region}
	c := &Catalog{store: s}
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
	c.Deletes = &Deletes{s, c.Regions, c.Namespaces}
	c.Tombstones = &Tombstones{s}
	c.Conflicts = &Conflicts{s, c.Regions, c.Tenants, c.Namespaces}

	var err error
	s.Replica, err = record.Open(ctx, metadata, region, parentKey, cmp.Or(logger, slog.New(slog.DiscardHandler)), func(keys []string) {
		c.Isolation.patterns.Clear()
		c.watchers.notify(keys)
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Close stops following the store, and ends every watch.
func (c *Catalog) Close() {
	c.store.Close()
	c.watchers.stopAll()
}

// Refresh catches up with writes made through the region's other nodes. Call it before refusing a
// request because something was not found.
func (c *Catalog) Refresh(ctx context.Context) error { return c.store.Refresh(ctx) }

// Revision rises with each commit that this node's reads see whole.
func (c *Catalog) Revision() int64 { return c.store.Revision() }

// Sequence rises at the moment of any change to what this node's reads see. So what is derived from reads that follow
// a call holds for as long as the number stays the same.
func (c *Catalog) Sequence() uint64 { return c.store.Sequence() }

// These methods replicate the catalog between regions. The bytes that they exchange are opaque and versioned, and may
// be lost, repeated or reordered on the way.

// Digest describes the whole catalog in 8 KiB. Catalogs that agree have equal digests.
func (c *Catalog) Digest() []byte { return c.store.Digest() }

// Differences returns batches that hold whatever the catalog with that digest lacks, and a little more.
func (c *Catalog) Differences(digest []byte) (batches [][]byte, err error) {
	return c.store.Differences(digest)
}

// Changes returns batches with the records that have changed since the call that returned the sequence number after,
// and the number to pass to the next call. A number above all others yields only the current one.
func (c *Catalog) Changes(after uint64) (batches [][]byte, sequence uint64) {
	return c.store.Changes(after)
}

// Merge applies a batch from another region, and records the conflicts that it reveals.
func (c *Catalog) Merge(ctx context.Context, batch []byte) error {
	return c.store.AddBatch(ctx, batch, c.Conflicts.causedBy)
}

// ExportTopicRecords returns this region's records of a topic, its namespace and its tenant as one batch, for
// [Catalog.HasRecords] in another region. The topic's own name may be empty, and its namespace's too.
func (c *Catalog) ExportTopicRecords(topic names.Topic) []byte {
	return c.store.Batch(append(topicPath(topic), deletionKey(topic))...)
}

// HasRecords reports whether this region's catalog already has everything in another region's batch.
func (c *Catalog) HasRecords(batch []byte) bool { return c.store.ContainsBatch(batch) }
