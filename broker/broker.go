// Package broker serves a node's topics to Pulsar clients: the binary protocol on one port, and the admin API,
// WebSockets, lookups and metrics over HTTP on another.
//
// It holds no logic of its own. [Start] builds the topic registry, the replicator, failover and the frontends, and
// wires them together. [Server.Close] stops them in an order that lets clients get their last receipts. [Proxy] serves
// HTTP on a node that is not a broker.
package broker

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/internal/admin"
	"github.com/geminga-mq/geminga/broker/internal/binary"
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/isolation"
	"github.com/geminga-mq/geminga/broker/internal/tombstones"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/broker/internal/websocket"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/probes"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Options configure a Server.
type Options struct {
	// The node's other parts, which must outlive the server.
	Node    *cluster.Node
	Storage *storage.Service
	Catalog *policy.Catalog
	Links   *geo.Links

	// The listeners are the server's to close once Start has succeeded. Any may
	// be nil. PulsarTLS and HTTPS must give TLS connections.
	Pulsar, PulsarTLS, HTTP, HTTPS net.Listener
	// Probes has answered on HTTP and HTTPS while the node started. It may be nil.
	Probes *probes.Probes
	// Auth tells who callers are. If it is nil, each is a superuser.
	Auth *auth.Authenticator

	// MaxMessageSize is the largest message in bytes; 5 MiB if zero.
	MaxMessageSize int
	// KeepAlive is the silence after which a client is pinged; 30 s if zero.
	// After twice as long the client is dropped.
	KeepAlive time.Duration
	// MemoryBudget is the whole node's, of which the broker's buffers take their shares; 1 GiB if zero.
	MemoryBudget int64
	// Shares are those of MemoryBudget that are charged to tenants; new ones if zero.
	Shares memory.Shares
	// PublishBuffer bounds the bytes that were received but are not yet durable; a sixteenth
	// of MemoryBudget if zero. One connection may fill a quarter of it.
	PublishBuffer int64
	Limits        Limits

	Logger *slog.Logger
	// Metrics gains the topics' metrics, and is served at /metrics.
	Metrics *prometheus.Registry
	// SumTopics gives those metrics by namespace, and none by topic or subscription.
	SumTopics bool

	// policyInterval is how often time to live, quotas and inactivity are checked; 1 s if zero.
	policyInterval time.Duration
	// moveSecond scales the timeouts of a failover, so that tests can shorten them; 1 s if zero.
	moveSecond time.Duration
}

// Server is a running broker.
type Server struct {
	replicator *replicator.Service
	tombstones *tombstones.Collector
	topics     *topic.Registry
	failover   *failover.Service
	pulsar     *binary.Server
	sockets    *websocket.Gateway
	http       *admin.Server
	unregister func()
}

// Start takes up this node's topics and opens its ports.
func Start(ctx context.Context, o Options) (*Server, error) {
	logger := cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	metrics := cmp.Or(o.Metrics, prometheus.NewRegistry())

	limits, budget := o.Limits.withDefaults(), memory.Budget(o.MemoryBudget)
	shares := cmp.Or(o.Shares, budget.Shares())

	s := &Server{replicator: replicator.New(o.Links, o.Node.RegionVersion, logger)}
	s.replicator.SetBudget(budget)
	var err error
	s.topics, err = topic.OpenRegistry(ctx, topic.Options{
		Node: o.Node, Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Replicator: s.replicator, Logger: logger,
		Memory:         shares,
		PolicyInterval: o.policyInterval, MaxTopics: limits.Topics, MaxSubscriptions: limits.SubscriptionsPerTopic,
	})
	if err != nil {
		s.replicator.Close()
		return nil, err
	}
	collector := s.topics.Collector(!o.SumTopics)
	if err := metrics.Register(collector); err != nil {
		s.topics.Close(ctx)
		s.replicator.Close()
		return nil, fmt.Errorf("registering the topics' metrics: %w", err)
	}
	s.replicator.SetRetired(o.Catalog.Regions.Retired)
	s.replicator.Serve(s.topics)
	s.tombstones = tombstones.Start(tombstones.Options{
		Node: o.Node, Catalog: o.Catalog, Storage: o.Storage, Links: o.Links, Logger: logger, Ownership: s.topics.Ownership(),
		PruneChanges: func(ctx context.Context) error { return admin.PruneAuditRecords(ctx, o.Node.Store(), o.Catalog) },
	})
	s.failover = failover.Start(failover.Options{
		Node: o.Node, Catalog: o.Catalog, Links: o.Links, Topics: s.topics, Auth: o.Auth, Logger: logger, Second: o.moveSecond,
		Record: func(ctx context.Context, name names.Namespace, report policy.MoveReport) error {
			return admin.RecordMove(ctx, o.Node.Store(), name, report)
		},
	})

	maxMessageSize, keepAlive := cmp.Or(o.MaxMessageSize, 5<<20), cmp.Or(o.KeepAlive, 30*time.Second)
	relay := binary.Relayed(o.Node.Listen(binary.RelayService))
	s.pulsar = binary.Serve(nonNilListeners(o.Pulsar, o.PulsarTLS, relay), binary.Options{
		ConnLimiter: limits.pulsarConnLimiter(logger), MaxAttached: limits.ProducersAndConsumers,
		Topics: s.topics, Catalog: o.Catalog, Auth: o.Auth, Logger: logger, Outdated: s.failover.ConnectionIsStale,
		MaxMessageSize: maxMessageSize, KeepAlive: keepAlive,
		PublishBuffer: cmp.Or(o.PublishBuffer, budget.Publishing()), Memory: budget,
	})
	buffers := append(s.pulsar.Collectors(), isolation.Check{
		Node: o.Node, Storage: o.Storage, Catalog: o.Catalog,
	}, admin.IssuerCollector(o.Catalog))
	buffers = append(buffers, shareCollector(shares), s.failover)
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"cluster": o.Node.Region()}, metrics)
	labelled.MustRegister(buffers...)
	s.unregister = func() {
		metrics.Unregister(collector)
		for _, c := range buffers {
			labelled.Unregister(c)
		}
	}
	s.sockets = websocket.New(websocket.Options{
		Node: o.Node, Topics: s.topics, MaxMessageSize: maxMessageSize, KeepAlive: keepAlive,
		Secured: o.Auth != nil, Memory: shares, Logger: logger,
	})
	s.http = admin.Serve(nonNilListeners(o.HTTP, o.HTTPS), admin.Options{
		ConnLimiter: limits.httpConnLimiter(logger),
		Node:        o.Node, Catalog: o.Catalog, Links: o.Links, Storage: o.Storage,
		Topics: s.topics, Sockets: s.sockets, Failover: s.failover, Metrics: metrics, Probes: o.Probes,
		Auth: o.Auth, Logger: logger,
	})
	return s, nil
}

func nonNilListeners(listeners ...net.Listener) []net.Listener {
	return slices.DeleteFunc(listeners, func(l net.Listener) bool { return l == nil })
}

// Close hands the bundles over and closes their topics. The ports close last,
// so clients get their receipts and can look up the new owners. When ctx ends,
// it stops being graceful.
func (s *Server) Close(ctx context.Context) {
	s.unregister()
	s.tombstones.Close()
	s.failover.Close()
	s.sockets.Close() // first, so that their acks reach this node's topics
	s.topics.Close(ctx)
	s.replicator.Close()
	s.pulsar.Close(ctx)
	s.http.Close(ctx)
}
