package admin

import (
	"slices"
	"strings"
)

// Listings that span tenants. A tenant's admin gets what is known to be its own, so what names no tenant
// is left out.

func (a *api) listTenants(r *request) (any, error) { return list(a.tenantsOf(r)), nil }

// within reports whether a name starts with one of the tenants.
func within(tenants []string, name string) bool {
	tenant, _, _ := strings.Cut(name, "/")
	return slices.Contains(tenants, tenant)
}
