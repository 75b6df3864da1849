package admin

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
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
		on(get+l.path+"/properties", tenantAdmin, l.getProperties),
		on(put+l.path+"/properties", tenantAdmin, l.putProperties, l.traits...),
		on(del+l.path+"/properties", tenantAdmin, l.removeProperties, l.traits...),
	}
	for _, spec := range policy.Specs(l.level) {
		path := l.path + "/" + spec.Path
		read := on(get+path, tenantAdmin, func(r *request) (any, error) { return l.get(r, spec) })
		change := func(r *request) (any, error) { return nil, l.change(r, spec) }
		switch {
		case spec.MovesClients:
			change = func(r *request) (any, error) { return l.moveClients(r, spec) }
		case spec.QuotaType == policy.DefaultQuotaType:
			read, change = on(get+path+"Map", tenantAdmin, l.getQuotas), l.changeQuota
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
		all = append(all, read, on(spec.SetMethod+" "+path, needs, change, traits...), on(del+path, needs, change, traits...))
		if spec.AlsoRemovedAt != "" {
			all = append(all, on(del+l.path+"/"+spec.AlsoRemovedAt, needs, change, traits...))
		}
	}
	return all
}

// get answers 204 for a policy that is not set, as Pulsar does.
func (l policyLevel) get(r *request, spec policy.Spec) (any, error) {
	p, err := l.read(r)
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
func (l policyLevel) change(r *request, spec policy.Spec) error {
	value, err := r.policyValue(spec)
	if err != nil {
		return err
	}
	return l.write(r, policy.Values{spec.Name: value})
}

func (r *request) policyValue(spec policy.Spec) (value json.RawMessage, err error) {
	switch {
	case r.Method == http.MethodDelete:
	case spec.InQueryAs != "" && r.query.Has(spec.Name):
		err = decodeValue([]byte(r.query.Get(spec.Name)), &value, spec.Name+", which should be "+spec.InQueryAs+",")
	case spec.PlainTextOf != "" && unquoted(r.body) == "":
		err = errcode.Invalid.Errorf("this request needs a body with %s", spec.PlainTextOf)
	case spec.PlainTextOf != "":
		return json.Marshal(unquoted(r.body))
	case !spec.MayBeEmpty && setsNothing(r.body):
		err = errcode.Invalid.Errorf("this request needs a body, such as %s", spec.Example)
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
	return policy.Spec{}, errcode.Invalid.Errorf("the type of a backlog quota is %s, not %.100q", strings.Join(types, " or "), quotaType)
}

func (l policyLevel) getQuotas(r *request) (any, error) {
	p, err := l.read(r)
	return quotasOf(p.Values()), err
}

func (l policyLevel) changeQuota(r *request) (any, error) {
	spec, err := quotaSpec(r.query.Get("backlogQuotaType"))
	if err != nil {
		return nil, err
	}
	return nil, l.change(r, spec)
}

func propertiesOf(p policy.Policies) map[string]string {
	if p.Properties == nil {
		return map[string]string{}
	}
	return p.Properties
}

func (l policyLevel) getProperties(r *request) (any, error) {
	p, err := l.read(r)
	return propertiesOf(p), err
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
