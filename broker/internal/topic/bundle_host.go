package topic

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// maxConcurrentLoads is how many topics of one bundle are loaded or closed at a time.
const maxConcurrentLoads = 32

// A node with thousands of topics adds up their rates less often than it is asked for them,
// but more often than the balancer moves bundles.
const activityAgePerTopic, maxActivityAge = time.Millisecond, 3 * time.Second

// bundleHost is the registry as bundle ownership sees it.
type bundleHost struct{ *Registry }

func (h bundleHost) Bundles(namespace string) int {
	name, err := names.ParseNamespace(namespace)
	if err != nil {
		return 1
	}
	policies, _ := h.catalog.Namespaces.Get(name)
	return max(1, policies.Bundles)
}

func (h bundleHost) Eligible(namespace, node string) bool {
	name, err := names.ParseNamespace(namespace)
	if err != nil {
		return true
	}
	isolation := h.catalog.Isolation.Of(name)
	if isolation.Brokers == nil {
		return true
	}
	var up []string
	for _, member := range h.node.Members() {
		if member.Broker {
			up = append(up, member.Name)
		}
	}
	return isolation.MayOwn(node, up)
}

func (h bundleHost) Activity() map[*cluster.BundleLease]cluster.Activity {
	h.mu.Lock()
	defer h.mu.Unlock()
	if now := time.Now(); now.Sub(h.counted) >= min(time.Duration(len(h.handles))*activityAgePerTopic, maxActivityAge) {
		h.activity, h.counted = h.countActivity(now), now
	}
	maps.DeleteFunc(h.activity, func(lease *cluster.BundleLease, _ cluster.Activity) bool { return lease.Ended() })
	return maps.Clone(h.activity)
}

// countActivity goes through every topic. h.mu is held.
func (h bundleHost) countActivity(now time.Time) map[*cluster.BundleLease]cluster.Activity {
	activity := map[*cluster.BundleLease]cluster.Activity{}
	for _, handle := range h.handles {
		if t := handle.topic.Load(); t != nil {
			a := activity[handle.lease]
			a.Topics++
			a.Rate += t.in.Read(now).MessageRate + t.out.Read(now).MessageRate
			activity[handle.lease] = a
		}
	}
	return activity
}

// Acquired loads the bundle's topics, since they may have entries to replicate
// or to trim though no client asks for them.
func (h bundleHost) Acquired(lease *cluster.BundleLease) {
	h.mu.Lock()
	h.policySyncs[lease] = &policySync{lock: make(chan struct{}, 1)}
	h.mu.Unlock()
	if namespace, err := names.ParseNamespace(lease.Bundle.Namespace); err == nil {
		h.events.Follow(namespace)
	}
	h.tasks.Go(func(ctx context.Context) {
		h.retryLoad(ctx, lease, func() error {
			topics, err := h.storedTopics(ctx, lease.Bundle.Namespace)
			if err != nil {
				return err
			}
			topics = slices.DeleteFunc(topics, func(name names.Topic) bool { return !lease.Bundle.Contains(name.String()) })
			var failure atomic.Pointer[error]
			tasks.Each(topics, maxConcurrentLoads, func(name names.Topic) {
				if err := h.loadInBackground(ctx, name, lease); err != nil {
					failure.Store(&err)
				}
			})
			if err := failure.Load(); err != nil {
				return *err
			}
			return nil
		})
	})
}

// Release closes the lease's topics. Closing goes on if ctx ends first, and the
// next load of such a topic waits for it.
func (h bundleHost) Release(ctx context.Context, lease *cluster.BundleLease) {
	if namespace, err := names.ParseNamespace(lease.Bundle.Namespace); err == nil {
		defer h.events.Unfollow(namespace)
	}
	var handles []*topicHandle
	h.mu.Lock()
	delete(h.policySyncs, lease)
	for _, handle := range h.handles {
		if handle.lease == lease {
			handles = append(handles, handle)
		}
	}
	h.mu.Unlock()
	tasks.Each(handles, maxConcurrentLoads, func(handle *topicHandle) {
		h.startClose(handle, false)
		select {
		case <-handle.released:
		case <-ctx.Done():
		}
	})
}
