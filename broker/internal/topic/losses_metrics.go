package topic

import "github.com/prometheus/client_golang/prometheus"

// lossMetrics have series only for the topics that have lost something. Every broker reports the whole region's.
type lossMetrics struct{ lost, givenUp, notices *prometheus.Desc }

func newLossMetrics(region string) lossMetrics {
	desc := func(name, help string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, []string{"topic"}, prometheus.Labels{"cluster": region})
	}
	return lossMetrics{
		lost:    desc("geminga_ledger_lost_entries", "Entries of a topic that have no sound copy in the region. Every broker reports all topics."),
		givenUp: desc("geminga_ledger_given_up_entries_total", "Entries of a topic that an operator has given up."),
		notices: desc("geminga_ledger_loss_notices", "Other losses of a topic, such as acks or the end of a ledger, until an operator gives them up."),
	}
}

func (w *Losses) describe(out chan<- *prometheus.Desc) {
	out <- w.metrics.lost
	out <- w.metrics.givenUp
	out <- w.metrics.notices
}

func (w *Losses) collect(out chan<- prometheus.Metric) {
	type counts struct{ lost, givenUp, notices int64 }
	topics := map[string]counts{}
	w.mu.Lock()
	for name, record := range w.records {
		topics[name.String()] = counts{givenUp: record.GivenUp, notices: int64(len(record.Notices))}
	}
	for _, l := range w.lost {
		c := topics[l.Topic]
		c.lost += l.Count
		if l.EndUnknown {
			c.notices++
		}
		topics[l.Topic] = c
	}
	w.mu.Unlock()
	for topic, c := range topics {
		out <- prometheus.MustNewConstMetric(w.metrics.lost, prometheus.GaugeValue, float64(c.lost), topic)
		out <- prometheus.MustNewConstMetric(w.metrics.givenUp, prometheus.CounterValue, float64(c.givenUp), topic)
		out <- prometheus.MustNewConstMetric(w.metrics.notices, prometheus.GaugeValue, float64(c.notices), topic)
	}
}
