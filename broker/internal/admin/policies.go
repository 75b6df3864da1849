package admin

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/policy"
)

const regionsExample = `["us-west", "eu-central"]`

// policyLevel is what differs between the policies of a namespace and those of a topic.
type policyLevel struct {
	level policy.Level
	path  string
	read  func(*api, *request) (policy.Policies, error)
	write func(a *api, r *request, change policy.Values) error // checks the change
}

func (l policyLevel) route(method, path string, handle func(*api, *request) (any, error)) route {
	return route{method, l.path + "/" + path, tenantAdmin, handle}
}

// policyRoutes returns the routes that read, set and remove each policy of a level, as its policy.Spec declares them.
func policyRoutes(l policyLevel) []route {
	all := []route{
		l.route(get, "properties", l.getProperties),
		l.route(put, "properties", l.putProperties),
		l.route(del, "properties", l.removeProperties),
	}
	for _, spec := range policy.Specs(l.level) {
		read := l.route(get, spec.Path, func(a *api, r *request) (any, error) { return l.get(a, r, spec) })
		change := func(a *api, r *request) (any, error) { return nil, l.change(a, r, spec) }
		switch {
		case spec.MovesClients:
			change = func(a *api, r *request) (any, error) { return a.changeAutoFailover(r, spec) }
		case spec.QuotaType == policy.DefaultQuotaType:
			read, change = l.route(get, spec.Path+"Map", l.getQuotas), l.changeQuota
		case spec.QuotaType != "":
			continue
		}
		write := func(method, path string) route {
			r := l.route(method, path, change)
			if spec.SuperuserOnly {
				r.needs = superuser
			}
			return r
		}
		all = append(all, read, write(spec.SetMethod, spec.Path), write(del, spec.Path))
		if spec.AlsoRemovedAt != "" {
			all = append(all, write(del, spec.AlsoRemovedAt))
		}
	}
	return all
}

// get answers 204 for a policy that is not set, as Pulsar does.
func (l policyLevel) get(a *api, r *request, spec policy.Spec) (any, error) {
	p, err := l.read(a, r)
	value, set := p.Values()[spec.Name]
	switch {
	case set && spec.PlainTextOf != "":
		return plainText(unquoted(value)), err
	case set:
		return value, err
	case spec.AnswersUnset&l.level != 0:
		return spec.Unset[0], err
	}
	return nil, err
}

// change removes a policy, or sets it to what the request gives.
func (l policyLevel) change(a *api, r *request, spec policy.Spec) error {
	value, err := r.policyValue(spec)
	if err != nil {
		return err
	}
	return l.write(a, r, policy.Values{spec.Name: value})
}

func (r *request) policyValue(spec policy.Spec) (value json.RawMessage, err error) {
	switch {
	case r.Method == del:
	case spec.InQueryAs != "" && r.query.Has(spec.Name):
		err = decodeValue([]byte(r.query.Get(spec.Name)), &value, spec.Name+", which should be "+spec.InQueryAs+",")
	case spec.PlainTextOf != "" && unquoted(r.body) == "":
		err = preconditionFailed("this request needs a body with %s", spec.PlainTextOf)
	case spec.PlainTextOf != "":
		return json.Marshal(unquoted(r.body))
	case !spec.MayBeEmpty && setsNothing(r.body):
		err = preconditionFailed("this request needs a body, such as %s", spec.Example)
	default:
		err = r.decode(&value, spec.Example)
	}
	return value, err
}

// unquoted takes a text in JSON's quotes, as the Go client sends it, or without, as the Java client does.
func unquoted(body []byte) (text string) {
	if json.Unmarshal(body, &text) != nil {
		return strings.TrimSpace(string(body))
	}
	return text
}

// setsNothing reports whether a body is an object with no field, or only null ones.
func setsNothing(body json.RawMessage) bool {
	var fields map[string]any
	if json.Unmarshal(body, &fields) != nil || fields == nil {
		return false
	}
	for _, value := range fields {
		if value != nil {
			return false
		}
	}
	return true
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
	return policy.Spec{}, preconditionFailed("the type of a backlog quota is %s, not %.100q", strings.Join(types, " or "), quotaType)
}

func (l policyLevel) getQuotas(a *api, r *request) (any, error) {
	p, err := l.read(a, r)
	return quotasOf(p.Values()), err
}

func (l policyLevel) changeQuota(a *api, r *request) (any, error) {
	spec, err := quotaSpec(r.query.Get("backlogQuotaType"))
	if err != nil {
		return nil, err
	}
	return nil, l.change(a, r, spec)
}

func propertiesOf(p policy.Policies) map[string]string {
	if p.Properties == nil {
		return map[string]string{}
	}
	return p.Properties
}

func (l policyLevel) getProperties(a *api, r *request) (any, error) {
	p, err := l.read(a, r)
	return propertiesOf(p), err
}

// putProperties leaves alone those that the body does not name.
func (l policyLevel) putProperties(a *api, r *request) (any, error) {
	var p policy.Policies
	if err := r.decode(&p.Properties, `{"owner": "billing"}`); err != nil {
		return nil, err
	}
	return nil, l.write(a, r, p.Values())
}

// removeProperties removes the one that the query names; of a namespace, all if it names none.
func (l policyLevel) removeProperties(a *api, r *request) (any, error) {
	if r.query.Has("key") {
		return nil, l.write(a, r, policy.Values{policy.PropertyPrefix + r.query.Get("key"): nil})
	}
	if l.level == policy.TopicLevel {
		return nil, preconditionFailed("name the property to remove, as in ?key=owner")
	}
	p, err := l.read(a, r)
	if err != nil {
		return nil, err
	}
	change := policy.Values{}
	for name := range p.Values() {
		if strings.HasPrefix(name, policy.PropertyPrefix) {
			change[name] = nil
		}
	}
	return nil, l.write(a, r, change)
}
