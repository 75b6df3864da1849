// Package prom shortens the declaration of Prometheus metrics whose values are read at each scrape.
package prom

import "github.com/prometheus/client_golang/prometheus"

// Descs are the metrics that one collector may report. Declaring a metric through them keeps the collector's
// description, and so the manual's table, complete.
type Descs []*prometheus.Desc

// New declares a metric.
func (d *Descs) New(name, help string, labels ...string) *prometheus.Desc {
	desc := prometheus.NewDesc(name, help, labels, nil)
	*d = append(*d, desc)
	return desc
}

// Describe is that of a [prometheus.Collector].
func (d *Descs) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range *d {
		out <- desc
	}
}

// Gauge returns the collector of a single figure.
func Gauge[N int | int64 | float64](name, help string, value func() N) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
}

// OneIf is the value of a gauge that says yes or no.
func OneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
