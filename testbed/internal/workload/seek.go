package workload

import (
	"context"
	"errors"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

const (
	seekInterval = time.Second
	// readsAfterSeek is how many messages are taken after a seek, if they come.
	readsAfterSeek = 20
)

// seek goes back to a message that the region's first consumer got a moment ago: by its id, and the next time by its time.
func (w *Workload) seek(region string) {
	options := pulsar.ConsumerOptions{
		Topic: w.fullName(Ordered), SubscriptionName: "drill-" + region + "-seeking", Type: pulsar.Exclusive, Name: region + "/seeking",
		ReceiverQueueSize: readsAfterSeek, StartMessageIDInclusive: true,
		ReplicateSubscriptionState: w.options.ReplicateAll, BackOffPolicyFunc: retrySteadily,
	}
	for byTime := false; ; byTime = !byTime {
		w.mu.Lock()
		target := w.latest[region]
		w.mu.Unlock()
		if !pause(w.ctx, seekInterval) {
			return
		}
		seek := judge.Seek{Region: region, Topic: Ordered, Target: target.Read, ByTime: byTime}
		if target.id == nil || w.moveCursor(options, seek, target.id) != nil {
			continue
		}
		w.readFromCursor(options, &seek)
		w.mu.Lock()
		w.seeks = append(w.seeks, seek)
		w.mu.Unlock()
	}
}

// Sought returns an error until a seek to a message that was sent after since has been followed by a message.
func (w *Workload) Sought(since time.Duration) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, seek := range w.seeks {
		for _, p := range w.producers {
			if target := seek.Target; len(seek.Reads) > 0 && p.Name == target.Producer && target.Number < len(p.Sends) && p.Sends[target.Number].Sent >= since {
				return nil
			}
		}
	}
	return errors.New("no consumer has had a message after a seek to a new one")
}

// moveCursor closes the consumer that has sought. If that one reconnected twice, the
// client library would drop and ack messages of its own accord, whatever the broker did.
func (w *Workload) moveCursor(options pulsar.ConsumerOptions, seek judge.Seek, id pulsar.MessageID) error {
	consumer, err := w.clients[seek.Region].Subscribe(options)
	if err != nil {
		return err
	}
	defer consumer.Close()
	if seek.ByTime {
		return consumer.SeekByTime(time.UnixMilli(seek.Target.Published))
	}
	return consumer.Seek(id)
}

func (w *Workload) readFromCursor(options pulsar.ConsumerOptions, seek *judge.Seek) {
	consumer, err := retry(w.ctx, w.clients[seek.Region].Subscribe, options)
	if err != nil {
		return
	}
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(w.ctx, 2*seekInterval)
	defer cancel()
	for seen := map[storedCopy]bool{}; len(seen) < readsAfterSeek; {
		message, err := consumer.Receive(ctx)
		if err != nil {
			return
		}
		// Nothing is acked, so a consumer that reconnects starts over.
		if id := copyOf(message); !seen[id] {
			seen[id] = true
			w.note(&seek.Reads, message)
		}
	}
}
