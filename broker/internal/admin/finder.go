package admin

import (
	"cmp"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

// finder looks up what a request's path names, and refuses what does not exist.
type finder struct {
	node      *cluster.Node
	catalog   *policy.Catalog // nil on a node that is no broker
	ownership *cluster.Ownership
	reader    *ops.Reader
}

func (f finder) region(r *request) (policy.Region, error) {
	region, ok := f.catalog.Regions.Get(r.pathValues["cluster"])
	if !ok {
		return region, errcode.NotFound.Errorf("region %.200q does not exist", r.pathValues["cluster"])
	}
	return region, nil
}

func (f finder) tenant(r *request) (policy.Tenant, error) {
	name, err := r.name("tenant", "tenant")
	if err != nil {
		return policy.Tenant{}, err
	}
	return ops.FindTenant(f.catalog, name)
}

// tenantsOf returns the tenants that the caller administers. A node that is no broker knows of none.
func (f finder) tenantsOf(r *request) []string {
	if f.catalog == nil {
		return nil
	}
	return slices.DeleteFunc(f.catalog.Tenants.Names(), func(tenant string) bool { return !f.catalog.Permissions.Administers(r.caller.Identity, tenant) })
}

func (f finder) namespace(r *request) (policy.Namespace, error) {
	name, err := r.namespace()
	if err != nil {
		return policy.Namespace{}, err
	}
	return ops.FindNamespace(f.catalog, name)
}

// scope returns the namespace, or its bundle if the path names one. Routes differ in the code for a bundle that is missing.
func (f finder) scope(r *request, missing errcode.Code) (ops.Scope, error) {
	n, err := f.namespace(r)
	wanted, named := r.pathValues["bundle"]
	if err != nil || !named {
		return ops.Scope{Namespace: n.Name}, err
	}
	bundles, err := f.ownership.Bundles(r.ctx, n.Name.String())
	for _, bundle := range bundles {
		if strings.EqualFold(bundle.String(), wanted) {
			return ops.Scope{Namespace: n.Name, Bundle: &bundle}, nil
		}
	}
	return ops.Scope{}, cmp.Or(err, missing.Errorf("namespace %s has no bundle %.50q", n.Name, wanted))
}

// topic need not exist, but its namespace must be served in this region.
func (f finder) topic(r *request) (ops.Topic, error) {
	name, err := r.topic()
	if err != nil {
		return ops.Topic{}, err
	}
	return f.reader.Find(r.ctx, name)
}

func (f finder) partitionedTopic(r *request) (ops.Topic, error) {
	t, err := f.topic(r)
	return t, cmp.Or(err, t.RequirePartitions())
}

func (f finder) subscription(r *request) (ops.Subscription, error) {
	t, err := f.topic(r)
	name, badName := r.subscription()
	return ops.Subscription{Topic: t, Name: name}, cmp.Or(err, badName)
}

func (f finder) registeredNode(r *request) (cluster.NodeStatus, error) {
	return f.nodeCalled(r.pathValues["node"], nodeName)
}

func nodeName(m cluster.Member) string { return m.Name }

// nodeCalled returns the registered node that has a name, in any of the ways of naming one.
func (f finder) nodeCalled(name string, ways ...func(cluster.Member) string) (cluster.NodeStatus, error) {
	for _, node := range f.node.RegisteredNodes() {
		for _, nameOf := range ways {
			if nameOf(node.Member) == name {
				return node, nil
			}
		}
	}
	return cluster.NodeStatus{}, errcode.NotFound.Errorf("region %s has no node %.200q", f.node.Region(), name)
}
