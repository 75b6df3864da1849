package policy

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const issuerField = "issuer"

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
	Issuer     *auth.Issuer // nil if it has none of its own; only [Tenants.SetIssuer] changes it

	// For each of these, 0 is no limit. Create and Update leave them to [Tenants.SetLimit].
	StorageQuota int64         // bytes, in each region
	Bandwidth    int64         // bytes published a second
	MessageTTL   time.Duration // for namespaces that set none
}

func (t Tenant) fields() fields {
	return fields{"regions": sortedSet(t.Regions), "adminRoles": sortedSet(t.AdminRoles)}
}

// Tenants keeps the tenants. Within a region, a tenant allows only regions that exist, and all that its namespaces use.
type Tenants struct {
	store      *store
	regions    *Regions
	namespaces *Namespaces
}

// Names returns the names of all tenants, sorted.
func (ts *Tenants) Names() []string { return ts.store.Children(nil, tenantPrefix) }

func (ts *Tenants) Get(name string) (Tenant, bool) {
	r, exists := ts.store.Find(tenantPath(name))
	if !exists {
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

func (ts *Tenants) check(t Tenant) error {
	known := ts.regions.Names()
	err := cmp.Or(checkName("tenant", t.Name), checkStringList("regions", t.Regions),
		require(len(t.Regions) > 0, "tenant %s must allow at least one region, out of %v", t.Name, known))
	if i := slices.IndexFunc(t.Regions, func(region string) bool { return !slices.Contains(known, region) }); err == nil && i >= 0 {
		return errcode.Invalid.Errorf("tenant %s cannot allow region %q, which does not exist: the regions are %v", t.Name, t.Regions[i], known)
	}
	return cmp.Or(err, checkStringList("admin roles", t.AdminRoles))
}

func (ts *Tenants) Create(ctx context.Context, t Tenant) error {
	return ts.store.create(ctx, tenantPath(t.Name), t.fields(), func() error { return ts.check(t) })
}

// Update replaces a tenant's regions and roles. It does not drop a region that a namespace names.
func (ts *Tenants) Update(ctx context.Context, t Tenant) error {
	return ts.store.update(ctx, tenantPath(t.Name), func(r record.Record) (record.Record, error) {
		return ts.store.setChangedFields(r, t.fields()), cmp.Or(ts.check(t), ts.checkRemovedRegions(t))
	})
}

func (ts *Tenants) checkRemovedRegions(t Tenant) error {
	for _, name := range ts.namespaces.Names(t.Name) {
		n := ts.store.regionsOf(name)
		for _, region := range slices.Concat(n.Regions, n.Replication) {
			if slices.Contains(n.tenantRegions, region) && !slices.Contains(t.Regions, region) {
				return errcode.Conflict.Errorf("namespace %s still uses region %s: take that off its replication list and allowed clusters first", name, region)
			}
		}
	}
	return nil
}

// SetLimit sets one of a tenant's limits, or with 0 removes it.
func (ts *Tenants) SetLimit(ctx context.Context, tenant string, limit TenantLimit, value int64) error {
	err := cmp.Or(
		require(limit == StorageQuota || limit == Bandwidth || limit == DefaultTTL, "a tenant has no limit %q", limit),
		require(value >= 0, "%s must be 0, for no limit, or more", limit))
	if err == nil && limit == DefaultTTL {
		_, err = durationOf(value, time.Second)
	}
	if err != nil {
		return err
	}
	return ts.store.update(ctx, tenantPath(tenant), func(r record.Record) (record.Record, error) {
		return ts.store.setFields(r, fields{string(limit): value}), nil
	})
}

// Delete removes a tenant that has no namespaces.
func (ts *Tenants) Delete(ctx context.Context, name string) error {
	return ts.store.update(ctx, tenantPath(name), func(r record.Record) (record.Record, error) {
		if left := ts.namespaces.Names(name); len(left) > 0 {
			return r, errcode.Conflict.Errorf("tenant %s still has namespaces, such as %s: delete them first", name, left[0])
		}
		return ts.store.tombstoneFor(r), nil
	})
}

// bundleCost is about what a node spends on knowing who owns a bundle, and on owning it, in bytes.
const bundleCost = 1 << 10

// ChargeMemoryTo charges each tenant for its records, now and as they change.
func (ts *Tenants) ChargeMemoryTo(share *memory.Share) {
	ts.store.Observe(func(root string, r record.Record, sign int64) {
		tenant, owned := strings.CutPrefix(root, tenantPrefix)
		if !owned {
			return
		}
		bytes := r.Footprint()
		if r.Live && strings.HasPrefix(r.Key, namespacePrefix) {
			bytes += bundleCost * int64(record.Value[int](r, "bundles"))
		}
		share.Add(tenant, sign*bytes)
	})
}

// SetIssuer gives a tenant its own token issuer, or with nil removes it.
func (ts *Tenants) SetIssuer(ctx context.Context, tenant string, issuer *auth.Issuer) error {
	if issuer != nil {
		if err := issuer.Check(); err != nil {
			return errcode.Invalid.Wrap(err)
		}
	}
	return ts.store.update(ctx, tenantPath(tenant), func(r record.Record) (record.Record, error) {
		return ts.store.setFields(r, fields{issuerField: issuer}), nil
	})
}

// Issuers indexes the tenants' token issuers by name, which spares each token, good or bad, a walk through the catalog.
type Issuers struct {
	store   *store
	tenants *Tenants

	mu       sync.Mutex
	sequence uint64
	byName   map[string]map[string]auth.Issuer // never changed in place
}

// IssuersNamed returns the issuers of that name, by tenant.
func (x *Issuers) IssuersNamed(name string) map[string]auth.Issuer {
	x.mu.Lock()
	defer x.mu.Unlock()
	if sequence := x.store.Sequence(); sequence != x.sequence {
		x.sequence, x.byName = sequence, nil
		for _, tenant := range x.tenants.Names() {
			r, _ := x.store.find(tenantPath(tenant))
			if issuer := record.Value[*auth.Issuer](r, issuerField); issuer != nil {
				x.byName = record.WithEntry(x.byName, issuer.Name, record.WithEntry(x.byName[issuer.Name], tenant, *issuer))
			}
		}
	}
	return x.byName[name]
}
