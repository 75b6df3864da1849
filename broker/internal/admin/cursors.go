package admin

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

// Moving subscriptions: skipping, expiring and resetting, for a topic or a whole namespace.

const subscriptionRoute = topicPath + "/subscription/{subscription}"

var cursorRoutes = []route{
	{post, subscriptionRoute + "/skip/{count}", mayConsume, (*api).skipMessages},
	{post, subscriptionRoute + "/skip_all", mayConsume, (*api).skipAllMessages},
	{post, subscriptionRoute + "/expireMessages/{seconds}", mayConsume, (*api).expireByAge},
	{post, subscriptionRoute + "/expireMessages", mayConsume, (*api).expireByID},
	{post, subscriptionRoute + "/resetcursor/{time}", mayConsume, (*api).resetByTime},
	{post, subscriptionRoute + "/resetcursor", mayConsume, (*api).resetByID},
	// These reach subscriptions that a consumer's role may be kept from.
	{post, topicPath + "/all_subscription/expireMessages/{seconds}", tenantAdmin, (*api).expireAllByAge},
	{del, topicPath + "/truncate", tenantAdmin, (*api).truncateTopic},

	{post, namespacePath + "/clearBacklog", tenantAdmin, (*api).clearNamespaceBacklog},
	{post, namespacePath + "/clearBacklog/{subscription}", tenantAdmin, (*api).clearNamespaceBacklog},
	{post, namespacePath + "/unsubscribe/{subscription}", tenantAdmin, (*api).unsubscribeNamespace},
	{post, namespacePath + "/{bundle}/clearBacklog", tenantAdmin, (*api).clearNamespaceBacklog},
	{post, namespacePath + "/{bundle}/clearBacklog/{subscription}", tenantAdmin, (*api).clearNamespaceBacklog},
	{post, namespacePath + "/{bundle}/unsubscribe/{subscription}", tenantAdmin, (*api).unsubscribeNamespace},
}

// changeTopic is withTopic for work that has no result.
func (a *api) changeTopic(r *request, name names.Topic, c forwardedCall, work func(*topic.Topic) error) error {
	_, err := withTopic(a, r, name, c, func(t *topic.Topic) (noContent, error) { return noContent{}, work(t) })
	return err
}

// onSubscription does some work for the subscription of the path, on each partition that has it.
func (a *api) onSubscription(r *request, work func(name names.Topic, subscription string) error) (any, error) {
	targets, subscription, err := a.subscriptionTargets(r)
	if err != nil {
		return nil, err
	}
	return nil, onPartitions(targets, http.StatusNotFound, func(name names.Topic) error { return work(name, subscription) })
}

// onSubscriptions does some work for every subscription of a topic.
func (a *api) onSubscriptions(r *request, name names.Topic, work func(subscription string) error) error {
	all, err := a.subscriptionsOf(r, name)
	if err != nil {
		return err
	}
	return forEach(all, func(subscription string) error { return ignoreStatus(http.StatusNotFound, work(subscription)) })
}

// messageTarget reads the message id in the body. Earliest and latest apply to every partition; any other id needs a
// single log.
func (a *api) messageTarget(r *request) (to topic.Target, err error) {
	to = topic.Target{Position: storage.Position{Ledger: math.MinInt64, Entry: math.MinInt64}, BatchIndex: -1}
	if err := r.decodeObject(targetObject(&to)); err != nil {
		return to, err
	}
	switch {
	case to.Position.Ledger < -1 || to.Position.Entry < -1 || to.BatchIndex < -1:
		err = preconditionFailed(`this request needs a message id, such as {"ledgerId": 12, "entryId": 3}`)
	case to.Position != topic.Earliest && to.Position != topic.Latest:
		to.Position, _ = to.Position.SplitEpoch()
		_, err = a.nonPartitionedTopic(r)
	}
	return to, err
}

func targetObject(to *topic.Target) jsonObject {
	known := positionObject(&to.Position)
	known["batchIndex"], known["excluded"], known["isExcluded"] = &to.BatchIndex, &to.Excluded, &to.Excluded
	return known
}

func (a *api) skip(r *request, name names.Topic, subscription string, through storage.Position) error {
	c := forwardedCall{post, subscriptionPath(subscription) + "/skip_all", positionObject(&through)}
	return a.changeTopic(r, name, c, func(t *topic.Topic) error { return t.Subscriptions().Skip(r.ctx, subscription, through) })
}

// skipMessages first finds where to stop, so that an attempt which is repeated skips no more.
func (a *api) skipMessages(r *request) (any, error) {
	count, err := parseInt(r.pathValues["count"], "the number of messages", 1)
	if err != nil {
		return nil, err
	}
	if _, err := a.nonPartitionedTopic(r); err != nil {
		return nil, err
	}
	return a.onSubscription(r, func(name names.Topic, subscription string) error {
		end, err := withTopic(a, r, name, forwardedCall{method: get, path: "/lastMessageId"}, func(t *topic.Topic) (topic.MessageID, error) {
			return t.Messages().LastMessageID(r.ctx)
		})
		if err != nil {
			return err
		}
		last, err := a.locateUnacked(r, subscription, count)
		if err != nil {
			if statusOf(err) != http.StatusNotFound {
				return err
			}
			last.Position = storage.Position{Ledger: end.Ledger, Entry: end.Entry}
		}
		return a.skip(r, name, subscription, last.Position)
	})
}

func (a *api) skipAllMessages(r *request) (any, error) {
	through := topic.Latest
	if r.forwarded() {
		if err := r.decodeObject(positionObject(&through)); err != nil {
			return nil, err
		}
	}
	return a.onSubscription(r, func(name names.Topic, subscription string) error { return a.skip(r, name, subscription, through) })
}

func (a *api) expire(r *request, name names.Topic, subscription string, seconds int64) error {
	c := forwardedCall{method: post, path: fmt.Sprintf("%s/expireMessages/%d", subscriptionPath(subscription), seconds)}
	return a.changeTopic(r, name, c, func(t *topic.Topic) error {
		now := time.Now()
		return t.Subscriptions().ExpireOlder(r.ctx, subscription, now.UnixMilli()-1000*min(seconds, now.Unix())+1)
	})
}

func (a *api) expireByAge(r *request) (any, error) {
	seconds, err := parseInt(r.pathValues["seconds"], "the age in seconds", 0)
	if err != nil {
		return nil, err
	}
	return a.onSubscription(r, func(name names.Topic, subscription string) error { return a.expire(r, name, subscription, seconds) })
}

func (a *api) expireAllByAge(r *request) (any, error) {
	seconds, err := parseInt(r.pathValues["seconds"], "the age in seconds", 0)
	if err != nil {
		return nil, err
	}
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	return nil, forEach(targets, func(name names.Topic) error {
		return a.onSubscriptions(r, name, func(subscription string) error { return a.expire(r, name, subscription, seconds) })
	})
}

func (a *api) expireByID(r *request) (any, error) {
	return a.moveByID(r, "/expireMessages", (*topic.Subscriptions).ExpireThrough)
}

func (a *api) resetByID(r *request) (any, error) {
	return a.moveByID(r, "/resetcursor", (*topic.Subscriptions).ResetTo)
}

func (a *api) moveByID(r *request, path string, move func(*topic.Subscriptions, context.Context, string, topic.Target) error) (any, error) {
	to, err := a.messageTarget(r)
	if err != nil {
		return nil, err
	}
	return a.onSubscription(r, func(name names.Topic, subscription string) error {
		return a.changeTopic(r, name, forwardedCall{post, subscriptionPath(subscription) + path, targetObject(&to)}, func(t *topic.Topic) error {
			return move(t.Subscriptions(), r.ctx, subscription, to)
		})
	})
}

func (a *api) resetByTime(r *request) (any, error) {
	millis, err := parseInt(r.pathValues["time"], "the time in milliseconds", math.MinInt64)
	if err != nil {
		return nil, err
	}
	return a.onSubscription(r, func(name names.Topic, subscription string) error {
		c := forwardedCall{method: post, path: fmt.Sprintf("%s/resetcursor/%d", subscriptionPath(subscription), millis)}
		return a.changeTopic(r, name, c, func(t *topic.Topic) error { return t.Subscriptions().ResetToTime(r.ctx, subscription, max(0, millis)) })
	})
}

func (a *api) truncateTopic(r *request) (any, error) {
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	return nil, forEach(targets, func(name names.Topic) error {
		return a.changeTopic(r, name, forwardedCall{method: del, path: "/truncate"}, func(t *topic.Topic) error { return t.Truncate(r.ctx) })
	})
}

// onNamespace does some work for each persistent topic of the namespace, or of the bundle if the path
// names one. The subscription is empty if it names none.
func (a *api) onNamespace(r *request, work func(name names.Topic, subscription string) error) (any, error) {
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	var subscription string
	if _, named := r.pathValues["subscription"]; named {
		if subscription, err = r.subscription(); err != nil {
			return nil, err
		}
	}
	topics, err := a.Directory.List(r.ctx, n.Name)
	if err != nil {
		return nil, err
	}
	if wanted, named := r.pathValues["bundle"]; named {
		bundles, err := a.Ownership.Bundles(r.ctx, n.Name.String())
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(bundles, func(b cluster.Bundle) bool { return b.String() == wanted })
		if i < 0 {
			return nil, statusErrorf(http.StatusNotFound, "namespace %s has no bundle %.50q", n.Name, wanted)
		}
		topics = slices.DeleteFunc(topics, func(name names.Topic) bool { return !bundles[i].Contains(name.String()) })
	}
	return nil, forEach(inDomain(topics, true), func(name names.Topic) error { return ignoreStatus(http.StatusNotFound, work(name, subscription)) })
}

func (a *api) clearNamespaceBacklog(r *request) (any, error) {
	return a.onNamespace(r, func(name names.Topic, subscription string) error {
		skip := func(subscription string) error { return a.skip(r, name, subscription, topic.Latest) }
		if subscription == "" {
			return a.onSubscriptions(r, name, skip)
		}
		return skip(subscription)
	})
}

func (a *api) unsubscribeNamespace(r *request) (any, error) {
	return a.onNamespace(r, func(name names.Topic, subscription string) error {
		return a.changeTopic(r, name, forwardedCall{method: del, path: subscriptionPath(subscription)}, func(t *topic.Topic) error {
			return t.Subscriptions().Delete(r.ctx, subscription, false)
		})
	})
}
