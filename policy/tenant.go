package policy

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	tenantPrefix = "tenant/"
	issuerField  = "issuer"
)

// TenantLimit names one of a tenant's limits.
type TenantLimit string

// The limits, and the units that they are set in.
const (
	StorageQuota TenantLimit = "storageQuota" // bytes
	Bandwidth    TenantLimit = "bandwidth"    // bytes a second
	DefaultTTL   TenantLimit = "messageTTL"   // seconds
)

// Tenant owns namespaces, and says which regions may hold their data.
type Tenant struct {
	Name       string
	Regions    []string
	AdminRoles []string
	Issuer     *auth.Issuer // nil if it has none of its own; only [Catalog.SetIssuer] changes it

	// For each of these, 0 is no limit. CreateTenant and UpdateTenant leave them to [Catalog.SetTenantLimit].
	StorageQuota int64         // bytes, in each region
	Bandwidth    int64         // bytes published a second
	MessageTTL   time.Duration // for namespaces that set none
}

func (t Tenant) fields() fields {
	return fields{"regions": sortedSet(t.Regions), "adminRoles": sortedSet(t.AdminRoles)}
}

// Tenants returns the names of all tenants, sorted.
func (c *Catalog) Tenants() []string { return c.records.Children(record.Record{}, tenantPrefix) }

// Tenant returns the tenant of that name.
func (c *Catalog) Tenant(name string) (Tenant, bool) {
	r, err := c.findTenant(name)
	if err != nil {
		return Tenant{}, false
	}
	return Tenant{
		Name:         name,
		Regions:      record.Value[[]string](r, "regions"),
		AdminRoles:   record.Value[[]string](r, "adminRoles"),
		Issuer:       record.Value[*auth.Issuer](r, issuerField),
		StorageQuota: record.Value[int64](r, string(StorageQuota)),
		Bandwidth:    record.Value[int64](r, string(Bandwidth)),
		MessageTTL:   time.Duration(record.Value[int64](r, string(DefaultTTL))) * time.Second,
	}, true
}

func (c *Catalog) findTenant(name string) (record.Record, error) {
	r, ok := c.records.Find(record.Path{tenantPrefix + name})
	if !ok {
		return r, errNoTenant
	}
	return r, nil
}

func (c *Catalog) checkTenant(t Tenant) error {
	if err := names.Check("tenant", t.Name); err != nil {
		return invalid(err)
	}
	if len(t.Regions) == 0 {
		return refuse(ErrInvalid, "tenant %s must allow at least one region, out of %v", t.Name, c.Regions())
	}
	if err := checkStringList("regions", t.Regions); err != nil {
		return err
	}
	for _, region := range t.Regions {
		if _, err := c.findRegion(region); err != nil {
			return refuse(ErrInvalid, "tenant %s cannot allow region %q, which does not exist: the regions are %v", t.Name, region, c.Regions())
		}
	}
	return checkStringList("admin roles", t.AdminRoles)
}

// CreateTenant adds a tenant.
func (c *Catalog) CreateTenant(ctx context.Context, t Tenant) error {
	return c.write(ctx, func() (record.Record, error) {
		if r, err := c.findTenant(t.Name); err == nil {
			return r, refuse(ErrExists, "tenant %s exists already", t.Name)
		}
		if err := c.checkTenant(t); err != nil {
			return record.Record{}, err
		}
		return c.newRecord(record.Record{}, tenantPrefix+t.Name, t.fields())
	})
}

// UpdateTenant replaces a tenant's regions and roles. It does not drop a region that a namespace names.
func (c *Catalog) UpdateTenant(ctx context.Context, t Tenant) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findTenant(t.Name)
		if err != nil {
			return r, err
		}
		return c.setChangedFields(r, t.fields()), cmp.Or(c.checkTenant(t), c.checkRemovedRegions(t))
	})
}

func (c *Catalog) checkRemovedRegions(t Tenant) error {
	for _, name := range c.Namespaces(t.Name) {
		n, _ := c.Namespace(name)
		for _, region := range slices.Concat(n.Regions, n.Replication) {
			if slices.Contains(n.tenantRegions, region) && !slices.Contains(t.Regions, region) {
				return refuse(ErrInUse, "namespace %s still uses region %s: take that off its replication list and allowed clusters first", name, region)
			}
		}
	}
	return nil
}

// SetTenantLimit sets one of a tenant's limits, or with 0 removes it.
func (c *Catalog) SetTenantLimit(ctx context.Context, tenant string, limit TenantLimit, value int64) error {
	err := cmp.Or(
		require(limit == StorageQuota || limit == Bandwidth || limit == DefaultTTL, "a tenant has no limit %q", limit),
		require(value >= 0, "%s must be 0, for no limit, or more", limit))
	if err == nil && limit == DefaultTTL {
		_, err = durationOf(value, time.Second)
	}
	if err != nil {
		return err
	}
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findTenant(tenant)
		return c.setFields(r, fields{string(limit): value}), err
	})
}

// DeleteTenant removes a tenant that has no namespaces.
func (c *Catalog) DeleteTenant(ctx context.Context, name string) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findTenant(name)
		if err != nil {
			return r, err
		}
		if left := c.Namespaces(name); len(left) > 0 {
			return r, refuse(ErrInUse, "tenant %s still has namespaces, such as %s: delete them first", name, left[0])
		}
		return c.tombstoneFor(r), nil
	})
}
