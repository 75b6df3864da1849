package admin

import (
	"net/http"

	"github.com/geminga-mq/geminga/policy"
)

func tenantObject(t *policy.Tenant) jsonObject {
	return jsonObject{"allowedClusters": &t.Regions, "adminRoles": &t.AdminRoles}
}

func (r *request) tenant() (t policy.Tenant, err error) {
	t.Name, err = r.name("tenant", "tenant")
	if err != nil {
		return t, err
	}
	err = r.decodeObject(tenantObject(&t))
	return t, err
}

func (a *api) findTenant(r *request) (policy.Tenant, error) {
	name, err := r.name("tenant", "tenant")
	if err != nil {
		return policy.Tenant{}, err
	}
	t, ok := a.Catalog.Tenants.Get(name)
	if !ok {
		return t, statusErrorf(http.StatusNotFound, "Tenant does not exist") // programs compare this sentence
	}
	return t, nil
}

func (a *api) getTenant(r *request) (any, error) {
	t, err := a.findTenant(r)
	t.Regions, t.AdminRoles = nonNilSlice(t.Regions), nonNilSlice(t.AdminRoles)
	return tenantObject(&t), err
}

func (a *api) createTenant(r *request) (any, error) {
	t, err := r.tenant()
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Tenants.Create(r.ctx, t)
}

func (a *api) updateTenant(r *request) (any, error) {
	t, err := r.tenant()
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Tenants.Update(r.ctx, t)
}

func (a *api) deleteTenant(r *request) (any, error) {
	t, err := a.findTenant(r)
	if err != nil {
		return nil, err
	}
	if r.boolQuery("force") {
		for _, namespace := range a.Catalog.Namespaces.Names(t.Name) {
			if err := ignoreStatus(http.StatusNotFound, a.purgeNamespace(r, namespace)); err != nil {
				return nil, err
			}
		}
	}
	if err := a.Catalog.Tenants.Delete(r.ctx, t.Name); err != nil {
		return nil, err
	}
	return a.awaitDeleteReplicated(r, t.Regions)
}
