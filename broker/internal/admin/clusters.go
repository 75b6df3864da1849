package admin

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

const clusterPath = v2 + "/clusters/{cluster}"

// clusterHandlers serve the catalog's regions, which Pulsar's API calls clusters.
type clusterHandlers struct {
	find    finder
	catalog *policy.Catalog
}

func (h *clusterHandlers) routes() []route {
	return []route{
		on(get+v2+"/clusters", authenticated, h.listClusters),
		on(get+clusterPath, superuser, h.getCluster),
		on(put+clusterPath, superuser, with((*request).region, h.createCluster), secretBody),
		on(post+clusterPath, superuser, with((*request).region, h.updateCluster), secretBody),
		on(del+clusterPath, superuser, h.deleteCluster, secretBody),
		on(post+gemingaV1+"/regions/{cluster}/retirement", superuser, h.retireRegion, allowedWhenFull),
		on(del+gemingaV1+"/regions/{cluster}/retirement", superuser, h.retireRegion),
	}
}

// The key geoAddresses is ours.

func clusterObject(region *policy.Region) jsonObject {
	return jsonObject{
		"serviceUrl": &region.HTTP, "serviceUrlTls": &region.HTTPS,
		"brokerServiceUrl": &region.Pulsar, "brokerServiceUrlTls": &region.PulsarTLS, "geoAddresses": &region.Geo,
		"peerClusterNames": &region.PeerClusters,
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
		return errcode.Malformed.Errorf("%s should look like %s://host:port", key, usual)
	case strings.Contains(hosts, "@"):
		return errcode.Malformed.Errorf("%s may not hold a user or password: every region and its clients would see them", key)
	}
	return nil
}

func (h *clusterHandlers) listClusters(*request) (any, error) {
	return nonNilSlice(h.catalog.Regions.Names()), nil
}

func (h *clusterHandlers) getCluster(r *request) (any, error) {
	region, err := h.find.region(r)
	region.Geo = nonNilSlice(region.Geo)
	described := clusterObject(&region)
	if len(region.PeerClusters) == 0 {
		delete(described, "peerClusterNames")
	}
	return described, err
}

func (h *clusterHandlers) createCluster(r *request, region policy.Region) (any, error) {
	return nil, h.catalog.Regions.Create(r.ctx, region)
}

func (h *clusterHandlers) updateCluster(r *request, region policy.Region) (any, error) {
	if r.hasNoBody() {
		return nil, errcode.Invalid.Errorf(`this request needs a body, such as {"serviceUrl": "http://host:8080"}`)
	}
	return nil, h.catalog.Regions.Update(r.ctx, region)
}

func (h *clusterHandlers) deleteCluster(r *request) (any, error) {
	name, err := r.name("cluster", "region")
	if err != nil {
		return nil, err
	}
	if err = h.catalog.Regions.Delete(r.ctx, name); errcode.Of(err) == errcode.Conflict {
		return nil, errcode.Invalid.Wrap(err) // Pulsar's status here, unlike for tenants
	}
	return nil, err
}

// retireRegion gives a region up on POST, and takes it back on DELETE.
func (h *clusterHandlers) retireRegion(r *request) (any, error) {
	name, err := r.name("cluster", "region")
	if err != nil {
		return nil, err
	}
	return nil, h.catalog.Regions.SetRetired(r.ctx, name, r.Method == http.MethodPost)
}
