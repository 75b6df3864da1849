package topic

import (
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
)

// The limits on how many clients and subscriptions a topic has, and on what they send.

// limitReached reports whether a count leaves no room for one more. A limit of zero is none.
func limitReached(count, limit int) bool { return limit > 0 && count >= limit }

// checkProducersAllowed returns why a policy keeps every producer away, if one does.
func (t *Topic) checkProducersAllowed() error {
	r := t.rules.Load()
	switch {
	case !r.served:
		return errNotServed(t.name.Namespace, t.region)
	case r.system:
		return refuse(NotAllowed, "topic %s is written by the brokers, and clients may only read it", t.name)
	case t.terminated():
		return refuse(Terminated, "topic %s has been terminated", t.name)
	case r.readOnly != "":
		return refuse(NotAllowed, "%s", r.readOnly)
	}
	if err := t.tenant.checkProducersAllowed(); err != nil {
		return err
	}
	if err := t.checkLogMemory(); err != nil {
		return err
	}
	if err := t.checkRemoteAckPeers(r); err != nil {
		return err
	}
	return t.checkBacklogQuota(r, true)
}

// checkCopiesAllowed returns why other regions must keep their entries for now, if they must.
func (t *Topic) checkCopiesAllowed() error {
	r := t.rules.Load()
	switch {
	case !r.served:
		return errNotServed(t.name.Namespace, t.region)
	case r.system:
		return nil
	}
	if err := t.tenant.checkCopiesAllowed(); err != nil {
		return err
	}
	if err := t.checkLogMemoryForCopies(); err != nil {
		return err
	}
	// What this region has yet to send does not count here: two regions
	// that each waited for the other to take it would wait for ever.
	return t.checkBacklogQuota(r, false)
}

// checkConsumerLimits returns why a subscription, which may be nil as yet, takes no further consumer. t.mu is held.
func (t *Topic) checkConsumerLimits(sub *subscription, o SubscribeOptions) error {
	r := t.rules.Load()
	var err error
	if sub != nil && limitReached(sub.Consumers(), r.maxConsumersPerSubscription) {
		err = refuse(Busy, "subscription %q of %s has reached its max consumers limit of %d (policy maxConsumersPerSubscription)",
			o.Subscription, t.name, r.maxConsumersPerSubscription)
	} else if r.maxConsumers > 0 && t.consumers() >= r.maxConsumers {
		err = refuse(Busy, "topic %s has reached its max consumers limit of %d (policy maxConsumersPerTopic)", t.name, r.maxConsumers)
	}
	if err == nil || sub == nil {
		return err
	}
	for _, c := range sub.Members() {
		if c.Name() == o.Name {
			return &consumerConflict{error: err, holder: c}
		}
	}
	return err
}

// consumerConflict is a refusal because of an attached consumer. It counts only if that one's client is still alive: it
// may be the very client that is refused, back after losing its connection.
type consumerConflict struct {
	error
	holder *dispatch.Consumer
}

// consumers counts those of all subscriptions. t.mu is held.
func (t *Topic) consumers() (count int) {
	for _, sub := range t.subs {
		count += sub.Consumers()
	}
	return count
}

func (t *Topic) checkSubscriptionLimits() error {
	if limit := t.rules.Load().maxSubscriptions; limitReached(len(*t.subsSnapshot.Load()), limit) {
		return refuse(Exceeded, "topic %s has reached its limit of %d subscriptions (policy maxSubscriptionsPerTopic)", t.name, limit)
	}
	if limit := t.maxSubscriptions; limitReached(len(*t.subsSnapshot.Load()), limit) {
		return refuse(Exceeded, "topic %s has reached its limit of %d subscriptions (broker.maxSubscriptionsPerTopic)", t.name, limit)
	}
	return nil
}

func (t *Topic) errNoAutoSubscription(code Code, name string) error {
	return refuse(code, "topic %s has no subscription %q, and policy autoSubscriptionCreation is off: create it through the admin API", t.name, name)
}

// evictOverLimit closes the clients that came last, as far as there are more than the limits allow.
func (t *Topic) evictOverLimit(r *rules) {
	t.mu.Lock()
	producers := slices.Collect(maps.Values(t.producers))
	t.mu.Unlock()
	_, surplus := splitAtLimit(producers, r.maxProducers, func(p *Producer) time.Time { return p.Client.Since })
	for _, p := range surplus {
		p.Evict()
	}

	subs := *t.subsSnapshot.Load()
	var staying, leaving []*dispatch.Consumer
	for _, sub := range subs {
		within, beyond := splitAtLimit(sub.Members(), r.maxConsumersPerSubscription, (*dispatch.Consumer).Since)
		staying, leaving = append(staying, within...), append(leaving, beyond...)
	}
	_, beyond := splitAtLimit(staying, r.maxConsumers, (*dispatch.Consumer).Since)
	leaving = append(leaving, beyond...)
	if len(leaving) == 0 {
		return
	}
	for _, c := range leaving {
		c.Evict()
	}
	for _, sub := range subs {
		if slices.ContainsFunc(leaving, sub.Owns) {
			t.dropIfUnused(sub)
		}
	}
}

func splitAtLimit[T any](clients []T, limit int, since func(T) time.Time) (within, beyond []T) {
	if limit <= 0 || len(clients) <= limit {
		return clients, nil
	}
	slices.SortFunc(clients, func(a, b T) int { return since(a).Compare(since(b)) })
	return clients[:limit], clients[limit:]
}

// Pause returns zero if the publish rate and the tenant's bandwidth allow another
// message now, or else when to ask again. Until then the caller reads none.
func (p *Producer) Pause() time.Duration {
	pause := p.topic.publishing.Pause()
	if pause > 0 && !p.topic.hasProducer(p) {
		return 0 // its messages are dropped, which costs nothing
	}
	return pause
}
