package policy

import (
	"context"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// A region that a topic's delete spared keeps the grants and global policies only if it has a namesake.
// It says which in a field of its own, whose value is the stamp of that delete.
const (
	resolvedPrefix = "settled/"
	clearedPrefix  = "cleared/" // it had none, so nothing from before the delete holds there

	// trackedField gives a record to a topic that has global policies and nothing else in the catalog.
	trackedField = "tracked"
)

// isDeleteBookkeeping tells the fields of a topic's record that no admin sets.
func isDeleteBookkeeping(field string) bool {
	return field == recreatedField || field == trackedField ||
		slices.ContainsFunc([]string{droppedPrefix, unusedPrefix, resolvedPrefix, clearedPrefix}, func(prefix string) bool { return strings.HasPrefix(field, prefix) })
}

// TrackTopic has the next delete of a topic made known to the regions that it spares.
func (c *Catalog) TrackTopic(ctx context.Context, topic names.Topic) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findOrNewTopic(topic)
		return c.setChangedFields(r, fields{trackedField: true}), err
	})
}

func policiesClearedAt(r record.Record, region string) hlc.Stamp {
	return record.Value[hlc.Stamp](r, clearedPrefix+region)
}

// unresolvedRemoteDelete returns the latest delete of a topic, if it spared this region and has yet to be settled here.
func (c *Catalog) unresolvedRemoteDelete(r record.Record) (latest hlc.Stamp, is bool) {
	for name, f := range r.Fields {
		if strings.HasPrefix(name, droppedPrefix) && f.Stamp.Compare(latest) > 0 {
			latest = f.Stamp
		}
	}
	return latest, latest.Compare(r.Fields[droppedPrefix+c.region].Stamp) > 0 &&
		latest.Compare(record.Value[hlc.Stamp](r, resolvedPrefix+c.region)) > 0
}

// UnresolvedRemoteDeletes returns the topics that [Catalog.Settle] has work for, in the namespaces that this region serves.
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

// ResolveRemoteDelete acts on a delete of a topic that spared this region, if there is one. Unless this region has
// the topic too, the grants and global policies from before the delete no longer hold here. HasLog is
// asked whether it has a plain one.
func (c *Catalog) ResolveRemoteDelete(ctx context.Context, topic names.Topic, hasLog func() (bool, error)) error {
	r, _ := c.records.Find(topicPath(topic))
	deleted, is := c.unresolvedRemoteDelete(r)
	if !is {
		return nil
	}
	namesake, err := hasLog()
	if err != nil {
		return err
	}
	return c.records.Update(ctx, func() ([]record.Record, error) {
		r, _ := c.records.Find(topicPath(topic))
		if latest, is := c.unresolvedRemoteDelete(r); !is || latest != deleted {
			return nil, nil
		}
		verdict := fields{resolvedPrefix + c.region: deleted}
		if !namesake && recordInRegion(r, c.region).Counts[usedPrefix+c.region] == 0 {
			verdict[clearedPrefix+c.region] = deleted
		}
		return []record.Record{c.setFields(r, verdict)}, nil
	})
}
