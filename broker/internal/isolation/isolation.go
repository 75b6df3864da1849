// Package isolation finds the namespaces whose isolation, affinity or persistence policy leaves them without the nodes
// to serve them. [Check] reports them for the status and as a metric, and enforces nothing.
package isolation

import (
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// The roles that a namespace may lack.
const (
	broker = "broker"
	bookie = "bookie"
)

var lackingDesc = prometheus.NewDesc("geminga_namespaces_lacking_nodes",
	"Namespaces whose isolation, affinity or persistence policy leaves them no broker that is up, or too few bookies.", []string{"role"}, nil)

// Check compares the policies with the nodes that are up, as this node knows both. It asks no other node.
type Check struct {
	Node    *cluster.Node
	Storage *storage.Service
	Catalog *policy.Catalog
}

// Shortfall is a namespace that lacks nodes of a role.
type Shortfall struct {
	Role string
	// Problem is a sentence that names the namespace.
	Problem string
}

// Shortfalls leaves out what the whole region lacks, which is reported as such.
func (c Check) Shortfalls() (found []Shortfall) {
	brokers := c.Node.LiveBrokerNames()
	regionWritable := c.Storage.Writable() == nil
	for _, name := range c.served() {
		isolation := c.Catalog.Isolation.Of(name)
		if !slices.ContainsFunc(brokers, func(node string) bool { return isolation.MayOwn(node, brokers) }) {
			found = append(found, Shortfall{broker, fmt.Sprintf("the isolation policies allow namespace %s no broker that is up", name)})
		}
		placement := storage.Placement{Bookies: isolation.Bookies, Policy: isolation.Policy}
		if persistence := c.Catalog.Defaults.Inherited(name).Persistence; persistence != nil {
			placement.AckQuorum = persistence.AckQuorum
		}
		if !regionWritable || placement.Bookies == nil && placement.AckQuorum == 0 {
			continue
		}
		if err := c.Storage.WritableUnder(placement); err != nil {
			found = append(found, Shortfall{bookie, fmt.Sprintf("messages of namespace %s cannot be stored: %v", name, err)})
		}
	}
	return found
}

func (c Check) served() (served []names.Namespace) {
	for _, tenant := range c.Catalog.Tenants.Names() {
		for _, name := range c.Catalog.Namespaces.Names(tenant) {
			if namespace, exists := c.Catalog.Namespaces.Get(name); exists && namespace.ServedIn(c.Node.Region()) {
				served = append(served, name)
			}
		}
	}
	return served
}

// Describe implements [prometheus.Collector].
func (Check) Describe(out chan<- *prometheus.Desc) { out <- lackingDesc }

// Collect implements [prometheus.Collector].
func (c Check) Collect(out chan<- prometheus.Metric) {
	counts := map[string]float64{broker: 0, bookie: 0}
	for _, s := range c.Shortfalls() {
		counts[s.Role]++
	}
	for role, count := range counts {
		out <- prometheus.MustNewConstMetric(lackingDesc, prometheus.GaugeValue, count, role)
	}
}
