package admin

import (
	"slices"
	"strings"
)

// Listings that span tenants. A tenant's admin gets what is known to be its own, so what names no tenant
// is left out.

func (a *api) listTenants(r *request) (any, error) { return nonNilSlice(a.tenantsOf(r)), nil }

// belongsToTenant reports whether a name starts with one of the tenants.
func belongsToTenant(tenants []string, name string) bool {
	tenant, _, _ := strings.Cut(name, "/")
	return slices.Contains(tenants, tenant)
}
