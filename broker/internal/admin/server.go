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
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/broker/internal/websocket"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/logs"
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

// Options are the parts of a node that the API works on. One that is no broker has only Node and the last six. Serve
// fills in RPC.
type Options struct {
	ops.Options
	Failover     *failover.Service
	Sockets      *websocket.Gateway
	TopicMetrics func() iter.Seq[*dto.MetricFamily]

	Metrics     prometheus.Gatherer    // may be nil
	Probes      *probes.Probes         // may be nil
	Auth        *auth.Authenticator    // if nil, every caller is a superuser
	ConnLimiter *admission.ConnLimiter // may be nil
	Stop        func()                 // asks the node to stop, and does not wait; may be nil
	Logger      *slog.Logger
}

// services are what every handler works with. On a node that is no broker, the operations and the reporter are of no use.
type services struct {
	Options
	ops      ops.Operations
	reporter *status.Reporter
	running  *tasks.Group // ends the changes under way, and the WebSockets being relayed
}

// Server answers clients on a node's HTTP ports, and the region's other nodes on the port between nodes.
type Server struct {
	http     *http.Server
	services *services
	serving  sync.WaitGroup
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
	shared := &services{o, ops.New(&o.Options), &status.Reporter{Options: &o.Options, Failover: o.Failover}, tasks.NewGroup()}
	s, local := &Server{services: shared}, &localHandlers{shared}
	api := &router{services: shared, local: local.routes(), access: authorizer{services: shared}}
	var nodes net.Listener
	if o.Catalog != nil {
		shared.ops.Deletes.ServePeers()
		shared.reporter.ServePeers()
		api.routes, api.access.issuers = brokerRoutes(shared), o.Catalog.Issuers
		nodes = o.Node.Listen(adminrpc.Service)
		listeners = append([]net.Listener{nodes}, listeners...)
	}
	tracker := &connTracker{limiter: o.ConnLimiter}
	// Probes are answered before the connection limit applies: a node at its limit is still alive.
	state := cmp.Or(o.Probes, new(probes.Probes))
	state.Started(api, local.checkHealth)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !state.Answer(w, r) {
			api.serveWithinLimit(w, r)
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
	s.services.running.Stop()
	s.serving.Wait()
	s.services.RPC.Close()
}

// connTracker counts the HTTP server's connections against the node's limit. Those from other nodes were counted by
// the node that accepted them.
type connTracker struct {
	limiter *admission.ConnLimiter
	conns   sync.Map // of net.Conn to *trackedConn
}

type trackedConn struct {
	admission.Ticket // zero if it is not counted
	opened           time.Time
	upgraded         bool
}

type trackedConnKey struct{}

func (t *connTracker) connContext(ctx context.Context, socket net.Conn) context.Context {
	tracked := &trackedConn{opened: time.Now()}
	if !fromNode(ctx) && t.limiter != nil {
		tracked.Ticket = t.limiter.Admit(socket, false)
		t.conns.Store(socket, tracked)
	}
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

// serveWithinLimit answers 503 on a connection that is over the limit, and closes it. The node's own routes, such as
// health, are still served.
func (h *router) serveWithinLimit(w http.ResponseWriter, r *http.Request) {
	tracked := r.Context().Value(trackedConnKey{}).(*trackedConn)
	defer func() {
		if tracked.upgraded {
			tracked.Release()
		}
	}()
	if tracked.Refusal != nil {
		w.Header().Set("Connection", "close")
		if _, _, local := findRoute(h.local, r.Method, pathSegments(r.URL)); !local {
			// This bypasses writeResponse, which would log every refusal.
			writeJSON(w, http.StatusServiceUnavailable, jsonObject{"reason": tracked.Refusal.Error()})
			return
		}
	}
	h.ServeHTTP(w, r)
}

// connectionAgeHeader has the age of the client's connection to a node that only relays.
const connectionAgeHeader = "X-Geminga-Connection-Age"

func (r *request) connectionAge() time.Duration {
	if fromNode(r.Context()) {
		age, _ := time.ParseDuration(r.Header.Get(connectionAgeHeader)) // a node of version 1 does not say
		return age
	}
	if tracked, ok := r.Context().Value(trackedConnKey{}).(*trackedConn); ok {
		return time.Since(tracked.opened)
	}
	return 0
}
