package workload

import (
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

const (
	// A producer that restarts sends batches of newPerBatch. The first of each life starts with up to maxOverlap older messages.
	newPerBatch, batchesPerLife, maxOverlap = 3, 3, 5
	batchInterval                           = 250 * time.Millisecond
)

// restart plays an application that numbers its own messages, saves its place only now and then, and restarts
// under the same name. Its first batch overlaps what is stored, and starts within an earlier batch or with one.
func (w *Workload) restart(s *sender) {
	defer s.restarting.Store(false)
	for life, sent := 0, 0; ; life++ {
		overlap := min(sent, life%(maxOverlap+1))
		for range batchesPerLife {
			if !w.sendBatch(s, sent-overlap, sent) {
				return
			}
			sent, overlap = sent+newPerBatch, 0
			if !pause(w.sending, batchInterval) {
				return
			}
		}
		s.producer.Close()
		var err error
		if s.producer, err = persist(w.sending, w.clients[s.record.Region].CreateProducer, s.options); err != nil {
			return
		}
	}
}

// sendBatch sends the messages from first to before next again, and new ones behind them. It reports whether all were answered.
func (w *Workload) sendBatch(s *sender, first, next int) bool {
	for number := first; number < next; number++ {
		s.producer.SendAsync(w.ctx, s.message(number), func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
	}
	for range newPerBatch {
		w.send(s)
	}
	_ = s.producer.FlushWithCtx(w.ctx) // each send is told its own outcome
	for s.pending.Load() > 0 {
		if !pause(w.ctx, tick) {
			return false
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for number := first; number < next; number++ {
		s.record.Sends[number].Resent = w.Now()
	}
	return true
}
