package admin

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

// lookupHandlers tell clients that have an HTTP service URL where a topic is.
type lookupHandlers struct {
	find      finder
	lookup    *lookup.Resolver
	ownership *cluster.Ownership
	failover  *failover.Service
}

func (h *lookupHandlers) routes() []route {
	const path = "/lookup/v2/topic/persistent/{tenant}/{namespace}/{topic}"
	return []route{
		on(get+path, mayLookUp, with((*request).topic, h.lookUp)),
		on(get+path+"/bundle", mayLookUp, with(h.find.topic, h.lookUpBundle)),
	}
}

// schemeHeader says how the client came, when a balancer or another node stands in between. Nothing is
// allowed or kept secret by it.
const schemeHeader = "X-Forwarded-Proto"

func (r *request) scheme() string {
	own := "http"
	if r.TLS != nil {
		own = "https"
	}
	return cmp.Or(r.Header.Get(schemeHeader), own)
}

// redirect sends a request on to another region.
func (r *request) redirect(to lookup.Endpoint, uri string) (http.Handler, error) {
	address := to.HTTP
	if r.scheme() == "https" {
		address = to.HTTPS
	}
	if address == "" {
		return nil, errcode.Invalid.Errorf("region %s serves this topic, and its cluster has no %s:// service URL to send the request to", to.Name, r.scheme())
	}
	return http.RedirectHandler(address+uri, http.StatusTemporaryRedirect), nil
}

// lookUp names the owner itself, so a client is redirected only to another region.
func (h *lookupHandlers) lookUp(r *request, name names.Topic) (any, error) {
	if listener := cmp.Or(r.query.Get("listenerName"), r.Header.Get("X-Pulsar-ListenerName")); listener != "" {
		return nil, errcode.Unsupported.Errorf("there is no listener %.200q: named listeners are not implemented", listener)
	}
	owner, err := h.lookup.Resolve(r.ctx, lookup.Request{
		Topic: name, Redirected: r.boolQuery("authoritative"),
		Stale: func() bool { return h.failover.ConnectionIsStale(name.Namespace, time.Now().Add(-r.connectionAge())) },
	})
	if owner.Redirect {
		return r.redirect(owner, r.URL.EscapedPath()+"?authoritative=true")
	}
	if errors.Is(err, lookup.ErrStale) {
		return r.reconnectResponse(), nil
	}
	// A client reads only the URL of the kind that it came by.
	if err == nil && owner.Pulsar == "" && r.scheme() == "http" {
		return nil, errcode.Invalid.Errorf("node %s has the topic, and is reached only at %s: use an https:// or pulsar+ssl:// service URL", owner.Name, owner.PulsarTLS)
	}
	// The C++ client needs the keys for TLS even when they are empty.
	return jsonObject{
		"brokerUrl": owner.Pulsar, "nativeUrl": owner.Pulsar, "httpUrl": owner.HTTP,
		"brokerUrlTls": owner.PulsarTLS, "httpUrlTls": owner.HTTPS,
	}, err
}

func (h *lookupHandlers) lookUpBundle(r *request, t ops.Topic) (any, error) {
	name := t.Name
	bundles, err := h.ownership.Bundles(r.ctx, name.Namespace.String())
	for _, bundle := range bundles {
		if bundle.Contains(name.String()) {
			return plainText(bundle.String()), nil
		}
	}
	return nil, cmp.Or(err, fmt.Errorf("no bundle holds topic %s", name))
}

// reconnectResponse answers a lookup on a connection that is older than the last move. It redirects to the lookup's own
// URL and closes the connection. So the client dials its service URL again, and reaches the region that its load
// balancer or DNS leads to now.
func (r *request) reconnectResponse() adminrpc.Response {
	return adminrpc.Response{Status: http.StatusTemporaryRedirect, Header: http.Header{"Location": {r.URL.RequestURI()}, "Connection": {"close"}}}
}
