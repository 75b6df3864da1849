package admin

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

const (
	get  = http.MethodGet
	put  = http.MethodPut
	post = http.MethodPost
	del  = http.MethodDelete

	v2            = "/admin/v2"
	namespacePath = v2 + "/namespaces/{tenant}/{namespace}"
	topicPath     = v2 + "/persistent/{tenant}/{namespace}/{topic}"
	lookupPath    = "/lookup/v2/topic/persistent/{tenant}/{namespace}/{topic}"
	nodesPath     = "/geminga/v1/nodes"
)

// A handler's result is sent as JSON; nil answers 204, and an http.Handler answers for itself.
type route struct {
	method, pattern string
	needs           permission
	handle          func(*api, *request) (any, error)
}

// routes, with nodeLocalRoutes, is the whole API. The first match wins.
var routes = slices.Concat(
	permissionRoutes, brokerRoutes, baseRoutes, compactionRoutes, socketRoutes, namespacePolicyRoutes,
	policyRoutes(topicLevel), isolationRoutes, placementRoutes, schemaRoutes, tenantLimitRoutes, failoverRoutes,
	messageRoutes, cursorRoutes, replicatedRoutes, auditRoutes, consoleRoutes, upgradeRoutes,
)

var baseRoutes = []route{
	{get, v2 + "/clusters", authenticated, (*api).listClusters},
	{get, v2 + "/clusters/{cluster}", superuser, (*api).getCluster},
	{put, v2 + "/clusters/{cluster}", superuser, (*api).createCluster},
	{post, v2 + "/clusters/{cluster}", superuser, (*api).updateCluster},
	{del, v2 + "/clusters/{cluster}", superuser, (*api).deleteCluster},

	{get, v2 + "/tenants", anyAdmin, (*api).listTenants},
	{get, v2 + "/tenants/{tenant}", tenantAdmin, (*api).getTenant},
	{put, v2 + "/tenants/{tenant}", superuser, (*api).createTenant},
	{post, v2 + "/tenants/{tenant}", superuser, (*api).updateTenant},
	{del, v2 + "/tenants/{tenant}", superuser, (*api).deleteTenant},

	{get, v2 + "/namespaces/{tenant}", tenantAdmin, (*api).listNamespaces},
	{get, namespacePath, tenantAdmin, (*api).getNamespace},
	{put, namespacePath, tenantAdmin, (*api).createNamespace},
	{del, namespacePath, tenantAdmin, (*api).deleteNamespace},
	{get, namespacePath + "/bundles", tenantAdmin, (*api).getBundles},
	{get, namespacePath + "/topics", mayList, (*api).listTopicsByMode},
	{put, namespacePath + "/unload", superuser, (*api).unloadNamespace},
	{put, namespacePath + "/{bundle}/unload", superuser, (*api).unloadNamespace},
	{put, namespacePath + "/{bundle}/split", superuser, (*api).splitBundle},

	{get, v2 + "/persistent/{tenant}/{namespace}", mayList, (*api).listTopics},
	{get, v2 + "/persistent/{tenant}/{namespace}/partitioned", mayList, (*api).listPartitioned},
	{put, topicPath, tenantAdmin, (*api).createTopic},
	{del, topicPath, tenantAdmin, (*api).deleteTopic},
	{get, topicPath + "/stats", mayLookUp, (*api).getStats},
	{get, topicPath + "/internalStats", mayLookUp, (*api).getInternalStats},
	{get, topicPath + "/internal-info", tenantAdmin, (*api).getInternalInfo},
	{put, topicPath + "/unload", tenantAdmin, (*api).unloadTopic},
	{get, topicPath + "/subscriptions", mayConsume, (*api).listSubscriptions},
	{put, topicPath + "/subscription/{subscription}", mayConsume, (*api).createSubscription},
	{del, topicPath + "/subscription/{subscription}", mayConsume, (*api).deleteSubscription},
	{get, topicPath + "/partitions", mayLookUp, (*api).getPartitions},
	{put, topicPath + "/partitions", tenantAdmin, (*api).createPartitioned},
	{post, topicPath + "/partitions", tenantAdmin, (*api).growPartitioned},
	{del, topicPath + "/partitions", tenantAdmin, (*api).deletePartitioned},
	{get, topicPath + "/partitioned-stats", mayLookUp, (*api).getPartitionedStats},
	{get, topicPath + "/partitioned-internalStats", mayLookUp, (*api).getPartitionedInternalStats},

	{get, lookupPath, mayLookUp, (*api).lookUp},
	{get, lookupPath + "/bundle", mayLookUp, (*api).lookUpBundle},

	{get, v2 + "/brokers", superuser, (*api).listBrokers},
	{get, v2 + "/brokers/version", authenticated, (*api).version},
	{get, v2 + "/brokers/{cluster}", superuser, (*api).listBrokers},
	{get, v2 + "/brokers/{cluster}/{broker}/ownedNamespaces", superuser, (*api).listOwnedBundles},

	{get, "/geminga/v1/conflicts", superuser, (*api).listConflicts},
	{get, "/geminga/v1/regions", superuser, (*api).listRegions},
	{get, "/geminga/v1/regions/{cluster}/retirement", superuser, (*api).previewRetirement},
	{post, "/geminga/v1/regions/{cluster}/retirement", superuser, (*api).retireRegion},
	{del, "/geminga/v1/regions/{cluster}/retirement", superuser, (*api).retireRegion},
	{get, "/geminga/v1/lag", superuser, (*api).listLag},
	{get, nodesPath, superuser, (*api).listNodes},
	{del, nodesPath + "/{node}", superuser, (*api).removeNode},
	{post, nodesPath + "/{node}/drain", superuser, (*api).drainNode},
	{del, nodesPath + "/{node}/drain", superuser, (*api).drainNode},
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
	if method != r.method || strings.Count(r.pattern, "/") != len(path) {
		return nil, false
	}
	values = map[string]string{}
	for i, part := range strings.Split(r.pattern[1:], "/") {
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
