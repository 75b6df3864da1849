package admin

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// brokerHandlers serve Pulsar's view of a region's brokers, their dynamic settings, and the stats of the one that answers.
type brokerHandlers struct{ *services }

func (h *brokerHandlers) routes() []route {
	const path, settings = v2 + "/brokers", v2 + "/brokers/configuration"
	return []route{
		on(get+v2+"/broker-stats/metrics", superuser, h.metricsAsJSON("")),
		on(get+v2+"/broker-stats/topics", superuser, h.getLocalTopicStats),
		on(get+v2+"/broker-stats/load-report", superuser, h.getLoadReport),
		on(get+v2+"/broker-stats/mbeans", superuser, h.metricsAsJSON("go_", "process_")),
		on(get+path+"/version", authenticated, func(*request) (any, error) { return plainText(version.String()), nil }),
		on(get+path+"/leaderBroker", superuser, h.getLeader),
		on(get+path+"/backlog-quota-check", superuser, h.checkQuotas),
		on(get+path+"/internal-configuration", superuser, h.getInternalConfiguration),
		on(get+settings, superuser, h.listSettings),
		on(get+settings+"/values", superuser, h.getSettingOverrides),
		on(get+settings+"/runtime", superuser, h.getEffectiveSettings),
		on(post+settings+"/{setting}/{value}", superuser, h.setSetting),
		on(del+settings+"/{setting}", superuser, h.resetSetting),
		// These go last, since they would take the others' names for those of clusters.
		on(get+path, superuser, h.listBrokers),
		on(get+path+"/{cluster}", superuser, h.inOwnRegion(h.listBrokers)),
		on(get+path+"/{cluster}/{broker}/ownedNamespaces", superuser, h.inOwnRegion(h.listOwnedBundles)),
	}
}

// getLeader names the first broker that is up. None leads, but tools need every node to name the same one.
func (h *brokerHandlers) getLeader(*request) (any, error) {
	brokers := h.Node.LiveBrokers()
	if len(brokers) == 0 {
		return nil, errcode.NotFound.Errorf("region %s has no broker up", h.Node.Region())
	}
	return jsonObject{"brokerId": brokerID(brokers[0]), "serviceUrl": cmp.Or(brokers[0].HTTP, brokers[0].HTTPS)}, nil
}

// getInternalConfiguration gives the one store that has all of a region's metadata, under each of Pulsar's names.
func (h *brokerHandlers) getInternalConfiguration(*request) (any, error) {
	store := "etcd:" + strings.Join(listOf(h.Node.MetadataAddresses(), geoaddr.Public), ",")
	return jsonObject{"metadataStoreUrl": store, "configurationMetadataStoreUrl": store, "zookeeperServers": store, "configurationStoreServers": store}, nil
}

func (h *brokerHandlers) checkQuotas(r *request) (any, error) {
	h.Topics.CheckPolicies(r.ctx, time.Now())
	return nil, r.ctx.Err()
}

func (h *brokerHandlers) listSettings(*request) (any, error) {
	_, inForce := h.Catalog.Defaults.Settings()
	return slices.Sorted(maps.Keys(inForce)), nil
}

func (h *brokerHandlers) getSettingOverrides(*request) (any, error) {
	given, _ := h.Catalog.Defaults.Settings()
	return given, nil
}

func (h *brokerHandlers) getEffectiveSettings(*request) (any, error) {
	_, inForce := h.Catalog.Defaults.Settings()
	return inForce, nil
}

func (h *brokerHandlers) setSetting(r *request) (any, error) {
	return emptyOK, h.Catalog.Defaults.Set(r.ctx, r.pathValues["setting"], new(r.pathValues["value"]))
}

func (h *brokerHandlers) resetSetting(r *request) (any, error) {
	return emptyOK, h.Catalog.Defaults.Set(r.ctx, r.pathValues["setting"], nil)
}

// brokerID names a broker by the host and port of its HTTP address, as Pulsar does.
func brokerID(m cluster.Member) string {
	_, address, _ := strings.Cut(cmp.Or(m.HTTP, m.HTTPS), "://")
	return address
}

// findBroker takes a broker's id, its HTTP URL or its node's name.
func (s *services) findBroker(name string) (cluster.NodeStatus, error) {
	for _, node := range s.Node.RegisteredNodes() {
		if name != "" && slices.Contains([]string{brokerID(node.Member), node.HTTP, node.HTTPS}, name) {
			return node, nil
		}
	}
	return s.nodeCalled(name)
}

// inOwnRegion returns a handler that redirects a request whose path names another region, since only that knows its brokers.
func (h *brokerHandlers) inOwnRegion(handle handler) handler {
	return with(h.findRegion, func(r *request, region policy.Region) (any, error) {
		switch {
		case region.Name == h.Node.Region():
			return handle(r)
		case region.HTTP == "" && region.HTTPS == "":
			return nil, errcode.Invalid.Errorf("region %s knows only its own brokers, and has no service URL of region %s: ask there", h.Node.Region(), region.Name)
		}
		return r.redirect(lookup.Endpoint{Name: region.Name, HTTP: region.HTTP, HTTPS: region.HTTPS}, r.URL.RequestURI())
	})
}

func (h *brokerHandlers) listBrokers(*request) (any, error) {
	return listOf(h.Node.LiveBrokers(), brokerID), nil
}

func (h *brokerHandlers) listOwnedBundles(r *request) (any, error) {
	node, err := h.findBroker(r.pathValues["broker"])
	if err != nil {
		return nil, err
	}
	owned := jsonObject{}
	for bundle, owner := range h.Ownership.Owners() {
		if owner == node.Name {
			owned[bundle.Namespace+"/"+bundle.String()] = jsonObject{"broker_assignment": "shared", "is_controlled": false, "is_active": node.Alive}
		}
	}
	return owned, nil
}

type metricGroup struct {
	Dimensions map[string]string  `json:"dimensions"`
	Metrics    map[string]float64 `json:"metrics"`
}

// metricsAsJSON gives the counters and gauges of /metrics whose names have one of the prefixes. Those of the Go runtime and
// the process stand for a JVM's MBeans.
func (h *brokerHandlers) metricsAsJSON(prefixes ...string) handler {
	return func(*request) (any, error) {
		return h.metricGroups(func(name string) bool {
			return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
		})
	}
}

// metricGroups groups the wanted metrics by their labels.
func (h *brokerHandlers) metricGroups(wanted func(name string) bool) (any, error) {
	families, err := h.gatherMetrics()
	if err != nil {
		return nil, err
	}
	groups := map[string]metricGroup{}
	for family := range families {
		if !wanted(family.GetName()) {
			continue
		}
		for _, metric := range family.Metric {
			value := metric.GetGauge().GetValue() + metric.GetCounter().GetValue()
			if kind := family.GetType(); kind != dto.MetricType_GAUGE && kind != dto.MetricType_COUNTER || math.IsNaN(value) || math.IsInf(value, 0) {
				continue
			}
			labels := map[string]string{}
			for _, label := range metric.Label {
				labels[label.GetName()] = label.GetValue()
			}
			key := fmt.Sprintf("%q", labels)
			if _, seen := groups[key]; !seen {
				groups[key] = metricGroup{labels, map[string]float64{}}
			}
			groups[key].Metrics[family.GetName()] = value
		}
	}
	return listOf(slices.Sorted(maps.Keys(groups)), func(key string) metricGroup { return groups[key] }), nil
}

func (h *brokerHandlers) localTopicStats() map[cluster.Bundle]map[names.Topic]stats.Topic {
	all, bundles := map[cluster.Bundle]map[names.Topic]stats.Topic{}, map[string][]cluster.Bundle{}
	for bundle, owner := range h.Ownership.Owners() {
		if owner == h.Node.Self().Name {
			all[bundle] = map[names.Topic]stats.Topic{}
			bundles[bundle.Namespace] = append(bundles[bundle.Namespace], bundle)
		}
	}
	for _, t := range h.Topics.Loaded() {
		for _, bundle := range bundles[t.Name().Namespace.String()] {
			if bundle.Contains(t.Name().String()) {
				all[bundle][t.Name()] = stats.Of(t)
			}
		}
	}
	return all
}

// getLocalTopicStats nests each topic under its namespace, bundle and domain.
func (h *brokerHandlers) getLocalTopicStats(*request) (any, error) {
	root := jsonObject{}
	for bundle, topics := range h.localTopicStats() {
		for name, state := range topics {
			root.child(bundle.Namespace).child(bundle.String()).child(name.Domain())[name.String()] = state
		}
	}
	return root, nil
}

func (o jsonObject) child(key string) jsonObject {
	if o[key] == nil {
		o[key] = jsonObject{}
	}
	return o[key].(jsonObject)
}

type traffic struct {
	adminapi.Rates
	Producers int `json:"producerCount"`
	Consumers int `json:"consumerCount"`
	Topics    int `json:"topics"`
}

func (t *traffic) add(s stats.Topic) {
	t.Rates = t.Plus(adminapi.Rates{MsgRateIn: s.MsgRateIn, MsgThroughputIn: s.MsgThroughputIn, MsgRateOut: s.MsgRateOut, MsgThroughputOut: s.MsgThroughputOut})
	t.Topics++
	t.Producers += len(s.Publishers)
	for _, subscription := range s.Subscriptions {
		t.Consumers += len(subscription.Consumers)
	}
}

func (h *brokerHandlers) getLoadReport(*request) (any, error) {
	self, err := h.nodeCalled(h.Node.Self().Name)
	var total traffic
	byBundle := map[string]traffic{}
	for bundle, topics := range h.localTopicStats() {
		var own traffic
		for _, state := range topics {
			own.add(state)
			total.add(state)
		}
		byBundle[bundle.Namespace+"/"+bundle.String()] = own
	}
	percent := func(share float64) jsonObject { return jsonObject{"usage": math.Round(100 * share), "limit": 100} }
	return jsonObject{
		"loadReportType": "LocalBrokerData", "brokerVersionString": version.String(), "lastUpdate": time.Now().UnixMilli(),
		"webServiceUrl": self.HTTP, "webServiceUrlTls": self.HTTPS, "pulsarServiceUrl": self.Pulsar, "pulsarServiceUrlTls": self.PulsarTLS,
		"persistentTopicsEnabled": true, "nonPersistentTopicsEnabled": true,
		"cpu": percent(self.Load.CPU), "memory": percent(self.Load.Memory),
		"msgRateIn": total.MsgRateIn, "msgThroughputIn": total.MsgThroughputIn, "msgRateOut": total.MsgRateOut, "msgThroughputOut": total.MsgThroughputOut,
		"numTopics": total.Topics, "numProducers": total.Producers, "numConsumers": total.Consumers,
		"numBundles": len(byBundle), "bundles": nonNilSlice(slices.Sorted(maps.Keys(byBundle))), "lastStats": byBundle,
	}, err
}
