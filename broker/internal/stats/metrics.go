package stats

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/storage"
)

// metric is one series, read from a T. A value of NaN has no sample. The help texts are the rows of docs/monitoring.md.
type metric[T any] struct {
	description
	value   func(*T) float64
	applies func(*T) bool // nil for always
	// persistent says that a counter is stored with its topic. Others start again when the topic is loaded.
	persistent bool
	// merge makes a namespace's figure of those of its topics. Without it the namespace has none.
	merge func(a, b float64) float64
}

func add(a, b float64) float64 { return a + b }

func gauge[T any, N int | int64 | float64](name, help string, value func(*T) N) metric[T] {
	return metric[T]{description: description{name, help, prometheus.GaugeValue, nil}, value: func(t *T) float64 { return float64(value(t)) }, merge: add}
}

func counter[T any, N int64 | uint64](name, help string, value func(*T) N) metric[T] {
	return metric[T]{description: description{name, help, prometheus.CounterValue, nil}, value: func(t *T) float64 { return float64(value(t)) }, merge: add}
}

// optionalGauge makes a gauge of a figure that may be unknown.
func optionalGauge[T any](name, help string, unit float64, value func(*T) *int64) metric[T] {
	return gauge(name, help, func(t *T) float64 {
		if n := value(t); n != nil {
			return float64(*n) * unit
		}
		return math.NaN()
	})
}

func boolGauge[T any](name, help string, value func(*T) bool) metric[T] {
	return gauge(name, help, func(t *T) float64 { return prom.OneIf(value(t)) })
}

func (m metric[T]) stored() metric[T] {
	m.persistent = true
	return m
}

func (m metric[T]) mergedBy(merge func(a, b float64) float64) metric[T] {
	m.merge = merge
	return m
}

// only leaves a metric out for the topics that it says nothing about.
func (m metric[T]) only(applies func(*T) bool) metric[T] {
	m.applies = applies
	return m
}

type topicSample struct {
	Topic
	// The JSON lacks the rest.
	rules               *rules.Rules
	compactions         compaction.Totals
	compacted           storage.CompactedInfo
	producerNames       storage.ProducerNames
	unsplittableBatches int64
	writes              topic.Writes
	wroteLately         bool
	backlogAge          float64 // in seconds, or NaN
}

func sampleOf(ctx context.Context, t *topic.Topic) *topicSample {
	s := &topicSample{Topic: Of(t), rules: t.Rules(), producerNames: t.Log().Producers.Names()}
	s.unsplittableBatches = t.Producers().UnsplittableBatches()
	_, s.compactions = t.Compaction().Stats()
	s.compacted, _ = t.Log().Compactor.Info()
	s.writes, s.wroteLately = t.Producers().Writes(time.Now())
	if name, stored, err := t.OldestInBacklog(ctx); err != nil {
		s.backlogAge = math.NaN()
	} else if name != "" {
		s.backlogAge = max(time.Since(stored), 0).Truncate(time.Second).Seconds()
	}
	return s
}

func (s *topicSample) isCompacted() bool {
	return s.compactions != compaction.Totals{} || s.compacted.Entries > 0
}

func (s *topicSample) isDeduplicated() bool { return s.producerNames != storage.ProducerNames{} }

func (s *topicSample) isReplicated() bool { return len(s.Replication) > 0 || s.ReplicationSkipped > 0 }

func overSubscriptions[N int | int64 | float64](value func(Subscription) N) func(*topicSample) N {
	return func(s *topicSample) (sum N) {
		for _, subscription := range s.Subscriptions {
			sum += value(subscription)
		}
		return sum
	}
}

var topicCount = []metric[topicSample]{gauge("topics_count", "Loaded topics.", func(*topicSample) int { return 1 })}

// brokerMetrics are given for each topic as pulsar_NAME, and for the node as pulsar_broker_NAME.
var brokerMetrics = []metric[topicSample]{
	gauge("subscriptions_count", "Subscriptions.", func(s *topicSample) int { return len(s.Subscriptions) }),
	gauge("producers_count", "Connected producers.", func(s *topicSample) int { return len(s.Publishers) }),
	gauge("consumers_count", "Connected consumers.", overSubscriptions(func(s Subscription) int { return len(s.Consumers) })),
	gauge("rate_in", "Messages stored per second, copies from other regions included.", func(s *topicSample) float64 { return s.MsgRateIn }),
	gauge("rate_out", "Messages delivered per second.", func(s *topicSample) float64 { return s.MsgRateOut }),
	gauge("throughput_in", "Bytes stored per second.", func(s *topicSample) float64 { return s.MsgThroughputIn }),
	gauge("throughput_out", "Bytes delivered per second.", func(s *topicSample) float64 { return s.MsgThroughputOut }),
	gauge("storage_size", "Bytes retained, counting one copy.", func(s *topicSample) int64 { return s.StorageSize }),
	gauge("storage_logical_size", "Bytes retained, counting one copy.", func(s *topicSample) int64 { return s.StorageSize }),
	gauge("msg_backlog", "Unacked entries, summed over the subscriptions.", overSubscriptions(func(s Subscription) int64 { return s.MsgBacklog })),
}

var topicMetrics = []metric[topicSample]{
	counter("pulsar_in_messages_total", "Messages stored.", func(s *topicSample) int64 { return s.MsgInCounter }),
	counter("pulsar_in_bytes_total", "Bytes stored.", func(s *topicSample) int64 { return s.BytesInCounter }),
	counter("pulsar_out_messages_total", "Messages delivered.", func(s *topicSample) int64 { return s.MsgOutCounter }),
	counter("pulsar_out_bytes_total", "Bytes delivered.", func(s *topicSample) int64 { return s.BytesOutCounter }),
	gauge("pulsar_consumer_msg_ack_rate", "Acks per second.", overSubscriptions(func(s Subscription) float64 { return s.MessageAckRate })),
	gauge("pulsar_storage_backlog_size", "Bytes from the oldest unacked entry on.", func(s *topicSample) int64 { return s.BacklogSize }),
	gauge("pulsar_storage_backlog_age_seconds", "Age of the oldest entry that a durable subscription has not acked, or 0.",
		func(s *topicSample) float64 { return s.backlogAge }).mergedBy(math.Max),
	gauge("pulsar_storage_backlog_quota_limit", "The backlog quota in bytes, if there is one.",
		func(s *topicSample) int64 { return s.rules.SizeQuota.Limit }).only(func(s *topicSample) bool { return s.rules.SizeQuota.Limit > 0 }).mergedBy(nil),
	gauge("pulsar_storage_backlog_quota_limit_time", "The backlog quota in seconds, if there is one.",
		func(s *topicSample) float64 { return s.rules.AgeQuota.Limit.Seconds() }).only(func(s *topicSample) bool { return s.rules.AgeQuota.Limit > 0 }).mergedBy(nil),

	counter("pulsar_compaction_succeed_count", "Compactions that have succeeded.",
		func(s *topicSample) int64 { return s.compactions.Succeeded }).only((*topicSample).isCompacted),
	counter("pulsar_compaction_failed_count", "Compactions that have failed.",
		func(s *topicSample) int64 { return s.compactions.Failed }).only((*topicSample).isCompacted),
	counter("pulsar_compaction_removed_event_count", "Messages that compactions have removed.",
		func(s *topicSample) int64 { return s.compactions.Removed }).only((*topicSample).isCompacted),
	counter("pulsar_compaction_duration_time_in_mills", "Milliseconds that compactions have taken.",
		func(s *topicSample) int64 { return s.compactions.Took.Milliseconds() }).only((*topicSample).isCompacted),
	gauge("pulsar_compaction_compacted_entries_count", "Entries in the compacted ledger.",
		func(s *topicSample) int64 { return s.compacted.Entries }).only((*topicSample).isCompacted),
	gauge("pulsar_compaction_compacted_entries_size", "Bytes in the compacted ledger.",
		func(s *topicSample) int64 { return s.compacted.Bytes }).only((*topicSample).isCompacted),

	gauge("geminga_deduplication_producer_names", "Producer names that deduplication remembers.",
		func(s *topicSample) int { return s.producerNames.Count }).only((*topicSample).isDeduplicated),
	counter("geminga_deduplication_names_forgotten_total", "Generated producer names that were forgotten before their time, to make room for others.",
		func(s *topicSample) int64 { return s.producerNames.ForgottenEarly }).only((*topicSample).isDeduplicated),
	counter("geminga_deduplication_inseparable_batches_total", "Batches that were stored whole, though they may repeat messages, since they could not be taken apart.",
		func(s *topicSample) int64 { return s.unsplittableBatches }).only((*topicSample).isDeduplicated),

	optionalGauge("geminga_topic_only_here_messages", "Messages of a replicated topic that no other region holds.", 1,
		func(s *topicSample) *int64 { return s.OnlyHere.BacklogMessages }).only((*topicSample).isReplicated),
	optionalGauge("geminga_topic_only_here_bytes", "Bytes of a replicated topic that no other region holds.", 1,
		func(s *topicSample) *int64 { return s.OnlyHere.BacklogBytes }).only((*topicSample).isReplicated),
	gauge("geminga_topic_only_here_subscriptions", "Durable subscriptions of a replicated topic that no other region is known to have.",
		func(s *topicSample) int { return s.SubscriptionsOnlyHere }).only((*topicSample).isReplicated),
	gauge("geminga_topic_only_here_backlog", "Unacked entries of the subscriptions that no other region is known to have.",
		func(s *topicSample) int64 { return s.BacklogOnlyHere }).only((*topicSample).isReplicated),
	counter("geminga_topic_skipped_total", "Entries of any other region that were dropped before they could be copied here.",
		func(s *topicSample) uint64 { return s.ReplicationSkipped }).stored().only((*topicSample).isReplicated),
	gauge("geminga_topic_receipts_waiting", "Receipts that wait for other regions.",
		func(s *topicSample) int64 { return s.ReceiptsWaiting }).only((*topicSample).isReplicated),
}

// writeMetrics are Pulsar's histograms, which are gauges of the last minute. A bucket leaves out those below it.
var writeMetrics = slices.Concat(
	buckets("pulsar_storage_write_latency_", "that took %s to store", func(w *topic.Writes) []int64 { return w.ByLatency[:] },
		"le_0_5 0.5 ms", "le_1 1 ms", "le_5 5 ms", "le_10 10 ms", "le_20 20 ms", "le_50 50 ms", "le_100 100 ms", "le_200 200 ms", "le_1000 1 s", "overflow"),
	buckets("pulsar_entry_size_", "that have %s", func(w *topic.Writes) []int64 { return w.BySize[:] },
		"le_128 128 bytes", "le_512 512 bytes", "le_1_kb 1 KiB", "le_2_kb 2 KiB", "le_4_kb 4 KiB", "le_16_kb 16 KiB", "le_100_kb 100 KiB", "le_1_mb 1 MiB", "le_overflow"),
	[]metric[topicSample]{
		writeGauge("pulsar_storage_write_latency_sum", "Milliseconds that the last minute's entries took to store.",
			func(w *topic.Writes) float64 { return float64(w.Latency) / float64(time.Millisecond) }),
		writeGauge("pulsar_entry_size_sum", "Bytes of the last minute's entries.", func(w *topic.Writes) int64 { return w.Bytes }),
	})

func writeGauge[N int64 | float64](name, help string, value func(*topic.Writes) N) metric[topicSample] {
	return gauge(name, help, func(s *topicSample) N { return value(&s.writes) }).only(func(s *topicSample) bool { return s.wroteLately })
}

// buckets returns the gauges of a histogram's buckets, and of their count. Each is given as the end of its name, and
// but for the last its bound.
func buckets(prefix, measure string, counts func(*topic.Writes) []int64, endings ...string) (all []metric[topicSample]) {
	var below string
	for i, ending := range endings {
		name, bound, _ := strings.Cut(ending, " ")
		span := "over " + below + " and up to " + bound
		if i == 0 {
			span = "up to " + bound
		} else if bound == "" {
			span = "over " + below
		}
		help := "The last minute's entries " + fmt.Sprintf(measure, span) + "."
		all, below = append(all, writeGauge(prefix+name, help, func(w *topic.Writes) int64 { return counts(w)[i] })), bound
	}
	return append(all, writeGauge(prefix+"count", "Entries that producers stored in the last minute.", func(w *topic.Writes) (sum int64) {
		for _, count := range counts(w) {
			sum += count
		}
		return sum
	}))
}

var subscriptionMetrics = []metric[Subscription]{
	gauge("pulsar_subscription_back_log", "Unacked entries.", func(s *Subscription) int64 { return s.MsgBacklog }),
	gauge("pulsar_subscription_back_log_no_delayed", "Unacked entries that are due.", func(s *Subscription) int64 { return s.MsgBacklogNoDelayed }),
	gauge("pulsar_subscription_delayed", "Entries that are held back until their time.", func(s *Subscription) int64 { return s.MsgDelayed }),
	gauge("pulsar_subscription_unacked_messages", "Messages that Shared and Key_Shared consumers hold.", func(s *Subscription) int64 { return s.UnackedMessages }),
	boolGauge("pulsar_subscription_blocked_on_unacked_messages", "1 while the limit on its unacked messages stops delivery.",
		func(s *Subscription) bool { return s.BlockedSubscriptionOnUnackedMsgs }),
	gauge("pulsar_subscription_msg_rate_out", "Messages delivered per second.", func(s *Subscription) float64 { return s.MsgRateOut }),
	gauge("pulsar_subscription_msg_throughput_out", "Bytes delivered per second.", func(s *Subscription) float64 { return s.MsgThroughputOut }),
	gauge("pulsar_subscription_msg_rate_redeliver", "Messages given back per second.", func(s *Subscription) float64 { return s.MsgRateRedeliver }),
	gauge("pulsar_subscription_msg_ack_rate", "Acks per second.", func(s *Subscription) float64 { return s.MessageAckRate }),
	gauge("pulsar_subscription_msg_rate_expired", "Entries that outlived their time to live, per second.", func(s *Subscription) float64 { return s.MsgRateExpired }),
	counter("pulsar_subscription_total_msg_expired", "Entries that outlived their time to live.", func(s *Subscription) int64 { return s.TotalMsgExpired }),
	gauge("pulsar_subscription_consumers_count", "Connected consumers.", func(s *Subscription) int { return len(s.Consumers) }),
	gauge("pulsar_subscription_last_acked_timestamp", "When it was last acked, in Unix milliseconds, or 0.",
		func(s *Subscription) int64 { return s.LastAckedTimestamp }).mergedBy(math.Max),
	gauge("pulsar_subscription_last_consumed_timestamp", "When it last delivered, in Unix milliseconds, or 0.",
		func(s *Subscription) int64 { return s.LastConsumedTimestamp }).mergedBy(math.Max),
	counter("geminga_subscription_evicted_total", "Entries that a backlog quota dropped.", func(s *Subscription) int64 { return s.TotalMsgEvicted }),
	counter("geminga_subscription_dropped_total", "Non-persistent entries that no consumer took in time.", func(s *Subscription) int64 { return s.TotalMsgDropped }),
}

var peerMetrics = []metric[Replication]{
	gauge("pulsar_replication_rate_in", "Messages received per second.", func(s *Replication) float64 { return s.MsgRateIn }),
	gauge("pulsar_replication_rate_out", "Messages sent per second.", func(s *Replication) float64 { return s.MsgRateOut }),
	gauge("pulsar_replication_throughput_in", "Bytes received per second.", func(s *Replication) float64 { return s.MsgThroughputIn }),
	gauge("pulsar_replication_throughput_out", "Bytes sent per second.", func(s *Replication) float64 { return s.MsgThroughputOut }),
	gauge("pulsar_replication_backlog", "Entries that the other region has yet to get.", func(s *Replication) int64 { return s.ReplicationBacklog }),
	boolGauge("pulsar_replication_connected_count", "1 while the other region answers for this topic.", func(s *Replication) bool { return s.Connected }),
	optionalGauge("pulsar_replication_delay_in_seconds", "Age of the oldest entry that the other region has yet to get.", 1e-3,
		func(s *Replication) *int64 { return s.OldestAgeMillis }).mergedBy(math.Max),
	optionalGauge("geminga_replication_backlog_messages", "This region's messages that the other has yet to get.", 1, func(s *Replication) *int64 { return s.BacklogMessages }),
	optionalGauge("geminga_replication_backlog_bytes", "This region's bytes that the other has yet to get.", 1, func(s *Replication) *int64 { return s.BacklogBytes }),
	optionalGauge("geminga_replication_incoming_backlog", "Entries that the other region last said it had, and that have not come.", 1,
		func(s *Replication) *int64 { return s.IncomingBacklog }),
	gauge("geminga_replication_relay_backlog", "Entries of third regions that the other is not known to hold.", func(s *Replication) int64 { return s.RelayBacklog }),
	boolGauge("geminga_replication_missing", "1 while this region waits for an entry that the other may have.", func(s *Replication) bool { return s.Missing != "" }),
	counter("geminga_replication_skipped_total", "The other region's entries that were dropped before they could be copied here.",
		func(s *Replication) uint64 { return s.Skipped }).stored(),
}

var ackSyncMetrics = []metric[AckSync]{
	optionalGauge("geminga_subscription_acks_last_sync_timestamp_seconds", "The time up to which the other region has the subscription's acks.", 1e-3,
		func(s *AckSync) *int64 { return s.LastSyncTimestamp }).mergedBy(math.Min),
	boolGauge("geminga_subscription_acks_synced", "1 while the other region has confirmed every ack, and holds all of the backlog.",
		func(s *AckSync) bool { return s.Synced }).mergedBy(math.Min),
	gauge("geminga_subscription_missing_backlog", "Unacked entries that the other region does not hold.", func(s *AckSync) int64 { return s.MissingBacklog }),
	gauge("geminga_subscription_lost_backlog", "Unacked entries that the other region has trimmed or passed over.", func(s *AckSync) int64 { return s.LostBacklog }),
}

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
	c.topics = slices.Concat(addFamily(c, "pulsar_", brokerMetrics, topic...), addFamily(c, "", slices.Concat(topicMetrics, writeMetrics), topic...))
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
	ctx, cancel := context.WithTimeout(context.Background(), ageTimeout)
	defer cancel()
	for _, t := range c.loaded() {
		s.topic(ctx, t)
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

func (s *scrape) topic(ctx context.Context, t *topic.Topic) {
	stats, at := sampleOf(ctx, t), labelValues{namespace: t.Name().Namespace.String(), topic: t.Name().String()}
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
