package admin

import (
	"cmp"
	"maps"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/policy"
)

const (
	isolationPath = v2 + "/clusters/{cluster}/namespaceIsolationPolicies"
	minAvailable  = "min_available"
)

var isolationRoutes = []route{
	{get, isolationPath, superuser, (*api).listIsolationPolicies},
	{get, isolationPath + "/brokers", superuser, (*api).listIsolatedBrokers},
	{get, isolationPath + "/brokers/{broker}", superuser, (*api).getIsolatedBroker},
	{get, isolationPath + "/{policy}", superuser, (*api).getIsolationPolicy},
	{post, isolationPath + "/{policy}", superuser, (*api).setIsolationPolicy},
	{del, isolationPath + "/{policy}", superuser, (*api).removeIsolationPolicy},
}

func isolationObject(p *policy.IsolationPolicy, failoverType *string) jsonObject {
	return jsonObject{
		"namespaces": &p.Namespaces, "primary": &p.Primary, "secondary": &p.Secondary,
		"auto_failover_policy": jsonObject{"policy_type": failoverType, "parameters": &p.Failover},
	}
}

func describeIsolation(p policy.IsolationPolicy) jsonObject {
	p.Secondary = nonNilSlice(p.Secondary)
	return isolationObject(&p, new(minAvailable))
}

func (a *api) listIsolationPolicies(r *request) (any, error) {
	region, err := a.findRegion(r)
	all := jsonObject{}
	for name, p := range a.Catalog.Isolation.List(region.Name) {
		all[name] = describeIsolation(p)
	}
	return all, err
}

func (a *api) getIsolationPolicy(r *request) (any, error) {
	region, err := a.findRegion(r)
	p, ok := a.Catalog.Isolation.List(region.Name)[r.pathValues["policy"]]
	if err == nil && !ok {
		err = statusErrorf(http.StatusNotFound, "region %s has no isolation policy %.200q", region.Name, r.pathValues["policy"])
	}
	return describeIsolation(p), err
}

func (a *api) setIsolationPolicy(r *request) (any, error) {
	var p policy.IsolationPolicy
	var failoverType string
	known := isolationObject(&p, &failoverType)
	known["unload_scope"] = new(string) // whatever is in the wrong place moves, and nothing else
	switch err := r.decodeObject(known); {
	case err != nil:
		return nil, err
	case cmp.Or(failoverType, minAvailable) != minAvailable:
		return nil, preconditionFailed("the only policy_type is %s, not %.100q", minAvailable, failoverType)
	case r.pathValues["policy"] == "brokers":
		return nil, preconditionFailed("an isolation policy cannot be named brokers, which is the path of a list")
	}
	return nil, a.Catalog.Isolation.Set(r.ctx, r.pathValues["cluster"], r.pathValues["policy"], &p)
}

func (a *api) removeIsolationPolicy(r *request) (any, error) {
	return nil, a.Catalog.Isolation.Set(r.ctx, r.pathValues["cluster"], r.pathValues["policy"], nil)
}

type isolatedBroker struct {
	Name       string   `json:"brokerName"`
	Policy     string   `json:"policyName"`
	Primary    bool     `json:"isPrimary"`
	Namespaces []string `json:"namespaceRegex"`
}

func (a *api) describeIsolatedBroker(region, node string) isolatedBroker {
	broker := isolatedBroker{Name: node, Namespaces: []string{}}
	policies := a.Catalog.Isolation.List(region)
	for _, name := range slices.Sorted(maps.Keys(policies)) {
		if primary, secondary := policies[name].Matches(node); primary || secondary {
			broker.Policy = cmp.Or(broker.Policy, name)
			broker.Primary = broker.Primary || primary
			broker.Namespaces = append(broker.Namespaces, policies[name].Namespaces...)
		}
	}
	return broker
}

func (a *api) getIsolatedBroker(r *request) (any, error) {
	region, err := a.findRegion(r)
	return a.describeIsolatedBroker(region.Name, r.pathValues["broker"]), err
}

func (a *api) listIsolatedBrokers(r *request) (any, error) {
	region, err := a.findRegion(r)
	if err == nil && region.Name != a.Node.Region() {
		err = preconditionFailed("only region %s knows its brokers: ask there", region.Name)
	}
	brokers := []isolatedBroker{}
	for _, member := range a.Node.Members() {
		if member.Pulsar != "" || member.PulsarTLS != "" {
			brokers = append(brokers, a.describeIsolatedBroker(region.Name, member.Name))
		}
	}
	return brokers, err
}
