package admin

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/policy"
)

// Pulsar's load manager takes hints: peer clusters, failure domains, anti-affinity groups and resource quotas.
// Bundles are placed by measured load and isolation policies here, so these are only stored, for the tools that set them.

const (
	domainsPath = v2 + "/clusters/{cluster}/failureDomains"
	quotasPath  = v2 + "/resource-quotas"
)

// These go after a namespace's policies, since a tenant may have a namespace named antiAffinity.
var placementRoutes = []route{
	{get, v2 + "/clusters/{cluster}/peers", superuser, (*api).getPeers},
	{post, v2 + "/clusters/{cluster}/peers", superuser, (*api).setPeers},
	{get, domainsPath, superuser, (*api).listDomains},
	{get, domainsPath + "/{domain}", superuser, (*api).getDomain},
	{post, domainsPath + "/{domain}", superuser, (*api).setDomain},
	{del, domainsPath + "/{domain}", superuser, (*api).deleteDomain},

	{get, quotasPath, superuser, (*api).getResourceQuota},
	{post, quotasPath, superuser, (*api).changeResourceQuota},
	{get, quotasPath + "/{tenant}/{namespace}/{bundle}", superuser, (*api).getResourceQuota},
	{post, quotasPath + "/{tenant}/{namespace}/{bundle}", superuser, (*api).changeResourceQuota},
	{del, quotasPath + "/{tenant}/{namespace}/{bundle}", superuser, (*api).changeResourceQuota},

	{get, v2 + "/namespaces/{cluster}/antiAffinity/{group}", anyAdmin, (*api).listAntiAffinityGroup},
}

func (a *api) getPeers(r *request) (any, error) {
	region, err := a.findRegion(r)
	return nonNilSlice(region.Peers), err
}

func (a *api) setPeers(r *request) (any, error) {
	region, err := a.findRegion(r)
	region.Peers = []string{}
	if err == nil && !r.hasNoBody() {
		err = r.decode(&region.Peers, regionsExample)
	}
	if err != nil {
		return nil, err
	}
	for _, peer := range region.Peers {
		if _, known := a.Catalog.Regions.Get(peer); !known || peer == region.Name {
			return nil, preconditionFailed("%.200q cannot be a peer of %s: it must be another region, which exists", peer, region.Name)
		}
	}
	return nil, a.Catalog.Regions.Update(r.ctx, region)
}

type failureDomain struct {
	Brokers []string `json:"brokers"`
}

func (a *api) failureDomains(r *request) policy.FieldSet {
	return a.Catalog.Regions.FieldSet(r.pathValues["cluster"], "failureDomain")
}

func (a *api) listDomains(r *request) (any, error) { return a.failureDomains(r).Values() }

func (a *api) getDomain(r *request) (any, error) {
	domains, err := a.failureDomains(r).Values()
	domain, exists := domains[r.pathValues["domain"]]
	if err == nil && !exists {
		err = statusErrorf(http.StatusNotFound, "region %s has no failure domain %.200q", r.pathValues["cluster"], r.pathValues["domain"])
	}
	return domain, err
}

func (a *api) setDomain(r *request) (any, error) {
	var domain failureDomain
	name, badName := r.name("domain", "failure domain")
	domains, err := a.failureDomains(r).Values()
	if err := cmp.Or(err, badName, r.decode(jsonObject{"brokers": &domain.Brokers}, `{"brokers": ["10.0.0.1:8080"]}`)); err != nil {
		return nil, err
	}
	for otherName, stored := range domains {
		var other failureDomain
		if otherName == name || json.Unmarshal(stored, &other) != nil {
			continue
		}
		if i := slices.IndexFunc(domain.Brokers, func(broker string) bool { return slices.Contains(other.Brokers, broker) }); i >= 0 {
			return nil, statusErrorf(http.StatusConflict, "broker %s is in failure domain %s already", domain.Brokers[i], otherName)
		}
	}
	return nil, a.failureDomains(r).Set(r.ctx, name, failureDomain{nonNilSlice(domain.Brokers)})
}

func (a *api) deleteDomain(r *request) (any, error) {
	if _, err := a.getDomain(r); err != nil {
		return nil, err
	}
	return nil, a.failureDomains(r).Set(r.ctx, r.pathValues["domain"], nil)
}

const (
	resourceQuotaKind = "resourceQuota"
	defaultQuota      = "default"
)

// pulsarDefaultQuota is Pulsar's default.
var pulsarDefaultQuota = json.RawMessage(`{"msgRateIn":40,"msgRateOut":120,"bandwidthIn":100000,"bandwidthOut":300000,"memory":80,"dynamic":true}`)

// resourceQuota returns where the quota is kept that the path names: a bundle's, or this region's default.
func (a *api) resourceQuota(r *request) (quotas policy.FieldSet, name string, err error) {
	if _, ofBundle := r.pathValues["bundle"]; !ofBundle {
		return a.Catalog.Regions.FieldSet(a.Node.Region(), resourceQuotaKind), defaultQuota, nil
	}
	bundles, err := a.namedBundles(r)
	if err != nil {
		return quotas, "", err
	}
	namespace, err := r.namespace()
	return a.Catalog.Namespaces.FieldSet(namespace, resourceQuotaKind), bundles[0].String(), err
}

func (a *api) getResourceQuota(r *request) (any, error) {
	quotas, name, err := a.resourceQuota(r)
	if err != nil {
		return nil, err
	}
	own, err := quotas.Values()
	if own[name] != nil || err != nil {
		return own[name], err
	}
	regional, err := a.Catalog.Regions.FieldSet(a.Node.Region(), resourceQuotaKind).Values()
	if regional[defaultQuota] != nil {
		return regional[defaultQuota], err
	}
	return pulsarDefaultQuota, err
}

func (a *api) changeResourceQuota(r *request) (any, error) {
	quotas, name, err := a.resourceQuota(r)
	if err != nil {
		return nil, err
	}
	if r.Method == del {
		return nil, quotas.Set(r.ctx, name, nil)
	}
	quota := jsonObject{"dynamic": new(true)}
	for _, key := range []string{"msgRateIn", "msgRateOut", "bandwidthIn", "bandwidthOut", "memory"} {
		quota[key] = new(float64)
	}
	// The Java client also sends whether it thinks the quota valid.
	quota["valid"] = new(bool)
	if err := r.decode(quota, string(pulsarDefaultQuota)); err != nil {
		return nil, err
	}
	delete(quota, "valid")
	for key, value := range quota {
		if amount, ok := value.(*float64); ok && *amount < 0 {
			return nil, preconditionFailed("%s cannot be negative", key)
		}
	}
	return nil, quotas.Set(r.ctx, name, quota)
}

func (a *api) listAntiAffinityGroup(r *request) (any, error) {
	region, err := a.findRegion(r)
	members := []string{}
	for _, tenant := range a.tenantsOf(r) {
		for _, name := range a.Catalog.Namespaces.Names(tenant) {
			if n, _ := a.Catalog.Namespaces.Get(name); n.AntiAffinityGroup != nil && *n.AntiAffinityGroup == r.pathValues["group"] && n.ServedIn(region.Name) {
				members = append(members, name.String())
			}
		}
	}
	return members, err
}
