package admin

import (
	"fmt"
	"math"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// namespaceHandlers serve namespaces as a whole, and their bundles.
type namespaceHandlers struct {
	find       finder
	catalog    *policy.Catalog
	ownership  *cluster.Ownership
	namespaces *ops.Namespaces
	deletes    *ops.Deletes
}

func (h *namespaceHandlers) routes() []route {
	scope := func(r *request) (ops.Scope, error) { return h.find.scope(r, errcode.Invalid) }
	return []route{
		on(get+v2+"/namespaces/{tenant}", tenantAdmin, with(h.find.tenant, h.listNamespaces)),
		on(get+ops.NamespacePath, tenantAdmin, with(h.find.namespace, h.getNamespace)),
		on(put+ops.NamespacePath, tenantAdmin, with((*request).namespace, h.createNamespace)),
		on(del+ops.NamespacePath, tenantAdmin, with((*request).namespace, h.deleteNamespace)),
		on(ops.BundlesRoute, tenantAdmin, with(h.find.namespace, h.getBundles)),
		on(put+ops.NamespacePath+"/unload", superuser, with(scope, h.unload), allowedWhenFull),
		on(put+ops.NamespacePath+"/{bundle}/unload", superuser, with(scope, h.unload), allowedWhenFull),
		on(put+ops.NamespacePath+"/{bundle}/split", superuser, with(scope, h.split)),
	}
}

func (h *namespaceHandlers) listNamespaces(r *request, t policy.Tenant) (any, error) {
	full := []string{}
	for _, name := range inRegion(h.catalog.Namespaces.Names(t.Name), r.query.Get("cluster")) {
		full = append(full, name.String())
	}
	return full, nil
}

func (h *namespaceHandlers) getNamespace(r *request, n policy.Namespace) (any, error) {
	bundles, err := h.describeBundles(r, n.Name)
	return withPolicies(jsonObject{
		"replication_clusters":   nonNilSlice(n.Replication),
		"allowed_clusters":       nonNilSlice(n.Regions),
		"bundles":                bundles,
		"auth_policies":          h.authPolicies(n),
		"subscription_auth_mode": authMode(n.Grants.Prefixed),
	}, n), err
}

func namespaceObject(n *policy.Namespace, bundles *bundlesData) jsonObject {
	return jsonObject{
		"replication_clusters":   &n.Replication,
		"allowed_clusters":       &n.Regions,
		"bundles":                jsonObject{"numBundles": &bundles.Count, "boundaries": &bundles.Boundaries},
		"auth_policies":          authObject(&n.Grants),
		"subscription_auth_mode": (*authMode)(&n.Grants.Prefixed),
	}
}

func (h *namespaceHandlers) createNamespace(r *request, name names.Namespace) (_ any, err error) {
	n := policy.Namespace{Name: name}
	var bundles bundlesData
	n.Policies, err = r.decodePolicies(namespaceObject(&n, &bundles))
	if err != nil {
		return nil, err
	}
	n.Bundles, err = bundles.count()
	if err != nil {
		return nil, err
	}
	return nil, h.namespaces.Create(r.ctx, r.caller, n)
}

func (h *namespaceHandlers) deleteNamespace(r *request, name names.Namespace) (any, error) {
	return pendingRegions(h.deletes.Namespace(r.ctx, r.caller, name, r.boolQuery("force")))
}

// authPolicies is auth_policies in a namespace's JSON.
type authPolicies struct {
	Roles         map[string][]policy.Action            `json:"namespace_auth"`
	Topics        map[string]map[string][]policy.Action `json:"destination_auth"`
	Subscriptions map[string][]string                   `json:"subscription_auth_roles"`
}

func (h *namespaceHandlers) authPolicies(n policy.Namespace) authPolicies {
	return authPolicies{nonNilMap(n.Grants.Roles), nonNilMap(h.catalog.Permissions.GrantsByTopic(n.Name)), nonNilMap(n.Grants.Subscriptions)}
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
	return h.describeBundles(r, n.Name)
}

func (h *namespaceHandlers) describeBundles(r *request, name names.Namespace) (bundlesData, error) {
	bundles, err := h.ownership.Bundles(r.ctx, name.String())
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
	return nil, h.namespaces.Unload(r.ctx, r.caller, scope)
}

// split has both halves placed afresh, whatever the query's unload says.
func (h *namespaceHandlers) split(r *request, scope ops.Scope) (any, error) {
	var at []int64
	if !r.hasNoBody() {
		if err := r.decode(&at, "[]"); err != nil {
			return nil, err
		}
	}
	if algorithm := r.query.Get("splitAlgorithmName"); len(at) > 0 || (algorithm != "" && algorithm != "range_equally_divide") {
		return nil, errcode.Unsupported.Errorf("a bundle is split only in the middle, by range_equally_divide")
	}
	return nil, h.namespaces.Split(r.ctx, r.caller, scope.Namespace, *scope.Bundle)
}
