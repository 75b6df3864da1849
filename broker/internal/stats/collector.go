package stats

import (
	"iter"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/geminga-mq/geminga/broker/internal/topic"
)

// description has the fields of a prometheus.Desc, which does not expose them.
type description struct {
	name, help string
	kind       prometheus.ValueType
	labels     []string
}

// family is a set of metrics with the same labels.
type family[T any] []metric[T]

// addFamily has a collector describe some metrics, under a prefix.
func addFamily[T any](c *Collector, prefix string, metrics []metric[T], labels ...string) (f family[T]) {
	for _, m := range metrics {
		m.name, m.labels = prefix+m.name, labels
		f = append(f, m)
		c.descs = append(c.descs, m.description)
	}
	return f
}

// labelValues is what a sample is about. The fields that do not apply are empty, and the others are its labels.
type labelValues struct{ namespace, topic, subscription, peer string }

func (p labelValues) labels() []string {
	return slices.DeleteFunc([]string{p.namespace, p.topic, p.subscription, p.peer}, func(label string) bool { return label == "" })
}

type series struct {
	desc *description
	labelValues
}

// seriesValue is the value of one series. Series with the same labels share them by pointer, since a node can have a
// million.
type seriesValue struct {
	at    *labelValues
	value float64
}

func (d *description) family(region string, samples []seriesValue) *dto.MetricFamily {
	f := &dto.MetricFamily{Name: &d.name, Help: &d.help, Type: d.kind.ToDTO()}
	cluster := &dto.LabelPair{Name: new("cluster"), Value: &region}
	for i := range samples {
		m, values := &dto.Metric{Label: []*dto.LabelPair{cluster}}, samples[i].at.labels()
		for j := range values {
			m.Label = append(m.Label, &dto.LabelPair{Name: &d.labels[j], Value: &values[j]})
		}
		slices.SortFunc(m.Label, func(a, b *dto.LabelPair) int { return strings.Compare(*a.Name, *b.Name) })
		if d.kind == prometheus.CounterValue {
			m.Counter = &dto.Counter{Value: &samples[i].value}
		} else {
			m.Gauge = &dto.Gauge{Value: &samples[i].value}
		}
		f.Metric = append(f.Metric, m)
	}
	return f
}

// topicCounter is one of the counters behind a namespace's.
type topicCounter struct {
	series
	loadedAt int64
}

// Collector gives the metrics of the loaded topics, each by itself or summed by namespace. A prometheus.Registry takes
// about 600 bytes for each series that it gathers, so that is given only their descriptions, and Metrics has the values.
type Collector struct {
	loaded        func() []*topic.Topic
	region        string
	perTopic      bool
	descs         []description
	node, counts  family[topicSample]
	topics        family[topicSample]
	subscriptions family[Subscription]
	peers         family[Replication]
	acks          family[AckSync]

	mu          sync.Mutex // one scrape at a time
	lastSums    map[series]float64
	lastTallies map[topicCounter]float64
}

// NewCollector returns a region's collector, which calls loaded at each scrape.
func NewCollector(region string, perTopic bool, loaded func() []*topic.Topic) *Collector {
	topic, subscription := []string{"namespace"}, []string{"namespace"}
	if perTopic {
		topic, subscription = []string{"namespace", "topic"}, []string{"namespace", "topic", "subscription"}
	}
	remote := []string{"remote_cluster"}
	c := &Collector{loaded: loaded, region: region, perTopic: perTopic}
	c.node = addFamily(c, "pulsar_broker_", slices.Concat(topicCount, brokerMetrics))
	c.counts = addFamily(c, "pulsar_", topicCount, "namespace")
	c.topics = slices.Concat(addFamily(c, "pulsar_", brokerMetrics, topic...), addFamily(c, "", topicMetrics, topic...))
	c.subscriptions = addFamily(c, "", subscriptionMetrics, subscription...)
	c.peers = addFamily(c, "", peerMetrics, slices.Concat(topic, remote)...)
	c.acks = addFamily(c, "", ackSyncMetrics, slices.Concat(subscription, remote)...)
	return c
}

func (c *Collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- prometheus.NewDesc(desc.name, desc.help, desc.labels, prometheus.Labels{"cluster": c.region})
	}
}

func (c *Collector) Collect(chan<- prometheus.Metric) {}

// Metrics reads the topics' statistics, and builds one family at a time. They cost nothing between scrapes.
func (c *Collector) Metrics() iter.Seq[*dto.MetricFamily] {
	return func(yield func(*dto.MetricFamily) bool) {
		samples := c.scrape()
		for _, d := range slices.SortedFunc(maps.Keys(samples), func(a, b *description) int { return strings.Compare(a.name, b.name) }) {
			if !yield(d.family(c.region, samples[d])) {
				return
			}
			delete(samples, d)
		}
	}
}

func (c *Collector) scrape() map[*description][]seriesValue {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &scrape{
		Collector: c, samples: map[*description][]seriesValue{}, sums: map[series]float64{},
		tallies: map[topicCounter]float64{},
	}
	for i := range c.node {
		s.sums[series{desc: &c.node[i].description}] = 0
	}
	for _, t := range c.loaded() {
		s.topic(t)
	}
	for series, sum := range s.sums {
		s.add(series.desc, &series.labelValues, sum)
	}
	c.lastSums, c.lastTallies = s.sums, s.tallies
	return s.samples
}

// scrape is one reading of all the topics.
type scrape struct {
	*Collector
	samples  map[*description][]seriesValue
	loadedAt int64 // of the topic that is being read
	sums     map[series]float64
	tallies  map[topicCounter]float64
}

func (s *scrape) add(desc *description, at *labelValues, value float64) {
	if !math.IsNaN(value) {
		s.samples[desc] = append(s.samples[desc], seriesValue{at, value})
	}
}

func (s *scrape) topic(t *topic.Topic) {
	stats, at := sampleOf(t), labelValues{namespace: t.Name().Namespace.String(), topic: t.Name().String()}
	s.loadedAt = t.LoadedAt().UnixNano()
	s.node.read(s, stats, labelValues{})
	s.counts.read(s, stats, labelValues{namespace: at.namespace})
	s.topics.read(s, stats, at)
	for name, subscription := range stats.Subscriptions {
		s.subscriptions.read(s, &subscription, labelValues{at.namespace, at.topic, name, ""})
		for region, acks := range subscription.AckSync {
			s.acks.read(s, &acks, labelValues{at.namespace, at.topic, name, region})
		}
	}
	for region, peer := range stats.Replication {
		s.peers.read(s, &peer, labelValues{at.namespace, at.topic, "", region})
	}
}

func (f family[T]) read(s *scrape, from *T, at labelValues) {
	for i, m := range f {
		if m.applies != nil && !m.applies(from) {
			continue
		}
		own, value := series{&f[i].description, at}, m.value(from)
		if s.perTopic && at.topic != "" {
			s.add(own.desc, &at, value)
		} else if m.merge != nil {
			s.fold(own, value, m.merge, m.persistent)
		}
	}
}

// fold takes a sample into its namespace's. If one gauge is unknown, so is their sum.
func (s *scrape) fold(own series, value float64, merge func(a, b float64) float64, persistent bool) {
	whole := own
	whole.topic, whole.subscription = "", ""
	sum, begun := s.sums[whole]
	switch {
	case own.desc.kind == prometheus.CounterValue:
		// A plain sum would fall when a topic leaves, and Prometheus would count all the rest as new.
		if !begun {
			sum = s.lastSums[whole]
		}
		t := topicCounter{own, s.loadedAt}
		s.tallies[t] = value
		if before, seen := s.lastTallies[t]; seen && value >= before {
			value -= before
		} else if persistent {
			value = 0 // it was counted where the topic was before
		}
		s.sums[whole] = sum + value
	case begun:
		s.sums[whole] = merge(sum, value)
	default:
		s.sums[whole] = value
	}
}
