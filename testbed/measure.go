package testbed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// Workload is a load to put on topics that exist and that nothing else uses.
type Workload struct {
	Topics []string
	// From publishes. To consumes, unless it is nil.
	From, To pulsar.Client
	// Backlog publishes everything first, and measures only the consuming.
	Backlog bool
	// Size is that of a payload, in bytes.
	Size int
	// Publishing ends after Count messages or, if that is 0, after Duration. WarmUp comes before, and is not measured.
	Count            int64
	Duration, WarmUp time.Duration
	// Rate is in messages a second, over all topics; 0 is as fast as possible.
	Rate float64
	// BatchDelay is how long a batch may wait to fill; 0 turns batching off.
	BatchDelay time.Duration
	// OneAtATime waits for each receipt before the next message.
	OneAtATime bool
	// Timeout is how long a receipt may take, and how long no message may arrive.
	Timeout time.Duration
	// Progress gets a line each second.
	Progress io.Writer
}

// Measurement is the outcome of a Workload. A side that was not measured is nil.
type Measurement struct {
	Published *Flow `json:"published,omitempty"`
	Consumed  *Flow `json:"consumed,omitempty"`
}

// Flow is the messages that got a receipt, or that reached the consumer.
type Flow struct {
	Messages           int64   `json:"messages"`
	Seconds            float64 `json:"seconds"`
	MessagesPerSecond  float64 `json:"messagesPerSecond"`
	MegabytesPerSecond float64 `json:"megabytesPerSecond"`
	// LatencyMillis counts from when a message was due to be sent.
	LatencyMillis *Percentiles `json:"latencyMillis,omitempty"`
}

// Percentiles overstate by less than 1%, and never understate.
type Percentiles struct {
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99.9"`
	Max  float64 `json:"max"`
}

// Check says what is wrong with a workload's numbers. Its error matches ErrUsage.
func (w Workload) Check() error {
	switch {
	case w.Size < load.StampSize || w.Size > load.MaxSize:
		return usageError{fmt.Errorf("the size must be from %d bytes to %d MiB", load.StampSize, load.MaxSize>>20)}
	case w.Count < 0 || w.Count == 0 && w.Duration <= 0:
		return usageError{errors.New("the count or the duration must be more than 0")}
	case w.Rate != 0 && !(w.Rate >= 0.01 && w.Rate <= 1e9):
		return usageError{fmt.Errorf("the rate cannot be %g; it is messages a second, from 0.01 to a billion", w.Rate)}
	}
	return nil
}

// Measure runs a workload. If it fails or ctx ends, it also returns what it had measured by then.
func Measure(ctx context.Context, w Workload) (Measurement, error) {
	if err := w.Check(); err != nil {
		return Measurement{}, err
	}
	defer load.Ballast()()
	m := &measuring{Workload: w, meter: load.NewMeter(w.Timeout)}
	if w.To != nil {
		stop, err := m.subscribe(m.meter.ReceiveStamped)
		if err != nil {
			return Measurement{}, err
		} else if w.Backlog {
			stop() // the subscription stays, and holds the backlog
		} else {
			defer stop()
		}
	}
	sender, err := load.Produce(w.From, w.Topics, load.Producing{BatchDelay: w.BatchDelay, OneAtATime: w.OneAtATime, Timeout: w.Timeout})
	if err != nil {
		return Measurement{}, err
	}
	defer sender.Close()
	plan := load.Plan{Size: w.Size, Count: w.Count, Duration: w.Duration, Rate: w.Rate}
	if w.Backlog {
		return m.backlog(ctx, sender, plan)
	}
	return m.live(ctx, sender, plan)
}

type measuring struct {
	Workload
	meter *load.Meter
}

func (m *measuring) subscribe(receive func([]byte)) (stop func(), err error) {
	return load.Consume(m.To, m.Topics, m.Size, receive, m.meter.Fail)
}

func (m *measuring) live(ctx context.Context, sender load.Sender, plan load.Plan) (result Measurement, err error) {
	plan.TimeReceipts, plan.Stamp = true, m.To != nil
	pass := func(stage string, plan load.Plan) (result Measurement, err error) {
		began := time.Now()
		defer m.narrate(stage, began)()
		err = m.meter.Publish(ctx, sender, plan)
		result.Published = m.flow(m.meter.Receipted.Load(), began, &m.meter.ToReceipt)
		if m.To != nil {
			if err == nil {
				err = m.meter.AwaitReceived(ctx)
			}
			result.Consumed = m.flow(m.meter.Received.Load(), began, &m.meter.ToDelivery)
		}
		return result, err
	}
	if warm := plan; m.WarmUp > 0 {
		warm.Count, warm.Duration = 0, m.WarmUp
		if _, err := pass("warming up", warm); err != nil {
			return result, err
		}
		m.meter.Reset()
	}
	return pass("measuring", plan)
}

func (m *measuring) backlog(ctx context.Context, sender load.Sender, plan load.Plan) (result Measurement, err error) {
	quiet := m.narrate("filling", time.Now())
	err = m.meter.Publish(ctx, sender, plan)
	quiet()
	if err != nil {
		return result, err
	}
	began := time.Now()
	defer m.narrate("measuring", began)()
	stop, err := m.subscribe(m.meter.Receive)
	if err != nil {
		return result, err
	}
	defer stop()
	err = m.meter.AwaitReceived(ctx)
	return Measurement{Consumed: m.flow(m.meter.Received.Load(), began, &m.meter.ToDelivery)}, err
}

func (m *measuring) flow(messages int64, began time.Time, latency *load.Histogram) *Flow {
	f := &Flow{Messages: messages, Seconds: time.Since(began).Seconds()}
	f.MessagesPerSecond = float64(messages) / f.Seconds
	f.MegabytesPerSecond = f.MessagesPerSecond * float64(m.Size) / 1e6
	if at := func(q float64) float64 { return millis(latency.Quantile(q)) }; latency.Count() > 0 {
		f.LatencyMillis = &Percentiles{P50: at(0.5), P90: at(0.9), P99: at(0.99), P999: at(0.999), Max: at(1)}
	}
	return f
}

func millis(d time.Duration) float64 { return math.Ceil(float64(d)/float64(time.Microsecond)) / 1000 }

// narrate writes a line each second, until stop.
func (m *measuring) narrate(stage string, began time.Time) (stop func()) {
	var narrator sync.WaitGroup
	stopped := make(chan struct{})
	receipted, received, last := m.meter.Receipted.Load(), m.meter.Received.Load(), began
	draining := m.Backlog && receipted > 0
	narrator.Go(func() {
		for tick := time.Tick(time.Second); ; {
			select {
			case <-stopped:
				return
			case <-tick:
			}
			now, nowReceipted, nowReceived := time.Now(), m.meter.Receipted.Load(), m.meter.Received.Load()
			line := fmt.Sprintf("%-10s %4.0fs", stage, now.Sub(began).Seconds())
			side := func(verb string, messages int64, latency *load.Histogram) {
				line += fmt.Sprintf("  %s %7.0f msg/s", verb, float64(messages)/now.Sub(last).Seconds())
				if latency.Count() > 0 {
					line += fmt.Sprintf(", p99 so far %.2f ms", millis(latency.Quantile(0.99)))
				}
			}
			if !draining {
				side("published", nowReceipted-receipted, &m.meter.ToReceipt)
			}
			if draining || m.To != nil && !m.Backlog {
				side("consumed", nowReceived-received, &m.meter.ToDelivery)
			}
			if late := now.Sub(began).Seconds() - float64(nowReceipted)/m.Rate; m.Rate > 0 && !draining && late >= 0.5 {
				line += fmt.Sprintf("  (%.1f s behind the rate)", late)
			}
			fmt.Fprintln(m.Progress, line)
			receipted, received, last = nowReceipted, nowReceived, now
		}
	})
	return func() {
		close(stopped)
		narrator.Wait()
	}
}
