package load

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"golang.org/x/sync/errgroup"
)

// Subscription is the name under which Consume reads.
const Subscription = "bench"

const (
	// The client's default window of 1,000 messages is less than one sync of a fast broker can cover.
	window      = 20_000
	leastWindow = 1000
	queueBytes  = 32 << 20
	atOnce      = 32
)

// Producing is how a Pulsar client sends.
type Producing struct {
	// BatchDelay is how long a batch may wait to fill; 0 turns batching off.
	BatchDelay time.Duration
	// OneAtATime waits for each receipt before the next message.
	OneAtATime bool
	// Window is how many messages may be in flight over all topics. If zero, it is 20,000, and at least 1,000 a topic.
	Window int
	// Run is how many messages in a row go to one topic; 1 if zero.
	Run     int
	Timeout time.Duration
	// Edit, unless nil, may change each message before it is sent.
	Edit func(*pulsar.ProducerMessage)
}

// pulsarSender gives each topic a run of messages in turn.
type pulsarSender struct {
	producers []pulsar.Producer
	sent      atomic.Int64
	run       int
	wait      bool
	edit      func(*pulsar.ProducerMessage)
}

// Produce opens a producer on each topic.
func Produce(client pulsar.Client, topics []string, how Producing) (Sender, error) {
	s := &pulsarSender{producers: make([]pulsar.Producer, len(topics)), run: max(how.Run, 1), wait: how.OneAtATime, edit: how.Edit}
	pending := max(window/len(topics), leastWindow)
	if how.Window > 0 {
		pending = max(how.Window/len(topics), 1)
	}
	err := Each(len(topics), func(i int) (err error) {
		s.producers[i], err = client.CreateProducer(pulsar.ProducerOptions{
			Topic: topics[i], SendTimeout: how.Timeout, MaxPendingMessages: pending,
			DisableBatching: how.BatchDelay == 0 || how.OneAtATime, BatchingMaxPublishDelay: how.BatchDelay,
		})
		return err
	})
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *pulsarSender) Send(ctx context.Context, payload []byte, done func(error)) error {
	earlier := int(s.sent.Add(1) - 1)
	producer, message := s.producers[earlier/s.run%len(s.producers)], &pulsar.ProducerMessage{Payload: payload}
	if s.edit != nil {
		s.edit(message)
	}
	if s.wait {
		_, err := producer.Send(ctx, message)
		done(err)
	} else {
		producer.SendAsync(ctx, message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { done(err) })
	}
	return nil
}

func (s *pulsarSender) Flush(ctx context.Context) error {
	var group errgroup.Group
	for _, producer := range s.producers {
		group.Go(func() error { return producer.FlushWithCtx(ctx) })
	}
	return group.Wait()
}

func (s *pulsarSender) Close() {
	_ = Each(len(s.producers), func(i int) error {
		if s.producers[i] != nil {
			s.producers[i].Close()
		}
		return nil
	})
}

// Consume hands each message of the topics to receive, and acks it, until stop is called. Size is that of a payload.
func Consume(client pulsar.Client, topics []string, size int, receive func([]byte), fail func(error)) (stop func(), err error) {
	options := pulsar.ConsumerOptions{
		Topics: topics, SubscriptionName: Subscription, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
		ReceiverQueueSize:  max(min(window, queueBytes/max(size, 1))/len(topics), 100),
		MessageChannel:     make(chan pulsar.ConsumerMessage, leastWindow),
		AckGroupingOptions: &pulsar.AckGroupingOptions{MaxSize: 1000, MaxTime: 10 * time.Millisecond},
	}
	if len(topics) > 1 {
		options.AckGroupingOptions = nil // a short timer for each topic costs more than it gains
	}
	consumer, err := client.Subscribe(options)
	if err != nil {
		return nil, err
	}
	var reader sync.WaitGroup
	stopped := make(chan struct{})
	reader.Go(func() {
		for {
			select {
			case message := <-options.MessageChannel:
				if err := message.AckID(message.ID()); err != nil {
					fail(err)
				}
				receive(message.Payload())
			case <-stopped:
				return
			}
		}
	})
	return func() {
		close(stopped)
		reader.Wait()
		consumer.Close()
	}, nil
}

// Each calls act for 0 to n-1, a few at a time, and starts no more once one has failed.
func Each(n int, act func(i int) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(atOnce)
	for i := 0; i < n && failed.Err() == nil; i++ {
		group.Go(func() error { return act(i) })
	}
	return group.Wait()
}
