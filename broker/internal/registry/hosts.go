package registry

import (
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// The registry as the services that call back into it see it.

// maxConcurrentLoads is how many topics of one bundle are loaded or closed at a time.
const maxConcurrentLoads = 32

// A node with thousands of topics adds up their rates less often than it is asked for them,
// but more often than the balancer moves bundles.
const activityAgePerTopic, maxActivityAge = time.Millisecond, 3 * time.Second

type bundleHost struct{ *Registry }

func (h bundleHost) Bundles(namespace string) int {
	name, err := names.ParseNamespace(namespace)
	if err != nil {
		return 1
	}
	policies, _ := h.Catalog.Namespaces.Get(name)
	return max(1, policies.Bundles)
}

func (h bundleHost) Eligible(namespace, node string) bool {
	name, err := names.ParseNamespace(namespace)
	if err != nil {
		return true
	}
	isolation := h.Catalog.Isolation.Of(name)
	return isolation.Brokers == nil || isolation.MayOwn(node, h.Node.LiveBrokerNames())
}

func (h bundleHost) Activity() map[*cluster.BundleLease]cluster.Activity {
	h.mu.Lock()
	defer h.mu.Unlock()
	if now := time.Now(); now.Sub(h.counted) >= min(time.Duration(h.handles.count)*activityAgePerTopic, maxActivityAge) {
		h.activity, h.counted = map[*cluster.BundleLease]cluster.Activity{}, now
		for _, handle := range h.handles.in(everyNamespace) {
			if t := handle.topic.Load(); t != nil {
				a := h.activity[handle.lease]
				in, out := t.Traffic(now)
				a.Topics++
				a.Rate += in.MessageRate + out.MessageRate
				h.activity[handle.lease] = a
			}
		}
	}
	maps.DeleteFunc(h.activity, func(lease *cluster.BundleLease, _ cluster.Activity) bool { return lease.Ended() })
	return maps.Clone(h.activity)
}

// Acquired loads the bundle's topics, since they may have entries to replicate
// or to trim though no client asks for them.
func (h bundleHost) Acquired(lease *cluster.BundleLease) {
	h.mu.Lock()
	h.policySyncs[lease] = &policySync{lock: semaphore.NewWeighted(1)}
	h.mu.Unlock()
	if namespace, err := names.ParseNamespace(lease.Bundle.Namespace); err == nil {
		h.Events.Follow(namespace)
	}
	h.tasks.Go(func(ctx context.Context) {
		h.retryLoad(ctx, lease, func() error {
			topics, err := h.Directory.Stored(ctx, lease.Bundle.Namespace)
			if err != nil {
				return err
			}
			var loads errgroup.Group
			loads.SetLimit(maxConcurrentLoads)
			for _, name := range topics {
				if lease.Bundle.Contains(name.String()) {
					loads.Go(func() error { return h.loadInBackground(ctx, name, lease) })
				}
			}
			return loads.Wait()
		})
	})
}

// Release closes the lease's topics. Closing goes on if ctx ends first, and the
// next load of such a topic waits for it.
func (h bundleHost) Release(ctx context.Context, lease *cluster.BundleLease) {
	if namespace, err := names.ParseNamespace(lease.Bundle.Namespace); err == nil {
		defer h.Events.Unfollow(namespace)
	}
	h.mu.Lock()
	delete(h.policySyncs, lease)
	handles := slices.DeleteFunc(h.handles.in(everyNamespace), func(handle *topicHandle) bool { return handle.lease != lease })
	h.mu.Unlock()
	tasks.Each(handles, maxConcurrentLoads, func(handle *topicHandle) {
		h.startClose(handle, false)
		tasks.Await(ctx, handle.released)
	})
}

// policySync catches up with a namespace's topic policies and schemas, once for each bundle that is acquired. The
// bundle's last owner may have confirmed a change that this node has yet to hear of.
type policySync struct {
	lock *semaphore.Weighted
	done bool // guarded by lock
}

func (r *Registry) awaitPolicySync(ctx context.Context, synced *policySync, namespace names.Namespace) error {
	if err := synced.lock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer synced.lock.Release(1)
	if synced.done {
		return nil
	}
	err := r.Events.CatchUp(ctx, namespace)
	if err == nil {
		err = r.Schemas.CatchUp(ctx, namespace)
	}
	synced.done = err == nil
	return err
}

// placementOf says what a topic's policies ask of its ledgers. The owner of its bundle is responsible for them,
// whether or not the topic is loaded: a schema may have no topic, and a damaged topic may not load.
func (r *Registry) placementOf(ctx context.Context, name names.Topic) (p storage.Placement, responsible bool, err error) {
	var own events.TopicPolicies
	lease, hasBundle := r.ownership.LocalLease(name.Namespace.String(), name.String())
	r.mu.Lock()
	synced := r.policySyncs[lease]
	r.mu.Unlock()
	switch {
	case !hasBundle:
		own, err = r.Events.Read(ctx, name)
	case synced == nil:
		return p, false, nil
	default:
		err = r.awaitPolicySync(ctx, synced, name.Namespace)
		own = r.Events.Cached(name)
	}
	// Policies that were read after the lease had ended may have been missed.
	if err != nil || hasBundle && lease.Ended() {
		return p, false, err
	}
	return r.Rules.Schema(name, own).Placement, true, nil
}

type eventsHost struct{ *Registry }

func (h eventsHost) PolicyLog(ctx context.Context, namespace names.Namespace) (*events.PolicyLog, string, error) {
	if err := h.Directory.CheckNamespace(ctx, namespace); err != nil {
		return nil, "", err
	}
	name := events.TopicOf(namespace)
	owner, lease, err := h.owner(ctx, name)
	if lease == nil {
		return nil, owner.Name, err
	}
	handle, err := h.load(ctx, name, lease, true)
	if err != nil {
		return nil, "", err
	}
	return handle.policyLog, owner.Name, nil
}

func (h eventsHost) Owner(ctx context.Context, name names.Topic) (string, error) {
	owner, _, err := h.owner(ctx, name)
	return owner.Name, err
}

func (h eventsHost) Apply(namespace names.Namespace, changed func(topic string) bool) {
	for _, handle := range h.openHandles(only(namespace)) {
		if parent, _ := handle.name.Partition(); changed(events.Key(parent)) {
			h.resolve(handle)
		}
	}
}

type forwarderHost struct{ *Registry }

func (h forwarderHost) DeliverForwarded(name names.Topic, message []byte) bool {
	t := h.Find(name)
	if t != nil {
		t.TakeForwarded(message)
	}
	return t != nil
}

func (h forwarderHost) OwnerElsewhere(ctx context.Context, name names.Topic) (node string, elsewhere bool) {
	if namespace, exists := h.Catalog.Namespaces.Get(name.Namespace); !exists || !namespace.ServedIn(h.Node.Region()) {
		return "", false
	}
	owner, lease, err := h.owner(ctx, name)
	return owner.Name, err == nil && lease == nil
}

func (r *Registry) findIDs(ctx context.Context, name string) (*messageid.Topic, string, error) {
	t, owner, err := r.LoadForRegion(ctx, name)
	if t == nil {
		return nil, owner, err
	}
	return t.IDs(), "", nil
}

// otherRegions returns the others that serve a namespace. It counts retired ones, whose clients may still be on their way.
func (r *Registry) otherRegions(name names.Namespace) []string {
	namespace, _ := r.Catalog.Namespaces.Get(name)
	return slices.DeleteFunc(r.Catalog.Regions.Names(), func(region string) bool { return region == r.Node.Region() || !namespace.ServedIn(region) })
}

const (
	inheritanceSubject = "partition-subscription"
	inheritanceTimeout = 20 * time.Second
)

// inheritRequest takes a replicated subscription, or its end, from a topic's first partition to the owner of one that was added.
type inheritRequest struct {
	Topic        string `json:"topic"`
	Subscription string `json:"subscription"`
	State        []byte `json:"state"`
}

func (r *Registry) extendToPartition(ctx context.Context, added names.Topic, name string, state []byte) error {
	ctx, cancel := context.WithTimeout(ctx, inheritanceTimeout)
	defer cancel()
	owner, local, err := r.Locate(ctx, added)
	q := inheritRequest{Topic: added.String(), Subscription: name, State: state}
	switch {
	case err != nil:
	case local:
		_, err = r.inherit(ctx, q)
	default:
		_, err = geo.Call[struct{}](ctx, r.Links, geo.Address{Region: r.Node.Region(), Node: owner.Name}, inheritanceSubject, q)
	}
	return err
}

func (r *Registry) inherit(ctx context.Context, q inheritRequest) (struct{}, error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return struct{}{}, err
	}
	t, err := r.Open(ctx, name, false)
	if err != nil {
		return struct{}{}, err
	}
	return struct{}{}, t.Replica().Subscriptions().Inherit(ctx, q.Subscription, q.State)
}
