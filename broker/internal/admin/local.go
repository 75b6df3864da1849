package admin

import (
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/http/pprof"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/internal/errcode"
)

// localHandlers answer for the node that is asked, be it a broker or not.
type localHandlers struct{ *services }

func (h *localHandlers) routes() []route {
	return []route{
		on(get+v2+"/brokers/health", anyone, h.health),
		on(get+v2+"/brokers/ready", anyone, h.ready),
		on(post+v2+"/brokers/shutdown", superuser, h.shutDown, allowedWhenFull),
		on(get+"/metrics", mayMonitor, h.getMetrics),
		on(get+"/debug/pprof/{profile}", superuser, getProfile, readsOwnQuery),
	}
}

// health fails while the metadata store is full, and ready does not: the node still serves its topics,
// and an operator must be able to reach it to delete some.
func (h *localHandlers) health(r *request) (any, error) {
	if name := r.query.Get("brokerId"); name != "" {
		node, err := h.findBroker(name)
		if err != nil {
			return nil, err
		}
		if node.Name != h.Node.Self().Name {
			return h.RPC.Send(r.ctx, node.Member, get+v2+"/brokers/health", "node", http.Header{}, nil)
		}
	}
	return plainText("ok"), cmp.Or(h.checkHealth(r.ctx), h.Node.Store().Full())
}

func (h *localHandlers) ready(r *request) (any, error) { return plainText("ok"), h.checkHealth(r.ctx) }

// shutDown stops the node as a signal would. It may first hand its bundles over at a given pace.
func (h *localHandlers) shutDown(r *request) (any, error) {
	r.query.Needless("forcedTerminateTopic") // a topic that closes sends its receipts, and then never waits for its clients to leave
	perSecond, err := r.intQueryOr("maxConcurrentUnloadPerSec", 0, 0)
	if err != nil {
		return nil, err
	}
	if h.Stop == nil {
		return nil, errcode.Unsupported.Errorf("this node is part of another program, and stops with that")
	}
	h.Logger.Info("stopping, as an admin has asked", "role", r.role())
	if perSecond > 0 && h.Ownership != nil {
		h.Ownership.HandOverSlowly(r.ctx, time.Second/time.Duration(perSecond))
	}
	r.auditValue = "node=" + h.Node.Self().Name
	// An answer is written after the audit record, which needs the node.
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusNoContent)
		h.Stop()
	}), nil
}

// checkHealth fails on a node that could not serve: one that cannot reach a majority of the metadata store,
// or that reaches an external one but sees less than half of its region.
func (h *localHandlers) checkHealth(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, status.MetadataTimeout)
	defer cancel()
	self := h.Node.Self().Name
	if _, err := h.Node.Store().Get(ctx, "health"); err != nil {
		return fmt.Errorf("node %s is cut off from its region's metadata: %w", self, err)
	}
	if alive, all := len(h.Node.Members()), len(h.Node.RegisteredNodes()); 2*alive < all {
		return fmt.Errorf("node %s is cut off from its region: it is in touch with %d of the other %d nodes", self, alive-1, all-1)
	}
	return nil
}

// gatherMetrics returns the node's metrics and then the topics', which are too many to hold at once.
func (s *services) gatherMetrics() (iter.Seq[*dto.MetricFamily], error) {
	families, err := s.Metrics.Gather()
	if err != nil {
		s.Logger.Warn("cannot gather metrics", "error", err)
		// The cause may quote another tenant's labels.
		return nil, errcode.Internal.Errorf("the metrics could not be gathered: the node's log says why")
	}
	return func(yield func(*dto.MetricFamily) bool) {
		for _, family := range families {
			if !yield(family) {
				return
			}
		}
		if s.TopicMetrics != nil {
			s.TopicMetrics()(yield)
		}
	}, nil
}

// getMetrics gives a tenant's admin only the series that name its tenant.
func (h *localHandlers) getMetrics(r *request) (any, error) {
	families, err := h.gatherMetrics()
	if err != nil {
		return nil, err
	}
	tenants := h.tenantsOf(r)
	hidden := func(m *dto.Metric) bool {
		return !r.caller.ReadsMetrics && !slices.ContainsFunc(m.Label, func(l *dto.LabelPair) bool {
			tenant, _, _ := strings.Cut(l.GetValue(), "/")
			return (l.GetName() == "namespace" || l.GetName() == "tenant") && slices.Contains(tenants, tenant)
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

// getProfile serves Go's profiles of this node, where `go tool pprof` expects them.
func getProfile(r *request) (any, error) {
	switch name := r.pathValues["profile"]; name {
	case "profile":
		return http.HandlerFunc(pprof.Profile), nil
	case "trace":
		return http.HandlerFunc(pprof.Trace), nil
	case "heap", "allocs", "goroutine":
		return pprof.Handler(name), nil
	default:
		return nil, errcode.NotFound.Errorf("there is no profile %.100q: there are profile, trace, heap, allocs and goroutine", name)
	}
}
