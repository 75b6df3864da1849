package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/audit"
	"github.com/geminga-mq/geminga/broker/internal/console"
	"github.com/geminga-mq/geminga/broker/internal/input"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
)

// router takes a request through the steps that all routes share.
type router struct {
	*services
	local   []route // about the node that is asked, so even one that is no broker answers them itself
	routes  []route // none if it is no broker
	access  authorizer
	origins http.CrossOriginProtection
}

func (h *router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if console.Serve(w, r) {
		return
	}
	result, err := h.serve(w, r)
	h.writeResponse(w, r, result, err)
}

func (h *router) serve(w http.ResponseWriter, r *http.Request) (any, error) {
	// A web page could otherwise post to a node on its reader's loopback.
	if err := h.origins.Check(r); err != nil {
		return nil, errcode.Forbidden.Wrap(err)
	}
	ctx, cancel := requestContext(h.running.Context(), w, r)
	defer cancel()
	req := &request{Request: r, ctx: ctx, query: input.NewReader(r.URL)}
	path := h.translateV1Path(req, pathSegments(r.URL))
	route, values, found := findRoute(h.local, r.Method, path)
	var fresh bool
	var err error
	if !found && h.Catalog == nil {
		if isSocket(r) {
			return relay{h.services}.socket(), nil
		}
		req.body, err = readBody(w, r)
		if err != nil {
			return nil, err
		}
		return relay{h.services}.pass(req)
	}
	if !found {
		route, values, found = findRoute(h.routes, r.Method, path)
		// An admin's next call may reach another node than the last did. The other routes must answer
		// while the metadata store does not.
		fresh = found && (path[0] == "admin" || path[0] == "lookup" || values["tenant"] != "")
	}
	if !found || isTransactionCoordinatorPath(path) {
		route = on("", authenticated, unknownRoute, allowedWhenFull)
	}
	req.pathValues = values
	h.decodePlusAsSpace(req, route)
	if err := h.access.authorize(req, route.needs, fresh); err != nil {
		return nil, err
	}
	if req.caller.Superuser {
		req.ctx = registry.ForSuperuser(req.ctx)
	}
	req.body, err = readBody(w, r)
	if err != nil {
		return nil, err
	}
	if redirect, err := h.redirectToServingRegion(req, route); redirect != nil || err != nil {
		return redirect, err
	}
	if err := h.checkMetadataSpace(req, route); err != nil {
		return nil, err
	}
	result, err := route.handle(req)
	if _, wrongType := errors.AsType[wrongTypeError](err); wrongType && path[0] == "admin" {
		return nil, errcode.NotFound.Wrap(err)
	}
	if err == nil && !route.is(readsOwnQuery) {
		req.query.Needless("authoritative") // Pulsar's brokers add it as they redirect to each other, and here any node answers
		req.noteUnreadBody()
		req.query.Warn(w.Header())
	}
	if err == nil && r.Method != http.MethodGet && !route.is(notAudited) && !req.caller.Forwarded {
		h.writeAuditRecord(req, route)
	}
	return result, err
}

// requestContext cancels a read when its caller hangs up. A change has many steps, so it runs to its end unless the
// server stops. Its connection stays counted meanwhile, so the limit on connections also bounds the changes under way.
func requestContext(server context.Context, w http.ResponseWriter, r *http.Request) (context.Context, context.CancelFunc) {
	if r.Method == http.MethodGet {
		return context.WithTimeout(r.Context(), readTimeout)
	}
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(changeTimeout + writeTimeout)) // if not, only the answer is lost
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), changeTimeout)
	stop := context.AfterFunc(server, cancel)
	return ctx, func() { stop(); cancel() }
}

// decodePlusAsSpace takes a "+" in the path for a space, within the name of a topic or a subscription. That is how the Java
// and Go clients write one, and how Pulsar reads it. Elsewhere, as in a role, it stays a plus.
func (h *router) decodePlusAsSpace(r *request, matched route) {
	escaped := r.URL.EscapedPath()
	if !strings.Contains(escaped, "+") {
		return
	}
	spaced := &url.URL{RawPath: strings.ReplaceAll(escaped, "+", "%20")}
	spaced.Path, _ = url.PathUnescape(spaced.RawPath) // EscapedPath is always valid
	values, _ := matched.match(r.Method, h.translateV1Path(r, pathSegments(spaced)))
	for _, key := range []string{"topic", "subscription"} {
		if value, named := values[key]; named {
			r.pathValues[key] = value
		}
	}
}

// redirectToServingRegion returns a redirect for a request about a topic that is pinned to another region, and
// otherwise nil. A witness region, which only votes on a namespace's home, also redirects what clients ask before a
// lookup.
func (h *router) redirectToServingRegion(r *request, matched route) (http.Handler, error) {
	namespace, err := r.namespace()
	switch {
	case err == nil && matched.is(askedBeforeLookup) && h.Catalog.Terms.IsWitnessFor(namespace):
		return r.redirect(h.Lookup.RegionToAsk(r.ctx, namespace), r.URL.RequestURI())
	case r.pathValues["topic"] == "":
		return nil, nil
	case err != nil:
		return nil, err
	}
	region, elsewhere := h.Lookup.PinnedElsewhere(namespace)
	if !elsewhere {
		return nil, nil
	}
	return r.redirect(region, r.URL.RequestURI())
}

// checkMetadataSpace refuses a call that adds to a metadata store which is full, or to a tenant's metadata that fills its memory.
func (h *router) checkMetadataSpace(r *request, matched route) error {
	if (r.Method != http.MethodPut && r.Method != http.MethodPost) || matched.is(allowedWhenFull) || r.caller.Forwarded {
		return nil
	}
	if tenant := r.pathValues["tenant"]; tenant != "" {
		if err := h.Memory.Metadata.CheckRoom(tenant); err != nil {
			return errcode.Invalid.Errorf("%v: delete namespaces, topics or schemas that it does not need", err)
		}
	}
	err := h.Node.Store().CheckRoom(r.ctx)
	if errors.Is(err, cluster.ErrFull) {
		return errcode.NoSpace.Wrap(err)
	}
	return err
}

func (h *router) writeAuditRecord(r *request, matched route) {
	kind, record := audit.Catalog, audit.Record{ChangedBy: r.role(), Tenant: r.pathValues["tenant"], Method: r.Method}
	if namespace, err := r.namespace(); err == nil {
		record.Namespace = namespace.String()
	}
	var path []string
	for _, part := range matched.pattern[2:] { // what follows the API's name and version
		if part == "{tenant}" || part == "{namespace}" {
			path = nil
		} else if name, variable := strings.CutPrefix(part, "{"); variable {
			path = append(path, r.pathValues[strings.TrimSuffix(name, "}")])
		} else {
			path = append(path, part)
		}
	}
	if r.auditValue != "" {
		record.Value = r.auditValue
	} else if !matched.is(secretBody) && !r.hasNoBody() {
		record.Value = strings.TrimSpace(string(r.body))
	}
	switch {
	case matched.is(auditedForTopic):
		kind = audit.Topics
	case matched.is(auditedForSubscription):
		kind = audit.Subscriptions
	case matched.is(auditedWithSection):
		path = slices.Insert(path, 0, matched.pattern[2])
	}
	if kind != audit.Catalog {
		// Without its domain, the delete of a topic would read as the removal of a policy of that name.
		path = slices.Insert(path, 0, cmp.Or(r.pathValues["domain"], "persistent"))
		if r.boolQuery("force") {
			record.Value = cmp.Or(record.Value, "force=true")
		}
	} else if quota := r.query.Get("backlogQuotaType"); quota != "" {
		path = append(path, quota)
	}
	record.Policy = strings.Join(path, "/")
	if err := (audit.Log{Node: h.Node}).Write(r.ctx, kind, record); err != nil {
		h.Logger.Warn("an admin call took effect, but could not be recorded", "role", r.role(), "method", r.Method, "path", r.URL.EscapedPath(), "error", err)
	}
}

func unknownRoute(r *request) (any, error) {
	path := pathSegments(r.URL)
	if feature := unsupportedFeature(path); feature != "" {
		return nil, errcode.Unsupported.Errorf("%s not supported", feature)
	}
	if slices.Contains([]string{"admin", "lookup", "ws", "console", "geminga"}, path[0]) {
		return nil, errcode.Unsupported.Errorf("%s %.200s is not implemented", r.Method, r.URL.EscapedPath())
	}
	return nil, errcode.NotFound.Errorf("there is nothing at %.200s: the admin API is under %s", r.URL.EscapedPath(), v2)
}

// notImplementedBecause answers a route that describes a part of Pulsar which has no counterpart here.
func notImplementedBecause(reason string) handler {
	return func(*request) (any, error) { return nil, errcode.Unsupported.Errorf("%s", reason) }
}

// isTransactionCoordinatorPath reports whether a path is what a client with transactions and an HTTP service URL asks for first.
func isTransactionCoordinatorPath(path []string) bool {
	return slices.Equal(path, []string{"admin", "v2", "persistent", "pulsar", "system", "transaction_coordinator_assign", "partitions"})
}

// unsupportedFeature names the part of Pulsar that a path with no route belongs to, with its verb, if it is one that Geminga lacks.
func unsupportedFeature(path []string) string {
	if len(path) < 3 || path[0] != "admin" {
		return ""
	}
	switch section := path[2]; {
	case section == "transactions", isTransactionCoordinatorPath(path):
		return "transactions are"
	case slices.Contains([]string{"functions", "worker", "worker-stats", "packages"}, section):
		return "Pulsar Functions are"
	case slices.Contains([]string{"sinks", "sources", "sink", "source"}, section):
		return "connectors are"
	case section == "persistent" && len(path) == 7 && path[6] == "offload":
		return "tiered storage is"
	}
	return ""
}

func (s *services) writeResponse(w http.ResponseWriter, r *http.Request, result any, err error) {
	status := http.StatusOK
	if err != nil {
		status, result = errcode.Of(err).HTTPStatus(), map[string]string{"reason": err.Error()}
		if status == http.StatusUnauthorized {
			w.Header().Set("WWW-Authenticate", `Bearer realm="Geminga"`)
		}
		if status == http.StatusServiceUnavailable && r.Context().Err() == nil {
			s.Logger.Warn("an admin request failed", "method", r.Method, "path", r.URL.EscapedPath(), "error", err)
		}
	}
	switch result := result.(type) {
	case nil:
		w.WriteHeader(http.StatusNoContent)
	case http.Handler:
		result.ServeHTTP(w, r)
	default:
		body, err := json.Marshal(result)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = w.Write(body) // the client has gone
	}
}

// emptyOK is the 200 that Pulsar gives some changes in place of 204. It names no type of content, since the Java client
// would look for a way to read that, and hang if it found none.
var emptyOK = adminrpc.Response{Status: http.StatusOK}

// plainText is a result that Pulsar sends without JSON's quotes.
func plainText(text string) http.Handler {
	if text == "" {
		return emptyOK
	}
	return adminrpc.Response{Status: http.StatusOK, Header: http.Header{"Content-Type": {"text/plain; charset=utf-8"}}, Body: []byte(text)}
}

// pendingRegions answers 204 to a change that every region has heard of, and otherwise 202 with those that will later.
func pendingRegions(regions []string, err error) (any, error) {
	if err != nil || len(regions) == 0 {
		return nil, err
	}
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, http.StatusAccepted, jsonObject{"pendingRegions": regions})
	}), nil
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the client has gone
}

// nonNilSlice returns a copy that is encoded as [] when it is empty, where a nil slice would be null.
func nonNilSlice[T any](items []T) []T { return append([]T{}, items...) }

// nonNilMap returns a map that is encoded as {} when it is empty, where a nil map would be null.
func nonNilMap[V any](m map[string]V) map[string]V {
	if m == nil {
		return map[string]V{}
	}
	return m
}

// listOf describes each item. The list is encoded as [] when it is empty.
func listOf[T, R any](items []T, describe func(T) R) []R {
	list := make([]R, len(items))
	for i, item := range items {
		list[i] = describe(item)
	}
	return list
}
