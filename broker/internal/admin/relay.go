package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httputil"
	"net/url"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/logs"
)

// commonNameHeader has the common name in the certificate of a caller whose request is only relayed. It is trusted only
// on the port between nodes.
const commonNameHeader = "X-Geminga-Certified"

// relay passes requests on to a broker, from a node that is none.
type relay struct{ *services }

// pass tries the next broker at each attempt, since any will do.
func (h relay) pass(r *request) (answer any, _ error) {
	turn := rand.IntN(1 << 16)
	var unanswered error
	err := adminrpc.Retry(r.ctx, r.caller, func() (err error) {
		brokers := h.Node.LiveBrokers()
		if len(brokers) == 0 {
			return fmt.Errorf("node %s is no broker, and is in touch with none", h.Node.Self().Name)
		}
		turn++
		answer, err = h.passTo(r, brokers[turn%len(brokers)])
		if errors.Is(err, adminrpc.ErrNoAnswer) && r.Method != http.MethodGet {
			unanswered = err // the broker may have applied it, and would then refuse the repeat
			return nil
		}
		return err
	})
	return answer, cmp.Or(err, unanswered)
}

func (h relay) passTo(r *request, to cluster.Member) (adminrpc.Response, error) {
	header := r.Header.Clone()
	presentCaller(header, r.Request)
	header.Set(schemeHeader, r.scheme())
	header.Set(connectionAgeHeader, r.connectionAge().String())
	// The broker holds a browser's origin against the host.
	answer, err := h.RPC.Send(r.ctx, to, r.line(), r.Host, header, r.body)
	if err == nil && answer.Header.Get("Location") == r.URL.RequestURI() {
		return r.reconnectResponse(), nil // the broker has closed only this node's connection
	}
	if err == nil && answer.Status == http.StatusServiceUnavailable && r.Method == http.MethodGet {
		err = answer.Refusal(to)
	}
	return answer, err
}

// line is the method and the URI, with which another node is asked the same.
func (r *request) line() string { return r.Method + " " + r.URL.RequestURI() }

// presentCaller gives the broker, which authenticates the caller, what the caller presented and nothing of ours.
func presentCaller(header http.Header, r *http.Request) {
	header.Del(adminrpc.CallerHeader)
	header.Set(commonNameHeader, url.PathEscape(auth.CommonName(r.TLS)))
}

func (h relay) socket() http.Handler {
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = "http", "node"
			presentCaller(r.Out.Header, r.In)
		},
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: h.RPC.DialAnyBroker, ResponseHeaderTimeout: readTimeout},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			h.writeResponse(w, r, nil, fmt.Errorf("node %s is no broker, and cannot reach one: %w", h.Node.Self().Name, err))
		},
		ErrorLog: logs.ForHTTP(h.Logger),
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The server no longer closes a connection once it is upgraded.
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		done := make(chan struct{})
		if h.running.Go(func(closing context.Context) {
			defer close(done)
			defer context.AfterFunc(closing, cancel)()
			proxy.ServeHTTP(w, r.WithContext(ctx))
		}) {
			<-done
		}
	})
}
