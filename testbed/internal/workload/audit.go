package workload

import (
	"cmp"
	"context"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

// CompactedSubscription reads the compacted topic back, in each region.
const CompactedSubscription = "drill-read-back"

// audit is a log that is being read back.
type audit struct {
	judge.Log
	// ended is the latest moment by which the log held nothing that has not been read.
	ended time.Duration
}

// Audit starts to read each retained topic in each region from its first message, and goes on until Close.
func (w *Workload) Audit() {
	for _, region := range w.options.Regions {
		for _, topic := range []string{Ordered, Shared} {
			record := w.newAudit(judge.Log{Region: region, Topic: topic})
			w.readers.Go(func() {
				reader, err := retry(w.ctx, w.auditors[region].CreateReader, pulsar.ReaderOptions{
					Topic: w.fullName(topic), StartMessageID: pulsar.EarliestMessageID(), BackoffPolicyFunc: retrySteadily,
				})
				if err == nil {
					w.readBack(record, reader.Next, reader.GetLastMessageID)
				}
			})
		}
	}
}

// AuditCompacted does the same for a region's compacted topic, with a consumer that acks each message.
func (w *Workload) AuditCompacted(region string) {
	record := w.newAudit(judge.Log{Region: region, Topic: Compacted, Compacted: true})
	w.readers.Go(func() {
		consumer, err := retry(w.ctx, w.auditors[region].Subscribe, pulsar.ConsumerOptions{
			Topic: w.fullName(Compacted), SubscriptionName: CompactedSubscription, Type: pulsar.Exclusive, ReadCompacted: true,
			SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, BackOffPolicyFunc: retrySteadily,
		})
		if err != nil {
			return
		}
		next := func(ctx context.Context) (pulsar.Message, error) {
			message, err := consumer.Receive(ctx)
			if err == nil {
				_ = consumer.Ack(message) // if it is lost, the message comes again
			}
			return message, err
		}
		w.readBack(record, next, func() (pulsar.MessageID, error) {
			ids, err := consumer.GetLastMessageIDs()
			if err != nil {
				return nil, err
			}
			return ids[0], nil
		})
	})
}

func (w *Workload) newAudit(log judge.Log) *audit {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.logs = append(w.logs, &audit{Log: log})
	return w.logs[len(w.logs)-1]
}

// readBack takes messages until Close. Silence may be the log's end or a stall, so it then asks which message is the last.
func (w *Workload) readBack(record *audit, next func(context.Context) (pulsar.Message, error), last func() (pulsar.MessageID, error)) {
	seen, reached := map[storedCopy]bool{}, pulsar.EarliestMessageID()
	for w.ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(w.ctx, retryInterval)
		if message, err := next(ctx); err == nil {
			// A reader that reconnects may be given its last messages again.
			key := copyOf(message)
			if !record.Compacted {
				key.place = message.ID().String() + key.place // a reader's ids do not rise, and tell two copies of a local message apart
			}
			if !seen[key] {
				seen[key], reached = true, message.ID()
				w.note(&record.Reads, message)
			}
		} else {
			<-ctx.Done()
			asked := w.Now()
			if end, err := last(); err == nil && (end.EntryID() < 0 && len(seen) == 0 || compareIDs(end, reached) <= 0) {
				w.mu.Lock()
				record.ended = asked
				w.mu.Unlock()
			}
		}
		cancel()
	}
}

// storedCopy has the message too, since local messages that follow each other have one place.
type storedCopy struct {
	place   string
	message judge.Message
}

func copyOf(message pulsar.Message) storedCopy {
	return storedCopy{place(message.ID()), identify(message.Payload())}
}

func compareIDs(a, b pulsar.MessageID) int {
	return cmp.Or(cmp.Compare(a.LedgerID(), b.LedgerID()), cmp.Compare(a.EntryID(), b.EntryID()), cmp.Compare(a.BatchIdx(), b.BatchIdx()))
}
