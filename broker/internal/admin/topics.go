package admin

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strings"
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
		on(get+v2+"/non-persistent/{tenant}/{namespace}/{bundle}", mayList, h.listBundle),

		on(ops.CreateTopicRoute, tenantAdmin, with(served, h.create), notAudited),
		on(ops.DeleteTopicRoute, tenantAdmin, deleting((*request).topic, h.ops.Deletes.Topic), auditedForTopic),
		on(get+partitions, mayLookUp, with(served, h.getPartitions), askedBeforeLookup),
		on(put+partitions, tenantAdmin, with(served, h.createPartitioned), notAudited),
		on(post+partitions, tenantAdmin, with(served, h.grow), notAudited),
		on(del+partitions, tenantAdmin, deleting(served, h.ops.Deletes.PartitionedTopic), auditedForTopic),
		on(post+ops.TopicPath+"/createMissedPartitions", tenantAdmin, perform(served, h.ops.Topics.CreateMissedPartitions), notAudited),

		on(ops.UnloadTopicRoute, tenantAdmin, perform(served, h.ops.Topics.Unload), notAudited, allowedWhenFull),
		on(ops.TrimRoute, tenantAdmin, with(served, h.trim), notAudited, allowedWhenFull),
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

// topicsOf returns a namespace's topics, as far as they are in the bundle and have the properties that the query names.
func (h *topicHandlers) topicsOf(r *request) ([]names.Topic, error) {
	if bundle := r.query.Get("bundle"); bundle != "" {
		r.pathValues["bundle"] = bundle
	}
	scope, err := h.findScope(r)
	if errcode.Of(err) == errcode.Invalid && r.query.Has("bundle") {
		_, err = h.findNamespace(r)
		return nil, err // as in Pulsar, a bundle that has been split meanwhile has no topics
	} else if err != nil {
		return nil, err
	}
	topics, err := h.Directory.List(r.ctx, scope.Namespace)
	if system := events.TopicOf(scope.Namespace); err == nil && r.boolQuery("includeSystemTopic") {
		var exists bool
		if exists, err = h.Lookup.Exists(r.ctx, system); exists {
			topics = append(topics, system)
		}
	}
	if err != nil {
		return nil, err
	}
	topics = slices.DeleteFunc(topics, func(name names.Topic) bool { return scope.Bundle != nil && !scope.Bundle.Contains(name.String()) })
	return h.withProperties(r, topics)
}

// withProperties keeps the topics that have all the query's properties. Those are written as "key=value,key=value",
// with each part escaped once more.
func (h *topicHandlers) withProperties(r *request, topics []names.Topic) ([]names.Topic, error) {
	text := r.query.Get("properties")
	if strings.TrimSpace(text) == "" {
		return topics, nil
	}
	wanted, err := url.ParseQuery(strings.ReplaceAll(text, ",", "&"))
	if err != nil {
		return nil, errcode.Invalid.Errorf("properties should look like owner=billing,tier=gold: %v", err)
	}
	found, err := tasks.Map(topics, func(name names.Topic) ([]names.Topic, error) {
		own, err := h.Events.Read(r.ctx, name)
		properties := own.Policies().Properties
		for key := range wanted {
			if value, set := properties[key]; !set || value != wanted.Get(key) {
				return nil, err
			}
		}
		return []names.Topic{name}, err
	})
	return slices.Concat(found...), err
}

func (h *topicHandlers) listBundle(r *request) (any, error) {
	topics, err := h.topicsOf(r)
	return r.topicNamesAsRequested(inDomain(topics, false)), err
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
		return nil, wrongTypeError{errcode.Invalid.Errorf("the mode %.50q is not one of PERSISTENT, NON_PERSISTENT and ALL", mode)}
	}
}

func (h *topicHandlers) listPartitioned(r *request, n policy.Namespace) (any, error) {
	r.query.Needless("includeSystemTopic") // none has partitions
	return r.topicNamesAsRequested(inDomain(h.Catalog.Partitions.Topics(n.Name), r.persistent())), nil
}

func (h *topicHandlers) create(r *request, t ops.Topic) (any, error) {
	var properties map[string]string
	if err := r.decode(&properties, `{"owner": "billing"}`); err != nil && !r.hasNoBody() {
		return nil, err
	}
	return nil, h.createWith(r, t, properties, func() error { return h.ops.Topics.Create(r.ctx, r.caller, t) })
}

var errNoShadowTopics = errcode.Unsupported.Errorf("shadow topics are not supported")

// createWith checks the properties that a topic is to have, has it made, and then sets them.
func (h *topicHandlers) createWith(r *request, t ops.Topic, given map[string]string, create func() error) error {
	if given["PULSAR.SHADOW_SOURCE"] != "" {
		return errNoShadowTopics
	}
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
	Partitions int               `json:"partitions"`
	Deleted    bool              `json:"deleted"` // never, since the count is the last part to go
	Properties map[string]string `json:"properties,omitempty"`
}

// partitionsOf describes a topic's partitions. Clients ask this before they attach, so it does without the newest
// properties rather than fail.
func (s *services) partitionsOf(r *request, t ops.Topic) partitionsData {
	if t.Partitions == 0 {
		return partitionsData{}
	}
	ctx, cancel := context.WithTimeout(r.ctx, propertiesTimeout)
	defer cancel()
	own, err := s.Events.Read(ctx, t.Name)
	if err != nil {
		own = s.Events.Cached(t.Name)
		r.query.Ignore("recent changes to the topic's properties, which cannot be read")
	}
	return partitionsData{Partitions: t.Partitions, Properties: own.Policies().Properties}
}

const propertiesTimeout = 2 * time.Second

// partitionCount reads a bare number, or an object that holds one and may hold the other known keys.
func (r *request) partitionCount(known jsonObject) (count int, err error) {
	if bytes.HasPrefix(bytes.TrimSpace(r.body), []byte("{")) {
		known["partitions"] = &count
		err = r.decodeObject(known)
	} else {
		err = r.decode(&count, "4")
	}
	return count, err
}

// checkLocalOnly refuses a parameter that asks for a count of this region's own, unless no other serves the namespace.
func (h *topicHandlers) checkLocalOnly(r *request, t ops.Topic, parameter string) error {
	if r.boolQuery(parameter) && len(h.Catalog.Namespaces.OtherServingRegions(t.Name.Namespace)) > 0 {
		return errcode.Unsupported.Errorf("a partition count is shared by all regions, so it cannot be set for this one only")
	}
	return nil
}

func (h *topicHandlers) getPartitions(r *request, t ops.Topic) (_ any, err error) {
	// A client that asks this way goes on to use the topic. If that is to have partitions, it is made now.
	auto, _ := h.Rules.Creation(t.Name.Namespace)
	if mayCreate := r.boolQuery("checkAllowAutoCreation") && auto.Allow; t.Partitions == 0 && mayCreate {
		t.Partitions, err = h.Lookup.Partitions(r.ctx, t.Name, true)
	} else if t.Partitions == 0 {
		err = h.ops.Reader.Require(r.ctx, t.Name)
	}
	if err != nil {
		return nil, err
	}
	return h.partitionsOf(r, t), nil
}

func (h *topicHandlers) createPartitioned(r *request, t ops.Topic) (any, error) {
	var properties map[string]string
	count, err := r.partitionCount(jsonObject{"properties": &properties})
	if err == nil && count < 1 {
		err = errcode.NotAcceptable.Errorf("a partitioned topic needs at least 1 partition, not %d", count)
	}
	if err := cmp.Or(err, h.checkLocalOnly(r, t, "createLocalTopicOnly")); err != nil {
		return nil, err
	}
	return nil, h.createWith(r, t, properties, func() error { return h.ops.Topics.CreatePartitioned(r.ctx, t, count) })
}

func (h *topicHandlers) grow(r *request, t ops.Topic) (any, error) {
	r.query.Needless("force") // it passes over partitions beyond the count, which cannot be made here
	count, err := r.partitionCount(jsonObject{})
	if err == nil && t.Partitions > 0 {
		err = h.checkLocalOnly(r, t, "updateLocalTopicOnly")
	}
	if err != nil {
		return nil, err
	}
	return nil, h.ops.Topics.Grow(r.ctx, r.caller, t, count)
}

func (h *topicHandlers) trim(r *request, t ops.Topic) (any, error) {
	if err := h.ops.Topics.Trim(r.ctx, r.caller, t); err != nil || r.caller.Forwarded {
		return nil, err
	}
	return emptyOK, nil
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
		on(ops.StatsRoute, mayLookUp, with(h.findTopic, ofOneLog(h.getStats, "partitioned-stats"))),
		on(ops.InternalStatsRoute, mayLookUp, with(h.findTopic, ofOneLog(h.detailedInternalStats, "partitioned-internalStats"))),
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
	r.query.Needless("getPreciseBacklog") // it always is
	found, err := h.ops.Reader.FullStats(r.ctx, r.caller, name, r.boolQuery("getEarliestTimeInBacklog"))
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

func (h *statsHandlers) getStats(r *request, name names.Topic) (stats.Topic, error) {
	found, err := h.filteredStats(r, name)
	r.hideBacklogSizes(found)
	return found, err
}

// hideBacklogSizes gives each subscription the size -1, if the query says that it is not wanted.
func (r *request) hideBacklogSizes(found stats.Topic) {
	if !r.query.Has("subscriptionBacklogSize") || r.boolQuery("subscriptionBacklogSize") {
		return
	}
	for name, subscription := range found.Subscriptions {
		subscription.BacklogSize = -1
		found.Subscriptions[name] = subscription
	}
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
	sum := stats.Sum(all)
	for _, found := range append(all, sum) {
		r.hideBacklogSizes(found)
	}
	return partitionedStats{sum, h.partitionsOf(r, t), byName}, nil
}

func (h *statsHandlers) internalStats(r *request, name names.Topic) (stats.Internal, error) {
	return h.ops.Reader.InternalStats(r.ctx, r.caller, name)
}

// detailedInternalStats also says where each ledger is, if the query asks for metadata.
func (h *statsHandlers) detailedInternalStats(r *request, name names.Topic) (stats.Internal, error) {
	log, err := h.internalStats(r, name)
	if !r.boolQuery("metadata") || err != nil || !name.Persistent {
		return log, err
	}
	log.Ledgers, err = tasks.Map(log.Ledgers, func(l stats.Ledger) (stats.Ledger, error) {
		found, err := h.Storage.Ledger(r.ctx, l.ID)
		l.Metadata = fmt.Sprintf("state=%s, members=%v, writeQuorum=%d, ackQuorum=%d", found.State, found.Members, found.WriteQuorum, found.AckQuorum)
		l.UnderReplicated = &found.UnderReplicated
		return l, errcode.Unavailable.Wrap(err) // it may have been trimmed meanwhile
	})
	return log, err
}

func (h *statsHandlers) getPartitionedInternalStats(r *request, t ops.Topic) (any, error) {
	_, byName, err := ofPartitions(r, t, h.detailedInternalStats)
	return jsonObject{"metadata": h.partitionsOf(r, t), "partitions": byName}, err
}

// getInternalInfo gives what internalStats does, in the shape of Pulsar's record of a managed ledger.
func (h *statsHandlers) getInternalInfo(r *request, t ops.Topic) (any, error) {
	if t.Partitions == 0 {
		return h.internalInfo(r, t.Name)
	}
	_, byName, err := ofPartitions(r, t, h.internalInfo)
	return jsonObject{"partitionTopicMetaData": h.partitionsOf(r, t), "partitions": byName}, err
}

func (h *statsHandlers) internalInfo(r *request, name names.Topic) (jsonObject, error) {
	log, err := h.internalStats(r, name)
	if err != nil {
		return nil, err
	}
	cursors := jsonObject{}
	for subscription, cursor := range log.Cursors {
		mark, unreadable := markOf(cursor)
		cursors[subscription] = jsonObject{"markDelete": jsonObject{"ledgerId": mark.Ledger, "entryId": mark.Entry}}
		err = cmp.Or(err, unreadable)
	}
	stats, unavailable := h.ops.Reader.Stats(r.ctx, r.caller, name)
	created := time.UnixMilli(stats.CreationTimestamp).UTC().Format("2006-01-02T15:04:05.000Z")
	return jsonObject{"creationDate": created, "ledgers": log.Ledgers, "cursors": cursors}, cmp.Or(err, unavailable)
}
