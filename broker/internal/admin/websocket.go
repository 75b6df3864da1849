package admin

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"

	"github.com/geminga-mq/geminga/broker/internal/websocket"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/logs"
)

const socketTopic = "/persistent/{tenant}/{namespace}/{topic}"

// socketRoutes are the WebSocket API.
var socketRoutes = []route{
	{get, "/ws/v2/producer" + socketTopic, mayProduce, serveSocket(websocket.Producer)},
	{get, "/ws/v2/consumer" + socketTopic + "/{subscription}", mayConsume, serveSocket(websocket.Consumer)},
	{get, "/ws/v2/reader" + socketTopic, mayConsume, serveSocket(websocket.Reader)},
}

func isSocket(r *http.Request) bool { return r.Method == get && pathSegments(r.URL)[0] == "ws" }

func serveSocket(role websocket.Role) func(*api, *request) (any, error) {
	return func(a *api, r *request) (_ any, err error) {
		asked := websocket.Request{Role: role, Credentials: r.credentials}
		asked.Topic, err = r.topic()
		if err == nil && role == websocket.Consumer {
			asked.Subscription, err = r.subscription()
		}
		// A socket outlasts the time that a request has.
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if err := a.Sockets.Serve(w, r, asked); err != nil {
				a.writeResponse(w, r, nil, statusErrorf(websocket.Status(err), "%v", err))
			}
		}), err
	}
}

// relaySocket passes a socket on to a broker, from a node that is none.
func (a *api) relaySocket() http.Handler {
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "node"
			r.Out.Header.Del(callerHeader)
			r.Out.Header.Set(commonNameHeader, url.PathEscape(auth.CommonName(r.In.TLS)))
		},
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: a.dialAnyBroker, ResponseHeaderTimeout: readTimeout},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			a.writeResponse(w, r, nil, fmt.Errorf("node %s is no broker, and cannot reach one: %w", a.Node.Self().Name, err))
		},
		ErrorLog: logs.ForHTTP(a.Logger),
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The server no longer closes a connection once it is upgraded.
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		done := make(chan struct{})
		if a.running.Go(func(closing context.Context) {
			defer close(done)
			defer context.AfterFunc(closing, cancel)()
			proxy.ServeHTTP(w, r.WithContext(ctx))
		}) {
			<-done
		}
	})
}

func (a *api) dialAnyBroker(ctx context.Context, _, _ string) (conn net.Conn, err error) {
	brokers := a.brokers()
	err = errors.New("none is up")
	for _, i := range rand.Perm(len(brokers)) {
		if conn, err = a.dial(ctx, brokers[i].Name, nodeService); err == nil {
			break
		}
	}
	return conn, err
}
