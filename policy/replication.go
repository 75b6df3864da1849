package policy

import (
	"context"

	"github.com/geminga-mq/geminga/internal/names"
)

// These methods keep regions in step. What they pass is opaque and versioned, and may be lost,
// repeated or reordered on the way.

// Digest describes the whole catalog in 8 KiB. Catalogs that agree have equal summaries.
func (c *Catalog) Digest() []byte { return c.records.Digest() }

// Differences returns batches that hold whatever the catalog of that summary lacks, and a little more.
func (c *Catalog) Differences(summary []byte) (batches [][]byte, err error) {
	return c.records.Differences(summary)
}

// Changes returns batches that hold what has changed since the call that returned the mark after, and
// the mark for the next call. A mark beyond all others yields only the present one.
func (c *Catalog) Changes(after uint64) (batches [][]byte, mark uint64) {
	return c.records.Changes(after)
}

// Merge takes in a batch from another region, and notes the conflicts that it brings to light.
func (c *Catalog) Merge(ctx context.Context, batch []byte) error {
	return c.records.AddBatch(ctx, batch, c.mergeConflicts)
}

// ExportTopicRecords returns what this region holds of a topic, its namespace and its tenant, for [Catalog.Holds].
// The topic's own name may be empty, and its namespace's too.
func (c *Catalog) ExportTopicRecords(topic names.Topic) []byte {
	return c.records.Batch(append(topicPath(topic), deletionKey(topic))...)
}

// HasRecords reports whether this region has heard of everything in another's lineage.
func (c *Catalog) HasRecords(lineage []byte) bool { return c.records.ContainsBatch(lineage) }
