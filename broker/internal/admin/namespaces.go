package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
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
	return []route{
		on(get+v2+"/namespaces/{tenant}", tenantAdmin, with(h.findTenant, h.listNamespaces)),
		on(get+ops.NamespacePath, tenantAdmin, with(h.findNamespace, h.getNamespace)),
		on(put+ops.NamespacePath, tenantAdmin, with((*request).newNamespace, h.create)),
		on(del+ops.NamespacePath, tenantAdmin, deleting((*request).namespace, h.ops.Deletes.Namespace)),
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
	bundles, err := (&bundleHandlers{h.services}).getBundles(r, n)
	grants := authPolicies{nonNilMap(n.Grants.Roles), nonNilMap(h.Catalog.Permissions.GrantsByTopic(n.Name)), nonNilMap(n.Grants.Subscriptions)}
	return withPolicies(jsonObject{
		"replication_clusters":   nonNilSlice(n.Replication),
		"allowed_clusters":       nonNilSlice(n.Regions),
		"bundles":                bundles,
		"auth_policies":          grants,
		"subscription_auth_mode": authMode(n.Grants.Prefixed),
		"deleted":                false, "migrated": false, "latency_stats_sample_rate": jsonObject{},
	}, n), err
}

func (r *request) newNamespace() (n ops.NewNamespace, err error) {
	var bundles bundlesData
	var topicGrants map[string]map[string][]policy.Action
	var badBody, badBundles error
	n.Name, err = r.namespace()
	n.Policies, badBody = r.decodePolicies(jsonObject{
		"replication_clusters":   &n.Replication,
		"allowed_clusters":       &n.Regions,
		"bundles":                &bundles,
		"auth_policies":          jsonObject{"namespace_auth": &n.Grants.Roles, "destination_auth": &topicGrants, "subscription_auth_roles": &n.Grants.Subscriptions},
		"subscription_auth_mode": (*authMode)(&n.Grants.Prefixed),
	})
	n.Bundles, n.Cuts, badBundles = bundles.parse()
	for _, name := range slices.Sorted(maps.Keys(topicGrants)) {
		// The object may have been read from another namespace. And a partition has the permissions of its topic.
		topic, err := names.ParseTopic(name)
		if _, index := topic.Partition(); err != nil || topic.Namespace != n.Name || index >= 0 {
			r.query.Ignore("the grants on " + name + ", which is a partition or no topic of this namespace")
			continue
		}
		for role, actions := range topicGrants[name] {
			n.TopicGrants = append(n.TopicGrants, policy.TopicGrant{Topic: topic, Role: role, Actions: actions})
		}
	}
	return n, cmp.Or(err, badBody, badBundles)
}

func (h *namespaceHandlers) create(r *request, n ops.NewNamespace) (any, error) {
	if n.ResourceGroup != nil && !r.caller.Superuser {
		return nil, errcode.Forbidden.Errorf("only a superuser may set resource_group_name")
	}
	return nil, h.ops.Namespaces.Create(r.ctx, r.caller, n)
}

// authPolicies is auth_policies in a namespace's JSON.
type authPolicies struct {
	Roles         map[string][]policy.Action            `json:"namespace_auth"`
	Topics        map[string]map[string][]policy.Action `json:"destination_auth"`
	Subscriptions map[string][]string                   `json:"subscription_auth_roles"`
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
		on(post+ops.NamespacePath+"/resourcegroup/{group}", superuser, h.joinResourceGroup),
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
	n, err := h.findNamespace(r)
	if err != nil {
		return err
	}
	if group := change.Policies().ResourceGroup; group != nil {
		if _, exists := h.Catalog.Groups.Get(*group); !exists {
			return errcode.Invalid.Errorf("region %s has no resource group %.200q: create it first", h.Node.Region(), *group)
		}
	}
	return h.Catalog.Namespaces.SetPolicies(r.ctx, n.Name, change)
}

func (h *namespacePolicyHandlers) joinResourceGroup(r *request) (any, error) {
	return nil, h.write(r, policy.Policies{ResourceGroup: new(r.pathValues["group"])}.Values())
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

// Pulsar has a namespace's dispatch rate under two keys, and reads the older one if the other is empty.
const dispatchRateKey, olderDispatchRateKey = "topicDispatchRate", "clusterDispatchRate"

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
	whole[olderDispatchRateKey] = whole[dispatchRateKey]
	return whole
}

// decodePolicies reads the object that describes a namespace. The argument lists the object's keys that are not
// policies.
func (r *request) decodePolicies(known jsonObject) (policy.Policies, error) {
	var quotas policy.Values
	var p policy.Policies
	var olderDispatchRate json.RawMessage
	known[olderDispatchRateKey] = &olderDispatchRate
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
		if spec.ObjectKey == dispatchRateKey && (given[i] == nil || isEmptyOrOneOf(given[i], nil)) {
			given[i] = olderDispatchRate
		}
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
