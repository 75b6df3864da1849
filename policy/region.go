package policy

import (
	"cmp"
	"context"
	"slices"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Region is a cluster of nodes, and how to reach it.
type Region struct {
	Name string
	Geo  []string // for other regions to dial: host:port of its brokers, or URLs of its external NATS

	// URLs for clients, each of which may list several hosts. Any may be empty.
	Pulsar, PulsarTLS string // pulsar://host:port and pulsar+ssl://host:port
	HTTP, HTTPS       string
	// Listeners has a Pulsar URL for the clients of each named listener. Its ports serve HTTP too.
	Listeners map[string]string

	PeerClusters []string // Pulsar's, which are only stored
}

func (r Region) fields() fields {
	values := fields{"geo": r.Geo, "pulsar": r.Pulsar, "pulsarTls": r.PulsarTLS, "http": r.HTTP, "https": r.HTTPS, "peers": r.PeerClusters}
	if r.Listeners != nil {
		values["listeners"] = r.Listeners
	}
	return values
}

func (r Region) check() error {
	addresses := append([]string{r.Pulsar, r.PulsarTLS, r.HTTP, r.HTTPS}, r.Geo...)
	for name, url := range r.Listeners {
		if err := checkName("listener", name); err != nil {
			return err
		}
		addresses = append(addresses, url)
	}
	if err := cmp.Or(checkName("region", r.Name), checkStringList("addresses", addresses), checkStringList("peers", r.PeerClusters)); err != nil {
		return err
	}
	for _, address := range r.Geo {
		if _, err := geoaddr.Parse(address); err != nil {
			return errcode.Invalid.Errorf("a geo address of region %s: %v", r.Name, err)
		}
		if public := geoaddr.Public(address); public != address {
			return errcode.Invalid.Errorf("the geo address %s of region %s has credentials, which the catalog would show to every admin: "+
				"give them in the configuration of the nodes that dial it", public, r.Name)
		}
	}
	return nil
}

type Regions struct{ store *store }

// Names returns the names of all regions, this one included, sorted.
func (rs *Regions) Names() []string { return rs.store.Children(nil, regionPrefix) }

func (rs *Regions) Get(name string) (Region, bool) {
	r, exists := rs.store.Find(regionPath(name))
	if !exists {
		return Region{}, false
	}
	return Region{
		Name:         name,
		Geo:          record.Value[[]string](r, "geo"),
		Pulsar:       record.Value[string](r, "pulsar"),
		HTTP:         record.Value[string](r, "http"),
		PulsarTLS:    record.Value[string](r, "pulsarTls"),
		HTTPS:        record.Value[string](r, "https"),
		Listeners:    record.Value[map[string]string](r, "listeners"),
		PeerClusters: record.Value[[]string](r, "peers"),
	}, true
}

func (rs *Regions) Create(ctx context.Context, region Region) error {
	if err := region.check(); err != nil {
		return err
	}
	return rs.store.create(ctx, regionPath(region.Name), region.fields(), func() error { return nil })
}

// Update replaces a region's addresses. A nil Geo keeps the geo addresses, because tools made
// for Pulsar know nothing of them and would otherwise cut the region off. So do a nil PeerClusters and Listeners.
func (rs *Regions) Update(ctx context.Context, region Region) error {
	if err := region.check(); err != nil {
		return err
	}
	values := region.fields()
	if region.Geo == nil {
		delete(values, "geo")
	}
	if region.PeerClusters == nil {
		delete(values, "peers")
	}
	return rs.store.update(ctx, regionPath(region.Name), func(r record.Record) (record.Record, error) {
		return rs.store.setChangedFields(r, values), nil
	})
}

// Delete removes another region, which no tenant may still allow.
func (rs *Regions) Delete(ctx context.Context, name string) error {
	return rs.store.update(ctx, regionPath(name), func(r record.Record) (record.Record, error) {
		if name == rs.store.region {
			return r, errcode.Conflict.Errorf("region %s cannot delete itself: ask another region", name)
		}
		for _, tenant := range rs.store.Children(nil, tenantPrefix) {
			if slices.Contains(rs.store.allowedRegions(tenant), name) {
				return r, errcode.Conflict.Errorf("tenant %s still allows region %s: take it off that list first", tenant, name)
			}
		}
		return rs.store.tombstoneFor(r), nil
	})
}

const retiredField = "retired"

// Retired reports whether a region has been given up. It stays on every list that names it, but is nobody's peer.
func (rs *Regions) Retired(region string) bool {
	r, _ := rs.store.Find(regionPath(region))
	return record.Value[bool](r, retiredField)
}

// SetRetired gives up on another region, or takes any region back.
func (rs *Regions) SetRetired(ctx context.Context, region string, retired bool) error {
	return rs.store.update(ctx, regionPath(region), func(r record.Record) (record.Record, error) {
		if retired && region == rs.store.region {
			return r, errcode.Conflict.Errorf("region %s cannot retire itself: ask a region that is to stay", region)
		}
		return rs.store.setChangedFields(r, fields{retiredField: retired}), nil
	})
}

// Voters returns the regions that vote on homes, sorted: all that have not been retired.
func (rs *Regions) Voters() []string {
	return append([]string(nil), slices.DeleteFunc(rs.Names(), rs.Retired)...) // nil if there are none
}

// FieldSet returns a region's values of one kind. The kind is part of the stored field names, so it must never change.
func (rs *Regions) FieldSet(region, kind string) FieldSet {
	return FieldSet{rs.store, regionPath(region), kind + "/"}
}
