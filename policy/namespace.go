package policy

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
	namespacePrefix = "namespace/"

	defaultBundles = 4
	maxBundles     = 128
)

// Namespace is a group of topics and their policies.
type Namespace struct {
	Name        names.Namespace
	Regions     []string // where it is served; if empty, the replication list
	Replication []string // the regions that copy their messages to each other
	Bundles     int      // how many it starts with; when creating, 0 takes the default
	Grants      Grants
	Policies    // those set on the namespace itself

	tenantRegions []string
}

// ServedIn reports whether clients may use the namespace in a region.
func (n Namespace) ServedIn(region string) bool {
	served := n.Regions
	if len(served) == 0 {
		served = n.Replication
	}
	return slices.Contains(served, region) && slices.Contains(n.tenantRegions, region)
}

func (n Namespace) peersAmong(replication []string, region string) []string {
	if !slices.Contains(replication, region) || !n.ServedIn(region) {
		return nil
	}
	var peers []string
	for _, peer := range replication {
		if peer != region && n.ServedIn(peer) {
			peers = append(peers, peer)
		}
	}
	return peers
}

// PeersOf returns the regions that a region's messages are copied to: the rest of a topic's replication list,
// if it is on that list. A nil list takes the namespace's. A region that does not serve the namespace counts
// as off the list, and those that have been retired are left out.
func (c *Catalog) PeersOf(name names.Namespace, replication []string, region string) []string {
	n, _ := c.Namespace(name)
	if replication == nil {
		replication = n.Replication
	}
	return c.withoutRetired(n.peersAmong(replication, region))
}

func (n Namespace) fields() fields {
	all := n.Values().fields()
	maps.Copy(all, n.Grants.fields())
	all["regions"] = sortedSet(n.Regions)
	all["replication"] = sortedSet(n.Replication)
	all["bundles"] = n.Bundles
	return all
}

func (v Values) fields() fields {
	all := fields{}
	for name, value := range v {
		all[name] = value
	}
	return all
}

func namespacePath(name names.Namespace) record.Path {
	return record.Path{tenantPrefix + name.Tenant, namespacePrefix + name.String()}
}

// Namespaces returns the names of a tenant's namespaces, sorted.
func (c *Catalog) Namespaces(tenant string) []names.Namespace {
	parent, err := c.findTenant(tenant)
	if err != nil {
		return nil
	}
	var found []names.Namespace
	for _, name := range c.records.Children(parent, namespacePrefix+tenant+"/") {
		if namespace, err := names.ParseNamespace(tenant + "/" + name); err == nil {
			found = append(found, namespace)
		}
	}
	return found
}

// Namespace returns the namespace of that name.
func (c *Catalog) Namespace(name names.Namespace) (Namespace, bool) {
	r, err := c.findNamespace(name)
	if err != nil {
		return Namespace{}, false
	}
	return c.namespaceOf(name, r), true
}

func (c *Catalog) findNamespace(name names.Namespace) (record.Record, error) {
	if r, ok := c.records.Find(namespacePath(name)); ok {
		return r, nil
	}
	if _, err := c.findTenant(name.Tenant); err != nil {
		return record.Record{}, err
	}
	return record.Record{}, errNoNamespace
}

func (c *Catalog) namespaceOf(name names.Namespace, r record.Record) Namespace {
	tenant, _ := c.findTenant(name.Tenant)
	return Namespace{
		Name:          name,
		Regions:       record.Value[[]string](r, "regions"),
		Replication:   record.Value[[]string](r, "replication"),
		Grants:        grantsOf(r),
		Policies:      policiesOf(r),
		Bundles:       cmp.Or(record.Value[int](r, "bundles"), defaultBundles),
		tenantRegions: record.Value[[]string](tenant, "regions"),
	}
}

func policiesOf(r record.Record) Policies {
	values := make(Values, len(r.Fields))
	for name, f := range r.Fields {
		values[name] = f.Value
	}
	return values.Policies()
}

// CreateNamespace adds a namespace. Given no regions at all, it lives in this one alone, or in the one that it is pinned to.
func (c *Catalog) CreateNamespace(ctx context.Context, n Namespace) error {
	if len(n.Regions) == 0 && len(n.Replication) == 0 {
		n.Replication = []string{cmp.Or(n.Name.Region, c.region)}
	}
	if err := n.check(); err != nil {
		return err
	}
	return c.write(ctx, func() (record.Record, error) {
		tenant, err := c.findTenant(n.Name.Tenant)
		if err != nil {
			return tenant, err
		}
		if r, err := c.findNamespace(n.Name); err == nil {
			return r, refuse(ErrExists, "namespace %s exists already", n.Name)
		}
		n.tenantRegions = record.Value[[]string](tenant, "regions")
		if err := cmp.Or(n.checkRegions(slices.Concat(n.Regions, n.Replication)), c.checkAutoFailover(n)); err != nil {
			return record.Record{}, err
		}
		return c.newRecord(tenant, namespacePrefix+n.Name.String(), n.fields())
	})
}

// DeleteNamespace removes a namespace, with its partition counts. The caller deletes its topics.
func (c *Catalog) DeleteNamespace(ctx context.Context, name names.Namespace) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findNamespace(name)
		if err != nil {
			return r, err
		}
		return c.tombstoneFor(r), nil
	})
}

// SetReplication replaces a namespace's replication list.
func (c *Catalog) SetReplication(ctx context.Context, name names.Namespace, regions []string) error {
	return c.setPolicy(ctx, name, "replication", sortedSet(regions), func(n Namespace) error { return n.checkRegions(regions) })
}

// SetRegions replaces the list of regions that serve a namespace.
func (c *Catalog) SetRegions(ctx context.Context, name names.Namespace, regions []string) error {
	return c.setPolicy(ctx, name, "regions", sortedSet(regions), func(n Namespace) error { return n.checkRegions(regions) })
}

// SetPolicies changes some of a namespace's policies, all or none.
func (c *Catalog) SetPolicies(ctx context.Context, name names.Namespace, change Values) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findNamespace(name)
		if err != nil {
			return r, err
		}
		checked, err := change.Checked(NamespaceLevel, policiesOf(r))
		// A removed value is kept for ever, so none is written for a name that was never used.
		maps.DeleteFunc(checked, func(name string, value json.RawMessage) bool {
			return isRemoved(value) && r.Fields[name].Value == nil && strings.HasPrefix(name, PropertyPrefix)
		})
		before := termOf(r)
		r = c.setFields(r, checked.fields())
		if checked[AutoFailoverPolicy] != nil {
			r = c.applyAutoFailoverChange(before, r)
			err = cmp.Or(err, c.checkAutoFailover(c.namespaceOf(name, r)))
		}
		return r, err
	})
}

// setPolicy writes one field, if check accepts the namespace as it would then be.
func (c *Catalog) setPolicy(ctx context.Context, name names.Namespace, field string, value any, check func(Namespace) error) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findNamespace(name)
		if err != nil {
			return r, err
		}
		r = c.setFields(r, fields{field: value})
		return r, check(c.namespaceOf(name, r))
	})
}

// check validates the namespace by itself, without reading the catalog.
func (n Namespace) check() error {
	if n.Bundles < 0 || n.Bundles > maxBundles {
		return refuse(ErrInvalid, "a namespace has from 1 to %d bundles, not %d", maxBundles, n.Bundles)
	}
	_, err := n.Values().Checked(NamespaceLevel, Policies{})
	if n.Name.Region != "" {
		err = cmp.Or(invalid(names.Check("region", n.Name.Region)), err)
	}
	return cmp.Or(invalid(names.Check("tenant", n.Name.Tenant)), invalid(names.Check("namespace", n.Name.Name)), err, n.Grants.check())
}

// checkRegions compares only the newly named regions with the tenant's allowed ones. After a tenant has dropped a
// region, an admin can then correct the namespace's two lists one at a time.
func (n Namespace) checkRegions(named []string) error {
	for _, region := range named {
		if !slices.Contains(n.tenantRegions, region) {
			return refuse(ErrForbidden, "tenant %s does not allow region %.255q: it allows %v", n.Name.Tenant, region, n.tenantRegions)
		}
	}
	for _, region := range slices.Concat(n.Regions, n.Replication) {
		if pin := n.Name.Region; pin != "" && region != pin {
			return refuse(ErrInvalid, "namespace %s is pinned to region %s by its name, and cannot be served in %s or copied there", n.Name, pin, region)
		}
	}
	if len(n.Regions) == 0 && len(n.Replication) == 0 {
		return refuse(ErrInvalid, "namespace %s would be served nowhere: name a region in its replication list or its allowed regions", n.Name)
	}
	for _, region := range n.Replication {
		if slices.Contains(n.tenantRegions, region) && !n.ServedIn(region) {
			return refuse(ErrForbidden, "namespace %s cannot be replicated to %s while it is allowed only in %v", n.Name, region, n.Regions)
		}
	}
	return n.checkStandbys()
}
