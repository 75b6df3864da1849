package admin

import (
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
)

// Listings that span tenants. A tenant's admin gets what is known to be its own, so what names no tenant
// is left out.

func (a *api) listTenants(r *request) (any, error) { return list(a.tenantsOf(r)), nil }

func (a *api) getMetrics(r *request) (any, error) {
	if r.caller.ReadsMetrics {
		return a.metrics, nil
	}
	tenants := a.tenantsOf(r)
	families, err := a.Metrics.Gather()
	if err != nil {
		a.Logger.Warn("cannot gather metrics", "error", err)
		return nil, errGathering // the cause may quote another tenant's labels
	}
	for _, family := range families {
		family.Metric = slices.DeleteFunc(family.Metric, func(m *dto.Metric) bool {
			return !slices.ContainsFunc(m.Label, func(l *dto.LabelPair) bool {
				return (l.GetName() == "namespace" || l.GetName() == "tenant") && within(tenants, l.GetValue())
			})
		})
	}
	families = slices.DeleteFunc(families, func(family *dto.MetricFamily) bool { return len(family.Metric) == 0 })
	return promhttp.HandlerFor(prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return families, nil }), promhttp.HandlerOpts{}), nil
}

var errGathering = fail(http.StatusInternalServerError, "the metrics could not be gathered: the node's log says why")

// within reports whether a name starts with one of the tenants.
func within(tenants []string, name string) bool {
	tenant, _, _ := strings.Cut(name, "/")
	return slices.Contains(tenants, tenant)
}
