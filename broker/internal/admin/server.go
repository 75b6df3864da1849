package admin

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/admission"
	"github.com/geminga-mq/geminga/broker/internal/audit"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/broker/internal/websocket"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/logs"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/probes"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// shutdownGrace is how long Close lets requests finish. The topics are closed by then, so none has much left to do.
	shutdownGrace = time.Second
	readTimeout   = time.Minute
	writeTimeout  = 2 * time.Minute
	// changeTimeout leaves time to delete or unload a namespace of many thousand topics.
	changeTimeout = 10 * time.Minute
)

// Options are the parts of a node that the API works on. One that is no broker has only Node and the last five.
type Options struct {
	ops.Options
	Audit          *audit.Log
	Events         *events.Service
	Failover       *failover.Service
	Sockets        *websocket.Gateway
	MetadataMemory *memory.Share
	TopicMetrics   func() iter.Seq[*dto.MetricFamily]

	Metrics     prometheus.Gatherer    // may be nil
	Probes      *probes.Probes         // may be nil
	Auth        *auth.Authenticator    // if nil, every caller is a superuser
	ConnLimiter *admission.ConnLimiter // may be nil
	Logger      *slog.Logger
}

// Server answers clients on a node's HTTP ports, and the region's other nodes on the port between nodes.
type Server struct {
	http    *http.Server
	rpc     *adminrpc.Client
	running *tasks.Group // ends the changes under way, and the WebSockets being relayed
	serving sync.WaitGroup
}

// fromNodeKey is the key of a context's value: whether a request came through the port between nodes.
type fromNodeKey struct{}

func fromNode(ctx context.Context) bool { return ctx.Value(fromNodeKey{}) == true }

// Serve starts answering, and takes over the listeners. Without a catalog the node is no broker, and relays every
// request that is not about itself.
func Serve(listeners []net.Listener, o Options) *Server {
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if o.Metrics == nil {
		o.Metrics = prometheus.Gatherers{}
	}
	s := &Server{rpc: adminrpc.NewClient(o.Node), running: tasks.NewGroup()}
	find := finder{node: o.Node, catalog: o.Catalog}
	local := &localHandlers{find: find, node: o.Node, metrics: metricsSource{o.Metrics, o.TopicMetrics, o.Logger}}
	api := &router{
		local: local.routes(), access: authorizer{auth: o.Auth, catalog: o.Catalog, find: find}, running: s.running.Context(),
		node: o.Node, catalog: o.Catalog, metadataMemory: o.MetadataMemory, lookup: o.Lookup, audit: o.Audit, logger: o.Logger,
	}
	var nodes net.Listener
	if o.Catalog == nil {
		api.relay = &relay{name: o.Node.Self().Name, rpc: s.rpc, running: s.running, logger: o.Logger}
	} else {
		api.routes, api.access.issuers = s.startBroker(o), o.Catalog.Issuers
		nodes = o.Node.Listen(adminrpc.Service)
		listeners = append([]net.Listener{nodes}, listeners...)
	}
	tracker := &connTracker{limiter: o.ConnLimiter}
	// Probes are answered before the connection limit applies: a node at its limit is still alive.
	state, limited := cmp.Or(o.Probes, new(probes.Probes)), tracker.middleware(api)
	state.Started(api, local.checkHealth)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !state.Answer(w, r) {
			limited.ServeHTTP(w, r)
		}
	})
	s.http = &http.Server{
		Handler: handler, ConnState: tracker.connState,
		ConnContext: func(ctx context.Context, socket net.Conn) context.Context {
			return tracker.connContext(withConnectedAt(ctx), socket)
		},
		BaseContext: func(l net.Listener) context.Context {
			return context.WithValue(context.Background(), fromNodeKey{}, l == nodes)
		},
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		WriteTimeout:      writeTimeout,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          logs.ForHTTP(o.Logger),
	}
	for _, listener := range listeners {
		s.serving.Go(func() {
			if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				o.Logger.Error("an HTTP port has stopped serving", "address", listener.Addr().String(), "error", err)
			}
		})
	}
	return s
}

// startBroker starts answering other regions, and returns a broker's routes.
func (s *Server) startBroker(o Options) []route {
	operations := ops.New(s.rpc, o.Options)
	reporter := &status.Reporter{
		Node: o.Node, Ownership: o.Ownership, Catalog: o.Catalog, Links: o.Links, Storage: o.Storage, Topics: o.Topics,
		Losses: o.Losses, Failover: o.Failover, RPC: s.rpc,
	}
	operations.Deletes.ServePeers()
	reporter.ServePeers()
	return brokerRoutes(o, operations, reporter, s.rpc)
}

// Close closes the listeners, and then the connections.
func (s *Server) Close(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, shutdownGrace)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		s.http.Close()
	}
	s.running.Stop()
	s.serving.Wait()
	s.rpc.Close()
}
