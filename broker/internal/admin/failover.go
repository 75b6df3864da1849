package admin

import "github.com/geminga-mq/geminga/broker/internal/failover"

const failoverPath = "/geminga/v1/failover/{tenant}/{namespace}"

var failoverRoutes = []route{
	{get, failoverPath, tenantAdmin, (*api).getFailover},
	{post, failoverPath, tenantAdmin, (*api).stepFailover},
	{get, failoverPath + "/serviceUrl", mayList, (*api).getServiceURL},
}

func (a *api) getFailover(r *request) (any, error) {
	namespace, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	return a.Catalog.Failovers.Get(namespace.Name), nil
}

func (a *api) stepFailover(r *request) (any, error) {
	namespace, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	q := failover.Request{By: r.role()}
	err = r.decodeObject(jsonObject{
		"from": &q.From, "to": &q.To, "undo": &q.Undo, "force": &q.Force, "dryRun": &q.DryRun, "skipChecks": &q.SkipChecks, "follow": &q.Follow,
	})
	if err != nil {
		return nil, err
	}
	return a.Failover.Step(r.ctx, namespace.Name, q)
}
