package admin

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

// Pulsar's API calls a region a cluster. The key geoAddresses is ours.

func clusterObject(region *policy.Region) jsonObject {
	return jsonObject{
		"serviceUrl": &region.HTTP, "serviceUrlTls": &region.HTTPS,
		"brokerServiceUrl": &region.Pulsar, "brokerServiceUrlTls": &region.PulsarTLS, "geoAddresses": &region.Geo,
		"peerClusterNames": &region.Peers,
	}
}

func (r *request) region() (region policy.Region, err error) {
	region.Name, err = r.name("cluster", "region")
	if err != nil {
		return region, err
	}
	err = r.decodeObject(clusterObject(&region))
	return region, cmp.Or(err,
		checkClientURL("serviceUrl", region.HTTP, "http", "https"),
		checkClientURL("serviceUrlTls", region.HTTPS, "https", "http"),
		checkClientURL("brokerServiceUrl", region.Pulsar, "pulsar", "pulsar+ssl"),
		checkClientURL("brokerServiceUrlTls", region.PulsarTLS, "pulsar+ssl", "pulsar"))
}

// checkClientURL refuses a URL that clients could not be sent to. It may list several hosts, so it is not
// parsed, and may hold a password, so it is not repeated.
func checkClientURL(key, text, usual, other string) error {
	scheme, hosts, _ := strings.Cut(text, "://")
	switch {
	case text == "":
	case scheme != usual && scheme != other, hosts == "", strings.ContainsAny(hosts, " \t\r\n"):
		return statusErrorf(http.StatusBadRequest, "%s should look like %s://host:port", key, usual)
	case strings.Contains(hosts, "@"):
		return statusErrorf(http.StatusBadRequest, "%s may not hold a user or password: every region and its clients would see them", key)
	}
	return nil
}

func (a *api) findRegion(r *request) (policy.Region, error) {
	region, ok := a.Catalog.Regions.Get(r.pathValues["cluster"])
	if !ok {
		return region, statusErrorf(http.StatusNotFound, "region %.200q does not exist", r.pathValues["cluster"])
	}
	return region, nil
}

func (a *api) listClusters(*request) (any, error) { return nonNilSlice(a.Catalog.Regions.Names()), nil }

func (a *api) getCluster(r *request) (any, error) {
	region, err := a.findRegion(r)
	region.Geo = nonNilSlice(region.Geo)
	described := clusterObject(&region)
	if len(region.Peers) == 0 {
		delete(described, "peerClusterNames")
	}
	return described, err
}

func (a *api) createCluster(r *request) (any, error) {
	region, err := r.region()
	if err != nil {
		return nil, err
	}
	return nil, a.Catalog.Regions.Create(r.ctx, region)
}

func (a *api) updateCluster(r *request) (any, error) {
	region, err := r.region()
	if err != nil {
		return nil, err
	}
	if r.hasNoBody() {
		return nil, preconditionFailed(`this request needs a body, such as {"serviceUrl": "http://host:8080"}`)
	}
	return nil, a.Catalog.Regions.Update(r.ctx, region)
}

func (a *api) deleteCluster(r *request) (any, error) {
	name, err := r.name("cluster", "region")
	if err != nil {
		return nil, err
	}
	if err = a.Catalog.Regions.Delete(r.ctx, name); errcode.Of(err) == errcode.Conflict {
		return nil, preconditionFailed("%v", err) // Pulsar's status here, unlike for tenants
	}
	return nil, err
}
