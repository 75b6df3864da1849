package admin

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"

	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
)

// brokerStatsHandlers describe the broker that answers, not its region.
type brokerStatsHandlers struct {
	find      finder
	node      *cluster.Node
	ownership *cluster.Ownership
	registry  *registry.Registry
	metrics   metricsSource
}

func (h *brokerStatsHandlers) routes() []route {
	const path = v2 + "/broker-stats"
	noJVM := notImplementedBecause("a node has no JVM: see /metrics")
	return []route{
		on(get+path+"/metrics", superuser, h.getMetricsAsJSON),
		on(get+path+"/topics", superuser, h.getLocalTopicStats),
		on(get+path+"/load-report", superuser, h.getLoadReport),
		on(get+path+"/mbeans", superuser, noJVM),
		on(get+path+"/allocator-stats/{allocator}", superuser, noJVM),
	}
}

type metricGroup struct {
	Dimensions map[string]string  `json:"dimensions"`
	Metrics    map[string]float64 `json:"metrics"`
}

// getMetricsAsJSON gives the counters and gauges of /metrics, grouped by their labels.
func (h *brokerStatsHandlers) getMetricsAsJSON(*request) (any, error) {
	families, err := h.metrics.gather()
	if err != nil {
		return nil, err
	}
	groups := map[string]metricGroup{}
	for family := range families {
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
	sorted := []metricGroup{}
	for _, key := range slices.Sorted(maps.Keys(groups)) {
		sorted = append(sorted, groups[key])
	}
	return sorted, nil
}

// localTopicStats returns the stats of this broker's topics, by bundle.
func (h *brokerStatsHandlers) localTopicStats() map[cluster.Bundle]map[names.Topic]stats.Topic {
	all, bundles := map[cluster.Bundle]map[names.Topic]stats.Topic{}, map[string][]cluster.Bundle{}
	for bundle, owner := range h.ownership.Owners() {
		if owner == h.node.Self().Name {
			all[bundle] = map[names.Topic]stats.Topic{}
			bundles[bundle.Namespace] = append(bundles[bundle.Namespace], bundle)
		}
	}
	for _, t := range h.registry.Loaded() {
		for _, bundle := range bundles[t.Name().Namespace.String()] {
			if bundle.Contains(t.Name().String()) {
				all[bundle][t.Name()] = stats.Of(t)
			}
		}
	}
	return all
}

// getLocalTopicStats nests each topic under its namespace, bundle and domain.
func (h *brokerStatsHandlers) getLocalTopicStats(*request) (any, error) {
	root := jsonObject{}
	for bundle, topics := range h.localTopicStats() {
		for name, state := range topics {
			domain, _, _ := strings.Cut(name.String(), ":")
			root.child(bundle.Namespace).child(bundle.String()).child(domain)[name.String()] = state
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
	status.Rates
	Producers int `json:"producerCount"`
	Consumers int `json:"consumerCount"`
	Topics    int `json:"topics"`
}

func (t *traffic) add(s stats.Topic) {
	t.Rates = t.Plus(status.Rates{MsgRateIn: s.MsgRateIn, MsgThroughputIn: s.MsgThroughputIn, MsgRateOut: s.MsgRateOut, MsgThroughputOut: s.MsgThroughputOut})
	t.Topics++
	t.Producers += len(s.Publishers)
	for _, subscription := range s.Subscriptions {
		t.Consumers += len(subscription.Consumers)
	}
}

func (h *brokerStatsHandlers) getLoadReport(*request) (any, error) {
	self, err := h.find.nodeCalled(h.node.Self().Name, nodeName)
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
