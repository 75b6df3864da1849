package admin

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/lookup"
)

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
		return nil, preconditionFailed("region %s serves this topic, and its cluster has no %s:// service URL to send the request to", to.Name, r.scheme())
	}
	return http.RedirectHandler(address+uri, http.StatusTemporaryRedirect), nil
}

// lookUp names the owner itself, so a client is redirected only to another region.
func (a *api) lookUp(r *request) (any, error) {
	name, err := r.topic()
	if err != nil {
		return nil, err
	}
	if listener := cmp.Or(r.query.Get("listenerName"), r.Header.Get("X-Pulsar-ListenerName")); listener != "" {
		return nil, statusErrorf(http.StatusNotImplemented, "there is no listener %.200q: named listeners are not implemented", listener)
	}
	owner, err := a.Lookup.Resolve(r.ctx, lookup.Request{
		Topic: name, Redirected: r.boolQuery("authoritative"),
		Stale: func() bool { return a.Failover.ConnectionIsStale(name.Namespace, time.Now().Add(-r.connectionAge())) },
	})
	if owner.Redirect {
		return r.redirect(owner, r.URL.EscapedPath()+"?authoritative=true")
	}
	if errors.Is(err, lookup.ErrStale) {
		return r.reconnectResponse(), nil
	}
	// A client reads only the URL of the kind that it came by.
	if err == nil && owner.Pulsar == "" && r.scheme() == "http" {
		return nil, preconditionFailed("node %s has the topic, and is reached only at %s: use an https:// or pulsar+ssl:// service URL", owner.Name, owner.PulsarTLS)
	}
	// The C++ client needs the keys for TLS even when they are empty.
	return jsonObject{
		"brokerUrl": owner.Pulsar, "nativeUrl": owner.Pulsar, "httpUrl": owner.HTTP,
		"brokerUrlTls": owner.PulsarTLS, "httpUrlTls": owner.HTTPS,
	}, err
}

func (a *api) lookUpBundle(r *request) (any, error) {
	name, _, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	bundles, err := a.Ownership.Bundles(r.ctx, name.Namespace.String())
	for _, bundle := range bundles {
		if bundle.Contains(name.String()) {
			return plainText(bundle.String()), nil
		}
	}
	return nil, cmp.Or(err, fmt.Errorf("no bundle holds topic %s", name))
}
