package broker

import (
	"cmp"
	"context"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/internal/admin"
	"github.com/geminga-mq/geminga/broker/internal/ops"
)

// Proxy serves the HTTP ports of a node that is no broker. It answers for its own health and metrics,
// and passes every other request to a live broker. Of the options it takes Node, HTTP, HTTPS, Probes, Auth,
// Limits, Logger and Metrics. Stop closes the listeners.
func Proxy(o Options) (stop func()) {
	server := admin.Serve(nonNilListeners(o.HTTP, o.HTTPS), admin.Options{
		Options: ops.Options{Node: o.Node}, ConnLimiter: o.Limits.httpConnLimiter(o.Logger),
		Metrics: cmp.Or(o.Metrics, prometheus.NewRegistry()), Probes: o.Probes, Auth: o.Auth, Logger: o.Logger,
	})
	return func() { server.Close(context.Background()) }
}
