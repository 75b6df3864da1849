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
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// A frame up to smallFrame is read before it has room in the socket's buffer, and so even once the session has ended.
const smallFrame = 1 << 10

// receivedEntry is an entry on its way from a partitionConsumer to the socket.
type receivedEntry struct {
	source *partitionConsumer
	conn   *brokerConn
	id     entryID
	*pb.Delivery
	stored []byte
	cost   int64 // of the socket's buffer
}

type partitionConsumer struct {
	consumer   *consumer
	topic      names.Topic
	partition  int32
	addedLater bool
	atEnd      atomic.Bool
	// after is the last message that the client need not be sent again. A subscription that is not durable goes on from
	// there, since its place is lost with its broker connection.
	after atomic.Pointer[messageID]

	mu       sync.Mutex
	conn     *brokerConn     // nil while it is detached
	attached tasks.Broadcast // when conn is set
	// epoch rises whenever the owner starts again from the first unacked entry. What it sent before is dropped.
	epoch           uint64
	permitsToReturn uint32 // permits that are yet to be given back
	// failure is why unsubscribing failed.
	failure error
}

func (pc *partitionConsumer) open(bc *brokerConn) error {
	c := pc.consumer
	command := proto.CloneOf(c.subscribe)
	command.Topic = new(pc.topic.String())
	if c.Role == Reader {
		command.Subscription = new(command.GetSubscription() + randomName())
	}
	if pc.addedLater {
		command.FromEarliest = new(true)
	}
	pc.mu.Lock()
	pc.epoch++
	command.Epoch, pc.permitsToReturn = new(pc.epoch), 0
	pc.mu.Unlock()
	if after := pc.after.Load(); after != nil {
		command.Start = after.onWire()
	}
	if err := bc.call(pb.Kind_SUBSCRIBE, command, pb.Kind_SUCCESS, &pb.Request{}); err != nil {
		return err
	}
	if command.GetDurable() || command.Start != nil || command.GetFromEarliest() || !pc.topic.Persistent {
		return nil
	}
	// "Latest" would mean another place next time.
	var progress pb.LastIDReply
	err := bc.call(pb.Kind_GET_LAST_MESSAGE_ID, &pb.ClientRequest{Client: soleID, Request: soleID}, pb.Kind_GET_LAST_MESSAGE_ID_RESPONSE, &progress)
	if start := progress.GetAckedThrough(); err == nil {
		pc.after.Store(&messageID{entryID: entryID{start.GetLedger(), start.GetEntry(), pc.partition}, index: -1})
	}
	return err
}

func (pc *partitionConsumer) serve(bc *brokerConn) error {
	c := pc.consumer
	bc.send(pb.Kind_FLOW, &pb.Flow{Consumer: soleID, Permits: &c.permits}, nil)
	pc.mu.Lock()
	pc.conn = bc
	pc.attached.Notify()
	pc.mu.Unlock()

	left := make(chan struct{})
	stop := context.AfterFunc(c.ctx, func() {
		defer close(left)
		pc.leave(bc)
	})
	err := pc.receive(bc)
	if !stop() {
		<-left
	}

	pc.mu.Lock()
	defer pc.mu.Unlock()
	pc.conn, pc.failure = nil, err
	return err
}

// leave asks the owner to close the consumer, which it confirms once the acks are durable.
func (pc *partitionConsumer) leave(bc *brokerConn) {
	_ = bc.socket.SetDeadline(time.Now().Add(closeGracePeriod)) // an error means that the connection has already failed
	if errors.Is(context.Cause(pc.consumer.ctx), errUnsubscribed) {
		bc.send(pb.Kind_UNSUBSCRIBE, &pb.Unsubscribe{Consumer: soleID, Request: soleID}, nil)
	} else {
		bc.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: soleID, Request: soleID}, nil)
	}
}

// receive returns nil once the owner has confirmed leave.
func (pc *partitionConsumer) receive(bc *brokerConn) error {
	c := pc.consumer
	for {
		size, err := bc.peek()
		if err != nil {
			return err
		}
		var cost int64
		if size > smallFrame {
			cost = costOf(int64(size), 0)
			if c.buffer.acquire(c.ctx, cost, c.window.wantsMore) != nil {
				if _, err := io.CopyN(io.Discard, bc.in, int64(size)); err != nil {
					return err
				}
				continue
			}
		}
		frame, err := bc.read()
		if err == nil && frame.Kind == pb.Kind_MESSAGE {
			if err = pc.queue(bc, frame, cost); err == nil {
				continue
			}
		}
		c.buffer.adjust(-cost)
		if err != nil || frame.Kind == pb.Kind_SUCCESS {
			return err
		}
		if frame.Kind == pb.Kind_REACHED_END_OF_TOPIC {
			pc.atEnd.Store(true)
		}
	}
}

// queue takes over what has been reserved of the buffer, unless it fails.
func (pc *partitionConsumer) queue(bc *brokerConn, frame wire.Frame, reserved int64) error {
	a := receivedEntry{source: pc, conn: bc, Delivery: &pb.Delivery{}, stored: frame.Message, cost: costOfEntry(frame.Message)}
	if err := frame.Decode(a.Delivery); err != nil {
		return err
	}
	a.id = entryID{a.GetId().GetLedger(), a.GetId().GetEntry(), pc.partition}
	if c := pc.consumer; reserved > 0 {
		c.buffer.adjust(a.cost - reserved)
	} else if c.buffer.acquire(c.ctx, a.cost, c.window.wantsMore) != nil {
		return nil // the session has ended
	}
	tasks.Send(pc.consumer.ctx, pc.consumer.received, a)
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

// isPassed reports whether a message is in the entry that the partitionConsumer started from, and not after that start.
func (pc *partitionConsumer) isPassed(id messageID) bool {
	after := pc.after.Load()
	return after != nil && after.ledger == id.ledger && after.entry == id.entry && (after.index < 0 || id.index <= after.index)
}

// isPassedWhole reports whether the partitionConsumer started after an entry, rather than before or inside it.
func (pc *partitionConsumer) isPassedWhole(id messageID) bool {
	after := pc.after.Load()
	return after != nil && after.ledger == id.ledger && after.entry == id.entry && (after.index < 0 || after.index >= after.count-1)
}

// ack waits until the partitionConsumer is attached.
func (pc *partitionConsumer) ack(ids ...*pb.ID) {
	for {
		pc.mu.Lock()
		bc, attached := pc.conn, pc.attached.Next()
		pc.mu.Unlock()
		if bc != nil {
			bc.send(pb.Kind_ACK, &pb.Ack{Consumer: soleID, Ids: ids}, nil)
			return
		}
		if !tasks.Await(pc.consumer.ctx, attached) {
			return
		}
	}
}

// redeliver has entries sent again. An owner that has lost the broker connection does that unasked.
func (pc *partitionConsumer) redeliver(ids []*pb.ID) {
	pc.mu.Lock()
	bc := pc.conn
	if bc != nil && !pc.consumer.isShared() {
		pc.epoch++
	}
	epoch := pc.epoch
	pc.mu.Unlock()
	if bc != nil {
		bc.send(pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Consumer: soleID, Ids: ids, Epoch: &epoch}, nil)
	}
}
