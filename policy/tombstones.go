package policy

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Tombstone identifies a delete of a tenant, a namespace or a topic that has not been archived. Its records say what
// the deleting region had seen, which is needed only until every region has acted on the delete.
type Tombstone struct {
	Key        string   `json:"key"`
	Generation []uint64 `json:"generation"`
}

// LogPrefix returns the prefix of the names of all logs that the delete may affect.
func (t Tombstone) LogPrefix() string {
	path := pathOf(t.Key)
	if len(path) == 0 {
		return ""
	}
	_, name, _ := strings.Cut(path[min(len(path), 2)-1], "/")
	return name + "/"
}

// TombstoneKeys returns the keys of the tombstones that a log of a deleted topic may need.
func TombstoneKeys(topic names.Topic) []string {
	parent, _ := topic.Partition()
	return append(topicPath(parent), deletionKey(parent), deletionKey(topic))
}

// Tombstones lists the deletes whose records are still whole, and archives those that every region has acted on.
type Tombstones struct{ store *store }

// List returns the deletes that have not been archived. It leaves out those whose parent was deleted later,
// since they are archived with the parent.
func (ts *Tombstones) List() (all []Tombstone) {
	for _, prefix := range []string{tenantPrefix, namespacePrefix, topicPrefix, deletionPrefix} {
		for _, r := range ts.store.Scan(prefix) {
			if ts.awaitsArchive(r) {
				all = append(all, Tombstone{Key: r.Key, Generation: r.Generation})
			}
		}
	}
	return all
}

// awaitsArchive reports whether a record has a delete that is not archived yet. That includes a tenant or a namespace
// that has been created again, because the records of its previous generation remain.
func (ts *Tombstones) awaitsArchive(r record.Record) bool {
	deleted := r.IsTombstone() || (r.Generation[len(r.Generation)-1] > 0 && !strings.HasPrefix(r.Key, topicPrefix))
	if !deleted || !slices.Equal(ts.store.Generation(pathOf(r.Key)), r.Generation) {
		return false
	}
	archived, _ := ts.store.Archived(r.Key)
	return slices.Compare(archived.Generation, r.Generation) < 0
}

// KnowsOfDelete reports whether this region knows of a delete, or of a later one that covers it.
func (ts *Tombstones) KnowsOfDelete(t Tombstone) bool {
	return slices.Compare(ts.store.Generation(pathOf(t.Key)), t.Generation) >= 0
}

// Archive replaces the records of some deletes with just their generations, here and then in every region. Every
// region that is not retired must have acted on those deletes, and must have version 2.
func (ts *Tombstones) Archive(ctx context.Context, tombstones []Tombstone) error {
	for more := true; more; {
		err := ts.store.Update(ctx, func() ([]record.Record, error) {
			var due []record.Record
			for _, t := range tombstones {
				if r, held := ts.store.Get(t.Key); held && slices.Equal(r.Generation, t.Generation) && ts.awaitsArchive(r) {
					due = append(due, record.Record{Key: r.Key, Generation: r.Generation, Counts: unaffectedRegionCounts(r), KnownAtDelete: r.KnownAtDelete})
				}
			}
			pages, count := ts.store.ArchivePages(due)
			more = count < len(due)
			return pages, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// unaffectedRegionCounts returns the counts in a topic's delete that name the regions which it did not affect.
func unaffectedRegionCounts(r record.Record) map[string]int {
	counts := maps.Clone(r.Counts)
	maps.DeleteFunc(counts, func(name string, last int) bool {
		return !strings.HasPrefix(name, lastPrefix) || uint64(last) == r.Generation[len(r.Generation)-1]
	})
	if len(counts) == 0 {
		return nil
	}
	return counts
}

// RemoveArchived deletes from the metadata the records that the archive has superseded. It needs version 2.
func (ts *Tombstones) RemoveArchived(ctx context.Context) error { return ts.store.RemoveDropped(ctx) }

// IsArchived reports whether the delete that ended a generation of a topic has been archived. What the deleting
// region had seen is then no longer known.
func (ts *Tombstones) IsArchived(topic names.Topic, g Generation) bool {
	parent, _ := topic.Partition()
	ended := func(key string, deletes uint64) bool {
		return ts.store.Obsolete(record.Record{Key: key, Generation: []uint64{g[0], g[1], deletes}, Live: true})
	}
	return ended(deletionKey(parent), g[2]) || (topic != parent && ended(deletionKey(topic), g[3]))
}
