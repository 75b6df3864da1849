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
	// heavy names the producer of the trimmed topic.
	heavy = "heavy"
	// The compacted topic's producer writes one in onceEvery messages under a key that it never uses again, and one
	// under a key that every region's producer writes once, at about the same time. The rest share
	// so few keys that a batch has some twice.
	onceEvery, sharedKeys = 5, 2
)

// Steady and Bulk name, behind their region's name and a slash, the main producers of the ordered and of the shared topic.
const Steady, Bulk = "steady", "bulk"

// kind is one of the producers that each region has.
type kind struct {
	name, topic                string
	share                      float64 // of the region's rate
	extra                      float64 // messages a second, on top of that rate
	batched                    bool
	impatient, local, restarts bool
}

var kinds = []kind{
	{name: Steady, topic: Ordered, share: 0.45, batched: true},
	{name: "local", topic: Ordered, share: 0.05, local: true},
	{name: "restarting", topic: Ordered, batched: true, restarts: true},
	{name: Bulk, topic: Shared, share: 0.4, batched: true},
	{name: "impatient", topic: Shared, share: 0.1, impatient: true},
	{name: heavy, topic: Trimmed, extra: 10},
	{name: "keyed", topic: Compacted, extra: 20, batched: true},
}

type sender struct {
	kind
	options  pulsar.ProducerOptions
	producer pulsar.Producer
	record   *judge.Producer
	pending  atomic.Int64
	// restarting is set until a producer that restarts has had its last answer.
	restarting atomic.Bool
}

// window is the most messages that a patient producer has without a receipt.
func (w *Workload) window() int { return w.options.Rate }

func (w *Workload) createProducers(ctx context.Context, region string) (senders []*sender, err error) {
	for _, k := range kinds {
		if o := w.options; k.local && !o.Local || k.restarts && !o.Restart || k.topic == Trimmed && !o.Trim || k.topic == Compacted && !o.Compact {
			continue
		}
		s := &sender{kind: k, record: &judge.Producer{Name: region + "/" + k.name, Region: region, Topic: k.topic, Local: k.local, Compacted: k.topic == Compacted}}
		s.options = pulsar.ProducerOptions{
			Topic: w.fullName(s.record.Topic), Name: s.record.Name, BackOffPolicyFunc: retrySteadily,
			DisableBatching: !k.batched, BatchingMaxPublishDelay: tick,
			SendTimeout: -1, MaxPendingMessages: 2 * w.window(), DisableBlockIfQueueFull: true,
		}
		switch {
		case k.impatient:
			s.options.SendTimeout, s.options.MaxPendingMessages = sendTimeout, shortQueue
		case k.topic == Compacted:
			s.options.BatchingMaxPublishDelay = 8 * tick
		}
		if !k.restarts {
			s.producer, err = retry(ctx, w.clients[region].CreateProducer, s.options)
			if err != nil {
				return nil, err
			}
		}
		senders, w.producers = append(senders, s), append(w.producers, s.record)
	}
	return senders, nil
}

func (w *Workload) produce(s *sender) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	rate := s.share*float64(w.options.Rate) + s.extra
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

func (s *sender) key(number int) string {
	switch {
	case s.topic != Compacted:
		return ""
	case number%onceEvery == 0:
		return fmt.Sprint(s.record.Name, "/once-", number)
	case number%onceEvery == 1:
		return fmt.Sprint("everywhere-", number)
	}
	return fmt.Sprint(s.record.Name, "/often-", number%sharedKeys)
}

func (s *sender) message(number int) *pulsar.ProducerMessage {
	return &pulsar.ProducerMessage{
		Payload: Payload(judge.Message{Producer: s.record.Name, Number: number}), Key: s.key(number), DisableReplication: s.local,
	}
}

func (w *Workload) send(s *sender) {
	w.mu.Lock()
	number := len(s.record.Sends)
	s.record.Sends = append(s.record.Sends, judge.Send{Sent: w.Now(), Outcome: judge.Unknown, Key: s.key(number)})
	w.mu.Unlock()
	s.pending.Add(1)
	s.producer.SendAsync(w.ctx, s.message(number), func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		s.pending.Add(-1)
		w.mu.Lock()
		defer w.mu.Unlock()
		send := &s.record.Sends[number]
		send.Done = w.Now()
		if err == nil {
			send.Outcome, send.Place = judge.Receipted, place(id)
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
		if !s.impatient && !s.restarts {
			w.send(s)
		}
	}
}

// Answered says which send still waits for its answer.
func (w *Workload) Answered() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.senders {
		if s.restarting.Load() {
			return fmt.Errorf("producer %s has not finished", s.record.Name)
		}
	}
	for _, p := range w.producers {
		for number, send := range p.Sends {
			if send.Done == 0 {
				return fmt.Errorf("%v has had no answer", judge.Message{Producer: p.Name, Number: number})
			}
		}
	}
	return nil
}
