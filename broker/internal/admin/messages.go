package admin

import (
	"fmt"
	"net/http"
	"strconv"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

// Reading a topic's messages without subscribing, and terminating it.

var messageRoutes = []route{
	{get, topicPath + "/subscription/{subscription}/position/{count}", mayConsume, (*api).peekMessage},
	{get, topicPath + "/ledger/{ledger}/entry/{entry}", mayConsume, (*api).getMessage},
	{get, topicPath + "/examinemessage", mayConsume, (*api).examineMessage},
	{get, topicPath + "/messageid/{time}", mayConsume, (*api).findMessageID},
	{get, topicPath + "/lastMessageId", mayConsume, (*api).lastMessageID},
	{post, topicPath + "/terminate", tenantAdmin, (*api).terminateTopic},
	{post, topicPath + "/terminate/partitions", tenantAdmin, (*api).terminatePartitions},
}

// parseInt reads a whole number of the path or the query.
func parseInt(text, what string, least int64) (int64, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least {
		return 0, preconditionFailed("%s should be a whole number from %d up, not %.50q", what, least, text)
	}
	return n, nil
}

// intQueryOr reads a whole number of the query that may be absent.
func (r *request) intQueryOr(key string, absent, least int64) (int64, error) {
	if !r.query.Has(key) {
		return absent, nil
	}
	return parseInt(r.query.Get(key), key, least)
}

// nonPartitionedTopic returns the topic that the path names, for a request that goes by the order or the ids of one log.
func (a *api) nonPartitionedTopic(r *request) (names.Topic, error) {
	name, partitions, err := a.servedTopic(r)
	if err == nil && partitions > 0 {
		err = statusErrorf(http.StatusMethodNotAllowed, "topic %s has partitions, each with its own order and ids: name one, such as %s", name, name.WithPartition(0))
	}
	return name, err
}

// withNonPartitionedTopic is withTopic for the topic of the path, which has no partitions.
func withNonPartitionedTopic[T any](a *api, r *request, c forwardedCall, work func(*topic.Topic) (T, error)) (result T, err error) {
	name, err := a.nonPartitionedTopic(r)
	if err != nil {
		return result, err
	}
	return withTopic(a, r, name, c, work)
}

func (a *api) peek(r *request, subscription string, n int64) (topic.Message, error) {
	c := forwardedCall{method: get, path: fmt.Sprintf("%s/position/%d", subscriptionPath(subscription), n)}
	return withNonPartitionedTopic(a, r, c, func(t *topic.Topic) (topic.Message, error) { return t.Subscriptions().Peek(r.ctx, subscription, n) })
}

// locateUnacked is like peek, but returns only the message's id. So it works for a message that cannot be read.
func (a *api) locateUnacked(r *request, subscription string, n int64) (topic.Message, error) {
	c := forwardedCall{method: get, path: fmt.Sprintf("%s/position/%d?idOnly=true", subscriptionPath(subscription), n)}
	return withNonPartitionedTopic(a, r, c, func(t *topic.Topic) (topic.Message, error) { return t.Subscriptions().LocateUnacked(subscription, n) })
}

func (a *api) peekMessage(r *request) (any, error) {
	subscription, err := r.subscription()
	if err != nil {
		return nil, err
	}
	n, err := parseInt(r.pathValues["count"], "the position", 1)
	if err != nil {
		return nil, err
	}
	if r.forwarded() && r.boolQuery("idOnly") {
		return a.locateUnacked(r, subscription, n)
	}
	m, err := a.peek(r, subscription, n)
	return a.messageResponse(r, m, err)
}

func (a *api) getMessage(r *request) (_ any, err error) {
	var at storage.Position
	at.Ledger, err = parseInt(r.pathValues["ledger"], "the ledger", -1)
	if err != nil {
		return nil, err
	}
	at.Entry, err = parseInt(r.pathValues["entry"], "the entry", -1)
	if err != nil {
		return nil, err
	}
	at, _ = at.SplitEpoch()
	c := forwardedCall{method: get, path: fmt.Sprintf("/ledger/%d/entry/%d", at.Ledger, at.Entry)}
	m, err := withNonPartitionedTopic(a, r, c, func(t *topic.Topic) (topic.Message, error) { return t.Messages().MessageAt(r.ctx, at) })
	return a.messageResponse(r, m, err)
}

func (a *api) examineMessage(r *request) (any, error) {
	m, err := a.examine(r)
	return a.messageResponse(r, m, err)
}

func (a *api) examine(r *request) (topic.Message, error) {
	n, err := r.intQueryOr("messagePosition", 1, 1)
	if err != nil {
		return topic.Message{}, err
	}
	switch from := r.query.Get("initialPosition"); from {
	case "earliest":
	case "latest", "":
		n = -n
	default:
		return topic.Message{}, preconditionFailed("initialPosition is earliest or latest, not %.50q", from)
	}
	c := forwardedCall{method: get, path: "/examinemessage?" + r.query.Encode()}
	return withNonPartitionedTopic(a, r, c, func(t *topic.Topic) (topic.Message, error) { return t.Messages().Examine(r.ctx, n) })
}

func (a *api) findMessageID(r *request) (any, error) {
	millis, err := parseInt(r.pathValues["time"], "the time in milliseconds", 0)
	if err != nil {
		return nil, err
	}
	c := forwardedCall{method: get, path: fmt.Sprint("/messageid/", millis)}
	id, err := withNonPartitionedTopic(a, r, c, func(t *topic.Topic) (topic.MessageID, error) { return t.Messages().MessageIDAt(r.ctx, millis) })
	return a.clientMessageID(r, id, err)
}

func (a *api) lastMessageID(r *request) (any, error) {
	id, err := withNonPartitionedTopic(a, r, forwardedCall{method: get, path: "/lastMessageId"}, func(t *topic.Topic) (topic.MessageID, error) {
		return t.Messages().LastMessageID(r.ctx)
	})
	return a.clientMessageID(r, id, err)
}

func (a *api) terminate(r *request, name names.Topic) (topic.MessageID, error) {
	id, err := withTopic(a, r, name, forwardedCall{method: post, path: "/terminate"}, func(t *topic.Topic) (topic.MessageID, error) {
		return t.Terminate(r.ctx)
	})
	return a.clientMessageID(r, id, err)
}

func (a *api) terminateTopic(r *request) (any, error) {
	name, partitions, err := a.servedTopic(r)
	switch {
	case err != nil:
		return nil, err
	case partitions > 0:
		return nil, statusErrorf(http.StatusMethodNotAllowed, "topic %s is partitioned: use terminate/partitions", name)
	}
	return a.terminate(r, name)
}

func (a *api) terminatePartitions(r *request) (any, error) {
	name, count, err := a.servedTopic(r)
	switch {
	case err != nil:
		return nil, err
	case count == 0:
		return nil, statusErrorf(http.StatusMethodNotAllowed, "topic %s has no partitions: use terminate", name)
	}
	ids, err := mapConcurrently(partitionsOf(name, count), func(partition names.Topic) (topic.MessageID, error) { return a.terminate(r, partition) })
	byIndex := map[int]topic.MessageID{}
	for i, id := range ids {
		byIndex[i] = id
	}
	return byIndex, err
}
