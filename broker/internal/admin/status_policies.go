package admin

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/internal/isolation"
	"github.com/geminga-mq/geminga/policy"
)

// maxNamed keeps the status short when one policy shuts out thousands of namespaces.
const maxNamed = 10

// judgePolicies reports the policies that shut clients out.
func (s *status) judgePolicies(a *api) {
	check := isolation.Check{Node: a.Node, Storage: a.Storage, Catalog: a.Catalog}
	var shortfalls []string
	for _, shortfall := range check.Shortfalls() {
		shortfalls = append(shortfalls, shortfall.Problem)
	}
	s.noteFirst(shortfalls, "%d more namespaces lack a broker or bookies")
	s.noteFirst(unusableIssuers(check.Catalog), "the tokens of %d more tenants are refused")
}

func (s *status) noteFirst(problems []string, rest string) {
	s.Problems = append(s.Problems, problems[:min(len(problems), maxNamed)]...)
	if len(problems) > maxNamed {
		s.note(rest, len(problems)-maxNamed)
	}
}

func unusableIssuers(catalog *policy.Catalog) (problems []string) {
	for _, name := range catalog.Tenants() {
		if t, _ := catalog.Tenant(name); t.Issuer != nil && t.Issuer.LacksAudience() {
			problems = append(problems, fmt.Sprintf("the tokens of tenant %s are refused: set its issuer again, with an audience beside jwksUrl", name))
		}
	}
	return problems
}

// IssuerCollector counts the tenants whose own tokens cannot count.
func IssuerCollector(catalog *policy.Catalog) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "geminga_tenant_issuers_without_audience", Help: "Tenants whose issuer has a jwksUrl and no audience, so that its tokens are refused.",
	}, func() float64 { return float64(len(unusableIssuers(catalog))) })
}
