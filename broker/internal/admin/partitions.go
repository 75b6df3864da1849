package admin

import (
	"bytes"
	"maps"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
)

type partitionsData struct {
	Partitions int `json:"partitions"`
}

func partitionsOf(name names.Topic, count int) []names.Topic {
	partitions := make([]names.Topic, count)
	for i := range partitions {
		partitions[i] = name.WithPartition(i)
	}
	return partitions
}

func errNotPartitioned(name names.Topic) error {
	return statusErrorf(http.StatusNotFound, "there is no partitioned topic %s", name)
}

// partitionCount reads a bare number, or an object that holds one and may hold the other known keys.
func (r *request) partitionCount(known jsonObject) (count int, err error) {
	if bytes.HasPrefix(bytes.TrimSpace(r.body), []byte("{")) {
		known["partitions"] = &count
		err = r.decodeObject(known)
	} else {
		err = r.decode(&count, "4")
	}
	if err == nil && count < 1 {
		err = statusErrorf(http.StatusNotAcceptable, "a partitioned topic needs at least 1 partition, not %d", count)
	}
	return count, err
}

func (a *api) listPartitioned(r *request) (any, error) {
	n, err := a.findNamespace(r)
	return r.topicNamesAsRequested(inDomain(a.Catalog.Partitions.Topics(n.Name), r.persistent())), err
}

func (a *api) getPartitions(r *request) (any, error) {
	name, count, err := a.servedTopic(r)
	// A client that asks this way goes on to make the topic, as a plain one.
	if err != nil || count > 0 || r.boolQuery("checkAllowAutoCreation") {
		return partitionsData{count}, err
	}
	exists, err := a.Lookup.Exists(r.ctx, name)
	if err == nil && !exists {
		err = errNoTopic(name)
	}
	return partitionsData{}, err
}

func (a *api) createPartitioned(r *request) (any, error) {
	name, had, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	var given map[string]string
	count, err := r.partitionCount(jsonObject{"properties": &given})
	if err != nil {
		return nil, err
	}
	properties, err := initialProperties(name, given)
	if err != nil {
		return nil, err
	}
	if events.IsTopic(name) {
		return nil, statusErrorf(http.StatusMethodNotAllowed, "%s holds the topic policies of its namespace, and cannot have partitions", name)
	}
	if r.boolQuery("createLocalTopicOnly") {
		return nil, errCountIsShared
	}
	if had > 0 {
		return nil, statusErrorf(http.StatusConflict, "the partitioned topic %s exists already", name)
	}
	if exists, err := a.Storage.HasLog(r.ctx, name.LogName()); err != nil {
		return nil, err
	} else if exists {
		return nil, statusErrorf(http.StatusConflict, "topic %s exists already, without partitions", name)
	}
	create := func() error { return a.Catalog.Partitions.Create(r.ctx, name, count) }
	if err := a.Topics.WithTopicLimit(r.ctx, name.Namespace, count, create); err != nil {
		return nil, err
	}
	return nil, a.setInitialProperties(r, properties)
}

var errCountIsShared = statusErrorf(http.StatusNotImplemented, "a partition count is shared by all regions, so it cannot be set for this one only")

// growPartitioned raises the partition count. If the first partition has durable subscriptions, it loads the new
// partitions at once, so that they inherit them, and waits until the replicated ones are replicated there too.
// Repeating the request finishes one that failed half way.
func (a *api) growPartitioned(r *request) (any, error) {
	name, had, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	count, err := r.partitionCount(jsonObject{})
	switch {
	case err != nil:
		return nil, err
	case had == 0:
		return nil, errNotPartitioned(name)
	case r.boolQuery("updateLocalTopicOnly"):
		return nil, errCountIsShared
	}
	first, err := a.stats(r, name.WithPartition(0))
	if err != nil {
		return nil, err
	}
	grow := func() error { return a.Catalog.Partitions.Grow(r.ctx, name, count) }
	if err := a.Topics.WithTopicLimit(r.ctx, name.Namespace, count-had, grow); err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(slices.Collect(maps.Values(first.Subscriptions)), func(s stats.Subscription) bool { return s.IsDurable }) {
		return nil, nil
	}
	if had >= count {
		if had, err = a.Directory.FirstAddedPartition(r.ctx, name); err != nil {
			return nil, err
		}
	}
	return nil, forEach(partitionsOf(name, count)[min(had, count):], func(partition names.Topic) error {
		inherited, err := a.subscriptionsOf(r, partition)
		for _, subscription := range inherited {
			if err == nil && first.Subscriptions[subscription].IsReplicated {
				err = a.awaitReplicated(r, partition, subscription)
			}
		}
		return err
	})
}

// awaitReplicated waits for the first partition's owner to replicate a subscription on a new partition. Doing that
// here would give it the current time, and so undo an unsubscribe that is still on its way from another region.
func (a *api) awaitReplicated(r *request, partition names.Topic, subscription string) error {
	if a.Node.RegionVersion() < version.V2 { // the first partition's owner may not do so
		return a.setSubscriptionReplicated(r, partition, subscription, true)
	}
	return retry(r, func() error {
		stats, err := a.stats(r, partition)
		if s, exists := stats.Subscriptions[subscription]; err == nil && exists && !s.IsReplicated {
			return statusErrorf(http.StatusServiceUnavailable, "subscription %q is not replicated on %s yet", subscription, partition)
		}
		return err
	})
}
