package admin

import (
	"compress/gzip"
	"io"
	"iter"
	"net/http"
	"slices"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
)

// gatherMetrics returns the node's metrics and then the topics', which are too many to hold at once.
func (a *api) gatherMetrics() (iter.Seq[*dto.MetricFamily], error) {
	families, err := a.Metrics.Gather()
	if err != nil {
		a.Logger.Warn("cannot gather metrics", "error", err)
		// The cause may quote another tenant's labels.
		return nil, statusErrorf(http.StatusInternalServerError, "the metrics could not be gathered: the node's log says why")
	}
	return func(yield func(*dto.MetricFamily) bool) {
		for _, family := range families {
			if !yield(family) {
				return
			}
		}
		if a.Topics != nil {
			a.TopicMetrics()(yield)
		}
	}, nil
}

// getMetrics gives a tenant's admin only the series that name its tenant.
func (a *api) getMetrics(r *request) (any, error) {
	families, err := a.gatherMetrics()
	if err != nil {
		return nil, err
	}
	var tenants []string
	if !r.caller.ReadsMetrics {
		tenants = a.tenantsOf(r)
	}
	hidden := func(m *dto.Metric) bool {
		return !r.caller.ReadsMetrics && !slices.ContainsFunc(m.Label, func(l *dto.LabelPair) bool {
			return (l.GetName() == "namespace" || l.GetName() == "tenant") && belongsToTenant(tenants, l.GetValue())
		})
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		format, out := expfmt.NegotiateAccept(r.Header, expfmt.DefaultAcceptedFormats()...), io.Writer(w)
		w.Header().Set("Content-Type", string(format))
		if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			compressed := gzip.NewWriter(w)
			defer compressed.Close()
			out = compressed
		}
		encoder := expfmt.NewEncoder(out, format)
		for family := range families {
			family.Metric = slices.DeleteFunc(family.Metric, hidden)
			if len(family.Metric) > 0 && encoder.Encode(family) != nil {
				return // the caller has gone
			}
		}
	}), nil
}
