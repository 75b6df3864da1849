package admin

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/admission"
)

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

type trackedConnKey struct{}

func (t *connTracker) connContext(ctx context.Context, socket net.Conn) context.Context {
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

type connectedAtKey struct{}

func withConnectedAt(ctx context.Context) context.Context {
	return context.WithValue(ctx, connectedAtKey{}, time.Now())
}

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
