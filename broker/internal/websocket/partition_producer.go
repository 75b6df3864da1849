package websocket

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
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
	sent     int // how many of the queue have gone out on this broker connection
}

func newPartitionProducer(s *session, topic names.Topic, name string) *partitionProducer {
	return &partitionProducer{session: s, topic: topic, name: name, wake: make(chan struct{}, 1)}
}

func (pp *partitionProducer) open(bc *brokerConn) error {
	var opened pb.ProducerOpened
	err := bc.call(pb.Kind_PRODUCER, &pb.OpenProducer{
		Topic: new(pp.topic.String()), Producer: soleID, Request: soleID, Name: &pp.name, Properties: pp.session.properties(),
	}, pb.Kind_PRODUCER_SUCCESS, &opened)
	if err != nil {
		return err
	}
	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.limit = bc.limit
	if !pp.numbered {
		pp.numbered, pp.last = true, opened.GetLastSequence()
	}
	return nil
}

// publish queues a message, under the next sequence id unless it is given one. One goroutine at a time may call it.
func (pp *partitionProducer) publish(d batch.Draft, sequence *int64, done func(messageID, error)) {
	pp.mu.Lock()
	next, limit := pp.last+1, pp.limit
	pp.mu.Unlock()
	if sequence != nil {
		next = *sequence
	}
	now := time.Now()
	d.Producer, d.Sequence, d.PublishTime = pp.name, uint64(next), now.UnixMilli()
	stored, err := d.Encode()
	// The owner would drop the broker connection for either of these, and for each time that it was sent again.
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
	pp.mu.Lock()
	pp.last = max(pp.last, next)
	pp.queue = append(pp.queue, &pendingMessage{sequence: d.Sequence, stored: stored, since: now, done: done})
	pp.mu.Unlock()
	tasks.Signal(pp.wake)
}

func (pp *partitionProducer) serve(bc *brokerConn) error {
	ctx, cancel := context.WithCancel(pp.session.ctx)
	defer context.AfterFunc(ctx, bc.abort)()
	var writer sync.WaitGroup
	writer.Go(func() { pp.write(ctx, bc) })
	err := pp.readReceipts(bc)
	cancel()
	writer.Wait()

	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.sent, pp.conn = 0, nil
	pp.queue = slices.DeleteFunc(pp.queue, func(m *pendingMessage) bool { return m.done == nil })
	return err
}

func (pp *partitionProducer) write(ctx context.Context, bc *brokerConn) {
	for {
		var next pendingMessage
		pp.mu.Lock()
		pp.conn = bc
		if pp.sent < len(pp.queue) {
			next = *pp.queue[pp.sent]
			pp.sent++
		}
		pp.mu.Unlock()
		if next.stored != nil {
			bc.send(pb.Kind_SEND, &pb.Send{Producer: soleID, Sequence: &next.sequence}, next.stored)
		} else if !tasks.Await(ctx, pp.wake) {
			return
		}
	}
}

// readReceipts relies on the answers coming in the order of the sends.
func (pp *partitionProducer) readReceipts(bc *brokerConn) error {
	_, partition := pp.topic.Partition()
	for {
		frame, err := bc.read()
		switch {
		case err != nil:
		case frame.Kind == pb.Kind_SEND_RECEIPT:
			var receipt pb.Receipt
			if err = frame.Decode(&receipt); err == nil {
				at := entryID{receipt.GetId().GetLedger(), receipt.GetId().GetEntry(), int32(partition)}
				err = pp.completeFirst(receipt.GetSequence(), messageID{entryID: at, index: -1}, nil)
			}
		case frame.Kind == pb.Kind_SEND_ERROR:
			var failure pb.SendFailure
			if err = frame.Decode(&failure); err == nil {
				err = errors.New(failure.GetReason())
			}
			// Anything else is not about this message, and passes or shows when attaching again.
			if failure.GetCode() == pb.Code_NOT_ALLOWED {
				err = pp.completeFirst(failure.GetSequence(), messageID{}, err)
			}
		}
		if err != nil {
			return err
		}
	}
}

func (pp *partitionProducer) completeFirst(sequence uint64, id messageID, failure error) error {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if pp.sent == 0 || pp.queue[0].sequence != sequence {
		return fmt.Errorf("the answer for sequence id %d is out of turn", sequence)
	}
	pp.queue[0].complete(id, failure)
	pp.queue[0] = nil
	pp.queue, pp.sent = pp.queue[1:], pp.sent-1
	return nil
}

// fail gives up on the messages from before a time. One that has been sent may still be stored.
func (pp *partitionProducer) fail(before time.Time, why error) {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	count := 0
	for ; count < len(pp.queue) && pp.queue[count].since.Before(before); count++ {
		pp.queue[count].complete(messageID{}, why)
	}
	if count > pp.sent {
		pp.queue = slices.Delete(pp.queue, pp.sent, count)
	}
	// Those that were sent keep their turn for an answer, but an owner that never answers gets no more.
	if count > 0 && pp.sent > 2*maxPending && pp.conn != nil {
		pp.conn.abort()
	}
}
