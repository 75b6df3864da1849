package main

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

const (
	asyncWindow = 4000
	fastFlow    = 1000 // messages for each ack
	fastAcks    = 4    // that may be outstanding
	atomicSize  = 1000 // the most that the server takes by default
)

// newNATSSender has a connection of its own. JetStream's batches hold one stream's messages, so several streams are
// published to asynchronously.
func newNATSSender(address string, topics []string, how sending) (load.Sender, error) {
	window := cmp.Or(how.window, asyncWindow)
	conn, err := nats.Connect(address, nats.NoReconnect(), nats.Timeout(patience))
	if err != nil {
		return nil, err
	}
	client, err := jetstream.New(conn, jetstream.WithDefaultTimeout(patience), jetstream.WithPublishAsyncMaxPending(2*window))
	if err != nil {
		conn.Close()
		return nil, err
	}
	base := natsSender{client: client, topics: topics}
	switch how.mode {
	case single:
		return &base, nil
	case fastBatch:
		return &fastSender{natsSender: base}, nil
	case atomicBatch:
		return &atomicSender{natsSender: base}, nil
	}
	s := &asyncSender{natsSender: base, pending: make(chan pendingAck, window), closed: make(chan struct{})}
	s.collector.Go(s.collect)
	return s, nil
}

// natsSender waits for each receipt.
type natsSender struct {
	client jetstream.JetStream
	topics []string
}

func (s *natsSender) Send(ctx context.Context, payload []byte, done func(error)) error {
	_, err := s.client.Publish(ctx, s.topics[0], payload)
	done(err)
	return nil
}

func (s *natsSender) Flush(context.Context) error { return nil }
func (s *natsSender) Close()                      { s.client.Conn().Close() }

type pendingAck struct {
	future jetstream.PubAckFuture
	done   func(error)
}

type asyncSender struct {
	natsSender
	next      int
	pending   chan pendingAck
	closed    chan struct{}
	collector sync.WaitGroup
}

func (s *asyncSender) Send(ctx context.Context, payload []byte, done func(error)) error {
	future, err := s.client.PublishAsync(s.topics[s.next], payload)
	if err != nil {
		return err
	}
	s.next = (s.next + 1) % len(s.topics)
	select {
	case s.pending <- pendingAck{future, done}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *asyncSender) collect() {
	for p := range s.pending {
		select {
		case <-p.future.Ok():
			p.done(nil)
		case err := <-p.future.Err():
			p.done(err)
		case <-s.closed:
			return
		}
	}
}

func (s *asyncSender) Close() {
	close(s.closed)
	close(s.pending)
	s.collector.Wait()
	s.natsSender.Close()
}

// fastSender keeps one fast batch open until Flush.
type fastSender struct {
	natsSender
	batch   jetstreamext.FastPublisher
	waiting []func(error)
	acked   uint64
}

func (s *fastSender) Send(_ context.Context, payload []byte, done func(error)) (err error) {
	if s.batch == nil {
		flow := jetstreamext.FastPublishFlowControl{Flow: fastFlow, MaxOutstandingAcks: fastAcks, AckTimeout: patience}
		s.batch, err = jetstreamext.NewFastPublisher(s.client, flow)
		if err != nil {
			return err
		}
	}
	ack, err := s.batch.Add(s.topics[0], payload)
	if err != nil {
		return err
	}
	s.waiting = append(s.waiting, done)
	s.settle(ack.AckSequence)
	return nil
}

func (s *fastSender) settle(upTo uint64) {
	for ; s.acked < upTo && len(s.waiting) > 0; s.acked++ {
		s.waiting[0](nil)
		s.waiting = s.waiting[1:]
	}
}

func (s *fastSender) Flush(ctx context.Context) error {
	if s.batch == nil {
		return nil
	}
	ack, err := s.batch.Close(ctx)
	if err != nil {
		return err
	}
	s.settle(ack.BatchSize)
	s.batch, s.acked = nil, 0
	return nil
}

// atomicSender fills the next batch while the last is being committed.
type atomicSender struct {
	natsSender
	batch      jetstreamext.BatchPublisher
	waiting    []func(error)
	committing sync.WaitGroup
}

func (s *atomicSender) Send(ctx context.Context, payload []byte, done func(error)) (err error) {
	if s.batch == nil {
		s.batch, err = jetstreamext.NewBatchPublisher(s.client, jetstreamext.BatchFlowControl{AckTimeout: patience})
		if err != nil {
			return err
		}
	}
	s.waiting = append(s.waiting, done)
	if len(s.waiting) < atomicSize {
		return s.batch.Add(s.topics[0], payload)
	}
	batch := s.batch
	s.commit(func() (*jetstreamext.BatchAck, error) { return batch.Commit(ctx, s.topics[0], payload) })
	return nil
}

func (s *atomicSender) commit(end func() (*jetstreamext.BatchAck, error)) {
	waiting := s.waiting
	s.batch, s.waiting = nil, nil
	s.committing.Wait()
	s.committing.Go(func() {
		ack, err := end()
		if err == nil && ack.BatchSize != uint64(len(waiting)) {
			err = fmt.Errorf("a batch of %d messages was stored as %d", len(waiting), ack.BatchSize)
		}
		for _, done := range waiting {
			done(err)
		}
	})
}

func (s *atomicSender) Flush(ctx context.Context) error {
	if batch := s.batch; batch != nil {
		s.commit(func() (*jetstreamext.BatchAck, error) { return batch.Close(ctx) })
	}
	s.committing.Wait()
	return nil
}

func (s *atomicSender) Close() {
	s.natsSender.Close()
	s.committing.Wait()
}
