package workload

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

const (
	probeInterval = 50 * time.Millisecond
	// A probe is replaced, if its region lets a new one in, once it has had no receipt for probeSilence.
	probeSilence = time.Second
	// probeQueue lets a probe go on sending to a region that is frozen, which finds those sends when it wakes.
	probeQueue = 2000
)

// probe keeps a producer attached to one region for as long as that serves, and tries to attach one whenever it does not.
// The producer never reconnects and has the name that the broker gave it, so it is known which region gave each receipt.
func (w *Workload) probe(region string) {
	options := w.options.Direct(region)
	// The keep-alive is the client's own long one, so that a connection outlasts a freeze.
	options.OperationTimeout, options.ConnectionTimeout = requestTimeout, requestTimeout
	client, err := pulsar.NewClient(options)
	if err != nil {
		return // the judge finds no receipts
	}
	defer client.Close()
	end := func() {}
	for ; w.sending.Err() == nil; pause(w.sending, retryInterval) {
		if w.Serving([]string{region}, w.Now()-probeSilence) != "" {
			continue
		}
		producer, err := client.CreateProducer(pulsar.ProducerOptions{
			Topic: w.fullName(Probed), MaxReconnectToBroker: new(uint), DisableBatching: true,
			SendTimeout: -1, MaxPendingMessages: probeQueue, DisableBlockIfQueueFull: true,
		})
		if err != nil {
			continue
		}
		if name := producer.Name(); name[:max(strings.LastIndexByte(name, '-'), 0)] != region {
			producer.Close()
			continue
		}
		end()
		ctx, cancel := context.WithCancel(w.sending)
		end = cancel
		w.readers.Go(func() { w.sendProbes(ctx, region, producer) })
		pause(w.sending, probeSilence)
	}
	end()
}

func (w *Workload) sendProbes(ctx context.Context, region string, producer pulsar.Producer) {
	defer producer.Close()
	record := &judge.Probe{Region: region}
	w.mu.Lock()
	w.probes = append(w.probes, record)
	w.mu.Unlock()
	for ; ctx.Err() == nil; pause(ctx, probeInterval) {
		sent := w.Now()
		producer.SendAsync(ctx, &pulsar.ProducerMessage{Payload: []byte(region)}, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			if err == nil {
				w.mu.Lock()
				defer w.mu.Unlock()
				record.Receipts = append(record.Receipts, judge.Span{From: sent, Until: w.Now()})
			}
		})
	}
}

// Serving names one of the regions that has given a receipt for a probe that was sent after since, or none.
func (w *Workload) Serving(regions []string, since time.Duration) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, p := range slices.Backward(w.probes) {
		if last := len(p.Receipts) - 1; last >= 0 && p.Receipts[last].From >= since && slices.Contains(regions, p.Region) {
			return p.Region
		}
	}
	return ""
}
