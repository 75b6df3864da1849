package policy

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// A topic's latest delete has a record of its own, which outlasts the namespace. The last number of that record's
// generation counts the deletes. Everything else in it is a count too, so concurrent deletes in two regions merge to
// the larger values.
const (
	seenPrefix = "seen/" // + origin: the deleting region's mark for that origin
	byPrefix   = "by/"   // + region: it made the delete
	lastPrefix = "last/" // + region: the number of the last delete that affected it; if absent, this delete

	// A delete's record keeps up to this many marks of earlier generations, for a region that missed several deletes.
	maxCarriedMarks = 64
)

// Generation distinguishes a topic from earlier topics of the same name. It counts the deletes of the tenant, the
// namespace, the topic and, for a partition, that partition. A delete that affects only one region is not counted.
type Generation [4]uint64

func ParseGeneration(text string) (g Generation, err error) {
	if text == "" {
		return g, nil
	}
	if _, err := fmt.Sscanf(text, "%d.%d.%d.%d", &g[0], &g[1], &g[2], &g[3]); err != nil || g.String() != text {
		return Generation{}, fmt.Errorf("%.100q is not a generation", text)
	}
	return g, nil
}

// String is empty for the first generation.
func (g Generation) String() string {
	if g == (Generation{}) {
		return ""
	}
	return fmt.Sprintf("%d.%d.%d.%d", g[0], g[1], g[2], g[3])
}

// Deletes records the deletes of topics, so that each region can tell, however late it hears of one, which of its logs
// and grants the delete has ended.
type Deletes struct {
	store      *store
	regions    *Regions
	namespaces *Namespaces
}

func deletionKey(topic names.Topic) string { return deletionPrefix + topic.LogName() }

// namespaceGeneration is the generation that a namespace has, or will have when it is made.
func (ds *Deletes) namespaceGeneration(name names.Namespace) (g Generation) {
	copy(g[:], ds.store.Generation(namespacePath(name)))
	return g
}

// deleteCounts returns how often a topic has been deleted within one generation of its namespace, and the number of
// the last of those deletes that affected a region.
func (ds *Deletes) deleteCounts(topic names.Topic, namespace Generation, region string) (count, last uint64) {
	r, _ := ds.store.Get(deletionKey(topic))
	if len(r.Generation) != 3 || !slices.Equal(r.Generation[:2], namespace[:2]) {
		return 0, 0
	}
	if last, ok := r.Counts[lastPrefix+region]; ok {
		return r.Generation[2], uint64(last)
	}
	return r.Generation[2], r.Generation[2]
}

// Generations is the range of a topic's generations that have not been deleted in this region.
type Generations struct {
	// Current is the generation that the topic has, or will have when it is made.
	Current Generation
	// Cleared is the stamp of the last delete, in another region, at which this region had no topic of the same name.
	// Global policies set before it do not apply here.
	Cleared hlc.Stamp
	oldest  Generation
}

// Generations returns the live generations of a topic, which need not exist. There is more than one if other regions
// have deleted a same-name topic that was not replicated with this region's.
func (ds *Deletes) Generations(topic names.Topic) Generations {
	namespace := ds.namespaceGeneration(topic.Namespace)
	l := Generations{Current: namespace, oldest: namespace}
	parent, index := topic.Partition()
	r, _ := ds.store.Find(topicPath(parent))
	l.Cleared = policiesClearedAt(r, ds.store.region)
	l.Current[2], l.oldest[2] = ds.deleteCounts(parent, namespace, ds.store.region)
	if index >= 0 {
		l.Current[3], l.oldest[3] = ds.deleteCounts(topic, namespace, ds.store.region)
	}
	return l
}

// IsDeleted reports whether what belongs to a generation has been deleted in this region.
func (l Generations) IsDeleted(g Generation) bool {
	if order := slices.Compare(g[:2], l.oldest[:2]); order != 0 {
		return order < 0
	}
	return g[2] < l.oldest[2] || g[3] < l.oldest[3]
}

// IsAhead reports whether a generation follows a delete that this node has yet to hear of.
func (l Generations) IsAhead(g Generation) bool {
	if order := slices.Compare(g[:2], l.Current[:2]); order != 0 {
		return order > 0
	}
	return g[2] > l.Current[2] || g[3] > l.Current[3]
}

// Deletion says which regions deleted a topic, and which of its entries they had seen.
type Deletion struct {
	By []string // the regions that made the latest delete: more than one if they did so at once
	// Seen holds their marks, by origin. An origin belongs to one incarnation of one topic, so a mark cannot be
	// mistaken for that of another incarnation.
	Seen map[string]uint64
}

// Latest describes the last delete of a topic. It is empty for a topic that was never deleted by its own name.
func (ds *Deletes) Latest(topic names.Topic) Deletion {
	r, _ := ds.store.Get(deletionKey(topic))
	d := Deletion{By: slices.Sorted(maps.Keys(countsUnder(r, byPrefix))), Seen: map[string]uint64{}}
	for origin, mark := range countsUnder(r, seenPrefix) {
		d.Seen[origin] = uint64(max(mark, 0))
	}
	return d
}

// DeleteTopic drops a topic's partition count and grants, here and in its peers. If it has peers, the delete starts a
// new generation and records seen, this region's marks. The caller deletes this region's logs.
func (ds *Deletes) DeleteTopic(ctx context.Context, topic names.Topic, peers []string, seen map[string]uint64) error {
	return ds.store.Update(ctx, func() (records []record.Record, err error) {
		r, err := ds.store.findOrNew(topicPath(topic))
		if err != nil {
			return nil, err
		}
		if len(peers) > 0 {
			records = append(records, ds.newDeletionRecord(topic, peers, seen))
		}
		// A peer that is cut off may have a record where this region has none.
		if _, index := topic.Partition(); len(r.Fields) > 0 || (len(peers) > 0 && index < 0) {
			records = append(records, ds.afterTopicDelete(r, topic.Namespace, peers))
		}
		return records, nil
	})
}

// AddSeenMark adds a mark to a topic's latest delete. Entries up to that mark then no longer make a region keep the
// topic.
func (ds *Deletes) AddSeenMark(ctx context.Context, topic names.Topic, origin string, mark uint64) error {
	return ds.store.write(ctx, func() (record.Record, error) {
		r, ok := ds.store.Get(deletionKey(topic))
		if !ok {
			r = record.Record{Key: deletionKey(topic), Generation: []uint64{0, 0, 0}}
		}
		r.Counts = map[string]int{seenPrefix + origin: int(min(mark, math.MaxInt))}
		return r, nil
	})
}

func (ds *Deletes) newDeletionRecord(topic names.Topic, peers []string, seen map[string]uint64) record.Record {
	namespace := ds.namespaceGeneration(topic.Namespace)
	count, _ := ds.deleteCounts(topic, namespace, ds.store.region)
	counts := map[string]int{byPrefix + ds.store.region: 1}
	// A region that no longer serves the namespace may still hold the topic. The delete does not affect it either.
	for _, region := range ds.regions.Names() {
		_, last := ds.deleteCounts(topic, namespace, region)
		counts[lastPrefix+region] = int(last)
	}
	for _, region := range append([]string{ds.store.region}, peers...) {
		counts[lastPrefix+region] = int(count + 1)
	}
	carried := ds.Latest(topic).Seen
	if len(carried) > maxCarriedMarks {
		carried = nil
	}
	for _, marks := range []map[string]uint64{carried, seen} {
		for origin, mark := range marks {
			counts[seenPrefix+origin] = max(counts[seenPrefix+origin], int(min(mark, math.MaxInt)))
		}
	}
	return record.Record{Key: deletionKey(topic), Generation: []uint64{namespace[0], namespace[1], count + 1}, Counts: counts}
}

// afterTopicDelete returns a topic's record as a delete here and in its peers leaves it. While any other region serves
// the namespace, the record stays: that region may be cut off, and have a same-name topic of its own.
func (ds *Deletes) afterTopicDelete(r record.Record, namespace names.Namespace, peers []string) record.Record {
	unaffected := slices.DeleteFunc(ds.namespaces.OtherServingRegions(namespace), func(region string) bool { return slices.Contains(peers, region) })
	if len(unaffected) == 0 {
		return ds.store.tombstoneFor(r)
	}
	drops := fields{droppedPrefix + ds.store.region: true}
	for _, region := range peers {
		drops[droppedPrefix+region] = true
	}
	for _, region := range unaffected {
		drops[unusedPrefix+region] = true
	}
	return ds.store.setFields(r, drops)
}

// Deleting a topic does not affect the regions outside its replication list. If such a region has its own topic of
// that name, it keeps the grants and global policies; if not, it clears them. It records its decision in
// settled/REGION and, if it cleared them, in cleared/REGION. The value of both is the stamp of the delete.
const (
	resolvedPrefix = "settled/"
	clearedPrefix  = "cleared/" // the region had no such topic, so nothing set before the delete applies there

	// trackedField gives a record to a topic that has global policies and nothing else in the catalog.
	trackedField = "tracked"
)

// isDeleteBookkeeping reports whether a field of a topic's record only tracks deletes, and is not set by an admin.
func isDeleteBookkeeping(field string) bool {
	return field == recreatedField || field == trackedField ||
		slices.ContainsFunc([]string{droppedPrefix, unusedPrefix, resolvedPrefix, clearedPrefix}, func(prefix string) bool { return strings.HasPrefix(field, prefix) })
}

// TrackTopic makes sure that a topic has a record, so that regions outside its replication list learn of its next
// delete.
func (ds *Deletes) TrackTopic(ctx context.Context, topic names.Topic) error {
	return ds.store.update(ctx, topicPath(topic), func(r record.Record) (record.Record, error) {
		return ds.store.setChangedFields(r, fields{trackedField: true}), nil
	})
}

func policiesClearedAt(r record.Record, region string) hlc.Stamp {
	return record.Value[hlc.Stamp](r, clearedPrefix+region)
}

// unresolvedRemote returns a topic's latest delete, and whether this region was outside it and has yet to
// resolve it.
func (ds *Deletes) unresolvedRemote(r record.Record) (latest hlc.Stamp, is bool) {
	for name, f := range r.Fields {
		if strings.HasPrefix(name, droppedPrefix) && f.Stamp.Compare(latest) > 0 {
			latest = f.Stamp
		}
	}
	return latest, latest.Compare(r.Fields[droppedPrefix+ds.store.region].Stamp) > 0 &&
		latest.Compare(record.Value[hlc.Stamp](r, resolvedPrefix+ds.store.region)) > 0
}

// UnresolvedRemote returns the topics that need [Deletes.ResolveRemote], in the namespaces that this
// region serves.
func (ds *Deletes) UnresolvedRemote() (topics []names.Topic) {
	for _, r := range ds.store.Scan(topicPrefix) {
		if _, is := ds.unresolvedRemote(r); !is {
			continue
		}
		topic, _ := topicOfKey(r.Key)
		if ds.store.regionsOf(topic.Namespace).ServedIn(ds.store.region) {
			topics = append(topics, topic)
		}
	}
	return topics
}

// MayLeaveUnresolved reports whether a change may have added to [Deletes.UnresolvedRemote], which reads every topic's
// record.
func (ds *Deletes) MayLeaveUnresolved(change Change) bool {
	for _, topics := range change.Topics {
		for topic := range topics {
			r, _ := ds.store.Get(topicPrefix + topic.LogName())
			if _, is := ds.unresolvedRemote(r); is {
				return true
			}
		}
	}
	return change.Everything || len(change.Tenants)+len(change.Namespaces) > 0
}

// ResolveRemote acts on a topic's delete that did not affect this region, if there is one. Unless this region
// has a topic of the same name, the grants and global policies from before the delete stop applying here. The function
// hasLog reports whether the region has a non-partitioned topic of that name.
func (ds *Deletes) ResolveRemote(ctx context.Context, topic names.Topic, hasLog func() (bool, error)) error {
	r, _ := ds.store.Find(topicPath(topic))
	deleted, is := ds.unresolvedRemote(r)
	if !is {
		return nil
	}
	hasSameNameTopic, err := hasLog()
	if err != nil {
		return err
	}
	return ds.store.Update(ctx, func() ([]record.Record, error) {
		r, _ := ds.store.Find(topicPath(topic))
		if latest, is := ds.unresolvedRemote(r); !is || latest != deleted {
			return nil, nil
		}
		decision := fields{resolvedPrefix + ds.store.region: deleted}
		if !hasSameNameTopic && recordInRegion(r, ds.store.region).Counts[usedPrefix+ds.store.region] == 0 {
			decision[clearedPrefix+ds.store.region] = deleted
		}
		return []record.Record{ds.store.setFields(r, decision)}, nil
	})
}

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
func unaffectedRegionCounts(r record.Record) (counts map[string]int) {
	for region, last := range countsUnder(r, lastPrefix) {
		if uint64(last) != r.Generation[len(r.Generation)-1] {
			counts = record.WithEntry(counts, lastPrefix+region, last)
		}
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
