package policy

import (
	"context"
	"fmt"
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
	deletionPrefix = "deletion/"
	seenPrefix     = "seen/" // + origin: the deleting region's mark for that origin
	byPrefix       = "by/"   // + region: it made the delete
	lastPrefix     = "last/" // + region: the number of the last delete that affected it; if absent, this delete

	// A delete's record keeps up to this many marks of earlier generations, for a region that missed several deletes.
	maxCarriedMarks = 64
)

// Generation distinguishes a topic from earlier topics of the same name. It counts the deletes of the tenant, the
// namespace, the topic and, for a partition, that partition. A delete that affects only one region is not counted.
type Generation [4]uint64

// ParseGeneration is the inverse of [Generation.String].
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

func deletionKey(topic names.Topic) string { return deletionPrefix + topic.LogName() }

// namespaceGeneration is the generation that a namespace has, or will have when it is made.
func (c *Catalog) namespaceGeneration(name names.Namespace) (g Generation) {
	copy(g[:], c.records.Generation(namespacePath(name)))
	return g
}

// deleteCounts returns how often a topic has been deleted within one generation of its namespace, and the number of
// the last of those deletes that affected a region.
func (c *Catalog) deleteCounts(topic names.Topic, namespace Generation, region string) (count, last uint64) {
	r, _ := c.records.Get(deletionKey(topic))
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
func (c *Catalog) Generations(topic names.Topic) Generations {
	namespace := c.namespaceGeneration(topic.Namespace)
	l := Generations{Current: namespace, oldest: namespace}
	parent, index := topic.Partition()
	r, _ := c.records.Find(topicPath(parent))
	l.Cleared = policiesClearedAt(r, c.region)
	l.Current[2], l.oldest[2] = c.deleteCounts(parent, namespace, c.region)
	if index >= 0 {
		l.Current[3], l.oldest[3] = c.deleteCounts(topic, namespace, c.region)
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

// Deletion is empty for a topic that was never deleted by its own name.
func (c *Catalog) Deletion(topic names.Topic) Deletion {
	r, _ := c.records.Get(deletionKey(topic))
	d := Deletion{Seen: map[string]uint64{}}
	for name, count := range r.Counts {
		if origin, ok := strings.CutPrefix(name, seenPrefix); ok {
			d.Seen[origin] = uint64(max(count, 0))
		} else if region, ok := strings.CutPrefix(name, byPrefix); ok {
			d.By = append(d.By, region)
		}
	}
	slices.Sort(d.By)
	return d
}

// DeleteTopic drops a topic's partition count and grants, here and in its peers. If it has peers, the delete starts a
// new generation and records seen, this region's marks. The caller deletes this region's logs.
func (c *Catalog) DeleteTopic(ctx context.Context, topic names.Topic, peers []string, seen map[string]uint64) error {
	return c.records.Update(ctx, func() (records []record.Record, err error) {
		r, err := c.findOrNewTopic(topic)
		if err != nil {
			return nil, err
		}
		if len(peers) > 0 {
			records = append(records, c.newDeletionRecord(topic, peers, seen))
		}
		// A peer that is cut off may have a record where this region has none.
		if _, index := topic.Partition(); len(r.Fields) > 0 || (len(peers) > 0 && index < 0) {
			records = append(records, c.afterTopicDelete(r, topic.Namespace, peers))
		}
		return records, nil
	})
}

// AddSeenMark adds a mark to a topic's latest delete. Entries up to that mark then no longer make a region keep the
// topic.
func (c *Catalog) AddSeenMark(ctx context.Context, topic names.Topic, origin string, mark uint64) error {
	return c.write(ctx, func() (record.Record, error) {
		r, ok := c.records.Get(deletionKey(topic))
		if !ok {
			r = record.Record{Key: deletionKey(topic), Generation: []uint64{0, 0, 0}}
		}
		r.Counts = map[string]int{seenPrefix + origin: int(min(mark, math.MaxInt))}
		return r, nil
	})
}

func (c *Catalog) newDeletionRecord(topic names.Topic, peers []string, seen map[string]uint64) record.Record {
	namespace := c.namespaceGeneration(topic.Namespace)
	count, _ := c.deleteCounts(topic, namespace, c.region)
	counts := map[string]int{byPrefix + c.region: 1}
	// A region that no longer serves the namespace may still hold the topic. The delete does not affect it either.
	for _, region := range c.Regions() {
		_, last := c.deleteCounts(topic, namespace, region)
		counts[lastPrefix+region] = int(last)
	}
	for _, region := range append([]string{c.region}, peers...) {
		counts[lastPrefix+region] = int(count + 1)
	}
	carried := c.Deletion(topic).Seen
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

// regionsOutsideDelete returns the other regions that serve the namespace but are not the topic's peers. A delete here
// does not affect them.
func (c *Catalog) regionsOutsideDelete(namespace names.Namespace, peers []string) []string {
	return slices.DeleteFunc(c.OtherServingRegions(namespace), func(region string) bool { return slices.Contains(peers, region) })
}

// OtherServingRegions returns the other regions that serve a namespace and have not been retired, sorted.
func (c *Catalog) OtherServingRegions(name names.Namespace) []string {
	n, _ := c.Namespace(name)
	return slices.DeleteFunc(slices.Clone(n.tenantRegions), func(region string) bool { return region == c.region || !n.ServedIn(region) || c.Retired(region) })
}

// tombstoneFor returns the record that deletes r. It lists the changes to r and its descendants that this region knew
// of, so that another region can report the changes that the delete overrode unseen.
func (c *Catalog) tombstoneFor(r record.Record) record.Record {
	return r.Deleted(c.descendants(r.Key)...)
}

// descendants returns the records under a tenant's or a namespace's key, of every generation.
func (c *Catalog) descendants(key string) []record.Record {
	switch kind, name, _ := strings.Cut(key, "/"); kind + "/" {
	case tenantPrefix:
		return append(c.records.Scan(namespacePrefix+name+"/"), c.records.Scan(topicPrefix+name+"/")...)
	case namespacePrefix:
		return slices.DeleteFunc(c.records.Scan(topicPrefix+name+"/"), func(r record.Record) bool {
			topic, _ := topicOfKey(r.Key)
			return topic.Namespace.String() != name
		})
	}
	return nil
}
