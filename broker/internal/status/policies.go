package status

import (
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/policy"
)

// lackingNodes finds the namespaces whose isolation, affinity or persistence policy leaves them without the nodes to
// serve them, and counts them by the role that they lack. It asks no other node, and leaves out what the whole region
// lacks, which is reported as such.
func lackingNodes(o registry.Options) (problems []string, byRole map[string]float64) {
	byRole = map[string]float64{"broker": 0, "bookie": 0}
	brokers, regionWritable := o.Node.LiveBrokerNames(), o.Storage.Writable() == nil
	for _, tenant := range o.Catalog.Tenants.Names() {
		for _, name := range o.Catalog.Namespaces.Names(tenant) {
			if namespace, exists := o.Catalog.Namespaces.Get(name); !exists || !namespace.ServedIn(o.Node.Region()) {
				continue
			}
			isolation := o.Catalog.Isolation.Of(name)
			if !slices.ContainsFunc(brokers, func(node string) bool { return isolation.MayOwn(node, brokers) }) {
				problems = append(problems, fmt.Sprintf("the isolation policies allow namespace %s no broker that is up", name))
				byRole["broker"]++
			}
			placement := rules.Placement(o.Catalog.Defaults.Inherited(name), isolation)
			if !regionWritable || placement.Bookies == nil && placement.AckQuorum == 0 {
				continue
			}
			if err := o.Storage.WritableUnder(placement); err != nil {
				problems = append(problems, fmt.Sprintf("messages of namespace %s cannot be stored: %v", name, err))
				byRole["bookie"]++
			}
		}
	}
	return problems, byRole
}

func unusableIssuers(catalog *policy.Catalog) (problems []string) {
	for _, name := range catalog.Tenants.Names() {
		if t, _ := catalog.Tenants.Get(name); t.Issuer != nil && t.Issuer.LacksAudience() {
			problems = append(problems, fmt.Sprintf("the tokens of tenant %s are refused: set its issuer again, with an audience beside jwksUrl", name))
		}
	}
	return problems
}

var (
	lackingDesc = prometheus.NewDesc("geminga_namespaces_lacking_nodes",
		"Namespaces whose isolation, affinity or persistence policy leaves them no broker that is up, or too few bookies.", []string{"role"}, nil)
	issuersDesc = prometheus.NewDesc("geminga_tenant_issuers_without_audience",
		"Tenants whose issuer has a jwksUrl and no audience, so that its tokens are refused.", nil, nil)
)

// PolicyCollector counts the namespaces and tenants whose policies shut their clients out.
func PolicyCollector(o registry.Options) prometheus.CollectorFunc {
	return func(out chan<- prometheus.Metric) {
		_, byRole := lackingNodes(o)
		for role, count := range byRole {
			out <- prometheus.MustNewConstMetric(lackingDesc, prometheus.GaugeValue, count, role)
		}
		out <- prometheus.MustNewConstMetric(issuersDesc, prometheus.GaugeValue, float64(len(unusableIssuers(o.Catalog))))
	}
}
