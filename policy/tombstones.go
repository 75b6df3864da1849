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

// parentKey returns the key of a topic's namespace, or of a namespace's tenant.
func parentKey(key string) string {
	switch kind, name, _ := strings.Cut(key, "/"); kind + "/" {
	case namespacePrefix:
		tenant, _, _ := strings.Cut(name, "/")
		return tenantPrefix + tenant
	case topicPrefix, deletionPrefix:
		if topic, err := names.TopicOfLog(name); err == nil {
			return namespacePrefix + topic.Namespace.String()
		}
	}
	return ""
}

func pathOf(key string) (path record.Path) {
	for ; key != ""; key = parentKey(key) {
		path = append(path, key)
	}
	slices.Reverse(path)
	return path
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

// Tombstones returns the deletes that have not been archived. It leaves out those whose parent was deleted later,
// since they are archived with the parent.
func (c *Catalog) Tombstones() (all []Tombstone) {
	for _, prefix := range []string{tenantPrefix, namespacePrefix, topicPrefix, deletionPrefix} {
		for _, r := range c.records.Scan(prefix) {
			if c.awaitsArchive(r) {
				all = append(all, Tombstone{Key: r.Key, Generation: r.Generation})
			}
		}
	}
	return all
}

// awaitsArchive reports whether a record has a delete that is not archived yet. That includes a tenant or a namespace
// that has been created again, because the records of its previous generation remain.
func (c *Catalog) awaitsArchive(r record.Record) bool {
	deleted := r.IsTombstone() || (r.Generation[len(r.Generation)-1] > 0 && !strings.HasPrefix(r.Key, topicPrefix))
	if !deleted || !slices.Equal(c.records.Generation(pathOf(r.Key)), r.Generation) {
		return false
	}
	archived, _ := c.records.Archived(r.Key)
	return slices.Compare(archived.Generation, r.Generation) < 0
}

// KnowsOfDelete reports whether this region knows of a delete, or of a later one that covers it.
func (c *Catalog) KnowsOfDelete(t Tombstone) bool {
	return slices.Compare(c.records.Generation(pathOf(t.Key)), t.Generation) >= 0
}

// Archive replaces the records of some deletes with just their generations, here and then in every region. Every
// region that is not retired must have acted on those deletes, and must have version 2.
func (c *Catalog) Archive(ctx context.Context, tombstones []Tombstone) error {
	for more := true; more; {
		err := c.records.Update(ctx, func() ([]record.Record, error) {
			var due []record.Record
			for _, t := range tombstones {
				if r, held := c.records.Get(t.Key); held && slices.Equal(r.Generation, t.Generation) && c.awaitsArchive(r) {
					due = append(due, record.Record{Key: r.Key, Generation: r.Generation, Counts: unaffectedRegionCounts(r), KnownAtDelete: r.KnownAtDelete})
				}
			}
			pages, count := c.records.ArchivePages(due)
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
func (c *Catalog) RemoveArchived(ctx context.Context) error { return c.records.RemoveDropped(ctx) }

// DeleteArchived reports whether the delete that ended a generation of a topic has been archived. What the deleting
// region had seen is then no longer known.
func (c *Catalog) DeleteArchived(topic names.Topic, g Generation) bool {
	parent, _ := topic.Partition()
	ended := func(key string, deletes uint64) bool {
		return c.records.Obsolete(record.Record{Key: key, Generation: []uint64{g[0], g[1], deletes}, Live: true})
	}
	return ended(deletionKey(parent), g[2]) || (topic != parent && ended(deletionKey(topic), g[3]))
}
