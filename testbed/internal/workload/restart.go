package workload

import (
	"context"
	"slices"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

const (
	// A producer that restarts sends batches of newPerBatch. The first of each life starts with up to maxOverlap receipted messages.
	newPerBatch, batchesPerLife, maxOverlap = 3, 3, 5
	batchInterval                           = 250 * time.Millisecond
	// A life ends early if a batch has no receipt in this time, and as much again for each life in a row that had none.
	receiptTimeout = 500 * time.Millisecond
)

// restarter plays an application that numbers its own messages, saves its place only now and then, and restarts under
// the same name. Its first batch overlaps what is stored, and starts within an earlier batch or with one.
type restarter struct {
	*Workload
	*sender
	// receipted is how many of its messages have a receipt, and fruitless how many lives in a row have had none.
	receipted, fruitless int
}

func (w *Workload) restart(s *sender) {
	defer s.restarting.Store(false)
	r := restarter{Workload: w, sender: s}
	for life := 0; !r.finished() && w.ctx.Err() == nil; life++ {
		r.live(life % (maxOverlap + 1))
	}
}

// finished may read the sends with no lock, since only its own goroutine adds to them.
func (r *restarter) finished() bool {
	return r.sending.Err() != nil && r.receipted == len(r.record.Sends)
}

// live has a client of its own, as a process would, and never reconnects: the library can leave a producer
// that is closed while it reconnects attached for good, and its name taken.
func (r *restarter) live(overlap int) {
	client, err := newClient(r.Workload.options.Client(r.record.Region))
	if err != nil {
		pause(r.ctx, retryInterval)
		return
	}
	defer client.Close()
	options := r.sender.options
	options.MaxReconnectToBroker, options.BatchingMaxPublishDelay = new(uint), time.Hour
	producer, err := client.CreateProducer(options)
	if err != nil {
		pause(r.ctx, retryInterval)
		return
	}
	for range batchesPerLife {
		if r.finished() {
			return
		}
		r.fruitless++
		if !r.sendBatch(producer, max(r.receipted-overlap, 0)) {
			return
		}
		r.receipted, r.fruitless, overlap = len(r.record.Sends), 0, 0
		pause(r.sending, batchInterval)
	}
}

// sendBatch sends the messages from first on, with new ones unless some still lack a receipt. It reports whether all have one.
func (r *restarter) sendBatch(producer pulsar.Producer, first int) bool {
	r.mu.Lock()
	old := len(r.record.Sends)
	if r.receipted == old {
		r.record.Sends = append(r.record.Sends, slices.Repeat([]judge.Send{{Sent: r.Now(), Outcome: judge.Unknown}}, newPerBatch)...)
	}
	end := len(r.record.Sends)
	r.mu.Unlock()

	answers := make(chan error, end-first)
	for number := first; number < end; number++ {
		message := r.message(number)
		message.SequenceID = new(int64(number))
		producer.SendAsync(r.ctx, message, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			r.mu.Lock()
			defer r.mu.Unlock()
			send := &r.record.Sends[number]
			if number < old {
				send.Resent = r.Now()
			}
			answers <- err
			if err == nil && send.Done == 0 {
				send.Done, send.Outcome, send.Place = r.Now(), judge.Receipted, place(id)
			}
		})
	}
	ctx, cancel := context.WithTimeout(r.ctx, time.Duration(r.fruitless)*receiptTimeout)
	defer cancel()
	_ = producer.FlushWithCtx(ctx) // each send is told its own outcome
	for range end - first {
		select {
		case err := <-answers:
			if err != nil {
				return false
			}
		case <-ctx.Done():
			return false
		}
	}
	return true
}
