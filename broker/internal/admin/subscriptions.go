package admin

import (
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

func subscriptionPath(subscription string) string {
	return "/subscription/" + url.PathEscape(names.Escape(subscription))
}

func positionObject(p *storage.Position) jsonObject {
	return jsonObject{"ledgerId": &p.Ledger, "entryId": &p.Entry, "partitionIndex": new(int)}
}

func (a *api) listSubscriptions(r *request) (any, error) {
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	lists, err := mapConcurrently(targets, func(name names.Topic) ([]string, error) { return a.subscriptionsOf(r, name) })
	return nonNilSlice(slices.Compact(slices.Sorted(slices.Values(slices.Concat(lists...))))), err
}

func (a *api) subscriptionsOf(r *request, name names.Topic) ([]string, error) {
	return withTopic(a, r, name, forwardedCall{method: get, path: "/subscriptions"}, func(t *topic.Topic) ([]string, error) {
		return t.Subscriptions().Names(), nil
	})
}

// subscriptionTargets is topicOrPartitions, and also returns the subscription that the path names.
func (a *api) subscriptionTargets(r *request) (targets []names.Topic, subscription string, err error) {
	if targets, err = a.topicOrPartitions(r); err != nil {
		return nil, "", err
	}
	subscription, err = r.subscription()
	return targets, subscription, err
}

// createSubscription makes the topic too, as subscribing would.
func (a *api) createSubscription(r *request) (any, error) {
	targets, subscription, err := a.subscriptionTargets(r)
	if err != nil {
		return nil, err
	}
	start := topic.Latest
	if err := r.decodeObject(positionObject(&start)); err != nil {
		return nil, err
	}
	start, _ = start.SplitEpoch()
	if len(targets) > 1 && start != topic.Latest && start != topic.Earliest {
		return nil, preconditionFailed("a message id belongs to one partition: start at the earliest or the latest, or name the partition")
	}
	return nil, onPartitions(targets, http.StatusConflict, func(name names.Topic) error {
		err := a.subscribe(r, name, subscription, start)
		if err == nil && r.boolQuery("replicated") {
			err = a.setSubscriptionReplicated(r, name, subscription, true)
		}
		return err
	})
}

func (a *api) subscribe(r *request, name names.Topic, subscription string, start storage.Position) error {
	return a.doAtOwner(r, name, forwardedCall{put, subscriptionPath(subscription), positionObject(&start)}, func() error {
		t, err := a.Topics.OpenForClient(r.ctx, name, true)
		if err != nil {
			return err
		}
		return t.Subscriptions().Create(r.ctx, subscription, start)
	})
}

func (a *api) deleteSubscription(r *request) (any, error) {
	targets, subscription, err := a.subscriptionTargets(r)
	if err != nil {
		return nil, err
	}
	force := r.boolQuery("force")
	if len(targets) > 1 && !force {
		// A refusal must not come after some partitions have dropped their backlog.
		err := a.checkStats(r, targets, func(name names.Topic, stats stats.Topic) error {
			if len(stats.Subscriptions[subscription].Consumers) > 0 {
				return preconditionFailed("subscription %q of %s has consumers: close them, or use force=true", subscription, name)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	c := forwardedCall{method: del, path: subscriptionPath(subscription) + forceQuery(force)}
	return nil, onPartitions(targets, http.StatusNotFound, func(name names.Topic) error {
		_, err := withTopic(a, r, name, c, func(t *topic.Topic) (noContent, error) {
			return noContent{}, t.Subscriptions().Delete(r.ctx, subscription, force)
		})
		return err
	})
}

// onPartitions runs work on each partition. It returns an error with the status doneAlready only if every partition
// does, so that a request which failed half way can be repeated.
func onPartitions(targets []names.Topic, doneAlready int, work func(names.Topic) error) error {
	var refusals atomic.Int64
	return forEach(targets, func(name names.Topic) error {
		err := work(name)
		if err != nil && statusOf(err) == doneAlready && refusals.Add(1) < int64(len(targets)) {
			return nil
		}
		return err
	})
}
