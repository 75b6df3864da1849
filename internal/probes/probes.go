// Package probes answers /healthz and /readyz on a node's HTTP ports, from the moment that they are open.
// Anybody may ask, so an answer says nothing but yes or no.
package probes

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/logs"
)

// Any other request that comes before the node has started waits for it, within these bounds.
const (
	maxWait    = 20 * time.Second // less than clients wait, so that they hear the reason
	maxWaiting = 1024
)

// Probes knows whether a node is starting, serving or stopping. The zero value serves no port itself.
type Probes struct {
	api      atomic.Pointer[api]
	stopping atomic.Bool
	awaited  atomic.Pointer[<-chan struct{}]

	startupServer *http.Server
	serving       sync.WaitGroup
	started       chan struct{}
	waiting       atomic.Int64
}

type api struct {
	http.Handler
	check func(context.Context) error
}

// Start stands in for the API on the listeners that are not nil, until Started.
func Start(logger *slog.Logger, listeners ...net.Listener) *Probes {
	p := &Probes{started: make(chan struct{})}
	p.startupServer = &http.Server{
		Handler: http.HandlerFunc(p.serveDuringStartup), ErrorLog: logs.ForHTTP(logger),
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: 2 * time.Minute, WriteTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
	}
	p.startupServer.SetKeepAlivesEnabled(false)
	for _, listener := range listeners {
		if listener != nil {
			p.serving.Go(func() { _ = p.startupServer.Serve(borrowedListener{listener, p}) })
		}
	}
	return p
}

// borrowedListener is a listener that goes back to the API's own server once there is one.
type borrowedListener struct {
	net.Listener
	probes *Probes
}

// Accept cannot be called off once it waits, so the startup server takes one more connection after Started.
func (b borrowedListener) Accept() (net.Conn, error) {
	if b.probes.api.Load() != nil {
		return nil, net.ErrClosed
	}
	return b.Listener.Accept()
}

func (borrowedListener) Close() error { return nil }

func (p *Probes) serveDuringStartup(w http.ResponseWriter, r *http.Request) {
	if p.Answer(w, r) {
		return
	}
	defer p.waiting.Add(-1)
	if p.waiting.Add(1) <= maxWaiting {
		select {
		case <-p.started:
		case <-r.Context().Done():
		case <-time.After(maxWait):
		}
	}
	if api := p.api.Load(); api != nil {
		api.ServeHTTP(w, r)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusServiceUnavailable)
	_, _ = io.WriteString(w, `{"reason":"the node is still starting: its log says what it waits for"}`) // the client has gone
}

// Started gives the requests that wait to the API, and makes the node ready whenever check passes.
func (p *Probes) Started(handler http.Handler, check func(context.Context) error) {
	p.api.Store(&api{handler, check})
	if p.started != nil {
		close(p.started)
	}
}

// ReadyAfter keeps a node that has started unready until a channel is closed. It serves meanwhile.
func (p *Probes) ReadyAfter(closed <-chan struct{}) { p.awaited.Store(&closed) }

// Stopping makes the node unready for good.
func (p *Probes) Stopping() { p.stopping.Store(true) }

// Answer reports whether the request was a probe, and so has been answered.
func (p *Probes) Answer(w http.ResponseWriter, r *http.Request) bool {
	if !slices.Contains([]string{"/healthz", "/readyz"}, r.URL.Path) {
		return false
	}
	// Any method will do: load balancers send GET, HEAD or OPTIONS.
	status, text := http.StatusOK, "ok\n"
	if r.URL.Path == "/readyz" && !p.ready(r.Context()) {
		status, text = http.StatusServiceUnavailable, "not ready\n"
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, text) // the client has gone
	return true
}

func (p *Probes) ready(ctx context.Context) bool {
	if awaited := p.awaited.Load(); awaited != nil {
		select {
		case <-*awaited:
		default:
			return false
		}
	}
	api := p.api.Load()
	return api != nil && !p.stopping.Load() && api.check(ctx) == nil
}

// Close ends the startup server's connections. The listeners must be closed first.
func (p *Probes) Close() {
	p.serving.Wait()
	_ = p.startupServer.Close() // it has no listener left to fail on
}
