package admin

import (
	"encoding/json"
	"maps"
	"math"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// topicPolicyHandlers serve a topic's local policies, which hold in this region, and its global ones, which isGlobal
// selects and which hold wherever the namespace is served. A partition has those of its topic.
type topicPolicyHandlers struct {
	find    finder
	catalog *policy.Catalog
	lookup  *lookup.Resolver
	events  *events.Service
}

// The changes are not audited, since __change_events has them.
func (h *topicPolicyHandlers) routes() []route {
	level := policyLevel{level: policy.TopicLevel, path: ops.TopicPath, read: h.read, write: h.write, traits: []trait{notAudited}}
	return append(level.routes(),
		on(get+consoleTopicPath+"/policies", tenantAdmin, h.explainPolicies),
		on(get+consoleTopicPath+"/history", tenantAdmin, with(h.find.topic, h.getHistory)),
	)
}

// ownPolicies returns the topic that the path names, and the policies that are set on it.
func (h *topicPolicyHandlers) ownPolicies(r *request) (name names.Topic, own events.TopicPolicies, err error) {
	t, err := h.find.topic(r)
	name = t.Name
	if err != nil {
		return name, own, err
	}
	if events.IsTopic(name) {
		return name, own, errcode.NotAllowed.Errorf("%s holds the policies of other topics, and has none of its own", name)
	}
	if own, err = h.events.Read(r.ctx, name); err != nil {
		return name, own, err
	}
	// A global policy may be here before any message of its topic is.
	if t.Partitions > 0 || len(own.Local)+len(own.Global) > 0 {
		return name, own, nil
	}
	exists, err := h.lookup.Exists(r.ctx, name)
	if err == nil && !exists {
		err = ops.NoSuchTopic(name)
	}
	return name, own, err
}

func (h *topicPolicyHandlers) read(r *request) (policy.Policies, error) {
	name, own, err := h.ownPolicies(r)
	if err != nil {
		return policy.Policies{}, err
	}
	global := r.boolQuery("isGlobal")
	if !r.boolQuery("applied") {
		return own.Scope(global).Policies(), nil
	}
	if global {
		own.Local = nil
	}
	applied := own.Policies().Or(h.catalog.Defaults.Inherited(name.Namespace))
	if applied.TopicReplication == nil {
		namespace, _ := h.catalog.Namespaces.Get(name.Namespace)
		applied.TopicReplication = nonNilSlice(namespace.Replication)
	}
	return applied, nil
}

func (h *topicPolicyHandlers) write(r *request, change policy.Values) error {
	name, own, err := h.ownPolicies(r)
	if err != nil {
		return err
	}
	if parent, index := name.Partition(); index >= 0 {
		return errcode.NotAllowed.Errorf("a partition has the policies of its topic: set them on %s", parent)
	}
	global := r.boolQuery("isGlobal")
	if change, err = change.Checked(policy.TopicLevel, own.Scope(global).Policies()); err != nil || len(change) == 0 {
		return err
	}
	namespace, _ := h.catalog.Namespaces.Get(name.Namespace)
	for _, region := range change.Policies().TopicReplication {
		if !namespace.ServedIn(region) {
			return errcode.Forbidden.Errorf("namespace %s is not served in region %.255q: add that to its allowedClusters first", name.Namespace, region)
		}
	}
	return h.events.Write(r.ctx, events.Change{Topic: name, Global: global, Values: change, By: r.role()})
}

type levelValue struct {
	Level string          `json:"level"` // local, global, namespace, tenant or default
	Value json.RawMessage `json:"value"`
}

type explainedPolicy struct {
	Name string `json:"name"`
	levelValue
	// Overrides are the values of the weaker levels, the strongest first.
	Overrides []levelValue `json:"overrides"`
}

// explainPolicies says why a topic's policies are what they are.
func (h *topicPolicyHandlers) explainPolicies(r *request) (any, error) {
	name, own, err := h.ownPolicies(r)
	if err != nil {
		return nil, err
	}
	namespace, _ := h.catalog.Namespaces.Get(name.Namespace)
	ofNamespace := namespace.Policies
	ofNamespace.Properties, ofNamespace.TopicReplication = nil, nonNilSlice(namespace.Replication)
	if ofNamespace.LegacySchemaStrategy != nil {
		ofNamespace.SchemaStrategy = new(ofNamespace.Strategy())
	}
	var ofTenant policy.Policies
	if tenant, _ := h.catalog.Tenants.Get(name.Namespace.Tenant); tenant.MessageTTL > 0 {
		ofTenant.MessageTTL = &tenant.MessageTTL
	}
	defaults := h.catalog.Defaults.Inherited(names.Namespace{}) // no namespace or tenant adds to them

	values := map[string][]levelValue{}
	add := func(level string, set policy.Values) {
		for name, value := range set {
			values[name] = append(values[name], levelValue{level, value})
		}
	}
	add("local", own.Local)
	add("global", own.Global)
	add("namespace", ofNamespace.Values())
	add("tenant", ofTenant.Values())
	add("default", defaults.Values())

	explained := make([]explainedPolicy, 0, len(values))
	for _, name := range slices.Sorted(maps.Keys(values)) {
		explained = append(explained, explainedPolicy{name, values[name][0], values[name][1:]})
	}
	return explained, nil
}

func (h *topicPolicyHandlers) getHistory(r *request, t ops.Topic) (any, error) {
	before, err := r.intQueryOr("before", math.MaxInt64, 1)
	if err != nil {
		return nil, err
	}
	past, err := h.events.ChangeHistory(r.ctx, t.Name, before)
	past.Changes = nonNilSlice(past.Changes)
	return past, err
}
