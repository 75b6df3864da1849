package admin

import (
	"log/slog"
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/websocket"
)

// socketHandlers serve the WebSocket API.
type socketHandlers struct {
	sockets *websocket.Gateway
	logger  *slog.Logger
}

func (h *socketHandlers) routes() []route {
	const path = "/persistent/{tenant}/{namespace}/{topic}"
	return []route{
		on(get+"/ws/v2/producer"+path, mayProduce, h.serve(websocket.Producer)),
		on(get+"/ws/v2/consumer"+path+"/{subscription}", mayConsume, h.serve(websocket.Consumer)),
		on(get+"/ws/v2/reader"+path, mayConsume, h.serve(websocket.Reader)),
	}
}

func isSocket(r *http.Request) bool {
	return r.Method == http.MethodGet && pathSegments(r.URL)[0] == "ws"
}

func (h *socketHandlers) serve(role websocket.Role) handler {
	return func(r *request) (_ any, err error) {
		asked := websocket.Request{Role: role, Credentials: r.credentials}
		asked.Topic, err = r.topic()
		if err == nil && role == websocket.Consumer {
			asked.Subscription, err = r.subscription()
		}
		// A socket outlasts the time that a request has.
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if err := h.sockets.Serve(w, r, asked); err != nil {
				writeResponse(h.logger, w, r, nil, websocket.Kind(err).Wrap(err))
			}
		}), err
	}
}
