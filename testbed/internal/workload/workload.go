// Package workload runs stock producers and consumers in every region, and records all that they see.
package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

const (
	// The client's own defaults take up to a minute to notice a hung broker, or to try again.
	keepAlive      = 2 * time.Second
	requestTimeout = 5 * time.Second
	retryInterval  = 250 * time.Millisecond

	closeTimeout = 10 * time.Second
)

// The local names of the topics.
const (
	// Ordered has Exclusive subscriptions, and Shared has Shared ones. Both are to retain everything.
	Ordered, Shared = "drill-ordered", "drill-shared"
	// Trimmed is to have no retention. It is not read back.
	Trimmed = "drill-trimmed"
	// Compacted is to have no retention, and a threshold for compaction. It has no subscription until it is read back.
	Compacted = "drill-compacted"
	// Probed is to give receipts without waiting for another region. It is not read back.
	Probed = "drill-probed"
)

// Options describe a workload.
type Options struct {
	Namespace string
	Regions   []string
	// Client gives the address and credentials for a region's clients.
	Client func(region string) pulsar.ClientOptions
	// Direct gives those of the region itself, wherever its clients' address leads.
	Direct func(region string) pulsar.ClientOptions
	// Rate is how many messages a second each region's producers send in all.
	Rate int
	// Local adds producers whose messages have replication disabled.
	Local bool
	// Trim adds the trimmed topic.
	Trim bool
	// Cumulative is how many consumers in each region ack cumulatively.
	Cumulative int
	// Seek adds consumers that seek, Restart producers that restart, and Compact the compacted topic.
	Seek, Restart, Compact bool
	// Read adds readers, and Probe a producer for each region that only that region may serve.
	Read, Probe bool
	// ReplicateAll replicates every subscription, and not only those of the first topic.
	ReplicateAll bool
}

// Workload is the clients of all regions.
type Workload struct {
	options Options
	began   time.Time
	clients map[string]pulsar.Client
	// auditors read each region's own logs back.
	auditors map[string]pulsar.Client

	ctx, sending      context.Context
	stop, stopSending context.CancelFunc
	pacers, readers   sync.WaitGroup
	senders           []*sender

	mu        sync.Mutex // guards the lists, and what they point to
	producers []*judge.Producer
	consumers []*judge.Consumer
	logs      []*audit
	seeks     []judge.Seek
	probes    []*judge.Probe
	// latest has the last message that each region's first consumer got.
	latest map[string]delivery
}

// Start returns once every client is attached, which ctx bounds, and the producers are sending.
func Start(ctx context.Context, options Options) (*Workload, error) {
	w := &Workload{options: options, clients: map[string]pulsar.Client{}, auditors: map[string]pulsar.Client{}, latest: map[string]delivery{}, began: time.Now()}
	w.ctx, w.stop = context.WithCancel(context.Background())
	w.sending, w.stopSending = context.WithCancel(w.ctx)
	for _, region := range options.Regions {
		attached, err := w.attach(ctx, region)
		if err != nil {
			w.Close()
			return nil, fmt.Errorf("the clients of %s could not attach: %w", region, err)
		}
		w.senders = append(w.senders, attached...)
	}
	w.mu.Lock()
	w.began = time.Now()
	w.mu.Unlock()
	for _, s := range w.senders {
		if s.restarts {
			s.restarting.Store(true)
			w.readers.Go(func() { w.restart(s) })
		} else {
			w.pacers.Go(func() { w.produce(s) })
		}
	}
	for _, region := range options.Regions {
		if options.Seek {
			w.readers.Go(func() { w.seek(region) })
		}
		if options.Probe {
			w.readers.Go(func() { w.probe(region) })
		}
	}
	return w, nil
}

func newClient(options pulsar.ClientOptions) (pulsar.Client, error) {
	options.KeepAliveInterval, options.OperationTimeout, options.ConnectionTimeout = keepAlive, requestTimeout, requestTimeout
	return pulsar.NewClient(options)
}

func (w *Workload) attach(ctx context.Context, region string) ([]*sender, error) {
	client, err := newClient(w.options.Client(region))
	if err != nil {
		return nil, err
	}
	w.clients[region] = client
	auditor, err := newClient(w.options.Direct(region))
	if err != nil {
		return nil, err
	}
	w.auditors[region] = auditor
	for _, s := range w.subscriptions() {
		if err := w.subscribe(ctx, region, s); err != nil {
			return nil, err
		}
	}
	if w.options.Read {
		if err := w.startReaders(ctx, region); err != nil {
			return nil, err
		}
	}
	return w.createProducers(ctx, region)
}

func (w *Workload) fullName(topic string) string {
	return "persistent://" + w.options.Namespace + "/" + topic
}

// Now is the time on the history's clock.
func (w *Workload) Now() time.Duration { return time.Since(w.began) }

// Record puts what the clients have seen so far into h.
func (w *Workload) Record(h *judge.History) {
	w.mu.Lock()
	defer w.mu.Unlock()
	h.Producers, h.Consumers, h.Logs, h.Probes = nil, nil, nil, nil
	for _, p := range w.probes {
		h.Probes = append(h.Probes, *p)
	}
	for _, p := range w.producers {
		h.Producers = append(h.Producers, *p)
		h.Producers[len(h.Producers)-1].Sends = slices.Clone(p.Sends) // outcomes change
	}
	for _, c := range w.consumers {
		h.Consumers = append(h.Consumers, *c)
		h.Consumers[len(h.Consumers)-1].Reads = slices.Clone(c.Reads) // and acks are confirmed
	}
	receipts := map[string]time.Duration{}
	for _, p := range w.producers {
		for _, s := range p.Sends {
			if s.Outcome == judge.Receipted {
				receipts[p.Topic] = max(receipts[p.Topic], s.Done)
			}
		}
	}
	for _, l := range w.logs {
		l.Whole = l.ended > receipts[l.Topic]
		h.Logs = append(h.Logs, l.Log)
	}
	h.Seeking, h.Seeks = w.options.Seek, slices.Clone(w.seeks)
}

// Progressed says which client of the regions has had nothing to show for a message that was sent after since.
func (w *Workload) Progressed(regions []string, since time.Duration) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	firstNew := map[string]int{}
	for _, p := range w.producers {
		first := len(p.Sends)
		for first > 0 && p.Sends[first-1].Sent >= since {
			first--
		}
		firstNew[p.Name] = first
		if slices.Contains(regions, p.Region) && !slices.ContainsFunc(p.Sends[first:], func(s judge.Send) bool { return s.Outcome == judge.Receipted }) {
			return fmt.Errorf("producer %s has had no receipt for a new message", p.Name)
		}
	}
	for _, c := range w.consumers {
		if slices.Contains(regions, c.Region) && !slices.ContainsFunc(c.Reads, func(r judge.Read) bool { return r.At >= since && r.Number >= firstNew[r.Producer] }) {
			return fmt.Errorf("consumer %s has had no new message", c.Name)
		}
	}
	return nil
}

// Close ends every client. It does not wait long for a broker that is gone.
func (w *Workload) Close() {
	w.stop()
	closed := make(chan struct{})
	go func() {
		var closing sync.WaitGroup
		for _, client := range w.clients {
			closing.Go(client.Close)
		}
		for _, client := range w.auditors {
			closing.Go(client.Close)
		}
		closing.Wait()
		w.pacers.Wait()
		w.readers.Wait()
		close(closed)
	}()
	select {
	case <-closed:
	case <-time.After(closeTimeout):
	}
}

// retry calls attach until it succeeds or ctx ends.
func retry[O, T any](ctx context.Context, attach func(O) (T, error), options O) (T, error) {
	for {
		attached, err := attach(options)
		if err == nil {
			return attached, nil
		}
		select {
		case <-ctx.Done():
			return attached, errors.Join(err, context.Cause(ctx))
		case <-time.After(retryInterval):
		}
	}
}

// steadyRetry has a client reconnect at a fixed pace, so that the time without service is the deployment's own.
type steadyRetry struct{}

func retrySteadily() backoff.Policy           { return steadyRetry{} }
func (steadyRetry) Next() time.Duration       { return retryInterval }
func (steadyRetry) IsMaxBackoffReached() bool { return false }
func (steadyRetry) Reset()                    {}

// lateRetry has consumers come back one by one, and mostly after the producers, so that a backlog meets them as they do.
type lateRetry struct{ steadyRetry }

func retryLate() backoff.Policy       { return lateRetry{} }
func (lateRetry) Next() time.Duration { return rand.N(6 * retryInterval) }

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
