package admin

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/internal/clientport"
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

// listener is the one whose port the request came to.
func (r *request) listener() string { return clientport.ListenerOfRequest(r.Request) }

// redirect sends a request on to another region, at the address of the listener that it came by.
func (r *request) redirect(to lookup.Endpoint, uri string) (http.Handler, error) {
	to, err := to.Via(r.listener())
	if err != nil {
		return nil, err
	}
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
	asked := cmp.Or(r.query.Get("listenerName"), r.Header.Get("X-Pulsar-ListenerName"))
	owner, err := h.Lookup.Resolve(r.ctx, lookup.Request{
		Topic: name, Redirected: r.boolQuery("authoritative"), Listener: cmp.Or(asked, r.listener()),
		CanRedial: h.Lookup.IsSingleAddress(r.listener()) && r.isDirect(),
		Stale:     func() bool { return h.Failover.ConnectionIsStale(name.Namespace, time.Now().Add(-r.connectionAge())) },
	})
	if owner.Redirect {
		query := url.Values{"authoritative": {"true"}}
		if asked != "" {
			query.Set("listenerName", asked)
		}
		return r.redirect(h.Lookup.AddressesOf(owner.Name), r.URL.EscapedPath()+"?"+query.Encode())
	}
	if owner.Dialled {
		// An HTTP lookup cannot say "keep to your address", but the port that it came to serves both protocols.
		owner = owner.AtHost(r.dialledAddress())
		owner.HTTP, owner.HTTPS = "http://"+r.dialledAddress(), "https://"+r.dialledAddress()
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

// isDirect reports whether the client's own connection has brought the request. A proxy that speaks HTTP, such as a node
// that is no broker, would not carry the binary protocol.
func (r *request) isDirect() bool {
	proxied := slices.ContainsFunc([]string{"Forwarded", "Via", "X-Forwarded-For", schemeHeader}, func(name string) bool { return r.Header.Get(name) != "" })
	return !proxied && !fromNode(r.Context()) && r.Host != ""
}

// dialledAddress is the host:port in the client's URL.
func (r *request) dialledAddress() string {
	dialled, port := url.URL{Host: r.Host}, "80"
	if r.TLS != nil {
		port = "443"
	}
	return net.JoinHostPort(dialled.Hostname(), cmp.Or(dialled.Port(), port))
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
	if listener := cmp.Or(r.query.Get("listenerName"), r.listener()); listener != "" {
		if _, err := h.Lookup.AddressesOf(home).Via(listener); err != nil {
			return nil, err
		}
		region.Pulsar, region.PulsarTLS = region.Listeners[listener], ""
		if strings.HasPrefix(region.Pulsar, "pulsar+ssl://") {
			region.Pulsar, region.PulsarTLS = "", region.Pulsar
		}
	}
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
