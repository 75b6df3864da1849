package broker_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// scrape checks for samples in public/default, each written as a name and a value, and returns all the metrics.
func (r *region) scrape(labels string, samples ...string) string {
	r.t.Helper()
	metrics := string(r.http(http.MethodGet, "/metrics"))
	for _, sample := range samples {
		if line := strings.Replace(sample, " ", `{cluster="test",namespace="public/default"`+labels+"} ", 1); !strings.Contains(metrics, "\n"+line+"\n") {
			r.t.Errorf("the metrics lack %s", line)
		}
	}
	return metrics
}

func TestNamespaceSumsOutlastTheirTopics(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.SumTopics = true })
	for _, name := range []string{"stays", "goes"} {
		r.consumer(pulsar.ConsumerOptions{Topic: name}).Close()
		r.publish(name, "a", "b")
	}
	metrics := r.scrape("", "pulsar_topics_count 2", "pulsar_in_messages_total 4", "pulsar_msg_backlog 4", "pulsar_subscription_back_log 4")
	if strings.Contains(metrics, "topic=") || strings.Contains(metrics, "subscription=") {
		t.Errorf("a topic has a series of its own:\n%s", metrics)
	}

	r.http(http.MethodDelete, topics+"goes?force=true")
	r.unload("stays")
	r.publish("stays", "c")
	for range 2 {
		r.scrape("", "pulsar_topics_count 1", "pulsar_in_messages_total 5", "pulsar_subscription_back_log 3")
	}
}

func TestMetricsOfCompactionAndOfDelaysWithNoConsumer(t *testing.T) {
	r := startRegion(t)
	const ofTopic = `,topic="persistent://public/default/t"`
	r.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared}).Close()
	r.publishAt("t", "overdue", time.Now().Add(-time.Hour))
	r.publishAt("t", "tomorrow", time.Now().Add(24*time.Hour))
	r.unload("t")
	r.stats("t")
	if metrics := r.scrape(`,subscription="s"`+ofTopic, "pulsar_subscription_delayed 1", "pulsar_subscription_back_log_no_delayed 1"); strings.Contains(metrics, "compaction") {
		t.Error("a topic that was never compacted has series of compaction")
	}

	r.http(http.MethodPut, topics+"t/compaction")
	regiontest.Eventually(t, "it is compacted", func() bool { return strings.Contains(string(r.http(http.MethodGet, topics+"t/compaction")), "SUCCESS") })
	r.scrape(ofTopic, "pulsar_compaction_succeed_count 1", "pulsar_compaction_failed_count 0",
		"pulsar_compaction_removed_event_count 1", "pulsar_compaction_compacted_entries_count 1")

	// An Exclusive consumer ignores delays, whatever was counted before it came.
	r.expect(r.consumer(pulsar.ConsumerOptions{Topic: "t"}), "overdue", "tomorrow")
	r.scrape(`,subscription="s"`+ofTopic, "pulsar_subscription_delayed 0")
}
