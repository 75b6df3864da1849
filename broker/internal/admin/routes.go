package admin

import (
	"context"
	"net/url"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/status"
)

const (
	get  = "GET "
	put  = "PUT "
	post = "POST "
	del  = "DELETE "

	v2        = "/admin/v2"
	gemingaV1 = "/geminga/v1"
)

// A handler's result is sent as JSON; nil answers 204, and an http.Handler answers for itself.
type handler func(*request) (any, error)

// A trait is how a route differs from the rule that a change is audited with its body, and that PUT and POST need room
// in the metadata store.
type trait int

const (
	// notAudited leaves no audit record.
	notAudited trait = iota
	// auditedForTopic and auditedForSubscription leave a record of that audit.Kind.
	auditedForTopic
	auditedForSubscription
	// secretBody keeps the body out of the audit record, since it may hold keys or passwords.
	secretBody
	// auditedWithSection starts the audit record's policy with the path's section, as nothing after the namespace says
	// what was changed.
	auditedWithSection
	// allowedWhenFull adds next to nothing to the metadata store, or is needed to mend a region.
	allowedWhenFull
	// askedBeforeLookup is a read that a witness region redirects, as it would the lookup that follows.
	askedBeforeLookup
)

type route struct {
	method  string
	pattern []string // the path's segments, with a name in braces for each that varies
	needs   permission
	handle  handler
	traits  []trait
}

// on declares the route for a method and a path pattern, as in "GET /admin/v2/tenants/{tenant}".
func on(request string, needs permission, handle handler, traits ...trait) route {
	method, pattern, _ := strings.Cut(request, " /")
	return route{method, strings.Split(pattern, "/"), needs, handle, traits}
}

func (r route) is(t trait) bool { return slices.Contains(r.traits, t) }

// brokerRoutes, with those of localHandlers, are the whole API. The first match wins.
func brokerRoutes(o Options, operations ops.Operations, reporter *status.Reporter, rpc *adminrpc.Client) []route {
	find := finder{node: o.Node, catalog: o.Catalog, ownership: o.Ownership, reader: operations.Reader}
	ids := clientIDs{lookup: o.Lookup}
	topicPolicies := &topicPolicyHandlers{find: find, catalog: o.Catalog, lookup: o.Lookup, events: o.Events}
	return slices.Concat(
		// A role may have a name that a later route takes for a word of its own.
		(&permissionHandlers{find: find, catalog: o.Catalog}).routes(),
		(&clusterHandlers{find: find, catalog: o.Catalog}).routes(),
		(&isolationHandlers{find: find, node: o.Node, catalog: o.Catalog}).routes(),
		(&tenantHandlers{find: find, catalog: o.Catalog, deletes: operations.Deletes}).routes(),
		(&namespaceHandlers{find: find, catalog: o.Catalog, ownership: o.Ownership, namespaces: operations.Namespaces, deletes: operations.Deletes}).routes(),
		(&namespacePolicyHandlers{find: find, node: o.Node, catalog: o.Catalog, links: o.Links, failover: o.Failover}).routes(),
		(&topicHandlers{
			find: find, ids: ids, catalog: o.Catalog, directory: o.Directory, lookup: o.Lookup, policies: topicPolicies,
			reader: operations.Reader, topics: operations.Topics, deletes: operations.Deletes,
		}).routes(),
		topicPolicies.routes(),
		(&statsHandlers{find: find, reader: operations.Reader}).routes(),
		(&subscriptionHandlers{find: find, reader: operations.Reader, subscriptions: operations.Subscriptions}).routes(),
		(&messageHandlers{find: find, ids: ids, reader: operations.Reader}).routes(),
		(&schemaHandlers{find: find, schemas: o.Schemas}).routes(),
		// These go after a namespace's own, since a tenant may have a namespace named antiAffinity.
		(&hintHandlers{find: find, node: o.Node, catalog: o.Catalog}).routes(),
		(&lookupHandlers{find: find, lookup: o.Lookup, ownership: o.Ownership, failover: o.Failover}).routes(),
		(&socketHandlers{sockets: o.Sockets, logger: o.Logger}).routes(),
		(&brokerHandlers{find: find, node: o.Node, catalog: o.Catalog, ownership: o.Ownership, registry: o.Topics, rpc: rpc}).routes(),
		(&brokerStatsHandlers{find: find, node: o.Node, ownership: o.Ownership, registry: o.Topics, metrics: metricsSource{o.Metrics, o.TopicMetrics, o.Logger}}).routes(),
		(&nodeHandlers{find: find, node: o.Node, links: o.Links, reporter: reporter, nodes: operations.Nodes}).routes(),
		(&ledgerHandlers{find: find, node: o.Node, storage: o.Storage}).routes(),
		(&failoverHandlers{find: find, node: o.Node, catalog: o.Catalog, failover: o.Failover}).routes(),
		(&statusHandlers{find: find, node: o.Node, catalog: o.Catalog, storage: o.Storage, reporter: reporter, audit: o.Audit}).routes(),
		(&searchHandlers{node: o.Node, catalog: o.Catalog, storage: o.Storage, registry: o.Topics, reporter: reporter}).routes(),
	)
}

// with returns a handler that first finds or decodes what the request is about.
func with[T any](find func(*request) (T, error), handle func(*request, T) (any, error)) handler {
	return func(r *request) (any, error) {
		found, err := find(r)
		if err != nil {
			return nil, err
		}
		return handle(r, found)
	}
}

// perform returns the handler for an operation that needs nothing but its target.
func perform[T any](find func(*request) (T, error), operation func(context.Context, adminrpc.Caller, T) error) handler {
	return with(find, func(r *request, target T) (any, error) { return nil, operation(r.ctx, r.caller, target) })
}

// report is perform for an operation that has a result.
func report[T, R any](find func(*request) (T, error), operation func(context.Context, adminrpc.Caller, T) (R, error)) handler {
	return with(find, func(r *request, target T) (any, error) { return operation(r.ctx, r.caller, target) })
}

func findRoute(among []route, method string, path []string) (found route, values map[string]string, ok bool) {
	for _, r := range among {
		if values, ok := r.match(method, path); ok {
			return r, values, true
		}
	}
	return route{}, nil, false
}

// pathSegments splits the path before it unescapes it, so that a name may contain a slash.
func pathSegments(u *url.URL) []string {
	parts := strings.Split(strings.TrimSuffix(strings.TrimPrefix(u.EscapedPath(), "/"), "/"), "/")
	for i, part := range parts {
		parts[i], _ = url.PathUnescape(part) // EscapedPath is always valid
	}
	return parts
}

// match returns the path's values for the pattern's names in braces. Each route of persistent topics
// is also one of non-persistent topics.
func (r route) match(method string, path []string) (values map[string]string, ok bool) {
	if method != r.method || len(r.pattern) != len(path) {
		return nil, false
	}
	values = map[string]string{}
	for i, part := range r.pattern {
		if name, variable := strings.CutPrefix(part, "{"); variable {
			values[strings.TrimSuffix(name, "}")] = path[i]
		} else if part == "persistent" && path[i] == "non-persistent" {
			values["domain"] = path[i]
		} else if part != path[i] {
			return nil, false
		}
	}
	return values, true
}
