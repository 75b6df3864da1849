package workload

import (
	"context"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

// checkpointInterval is how long a reader that restarts lives.
const checkpointInterval = 1500 * time.Millisecond

// startReaders has two readers take the ordered topic from its start. One is left to reconnect by itself. The other plays an
// application with checkpoints: it saves the id of its last message, and starts again from that in whichever region it then reaches.
func (w *Workload) startReaders(ctx context.Context, region string) error {
	for _, restarts := range []bool{false, true} {
		record := &judge.Consumer{Name: region + "/reader", Region: region, Topic: Ordered, Ordered: true, Reader: true}
		if restarts {
			record.Name += "-restarting"
		}
		options := pulsar.ReaderOptions{Topic: w.fullName(Ordered), Name: record.Name, StartMessageID: pulsar.EarliestMessageID(), BackoffPolicyFunc: retrySteadily}
		reader, err := retry(ctx, w.clients[region].CreateReader, options)
		if err != nil {
			return err
		}
		w.consumers = append(w.consumers, record)
		w.readers.Go(func() {
			if restarts {
				w.readWithCheckpoints(record, reader, options)
			} else {
				w.read(w.ctx, record, reader)
			}
		})
	}
	return nil
}

// read returns the id of the last message that it took, or nil.
func (w *Workload) read(ctx context.Context, record *judge.Consumer, reader pulsar.Reader) (last pulsar.MessageID) {
	for message, err := reader.Next(ctx); err == nil; message, err = reader.Next(ctx) {
		w.note(&record.Reads, message)
		last = message.ID()
	}
	return last
}

func (w *Workload) readWithCheckpoints(record *judge.Consumer, reader pulsar.Reader, options pulsar.ReaderOptions) {
	for err := error(nil); err == nil && w.ctx.Err() == nil; reader, err = retry(w.ctx, w.clients[record.Region].CreateReader, options) {
		ctx, cancel := context.WithTimeout(w.ctx, checkpointInterval)
		last := w.read(ctx, record, reader)
		cancel()
		reader.Close()
		if last == nil {
			continue
		}
		options.StartMessageID, err = pulsar.DeserializeMessageID(last.Serialize())
		if err != nil {
			return // the judge finds what it never got
		}
	}
}
