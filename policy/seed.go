package policy

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Seeds are stamped before any time that a clock reads, and belong to the first generation. So
// wherever they meet an admin's change or delete, they lose.
const seedMillis = 0

// Seed is what a node's configuration enters into the catalog.
type Seed struct {
	Regions    []Region    // this region is added if it is not listed; credentials in geo addresses are left out
	Tenants    []Tenant    // one with no regions allows them all
	Namespaces []Namespace // one with no regions is served in all of its tenant's, and not replicated
}

// Seed makes whatever the catalog has never held. Every region may seed alone, and they still converge;
// a seed never overrides or revives what an admin changed or deleted. The one thing that it updates is
// this region's own addresses, until an admin sets them.
func (c *Catalog) Seed(ctx context.Context, seed Seed) error {
	if err := c.Refresh(ctx); err != nil {
		return err
	}
	if err := c.seedRegions(ctx, seed.Regions); err != nil {
		return err
	}
	if err := c.seedTenants(ctx, seed.Tenants); err != nil {
		return err
	}
	return c.seedNamespaces(ctx, seed.Namespaces)
}

func (c *Catalog) seedRegions(ctx context.Context, regions []Region) error {
	records := []record.Record{seedRecord(regionPath(c.store.region), nil)}
	for _, region := range regions {
		region.Geo = slices.Clone(region.Geo)
		for i, address := range region.Geo {
			region.Geo[i] = geoaddr.Public(address)
		}
		if err := region.check(); err != nil {
			return fmt.Errorf("configured region: %w", err)
		}
		r := seedRecord(regionPath(region.Name), region.fields())
		if region.Name == c.store.region {
			r = c.restampAboveSeeds(r)
		}
		records = append(records, r)
	}
	return c.store.Add(ctx, records)
}

// restampAboveSeeds stamps r above the other regions' seeds for the same record, because a region knows its own
// addresses best.
func (c *Catalog) restampAboveSeeds(r record.Record) record.Record {
	held, _ := c.store.Get(r.Key)
	for name, f := range r.Fields {
		former := held.Fields[name]
		if former.Stamp.Counter == 0 || !bytes.Equal(former.Value, f.Value) {
			r = r.With(name, f.Value, hlc.Stamp{Millis: seedMillis, Counter: former.Stamp.Counter + 1})
		}
	}
	return r
}

func (c *Catalog) seedTenants(ctx context.Context, tenants []Tenant) error {
	var records []record.Record
	for _, t := range tenants {
		if _, held := c.store.Get(tenantPrefix + t.Name); held {
			continue
		}
		if len(t.Regions) == 0 {
			t.Regions = c.Regions.Names()
		}
		if err := c.Tenants.check(t); err != nil {
			return fmt.Errorf("configured tenant: %w", err)
		}
		records = append(records, seedRecord(tenantPath(t.Name), t.fields()))
	}
	return c.store.Add(ctx, records)
}

func (c *Catalog) seedNamespaces(ctx context.Context, namespaces []Namespace) error {
	var records []record.Record
	for _, n := range namespaces {
		if _, held := c.store.Get(namespacePrefix + n.Name.String()); held {
			continue
		}
		// The tenant may be yet to arrive from another region, or an admin may have narrowed or deleted
		// it. None of that should stop a node from starting; reads keep within the tenant's regions.
		tenant, _ := c.Tenants.Get(n.Name.Tenant)
		if len(n.Regions) == 0 && len(n.Replication) == 0 {
			n.Regions = tenant.Regions
			if n.Name.Region != "" {
				n.Regions = []string{n.Name.Region}
			} else if len(n.Regions) == 0 {
				n.Regions = c.Regions.Names()
			}
		}
		if err := n.check(); err != nil {
			return fmt.Errorf("configured namespace: %w", err)
		}
		n.tenantRegions = slices.Concat(n.Regions, n.Replication)
		if err := n.checkRegions(nil); err != nil {
			return fmt.Errorf("configured namespace: %w", err)
		}
		records = append(records, seedRecord(namespacePath(n.Name), n.fields()))
	}
	return c.store.Add(ctx, records)
}

func seedRecord(path record.Path, values fields) record.Record {
	r := record.Record{Key: path[len(path)-1], Generation: make([]uint64, len(path)), Live: true}
	for name, value := range values {
		if with := r.With(name, value, hlc.Stamp{Millis: seedMillis}); !isEmptyValue(with.Fields[name]) {
			r = with
		}
	}
	return r
}
