package admin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

const clusterPath = v2 + "/clusters/{cluster}"

// clusterHandlers serve the catalog's regions, which Pulsar's API calls clusters, and their namespace isolation policies.
type clusterHandlers struct{ *services }

func (h *clusterHandlers) routes() []route {
	const isolation = clusterPath + "/namespaceIsolationPolicies"
	return []route{
		on(get+v2+"/clusters", authenticated, h.listClusters),
		on(get+clusterPath, superuser, with(h.findRegion, h.getCluster)),
		on(put+clusterPath, superuser, store((*request).region, h.Catalog.Regions.Create), secretBody),
		on(post+clusterPath, superuser, with((*request).region, h.updateCluster), secretBody),
		on(del+clusterPath, superuser, with((*request).regionName, h.deleteCluster), secretBody),
		on(post+del+gemingaV1+"/regions/{cluster}/retirement", superuser, with((*request).regionName, h.retireRegion), allowedWhenFull),
		on(get+isolation, superuser, with(h.findRegion, h.listIsolationPolicies)),
		on(get+isolation+"/brokers", superuser, with(h.requireRegion, h.listIsolatedBrokers)),
		on(get+isolation+"/brokers/{broker}", superuser, with(h.requireRegion, h.getIsolatedBroker)),
		on(get+isolation+"/{policy}", superuser, with(h.requireRegion, h.getIsolationPolicy)),
		on(post+isolation+"/{policy}", superuser, with(h.requireRegion, h.setIsolationPolicy)),
		on(del+isolation+"/{policy}", superuser, with(h.requireRegion, h.removeIsolationPolicy)),
	}
}

// clusterObject has the keys of Pulsar's, and geoAddresses and listenerUrls, which are ours.
func clusterObject(region *policy.Region) jsonObject {
	return jsonObject{
		"serviceUrl": &region.HTTP, "serviceUrlTls": &region.HTTPS,
		"brokerServiceUrl": &region.Pulsar, "brokerServiceUrlTls": &region.PulsarTLS, "geoAddresses": &region.Geo,
		"peerClusterNames": &region.PeerClusters, "listenerUrls": &region.Listeners,
	}
}

func (r *request) regionName() (string, error) { return r.name("cluster", "region") }

func (r *request) region() (region policy.Region, err error) {
	region.Name, err = r.regionName()
	badBody := r.decodeObject(clusterObject(&region))
	for name, url := range region.Listeners {
		if url == "" {
			delete(region.Listeners, name)
		}
		badBody = cmp.Or(badBody, checkClientURL(fmt.Sprintf("the URL of listener %.200q", name), url, "pulsar", "pulsar+ssl"))
	}
	return region, cmp.Or(err, badBody,
		checkClientURL("serviceUrl", region.HTTP, "http", "https"),
		checkClientURL("serviceUrlTls", region.HTTPS, "https", "http"),
		checkClientURL("brokerServiceUrl", region.Pulsar, "pulsar", "pulsar+ssl"),
		checkClientURL("brokerServiceUrlTls", region.PulsarTLS, "pulsar+ssl", "pulsar"))
}

// checkClientURL refuses a URL that clients could not be sent to. It may list several hosts, so it is not
// parsed, and may hold a password, so it is not repeated.
func checkClientURL(key, text, usual, other string) error {
	scheme, hosts, _ := strings.Cut(text, "://")
	switch {
	case text == "":
	case scheme != usual && scheme != other, hosts == "", strings.ContainsAny(hosts, " \t\r\n"):
		return errcode.Malformed.Errorf("%s should look like %s://host:port", key, usual)
	case strings.Contains(hosts, "@"):
		return errcode.Malformed.Errorf("%s may not hold a user or password: every region and its clients would see them", key)
	}
	return nil
}

// requireRegion is findRegion for the routes on which Pulsar answers 412 for one that is missing.
func (s *services) requireRegion(r *request) (policy.Region, error) {
	region, err := s.findRegion(r)
	return region, errcode.Invalid.Wrap(err)
}

func (h *clusterHandlers) listClusters(*request) (any, error) {
	return nonNilSlice(h.Catalog.Regions.Names()), nil
}

func (h *clusterHandlers) getCluster(r *request, region policy.Region) (any, error) {
	region.Geo = nonNilSlice(region.Geo)
	described := clusterObject(&region)
	if len(region.PeerClusters) == 0 {
		delete(described, "peerClusterNames")
	}
	if len(region.Listeners) == 0 {
		delete(described, "listenerUrls")
	}
	return described, nil
}

func (h *clusterHandlers) updateCluster(r *request, region policy.Region) (any, error) {
	if r.hasNoBody() {
		return nil, errcode.Invalid.Errorf(`this request needs a body, such as {"serviceUrl": "http://host:8080"}`)
	}
	return nil, h.Catalog.Regions.Update(r.ctx, region)
}

func (h *clusterHandlers) deleteCluster(r *request, name string) (any, error) {
	err := h.Catalog.Regions.Delete(r.ctx, name)
	if errcode.Of(err) == errcode.Conflict {
		return nil, errcode.Invalid.Wrap(err) // Pulsar's status here, unlike for tenants
	}
	return nil, err
}

// retireRegion gives a region up on POST, and takes it back on DELETE.
func (h *clusterHandlers) retireRegion(r *request, name string) (any, error) {
	return nil, h.Catalog.Regions.SetRetired(r.ctx, name, r.Method == http.MethodPost)
}

const minAvailable = "min_available"

type failoverPolicyType string

func (failoverPolicyType) Constants() []string { return []string{minAvailable} }

func isolationObject(p *policy.IsolationPolicy, failoverType *failoverPolicyType) jsonObject {
	return jsonObject{
		"namespaces": &p.Namespaces, "primary": &p.Primary, "secondary": &p.Secondary, "unload_scope": &p.UnloadScope,
		"auto_failover_policy": jsonObject{"policy_type": failoverType, "parameters": &p.MinAvailable},
	}
}

func describeIsolation(p policy.IsolationPolicy) jsonObject {
	p.Secondary = nonNilSlice(p.Secondary)
	described := isolationObject(&p, new(failoverPolicyType(minAvailable)))
	if p.UnloadScope == "" {
		delete(described, "unload_scope")
	}
	return described
}

func (h *clusterHandlers) listIsolationPolicies(r *request, region policy.Region) (any, error) {
	all := jsonObject{}
	for name, p := range h.Catalog.Isolation.List(region.Name) {
		all[name] = describeIsolation(p)
	}
	return all, nil
}

func (h *clusterHandlers) getIsolationPolicy(r *request, region policy.Region) (any, error) {
	p, ok := h.Catalog.Isolation.List(region.Name)[r.pathValues["policy"]]
	if !ok {
		return nil, errcode.NotFound.Errorf("region %s has no isolation policy %.200q", region.Name, r.pathValues["policy"])
	}
	return describeIsolation(p), nil
}

func (h *clusterHandlers) setIsolationPolicy(r *request, region policy.Region) (any, error) {
	var p policy.IsolationPolicy
	var failoverType failoverPolicyType
	switch err := r.decodeObject(isolationObject(&p, &failoverType)); {
	case err != nil:
		return nil, err
	case cmp.Or(failoverType, minAvailable) != minAvailable:
		return nil, errcode.Invalid.Errorf("the only policy_type is %s, not %.100q", minAvailable, failoverType)
	case r.pathValues["policy"] == "brokers":
		return nil, errcode.Invalid.Errorf("an isolation policy cannot be named brokers, which is the path of a list")
	}
	return nil, h.Catalog.Isolation.Set(r.ctx, region.Name, r.pathValues["policy"], &p)
}

func (h *clusterHandlers) removeIsolationPolicy(r *request, region policy.Region) (any, error) {
	return nil, h.Catalog.Isolation.Set(r.ctx, region.Name, r.pathValues["policy"], nil)
}

type isolatedBroker struct {
	Name       string   `json:"brokerName"`
	Policy     string   `json:"policyName"`
	Primary    bool     `json:"primary"`
	GoPrimary  bool     `json:"isPrimary"` // what Go's admin client reads
	Namespaces []string `json:"namespaceRegex"`
}

func (h *clusterHandlers) describeIsolatedBroker(region, node string) isolatedBroker {
	broker := isolatedBroker{Name: node, Namespaces: []string{}}
	policies := h.Catalog.Isolation.List(region)
	for _, name := range slices.Sorted(maps.Keys(policies)) {
		if primary, secondary := policies[name].Matches(node); primary || secondary {
			broker.Policy = cmp.Or(broker.Policy, name)
			broker.Primary, broker.GoPrimary = broker.Primary || primary, broker.Primary || primary
			broker.Namespaces = append(broker.Namespaces, policies[name].Namespaces...)
		}
	}
	return broker
}

func (h *clusterHandlers) getIsolatedBroker(r *request, region policy.Region) (any, error) {
	return h.describeIsolatedBroker(region.Name, r.pathValues["broker"]), nil
}

func (h *clusterHandlers) listIsolatedBrokers(r *request, region policy.Region) (any, error) {
	if region.Name != h.Node.Region() {
		return nil, errcode.Invalid.Errorf("only region %s knows its brokers: ask there", region.Name)
	}
	brokers := []isolatedBroker{}
	for _, member := range h.Node.Members() {
		if member.Pulsar != "" || member.PulsarTLS != "" {
			brokers = append(brokers, h.describeIsolatedBroker(region.Name, member.Name))
		}
	}
	return brokers, nil
}

// hintHandlers serve the hints for Pulsar's load manager: peer clusters, failure domains, anti-affinity groups and
// resource quotas. Bundles are placed by measured load and isolation policies here, so these are only stored, for the
// tools that set them.
type hintHandlers struct{ *services }

func (h *hintHandlers) routes() []route {
	const (
		domains     = clusterPath + "/failureDomains"
		quotas      = v2 + "/resource-quotas"
		bundleQuota = quotas + "/{tenant}/{namespace}/{bundle}"
	)
	return []route{
		on(get+clusterPath+"/peers", superuser, show(h.findRegion, func(r policy.Region) any { return nonNilSlice(r.PeerClusters) })),
		on(post+clusterPath+"/peers", superuser, with(h.findRegion, h.setPeers)),
		on(get+domains, superuser, h.listDomains),
		on(get+domains+"/{domain}", superuser, with(h.requireRegion, h.getDomain)),
		on(post+domains+"/{domain}", superuser, with(h.requireRegion, h.setDomain)),
		on(del+domains+"/{domain}", superuser, with(h.requireRegion, h.deleteDomain)),
		on(get+quotas, superuser, h.getResourceQuota),
		on(post+quotas, superuser, h.changeResourceQuota),
		on(get+bundleQuota, superuser, h.getResourceQuota),
		on(post+del+bundleQuota, superuser, h.changeResourceQuota, auditedWithSection),
		on(get+v2+"/namespaces/{cluster}/antiAffinity/{group}", anyAdmin, with(h.requireRegion, h.listAntiAffinityGroup)),
	}
}

func (h *hintHandlers) setPeers(r *request, region policy.Region) (any, error) {
	region.PeerClusters = []string{}
	if err := r.decodeIfGiven(&region.PeerClusters, regionsExample); err != nil {
		return nil, err
	}
	for _, peer := range region.PeerClusters {
		if _, known := h.Catalog.Regions.Get(peer); !known || peer == region.Name {
			return nil, errcode.Invalid.Errorf("%.200q cannot be a peer of %s: it must be another region, which exists", peer, region.Name)
		}
	}
	return nil, h.Catalog.Regions.Update(r.ctx, region)
}

type failureDomain struct {
	Brokers []string `json:"brokers"`
}

func (h *hintHandlers) failureDomains(r *request) policy.FieldSet {
	return h.Catalog.Regions.FieldSet(r.pathValues["cluster"], "failureDomain")
}

func (h *hintHandlers) listDomains(r *request) (any, error) { return h.failureDomains(r).Values() }

func (h *hintHandlers) getDomain(r *request, _ policy.Region) (any, error) {
	domains, err := h.failureDomains(r).Values()
	domain, exists := domains[r.pathValues["domain"]]
	if err == nil && !exists {
		err = errcode.NotFound.Errorf("region %s has no failure domain %.200q", r.pathValues["cluster"], r.pathValues["domain"])
	}
	return domain, err
}

func (h *hintHandlers) setDomain(r *request, _ policy.Region) (any, error) {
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

func (h *hintHandlers) deleteDomain(r *request, region policy.Region) (any, error) {
	if _, err := h.getDomain(r, region); err != nil {
		return nil, err
	}
	return nil, h.failureDomains(r).Set(r.ctx, r.pathValues["domain"], nil)
}

const (
	resourceQuotaKind = "resourceQuota"
	defaultQuota      = "default"
)

var pulsarDefaultQuota = json.RawMessage(`{"msgRateIn":40,"msgRateOut":120,"bandwidthIn":100000,"bandwidthOut":300000,"memory":80,"dynamic":true}`)

// resourceQuota returns where the quota is kept that the path names: a bundle's, or this region's default.
func (h *hintHandlers) resourceQuota(r *request) (quotas policy.FieldSet, name string, err error) {
	if _, ofBundle := r.pathValues["bundle"]; !ofBundle {
		return h.Catalog.Regions.FieldSet(h.Node.Region(), resourceQuotaKind), defaultQuota, nil
	}
	scope, err := h.findScope(r)
	if err != nil {
		return quotas, "", err
	}
	return h.Catalog.Namespaces.FieldSet(scope.Namespace, resourceQuotaKind), scope.Bundle.String(), nil
}

func (h *hintHandlers) getResourceQuota(r *request) (any, error) {
	quotas, name, err := h.resourceQuota(r)
	if err != nil {
		return nil, err
	}
	if own, err := quotas.Values(); own[name] != nil || err != nil {
		return own[name], err
	}
	regional, err := h.Catalog.Regions.FieldSet(h.Node.Region(), resourceQuotaKind).Values()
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
	// The Java client also sends whether it thinks the quota valid.
	quota := jsonObject{"dynamic": new(true), "valid": new(bool)}
	for _, key := range []string{"msgRateIn", "msgRateOut", "bandwidthIn", "bandwidthOut", "memory"} {
		quota[key] = new(float64)
	}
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

func (h *hintHandlers) listAntiAffinityGroup(r *request, region policy.Region) (any, error) {
	members, wanted := []string{}, r.query.Get("tenant")
	tenants := slices.DeleteFunc(h.tenantsOf(r), func(tenant string) bool { return wanted != "" && tenant != wanted })
	for _, n := range h.Catalog.Namespaces.Of(tenants) {
		if n.AntiAffinityGroup != nil && *n.AntiAffinityGroup == r.pathValues["group"] && n.ServedIn(region.Name) {
			members = append(members, n.Name.String())
		}
	}
	return members, nil
}
