// Package broker serves a node's topics to Pulsar clients: the binary protocol on one port, and the admin API,
// WebSockets, lookups and metrics over HTTP on another.
//
// It holds no logic of its own. [Start] builds the node's services, the topic registry on those, and the frontends on
// that. [Server.Close] stops them in an order that lets clients get their last receipts. [Proxy] serves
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
	"github.com/geminga-mq/geminga/broker/internal/admission"
	"github.com/geminga-mq/geminga/broker/internal/binary"
	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/groups"
	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/losses"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/broker/internal/tombstones"
	"github.com/geminga-mq/geminga/broker/internal/websocket"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/probes"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

type Options struct {
	// The node's other parts, which must outlive the server.
	Node    *cluster.Node
	Storage *storage.Service
	Catalog *policy.Catalog
	Links   *geo.Links

	// The listeners are the server's to close once Start has succeeded. Any may
	// be nil. PulsarTLS and HTTPS must give TLS connections.
	Pulsar, PulsarTLS, HTTP, HTTPS net.Listener
	// The same for the ports that serve both protocols, from a clientport.Mux.
	SharedPulsar, SharedHTTP net.Listener
	// SingleAddress names the listeners whose clients reach every broker through one address. The default one is "".
	SingleAddress []string
	// Probes has answered on HTTP and HTTPS while the node started. It may be nil.
	Probes *probes.Probes
	// Auth tells who callers are. If it is nil, each is a superuser.
	Auth *auth.Authenticator
	// Stop is called when an admin asks the node to stop. It must not wait for that. If it is nil, that is refused.
	Stop func()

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

type Server struct {
	topics *registry.Registry
	// These stop the parts that the registry is built on, and those that are built on it.
	below, above stops
	pulsar       *binary.Server
	http         *admin.Server
}

// stops holds what ends each part that has been started.
type stops []func()

func (s *stops) add(stop func()) { *s = append(*s, stop) }

// run ends the parts, last first.
func (s stops) run() {
	for _, stop := range slices.Backward(s) {
		stop()
	}
}

// Start takes up this node's topics and opens its ports.
func Start(ctx context.Context, o Options) (*Server, error) {
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	o.Metrics = cmp.Or(o.Metrics, prometheus.NewRegistry())
	o.Limits = o.Limits.withDefaults()
	o.Shares = cmp.Or(o.Shares, memory.Budget(o.MemoryBudget).Shares())

	s := &Server{}
	parts, err := s.startServices(ctx, o)
	if err != nil {
		s.below.run()
		return nil, err
	}
	parts.Schemas.Serve()
	parts.Losses.Serve(s.topics)
	parts.Replicator.Serve(s.topics)

	topicMetrics := stats.NewCollector(o.Node.Region(), !o.SumTopics, s.topics.Loaded)
	if err := o.Metrics.Register(topicMetrics); err != nil {
		s.closeTopics(ctx)
		return nil, fmt.Errorf("registering the topics' metrics: %w", err)
	}
	s.above.add(func() { o.Metrics.Unregister(topicMetrics) })
	consumerGroups, err := groups.Start(ctx, o.Node, groups.Grace, o.Logger)
	if err != nil {
		s.closeTopics(ctx)
		return nil, err
	}
	s.above.add(consumerGroups.Close)
	s.startFrontends(o, parts, topicMetrics, consumerGroups)
	return s, nil
}

// startServices starts what the registry is built on, and then the registry.
func (s *Server) startServices(ctx context.Context, o Options) (p registry.Options, err error) {
	region, logger := o.Node.Region(), o.Logger
	o.Catalog.Tenants.ChargeMemoryTo(o.Shares.Metadata)
	p = registry.Options{
		Node: o.Node, Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Memory: o.Shares, Logger: logger,
		PolicyInterval: o.policyInterval, MaxTopics: o.Limits.Topics, MaxSubscriptions: o.Limits.SubscriptionsPerTopic,
	}
	p.Replicator = replicator.New(o.Links, o.Node.RegionVersion, o.Catalog.Regions.Retired, memory.Budget(o.MemoryBudget), logger)
	s.below.add(p.Replicator.Close)

	p.Directory = directory.New(region, o.Catalog, o.Storage, logger)
	s.below.add(p.Directory.Close)
	p.Leases = home.Start(home.Options{Node: o.Node, Catalog: o.Catalog, Links: o.Links, Logger: logger})
	s.below.add(p.Leases.Close)
	p.Rules = rules.NewResolver(region, o.Catalog, p.Leases.Lease)

	p.Events, err = events.Start(ctx, o.Node, o.Catalog, o.Shares.Metadata, logger)
	if err != nil {
		return p, fmt.Errorf("finding the namespaces that have topic policies: %w", err)
	}
	s.below.add(p.Events.Close)

	p.Schemas, err = schema.Open(ctx, schema.Options{
		Node: o.Node, Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Memory: o.Shares.Metadata, Logger: logger,
		Rules: func(ctx context.Context, name names.Topic) (schema.Rules, error) {
			if err := p.Directory.CheckServed(ctx, name); err != nil {
				return schema.Rules{}, err
			}
			own, err := p.Events.Read(ctx, name)
			return p.Rules.Schema(name, own), err
		},
	})
	if err != nil {
		return p, fmt.Errorf("reading the topics' schemas: %w", err)
	}
	s.below.add(p.Schemas.Close)

	p.Losses, err = losses.Start(ctx, losses.Options{
		Region: region, Storage: o.Storage, Catalog: o.Catalog, Links: o.Links, Schemas: p.Schemas, Logger: logger,
	})
	if err != nil {
		return p, fmt.Errorf("reading what the topics have lost: %w", err)
	}
	s.below.add(p.Losses.Close)

	p.IDs, err = messageid.StartRegions(ctx, o.Node, o.Links, logger)
	if err != nil {
		return p, fmt.Errorf("reading the clock of message ids: %w", err)
	}
	s.below.add(p.IDs.Close)

	p.Deletions = deletion.Start(deletion.Options{
		Region: region, Catalog: o.Catalog, Storage: o.Storage, Directory: p.Directory, Events: p.Events, Schemas: p.Schemas,
		Unloadable: p.Losses.BlocksLoading, Logger: logger,
	})
	s.below.add(p.Deletions.Close)

	p.UnreachableIssuers = o.Auth.UnreachableIssuers
	s.topics, err = registry.Start(ctx, p)
	if err != nil {
		return p, fmt.Errorf("taking up this node's bundles: %w", err)
	}
	return p, nil
}

// startFrontends starts what is built on the registry, and opens the ports.
func (s *Server) startFrontends(o Options, p registry.Options, topicMetrics *stats.Collector, consumerGroups *groups.Coordinator) {
	logger, budget := o.Logger, memory.Budget(o.MemoryBudget)
	resolver, stopResolver := lookup.Start(s.topics, o.SingleAddress)
	s.below.add(stopResolver)

	maxMessageSize, keepAlive := cmp.Or(o.MaxMessageSize, 5<<20), cmp.Or(o.KeepAlive, 30*time.Second)
	sockets := websocket.New(websocket.Options{
		Node: o.Node, Lookup: resolver, Directory: p.Directory, MaxMessageSize: maxMessageSize, KeepAlive: keepAlive,
		Secured: o.Auth != nil, Memory: o.Shares, Logger: logger,
	})
	s.above.add(sockets.Close) // before the topics close, so that their acks reach this node's
	moves := failover.Start(failover.Options{Options: p, Topics: s.topics, Auth: o.Auth, Second: o.moveSecond})
	s.above.add(moves.Close)
	s.above.add(tombstones.Start(s.topics))

	relay := binary.RelayListener{Listener: o.Node.Listen(binary.RelayService)}
	s.pulsar = binary.Serve(nonNilListeners(o.Pulsar, o.PulsarTLS, o.SharedPulsar, relay), binary.Options{
		ConnLimiter: o.Limits.connLimiter("Pulsar", pulsarFileShare, logger), MaxAttached: o.Limits.ProducersAndConsumers,
		Node: o.Node, Topics: s.topics, Lookup: resolver, Directory: p.Directory, Catalog: o.Catalog, Groups: consumerGroups,
		Auth: o.Auth, Logger: logger, Outdated: moves.ConnectionIsStale, MaxMessageSize: maxMessageSize, KeepAlive: keepAlive,
		PublishBuffer: cmp.Or(o.PublishBuffer, budget.Publishing()), Memory: budget, Relays: len(o.SingleAddress) > 0,
	})
	labelled := prometheus.WrapRegistererWith(prometheus.Labels{"cluster": o.Node.Region()}, o.Metrics)
	refusals := prom.Gauge("geminga_refusing_producers", "Namespaces, and topics of this node, that refuse producers because remoteAcks exceeds their peers, or because they are kept after a delete.",
		func() int { return len(s.topics.Refusals()) })
	issuers := prom.Gauge("geminga_issuers_unreachable", "Issuers whose tokens this node has refused in the last 5 minutes, because it has never been able to fetch their keys.",
		func() int { return len(o.Auth.UnreachableIssuers()) })
	shared := prom.Gauge("geminga_listener_shared_addresses", "Addresses that several brokers advertise for a named listener that lacks singleAddress.",
		func() int { return len(resolver.SharedAddresses()) })
	for _, c := range append(slices.Concat(s.pulsar.Collectors(), s.topics.Ownership().Collectors()), refusals, issuers, shared, status.PolicyCollector(p), shareCollector(o.Shares), moves, p.Losses) {
		labelled.MustRegister(c)
		s.above.add(func() { labelled.Unregister(c) })
	}
	s.http = admin.Serve(nonNilListeners(o.HTTP, o.HTTPS, o.SharedHTTP), admin.Options{
		Options:      ops.Options{Options: p, Ownership: s.topics.Ownership(), Topics: s.topics, Lookup: resolver},
		TopicMetrics: topicMetrics.Metrics, Sockets: sockets, Failover: moves,
		Metrics: o.Metrics, Probes: o.Probes, Auth: o.Auth, Stop: o.Stop, Logger: logger, ConnLimiter: o.Limits.connLimiter("HTTP", httpFileShare, logger),
	})
}

func nonNilListeners(listeners ...net.Listener) []net.Listener {
	return slices.DeleteFunc(listeners, func(l net.Listener) bool { return l == nil })
}

// Close hands the bundles over and closes their topics. The ports close last,
// so clients get their receipts and can look up the new owners. When ctx ends,
// it stops being graceful.
func (s *Server) Close(ctx context.Context) {
	s.closeTopics(ctx)
	s.pulsar.Close(ctx)
	s.http.Close(ctx)
}

func (s *Server) closeTopics(ctx context.Context) {
	s.above.run()
	s.topics.Close(ctx)
	s.below.run()
}

// Limits bound how many things clients can have on one node. A zero takes the default.
type Limits struct {
	// Connections bounds those of the binary protocol, and apart from them those of HTTP; 20,000.
	Connections int
	// ConnectionsPerAddress does the same for each IP address; no limit.
	ConnectionsPerAddress int
	// ProducersAndConsumers bounds them together; 500,000.
	ProducersAndConsumers int
	// Topics is how many the node has loaded when it stops making them for clients; 100,000.
	Topics int
	// SubscriptionsPerTopic holds whatever a policy says; 10,000.
	SubscriptionsPerTopic int
}

func (l Limits) withDefaults() Limits {
	l.Connections, l.ProducersAndConsumers = cmp.Or(l.Connections, 20_000), cmp.Or(l.ProducersAndConsumers, 500_000)
	l.Topics, l.SubscriptionsPerTopic = cmp.Or(l.Topics, 100_000), cmp.Or(l.SubscriptionsPerTopic, 10_000)
	return l
}

// The two frontends are counted apart, so that an operator can still reach a node that clients have filled. Each may
// have this fraction of the open files, which leaves a quarter to storage and the other nodes.
const pulsarFileShare, httpFileShare = 2, 4

func (l Limits) connLimiter(protocol string, fileShare int, logger *slog.Logger) *admission.ConnLimiter {
	limits := admission.Limits{Total: l.withDefaults().Connections, PerAddress: l.ConnectionsPerAddress, FileShare: fileShare}
	return admission.NewConnLimiter(protocol, limits, cmp.Or(logger, slog.New(slog.DiscardHandler)))
}

// Proxy serves the HTTP ports of a node that is no broker. It answers for its own health and metrics,
// and passes every other request to a live broker. Of the options it takes Node, HTTP, HTTPS, Probes, Auth,
// Limits, Logger and Metrics. Stop closes the listeners.
func Proxy(o Options) (stop func()) {
	server := admin.Serve(nonNilListeners(o.HTTP, o.HTTPS), admin.Options{
		Options: ops.Options{Options: registry.Options{Node: o.Node}}, ConnLimiter: o.Limits.connLimiter("HTTP", httpFileShare, o.Logger),
		Metrics: cmp.Or(o.Metrics, prometheus.NewRegistry()), Probes: o.Probes, Auth: o.Auth, Stop: o.Stop, Logger: o.Logger,
	})
	return func() { server.Close(context.Background()) }
}

var (
	shareLimitDesc   = prometheus.NewDesc("geminga_memory_share_limit_bytes", "Size of a share of memoryBudget that is charged to tenants.", []string{"share"}, nil)
	shareUsedDesc    = prometheus.NewDesc("geminga_memory_share_used_bytes", "What tenants hold of the share.", []string{"share"}, nil)
	shareLimitedDesc = prometheus.NewDesc("geminga_memory_share_limited_tenants", "Tenants that hold so much of the share that they are refused or paused.", []string{"share"}, nil)
)

func shareCollector(shares memory.Shares) prometheus.CollectorFunc {
	return func(out chan<- prometheus.Metric) {
		for _, share := range shares.All() {
			out <- prometheus.MustNewConstMetric(shareLimitDesc, prometheus.GaugeValue, float64(share.Limit()), share.Name())
			out <- prometheus.MustNewConstMetric(shareUsedDesc, prometheus.GaugeValue, float64(share.Used()), share.Name())
			out <- prometheus.MustNewConstMetric(shareLimitedDesc, prometheus.GaugeValue, float64(len(share.NearlyFull())), share.Name())
		}
	}
}
