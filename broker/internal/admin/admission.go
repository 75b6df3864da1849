package admin

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"sync"

	"github.com/geminga-mq/geminga/broker/internal/admission"
)

// doorman keeps the count of an HTTP server's connections. Those from other nodes were counted where they came in.
type doorman struct {
	door   *admission.Door
	visits sync.Map // of net.Conn to *visit
}

type visit struct {
	admission.Ticket
	upgraded bool
}

type visitKey struct{}

func (d *doorman) arrive(ctx context.Context, socket net.Conn) context.Context {
	if relayed, _ := ctx.Value(fromNode{}).(bool); relayed || d.door == nil {
		return ctx
	}
	v := &visit{Ticket: d.door.Enter(socket, false)}
	d.visits.Store(socket, v)
	return context.WithValue(ctx, visitKey{}, v)
}

func (d *doorman) change(socket net.Conn, state http.ConnState) {
	if state != http.StateClosed && state != http.StateHijacked {
		return
	}
	if v, ok := d.visits.LoadAndDelete(socket); ok && state == http.StateClosed {
		v.(*visit).Return()
	} else if ok {
		v.(*visit).upgraded = true // the server reports no more of it, and its handler lasts as long as it does
	}
}

// before answers the one request of a connection that is turned away. A full node still tells of its health.
func (d *doorman) before(a *api) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		v, counted := r.Context().Value(visitKey{}).(*visit)
		if !counted {
			a.ServeHTTP(w, r)
			return
		}
		defer func() {
			if v.upgraded {
				v.Return()
			}
		}()
		if v.Refusal != nil {
			w.Header().Set("Connection", "close")
			if _, _, own := findRoute(ownRoutes, r.Method, segments(r.URL)); !own {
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
