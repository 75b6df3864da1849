package policy

import (
	"context"
	"slices"

	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	regionPrefix = "region/"

	// These keep a record far below the size that the store accepts.
	maxListLength = 256
	maxTextLength = 512
)

// Region is a cluster of nodes, and how to reach it.
type Region struct {
	Name string
	Geo  []string // for other regions to dial: host:port of its brokers, or URLs of its external NATS

	// URLs for clients, each of which may list several hosts. Any may be empty.
	Pulsar, PulsarTLS string // pulsar://host:port and pulsar+ssl://host:port
	HTTP, HTTPS       string

	Peers []string // Pulsar's peer clusters, which are only stored
}

func (r Region) fields() fields {
	return fields{"geo": r.Geo, "pulsar": r.Pulsar, "pulsarTls": r.PulsarTLS, "http": r.HTTP, "https": r.HTTPS, "peers": r.Peers}
}

func (r Region) check() error {
	if err := names.Check("region", r.Name); err != nil {
		return invalid(err)
	}
	if err := checkStringList("addresses", append([]string{r.Pulsar, r.PulsarTLS, r.HTTP, r.HTTPS}, r.Geo...)); err != nil {
		return err
	}
	if err := checkStringList("peers", r.Peers); err != nil {
		return err
	}
	for _, address := range r.Geo {
		if _, err := geoaddr.Parse(address); err != nil {
			return refuse(ErrInvalid, "a geo address of region %s: %v", r.Name, err)
		}
		if public := geoaddr.Public(address); public != address {
			return refuse(ErrInvalid, "the geo address %s of region %s has credentials, which the catalog would show to every admin: "+
				"give them in the configuration of the nodes that dial it", public, r.Name)
		}
	}
	return nil
}

func checkStringList(what string, texts []string) error {
	if len(texts) > maxListLength || slices.ContainsFunc(texts, func(s string) bool { return len(s) > maxTextLength }) {
		return refuse(ErrInvalid, "too many %s, or too long: the limits are %d of them and %d bytes each", what, maxListLength, maxTextLength)
	}
	return nil
}

// Regions returns the names of all regions, this one included, sorted.
func (c *Catalog) Regions() []string { return c.records.Children(record.Record{}, regionPrefix) }

// Region returns the region of that name.
func (c *Catalog) Region(name string) (Region, bool) {
	r, err := c.findRegion(name)
	if err != nil {
		return Region{}, false
	}
	return Region{
		Name:      name,
		Geo:       record.Value[[]string](r, "geo"),
		Pulsar:    record.Value[string](r, "pulsar"),
		HTTP:      record.Value[string](r, "http"),
		PulsarTLS: record.Value[string](r, "pulsarTls"),
		HTTPS:     record.Value[string](r, "https"),
		Peers:     record.Value[[]string](r, "peers"),
	}, true
}

func (c *Catalog) findRegion(name string) (record.Record, error) {
	r, ok := c.records.Find(record.Path{regionPrefix + name})
	if !ok {
		return r, refuse(ErrNotFound, "region %q does not exist", name)
	}
	return r, nil
}

// CreateRegion adds a region.
func (c *Catalog) CreateRegion(ctx context.Context, region Region) error {
	if err := region.check(); err != nil {
		return err
	}
	return c.write(ctx, func() (record.Record, error) {
		if r, err := c.findRegion(region.Name); err == nil {
			return r, refuse(ErrExists, "region %s exists already", region.Name)
		}
		return c.newRecord(record.Record{}, regionPrefix+region.Name, region.fields())
	})
}

// UpdateRegion replaces a region's addresses. A nil Geo keeps the geo addresses, because tools made
// for Pulsar know nothing of them and would otherwise cut the region off. A nil Peers keeps those.
func (c *Catalog) UpdateRegion(ctx context.Context, region Region) error {
	if err := region.check(); err != nil {
		return err
	}
	values := region.fields()
	if region.Geo == nil {
		delete(values, "geo")
	}
	if region.Peers == nil {
		delete(values, "peers")
	}
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findRegion(region.Name)
		return c.setChangedFields(r, values), err
	})
}

// DeleteRegion removes another region, which no tenant may still allow.
func (c *Catalog) DeleteRegion(ctx context.Context, name string) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findRegion(name)
		if err != nil {
			return r, err
		}
		if name == c.region {
			return r, refuse(ErrInUse, "region %s cannot delete itself: ask another region", name)
		}
		for _, tenant := range c.Tenants() {
			if t, _ := c.Tenant(tenant); slices.Contains(t.Regions, name) {
				return r, refuse(ErrInUse, "tenant %s still allows region %s: take it off that list first", tenant, name)
			}
		}
		return c.tombstoneFor(r), nil
	})
}

// sortedSet gives equal sets equal lists.
func sortedSet(list []string) []string { return slices.Compact(slices.Sorted(slices.Values(list))) }
