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
	for life := 0; w.live(s, life%(maxOverlap+1)); {
		life++
	}
}

// live is one run of that application, and reports whether another is due. It has a client of its own, as a process
// would: the library can leave a producer that was closed while it reconnected attached until its connection ends.
func (w *Workload) live(s *sender, overlap int) bool {
	client, err := w.newClient(s.record.Region)
	if err != nil {
		return false
	}
	defer client.Close()
	if s.producer, err = persist(w.sending, client.CreateProducer, s.options); err != nil {
		return false
	}
	for range batchesPerLife {
		sent := len(s.record.Sends) // which only this goroutine adds to
		if !w.sendBatch(s, max(sent-overlap, 0), sent) || !pause(w.sending, batchInterval) {
			return false
		}
		overlap = 0
	}
	return true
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
