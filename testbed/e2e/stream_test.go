package e2e

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

// streamWindow is the most messages that a stream has without a receipt.
const streamWindow = 200

// stream is a producer that sends 0, 1, 2, ... until it is finished, whatever befalls the nodes.
type stream struct {
	t        testing.TB
	topic    string
	producer pulsar.Producer
	stop     func()

	sent, receipts atomic.Int64
	failure        atomic.Pointer[error]
	// Both are in nanoseconds, and set from the client's callbacks.
	lastReceipt, longestPause atomic.Int64
}

// startStream returns once receipts are coming. The subscription keeps every message for later.
func (n node) startStream(topic string) *stream {
	n.t.Helper()
	return n.startTypedStream(topic, nil)
}

func (n node) startTypedStream(topic string, schema pulsar.Schema) *stream {
	n.t.Helper()
	n.subscribe(topic).Close()
	s := &stream{t: n.t, topic: topic, producer: n.producer(pulsar.ProducerOptions{
		Topic: topic, Schema: schema, SendTimeout: -1, MaxPendingMessages: streamWindow + 1, BatchingMaxPublishDelay: 5 * time.Millisecond,
	})}
	ctx, cancel := context.WithCancel(context.Background())
	var sending sync.WaitGroup
	sending.Go(func() {
		for pace := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-pace {
			if s.sent.Load()-s.receipts.Load() < streamWindow {
				s.send()
			}
		}
	})
	s.stop = func() { cancel(); sending.Wait() }
	n.t.Cleanup(s.stop)
	s.advance()
	return s
}

func (s *stream) send() {
	message := &pulsar.ProducerMessage{Payload: strconv.AppendInt(nil, s.sent.Add(1)-1, 10)}
	s.producer.SendAsync(context.Background(), message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		if err != nil {
			s.failure.CompareAndSwap(nil, &err)
		}
		now := time.Now().UnixNano()
		if last := s.lastReceipt.Swap(now); last != 0 {
			s.longestPause.Store(max(s.longestPause.Load(), now-last))
		}
		s.receipts.Add(1)
	})
}

// advance waits for the receipts of messages that have yet to be sent.
func (s *stream) advance() {
	s.t.Helper()
	s.awaitReceipts(s.sent.Load() + 100)
}

func (s *stream) awaitReceipts(count int64) {
	s.t.Helper()
	eventually(s.t, func() error {
		if err := s.failure.Load(); err != nil {
			s.t.Fatalf("a send to %s failed: %v", s.topic, *err)
		}
		if got := s.receipts.Load(); got < count {
			return fmt.Errorf("%s has %d receipts of %d", s.topic, got, count)
		}
		return nil
	})
}

// finish ends with a message that is sent after every other's receipt, so that no repeat can hide behind the last.
func (s *stream) finish() *stream {
	s.t.Helper()
	s.stop()
	s.awaitReceipts(s.sent.Load())
	s.send()
	s.awaitReceipts(s.sent.Load())
	return s
}

// expectExact checks that a finished stream is stored once and in order.
func (s *stream) expectExact(n node) {
	s.t.Helper()
	n.follow(s.topic, subscription, false).expectExact(s)
}

// follower is a consumer of a stream. Whenever it reconnects it may get messages again, so it
// goes by their ids to tell how they are stored.
type follower struct {
	consumer pulsar.Consumer
	stop     func()

	mu      sync.Mutex
	places  map[int64][]int64 // by number: the ledger, entry and batch index of its first copy
	next    int64             // the lowest number that has not come
	repeats []int64           // numbers that are stored in more than one place
}

func (n node) follow(topic, name string, ack bool) *follower {
	n.t.Helper()
	f := &follower{places: map[int64][]int64{}, consumer: n.consumer(pulsar.ConsumerOptions{
		Topic: topic, SubscriptionName: name, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})}
	ctx, cancel := context.WithCancel(context.Background())
	var reading sync.WaitGroup
	reading.Go(func() {
		for {
			message, err := f.consumer.Receive(ctx)
			if err != nil {
				return
			}
			if number, err := strconv.ParseInt(string(message.Payload()), 10, 64); err == nil { // or it is another producer's
				f.note(number, message.ID())
			}
			if ack {
				_ = f.consumer.Ack(message) // if it is lost, the message comes again
			}
		}
	})
	f.stop = func() { cancel(); reading.Wait() }
	n.t.Cleanup(f.stop)
	return f
}

func (f *follower) note(number int64, id pulsar.MessageID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	place, known := []int64{id.LedgerID(), id.EntryID(), int64(id.BatchIdx())}, f.places[number]
	if known != nil && !slices.Equal(place, known) {
		f.repeats = append(f.repeats, number)
	}
	if known == nil || slices.Compare(place, known) < 0 {
		f.places[number] = place
	}
	for f.places[f.next] != nil {
		f.next++
	}
}

// await waits until the follower has had the stream's first count messages.
func (f *follower) await(s *stream, count int64) {
	s.t.Helper()
	eventually(s.t, func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.next < count {
			return fmt.Errorf("%s of %s has %d of %d messages, and lacks number %d", f.consumer.Subscription(), s.topic, len(f.places), count, f.next)
		}
		return nil
	})
}

// expectAll checks that all of a finished stream comes, and is stored in order. It closes the follower.
func (f *follower) expectAll(s *stream) {
	s.t.Helper()
	f.await(s, s.sent.Load())
	f.stop()
	f.consumer.Close()
	for number := int64(1); number < f.next; number++ {
		if before, place := f.places[number-1], f.places[number]; slices.Compare(before, place) >= 0 {
			s.t.Fatalf("%s has message %d at %v, and the one before it at %v", s.topic, number, place, before)
		}
	}
}

// expectExact is expectAll, and checks that no message is stored twice.
func (f *follower) expectExact(s *stream) {
	s.t.Helper()
	f.expectAll(s)
	if len(f.repeats) > 0 {
		s.t.Fatalf("%s holds these more than once: %v", s.topic, f.repeats)
	}
}
