package admin

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
)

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

// translateV1Path returns the v2 form of a request's path.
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
	if len(rest) >= 4 && h.catalog != nil {
		_, ordinary := h.catalog.Namespaces.Get(names.Namespace{Tenant: rest[0], Name: rest[1]})
		if _, pinned := h.catalog.Namespaces.Get(names.Namespace{Tenant: rest[0], Region: h.node.Region(), Name: rest[1]}); pinned && !ordinary {
			return joinRegion(slices.Insert(slices.Clone(rest), 1, h.node.Region()))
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

// inRegion narrows a tenant's namespaces to those pinned to a region, or for "global" to the ordinary ones.
func inRegion(namespaces []names.Namespace, region string) []names.Namespace {
	if region == "" {
		return namespaces
	}
	return slices.DeleteFunc(namespaces, func(n names.Namespace) bool { return !strings.EqualFold(cmp.Or(n.Region, "global"), region) })
}

// topicNamesAsRequested returns the full names of the topics of a request's namespace, as the request wrote that.
func (r *request) topicNamesAsRequested(topics []names.Topic) []string {
	full := make([]string, len(topics))
	for i, name := range topics {
		full[i] = name.Under(r.pathValues["tenant"] + "/" + r.pathValues["namespace"])
	}
	return full
}
