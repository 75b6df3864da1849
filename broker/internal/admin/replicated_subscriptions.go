package admin

import (
	"maps"
	"sync"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
)

const replicatedStatus = "/replicatedSubscriptionStatus"

var replicatedRoutes = []route{
	{get, subscriptionRoute + replicatedStatus, mayConsume, (*api).getReplicated},
	{post, subscriptionRoute + replicatedStatus, mayConsume, (*api).setReplicated},
}

// getReplicated answers for each partition that has the subscription, by its full name.
func (a *api) getReplicated(r *request) (any, error) {
	var mu sync.Mutex
	all := map[string]bool{}
	_, err := a.onSubscription(r, func(name names.Topic, subscription string) error {
		c := forwardedCall{method: get, path: subscriptionPath(subscription) + replicatedStatus}
		one, err := withTopic(a, r, name, c, func(t *topic.Topic) (map[string]bool, error) {
			on, err := t.Subscriptions().Replicated(subscription)
			return map[string]bool{name.String(): on}, err
		})
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			maps.Copy(all, one)
		}
		return err
	})
	return all, err
}

func (a *api) setReplicated(r *request) (any, error) {
	var on bool
	if err := r.decode(&on, "true"); err != nil {
		return nil, err
	}
	return a.onSubscription(r, func(name names.Topic, subscription string) error {
		return a.setSubscriptionReplicated(r, name, subscription, on)
	})
}

func (a *api) setSubscriptionReplicated(r *request, name names.Topic, subscription string, on bool) error {
	return a.changeTopic(r, name, forwardedCall{post, subscriptionPath(subscription) + replicatedStatus, on}, func(t *topic.Topic) error {
		return t.Subscriptions().SetReplicated(r.ctx, subscription, on)
	})
}
