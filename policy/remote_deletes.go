package policy

import (
	"context"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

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
func (c *Catalog) TrackTopic(ctx context.Context, topic names.Topic) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findOrNewTopic(topic)
		return c.setChangedFields(r, fields{trackedField: true}), err
	})
}

func policiesClearedAt(r record.Record, region string) hlc.Stamp {
	return record.Value[hlc.Stamp](r, clearedPrefix+region)
}

// unresolvedRemoteDelete returns a topic's latest delete, and whether this region was outside it and has yet to
// resolve it.
func (c *Catalog) unresolvedRemoteDelete(r record.Record) (latest hlc.Stamp, is bool) {
	for name, f := range r.Fields {
		if strings.HasPrefix(name, droppedPrefix) && f.Stamp.Compare(latest) > 0 {
			latest = f.Stamp
		}
	}
	return latest, latest.Compare(r.Fields[droppedPrefix+c.region].Stamp) > 0 &&
		latest.Compare(record.Value[hlc.Stamp](r, resolvedPrefix+c.region)) > 0
}

// UnresolvedRemoteDeletes returns the topics that need [Catalog.ResolveRemoteDelete], in the namespaces that this
// region serves.
func (c *Catalog) UnresolvedRemoteDeletes() (topics []names.Topic) {
	for _, r := range c.records.Scan(topicPrefix) {
		if _, is := c.unresolvedRemoteDelete(r); !is {
			continue
		}
		topic, _ := topicOfKey(r.Key)
		if namespace, exists := c.Namespace(topic.Namespace); exists && namespace.ServedIn(c.region) {
			topics = append(topics, topic)
		}
	}
	return topics
}

// ResolveRemoteDelete acts on a topic's delete that did not affect this region, if there is one. Unless this region
// has a topic of the same name, the grants and global policies from before the delete stop applying here. The function
// hasLog reports whether the region has a non-partitioned topic of that name.
func (c *Catalog) ResolveRemoteDelete(ctx context.Context, topic names.Topic, hasLog func() (bool, error)) error {
	r, _ := c.records.Find(topicPath(topic))
	deleted, is := c.unresolvedRemoteDelete(r)
	if !is {
		return nil
	}
	hasSameNameTopic, err := hasLog()
	if err != nil {
		return err
	}
	return c.records.Update(ctx, func() ([]record.Record, error) {
		r, _ := c.records.Find(topicPath(topic))
		if latest, is := c.unresolvedRemoteDelete(r); !is || latest != deleted {
			return nil, nil
		}
		decision := fields{resolvedPrefix + c.region: deleted}
		if !hasSameNameTopic && recordInRegion(r, c.region).Counts[usedPrefix+c.region] == 0 {
			decision[clearedPrefix+c.region] = deleted
		}
		return []record.Record{c.setFields(r, decision)}, nil
	})
}
