package admin

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/internal/names"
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
	// readsOwnQuery returns an http.Handler that reads the query itself.
	readsOwnQuery
)

type route struct {
	methods []string
	pattern []string // the path's segments, with a name in braces for each that varies
	needs   permission
	handle  handler
	traits  []trait
}

// on declares the route for some methods and a path pattern, as in "POST DELETE /geminga/v1/nodes/{node}/drain".
func on(request string, needs permission, handle handler, traits ...trait) route {
	methods, pattern, _ := strings.Cut(request, " /")
	return route{strings.Fields(methods), strings.Split(pattern, "/"), needs, handle, traits}
}

func (r route) is(t trait) bool { return slices.Contains(r.traits, t) }

// brokerRoutes, with those of localHandlers, are the whole API. The first match wins.
func brokerRoutes(s *services) []route {
	return slices.Concat(
		// A role may have a name that a later route takes for a word of its own.
		(&permissionHandlers{s}).routes(),
		(&clusterHandlers{s}).routes(),
		(&tenantHandlers{s}).routes(),
		(&namespaceHandlers{s}).routes(),
		(&namespacePolicyHandlers{s}).routes(),
		(&bundleHandlers{s}).routes(),
		(&resourceGroupHandlers{s}).routes(),
		(&bookieHandlers{s}).routes(),
		leftOutRoutes(),
		(&topicHandlers{s}).routes(),
		(&topicPolicyHandlers{s}).routes(),
		(&statsHandlers{s}).routes(),
		(&subscriptionHandlers{s}).routes(),
		(&messageHandlers{s}).routes(),
		(&backlogHandlers{s}).routes(),
		// These go after a topic's own, since their paths start with a subscription's name.
		(&topicPolicyHandlers{s}).subscriptionRoutes(),
		(&schemaHandlers{s}).routes(),
		// These go after a namespace's own, since a tenant may have a namespace named antiAffinity.
		(&hintHandlers{s}).routes(),
		(&lookupHandlers{s}).routes(),
		(&socketHandlers{s}).routes(),
		(&brokerHandlers{s}).routes(),
		(&nodeHandlers{s}).routes(),
		(&ledgerHandlers{s}).routes(),
		(&statusHandlers{s}).routes(),
		(&searchHandlers{s}).routes(),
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

// show returns the handler that answers with a part of what the path names.
func show[T any](find func(*request) (T, error), part func(T) any) handler {
	return with(find, func(_ *request, found T) (any, error) { return part(found), nil })
}

// perform returns the handler for an operation that needs nothing but its target.
func perform[T any](find func(*request) (T, error), operation func(context.Context, adminrpc.Caller, T) error) handler {
	return with(find, func(r *request, target T) (any, error) { return nil, operation(r.ctx, r.caller, target) })
}

// performWith is perform for an operation that also takes an argument.
func performWith[T, A any](find func(*request) (T, error), decode func(*request) (A, error), operation func(context.Context, adminrpc.Caller, T, A) error) handler {
	return with(find, func(r *request, target T) (any, error) {
		argument, err := decode(r)
		if err != nil {
			return nil, err
		}
		return nil, operation(r.ctx, r.caller, target, argument)
	})
}

// report is perform for an operation that has a result.
func report[T, R any](find func(*request) (T, error), operation func(context.Context, adminrpc.Caller, T) (R, error)) handler {
	return with(find, func(r *request, target T) (any, error) { return operation(r.ctx, r.caller, target) })
}

// deleting is perform for a delete, which may be forced, and which other regions may have yet to hear of.
func deleting[T any](find func(*request) (T, error), operation func(context.Context, adminrpc.Caller, T, bool) ([]string, error)) handler {
	return with(find, func(r *request, target T) (any, error) {
		return pendingRegions(operation(r.ctx, r.caller, target, r.boolQuery("force")))
	})
}

// store returns the handler that gives the catalog what a request describes.
func store[T any](decode func(*request) (T, error), write func(context.Context, T) error) handler {
	return with(decode, func(r *request, value T) (any, error) { return nil, write(r.ctx, value) })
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
	if len(r.pattern) != len(path) || !slices.Contains(r.methods, method) {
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

// Pulsar's first API has a region between a tenant and a namespace, and other words for a few things. Its paths
// are translated to the v2 routes, which take "region/namespace" as one segment. So they have the same permissions.

// v1Roots gives each root of the older API its v2 root, and says whether a namespace's name follows.
var v1Roots = []struct {
	older, newer string
	namespaced   bool
}{
	{"admin/properties", "admin/v2/tenants", false},
	{"admin/clusters", "admin/v2/clusters", false},
	{"admin/brokers", "admin/v2/brokers", false},
	{"admin/broker-stats", "admin/v2/broker-stats", false},
	{"admin/resource-quotas", "admin/v2/resource-quotas", true},
	{"admin/namespaces", "admin/v2/namespaces", true},
	{"admin/persistent", "admin/v2/persistent", true},
	{"admin/non-persistent", "admin/v2/non-persistent", true},
	{"admin/schemas", "admin/v2/schemas", true},
	{"ws/producer/persistent", "ws/v2/producer/persistent", true},
	{"ws/producer/non-persistent", "ws/v2/producer/non-persistent", true},
	{"ws/consumer/persistent", "ws/v2/consumer/persistent", true},
	{"ws/consumer/non-persistent", "ws/v2/consumer/non-persistent", true},
	{"ws/reader/persistent", "ws/v2/reader/persistent", true},
	{"ws/reader/non-persistent", "ws/v2/reader/non-persistent", true},
	{"lookup/v2/destination/persistent", "lookup/v2/topic/persistent", true},
	{"lookup/v2/destination/non-persistent", "lookup/v2/topic/non-persistent", true},
}

func (h *router) translateV1Path(r *request, path []string) []string {
	for _, root := range v1Roots {
		rest, under := cutPathPrefix(path, root.older)
		if !under {
			continue
		}
		switch namespaces := root.older == "admin/namespaces"; {
		case namespaces && len(rest) == 2:
			r.query.Set("cluster", rest[1])
			rest = rest[:1]
		case namespaces && len(rest) == 3 && rest[1] == "antiAffinity": // a cluster's group, and no namespace
		case namespaces && len(rest) == 4 && rest[3] == "destinations":
			rest = append(joinRegion(rest[:3]), "topics")
		case root.namespaced && len(rest) >= 3:
			rest = joinRegion(rest)
		case root.namespaced && len(rest) == 2:
			return path // it would otherwise pass for an ordinary namespace
		}
		return append(strings.Split(root.newer, "/"), rest...)
	}
	if rest, under := cutPathPrefix(path, "admin/v2/schemas"); under && r.Method == http.MethodGet {
		return append(path[:3:3], h.normalizeSchemaPath(rest)...)
	}
	return path
}

// normalizeSchemaPath reads how clients with an HTTP service URL ask for the schema of a topic with four parts.
// The Go client puts the region in a v2 path, and the Java client leaves it out.
func (h *router) normalizeSchemaPath(rest []string) []string {
	if len(rest) >= 5 && rest[4] == "schema" {
		return joinRegion(rest)
	}
	if len(rest) >= 4 && h.Catalog != nil {
		_, ordinary := h.Catalog.Namespaces.Get(names.Namespace{Tenant: rest[0], Name: rest[1]})
		if _, pinned := h.Catalog.Namespaces.Get(names.Namespace{Tenant: rest[0], Region: h.Node.Region(), Name: rest[1]}); pinned && !ordinary {
			return joinRegion(slices.Insert(slices.Clone(rest), 1, h.Node.Region()))
		}
	}
	return rest
}

func cutPathPrefix(path []string, root string) (rest []string, under bool) {
	words := strings.Split(root, "/")
	if len(path) < len(words) || !slices.Equal(path[:len(words)], words) {
		return nil, false
	}
	return path[len(words):], true
}

// joinRegion makes one segment of the region and the namespace that follow a tenant.
func joinRegion(rest []string) []string {
	return append([]string{rest[0], rest[1] + "/" + rest[2]}, rest[3:]...)
}

// topicNamesAsRequested returns the full names of the topics of a request's namespace, as the request wrote that.
func (r *request) topicNamesAsRequested(topics []names.Topic) []string {
	namespace := r.pathValues["tenant"] + "/" + r.pathValues["namespace"]
	return listOf(topics, func(name names.Topic) string { return name.Under(namespace) })
}
