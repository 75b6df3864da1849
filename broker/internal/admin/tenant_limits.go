package admin

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/policy"
)

// Pulsar has no limits for a tenant, so these routes are our own. Each takes a bare number.
const tenantLimitPath = "/geminga/v1/tenants/{tenant}/"

var tenantLimitRoutes = slices.Concat(
	limitRoutes(policy.StorageQuota, "10737418240", func(t policy.Tenant) int64 { return t.StorageQuota }),
	limitRoutes(policy.Bandwidth, "1048576", func(t policy.Tenant) int64 { return t.Bandwidth }),
	limitRoutes(policy.DefaultTTL, "86400", func(t policy.Tenant) int64 { return int64(t.MessageTTL / time.Second) }),
)

func limitRoutes(limit policy.TenantLimit, example string, of func(policy.Tenant) int64) []route {
	read := func(a *api, r *request) (any, error) {
		t, err := a.findTenant(r)
		if of(t) == 0 {
			return nil, err
		}
		return of(t), err
	}
	change := func(a *api, r *request) (any, error) {
		tenant, err := r.name("tenant", "tenant")
		var value int64
		if err == nil && r.Method != del {
			err = r.decode(&value, example)
		}
		if err != nil {
			return nil, err
		}
		return nil, a.Catalog.Tenants.SetLimit(r.ctx, tenant, limit, value)
	}
	path := tenantLimitPath + string(limit)
	return []route{{get, path, tenantAdmin, read}, {post, path, superuser, change}, {del, path, superuser, change}}
}
