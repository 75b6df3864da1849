package admin

import (
	"cmp"
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/websocket"
)

type socketHandlers struct{ *services }

func (h *socketHandlers) routes() []route {
	const path = "/persistent/{tenant}/{namespace}/{topic}"
	return []route{
		on(get+"/ws/v2/producer"+path, mayProduce, h.serve(websocket.Producer), readsOwnQuery),
		on(get+"/ws/v2/consumer"+path+"/{subscription}", mayConsume, h.serve(websocket.Consumer), readsOwnQuery),
		on(get+"/ws/v2/reader"+path, mayConsume, h.serve(websocket.Reader), readsOwnQuery),
	}
}

func isSocket(r *http.Request) bool {
	return r.Method == http.MethodGet && pathSegments(r.URL)[0] == "ws"
}

func (h *socketHandlers) serve(role websocket.Role) handler {
	return func(r *request) (any, error) {
		name, err := r.topic()
		subscription, badName := r.subscription()
		asked := websocket.Request{Role: role, Credentials: r.credentials, Topic: name, Subscription: subscription}
		// A socket outlasts the time that a request has.
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if err := h.Sockets.Serve(w, r, asked); err != nil {
				h.writeResponse(w, r, nil, websocket.Kind(err).Wrap(err))
			}
		}), cmp.Or(err, badName)
	}
}
