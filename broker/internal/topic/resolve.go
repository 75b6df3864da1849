package topic

import (
	"context"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// resolve brings a loaded topic in line with the catalog and with its own policies. One call at a time
// reads them, so none is overtaken by an older one.
func (r *Registry) resolve(handle *topicHandle) {
	handle.resolveMu.Lock()
	defer handle.resolveMu.Unlock()
	settings := r.settingsOf(handle)
	// This is checked after reading the settings, which are wrong if the topic was deleted or its bundle released
	// meanwhile.
	if handle.deleting || handle.lease.Ended() || !r.checkGeneration(handle) {
		return
	}
	t := handle.topic.Load()
	before := t.rules.Load()
	t.replica.SetGlobalList(r.events.Cached(handle.name).Global.Policies().TopicReplication)
	var suspended error
	if handle.policyLog == nil && r.events.Incomplete(handle.name.Namespace) {
		suspended, settings.policies = errPoliciesLost, withoutDropping(settings.policies)
	}
	t.replica.Suspend(suspended)
	if handle.name.Persistent && !settings.system {
		t.ids.SetPeers(settings.peers)
	}
	t.applyPolicies(settings)
	t.replica.Subscriptions().SetPartitions(r.partitionsFrom(handle))
	r.renewSchemaVersions(t, before)
	if handle.policyLog != nil {
		handle.policyLog.SetPeers(settings.peers)
	}
}

// resolveAll resolves some of the loaded topics.
func (r *Registry) resolveAll(wanted func(names.Topic) bool) {
	var handles []*topicHandle
	r.mu.Lock()
	for name, handle := range r.handles {
		if handle.topic.Load() != nil && !handle.closing && wanted(name) {
			handles = append(handles, handle)
		}
	}
	r.mu.Unlock()
	for _, handle := range handles {
		r.resolve(handle)
	}
}

func (r *Registry) settingsOf(handle *topicHandle) settings {
	name, region := handle.name.Namespace, r.node.Region()
	namespace, exists := r.catalog.Namespaces.Get(name)
	if !exists {
		return settings{}
	}
	tenant, _ := r.catalog.Tenants.Get(name.Tenant)
	all := settings{served: namespace.ServedIn(region), tenant: tenant, isolation: r.catalog.Isolation.Of(name)}
	inherited := r.catalog.Defaults.Inherited(name)
	switch {
	case handle.deleteConflict != nil:
		all.readOnly = handle.deleteConflict.reason
		all.policies = policy.Policies{Retention: &policy.Retention{Minutes: -1, Megabytes: -1}}
	case handle.policyLog != nil:
		all.system, all.policies = true, events.Policies()
		all.policies.Persistence = inherited.Persistence
		if all.served {
			all.peers = r.catalog.Namespaces.OtherServingRegions(name)
		}
	default:
		own := r.events.Cached(handle.name)
		all.policies, all.localReplicationList = own.Policies().Or(inherited), own.Local.Policies().TopicReplication
		all.ownRetention = own.Local.Policies().Retention != nil
		all.failover = r.failoverStateOf(name)
		all.peers = r.catalog.Namespaces.PeersOf(name, all.policies.TopicReplication, region)
	}
	return all
}

// unlisted reports whether a topic has a replication list for all regions that leaves this one out.
func (r *Registry) unlisted(name names.Topic) bool {
	list := r.events.Cached(name).Global.Policies().TopicReplication
	return list != nil && !slices.Contains(list, r.node.Region())
}

// Events returns the region's topic policies.
func (r *Registry) Events() *events.Service { return r.events }

// policySync catches up with a namespace's topic policies and schemas, once for each bundle that is acquired. The
// bundle's last owner may have confirmed a change that this node has yet to hear of.
type policySync struct {
	lock chan struct{}
	done bool // guarded by lock
}

func (r *Registry) awaitPolicySync(ctx context.Context, handle *topicHandle) error {
	select {
	case handle.policySync.lock <- struct{}{}:
		defer func() { <-handle.policySync.lock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if handle.policySync.done {
		return nil
	}
	err := r.events.CatchUp(ctx, handle.name.Namespace)
	if err == nil {
		err = r.schemas.CatchUp(ctx, handle.name.Namespace)
	}
	handle.policySync.done = err == nil
	return err
}

// eventsHost is the registry as topic policies see it.
type eventsHost struct{ *Registry }

func (h eventsHost) PolicyLog(ctx context.Context, namespace names.Namespace) (*events.PolicyLog, string, error) {
	if err := h.checkExists(ctx, namespace); err != nil {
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
	h.resolveAll(func(name names.Topic) bool {
		if name.Namespace != namespace {
			return false
		}
		parent, _ := name.Partition()
		return changed(events.Key(parent))
	})
}
