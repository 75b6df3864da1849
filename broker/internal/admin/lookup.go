package admin

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// lookupHandlers say where clients are to go, and move them between regions.
type lookupHandlers struct{ *services }

func (h *lookupHandlers) routes() []route {
	const path = "/lookup/v2/topic/persistent/{tenant}/{namespace}/{topic}"
	const move = gemingaV1 + "/failover/{tenant}/{namespace}"
	return []route{
		on(get+path, mayLookUp, with((*request).topic, h.lookUp)),
		on(get+path+"/bundle", mayLookUp, with(h.findTopic, h.lookUpBundle)),
		on(get+move, tenantAdmin, show(h.findNamespace, func(n policy.Namespace) any { return h.Catalog.Failovers.Get(n.Name) })),
		on(post+move, tenantAdmin, with(h.findNamespace, h.stepFailover), notAudited, allowedWhenFull), // a move records its own stages
		on(get+move+"/serviceUrl", mayList, with(h.findNamespace, h.getServiceURL)),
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
	owner, err := h.Lookup.Resolve(r.ctx, lookup.Request{
		Topic: name, Redirected: r.boolQuery("authoritative"),
		Stale: func() bool { return h.Failover.ConnectionIsStale(name.Namespace, time.Now().Add(-r.connectionAge())) },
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
	bundles, err := h.Ownership.Bundles(r.ctx, t.Name.Namespace.String())
	for _, bundle := range bundles {
		if bundle.Contains(t.Name.String()) {
			return plainText(bundle.String()), nil
		}
	}
	return nil, cmp.Or(err, fmt.Errorf("no bundle holds topic %s", t.Name))
}

// reconnectResponse answers a lookup on a connection that is older than the last move. It redirects to the lookup's own
// URL and closes the connection. So the client dials its service URL again, and reaches the region that its load
// balancer or DNS leads to now.
func (r *request) reconnectResponse() adminrpc.Response {
	return adminrpc.Response{Status: http.StatusTemporaryRedirect, Header: http.Header{"Location": {r.URL.RequestURI()}, "Connection": {"close"}}}
}

func (h *lookupHandlers) stepFailover(r *request, namespace policy.Namespace) (any, error) {
	q := adminapi.MoveRequest{By: r.role()}
	err := r.decodeObject(jsonObject{
		"from": &q.From, "to": &q.To, "undo": &q.Undo, "force": &q.Force, "dryRun": &q.DryRun, "skipChecks": &q.SkipChecks, "follow": &q.Follow,
	})
	if err != nil {
		return nil, err
	}
	return h.Failover.Step(r.ctx, namespace.Name, q)
}

// getServiceURL answers the polls of the Java client's ControlledClusterFailover with the address of the region that
// serves the clients of this one, or of the one in the query. The client reconnects whenever the answer differs, so it
// has every host. Without the keys for credentials and trusted certificates, the client keeps its own.
func (h *lookupHandlers) getServiceURL(r *request, n policy.Namespace) (any, error) {
	home := h.Catalog.Failovers.Get(n.Name).Home(cmp.Or(r.query.Get("region"), h.Node.Region()))
	if !n.ServedIn(home) {
		return nil, errcode.Invalid.Errorf("namespace %s is not served in region %.255q: name the clients' own region, as in ?region=us-west", n.Name, home)
	}
	region, _ := h.Catalog.Regions.Get(home)
	// A client that asked over TLS is never told to send its credentials without it.
	url, key := region.PulsarTLS, "brokerServiceUrlTls"
	if r.scheme() != "https" {
		url, key = cmp.Or(region.Pulsar, region.PulsarTLS), "brokerServiceUrl"
	}
	if url == "" {
		return nil, errcode.Invalid.Errorf("region %s serves namespace %s, and its cluster has no %s", home, n.Name, key)
	}
	return jsonObject{"serviceUrl": url}, nil
}
