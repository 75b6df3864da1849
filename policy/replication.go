package policy

import (
	"context"

	"github.com/geminga-mq/geminga/internal/names"
)

// These methods replicate the catalog between regions. The bytes that they exchange are opaque and versioned, and may
// be lost, repeated or reordered on the way.

// Digest describes the whole catalog in 8 KiB. Catalogs that agree have equal digests.
func (c *Catalog) Digest() []byte { return c.records.Digest() }

// Differences returns batches that hold whatever the catalog with that digest lacks, and a little more.
func (c *Catalog) Differences(digest []byte) (batches [][]byte, err error) {
	return c.records.Differences(digest)
}

// Changes returns batches with the records that have changed since the call that returned the sequence number after,
// and the number to pass to the next call. A number above all others yields only the current one.
func (c *Catalog) Changes(after uint64) (batches [][]byte, sequence uint64) {
	return c.records.Changes(after)
}

// Merge applies a batch from another region, and records the conflicts that it reveals.
func (c *Catalog) Merge(ctx context.Context, batch []byte) error {
	return c.records.AddBatch(ctx, batch, c.mergeConflicts)
}

// ExportTopicRecords returns this region's records of a topic, its namespace and its tenant as one batch, for
// [Catalog.HasRecords] in another region. The topic's own name may be empty, and its namespace's too.
func (c *Catalog) ExportTopicRecords(topic names.Topic) []byte {
	return c.records.Batch(append(topicPath(topic), deletionKey(topic))...)
}

// HasRecords reports whether this region's catalog already has everything in another region's batch.
func (c *Catalog) HasRecords(batch []byte) bool { return c.records.ContainsBatch(batch) }
