// Package node wires the parts of one node together.
//
// [Start] reads the credentials, locks the data folder, opens the ports, joins the region, and then starts storage, the
// catalog, the links and the broker, as the node's roles need. [Node.Close] stops them in reverse.
package node

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/config"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/probes"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// handOverTimeout bounds a graceful stop. What is not closed by then is recovered by its next owner.
const handOverTimeout = 20 * time.Second

type Node struct {
	// Ready is closed once the node has what it missed while it was down, so that another may be stopped.
	Ready <-chan struct{}
	// Failed gives the reason once the node can no longer serve. It is then to be closed.
	Failed <-chan error
	// StopAsked is closed once an admin has asked the node to stop.
	StopAsked chan struct{}

	self     cluster.Member
	probes   *probes.Probes
	metrics  *prometheus.Registry
	labelled prometheus.Registerer // puts metrics under the region's name, as Pulsar has all of its own
	shares   memory.Shares
	closers  []func() error
}

// Start returns once the node serves.
func Start(ctx context.Context, cfg config.Config, logger *slog.Logger) (*Node, error) {
	ready := make(chan struct{})
	close(ready) // a node that stores nothing has missed nothing
	n := &Node{Ready: ready, StopAsked: make(chan struct{})}
	if err := n.start(ctx, cfg, logger); err != nil {
		_ = n.Close() // the first error is the one to tell
		return nil, err
	}
	return n, nil
}

func (n *Node) start(ctx context.Context, cfg config.Config, logger *slog.Logger) error {
	// What an operator most often gets wrong comes first, before anything is written.
	trust, err := n.loadCredentials(cfg, logger)
	if err != nil {
		return err
	}
	unlock, err := lockFolder(cfg.DataDir, cfg.Region, cfg.Node)
	if err != nil {
		return err
	}
	n.closers = append(n.closers, unlock)
	trust.auth.SaveKeySetsIn(filepath.Join(cfg.DataDir, "key-sets"))
	entry := cfg.Self()
	n.self = cluster.Member{Name: cfg.Node, Rack: entry.Rack, Broker: entry.Is(config.RoleBroker), Bookie: entry.Is(config.RoleBookie)}
	ports, err := listen(cfg, trust.clients, &n.self)
	if err != nil {
		return err
	}
	sharedPulsar, sharedHTTP := ports.sharedListeners()
	listeners, singleAddress := namedListeners(cfg)
	n.probes = probes.Start(logger, ports.http, ports.https, sharedHTTP)
	n.onClose(n.probes.Close)
	n.onClose(ports.close)

	n.metrics = prometheus.NewRegistry()
	n.labelled = prometheus.WrapRegistererWith(prometheus.Labels{"cluster": cfg.Region}, n.metrics)
	n.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	n.enforceMemoryBudget(cfg.MemoryBudget, logger)

	member, err := cluster.Join(ctx, cluster.Options{
		MemoryBudget: int64(cfg.MemoryBudget), PublishBuffer: int64(cfg.Broker.PublishBuffer),
		Region: cfg.Region, Self: n.self, NamedListeners: listeners, Listener: ports.node, Identity: trust.identity, Logger: logger,
		Metadata: trust.metadata(cfg), Dir: filepath.Join(cfg.DataDir, "metadata"),
	})
	if err != nil {
		return err
	}
	n.onClose(member.Close)
	n.Failed = member.Failed()
	n.labelled.MustRegister(regionCollector{member, trust.certificates})
	ctx = cluster.Starting(ctx)

	var logs *storage.Service
	if n.self.Broker || n.self.Bookie {
		logs, err = storage.Open(ctx, storage.Options{
			Node: member, Dir: filepath.Join(cfg.DataDir, "ledgers"), Logger: logger, Metrics: n.labelled,
			Copies: cfg.Storage.Copies, RepairDelay: time.Duration(cfg.Storage.RepairDelay), UnsubscribedRetention: time.Duration(cfg.Storage.UnsubscribedRetention),
			CacheSize: int64(cfg.Storage.CacheSize), LedgerSize: int64(cfg.Storage.LedgerSize), VolumeSize: int64(cfg.Storage.VolumeSize),
			DiskReserve: int64(cfg.Storage.DiskReserve), DiskLimit: int64(cfg.Storage.DiskLimit),
			MemoryBudget: int64(cfg.MemoryBudget), PublishBuffer: int64(cfg.Broker.PublishBuffer),
		})
		if err != nil {
			return err
		}
		n.closers = append(n.closers, logs.Close)
		n.Ready = logs.CaughtUp()
		n.probes.ReadyAfter(n.Ready)
	}
	options := broker.Options{
		Limits: broker.Limits{
			Connections: cfg.Broker.MaxConnections, ConnectionsPerAddress: cfg.Broker.MaxConnectionsPerAddress,
			ProducersAndConsumers: cfg.Broker.MaxProducersAndConsumers, Topics: cfg.Broker.MaxTopics, SubscriptionsPerTopic: cfg.Broker.MaxSubscriptionsPerTopic,
		},
		Node: member, Storage: logs, Auth: trust.auth, Logger: logger, Metrics: n.metrics, SumTopics: !cfg.Metrics.PerTopic,
		Pulsar: ports.pulsar, PulsarTLS: ports.pulsarTLS, HTTP: ports.http, HTTPS: ports.https, Probes: n.probes,
		Stop:         sync.OnceFunc(func() { close(n.StopAsked) }),
		SharedPulsar: sharedPulsar, SharedHTTP: sharedHTTP, SingleAddress: singleAddress,
		MaxMessageSize: int(cfg.Broker.MaxMessageSize), KeepAlive: time.Duration(cfg.Broker.KeepAlive),
		MemoryBudget: int64(cfg.MemoryBudget), Shares: n.shares, PublishBuffer: int64(cfg.Broker.PublishBuffer),
	}
	if n.self.Broker {
		return n.startBroker(ctx, cfg, trust, options)
	}
	n.onClose(broker.Proxy(options))
	return nil
}

// startBroker adds the parts that only a broker has, the catalog and the links, and starts it.
func (n *Node) startBroker(ctx context.Context, cfg config.Config, trust credentials, o broker.Options) (err error) {
	o.Catalog, err = policy.OpenCatalog(ctx, o.Node.Store(), cfg.Region, o.Logger)
	if err != nil {
		return err
	}
	n.onClose(o.Catalog.Close)
	if err := o.Catalog.Seed(ctx, seed(cfg, n.self)); err != nil {
		return err
	}

	o.Links, err = geo.Start(ctx, geo.Options{
		Region: cfg.Region, Node: cfg.Node, Listen: cfg.Listen.Geo, Dial: dialAddresses(cfg),
		Mesh: o.Node, URLs: cfg.External.NATS, Catalog: o.Catalog, Logger: o.Logger, Metrics: n.labelled,
		Identity: trust.identity, ExternalTLS: trust.nats, CredentialsFile: cfg.External.NATSCredentialsFile,
		MemoryBudget: int64(cfg.MemoryBudget), MaxBandwidth: int64(cfg.Broker.MaxLinkBandwidth),
	})
	if err != nil {
		return err
	}
	n.onClose(o.Links.Close)

	server, err := broker.Start(ctx, o)
	if err != nil {
		return err
	}
	n.onClose(func() {
		ctx, cancel := context.WithTimeout(context.Background(), handOverTimeout)
		defer cancel()
		server.Close(ctx)
	})
	return nil
}

func (n *Node) onClose(closer func()) {
	n.closers = append(n.closers, func() error { closer(); return nil })
}

// PulsarURLs returns where clients reach the binary protocol: nowhere, if the node is no broker.
func (n *Node) PulsarURLs() []string { return nonEmpty(n.self.Pulsar, n.self.PulsarTLS) }

// HTTPURLs returns where clients reach the admin API.
func (n *Node) HTTPURLs() []string { return nonEmpty(n.self.HTTP, n.self.HTTPS) }

func nonEmpty(texts ...string) []string {
	return slices.DeleteFunc(texts, func(text string) bool { return text == "" })
}

// Close stops the parts in the reverse of the order they started in.
func (n *Node) Close() (err error) {
	if n.probes != nil {
		n.probes.Stopping()
	}
	for _, closer := range slices.Backward(n.closers) {
		err = errors.Join(err, closer())
	}
	n.closers = nil
	return err
}
