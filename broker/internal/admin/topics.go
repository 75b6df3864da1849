package admin

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// topicHandlers list, create and delete topics, and act on them as a whole.
type topicHandlers struct{ *services }

func (h *topicHandlers) routes() []route {
	const listing, partitions = v2 + "/persistent/{tenant}/{namespace}", ops.TopicPath + "/partitions"
	served := h.findTopic
	return []route{
		on(get+ops.NamespacePath+"/topics", mayList, h.listTopicsByMode, askedBeforeLookup),
		on(get+listing, mayList, h.listTopics),
		on(get+listing+"/partitioned", mayList, with(h.findNamespace, h.listPartitioned)),

		on(ops.CreateTopicRoute, tenantAdmin, with(served, h.create), notAudited),
		on(ops.DeleteTopicRoute, tenantAdmin, deleting((*request).topic, h.ops.Deletes.Topic), auditedForTopic),
		on(get+partitions, mayLookUp, with(served, h.getPartitions), askedBeforeLookup),
		on(put+partitions, tenantAdmin, with(served, h.createPartitioned), notAudited),
		on(post+partitions, tenantAdmin, with(served, h.grow), notAudited),
		on(del+partitions, tenantAdmin, deleting(served, h.ops.Deletes.PartitionedTopic), auditedForTopic),

		on(ops.UnloadTopicRoute, tenantAdmin, perform(served, h.ops.Topics.Unload), notAudited, allowedWhenFull),
		on(ops.TruncateRoute, tenantAdmin, perform(served, h.ops.Topics.Truncate), auditedForTopic),
		on(ops.TerminateRoute, tenantAdmin, with(served, h.terminate), auditedForTopic, allowedWhenFull),
		on(ops.TerminateRoute+"/partitions", tenantAdmin, with(served, h.terminatePartitions), auditedForTopic, allowedWhenFull),
		on(ops.CompactionRoute, mayLookUp, report(served, h.ops.Reader.Compaction)),
		on(ops.CompactRoute, tenantAdmin, perform(served, h.ops.Topics.Compact), notAudited, allowedWhenFull),
		on(ops.DropCompactedRoute, tenantAdmin, perform(served, h.ops.Topics.DropCompacted), auditedForTopic),
		on(ops.LostEntriesRoute, tenantAdmin, report(served, h.ops.Reader.LostEntries)),
		on(ops.GiveUpRoute, tenantAdmin, with(served, h.giveUpLostEntries), auditedForTopic, allowedWhenFull),
	}
}

func inDomain(topics []names.Topic, persistent bool) []names.Topic {
	return slices.DeleteFunc(topics, func(name names.Topic) bool { return name.Persistent != persistent })
}

func (h *topicHandlers) topicsOf(r *request) ([]names.Topic, error) {
	n, err := h.findNamespace(r)
	if err != nil {
		return nil, err
	}
	if r.query.Get("bundle") != "" {
		return nil, errcode.Unsupported.Errorf("listing the topics of one bundle is not implemented")
	}
	topics, err := h.Directory.List(r.ctx, n.Name)
	if system := events.TopicOf(n.Name); err == nil && r.boolQuery("includeSystemTopic") {
		var exists bool
		if exists, err = h.Lookup.Exists(r.ctx, system); exists {
			topics = append(topics, system)
		}
	}
	return topics, err
}

func (h *topicHandlers) listTopics(r *request) (any, error) {
	topics, err := h.topicsOf(r)
	return r.topicNamesAsRequested(inDomain(topics, r.persistent())), err
}

func (h *topicHandlers) listTopicsByMode(r *request) (any, error) {
	topics, err := h.topicsOf(r)
	switch mode := r.query.Get("mode"); mode {
	case "ALL":
		return r.topicNamesAsRequested(topics), err
	case "", "PERSISTENT", "NON_PERSISTENT":
		return r.topicNamesAsRequested(inDomain(topics, mode != "NON_PERSISTENT")), err
	default:
		return nil, errcode.Invalid.Errorf("the mode %.50q is not one of PERSISTENT, NON_PERSISTENT and ALL", mode)
	}
}

func (h *topicHandlers) listPartitioned(r *request, n policy.Namespace) (any, error) {
	return r.topicNamesAsRequested(inDomain(h.Catalog.Partitions.Topics(n.Name), r.persistent())), nil
}

func (h *topicHandlers) create(r *request, t ops.Topic) (any, error) {
	var properties map[string]string
	if err := r.decode(&properties, `{"owner": "billing"}`); err != nil && !r.hasNoBody() {
		return nil, err
	}
	return nil, h.createWith(r, t, properties, func() error { return h.ops.Topics.Create(r.ctx, r.caller, t) })
}

// createWith checks the properties that a topic is to have, has it made, and then sets them.
func (h *topicHandlers) createWith(r *request, t ops.Topic, given map[string]string, create func() error) error {
	if parent, index := t.Name.Partition(); index >= 0 && len(given) > 0 {
		return errcode.NotAllowed.Errorf("a partition has the properties of its topic: set them on %s", parent)
	}
	properties, err := policy.Policies{Properties: given}.Values().Checked(policy.TopicLevel, policy.Policies{})
	if err != nil {
		return err
	}
	if err := create(); err != nil || len(properties) == 0 {
		return err
	}
	if err := (&topicPolicyHandlers{h.services}).write(r, properties); err != nil {
		return fmt.Errorf("the topic was made, but its properties may have to be set again: %w", err)
	}
	return nil
}

type partitionsData struct {
	Partitions int `json:"partitions"`
}

// partitionCount reads a bare number, or an object that holds one and may hold the other known keys.
func (r *request) partitionCount(known jsonObject, localOnly bool) (count int, err error) {
	if bytes.HasPrefix(bytes.TrimSpace(r.body), []byte("{")) {
		known["partitions"] = &count
		err = r.decodeObject(known)
	} else {
		err = r.decode(&count, "4")
	}
	if err == nil && count < 1 {
		err = errcode.NotAcceptable.Errorf("a partitioned topic needs at least 1 partition, not %d", count)
	} else if err == nil && localOnly {
		err = errcode.Unsupported.Errorf("a partition count is shared by all regions, so it cannot be set for this one only")
	}
	return count, err
}

func (h *topicHandlers) getPartitions(r *request, t ops.Topic) (any, error) {
	// A client that asks this way goes on to use the topic.
	if r.boolQuery("checkAllowAutoCreation") {
		count, err := h.ops.Topics.Lookup.Partitions(r.ctx, t.Name, true)
		return partitionsData{count}, err
	}
	if t.Partitions > 0 {
		return partitionsData{t.Partitions}, nil
	}
	return partitionsData{}, h.ops.Reader.Require(r.ctx, t.Name)
}

func (h *topicHandlers) createPartitioned(r *request, t ops.Topic) (any, error) {
	var properties map[string]string
	count, err := r.partitionCount(jsonObject{"properties": &properties}, r.boolQuery("createLocalTopicOnly"))
	if err != nil {
		return nil, err
	}
	return nil, h.createWith(r, t, properties, func() error { return h.ops.Topics.CreatePartitioned(r.ctx, t, count) })
}

func (h *topicHandlers) grow(r *request, t ops.Topic) (any, error) {
	count, err := r.partitionCount(jsonObject{}, r.boolQuery("updateLocalTopicOnly") && t.Partitions > 0)
	if err != nil {
		return nil, err
	}
	return nil, h.ops.Topics.Grow(r.ctx, r.caller, t, count)
}

func (h *topicHandlers) terminate(r *request, t ops.Topic) (any, error) {
	if t.Partitions > 0 {
		return nil, errcode.NotAllowed.Errorf("topic %s is partitioned: use partitioned-terminate (POST .../terminate/partitions)", t.Name)
	}
	last, err := h.ops.Topics.Terminate(r.ctx, r.caller, t, r.caller.Forwarded && r.boolQuery("allPartitions"))
	return h.clientMessageID(r, last[0], err)
}

func (h *topicHandlers) terminatePartitions(r *request, t ops.Topic) (any, error) {
	if t.Partitions == 0 {
		return nil, errcode.NotAllowed.Errorf("topic %s has no partitions: use terminate (POST .../terminate)", t.Name)
	}
	last, err := h.ops.Topics.Terminate(r.ctx, r.caller, t, true)
	byIndex := map[int]topic.MessageID{}
	for i, id := range last {
		byIndex[i], err = h.clientMessageID(r, id, err)
	}
	return byIndex, err
}

// giveUpLostEntries takes from the query's maxEntries how many the caller was shown.
func (h *topicHandlers) giveUpLostEntries(r *request, t ops.Topic) (any, error) {
	most, err := parseInt(cmp.Or(r.query.Get("maxEntries"), fmt.Sprint(math.MaxInt64)), "maxEntries", 0)
	if err != nil {
		return nil, err
	}
	return h.ops.Topics.GiveUpLostEntries(r.ctx, r.caller, t, r.boolQuery("force"), most)
}

// statsHandlers describe a topic, or all of its partitions.
type statsHandlers struct{ *services }

func (h *statsHandlers) routes() []route {
	return []route{
		on(ops.StatsRoute, mayLookUp, with(h.findTopic, ofOneLog(h.filteredStats, "partitioned-stats"))),
		on(ops.InternalStatsRoute, mayLookUp, with(h.findTopic, ofOneLog(h.internalStats, "partitioned-internalStats"))),
		on(get+ops.TopicPath+"/partitioned-stats", mayLookUp, with(h.findPartitionedTopic, h.getPartitionedStats)),
		on(get+ops.TopicPath+"/partitioned-internalStats", mayLookUp, with(h.findPartitionedTopic, h.getPartitionedInternalStats)),
		on(get+ops.TopicPath+"/internal-info", tenantAdmin, with(h.findTopic, h.getInternalInfo)),
	}
}

// ofOneLog describes a topic that has no partitions, and for one that has, names the route to use instead.
func ofOneLog[T any](describe func(*request, names.Topic) (T, error), instead string) func(*request, ops.Topic) (any, error) {
	return func(r *request, t ops.Topic) (any, error) {
		described, err := describe(r, t.Name)
		if t.Partitions > 0 && errcode.Of(err) == errcode.NotFound {
			return nil, errcode.NotFound.Errorf("topic %s is partitioned: ask for its %s", t.Name, instead)
		}
		return described, err
	}
}

// ofPartitions describes each partition, in order and by its full name.
func ofPartitions[T any](r *request, t ops.Topic, describe func(*request, names.Topic) (T, error)) ([]T, map[string]T, error) {
	all, err := tasks.Map(t.Logs(), func(partition names.Topic) (T, error) { return describe(r, partition) })
	byName := map[string]T{}
	for i, described := range all {
		byName[t.Name.WithPartition(i).String()] = described
	}
	return all, byName, err
}

func (h *statsHandlers) filteredStats(r *request, name names.Topic) (stats.Topic, error) {
	found, err := h.ops.Reader.Stats(r.ctx, r.caller, name)
	if r.boolQuery("excludePublishers") {
		found.Publishers = []stats.Publisher{}
	}
	if r.boolQuery("excludeConsumers") {
		for key, subscription := range found.Subscriptions {
			subscription.Consumers = []stats.Consumer{}
			found.Subscriptions[key] = subscription
		}
	}
	return found, err
}

type partitionedStats struct {
	stats.Topic
	Metadata   partitionsData         `json:"metadata"`
	Partitions map[string]stats.Topic `json:"partitions"`
}

func (h *statsHandlers) getPartitionedStats(r *request, t ops.Topic) (any, error) {
	all, byName, err := ofPartitions(r, t, h.filteredStats)
	if err != nil {
		return nil, err
	}
	if r.query.Has("perPartition") && !r.boolQuery("perPartition") {
		clear(byName)
	}
	return partitionedStats{stats.Sum(all), partitionsData{t.Partitions}, byName}, nil
}

func (h *statsHandlers) internalStats(r *request, name names.Topic) (stats.Internal, error) {
	return h.ops.Reader.InternalStats(r.ctx, r.caller, name)
}

func (h *statsHandlers) getPartitionedInternalStats(r *request, t ops.Topic) (any, error) {
	_, byName, err := ofPartitions(r, t, h.internalStats)
	return jsonObject{"metadata": partitionsData{t.Partitions}, "partitions": byName}, err
}

// getInternalInfo gives what internalStats does, in the shape of Pulsar's record of a managed ledger.
func (h *statsHandlers) getInternalInfo(r *request, t ops.Topic) (any, error) {
	if t.Partitions == 0 {
		return h.internalInfo(r, t.Name)
	}
	_, byName, err := ofPartitions(r, t, h.internalInfo)
	return jsonObject{"partitionTopicMetaData": partitionsData{t.Partitions}, "partitions": byName}, err
}

func (h *statsHandlers) internalInfo(r *request, name names.Topic) (jsonObject, error) {
	log, err := h.internalStats(r, name)
	if err != nil {
		return nil, err
	}
	cursors := jsonObject{}
	for subscription, cursor := range log.Cursors {
		var ledger, entry int64
		_, unreadable := fmt.Sscanf(cursor.MarkDeletePosition, "%d:%d", &ledger, &entry)
		cursors[subscription] = jsonObject{"markDelete": jsonObject{"ledgerId": ledger, "entryId": entry}}
		err = cmp.Or(err, unreadable)
	}
	stats, unavailable := h.ops.Reader.Stats(r.ctx, r.caller, name)
	created := time.UnixMilli(stats.CreationTimestamp).UTC().Format("2006-01-02T15:04:05.000Z")
	return jsonObject{"creationDate": created, "ledgers": log.Ledgers, "cursors": cursors}, cmp.Or(err, unavailable)
}
