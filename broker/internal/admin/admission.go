package admin

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"sync"

	"github.com/geminga-mq/geminga/broker/internal/admission"
)

// connTracker keeps the count of an HTTP server's connections. Those from other nodes were counted where they came in.
type connTracker struct {
	limiter *admission.ConnLimiter
	conns   sync.Map // of net.Conn to *visit
}

type trackedConn struct {
	admission.Ticket
	upgraded bool
}

type trackedConnKey struct{}

func (d *connTracker) connContext(ctx context.Context, socket net.Conn) context.Context {
	if relayed, _ := ctx.Value(fromNodeKey{}).(bool); relayed || d.limiter == nil {
		return ctx
	}
	v := &trackedConn{Ticket: d.limiter.Admit(socket, false)}
	d.conns.Store(socket, v)
	return context.WithValue(ctx, trackedConnKey{}, v)
}

func (d *connTracker) connState(socket net.Conn, state http.ConnState) {
	if state != http.StateClosed && state != http.StateHijacked {
		return
	}
	if v, ok := d.conns.LoadAndDelete(socket); ok && state == http.StateClosed {
		v.(*trackedConn).Release()
	} else if ok {
		v.(*trackedConn).upgraded = true // the server reports no more of it, and its handler lasts as long as it does
	}
}

// middleware answers the one request of a connection that is turned away. A full node still tells of its health.
func (d *connTracker) middleware(a *api) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		v, counted := r.Context().Value(trackedConnKey{}).(*trackedConn)
		if !counted {
			a.ServeHTTP(w, r)
			return
		}
		defer func() {
			if v.upgraded {
				v.Release()
			}
		}()
		if v.Refusal != nil {
			w.Header().Set("Connection", "close")
			if _, _, own := findRoute(nodeLocalRoutes, r.Method, pathSegments(r.URL)); !own {
				// Not through an error, which would be logged for each.
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusServiceUnavailable)
				_ = json.NewEncoder(w).Encode(map[string]string{"reason": v.Refusal.Error()}) // the client has gone
				return
			}
		}
		a.ServeHTTP(w, r)
	})
}
