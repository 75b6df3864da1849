package geo

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	up, roundTrip, window, queued, limit *prometheus.GaugeVec
	sent, dropped                        *prometheus.CounterVec
	received                             prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	with, byRegion := promauto.With(registerer), []string{"remote_cluster"}
	gauge := func(name, help string) *prometheus.GaugeVec {
		return with.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, byRegion)
	}
	return &metrics{
		up:        gauge("geminga_geo_link_up", "Whether the link to a region is up."),
		roundTrip: gauge("geminga_geo_round_trip_seconds", "Round trip of the last ping on the link to a region."),
		window:    gauge("geminga_geo_window_bytes", "Bytes that this broker may have on their way to a region. It follows the measured rate."),
		queued:    gauge("geminga_geo_queued_bytes", "Bytes of datagrams that wait for their turn on the link to a region."),
		limit: gauge("geminga_geo_bandwidth_limit_bytes",
			"Bytes a second that this broker may send to a region: its part of `broker.maxLinkBandwidth`, if that is set."),
		sent: with.NewCounterVec(prometheus.CounterOpts{
			Name: "geminga_geo_sent_bytes_total", Help: "Bytes of datagrams sent to a region, after compression.",
		}, byRegion),
		received: with.NewCounter(prometheus.CounterOpts{
			Name: "geminga_geo_received_bytes_total", Help: "Bytes of datagrams received, before decompression.",
		}),
		dropped: with.NewCounterVec(prometheus.CounterOpts{
			Name: "geminga_geo_dropped_total", Help: "Datagrams and chunks that this node dropped, by reason.",
		}, []string{"reason"}),
	}
}

func (m *metrics) forget(region string) {
	for _, gauge := range []*prometheus.GaugeVec{m.up, m.roundTrip, m.window, m.queued, m.limit} {
		gauge.DeleteLabelValues(region)
	}
	m.sent.DeleteLabelValues(region)
}
