package websocket

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// pendingMessage is a message that has no receipt yet.
type pendingMessage struct {
	sequence uint64
	stored   []byte
	since    time.Time
	// done is called once, and must not block. It is nil after that.
	done func(messageID, error)
}

func (m *pendingMessage) complete(id messageID, err error) {
	if done := m.done; done != nil {
		m.done, m.stored = nil, nil
		done(id, err)
	}
}

// partitionProducer is a producer on one partition. After a move it sends again whatever has no receipt, in order.
type partitionProducer struct {
	session *session
	topic   names.Topic
	name    string
	wake    chan struct{}

	mu       sync.Mutex
	numbered bool // last is known
	last     int64
	limit    int
	conn     *brokerConn // nil while it is detached
	queue    []*pendingMessage
	sent     int // how many of the queue have gone out on this link
}

func newPartitionProducer(s *session, topic names.Topic, name string) *partitionProducer {
	return &partitionProducer{session: s, topic: topic, name: name, wake: make(chan struct{}, 1)}
}

func (o *partitionProducer) open(l *brokerConn) error {
	var opened pb.ProducerOpened
	err := l.call(pb.Kind_PRODUCER, &pb.OpenProducer{
		Topic: new(o.topic.String()), Producer: soleID, Request: soleID, Name: &o.name, Properties: o.session.properties(),
	}, pb.Kind_PRODUCER_SUCCESS, &opened)
	if err != nil {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.limit = l.limit
	if !o.numbered {
		o.numbered, o.last = true, opened.GetLastSequence()
	}
	return nil
}

// publish queues a message, under the next sequence id unless it is given one. One goroutine at a time may call it.
func (o *partitionProducer) publish(d batch.Draft, sequence *int64, done func(messageID, error)) {
	o.mu.Lock()
	next, limit := o.last+1, o.limit
	o.mu.Unlock()
	if sequence != nil {
		next = *sequence
	}
	now := time.Now()
	d.Producer, d.Sequence, d.PublishTime = o.name, uint64(next), now.UnixMilli()
	stored, err := d.Encode()
	// The owner would drop the link for either of these, and for each time that it was sent again.
	if err == nil {
		_, err = wire.ScanMetadata(stored)
	}
	if err == nil && (len(stored) > limit+wire.FrameOverhead/2 || len(d.Payload) > limit) {
		err = fmt.Errorf("the message is larger than the limit of %d bytes", limit)
	}
	if err != nil {
		done(messageID{}, err)
		return
	}
	o.mu.Lock()
	o.last = max(o.last, next)
	o.queue = append(o.queue, &pendingMessage{sequence: d.Sequence, stored: stored, since: now, done: done})
	o.mu.Unlock()
	signal(o.wake)
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func (o *partitionProducer) serve(l *brokerConn) error {
	ctx, cancel := context.WithCancel(o.session.ctx)
	defer context.AfterFunc(ctx, l.abort)()
	var writer sync.WaitGroup
	writer.Go(func() { o.write(ctx, l) })
	err := o.readReceipts(l)
	cancel()
	writer.Wait()

	o.mu.Lock()
	defer o.mu.Unlock()
	o.sent, o.conn = 0, nil
	o.queue = slices.DeleteFunc(o.queue, func(m *pendingMessage) bool { return m.done == nil })
	return err
}

func (o *partitionProducer) write(ctx context.Context, l *brokerConn) {
	for {
		var next pendingMessage
		o.mu.Lock()
		o.conn = l
		if o.sent < len(o.queue) {
			next = *o.queue[o.sent]
			o.sent++
		}
		o.mu.Unlock()
		if next.stored != nil {
			l.send(pb.Kind_SEND, &pb.Send{Producer: soleID, Sequence: &next.sequence}, next.stored)
			continue
		}
		select {
		case <-o.wake:
		case <-ctx.Done():
			return
		}
	}
}

// readReceipts relies on the answers coming in the order of the sends.
func (o *partitionProducer) readReceipts(l *brokerConn) error {
	_, partition := o.topic.Partition()
	for {
		frame, err := l.read()
		switch {
		case err != nil:
		case frame.Kind == pb.Kind_SEND_RECEIPT:
			var receipt pb.Receipt
			if err = frame.Decode(&receipt); err == nil {
				at := entryID{receipt.GetId().GetLedger(), receipt.GetId().GetEntry(), int32(partition)}
				err = o.completeFirst(receipt.GetSequence(), messageID{entryID: at, index: -1}, nil)
			}
		case frame.Kind == pb.Kind_SEND_ERROR:
			var failure pb.SendFailure
			if err = frame.Decode(&failure); err == nil {
				err = fmt.Errorf("%s", failure.GetReason())
			}
			// Anything else is not about this message, and passes or shows when attaching again.
			if failure.GetCode() == pb.Code_NOT_ALLOWED {
				err = o.completeFirst(failure.GetSequence(), messageID{}, err)
			}
		}
		if err != nil {
			return err
		}
	}
}

func (o *partitionProducer) completeFirst(sequence uint64, id messageID, failure error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.sent == 0 || o.queue[0].sequence != sequence {
		return fmt.Errorf("the answer for sequence id %d is out of turn", sequence)
	}
	o.queue[0].complete(id, failure)
	o.queue[0] = nil
	o.queue, o.sent = o.queue[1:], o.sent-1
	return nil
}

// fail gives up on the messages from before a time. One that has been sent may still be stored.
func (o *partitionProducer) fail(before time.Time, why error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	count := 0
	for ; count < len(o.queue) && o.queue[count].since.Before(before); count++ {
		o.queue[count].complete(messageID{}, why)
	}
	if count > o.sent {
		o.queue = slices.Delete(o.queue, o.sent, count)
	}
	// Those that were sent keep their turn for an answer, but an owner that never answers gets no more.
	if count > 0 && o.sent > 2*maxPending && o.conn != nil {
		o.conn.abort()
	}
}
