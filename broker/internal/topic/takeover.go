package topic

import (
	"time"

	"github.com/geminga-mq/geminga/cluster"
)

// ExpectsReconnects reports whether a subscription may have consumers that were attached somewhere else, and are on their
// way here: the topic was in use before it was loaded, within that time, or they may come from another region.
func (t *Topic) ExpectsReconnects(subscription string, durable, replicated bool, within time.Duration) bool {
	takenOver := time.Since(t.takenOverAt) < within
	if !durable {
		return takenOver
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	sub := t.subs[subscription]
	return sub != nil && (takenOver || replicated && !sub.HasHadConsumers())
}

// Self returns this node, with the addresses that a lookup gives for it.
func (r *Registry) Self() cluster.Member { return r.node.Self() }
