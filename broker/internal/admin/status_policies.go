package admin

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/internal/isolation"
	"github.com/geminga-mq/geminga/policy"
)

// maxProblemsPerKind keeps the status short when one policy shuts out thousands of namespaces.
const maxProblemsPerKind = 10

// checkPolicies reports the policies that shut clients out.
func (s *status) checkPolicies(a *api) {
	check := isolation.Check{Node: a.Node, Storage: a.Storage, Catalog: a.Catalog}
	var shortfalls []string
	for _, shortfall := range check.Shortfalls() {
		shortfalls = append(shortfalls, shortfall.Problem)
	}
	s.addProblemsUpToLimit(shortfalls, "%d more namespaces lack a broker or bookies")
	s.addProblemsUpToLimit(unusableIssuers(check.Catalog), "the tokens of %d more tenants are refused")
}

func (s *status) addProblemsUpToLimit(problems []string, rest string) {
	s.Problems = append(s.Problems, problems[:min(len(problems), maxProblemsPerKind)]...)
	if len(problems) > maxProblemsPerKind {
		s.addProblem(rest, len(problems)-maxProblemsPerKind)
	}
}

func unusableIssuers(catalog *policy.Catalog) (problems []string) {
	for _, name := range catalog.Tenants.Names() {
		if t, _ := catalog.Tenants.Get(name); t.Issuer != nil && t.Issuer.LacksAudience() {
			problems = append(problems, fmt.Sprintf("the tokens of tenant %s are refused: set its issuer again, with an audience beside jwksUrl", name))
		}
	}
	return problems
}

// IssuerCollector counts the tenants whose tokens are refused because their issuer lacks an audience.
func IssuerCollector(catalog *policy.Catalog) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "geminga_tenant_issuers_without_audience", Help: "Tenants whose issuer has a jwksUrl and no audience, so that its tokens are refused.",
	}, func() float64 { return float64(len(unusableIssuers(catalog))) })
}
