package admin

// The read-only routes that the console needs beyond Pulsar's. It has no credentials of its own: each of its requests
// is authorised like any other.

const consoleTopicPath = "/geminga/v1/topics/persistent/{tenant}/{namespace}/{topic}"

var consoleRoutes = []route{
	{get, "/geminga/v1/caller", authenticated, (*api).getCaller},
	{get, "/geminga/v1/status", superuser, (*api).getStatus},
	// These two show only the topics whose stats the caller may read.
	{get, "/geminga/v1/namespaces", authenticated, (*api).listNamespaceLoads},
	{get, "/geminga/v1/topics", authenticated, (*api).searchTopics},

	{get, consoleTopicPath + "/policies", tenantAdmin, (*api).explainPolicies},
	{get, consoleTopicPath + "/history", tenantAdmin, (*api).getHistory},
	{get, consoleTopicPath + "/messages", mayConsume, (*api).examineDecoded},
	{get, consoleTopicPath + "/subscription/{subscription}/messages", mayConsume, (*api).peekDecoded},
}

// getCaller tells callers who they are taken for, and by which region.
func (a *api) getCaller(r *request) (any, error) {
	return jsonObject{
		"region": a.Node.Region(), "role": r.role(), "anonymous": r.caller.Anonymous, "superuser": r.caller.Superuser,
		"tenants": nonNilSlice(a.tenantsOf(r)),
	}, nil
}
