package websocket

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// A frame up to smallFrame is read before it has room in the socket's buffer, and so even once the session has ended.
const smallFrame = 1 << 10

// receivedEntry is an entry on its way from a feed to the socket.
type receivedEntry struct {
	source *partitionConsumer
	conn   *brokerConn
	id     entryID
	*pb.Delivery
	stored []byte
	cost   int64 // of the socket's buffer
}

// partitionConsumer is a consumer on one partition.
type partitionConsumer struct {
	consumer   *consumer
	topic      names.Topic
	partition  int32
	addedLater bool
	atEnd      atomic.Bool

	mu       sync.Mutex
	conn     *brokerConn   // nil while it is detached
	attached chan struct{} // closed once link is set
	// epoch rises whenever the owner starts again from the first unacked entry. What it sent before is dropped.
	epoch           uint64
	permitsToReturn uint32 // permits that are yet to be given back
	// after is where a subscription that is not durable goes on, since its place is lost with its link.
	after *messageID
	// failure is why unsubscribing failed.
	failure error
}

func (f *partitionConsumer) open(l *brokerConn) error {
	c := f.consumer
	command := proto.CloneOf(c.subscribe)
	command.Topic = new(f.topic.String())
	if c.Role == Reader {
		command.Subscription = new(command.GetSubscription() + randomName())
	}
	if f.addedLater {
		command.FromEarliest = new(true)
	}
	f.mu.Lock()
	f.epoch++
	command.Epoch, f.permitsToReturn = new(f.epoch), 0
	if f.after != nil {
		command.Start = f.after.onWire()
	}
	f.mu.Unlock()
	if err := l.call(pb.Kind_SUBSCRIBE, command, pb.Kind_SUCCESS, &pb.Request{}); err != nil {
		return err
	}
	if command.GetDurable() || command.Start != nil || command.GetFromEarliest() || !f.topic.Persistent {
		return nil
	}
	// "Latest" would mean another place next time.
	var progress pb.LastIDReply
	err := l.call(pb.Kind_GET_LAST_MESSAGE_ID, &pb.ClientRequest{Client: soleID, Request: soleID}, pb.Kind_GET_LAST_MESSAGE_ID_RESPONSE, &progress)
	if start := progress.GetAckedThrough(); err == nil {
		f.passed(messageID{entryID: entryID{start.GetLedger(), start.GetEntry(), f.partition}, index: -1})
	}
	return err
}

func (f *partitionConsumer) serve(l *brokerConn) error {
	c := f.consumer
	l.send(pb.Kind_FLOW, &pb.Flow{Consumer: soleID, Permits: &c.permits}, nil)
	f.mu.Lock()
	f.conn = l
	close(f.attached)
	f.mu.Unlock()

	left := make(chan struct{})
	stop := context.AfterFunc(c.ctx, func() {
		defer close(left)
		f.leave(l)
	})
	err := f.receive(l)
	if !stop() {
		<-left
	}

	f.mu.Lock()
	defer f.mu.Unlock()
	f.conn, f.attached, f.failure = nil, make(chan struct{}), err
	return err
}

// leave asks the owner to close the consumer, which it confirms once the acks are durable.
func (f *partitionConsumer) leave(l *brokerConn) {
	_ = l.socket.SetDeadline(time.Now().Add(closeGracePeriod)) // it fails only on a link that has
	if errors.Is(context.Cause(f.consumer.ctx), errUnsubscribed) {
		l.send(pb.Kind_UNSUBSCRIBE, &pb.Unsubscribe{Consumer: soleID, Request: soleID}, nil)
	} else {
		l.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: soleID, Request: soleID}, nil)
	}
}

// receive returns nil once the owner has confirmed leave.
func (f *partitionConsumer) receive(l *brokerConn) error {
	c := f.consumer
	for {
		size, err := l.peek()
		if err != nil {
			return err
		}
		var cost int64
		if size > smallFrame {
			cost = costOf(int64(size), 0)
			if c.buffer.acquire(c.ctx, cost, c.window.wantsMore) != nil {
				if _, err := io.CopyN(io.Discard, l.in, int64(size)); err != nil {
					return err
				}
				continue
			}
		}
		frame, err := l.read()
		if err == nil && frame.Kind == pb.Kind_MESSAGE {
			if err = f.queue(l, frame, cost); err == nil {
				continue
			}
		}
		c.buffer.adjust(-cost)
		if err != nil || frame.Kind == pb.Kind_SUCCESS {
			return err
		}
		if frame.Kind == pb.Kind_REACHED_END_OF_TOPIC {
			f.atEnd.Store(true)
		}
	}
}

// queue takes over what has been reserved of the buffer, unless it fails.
func (f *partitionConsumer) queue(l *brokerConn, frame wire.Frame, reserved int64) error {
	a := receivedEntry{source: f, conn: l, Delivery: &pb.Delivery{}, stored: frame.Message, cost: costOfEntry(frame.Message)}
	if err := frame.Decode(a.Delivery); err != nil {
		return err
	}
	a.id = entryID{a.GetId().GetLedger(), a.GetId().GetEntry(), f.partition}
	if c := f.consumer; reserved > 0 {
		c.buffer.adjust(a.cost - reserved)
	} else if c.buffer.acquire(c.ctx, a.cost, c.window.wantsMore) != nil {
		return nil // the session has ended
	}
	select {
	case f.consumer.received <- a:
	case <-f.consumer.ctx.Done():
	}
	return nil
}

// stale reports whether the owner is going to send an entry again anyway.
func (a *receivedEntry) stale() bool {
	f := a.source
	f.mu.Lock()
	defer f.mu.Unlock()
	return a.conn != f.conn || a.GetEpoch() < f.epoch
}

// returnPermits gives back the permits of an entry that has been dealt with, once enough have gathered.
func (a *receivedEntry) returnPermits(messages int) {
	f := a.source
	var permits uint32
	f.mu.Lock()
	if a.conn == f.conn {
		f.permitsToReturn += uint32(messages)
		if f.permitsToReturn > f.consumer.permits/2 {
			permits, f.permitsToReturn = f.permitsToReturn, 0
		}
	}
	f.mu.Unlock()
	if permits > 0 {
		a.conn.send(pb.Kind_FLOW, &pb.Flow{Consumer: soleID, Permits: &permits}, nil)
	}
}

// passed notes the last message that the client need not be sent again.
func (f *partitionConsumer) passed(id messageID) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.after = &id
}

// isPassed reports whether a message is in the entry that the feed started from, and not after that start.
func (f *partitionConsumer) isPassed(id messageID) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	after := f.after
	return after != nil && after.ledger == id.ledger && after.entry == id.entry && (after.index < 0 || id.index <= after.index)
}

// ack waits until the feed is attached.
func (f *partitionConsumer) ack(ids ...*pb.ID) {
	for {
		f.mu.Lock()
		l, attached := f.conn, f.attached
		f.mu.Unlock()
		if l != nil {
			l.send(pb.Kind_ACK, &pb.Ack{Consumer: soleID, Ids: ids}, nil)
			return
		}
		select {
		case <-attached:
		case <-f.consumer.ctx.Done():
			return
		}
	}
}

// redeliver has entries sent again. An owner that has lost the link does that unasked.
func (f *partitionConsumer) redeliver(ids []*pb.ID) {
	f.mu.Lock()
	l := f.conn
	if l != nil && !f.consumer.isShared() {
		f.epoch++
	}
	epoch := f.epoch
	f.mu.Unlock()
	if l != nil {
		l.send(pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Consumer: soleID, Ids: ids, Epoch: &epoch}, nil)
	}
}
