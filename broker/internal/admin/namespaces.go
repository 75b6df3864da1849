package admin

import (
	"cmp"
	"net/http"

	"github.com/geminga-mq/geminga/policy"
)

func (a *api) findNamespace(r *request) (policy.Namespace, error) {
	name, err := r.namespace()
	if err != nil {
		return policy.Namespace{}, err
	}
	if n, ok := a.Catalog.Namespaces.Get(name); ok {
		return n, nil
	}
	_, err = a.findTenant(r)
	return policy.Namespace{}, cmp.Or(err, statusErrorf(http.StatusNotFound, "Namespace does not exist")) // programs compare this sentence
}

func (a *api) listNamespaces(r *request) (any, error) {
	t, err := a.findTenant(r)
	return fullNames(inRegion(a.Catalog.Namespaces.Names(t.Name), r.query.Get("cluster"))), err
}

func (a *api) getNamespace(r *request) (any, error) {
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	bundles, err := a.describeBundles(r, n.Name)
	return withPolicies(jsonObject{
		"replication_clusters":   nonNilSlice(n.Replication),
		"allowed_clusters":       nonNilSlice(n.Regions),
		"bundles":                bundles,
		"auth_policies":          a.authPolicies(n),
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

func (a *api) createNamespace(r *request) (any, error) {
	name, err := r.namespace()
	if err != nil {
		return nil, err
	}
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
	if _, exists := a.Catalog.Namespaces.Get(name); !exists {
		if err := a.clearPreviousGeneration(r, name); err != nil {
			return nil, err
		}
	}
	return nil, a.Catalog.Namespaces.Create(r.ctx, n)
}
