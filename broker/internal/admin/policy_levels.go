package admin

import (
	"encoding/json"
	"maps"
	"math"
	"slices"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// Why a topic's policies are what they are.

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

func (a *api) explainPolicies(r *request) (any, error) {
	name, own, err := a.ownPolicies(r)
	if err != nil {
		return nil, err
	}
	namespace, _ := a.Catalog.Namespaces.Get(name.Namespace)
	ofNamespace := namespace.Policies
	ofNamespace.Properties, ofNamespace.TopicReplication = nil, nonNilSlice(namespace.Replication)
	if ofNamespace.OlderSchemaStrategy != nil {
		ofNamespace.SchemaStrategy = new(ofNamespace.Strategy())
	}
	var ofTenant policy.Policies
	if tenant, _ := a.Catalog.Tenants.Get(name.Namespace.Tenant); tenant.MessageTTL > 0 {
		ofTenant.MessageTTL = &tenant.MessageTTL
	}
	defaults := a.Catalog.Defaults.Inherited(names.Namespace{}) // no namespace or tenant adds to them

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

func (a *api) getHistory(r *request) (any, error) {
	name, _, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	before, err := r.intQueryOr("before", math.MaxInt64, 1)
	if err != nil {
		return nil, err
	}
	past, err := a.Events.ChangeHistory(r.ctx, name, before)
	past.Changes = nonNilSlice(past.Changes)
	return past, err
}
