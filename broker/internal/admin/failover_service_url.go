package admin

import "cmp"

// getServiceURL answers the polls of the Java client's ControlledClusterFailover with the address of the region that
// serves the clients of this one, or of the one in the query. The client reconnects whenever the answer differs, so it
// has every host. Without the keys for credentials and trusted certificates, the client keeps its own.
func (a *api) getServiceURL(r *request) (any, error) {
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	home := a.Catalog.Failovers.Get(n.Name).Home(cmp.Or(r.query.Get("region"), a.Node.Region()))
	if !n.ServedIn(home) {
		return nil, preconditionFailed("namespace %s is not served in region %.255q: name the clients' own region, as in ?region=us-west", n.Name, home)
	}
	region, _ := a.Catalog.Regions.Get(home)
	// A client that asked over TLS is never told to send its credentials without it.
	url, key := region.PulsarTLS, "brokerServiceUrlTls"
	if r.scheme() != "https" {
		url, key = cmp.Or(region.Pulsar, region.PulsarTLS), "brokerServiceUrl"
	}
	if url == "" {
		return nil, preconditionFailed("region %s serves namespace %s, and its cluster has no %s", home, n.Name, key)
	}
	return jsonObject{"serviceUrl": url}, nil
}
