package policy

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

const (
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

// Namespaces keeps the namespaces: where each is served and replicated, and the policies that are set on it.
type Namespaces struct {
	store   *store
	regions *Regions
	terms   *Terms
}

// Names returns the names of a tenant's namespaces, sorted.
func (ns *Namespaces) Names(tenant string) (found []names.Namespace) {
	for _, name := range ns.store.Children(tenantPath(tenant), namespacePrefix+tenant+"/") {
		if namespace, err := names.ParseNamespace(tenant + "/" + name); err == nil {
			found = append(found, namespace)
		}
	}
	return found
}

// Of returns the namespaces of some tenants.
func (ns *Namespaces) Of(tenants []string) (all []Namespace) {
	for _, tenant := range tenants {
		for _, name := range ns.Names(tenant) {
			if n, exists := ns.Get(name); exists {
				all = append(all, n)
			}
		}
	}
	return all
}

func (ns *Namespaces) Get(name names.Namespace) (Namespace, bool) {
	if r, exists := ns.store.Find(namespacePath(name)); exists {
		return ns.read(name, r), true
	}
	return Namespace{}, false
}

func (ns *Namespaces) read(name names.Namespace, r record.Record) Namespace {
	n := ns.store.regionsIn(name, r)
	n.Grants, n.Policies = grantsOf(r), policiesOf(r)
	n.Bundles = cmp.Or(record.Value[int](r, "bundles"), defaultBundles)
	return n
}

// regionsOf reads only as much of a namespace as says where it is served and replicated.
func (s *store) regionsOf(name names.Namespace) Namespace {
	r, _ := s.Find(namespacePath(name))
	return s.regionsIn(name, r)
}

func (s *store) regionsIn(name names.Namespace, r record.Record) Namespace {
	return Namespace{
		Name:          name,
		Regions:       record.Value[[]string](r, "regions"),
		Replication:   record.Value[[]string](r, "replication"),
		tenantRegions: s.allowedRegions(name.Tenant),
	}
}

func (s *store) allowedRegions(tenant string) []string {
	r, _ := s.Find(tenantPath(tenant))
	return record.Value[[]string](r, "regions")
}

// PeersOf returns the regions that a region's messages are copied to: the rest of a topic's replication list,
// if it is on that list. A nil list takes the namespace's. A region that does not serve the namespace counts
// as off the list, and those that have been retired are left out.
func (ns *Namespaces) PeersOf(name names.Namespace, replication []string, region string) []string {
	n := ns.store.regionsOf(name)
	if replication == nil {
		replication = n.Replication
	}
	if !slices.Contains(replication, region) || !n.ServedIn(region) {
		return nil
	}
	return ns.othersServing(n, replication, region)
}

// OtherServingRegions returns the other regions that serve a namespace and have not been retired, sorted.
func (ns *Namespaces) OtherServingRegions(name names.Namespace) []string {
	n := ns.store.regionsOf(name)
	return ns.othersServing(n, n.tenantRegions, ns.store.region)
}

func (ns *Namespaces) othersServing(n Namespace, among []string, besides string) (found []string) {
	for _, region := range among {
		if region != besides && n.ServedIn(region) && !ns.regions.Retired(region) {
			found = append(found, region)
		}
	}
	return found
}

// FieldSet is [Regions.FieldSet] for a namespace.
func (ns *Namespaces) FieldSet(name names.Namespace, kind string) FieldSet {
	return FieldSet{ns.store, namespacePath(name), kind + "/"}
}

func policiesOf(r record.Record) Policies {
	values := make(Values, len(r.Fields))
	for name, f := range r.Fields {
		values[name] = f.Value
	}
	return values.Policies()
}

// Create adds a namespace. Given no regions at all, it lives in this one alone, or in the one that it is pinned to.
func (ns *Namespaces) Create(ctx context.Context, n Namespace) error {
	if len(n.Regions) == 0 && len(n.Replication) == 0 {
		n.Replication = []string{cmp.Or(n.Name.Region, ns.store.region)}
	}
	if err := n.check(); err != nil {
		return err
	}
	return ns.store.create(ctx, namespacePath(n.Name), n.fields(), func() error {
		n.tenantRegions = ns.store.allowedRegions(n.Name.Tenant)
		return cmp.Or(n.checkRegions(slices.Concat(n.Regions, n.Replication)), ns.terms.checkAutoFailover(n))
	})
}

// Delete removes a namespace, with its partition counts. The caller deletes its topics.
func (ns *Namespaces) Delete(ctx context.Context, name names.Namespace) error {
	return ns.store.update(ctx, namespacePath(name), func(r record.Record) (record.Record, error) {
		return ns.store.tombstoneFor(r), nil
	})
}

func (ns *Namespaces) SetReplication(ctx context.Context, name names.Namespace, regions []string) error {
	return ns.setRegionList(ctx, name, "replication", regions)
}

func (ns *Namespaces) SetRegions(ctx context.Context, name names.Namespace, regions []string) error {
	return ns.setRegionList(ctx, name, "regions", regions)
}

func (ns *Namespaces) setRegionList(ctx context.Context, name names.Namespace, field string, regions []string) error {
	return ns.store.update(ctx, namespacePath(name), func(r record.Record) (record.Record, error) {
		r = ns.store.setFields(r, fields{field: sortedSet(regions)})
		return r, ns.read(name, r).checkRegions(regions)
	})
}

// SetPolicies changes some of a namespace's policies, all or none.
func (ns *Namespaces) SetPolicies(ctx context.Context, name names.Namespace, change Values) error {
	return ns.store.update(ctx, namespacePath(name), func(r record.Record) (record.Record, error) {
		checked, err := change.Checked(NamespaceLevel, policiesOf(r))
		// A removed value is kept for ever, so none is written for a name that was never used.
		maps.DeleteFunc(checked, func(name string, value json.RawMessage) bool {
			return isRemoved(value) && r.Fields[name].Value == nil && strings.HasPrefix(name, PropertyPrefix)
		})
		before := termOf(r)
		r = ns.store.setFields(r, checked.fields())
		if checked[autoFailoverPolicy] != nil {
			r = ns.terms.applyAutoFailoverChange(before, r)
			err = cmp.Or(err, ns.terms.checkAutoFailover(ns.read(name, r)))
		}
		return r, err
	})
}

// check validates the namespace by itself, without reading the catalog.
func (n Namespace) check() error {
	_, err := n.Values().Checked(NamespaceLevel, Policies{})
	if n.Name.Region != "" {
		err = cmp.Or(checkName("region", n.Name.Region), err)
	}
	return cmp.Or(
		require(0 <= n.Bundles && n.Bundles <= maxBundles, "a namespace has from 1 to %d bundles, not %d", maxBundles, n.Bundles),
		checkName("tenant", n.Name.Tenant), checkName("namespace", n.Name.Name), err, n.Grants.check())
}

// checkRegions compares only the newly named regions with the tenant's allowed ones. After a tenant has dropped a
// region, an admin can then correct the namespace's two lists one at a time.
func (n Namespace) checkRegions(named []string) error {
	for _, region := range named {
		if !slices.Contains(n.tenantRegions, region) {
			return errcode.Forbidden.Errorf("tenant %s does not allow region %.255q: it allows %v", n.Name.Tenant, region, n.tenantRegions)
		}
	}
	for _, region := range slices.Concat(n.Regions, n.Replication) {
		if pin := n.Name.Region; pin != "" && region != pin {
			return errcode.Invalid.Errorf("namespace %s is pinned to region %s by its name, and cannot be served in %s or copied there", n.Name, pin, region)
		}
	}
	if len(n.Regions) == 0 && len(n.Replication) == 0 {
		return errcode.Invalid.Errorf("namespace %s would be served nowhere: name a region in its replication list or its allowed regions", n.Name)
	}
	for _, region := range n.Replication {
		if slices.Contains(n.tenantRegions, region) && !n.ServedIn(region) {
			return errcode.Forbidden.Errorf("namespace %s cannot be replicated to %s while it is allowed only in %v", n.Name, region, n.Regions)
		}
	}
	return n.checkStandbys()
}
