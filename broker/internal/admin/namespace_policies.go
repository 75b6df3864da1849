package admin

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"reflect"
	"slices"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

var namespaceLevel = policyLevel{
	level: policy.NamespaceLevel,
	path:  namespacePath,
	read: func(a *api, r *request) (policy.Policies, error) {
		n, err := a.findNamespace(r)
		if r.boolQuery("applied") {
			return n.Or(a.Catalog.Defaults.Inherited(n.Name)), err
		}
		return n.Policies, err
	},
	write: (*api).changeNamespace,
}

var namespacePolicyRoutes = append(policyRoutes(namespaceLevel),
	namespaceLevel.route(get, "replication", (*api).getReplication),
	namespaceLevel.route(post, "replication", (*api).setReplication),
	namespaceLevel.route(get, "allowedClusters", (*api).getAllowedClusters),
	namespaceLevel.route(post, "allowedClusters", (*api).setAllowedClusters),
	namespaceLevel.route(get, "property/{key}", (*api).getProperty),
	namespaceLevel.route(put, "property/{key}/{value}", (*api).setProperty),
	namespaceLevel.route(del, "property/{key}", (*api).removeProperty),
)

func (a *api) changeNamespace(r *request, change policy.Values) error {
	name, err := r.namespace()
	if err != nil {
		return err
	}
	return a.Catalog.Namespaces.SetPolicies(r.ctx, name, change)
}

func (a *api) getReplication(r *request) (any, error) {
	n, err := a.findNamespace(r)
	return nonNilSlice(n.Replication), err
}

func (a *api) getAllowedClusters(r *request) (any, error) {
	n, err := a.findNamespace(r)
	if len(n.Regions) == 0 {
		return nonNilSlice(n.Replication), err
	}
	return n.Regions, err
}

func (a *api) setReplication(r *request) (any, error) {
	return nil, a.setRegionList(r, a.Catalog.Namespaces.SetReplication)
}

func (a *api) setAllowedClusters(r *request) (any, error) {
	return nil, a.setRegionList(r, a.Catalog.Namespaces.SetRegions)
}

func (a *api) setRegionList(r *request, set func(context.Context, names.Namespace, []string) error) error {
	name, err := r.namespace()
	if err != nil {
		return err
	}
	var regions []string
	if err := r.decode(&regions, regionsExample); err != nil {
		return err
	}
	if n, _ := a.Catalog.Namespaces.Get(name); n.AutoFailover != nil {
		if err := a.refuseVersion1Regions(regions); err != nil {
			return err
		}
	}
	return set(r.ctx, name, regions)
}

func (a *api) getProperty(r *request) (any, error) {
	n, err := a.findNamespace(r)
	if value, set := n.Properties[r.pathValues["key"]]; set {
		return plainText(value), err
	}
	return nil, err
}

func (a *api) setProperty(r *request) (any, error) {
	return nil, a.changeNamespace(r, policy.Policies{Properties: map[string]string{r.pathValues["key"]: r.pathValues["value"]}}.Values())
}

// removeProperty answers with the value that it had.
func (a *api) removeProperty(r *request) (any, error) {
	former, err := a.getProperty(r)
	if err != nil {
		return nil, err
	}
	return former, a.changeNamespace(r, policy.Values{policy.PropertyPrefix + r.pathValues["key"]: nil})
}

var namespaceSpecs = policy.Specs(policy.NamespaceLevel)

// withPolicies adds a namespace's policies to the object that describes it.
func withPolicies(whole jsonObject, n policy.Namespace) jsonObject {
	values := n.Values()
	whole["backlog_quota_map"] = quotasOf(values)
	whole["properties"] = propertiesOf(n.Policies)
	for _, spec := range namespaceSpecs {
		value, set := values[spec.Name]
		switch {
		case spec.ObjectKey == "":
		case spec.ByRegion:
			rates := policy.Values{}
			for _, region := range slices.Concat(n.Regions, n.Replication) {
				if set {
					rates[region] = value
				}
			}
			whole[spec.ObjectKey] = rates
		case spec.Unset != nil && !set:
			whole[spec.ObjectKey] = spec.Unset[0]
		default:
			whole[spec.ObjectKey] = value
		}
	}
	return whole
}

// decodePolicies reads the object that describes a namespace. The argument lists the object's keys that are not
// policies.
func (r *request) decodePolicies(known jsonObject) (policy.Policies, error) {
	var quotas policy.Values
	var p policy.Policies
	known["backlog_quota_map"] = &quotas
	known["properties"] = &p.Properties
	given := make([]json.RawMessage, len(namespaceSpecs))
	for i, spec := range namespaceSpecs {
		if spec.ObjectKey != "" {
			known[spec.ObjectKey] = &given[i]
		}
	}
	if err := r.decodeObject(known); err != nil {
		return p, err
	}
	values := p.Values()
	for quotaType, quota := range quotas {
		spec, err := quotaSpec(quotaType)
		if err != nil {
			return p, err
		}
		values[spec.Name] = quota
	}
	for i, spec := range namespaceSpecs {
		var err error
		switch {
		case given[i] == nil, spec.Unset != nil && isEmptyOrOneOf(given[i], spec.Unset):
		case spec.ByRegion:
			values[spec.Name], err = commonRate(spec.ObjectKey, given[i])
		default:
			values[spec.Name] = given[i]
		}
		if err != nil {
			return p, err
		}
	}
	values, err := values.Checked(policy.NamespaceLevel, policy.Policies{})
	return values.Policies(), err
}

func commonRate(key string, data json.RawMessage) (json.RawMessage, error) {
	var byRegion map[string]any
	if err := decodeValue(data, &byRegion, key); err != nil || len(byRegion) == 0 {
		return nil, err
	}
	rates := slices.CompactFunc(slices.Collect(maps.Values(byRegion)), reflect.DeepEqual)
	if len(rates) > 1 {
		return nil, statusErrorf(http.StatusNotImplemented, "%s differs between regions: a namespace has one rate, and a topic can have its own in each", key)
	}
	return json.Marshal(rates[0])
}
