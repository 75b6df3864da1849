package policy

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	topicPrefix     = "topic/"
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

func topicKey(topic names.Topic) string { return topicPrefix + topic.LogName() }

func topicPath(topic names.Topic) record.Path {
	return append(namespacePath(topic.Namespace), topicKey(topic))
}

func topicOfKey(key string) (names.Topic, bool) {
	log, ok := strings.CutPrefix(key, topicPrefix)
	topic, err := names.TopicOfLog(log)
	return topic, ok && err == nil
}

// withPartitions stores the partition count twice: as a count, which merges to the larger and decides, and as a field,
// whose stamp reveals a concurrent change.
func (c *Catalog) withPartitions(r record.Record, count int) record.Record {
	r.Counts = map[string]int{partitionsCount: count}
	return c.setChangedFields(r, fields{partitionsCount: count})
}

// topicRecord returns a topic's record as it applies in this region. It must not be written back.
func (c *Catalog) topicRecord(topic names.Topic) record.Record {
	r, _ := c.records.Find(topicPath(topic))
	return recordInRegion(r, c.region)
}

// recordInRegion returns a topic's record without the partition count and fields that deletes have removed in a
// region.
func recordInRegion(r record.Record, region string) record.Record {
	stands := func(prefix string) bool {
		return r.Fields[prefix+region].Stamp.Compare(r.Fields[recreatedField].Stamp) > 0
	}
	if stands(droppedPrefix) || (stands(unusedPrefix) && r.Counts[usedPrefix+region] == 0) {
		r.Counts = nil
	}
	gone := slices.MaxFunc([]hlc.Stamp{r.Fields[droppedPrefix+region].Stamp, policiesClearedAt(r, region)}, hlc.Stamp.Compare)
	if gone != (hlc.Stamp{}) {
		r.Fields = maps.Clone(r.Fields)
		maps.DeleteFunc(r.Fields, func(_ string, f record.Field) bool { return f.Stamp.Compare(gone) <= 0 })
	}
	return r
}

// findOrNewTopic returns a topic's record for a write, and starts one if it has none.
func (c *Catalog) findOrNewTopic(topic names.Topic) (record.Record, error) {
	namespace, err := c.findNamespace(topic.Namespace)
	if err != nil {
		return namespace, err
	}
	if r, ok := c.records.Find(topicPath(topic)); ok {
		return r, nil
	}
	return c.records.NewRecord(namespace, topicKey(topic))
}

// afterTopicDelete returns a topic's record as a delete here and in its peers leaves it. While any other region serves
// the namespace, the record stays: that region may be cut off, and have a same-name topic of its own.
func (c *Catalog) afterTopicDelete(r record.Record, namespace names.Namespace, peers []string) record.Record {
	unaffected := c.regionsOutsideDelete(namespace, peers)
	if len(unaffected) == 0 {
		return c.tombstoneFor(r)
	}
	drops := fields{droppedPrefix + c.region: true}
	for _, region := range peers {
		drops[droppedPrefix+region] = true
	}
	for _, region := range unaffected {
		drops[unusedPrefix+region] = true
	}
	return c.setFields(r, drops)
}

// RecordPartitionsUsed records that this region is about to create logs of a partitioned topic. The topic then
// survives here if a region that is not its peer deletes it.
func (c *Catalog) RecordPartitionsUsed(ctx context.Context, topic names.Topic) error {
	unnoted := func() bool {
		counts := c.topicRecord(topic).Counts
		return counts[partitionsCount] > 0 && counts[usedPrefix+c.region] == 0
	}
	if !unnoted() {
		return nil
	}
	return c.records.Update(ctx, func() ([]record.Record, error) {
		if !unnoted() {
			return nil, nil
		}
		r, err := c.findOrNewTopic(topic)
		r.Counts = map[string]int{usedPrefix + c.region: 1}
		return []record.Record{r}, err
	})
}

// Partitions returns how many partitions a topic has, or 0 if it is not partitioned.
func (c *Catalog) Partitions(topic names.Topic) int {
	return c.topicRecord(topic).Counts[partitionsCount]
}

// PartitionedTopics returns a namespace's partitioned topics, sorted.
func (c *Catalog) PartitionedTopics(namespace names.Namespace) []names.Topic {
	parent, err := c.findNamespace(namespace)
	if err != nil {
		return nil
	}
	var found []names.Topic
	within := namespace.String() + "/"
	for _, rest := range c.records.Children(parent, topicPrefix+within) {
		if topic, err := names.TopicOfLog(within + rest); err == nil && topic.Namespace == namespace && c.Partitions(topic) > 0 {
			found = append(found, topic)
		}
	}
	return found
}

func (c *Catalog) findPartitioned(topic names.Topic) (record.Record, error) {
	r, err := c.findOrNewTopic(topic)
	if err == nil && c.Partitions(topic) == 0 {
		err = refuse(ErrNotFound, "there is no partitioned topic %s", topic)
	}
	return r, err
}

func checkPartitions(count int) error {
	if count < 1 || count > maxPartitions {
		return refuse(ErrInvalid, "a partitioned topic has from 1 to %d partitions, not %d", maxPartitions, count)
	}
	return nil
}

// CreatePartitioned records a partitioned topic. If two regions do so at once, the larger count holds.
func (c *Catalog) CreatePartitioned(ctx context.Context, topic names.Topic, count int) error {
	if err := checkPartitions(count); err != nil {
		return err
	}
	if _, index := topic.Partition(); index >= 0 {
		return refuse(ErrInvalid, "%s is the name of a partition, so it cannot have partitions", topic)
	}
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findOrNewTopic(topic)
		if err != nil {
			return r, err
		}
		if c.Partitions(topic) > 0 {
			return r, refuse(ErrExists, "the partitioned topic %s exists already", topic)
		}
		if has := r.Counts[partitionsCount]; has > count {
			for _, region := range c.OtherServingRegions(topic.Namespace) {
				if recordInRegion(r, region).Counts != nil {
					return r, refuse(ErrExists, "region %s has %s with %d partitions, and regions share that count: ask for as many, or delete it there first", region, topic, has)
				}
			}
			// Only a new generation can have a lower count. It keeps the grants, which same-name topics in other
			// regions still use.
			next := c.tombstoneFor(r)
			r.Generation, r.KnownAtDelete = next.Generation, next.KnownAtDelete
		}
		if slices.ContainsFunc(slices.Collect(maps.Keys(r.Fields)), func(name string) bool { return strings.HasPrefix(name, droppedPrefix) }) {
			r = c.setFields(r, fields{recreatedField: true})
		}
		r = c.withPartitions(r, count)
		r.Counts[usedPrefix+c.region] = 1
		return r, nil
	})
}

// GrowPartitioned raises a topic's partition count. Asking for the count that it has changes nothing.
func (c *Catalog) GrowPartitioned(ctx context.Context, topic names.Topic, count int) error {
	if err := checkPartitions(count); err != nil {
		return err
	}
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findPartitioned(topic)
		if has := r.Counts[partitionsCount]; count < has {
			return r, refuse(ErrInvalid, "%s has %d partitions, and their number can only grow", topic, has)
		}
		return c.withPartitions(r, count), err
	})
}
