package admin

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"sync"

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
	if relayed, _ := ctx.Value(fromNodeKey{}).(bool); relayed || t.limiter == nil {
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
func (t *connTracker) middleware(a *api) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tracked, counted := r.Context().Value(trackedConnKey{}).(*trackedConn)
		if !counted {
			a.ServeHTTP(w, r)
			return
		}
		defer func() {
			if tracked.upgraded {
				tracked.Release()
			}
		}()
		if tracked.Refusal != nil {
			w.Header().Set("Connection", "close")
			if _, _, own := findRoute(nodeLocalRoutes, r.Method, pathSegments(r.URL)); !own {
				// This bypasses writeResponse, which would log every refusal.
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusServiceUnavailable)
				_ = json.NewEncoder(w).Encode(map[string]string{"reason": tracked.Refusal.Error()}) // the client has gone
				return
			}
		}
		a.ServeHTTP(w, r)
	})
}
