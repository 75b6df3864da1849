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
func (r *Registry) resolve(s *topicHandle) {
	s.resolveMu.Lock()
	defer s.resolveMu.Unlock()
	settings := r.settingsOf(s)
	// Looking afterwards, since what was read is wrong if the topic was deleted or its lease released meanwhile.
	if s.deleting || s.lease.Ended() || !r.checkGeneration(s) {
		return
	}
	t := s.topic.Load()
	before := t.rules.Load()
	t.replica.SetGlobalList(r.events.Cached(s.name).Global.Policies().TopicReplication)
	var suspended error
	if s.policyLog == nil && r.events.Incomplete(s.name.Namespace) {
		suspended, settings.policies = errPoliciesLost, withoutDropping(settings.policies)
	}
	t.replica.Suspend(suspended)
	if s.name.Persistent && !settings.system {
		t.ids.SetPeers(settings.peers)
	}
	t.applyPolicies(settings)
	t.replica.Subscriptions().SetPartitions(r.partitionsFrom(s))
	r.renewSchemaVersions(t, before)
	if s.policyLog != nil {
		s.policyLog.SetPeers(settings.peers)
	}
}

// resolveAll resolves some of the loaded topics.
func (r *Registry) resolveAll(wanted func(names.Topic) bool) {
	var slots []*topicHandle
	r.mu.Lock()
	for name, s := range r.handles {
		if s.topic.Load() != nil && !s.closing && wanted(name) {
			slots = append(slots, s)
		}
	}
	r.mu.Unlock()
	for _, s := range slots {
		r.resolve(s)
	}
}

func (r *Registry) settingsOf(s *topicHandle) settings {
	name, region := s.name.Namespace, r.node.Region()
	namespace, exists := r.catalog.Namespace(name)
	if !exists {
		return settings{}
	}
	tenant, _ := r.catalog.Tenant(name.Tenant)
	all := settings{served: namespace.ServedIn(region), tenant: tenant, isolation: r.catalog.Isolation(name)}
	inherited := r.catalog.Inherited(name)
	switch {
	case s.deleteConflict != nil:
		all.readOnly = s.deleteConflict.reason
		all.policies = policy.Policies{Retention: &policy.Retention{Minutes: -1, Megabytes: -1}}
	case s.policyLog != nil:
		all.system, all.policies = true, events.Policies()
		all.policies.Persistence = inherited.Persistence
		if all.served {
			all.peers = r.catalog.OtherServingRegions(name)
		}
	default:
		own := r.events.Cached(s.name)
		all.policies, all.localReplicationList = own.Policies().Or(inherited), own.Local.Policies().TopicReplication
		all.ownRetention = own.Local.Policies().Retention != nil
		all.failover = r.failoverStateOf(name)
		all.peers = r.catalog.PeersOf(name, all.policies.TopicReplication, region)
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

// policySync is the catching up with a namespace's topic policies that a lease starts with. The bundle's
// last owner may have confirmed a change that this node has yet to hear of.
type policySync struct {
	lock chan struct{}
	done bool // guarded by turn
}

func (r *Registry) awaitPolicySync(ctx context.Context, s *topicHandle) error {
	select {
	case s.policySync.lock <- struct{}{}:
		defer func() { <-s.policySync.lock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if s.policySync.done {
		return nil
	}
	err := r.events.CatchUp(ctx, s.name.Namespace)
	if err == nil {
		err = r.schemas.CatchUp(ctx, s.name.Namespace)
	}
	s.policySync.done = err == nil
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
	s, err := h.load(ctx, name, lease, true)
	if err != nil {
		return nil, "", err
	}
	return s.policyLog, owner.Name, nil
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
