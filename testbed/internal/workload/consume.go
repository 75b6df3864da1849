package workload

import (
	"context"
	"fmt"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

// maxAcks bounds the messages that share one ack receipt.
const maxAcks = 256

func (w *Workload) subscribe(ctx context.Context, region string, topic int) error {
	record := &judge.Consumer{
		Name: region + "/" + Topics[topic], Region: region, Topic: Topics[topic], Ordered: topic != sharedTopic, Trimmed: topic == trimmedTopic,
	}
	options := pulsar.ConsumerOptions{
		MessageChannel: make(chan pulsar.ConsumerMessage, maxAcks),

		Topic: w.fullName(record.Topic), SubscriptionName: "drill-" + region, Type: pulsar.Shared,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, BackOffPolicyFunc: retrySteadily,
		ReplicateSubscriptionState: topic == orderedTopic || w.options.ReplicateAll, AckWithResponse: record.Trimmed,
	}
	if record.Ordered {
		options.Type = pulsar.Exclusive
	}
	consumer, err := persist(ctx, w.clients[region].Subscribe, options)
	if err != nil {
		return err
	}
	w.consumers = append(w.consumers, record)
	w.readers.Go(func() {
		for message, err := consumer.Receive(w.ctx); err == nil; message, err = consumer.Receive(w.ctx) {
			w.note(&record.Reads, message)
			if record.Trimmed {
				w.confirm(consumer, record, message)
			} else {
				_ = consumer.Ack(message) // if it is lost, the message comes again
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

// Audit starts to read each retained topic in each region from its first message, and goes on until Close.
func (w *Workload) Audit() {
	for _, region := range w.options.Regions {
		for _, topic := range Topics[:trimmedTopic] {
			record := &judge.Log{Region: region, Topic: topic}
			w.logs = append(w.logs, record)
			w.readers.Go(func() { w.audit(record) })
		}
	}
}

func (w *Workload) audit(record *judge.Log) {
	reader, err := persist(w.ctx, w.clients[record.Region].CreateReader, pulsar.ReaderOptions{
		Topic: w.fullName(record.Topic), StartMessageID: pulsar.EarliestMessageID(), BackoffPolicyFunc: retrySteadily,
	})
	if err != nil {
		return // the drill is over, and the log is empty
	}
	type copyAt struct {
		place   string
		message judge.Message
	}
	seen := map[copyAt]bool{}
	for message, err := reader.Next(w.ctx); err == nil; message, err = reader.Next(w.ctx) {
		// A reader that reconnects may be given its last messages again.
		if key := (copyAt{place(message), identify(message.Payload())}); !seen[key] {
			seen[key] = true
			w.note(&record.Reads, message)
		}
	}
}

func (w *Workload) note(reads *[]judge.Read, message pulsar.Message) {
	read := judge.Read{Message: identify(message.Payload()), Place: place(message), From: message.GetReplicatedFrom()}
	w.mu.Lock()
	defer w.mu.Unlock()
	read.At = w.Now()
	*reads = append(*reads, read)
}

func place(message pulsar.Message) string {
	id := message.ID()
	return fmt.Sprintf("%d:%d:%d", id.LedgerID(), id.EntryID(), id.BatchIdx())
}
