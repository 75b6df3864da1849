package admin

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/jackson"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

const regionsExample = `["us-west", "eu-central"]`

// policyLevel is what differs between the policies of a namespace and those of a topic.
type policyLevel struct {
	level policy.Level
	path  string
	read  func(*request) (policy.Policies, error)
	write func(r *request, change policy.Values) error // checks the change
	// moveClients changes a policy whose spec has MovesClients.
	moveClients func(*request, policy.Spec) (any, error)
	traits      []trait // of every change
}

// routes returns the routes that read, set and remove each policy of a level, as its policy.Spec declares them.
func (l policyLevel) routes() []route {
	all := []route{
		on(get+l.path+"/properties", tenantAdmin, show(l.read, func(p policy.Policies) any { return nonNilMap(p.Properties) })),
		on(put+l.path+"/properties", tenantAdmin, l.putProperties, l.traits...),
		on(del+l.path+"/properties", tenantAdmin, l.removeProperties, l.traits...),
		on(get+del+l.path+"/entryFilters", tenantAdmin, show(l.read, neverSet), notAudited),
		on(post+l.path+"/entryFilters", tenantAdmin, with(l.read, refusePolicy(errNoEntryFilters))),
	}
	for _, spec := range policy.Specs(l.level) {
		path := l.path + "/" + spec.Path
		read := on(get+path, tenantAdmin, func(r *request) (any, error) { return l.get(r, spec) })
		change := func(r *request) (any, error) { return nil, l.change(r, spec) }
		switch {
		case spec.MovesClients:
			change = func(r *request) (any, error) { return l.moveClients(r, spec) }
		case spec.QuotaType == policy.DefaultQuotaType:
			read = on(get+path+"Map", tenantAdmin, show(l.read, func(p policy.Policies) any { return quotasOf(p.Values()) }))
			change = l.changeQuota
		case spec.QuotaType != "":
			continue
		}
		needs, traits := tenantAdmin, slices.Clone(l.traits)
		if spec.SuperuserOnly {
			needs = superuser
		}
		if spec.Secret {
			traits = append(traits, secretBody)
		}
		if spec.AllowedWhenFull {
			traits = append(traits, allowedWhenFull)
		}
		all = append(all, read, on(spec.SetMethod+" "+del+path, needs, change, traits...))
		if spec.AlsoRemovedAt != "" {
			all = append(all, on(del+l.path+"/"+spec.AlsoRemovedAt, needs, change, traits...))
		}
	}
	return all
}

var errNoEntryFilters = errcode.Malformed.Errorf("no entry filter is installed: those are Java plugins, which Geminga cannot load")

// neverSet and refusePolicy serve a policy that cannot be set, as Pulsar does one whose plugin it lacks. Tools that read or
// remove every policy then work.
func neverSet(policy.Policies) any { return nil }

func refusePolicy(reason error) func(*request, policy.Policies) (any, error) {
	return func(*request, policy.Policies) (any, error) { return nil, reason }
}

// get answers 204 for a policy that is not set.
func (l policyLevel) get(r *request, spec policy.Spec) (any, error) {
	p, err := l.read(r)
	value, set := p.Values()[spec.Name]
	switch {
	case set && spec.PlainTextOf != "":
		var text string
		unreadable := json.Unmarshal(value, &text)
		return plainText(text), cmp.Or(err, unreadable)
	case set:
		return value, err
	case spec.AnswersUnset&l.level != 0:
		return spec.Unset[0], err
	}
	return nil, err
}

func (l policyLevel) change(r *request, spec policy.Spec) error {
	value, err := r.policyValue(spec, l.level)
	if err != nil {
		return err
	}
	return l.write(r, policy.Values{spec.Name: value})
}

func (r *request) policyValue(spec policy.Spec, level policy.Level) (value json.RawMessage, err error) {
	switch {
	case r.Method == http.MethodDelete:
	case spec.TrueWithoutBody && r.hasNoBody():
		return json.RawMessage("true"), nil
	case spec.InQueryAs != "" && r.query.Has(spec.Name):
		n, err := parseInt(r.query.Get(spec.Name), spec.Name+", "+spec.InQueryAs+",", math.MinInt64)
		return strconv.AppendInt(nil, n, 10), err
	case spec.RemovedByNull&level != 0 && r.hasNoBody():
	case spec.PlainTextOf != "" && r.text() == "":
		err = errcode.Invalid.Errorf("this request needs a body with %s", spec.PlainTextOf)
	case spec.PlainTextOf != "":
		return json.Marshal(r.text())
	case !spec.MayBeEmpty && setsNothing(r.body):
		err = errcode.Invalid.Errorf("this request needs a body, such as %s", spec.Example)
	default:
		err = r.decode(&value, spec.Example)
	}
	return value, err
}

// setsNothing reports whether a body is an object with no field, or only null ones.
func setsNothing(body json.RawMessage) bool {
	var fields map[string]json.RawMessage
	err := json.Unmarshal(body, &fields)
	maps.DeleteFunc(fields, func(_ string, value json.RawMessage) bool {
		return string(value) == "null" || jackson.IsBlank(value, new(int))
	})
	return err == nil && fields != nil && len(fields) == 0
}

// quotaSpecs are the backlog quotas, which have the same form at both levels.
var quotaSpecs = slices.DeleteFunc(slices.Clone(namespaceSpecs), func(spec policy.Spec) bool { return spec.QuotaType == "" })

func quotasOf(values policy.Values) policy.Values {
	quotas := policy.Values{}
	for _, spec := range quotaSpecs {
		if value, set := values[spec.Name]; set {
			quotas[spec.QuotaType] = value
		}
	}
	return quotas
}

func quotaSpec(quotaType string) (policy.Spec, error) {
	var types []string
	for _, spec := range quotaSpecs {
		if spec.QuotaType == cmp.Or(quotaType, policy.DefaultQuotaType) {
			return spec, nil
		}
		types = append(types, spec.QuotaType)
	}
	return policy.Spec{}, wrongTypeError{errcode.Invalid.Errorf("the type of a backlog quota is %s, not %.100q", strings.Join(types, " or "), quotaType)}
}

func (l policyLevel) changeQuota(r *request) (any, error) {
	spec, err := quotaSpec(r.query.Get("backlogQuotaType"))
	if err != nil {
		return nil, err
	}
	return nil, l.change(r, spec)
}

// putProperties leaves alone those that the body does not name.
func (l policyLevel) putProperties(r *request) (any, error) {
	var p policy.Policies
	if err := r.decode(&p.Properties, `{"owner": "billing"}`); err != nil {
		return nil, err
	}
	return nil, l.write(r, p.Values())
}

// removeProperties removes the one that the query names; of a namespace, all if it names none.
func (l policyLevel) removeProperties(r *request) (any, error) {
	if r.query.Has("key") {
		return nil, l.write(r, policy.Values{policy.PropertyPrefix + r.query.Get("key"): nil})
	}
	if l.level == policy.TopicLevel {
		return nil, errcode.Invalid.Errorf("name the property to remove, as in ?key=owner")
	}
	p, err := l.read(r)
	if err != nil {
		return nil, err
	}
	change := policy.Values{}
	for name := range p.Values() {
		if strings.HasPrefix(name, policy.PropertyPrefix) {
			change[name] = nil
		}
	}
	return nil, l.write(r, change)
}

// topicPolicyHandlers serve a topic's local policies, which hold in this region, and its global ones, which isGlobal
// selects and which hold wherever the namespace is served. A partition has those of its topic.
type topicPolicyHandlers struct{ *services }

// The changes are not audited, since __change_events has them.
func (h *topicPolicyHandlers) routes() []route {
	level := policyLevel{level: policy.TopicLevel, path: ops.TopicPath, read: h.read, write: h.write, traits: []trait{notAudited}}
	return append(level.routes(),
		on(del+ops.TopicPath+"/policies", tenantAdmin, h.removeAll, notAudited),
		on(get+del+ops.TopicPath+"/shadowTopics", tenantAdmin, show(h.read, neverSet), notAudited),
		on(put+ops.TopicPath+"/shadowTopics", tenantAdmin, with(h.read, refusePolicy(errNoShadowTopics))),
		on(get+consoleTopicPath+"/policies", tenantAdmin, h.explainPolicies),
		on(get+consoleTopicPath+"/history", tenantAdmin, with(h.findTopic, h.getHistory)),
	)
}

// ownPolicies returns the topic that the path names, and the policies that are set on it.
func (h *topicPolicyHandlers) ownPolicies(r *request) (name names.Topic, own events.TopicPolicies, err error) {
	t, err := h.findTopic(r)
	name = t.Name
	if err != nil {
		return name, own, err
	}
	if events.IsTopic(name) {
		return name, own, errcode.NotAllowed.Errorf("%s holds the policies of other topics, and has none of its own", name)
	}
	own, err = h.Events.Read(r.ctx, name)
	// A global policy may be here before any message of its topic is.
	if err != nil || t.Partitions > 0 || len(own.Local)+len(own.Global) > 0 {
		return name, own, err
	}
	return name, own, h.ops.Reader.Require(r.ctx, name)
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
	applied := own.Policies().Or(h.Catalog.Defaults.Inherited(name.Namespace))
	if applied.TopicReplication == nil {
		namespace, _ := h.Catalog.Namespaces.Get(name.Namespace)
		applied.TopicReplication = nonNilSlice(namespace.Replication)
	}
	return applied, nil
}

func (h *topicPolicyHandlers) write(r *request, change policy.Values) error {
	return h.writeScope(r, r.boolQuery("isGlobal"), change)
}

func (h *topicPolicyHandlers) writeScope(r *request, global bool, change policy.Values) error {
	name, own, err := h.ownPolicies(r)
	if err != nil {
		return err
	}
	if parent, index := name.Partition(); index >= 0 {
		return errcode.Invalid.Errorf("a partition has the policies of its topic: set them on %s", parent)
	}
	if change, err = change.Checked(policy.TopicLevel, own.Scope(global).Policies()); err != nil || len(change) == 0 {
		return err
	}
	namespace, _ := h.Catalog.Namespaces.Get(name.Namespace)
	for _, region := range change.Policies().TopicReplication {
		if !namespace.ServedIn(region) {
			return errcode.Forbidden.Errorf("namespace %s is not served in region %.255q: add that to its allowedClusters first", name.Namespace, region)
		}
	}
	return h.Events.Write(r.ctx, events.Change{Topic: name, Global: global, Values: change, By: r.role()})
}

// removeAll removes a topic's policies, and leaves its properties. The global ones go first, or they would apply here meanwhile.
func (h *topicPolicyHandlers) removeAll(r *request) (any, error) {
	_, own, err := h.ownPolicies(r)
	for _, global := range []bool{true, false} {
		p := own.Scope(global).Policies()
		p.Properties = nil
		change := p.Values()
		for name := range change {
			change[name] = nil
		}
		if err == nil {
			err = h.writeScope(r, global, change)
		}
	}
	return nil, err
}

// subscriptionRoutes serve the dispatch rate of one subscription, which need not exist. Clients escape its name only
// once in this path.
func (h *topicPolicyHandlers) subscriptionRoutes() []route {
	const path = ops.TopicPath + "/{subscription}/dispatchRate"
	return []route{
		on(get+path, tenantAdmin, with(h.read, getSubscriptionRate)),
		on(post+del+path, tenantAdmin, h.changeSubscriptionRate, notAudited),
	}
}

func getSubscriptionRate(r *request, p policy.Policies) (any, error) {
	values := p.Values()
	if own, set := values[policy.SubscriptionRatePrefix+r.pathValues["subscription"]]; set {
		return own, nil
	} else if common, set := values[policy.SubscriptionRatePolicy]; set && r.boolQuery("applied") {
		return common, nil
	}
	return nil, nil
}

func (h *topicPolicyHandlers) changeSubscriptionRate(r *request) (any, error) {
	name := r.pathValues["subscription"]
	common := slices.IndexFunc(namespaceSpecs, func(spec policy.Spec) bool { return spec.Name == policy.SubscriptionRatePolicy })
	value, err := r.policyValue(namespaceSpecs[common], policy.TopicLevel)
	if err := cmp.Or(errcode.Invalid.Wrap(names.CheckSubscription(name)), err); err != nil {
		return nil, err
	}
	return nil, h.write(r, policy.Values{policy.SubscriptionRatePrefix + name: value})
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
	namespace, _ := h.Catalog.Namespaces.Get(name.Namespace)
	ofNamespace := namespace.Policies
	ofNamespace.Properties, ofNamespace.TopicReplication = nil, nonNilSlice(namespace.Replication)
	if ofNamespace.LegacySchemaStrategy != nil {
		ofNamespace.SchemaStrategy = new(ofNamespace.Strategy())
	}
	var ofTenant policy.Policies
	if tenant, _ := h.Catalog.Tenants.Get(name.Namespace.Tenant); tenant.MessageTTL > 0 {
		ofTenant.MessageTTL = &tenant.MessageTTL
	}
	defaults := h.Catalog.Defaults.Inherited(names.Namespace{}) // no namespace or tenant adds to them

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

	explain := func(name string) explainedPolicy { return explainedPolicy{name, values[name][0], values[name][1:]} }
	return listOf(slices.Sorted(maps.Keys(values)), explain), nil
}

func (h *topicPolicyHandlers) getHistory(r *request, t ops.Topic) (any, error) {
	before, err := r.intQueryOr("before", math.MaxInt64, 1)
	if err != nil {
		return nil, err
	}
	past, err := h.Events.ChangeHistory(r.ctx, t.Name, before)
	past.Changes = nonNilSlice(past.Changes)
	return past, err
}
