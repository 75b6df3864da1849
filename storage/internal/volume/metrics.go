package volume

import "github.com/prometheus/client_golang/prometheus"

const metricPrefix = "geminga_volume_"

type metrics struct {
	commitSeconds                     prometheus.Histogram
	writtenBytes, copiedBytes, damage prometheus.Counter
	unregister                        func()
}

func newMetrics() *metrics {
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: metricPrefix + name, Help: help})
	}
	return &metrics{
		commitSeconds: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    metricPrefix + "commit_seconds",
			Help:    "Time to write and sync one group of entries.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 16),
		}),
		writtenBytes: counter("written_bytes_total", "Bytes appended to volumes."),
		copiedBytes:  counter("copied_bytes_total", "Bytes copied forward to reclaim space."),
		damage:       counter("damage_total", "Times that stored entries were found damaged."),
		unregister:   func() {},
	}
}

func (m *metrics) register(r prometheus.Registerer, s *Store) error {
	if r == nil {
		return nil
	}
	gauge := func(name, help string, value func() int64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: metricPrefix + name, Help: help},
			func() float64 { return float64(value()) })
	}
	sum := func(of func(*volume) int64) func() int64 {
		return func() (total int64) {
			s.mu.RLock()
			defer s.mu.RUnlock()
			for _, v := range s.volumes {
				total += of(v)
			}
			return total
		}
	}
	all := prometheus.NewRegistry()
	all.MustRegister(
		m.commitSeconds, m.writtenBytes, m.copiedBytes, m.damage,
		gauge("instances", "Volumes on disk.", sum(func(*volume) int64 { return 1 })),
		gauge("stored_bytes", "Bytes in volumes, dropped ledgers included.", sum(func(v *volume) int64 { return v.bytes })),
		gauge("live_bytes", "Bytes in volumes that belong to ledgers not dropped.", sum(func(v *volume) int64 { return v.live })),
		gauge("queued_bytes", "Bytes waiting to be written.", s.queued.Load),
		gauge("free_bytes", "Free space on the volumes' file system.", s.space.free.Load),
		gauge("writable", "1 unless the disk is full or has failed.", func() int64 {
			if s.Writable() != nil {
				return 0
			}
			return 1
		}),
	)
	if err := r.Register(all); err != nil {
		return err
	}
	m.unregister = func() { r.Unregister(all) }
	return nil
}
