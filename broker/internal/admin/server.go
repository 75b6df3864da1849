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

// Options are the parts of a node that the API works on. One that is no broker has only Node and the last five. Serve
// fills in RPC.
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
	o.RPC = adminrpc.NewClient(o.Node)
	s, operations := &Server{rpc: o.RPC, running: tasks.NewGroup()}, ops.New(&o.Options)
	find := finder{o.Node, o.Catalog, o.Ownership, o.Lookup, operations.Reader}
	local := &localHandlers{find, metricsSource{o.Metrics, o.TopicMetrics, o.Logger}}
	api := &router{
		finder: find, local: local.routes(), access: authorizer{finder: find, auth: o.Auth}, running: s.running.Context(),
		metadataMemory: o.MetadataMemory, audit: o.Audit, logger: o.Logger,
	}
	var nodes net.Listener
	if o.Catalog == nil {
		api.relay = &relay{node: o.Node, rpc: s.rpc, running: s.running, logger: o.Logger}
	} else {
		reporter := &status.Reporter{Options: &o.Options, Failover: o.Failover}
		operations.Deletes.ServePeers()
		reporter.ServePeers()
		api.routes, api.access.issuers = brokerRoutes(o, find, operations, reporter), o.Catalog.Issuers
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
		Handler: handler, ConnState: tracker.connState, ConnContext: tracker.connContext,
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

// connTracker counts the HTTP server's connections against the node's limit. Those from other nodes were counted by
// the node that accepted them.
type connTracker struct {
	limiter *admission.ConnLimiter
	conns   sync.Map // of net.Conn to *trackedConn
}

type trackedConn struct {
	admission.Ticket
	upgraded bool
}

// These are the keys of a connection's *trackedConn, and of the time when it was opened.
type (
	trackedConnKey struct{}
	connectedAtKey struct{}
)

func (t *connTracker) connContext(ctx context.Context, socket net.Conn) context.Context {
	ctx = context.WithValue(ctx, connectedAtKey{}, time.Now())
	if fromNode(ctx) || t.limiter == nil {
		return ctx
	}
	tracked := &trackedConn{Ticket: t.limiter.Admit(socket, false)}
	t.conns.Store(socket, tracked)
	return context.WithValue(ctx, trackedConnKey{}, tracked)
}

func (t *connTracker) connState(socket net.Conn, state http.ConnState) {
	if state != http.StateClosed && state != http.StateHijacked {
		return
	}
	if tracked, ok := t.conns.LoadAndDelete(socket); ok && state == http.StateClosed {
		tracked.(*trackedConn).Release()
	} else if ok {
		tracked.(*trackedConn).upgraded = true // the server reports no further state, so the handler returns the ticket when it ends
	}
}

// middleware answers 503 on a connection that is over the limit, and closes it. The node's own routes, such as health,
// are still served.
func (t *connTracker) middleware(api *router) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tracked, counted := r.Context().Value(trackedConnKey{}).(*trackedConn)
		if !counted {
			api.ServeHTTP(w, r)
			return
		}
		defer func() {
			if tracked.upgraded {
				tracked.Release()
			}
		}()
		if tracked.Refusal != nil {
			w.Header().Set("Connection", "close")
			if _, _, local := findRoute(api.local, r.Method, pathSegments(r.URL)); !local {
				// This bypasses writeResponse, which would log every refusal.
				writeJSON(w, http.StatusServiceUnavailable, jsonObject{"reason": tracked.Refusal.Error()})
				return
			}
		}
		api.ServeHTTP(w, r)
	})
}

// connectionAgeHeader has the age of the client's connection to a node that only relays.
const connectionAgeHeader = "X-Geminga-Connection-Age"

// connectionAge is how long ago the client dialled.
func (r *request) connectionAge() time.Duration {
	if fromNode(r.Context()) {
		age, _ := time.ParseDuration(r.Header.Get(connectionAgeHeader)) // a node of version 1 does not say
		return age
	}
	if opened, ok := r.Context().Value(connectedAtKey{}).(time.Time); ok {
		return time.Since(opened)
	}
	return 0
}
