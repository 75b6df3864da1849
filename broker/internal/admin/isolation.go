package admin

import (
	"cmp"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

const minAvailable = "min_available"

// isolationHandlers serve a region's namespace isolation policies.
type isolationHandlers struct {
	find    finder
	node    *cluster.Node
	catalog *policy.Catalog
}

func (h *isolationHandlers) routes() []route {
	const path = clusterPath + "/namespaceIsolationPolicies"
	return []route{
		on(get+path, superuser, h.listIsolationPolicies),
		on(get+path+"/brokers", superuser, h.listIsolatedBrokers),
		on(get+path+"/brokers/{broker}", superuser, h.getIsolatedBroker),
		on(get+path+"/{policy}", superuser, h.getIsolationPolicy),
		on(post+path+"/{policy}", superuser, h.setIsolationPolicy),
		on(del+path+"/{policy}", superuser, h.removeIsolationPolicy),
	}
}

func isolationObject(p *policy.IsolationPolicy, failoverType *string) jsonObject {
	return jsonObject{
		"namespaces": &p.Namespaces, "primary": &p.Primary, "secondary": &p.Secondary,
		"auto_failover_policy": jsonObject{"policy_type": failoverType, "parameters": &p.MinAvailable},
	}
}

func describeIsolation(p policy.IsolationPolicy) jsonObject {
	p.Secondary = nonNilSlice(p.Secondary)
	return isolationObject(&p, new(minAvailable))
}

func (h *isolationHandlers) listIsolationPolicies(r *request) (any, error) {
	region, err := h.find.region(r)
	all := jsonObject{}
	for name, p := range h.catalog.Isolation.List(region.Name) {
		all[name] = describeIsolation(p)
	}
	return all, err
}

func (h *isolationHandlers) getIsolationPolicy(r *request) (any, error) {
	region, err := h.find.region(r)
	p, ok := h.catalog.Isolation.List(region.Name)[r.pathValues["policy"]]
	if err == nil && !ok {
		err = errcode.NotFound.Errorf("region %s has no isolation policy %.200q", region.Name, r.pathValues["policy"])
	}
	return describeIsolation(p), err
}

func (h *isolationHandlers) setIsolationPolicy(r *request) (any, error) {
	var p policy.IsolationPolicy
	var failoverType string
	known := isolationObject(&p, &failoverType)
	known["unload_scope"] = new(string) // whatever is in the wrong place moves, and nothing else
	switch err := r.decodeObject(known); {
	case err != nil:
		return nil, err
	case cmp.Or(failoverType, minAvailable) != minAvailable:
		return nil, errcode.Invalid.Errorf("the only policy_type is %s, not %.100q", minAvailable, failoverType)
	case r.pathValues["policy"] == "brokers":
		return nil, errcode.Invalid.Errorf("an isolation policy cannot be named brokers, which is the path of a list")
	}
	return nil, h.catalog.Isolation.Set(r.ctx, r.pathValues["cluster"], r.pathValues["policy"], &p)
}

func (h *isolationHandlers) removeIsolationPolicy(r *request) (any, error) {
	return nil, h.catalog.Isolation.Set(r.ctx, r.pathValues["cluster"], r.pathValues["policy"], nil)
}

type isolatedBroker struct {
	Name       string   `json:"brokerName"`
	Policy     string   `json:"policyName"`
	Primary    bool     `json:"isPrimary"`
	Namespaces []string `json:"namespaceRegex"`
}

func (h *isolationHandlers) describeIsolatedBroker(region, node string) isolatedBroker {
	broker := isolatedBroker{Name: node, Namespaces: []string{}}
	policies := h.catalog.Isolation.List(region)
	for _, name := range slices.Sorted(maps.Keys(policies)) {
		if primary, secondary := policies[name].Matches(node); primary || secondary {
			broker.Policy = cmp.Or(broker.Policy, name)
			broker.Primary = broker.Primary || primary
			broker.Namespaces = append(broker.Namespaces, policies[name].Namespaces...)
		}
	}
	return broker
}

func (h *isolationHandlers) getIsolatedBroker(r *request) (any, error) {
	region, err := h.find.region(r)
	return h.describeIsolatedBroker(region.Name, r.pathValues["broker"]), err
}

func (h *isolationHandlers) listIsolatedBrokers(r *request) (any, error) {
	region, err := h.find.region(r)
	if err == nil && region.Name != h.node.Region() {
		err = errcode.Invalid.Errorf("only region %s knows its brokers: ask there", region.Name)
	}
	brokers := []isolatedBroker{}
	for _, member := range h.node.Members() {
		if member.Pulsar != "" || member.PulsarTLS != "" {
			brokers = append(brokers, h.describeIsolatedBroker(region.Name, member.Name))
		}
	}
	return brokers, err
}
