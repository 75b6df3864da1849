package topic

import (
	"math"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// family is a set of metrics with the same labels.
type family[T any] struct {
	metrics []metric[T]
	descs   []*prometheus.Desc
}

func newFamily[T any](prefix, region string, metrics []metric[T], labels ...string) family[T] {
	f := family[T]{metrics: metrics}
	for _, m := range metrics {
		f.descs = append(f.descs, prometheus.NewDesc(prefix+m.name, m.help, labels, prometheus.Labels{"cluster": region}))
	}
	return f
}

// place is what a sample is about. The fields that do not apply are empty, and the others are its labels.
type place struct{ namespace, topic, subscription, peer string }

func (p place) labels() []string {
	return slices.DeleteFunc([]string{p.namespace, p.topic, p.subscription, p.peer}, func(label string) bool { return label == "" })
}

type series struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
	place
}

func (s series) emit(out chan<- prometheus.Metric, value float64) {
	if math.IsNaN(value) {
		return
	}
	m, err := prometheus.NewConstMetric(s.desc, s.kind, value, s.labels()...)
	if err != nil {
		m = prometheus.NewInvalidMetric(s.desc, err)
	}
	out <- m
}

// tally is one of the counters behind a namespace's.
type tally struct {
	series
	loadedAt int64
}

type collector struct {
	registry      *Registry
	perTopic      bool
	node, counts  family[topicSample]
	topics        family[topicSample]
	subscriptions family[SubscriptionStats]
	peers         family[ReplicationStats]
	acks          family[AckSyncStats]

	mu   sync.Mutex // one scrape at a time
	last struct {
		sums    map[series]float64
		tallies map[tally]float64
	}
}

// Collector reports the loaded topics, each by itself or summed by namespace. It reads
// their statistics when scraped, and costs nothing in between.
func (r *Registry) Collector(perTopic bool) prometheus.Collector {
	region := r.node.Region()
	topic, subscription := []string{"namespace"}, []string{"namespace"}
	if perTopic {
		topic, subscription = []string{"namespace", "topic"}, []string{"namespace", "topic", "subscription"}
	}
	remote := []string{"remote_cluster"}
	return &collector{
		registry: r, perTopic: perTopic,
		node:          newFamily("pulsar_broker_", region, slices.Concat(topicCount, brokerMetrics)),
		counts:        newFamily("pulsar_", region, topicCount, "namespace"),
		topics:        newFamily("", region, slices.Concat(prefixed("pulsar_", brokerMetrics), topicMetrics), topic...),
		subscriptions: newFamily("", region, subscriptionMetrics, subscription...),
		peers:         newFamily("", region, peerMetrics, slices.Concat(topic, remote)...),
		acks:          newFamily("", region, ackSyncMetrics, slices.Concat(subscription, remote)...),
	}
}

func prefixed[T any](prefix string, metrics []metric[T]) []metric[T] {
	metrics = slices.Clone(metrics)
	for i := range metrics {
		metrics[i].name = prefix + metrics[i].name
	}
	return metrics
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	c.registry.losses.describe(out)
	for _, desc := range slices.Concat(c.node.descs, c.counts.descs, c.topics.descs, c.subscriptions.descs, c.peers.descs, c.acks.descs) {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.registry.losses.collect(out)
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &scrape{collector: c, out: out, sums: map[series]float64{}, tallies: map[tally]float64{}}
	for _, desc := range c.node.descs {
		s.sums[series{desc: desc, kind: prometheus.GaugeValue}] = 0
	}
	for _, t := range c.registry.Loaded() {
		s.topic(t)
	}
	for series, sum := range s.sums {
		series.emit(out, sum)
	}
	c.last.sums, c.last.tallies = s.sums, s.tallies
}

// scrape is one reading of all the topics.
type scrape struct {
	*collector
	out      chan<- prometheus.Metric
	loadedAt int64 // of the topic that is being read
	sums     map[series]float64
	tallies  map[tally]float64
}

func (s *scrape) topic(t *Topic) {
	sample, at := t.sample(), place{namespace: t.name.Namespace.String(), topic: t.name.String()}
	s.loadedAt = t.loadedAt.UnixNano()
	s.node.read(s, sample, place{})
	s.counts.read(s, sample, place{namespace: at.namespace})
	s.topics.read(s, sample, at)
	for name, subscription := range sample.Subscriptions {
		s.subscriptions.read(s, &subscription, place{at.namespace, at.topic, name, ""})
		for region, acks := range subscription.AckSync {
			s.acks.read(s, &acks, place{at.namespace, at.topic, name, region})
		}
	}
	for region, peer := range sample.Replication {
		s.peers.read(s, &peer, place{at.namespace, at.topic, "", region})
	}
}

func (f family[T]) read(s *scrape, from *T, at place) {
	for i, m := range f.metrics {
		if m.applies != nil && !m.applies(from) {
			continue
		}
		own, value := series{f.descs[i], m.kind, at}, m.value(from)
		if s.perTopic && at.topic != "" {
			own.emit(s.out, value)
		} else if m.merge != nil {
			s.fold(own, value, m.merge, m.lifelong)
		}
	}
}

// fold takes a sample into its namespace's. If one gauge is unknown, so is their sum.
func (s *scrape) fold(own series, value float64, merge func(a, b float64) float64, lifelong bool) {
	whole := own
	whole.topic, whole.subscription = "", ""
	sum, begun := s.sums[whole]
	switch {
	case own.kind == prometheus.CounterValue:
		// A plain sum would fall when a topic leaves, and Prometheus would count all the rest as new.
		if !begun {
			sum = s.last.sums[whole]
		}
		t := tally{own, s.loadedAt}
		s.tallies[t] = value
		if before, seen := s.last.tallies[t]; seen && value >= before {
			value -= before
		} else if lifelong {
			value = 0 // it was counted where the topic was before
		}
		s.sums[whole] = sum + value
	case begun:
		s.sums[whole] = merge(sum, value)
	default:
		s.sums[whole] = value
	}
}
