package admin

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

// tenantHandlers serve tenants, their limits and the issuers of their tokens.
type tenantHandlers struct{ *services }

func (h *tenantHandlers) routes() []route {
	const path, issuer = v2 + "/tenants/{tenant}", gemingaV1 + "/tenants/{tenant}/issuer"
	return slices.Concat(
		[]route{
			on(get+v2+"/tenants", anyAdmin, h.listTenants),
			on(get+path, tenantAdmin, with(h.findTenant, h.getTenant)),
			on(put+path, superuser, store((*request).tenant, h.Catalog.Tenants.Create)),
			on(post+path, superuser, store((*request).tenant, h.Catalog.Tenants.Update)),
			on(del+path, superuser, deleting(h.findTenant, h.ops.Deletes.Tenant)),
			on(get+issuer, tenantAdmin, with(h.findTenant, h.getIssuer)),
			on(put+issuer, tenantAdmin, with(h.findTenant, h.setIssuer), secretBody, allowedWhenFull),
			on(del+issuer, tenantAdmin, with(h.findTenant, h.removeIssuer), secretBody),
		},
		h.limitRoutes(policy.StorageQuota, "10737418240", func(t policy.Tenant) int64 { return t.StorageQuota }),
		h.limitRoutes(policy.Bandwidth, "1048576", func(t policy.Tenant) int64 { return t.Bandwidth }),
		h.limitRoutes(policy.DefaultTTL, "86400", func(t policy.Tenant) int64 { return int64(t.MessageTTL / time.Second) }),
	)
}

func tenantObject(t *policy.Tenant) jsonObject {
	return jsonObject{"allowedClusters": &t.Regions, "adminRoles": &t.AdminRoles}
}

func (r *request) tenant() (t policy.Tenant, err error) {
	t.Name, err = r.name("tenant", "tenant")
	badBody := r.decodeObject(tenantObject(&t))
	return t, cmp.Or(err, badBody)
}

func (h *tenantHandlers) listTenants(r *request) (any, error) {
	return nonNilSlice(h.tenantsOf(r)), nil
}

func (h *tenantHandlers) getTenant(r *request, t policy.Tenant) (any, error) {
	t.Regions, t.AdminRoles = nonNilSlice(t.Regions), nonNilSlice(t.AdminRoles)
	return tenantObject(&t), nil
}

func (h *tenantHandlers) getIssuer(r *request, t policy.Tenant) (any, error) {
	if t.Issuer == nil {
		return nil, nil
	}
	return t.Issuer, nil
}

func (h *tenantHandlers) setIssuer(r *request, t policy.Tenant) (any, error) {
	if r.hasNoBody() {
		return nil, errcode.Invalid.Errorf(`this request needs a body, such as {"issuer": "https://login.example", "publicKey": "-----BEGIN PUBLIC KEY..."}`)
	}
	var issuer auth.Issuer
	if err := r.decodeObject(jsonObject{
		"issuer": &issuer.Name, "audience": &issuer.Audience, "roleClaim": &issuer.RoleClaim,
		"publicKey": &issuer.PublicKey, "jwks": &issuer.JWKS, "jwksUrl": &issuer.JWKSURL,
	}); err != nil {
		return nil, err
	}
	if string(issuer.JWKS) == "null" {
		issuer.JWKS = nil
	}
	// Every broker would send requests there, from inside the operator's network.
	if issuer.JWKSURL != "" && !r.caller.Superuser && (t.Issuer == nil || t.Issuer.JWKSURL != issuer.JWKSURL) {
		return nil, errcode.Forbidden.Errorf("only a superuser may set jwksUrl: give the keys themselves, as publicKey or jwks")
	}
	return nil, h.Catalog.Tenants.SetIssuer(r.ctx, t.Name, &issuer)
}

func (h *tenantHandlers) removeIssuer(r *request, t policy.Tenant) (any, error) {
	return nil, h.Catalog.Tenants.SetIssuer(r.ctx, t.Name, nil)
}

// limitRoutes are our own, since Pulsar has no limits for a tenant. Each takes a bare number.
func (h *tenantHandlers) limitRoutes(limit policy.TenantLimit, example string, of func(policy.Tenant) int64) []route {
	read := func(r *request) (any, error) {
		t, err := h.findTenant(r)
		if of(t) == 0 {
			return nil, err
		}
		return of(t), err
	}
	change := func(r *request) (any, error) {
		tenant, err := r.name("tenant", "tenant")
		var value int64
		if err == nil && r.Method != http.MethodDelete {
			err = r.decode(&value, example)
		}
		if err != nil {
			return nil, err
		}
		return nil, h.Catalog.Tenants.SetLimit(r.ctx, tenant, limit, value)
	}
	path := gemingaV1 + "/tenants/{tenant}/" + string(limit)
	return []route{on(get+path, tenantAdmin, read), on(post+del+path, superuser, change, allowedWhenFull)}
}
