package admin

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"time"
)

const settingsPath = v2 + "/brokers/configuration"

// These go before the routes that would take their names for those of clusters.
var brokerRoutes = []route{
	{get, v2 + "/brokers/leaderBroker", superuser, (*api).getLeader},
	{get, v2 + "/brokers/backlog-quota-check", superuser, (*api).checkQuotas},
	{get, v2 + "/brokers/internal-configuration", superuser, notImplementedBecause("a region has no ZooKeeper or BookKeeper whose addresses it could give")},
	{get, settingsPath, superuser, (*api).listSettings},
	{get, settingsPath + "/values", superuser, (*api).getSettingOverrides},
	{get, settingsPath + "/runtime", superuser, (*api).getEffectiveSettings},
	{post, settingsPath + "/{setting}/{value}", superuser, (*api).setSetting},
	{del, settingsPath + "/{setting}", superuser, (*api).resetSetting},

	{get, v2 + "/broker-stats/metrics", superuser, (*api).getMetricsAsJSON},
	{get, v2 + "/broker-stats/topics", superuser, (*api).getLocalTopicStats},
	{get, v2 + "/broker-stats/load-report", superuser, (*api).getLoadReport},
	{get, v2 + "/broker-stats/mbeans", superuser, notImplementedBecause("a node has no JVM: see /metrics")},
	{get, v2 + "/broker-stats/allocator-stats/{allocator}", superuser, notImplementedBecause("a node has no JVM: see /metrics")},
}

// notImplementedBecause answers a route that describes a part of Pulsar which has no counterpart here.
func notImplementedBecause(reason string) func(*api, *request) (any, error) {
	return func(*api, *request) (any, error) { return nil, statusErrorf(http.StatusNotImplemented, "%s", reason) }
}

// getLeader names the first broker that is up. None leads, but tools need every node to name the same one.
func (a *api) getLeader(*request) (any, error) {
	brokers := a.brokers()
	if len(brokers) == 0 {
		return nil, statusErrorf(http.StatusNotFound, "region %s has no broker up", a.Node.Region())
	}
	return jsonObject{"brokerId": brokerID(brokers[0]), "serviceUrl": cmp.Or(brokers[0].HTTP, brokers[0].HTTPS)}, nil
}

func (a *api) checkQuotas(r *request) (any, error) {
	a.Topics.CheckPolicies(r.ctx, time.Now())
	return nil, r.ctx.Err()
}

func (a *api) listSettings(*request) (any, error) {
	_, inForce := a.Catalog.Defaults.Settings()
	return slices.Sorted(maps.Keys(inForce)), nil
}

func (a *api) getSettingOverrides(*request) (any, error) {
	given, _ := a.Catalog.Defaults.Settings()
	return given, nil
}

func (a *api) getEffectiveSettings(*request) (any, error) {
	_, inForce := a.Catalog.Defaults.Settings()
	return inForce, nil
}

// setSetting answers 200, unlike every other write. Programs written for Pulsar check that.
func (a *api) setSetting(r *request) (any, error) {
	return plainText(""), a.Catalog.Defaults.Set(r.ctx, r.pathValues["setting"], new(r.pathValues["value"]))
}

func (a *api) resetSetting(r *request) (any, error) {
	return nil, a.Catalog.Defaults.Set(r.ctx, r.pathValues["setting"], nil)
}
