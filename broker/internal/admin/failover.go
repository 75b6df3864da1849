package admin

import (
	"cmp"

	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

// failoverHandlers move a namespace's clients between regions, and say where they are.
type failoverHandlers struct {
	find     finder
	node     *cluster.Node
	catalog  *policy.Catalog
	failover *failover.Service
}

func (h *failoverHandlers) routes() []route {
	const path = gemingaV1 + "/failover/{tenant}/{namespace}"
	return []route{
		on(get+path, tenantAdmin, with(h.find.namespace, h.getFailover)),
		on(post+path, tenantAdmin, with(h.find.namespace, h.stepFailover), notAudited, allowedWhenFull), // the move records its own stages
		on(get+path+"/serviceUrl", mayList, with(h.find.namespace, h.getServiceURL)),
	}
}

func (h *failoverHandlers) getFailover(r *request, namespace policy.Namespace) (any, error) {
	return h.catalog.Failovers.Get(namespace.Name), nil
}

func (h *failoverHandlers) stepFailover(r *request, namespace policy.Namespace) (any, error) {
	q := failover.Request{By: r.role()}
	err := r.decodeObject(jsonObject{
		"from": &q.From, "to": &q.To, "undo": &q.Undo, "force": &q.Force, "dryRun": &q.DryRun, "skipChecks": &q.SkipChecks, "follow": &q.Follow,
	})
	if err != nil {
		return nil, err
	}
	return h.failover.Step(r.ctx, namespace.Name, q)
}

// getServiceURL answers the polls of the Java client's ControlledClusterFailover with the address of the region that
// serves the clients of this one, or of the one in the query. The client reconnects whenever the answer differs, so it
// has every host. Without the keys for credentials and trusted certificates, the client keeps its own.
func (h *failoverHandlers) getServiceURL(r *request, n policy.Namespace) (any, error) {
	home := h.catalog.Failovers.Get(n.Name).Home(cmp.Or(r.query.Get("region"), h.node.Region()))
	if !n.ServedIn(home) {
		return nil, errcode.Invalid.Errorf("namespace %s is not served in region %.255q: name the clients' own region, as in ?region=us-west", n.Name, home)
	}
	region, _ := h.catalog.Regions.Get(home)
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
