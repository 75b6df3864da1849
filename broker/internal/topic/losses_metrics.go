package topic

import "github.com/prometheus/client_golang/prometheus"

var (
	lossLabels = []string{"cluster", "topic"}

	lostDesc = prometheus.NewDesc("geminga_ledger_lost_entries",
		"Entries of a topic that have no sound copy in the region. Every broker reports the whole region's.", lossLabels, nil)
	givenUpDesc = prometheus.NewDesc("geminga_ledger_given_up_entries_total",
		"Entries of a topic that `geminga ledgers give-up` has passed over.", lossLabels, nil)
	noticesDesc = prometheus.NewDesc("geminga_ledger_loss_notices",
		"Losses of a topic that are no known entries, such as acks or the end of a ledger, until `geminga ledgers give-up`.", lossLabels, nil)
)

func (*Losses) describe(out chan<- *prometheus.Desc) {
	out <- lostDesc
	out <- givenUpDesc
	out <- noticesDesc
}

// collect has series only for the topics that have lost something.
func (w *Losses) collect(out chan<- prometheus.Metric) {
	type counts struct{ lost, givenUp, notices int64 }
	region := w.registry.node.Region()
	topics := map[string]counts{}
	w.mu.Lock()
	for name, record := range w.records {
		topics[name.String()] = counts{givenUp: record.GivenUp, notices: int64(len(record.Notices))}
	}
	for _, l := range w.lost {
		c := topics[l.Topic]
		if c.lost += l.Count; l.EndUnknown {
			c.notices++
		}
		topics[l.Topic] = c
	}
	w.mu.Unlock()
	for topic, c := range topics {
		out <- prometheus.MustNewConstMetric(lostDesc, prometheus.GaugeValue, float64(c.lost), region, topic)
		out <- prometheus.MustNewConstMetric(givenUpDesc, prometheus.CounterValue, float64(c.givenUp), region, topic)
		out <- prometheus.MustNewConstMetric(noticesDesc, prometheus.GaugeValue, float64(c.notices), region, topic)
	}
}
