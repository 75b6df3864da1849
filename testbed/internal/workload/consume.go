package workload

import (
	"context"
	"fmt"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

const (
	// maxAcks bounds the messages that share one ack receipt.
	maxAcks = 256
	// A consumer that acks cumulatively takes coldStart over its first message after a silence of coldAfter.
	// So the rest wait in the client library's queue just when a reconnect could make it drop them.
	coldAfter, coldStart = time.Second, 200 * time.Millisecond
	// The consumer that has sought goes to its message number soughtMessage, once. Its channel has room for any backlog,
	// since after a seek the library drops what it holds in its own queue at a reconnect, whatever the broker does.
	soughtMessage, soughtChannel = 50, 1 << 16
)

// subscription is one of those that each region has.
type subscription struct {
	topic, suffix      string
	cumulative, sought bool
}

// delivery is a message that a consumer got, with its id as the client library has it.
type delivery struct {
	judge.Read
	id pulsar.MessageID
}

func (w *Workload) subscriptions() []subscription {
	all := []subscription{{topic: Ordered}, {topic: Shared}}
	if w.options.Trim {
		all = append(all, subscription{topic: Trimmed})
	}
	for i := range w.options.Cumulative {
		all = append(all, subscription{topic: Ordered, suffix: fmt.Sprint("-cumulative-", i+1), cumulative: true})
	}
	if w.options.Seek {
		all = append(all, subscription{topic: Ordered, suffix: "-sought", sought: true})
	}
	return all
}

func (w *Workload) subscribe(ctx context.Context, region string, s subscription) error {
	record := &judge.Consumer{
		Name: region + "/" + s.topic + s.suffix, Region: region, Topic: s.topic, Ordered: s.topic != Shared, Trimmed: s.topic == Trimmed,
		Sought: s.sought,
	}
	first := s == subscription{topic: Ordered}
	options := pulsar.ConsumerOptions{
		MessageChannel: make(chan pulsar.ConsumerMessage, maxAcks), Name: record.Name,

		Topic: w.fullName(record.Topic), SubscriptionName: "drill-" + region + s.suffix, Type: pulsar.Shared,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, BackOffPolicyFunc: retrySteadily,
		ReplicateSubscriptionState: first || w.options.ReplicateAll, AckWithResponse: record.Trimmed,
	}
	if record.Ordered {
		options.Type = pulsar.Exclusive
	}
	if s.cumulative {
		options.BackOffPolicyFunc, options.MessageChannel = retryLate, make(chan pulsar.ConsumerMessage)
	} else if s.sought {
		options.StartMessageIDInclusive, options.MessageChannel = true, make(chan pulsar.ConsumerMessage, soughtChannel)
	}
	consumer, err := retry(ctx, w.clients[region].Subscribe, options)
	if err != nil {
		return err
	}
	w.consumers = append(w.consumers, record)
	w.readers.Go(func() {
		var previous time.Duration
		for message, err := consumer.Receive(w.ctx); err == nil; message, err = consumer.Receive(w.ctx) {
			read := w.note(&record.Reads, message)
			if first {
				w.mu.Lock()
				w.latest[region] = delivery{read, message.ID()}
				w.mu.Unlock()
			}
			// If an ack is lost, its message comes again.
			switch {
			case record.Trimmed:
				w.confirm(consumer, record, message)
			case s.sought && len(record.Reads) >= soughtMessage:
				s.sought = consumer.Seek(message.ID()) != nil
			case s.cumulative:
				if read.At-previous > coldAfter {
					pause(w.ctx, coldStart)
				}
				_, previous = consumer.AckCumulative(message), read.At
			default:
				_ = consumer.Ack(message)
			}
		}
	})
	return nil
}

// confirm acks a message together with those that wait behind it, and notes when the receipt comes.
func (w *Workload) confirm(consumer pulsar.Consumer, record *judge.Consumer, message pulsar.Message) {
	ids := []pulsar.MessageID{message.ID()}
	for range len(consumer.Chan()) {
		next := <-consumer.Chan()
		w.note(&record.Reads, next.Message)
		ids = append(ids, next.ID())
	}
	if consumer.AckIDList(ids) != nil {
		return // they come again
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for i := range ids {
		record.Reads[len(record.Reads)-1-i].Acked = w.Now()
	}
}

// note records a message that the application has taken from the client library.
func (w *Workload) note(reads *[]judge.Read, message pulsar.Message) judge.Read {
	read := judge.Read{
		Message: identify(message.Payload()), Place: place(message.ID()), From: message.GetReplicatedFrom(), Published: message.PublishTime().UnixMilli(),
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	read.At = w.Now()
	*reads = append(*reads, read)
	return read
}

// place names the stored copy that an id stands for. In a portable id the entry does, and the ledger may rise with each delivery.
func place(id pulsar.MessageID) string {
	if id.LedgerID() >= 1<<62 {
		return fmt.Sprintf("%d:%d", id.EntryID(), id.BatchIdx())
	}
	return fmt.Sprintf("%d:%d:%d", id.LedgerID(), id.EntryID(), id.BatchIdx())
}
