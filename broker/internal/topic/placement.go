package topic

import (
	"context"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

// placementOf says what a topic's policies ask of its ledgers. The owner of its bundle is responsible for them,
// whether or not the topic is loaded: a schema may have no topic, and a damaged topic may not load.
func (h bundleHost) placementOf(ctx context.Context, name names.Topic) (p storage.Placement, responsible bool, err error) {
	var own events.TopicPolicies
	lease, hasBundle := h.ownership.LocalLease(name.Namespace.String(), name.String())
	h.mu.Lock()
	synced := h.policySyncs[lease]
	h.mu.Unlock()
	switch {
	case !hasBundle:
		own, err = h.events.Read(ctx, name)
	case synced == nil:
		return p, false, nil
	default:
		err = h.awaitPolicySync(ctx, &topicHandle{name: name, policySync: synced})
		own = h.events.Cached(name)
	}
	// Policies that were read after the lease had ended may have been missed.
	if err != nil || hasBundle && lease.Ended() {
		return p, false, err
	}
	persistence := own.Policies().Or(h.catalog.Defaults.Inherited(name.Namespace)).Persistence
	isolation := h.catalog.Isolation.Of(name.Namespace)
	return storage.Placement{
		AckQuorum: valueOf(persistence).AckQuorum, Bookies: isolation.Bookies, Policy: isolation.Policy,
	}, true, nil
}
