package admin

// The read-only routes that the console needs beyond Pulsar's. It has no way in of its own: each of its
// requests is admitted like any other.

const shownTopicPath = "/geminga/v1/topics/persistent/{tenant}/{namespace}/{topic}"

var consoleRoutes = []route{
	{get, "/geminga/v1/caller", signedIn, (*api).getCaller},
	{get, "/geminga/v1/status", superuser, (*api).getStatus},
	// These two show only the topics whose stats the caller may read.
	{get, "/geminga/v1/namespaces", signedIn, (*api).listNamespaceLoads},
	{get, "/geminga/v1/topics", signedIn, (*api).searchTopics},

	{get, shownTopicPath + "/policies", tenantAdmin, (*api).explainPolicies},
	{get, shownTopicPath + "/history", tenantAdmin, (*api).getHistory},
	{get, shownTopicPath + "/messages", mayConsume, (*api).examineOpened},
	{get, shownTopicPath + "/subscription/{subscription}/messages", mayConsume, (*api).peekOpened},
}

// getCaller tells callers who they are taken for, and by which region.
func (a *api) getCaller(r *request) (any, error) {
	return object{
		"region": a.Node.Region(), "role": r.role(), "anonymous": r.caller.Anonymous, "superuser": r.caller.Superuser,
		"tenants": list(a.tenantsOf(r)),
	}, nil
}
