package admin

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

// hintHandlers serve the hints for Pulsar's load manager: peer clusters, failure domains, anti-affinity groups and
// resource quotas. Bundles are placed by measured load and isolation policies here, so these are only stored, for the
// tools that set them.
type hintHandlers struct {
	find    finder
	node    *cluster.Node
	catalog *policy.Catalog
}

func (h *hintHandlers) routes() []route {
	const (
		domains     = clusterPath + "/failureDomains"
		quotas      = v2 + "/resource-quotas"
		bundleQuota = quotas + "/{tenant}/{namespace}/{bundle}"
	)
	return []route{
		on(get+clusterPath+"/peers", superuser, h.getPeers),
		on(post+clusterPath+"/peers", superuser, h.setPeers),
		on(get+domains, superuser, h.listDomains),
		on(get+domains+"/{domain}", superuser, h.getDomain),
		on(post+domains+"/{domain}", superuser, h.setDomain),
		on(del+domains+"/{domain}", superuser, h.deleteDomain),
		on(get+quotas, superuser, h.getResourceQuota),
		on(post+quotas, superuser, h.changeResourceQuota),
		on(get+bundleQuota, superuser, h.getResourceQuota),
		on(post+bundleQuota, superuser, h.changeResourceQuota, auditedWithSection),
		on(del+bundleQuota, superuser, h.changeResourceQuota, auditedWithSection),
		on(get+v2+"/namespaces/{cluster}/antiAffinity/{group}", anyAdmin, h.listAntiAffinityGroup),
	}
}

func (h *hintHandlers) getPeers(r *request) (any, error) {
	region, err := h.find.region(r)
	return nonNilSlice(region.PeerClusters), err
}

func (h *hintHandlers) setPeers(r *request) (any, error) {
	region, err := h.find.region(r)
	region.PeerClusters = []string{}
	if err == nil && !r.hasNoBody() {
		err = r.decode(&region.PeerClusters, regionsExample)
	}
	if err != nil {
		return nil, err
	}
	for _, peer := range region.PeerClusters {
		if _, known := h.catalog.Regions.Get(peer); !known || peer == region.Name {
			return nil, errcode.Invalid.Errorf("%.200q cannot be a peer of %s: it must be another region, which exists", peer, region.Name)
		}
	}
	return nil, h.catalog.Regions.Update(r.ctx, region)
}

type failureDomain struct {
	Brokers []string `json:"brokers"`
}

func (h *hintHandlers) failureDomains(r *request) policy.FieldSet {
	return h.catalog.Regions.FieldSet(r.pathValues["cluster"], "failureDomain")
}

func (h *hintHandlers) listDomains(r *request) (any, error) { return h.failureDomains(r).Values() }

func (h *hintHandlers) getDomain(r *request) (any, error) {
	domains, err := h.failureDomains(r).Values()
	domain, exists := domains[r.pathValues["domain"]]
	if err == nil && !exists {
		err = errcode.NotFound.Errorf("region %s has no failure domain %.200q", r.pathValues["cluster"], r.pathValues["domain"])
	}
	return domain, err
}

func (h *hintHandlers) setDomain(r *request) (any, error) {
	var domain failureDomain
	name, badName := r.name("domain", "failure domain")
	domains, err := h.failureDomains(r).Values()
	if err := cmp.Or(err, badName, r.decode(jsonObject{"brokers": &domain.Brokers}, `{"brokers": ["10.0.0.1:8080"]}`)); err != nil {
		return nil, err
	}
	for otherName, stored := range domains {
		var other failureDomain
		if otherName == name || json.Unmarshal(stored, &other) != nil {
			continue
		}
		if i := slices.IndexFunc(domain.Brokers, func(broker string) bool { return slices.Contains(other.Brokers, broker) }); i >= 0 {
			return nil, errcode.Conflict.Errorf("broker %s is in failure domain %s already", domain.Brokers[i], otherName)
		}
	}
	return nil, h.failureDomains(r).Set(r.ctx, name, failureDomain{nonNilSlice(domain.Brokers)})
}

func (h *hintHandlers) deleteDomain(r *request) (any, error) {
	if _, err := h.getDomain(r); err != nil {
		return nil, err
	}
	return nil, h.failureDomains(r).Set(r.ctx, r.pathValues["domain"], nil)
}

const (
	resourceQuotaKind = "resourceQuota"
	defaultQuota      = "default"
)

// pulsarDefaultQuota is Pulsar's default.
var pulsarDefaultQuota = json.RawMessage(`{"msgRateIn":40,"msgRateOut":120,"bandwidthIn":100000,"bandwidthOut":300000,"memory":80,"dynamic":true}`)

// resourceQuota returns where the quota is kept that the path names: a bundle's, or this region's default.
func (h *hintHandlers) resourceQuota(r *request) (quotas policy.FieldSet, name string, err error) {
	if _, ofBundle := r.pathValues["bundle"]; !ofBundle {
		return h.catalog.Regions.FieldSet(h.node.Region(), resourceQuotaKind), defaultQuota, nil
	}
	scope, err := h.find.scope(r, errcode.Invalid)
	if err != nil {
		return quotas, "", err
	}
	return h.catalog.Namespaces.FieldSet(scope.Namespace, resourceQuotaKind), scope.Bundle.String(), nil
}

func (h *hintHandlers) getResourceQuota(r *request) (any, error) {
	quotas, name, err := h.resourceQuota(r)
	if err != nil {
		return nil, err
	}
	own, err := quotas.Values()
	if own[name] != nil || err != nil {
		return own[name], err
	}
	regional, err := h.catalog.Regions.FieldSet(h.node.Region(), resourceQuotaKind).Values()
	if regional[defaultQuota] != nil {
		return regional[defaultQuota], err
	}
	return pulsarDefaultQuota, err
}

func (h *hintHandlers) changeResourceQuota(r *request) (any, error) {
	quotas, name, err := h.resourceQuota(r)
	if err != nil {
		return nil, err
	}
	if r.Method == http.MethodDelete {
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
			return nil, errcode.Invalid.Errorf("%s cannot be negative", key)
		}
	}
	return nil, quotas.Set(r.ctx, name, quota)
}

func (h *hintHandlers) listAntiAffinityGroup(r *request) (any, error) {
	region, err := h.find.region(r)
	members := []string{}
	for _, tenant := range h.find.tenantsOf(r) {
		for _, name := range h.catalog.Namespaces.Names(tenant) {
			if n, _ := h.catalog.Namespaces.Get(name); n.AntiAffinityGroup != nil && *n.AntiAffinityGroup == r.pathValues["group"] && n.ServedIn(region.Name) {
				members = append(members, name.String())
			}
		}
	}
	return members, err
}
