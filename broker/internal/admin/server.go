package admin

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/logs"
	"github.com/geminga-mq/geminga/internal/probes"
)

const (
	// shutdownGrace is how long Close lets requests finish. The topics are closed by then, so none has much left to do.
	shutdownGrace = time.Second
	writeTimeout  = 2 * time.Minute
)

// Server answers clients on a node's HTTP ports, and the region's other nodes on the port between nodes.
type Server struct {
	http    *http.Server
	api     *api
	serving sync.WaitGroup
}

// fromNodeKey is the key of a context's value: whether a request came through the port between nodes.
type fromNodeKey struct{}

// Serve starts answering, and takes over the listeners. Without a catalog the node is no broker, and relays every
// request that is not about itself.
func Serve(listeners []net.Listener, o Options) *Server {
	a, tracker := newAPI(o), &connTracker{limiter: o.ConnLimiter}
	var nodes net.Listener
	if !a.relayOnly {
		a.replicationWaiters.listen(o.Links, o.Catalog)
		geo.HandleRPC(o.Links, deleteCheckSubject, a.handleDeleteCheck)
		geo.HandleRPC(o.Links, linksSubject, a.localLinks)
		nodes = o.Node.Listen(nodeService)
		listeners = append([]net.Listener{nodes}, listeners...)
	}
	// Probes are answered before the connection limit applies: a node at its limit is still alive.
	state, limited := cmp.Or(o.Probes, new(probes.Probes)), tracker.middleware(a)
	state.Started(a, a.checkHealth)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !state.Answer(w, r) {
			limited.ServeHTTP(w, r)
		}
	})
	s := &Server{api: a, http: &http.Server{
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
		ErrorLog:          logs.ForHTTP(a.Logger),
	}}
	for _, listener := range listeners {
		s.serving.Go(func() {
			if err := s.http.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				a.Logger.Error("an HTTP port has stopped serving", "address", listener.Addr().String(), "error", err)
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
	s.api.running.Stop()
	s.serving.Wait()
}
