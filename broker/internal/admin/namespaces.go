package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/jackson"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

type namespaceHandlers struct{ *services }

func (h *namespaceHandlers) routes() []route {
	scope := func(r *request) (ops.Scope, error) { return h.findScope(r, errcode.Invalid) }
	return []route{
		on(get+v2+"/namespaces/{tenant}", tenantAdmin, with(h.findTenant, h.listNamespaces)),
		on(get+ops.NamespacePath, tenantAdmin, with(h.findNamespace, h.getNamespace)),
		on(put+ops.NamespacePath, tenantAdmin, perform((*request).newNamespace, h.ops.Namespaces.Create)),
		on(del+ops.NamespacePath, tenantAdmin, deleting((*request).namespace, h.ops.Deletes.Namespace)),
		on(ops.BundlesRoute, tenantAdmin, with(h.findNamespace, h.getBundles)),
		on(put+ops.NamespacePath+"/unload", superuser, with(scope, h.unload), allowedWhenFull),
		on(put+ops.NamespacePath+"/{bundle}/unload", superuser, with(scope, h.unload), allowedWhenFull),
		on(put+ops.NamespacePath+"/{bundle}/split", superuser, with(scope, h.split)),
	}
}

// listNamespaces keeps to those pinned to the query's cluster, if it has one, or for "global" to the ordinary ones.
func (h *namespaceHandlers) listNamespaces(r *request, t policy.Tenant) (any, error) {
	region := r.query.Get("cluster")
	elsewhere := func(n names.Namespace) bool {
		return region != "" && !strings.EqualFold(cmp.Or(n.Region, "global"), region)
	}
	return listOf(slices.DeleteFunc(h.Catalog.Namespaces.Names(t.Name), elsewhere), names.Namespace.String), nil
}

func (h *namespaceHandlers) getNamespace(r *request, n policy.Namespace) (any, error) {
	bundles, err := h.getBundles(r, n)
	grants := authPolicies{nonNilMap(n.Grants.Roles), nonNilMap(h.Catalog.Permissions.GrantsByTopic(n.Name)), nonNilMap(n.Grants.Subscriptions)}
	return withPolicies(jsonObject{
		"replication_clusters":   nonNilSlice(n.Replication),
		"allowed_clusters":       nonNilSlice(n.Regions),
		"bundles":                bundles,
		"auth_policies":          grants,
		"subscription_auth_mode": authMode(n.Grants.Prefixed),
	}, n), err
}

// newNamespace leaves out the grants on topics: those are made once the namespace exists.
func (r *request) newNamespace() (n policy.Namespace, err error) {
	var bundles bundlesData
	var badBody, uneven error
	n.Name, err = r.namespace()
	n.Policies, badBody = r.decodePolicies(jsonObject{
		"replication_clusters":   &n.Replication,
		"allowed_clusters":       &n.Regions,
		"bundles":                jsonObject{"numBundles": &bundles.Count, "boundaries": &bundles.Boundaries},
		"auth_policies":          jsonObject{"namespace_auth": &n.Grants.Roles, "subscription_auth_roles": &n.Grants.Subscriptions},
		"subscription_auth_mode": (*authMode)(&n.Grants.Prefixed),
	})
	n.Bundles, uneven = bundles.count()
	return n, cmp.Or(err, badBody, uneven)
}

// authPolicies is auth_policies in a namespace's JSON.
type authPolicies struct {
	Roles         map[string][]policy.Action            `json:"namespace_auth"`
	Topics        map[string]map[string][]policy.Action `json:"destination_auth"`
	Subscriptions map[string][]string                   `json:"subscription_auth_roles"`
}

type bundlesData struct {
	Boundaries []string `json:"boundaries"`
	Count      int      `json:"numBundles"`
}

// count accepts boundaries only if they are the ones that their number would give.
func (b bundlesData) count() (int, error) {
	if len(b.Boundaries) == 0 {
		return b.Count, nil
	}
	count := uint64(len(b.Boundaries) - 1)
	for i, given := range b.Boundaries {
		want := uint64(math.MaxUint32)
		if uint64(i) < count {
			want = uint64(i) * ((math.MaxUint32 + 1) / count)
		}
		if count == 0 || !strings.EqualFold(given, boundary(uint32(want))) {
			return 0, errcode.Unsupported.Errorf("uneven bundle boundaries are not implemented: give numBundles alone")
		}
	}
	return int(count), nil
}

func boundary(hash uint32) string { return fmt.Sprintf("0x%08x", hash) }

func (h *namespaceHandlers) getBundles(r *request, n policy.Namespace) (any, error) {
	bundles, err := h.Ownership.Bundles(r.ctx, n.Name.String())
	data := bundlesData{Count: len(bundles), Boundaries: []string{boundary(0)}}
	for _, bundle := range bundles {
		data.Boundaries = append(data.Boundaries, boundary(bundle.High))
	}
	return data, err
}

func (h *namespaceHandlers) unload(r *request, scope ops.Scope) (any, error) {
	if r.query.Get("destinationBroker") != "" {
		return nil, errcode.Unsupported.Errorf("destinationBroker is not implemented")
	}
	return nil, h.ops.Namespaces.Unload(r.ctx, r.caller, scope)
}

// split has both halves placed afresh, whatever the query's unload says.
func (h *namespaceHandlers) split(r *request, scope ops.Scope) (any, error) {
	var at []int64
	if err := r.decode(&at, "[]"); err != nil && !r.hasNoBody() {
		return nil, err
	}
	if algorithm := r.query.Get("splitAlgorithmName"); len(at) > 0 || (algorithm != "" && algorithm != "range_equally_divide") {
		return nil, errcode.Unsupported.Errorf("a bundle is split only in the middle, by range_equally_divide")
	}
	return nil, h.ops.Namespaces.Split(r.ctx, r.caller, scope.Namespace, *scope.Bundle)
}

// namespacePolicyHandlers serve a namespace's policies, and its lists of regions.
type namespacePolicyHandlers struct{ *services }

func (h *namespacePolicyHandlers) level() policyLevel {
	return policyLevel{level: policy.NamespaceLevel, path: ops.NamespacePath, read: h.read, write: h.write, moveClients: h.changeAutoFailover}
}

func (h *namespacePolicyHandlers) routes() []route {
	return append(h.level().routes(),
		on(get+ops.NamespacePath+"/replication", tenantAdmin, show(h.findNamespace, func(n policy.Namespace) any { return nonNilSlice(n.Replication) })),
		on(post+ops.NamespacePath+"/replication", tenantAdmin, h.setRegionList(h.Catalog.Namespaces.SetReplication)),
		on(get+ops.NamespacePath+"/allowedClusters", tenantAdmin, h.getAllowedClusters),
		on(post+ops.NamespacePath+"/allowedClusters", tenantAdmin, h.setRegionList(h.Catalog.Namespaces.SetRegions)),
		on(get+ops.NamespacePath+"/property/{key}", tenantAdmin, h.getProperty),
		on(put+ops.NamespacePath+"/property/{key}/{value}", tenantAdmin, h.setProperty),
		on(del+ops.NamespacePath+"/property/{key}", tenantAdmin, h.removeProperty),
	)
}

func (h *namespacePolicyHandlers) read(r *request) (policy.Policies, error) {
	n, err := h.findNamespace(r)
	if r.boolQuery("applied") {
		return n.Or(h.Catalog.Defaults.Inherited(n.Name)), err
	}
	return n.Policies, err
}

func (h *namespacePolicyHandlers) write(r *request, change policy.Values) error {
	name, err := r.namespace()
	if err != nil {
		return err
	}
	return h.Catalog.Namespaces.SetPolicies(r.ctx, name, change)
}

func (h *namespacePolicyHandlers) getAllowedClusters(r *request) (any, error) {
	n, err := h.findNamespace(r)
	if len(n.Regions) == 0 {
		return nonNilSlice(n.Replication), err
	}
	return n.Regions, err
}

func (h *namespacePolicyHandlers) setRegionList(set func(context.Context, names.Namespace, []string) error) handler {
	return with((*request).namespace, func(r *request, name names.Namespace) (any, error) {
		r.query.Needless("compareTopicPartitions") // all regions share each topic's count
		var regions []string
		err := r.decode(&regions, regionsExample)
		if n, _ := h.Catalog.Namespaces.Get(name); err == nil && n.AutoFailover != nil {
			err = h.refuseVersion1Regions(regions)
		}
		if err != nil {
			return nil, err
		}
		return nil, set(r.ctx, name, regions)
	})
}

func (h *namespacePolicyHandlers) getProperty(r *request) (any, error) {
	n, err := h.findNamespace(r)
	if value, set := n.Properties[r.pathValues["key"]]; set {
		return plainText(value), err
	}
	return nil, err
}

func (h *namespacePolicyHandlers) setProperty(r *request) (any, error) {
	return nil, h.write(r, policy.Policies{Properties: map[string]string{r.pathValues["key"]: r.pathValues["value"]}}.Values())
}

// removeProperty answers with the value that it had.
func (h *namespacePolicyHandlers) removeProperty(r *request) (any, error) {
	former, err := h.getProperty(r)
	if err != nil {
		return nil, err
	}
	return former, h.write(r, policy.Values{policy.PropertyPrefix + r.pathValues["key"]: nil})
}

var namespaceSpecs = policy.Specs(policy.NamespaceLevel)

// withPolicies adds a namespace's policies to the object that describes it.
func withPolicies(whole jsonObject, n policy.Namespace) jsonObject {
	values := n.Values()
	whole["backlog_quota_map"] = quotasOf(values)
	whole["properties"] = nonNilMap(n.Properties)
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
			return p, errcode.Malformed.Errorf("backlog_quota_map: %v", err)
		}
		values[spec.Name] = quota
	}
	for i, spec := range namespaceSpecs {
		switch {
		case given[i] == nil, spec.Unset != nil && isEmptyOrOneOf(given[i], spec.Unset):
		case spec.ByRegion:
			rate, err := commonRate(spec.ObjectKey, given[i])
			if err != nil {
				return p, err
			}
			values[spec.Name] = rate
		default:
			values[spec.Name] = given[i]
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
		return nil, errcode.Unsupported.Errorf("%s differs between regions: a namespace has one rate, and a topic can have its own in each", key)
	}
	return json.Marshal(rates[0])
}

// changeAutoFailover answers 204 once every region acts on the change, and otherwise 202 with those that will later.
func (h *namespacePolicyHandlers) changeAutoFailover(r *request, spec policy.Spec) (any, error) {
	n, err := h.findNamespace(r)
	if err == nil && r.Method == http.MethodPost {
		err = cmp.Or(h.checkAutoFailoverVersions(n), h.checkNewHome(r, n))
	}
	if err == nil {
		err = h.level().change(r, spec)
	}
	if err != nil {
		return nil, err
	}
	return pendingRegions(h.Failover.AwaitRegions(r.ctx, n), nil)
}

// checkNewHome refuses a policy that would move the namespace to a region which is out of reach, and so leave it unserved.
func (h *namespacePolicyHandlers) checkNewHome(r *request, n policy.Namespace) error {
	var p policy.AutoFailover
	_, _ = jackson.Unmarshal(r.body, &p) // the change itself says what is wrong with a body
	term := h.Catalog.Failovers.Get(n.Name).Term
	if len(p.Regions) == 0 || term.Home == "" || term.KeepsHomeUnder(p.Regions) {
		return nil
	}
	if home := p.Regions[0]; home != h.Node.Region() && slices.Contains(h.Catalog.Regions.Voters(), home) && !h.Links.Up(home) {
		return errcode.Invalid.Errorf("this policy would move namespace %s from %s to %s, and the link to that is down: put a region that answers first", n.Name, term.Home, home)
	}
	return nil
}

// checkAutoFailoverVersions refuses the policy while a region could ignore it, and serve the namespace beside its home.
func (h *namespacePolicyHandlers) checkAutoFailoverVersions(n policy.Namespace) error {
	if err := version.Require(h.Node.RegionVersion(), version.V2, "policy autoFailover"); err != nil {
		return errcode.Invalid.Wrap(err)
	}
	// A policy that is set can be changed while a region is away: that is when it needs changing.
	for _, link := range h.Links.Status() {
		if !link.Up && n.AutoFailover == nil && !h.Catalog.Regions.Retired(link.Region) {
			return errcode.Invalid.Errorf("policy autoFailover needs version %d in every region, and %s cannot be asked for its own, since the link to it is down: "+
				"mend the link, or retire the region", version.V2, link.Region)
		}
	}
	return h.refuseVersion1Regions(h.Catalog.Regions.Voters())
}

func (h *namespacePolicyHandlers) refuseVersion1Regions(regions []string) error {
	for _, link := range h.Links.Status() {
		if link.Up && link.Version < version.V2 && slices.Contains(regions, link.Region) {
			return errcode.Invalid.Errorf("policy autoFailover needs version %d in every region, and %s has version %d: there, %v", version.V2, link.Region, link.Version, version.ErrNotFinalized)
		}
	}
	return nil
}
