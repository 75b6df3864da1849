package policy

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	partitionsCount = "partitions"

	// All regions share a topic's record, but a delete may affect only some of them. These fields and counts, of which
	// the first three end in a region's name, say which regions still have the topic.
	droppedPrefix  = "dropped/" // field: when the topic was deleted in that region
	usedPrefix     = "used/"    // count: that region has created the topic, or a partition's log
	unusedPrefix   = "unused/"  // field: when a delete elsewhere assumed that the region had never used the topic
	recreatedField = "remade"   // field: when the topic was given partitions again after a delete

	// A partition count can never be lowered, so a mistyped one must be refused.
	maxPartitions = 10_000
)

// Partitions keeps the partition counts of topics. A count only grows, and of two concurrent counts the larger holds.
type Partitions struct {
	store      *store
	namespaces *Namespaces
}

// withPartitions stores the partition count twice: as a count, which merges to the larger and decides, and as a field,
// whose stamp reveals a concurrent change.
func (ps *Partitions) withPartitions(r record.Record, count int) record.Record {
	r.Counts = map[string]int{partitionsCount: count}
	return ps.store.setChangedFields(r, fields{partitionsCount: count})
}

// topicRecord returns a topic's record as it applies in this region. It must not be written back.
func (s *store) topicRecord(topic names.Topic) record.Record {
	r, _ := s.Find(topicPath(topic))
	return recordInRegion(r, s.region)
}

// recordInRegion returns a topic's record without the partition count and fields that deletes have removed in a
// region.
func recordInRegion(r record.Record, region string) record.Record {
	inForce := func(prefix string) bool {
		return r.Fields[prefix+region].Stamp.Compare(r.Fields[recreatedField].Stamp) > 0
	}
	if inForce(droppedPrefix) || (inForce(unusedPrefix) && r.Counts[usedPrefix+region] == 0) {
		r.Counts = nil
	}
	gone := slices.MaxFunc([]hlc.Stamp{r.Fields[droppedPrefix+region].Stamp, policiesClearedAt(r, region)}, hlc.Stamp.Compare)
	if gone != (hlc.Stamp{}) {
		r.Fields = maps.Clone(r.Fields)
		maps.DeleteFunc(r.Fields, func(_ string, f record.Field) bool { return f.Stamp.Compare(gone) <= 0 })
	}
	return r
}

// RecordUsed records that this region is about to create logs of a partitioned topic. The topic then
// survives here if a region that is not its peer deletes it.
func (ps *Partitions) RecordUsed(ctx context.Context, topic names.Topic) error {
	return ps.store.Ensure(ctx, func() ([]record.Record, error) {
		if counts := ps.store.topicRecord(topic).Counts; counts[partitionsCount] <= 0 || counts[usedPrefix+ps.store.region] != 0 {
			return nil, nil
		}
		r, err := ps.store.findOrNew(topicPath(topic))
		r.Counts = map[string]int{usedPrefix + ps.store.region: 1}
		return []record.Record{r}, err
	})
}

// Count returns how many partitions a topic has, or 0 if it is not partitioned.
func (ps *Partitions) Count(topic names.Topic) int {
	return ps.store.topicRecord(topic).Counts[partitionsCount]
}

// Topics returns a namespace's partitioned topics, sorted.
func (ps *Partitions) Topics(namespace names.Namespace) []names.Topic {
	return slices.DeleteFunc(ps.store.topicsIn(namespace), func(topic names.Topic) bool { return ps.Count(topic) == 0 })
}

func checkPartitions(count int) error {
	return require(1 <= count && count <= maxPartitions, "a partitioned topic has from 1 to %d partitions, not %d", maxPartitions, count)
}

// Create records a partitioned topic. If two regions do so at once, the larger count holds.
func (ps *Partitions) Create(ctx context.Context, topic names.Topic, count int) error {
	if err := checkPartitions(count); err != nil {
		return err
	}
	if _, index := topic.Partition(); index >= 0 {
		return errcode.Invalid.Errorf("%s is the name of a partition, so it cannot have partitions", topic)
	}
	return ps.store.update(ctx, topicPath(topic), func(r record.Record) (record.Record, error) {
		if ps.Count(topic) > 0 {
			return r, errcode.Exists.Errorf("the partitioned topic %s already exists", topic)
		}
		if has := r.Counts[partitionsCount]; has > count {
			for _, region := range ps.namespaces.OtherServingRegions(topic.Namespace) {
				if recordInRegion(r, region).Counts != nil {
					return r, errcode.Exists.Errorf("region %s has %s with %d partitions, and regions share that count: ask for as many, or delete it there first", region, topic, has)
				}
			}
			// Only a new generation can have a lower count. It keeps the grants, which same-name topics in other
			// regions still use.
			next := ps.store.tombstoneFor(r)
			r.Generation, r.KnownAtDelete = next.Generation, next.KnownAtDelete
		}
		if slices.ContainsFunc(slices.Collect(maps.Keys(r.Fields)), func(name string) bool { return strings.HasPrefix(name, droppedPrefix) }) {
			r = ps.store.setFields(r, fields{recreatedField: true})
		}
		r = ps.withPartitions(r, count)
		r.Counts[usedPrefix+ps.store.region] = 1
		return r, nil
	})
}

// Grow raises a topic's partition count. Asking for the count that it has changes nothing.
func (ps *Partitions) Grow(ctx context.Context, topic names.Topic, count int) error {
	if err := checkPartitions(count); err != nil {
		return err
	}
	return ps.store.update(ctx, topicPath(topic), func(r record.Record) (record.Record, error) {
		if has := r.Counts[partitionsCount]; count < has {
			return r, errcode.Invalid.Errorf("%s has %d partitions, and their number can only grow", topic, has)
		}
		if ps.Count(topic) == 0 {
			return r, errcode.NotFound.Errorf("there is no partitioned topic %s", topic)
		}
		return ps.withPartitions(r, count), nil
	})
}
