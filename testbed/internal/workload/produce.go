package workload

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

const (
	tick = 25 * time.Millisecond
	// An impatient producer gives up on a send after sendTimeout, and is refused those beyond a short queue.
	sendTimeout, shortQueue = 2 * time.Second, 64
	// heavy names the producer of the trimmed topic. It sends heavyRate messages a second, on top of the region's rate.
	heavy, heavyRate = "heavy", 10
)

// kind is one of the producers that each region has.
type kind struct {
	name             string
	topic            int
	share            float64 // of the region's rate
	batched          bool
	impatient, local bool
}

var kinds = []kind{
	{name: "steady", topic: 0, share: 0.45, batched: true},
	{name: "local", topic: 0, share: 0.05, local: true},
	{name: "bulk", topic: 1, share: 0.4, batched: true},
	{name: "impatient", topic: 1, share: 0.1, impatient: true},
	{name: heavy, topic: trimmedTopic},
}

type sender struct {
	kind
	producer pulsar.Producer
	record   *judge.Producer
	pending  atomic.Int64
}

// window is the most messages that a patient producer has without a receipt.
func (w *Workload) window() int { return w.options.Rate }

func (w *Workload) createProducers(ctx context.Context, region string) (senders []*sender, err error) {
	for _, k := range kinds {
		if k.local && !w.options.Local || k.topic >= len(w.topics()) {
			continue
		}
		s := &sender{kind: k, record: &judge.Producer{Name: region + "/" + k.name, Region: region, Topic: Topics[k.topic], Local: k.local}}
		options := pulsar.ProducerOptions{
			Topic: w.fullName(s.record.Topic), Name: s.record.Name, BackOffPolicyFunc: retrySteadily,
			DisableBatching: !k.batched, BatchingMaxPublishDelay: tick,
			SendTimeout: -1, MaxPendingMessages: 2 * w.window(), DisableBlockIfQueueFull: true,
		}
		if k.impatient {
			options.SendTimeout, options.MaxPendingMessages = sendTimeout, shortQueue
		}
		if s.producer, err = persist(ctx, w.clients[region].CreateProducer, options); err != nil {
			return nil, err
		}
		senders, w.producers = append(senders, s), append(w.producers, s.record)
	}
	return senders, nil
}

func (w *Workload) produce(s *sender) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	rate := s.share * float64(w.options.Rate)
	if s.name == heavy {
		rate = heavyRate
	}
	for owed := 0.0; ; {
		select {
		case <-w.sending.Done():
			return
		case <-ticker.C:
		}
		for owed += rate * tick.Seconds(); owed >= 1; owed-- {
			if s.impatient || s.pending.Load() < int64(w.window()) {
				w.send(s)
			}
		}
	}
}

func (w *Workload) send(s *sender) {
	w.mu.Lock()
	number := len(s.record.Sends)
	s.record.Sends = append(s.record.Sends, judge.Send{Sent: w.Now(), Outcome: judge.Unknown})
	w.mu.Unlock()
	s.pending.Add(1)
	message := &pulsar.ProducerMessage{Payload: payload(judge.Message{Producer: s.record.Name, Number: number}), DisableReplication: s.local}
	s.producer.SendAsync(w.ctx, message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		s.pending.Add(-1)
		w.mu.Lock()
		defer w.mu.Unlock()
		send := &s.record.Sends[number]
		if send.Done = w.Now(); err == nil {
			send.Outcome = judge.Receipted
		} else if errors.Is(err, pulsar.ErrSendQueueIsFull) {
			send.Outcome = judge.Failed
		}
	})
}

// StopSending has the producers send nothing new.
func (w *Workload) StopSending() {
	w.stopSending()
	w.pacers.Wait()
}

// SendLast has each patient producer send once more. Sent after every other's answer, that message
// is its last in every log, so no repeat can lie unread behind it.
func (w *Workload) SendLast() {
	for _, s := range w.senders {
		if !s.impatient {
			w.send(s)
		}
	}
}

// Answered says which send still waits for its answer.
func (w *Workload) Answered() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, p := range w.producers {
		for number, send := range p.Sends {
			if send.Done == 0 {
				return fmt.Errorf("%v has had no answer", judge.Message{Producer: p.Name, Number: number})
			}
		}
	}
	return nil
}
