package binary

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// FLOW, MESSAGE, ACK and REDELIVER_UNACKNOWLEDGED_MESSAGES. A client may send them for a consumer that the broker has
// just closed, which is not an error.

func (ks *consumerTable) flow(frame wire.Frame) error {
	command, err := wire.ParseFlow(frame.Body)
	if err != nil {
		return err
	}
	ks.mu.Lock()
	k := ks.entries[command.Consumer]
	ready := k != nil && k.attached != nil
	if ready && k.resubscription != nil {
		tasks.Signal(k.resubscription.flowed)
		ready = false
	}
	ks.mu.Unlock()
	if ready {
		k.attached.Flow(command.Permits)
		k.attached.CheckEnd()
	}
	return nil
}

func (k *consumer) Deliver(d dispatch.Delivery) bool {
	if k.seeks.Load() > 0 || k.startGate.holdsBack() {
		return false
	}
	id := k.attached.IDs.IDToSend(d.Entry)
	k.startGate.sending(d, id)
	sent := k.conn.out.deliver(&wire.Delivery{
		Consumer: k.id, ID: wire.ID{Ledger: id.Ledger, Entry: id.Entry, Remaining: d.Remaining},
		Partition: k.partition, Redeliveries: d.Redeliveries, Epoch: d.Epoch, HasEpoch: k.hasEpoch || d.Epoch > 0,
	}, d.Data, k)
	if !sent {
		k.startGate.unsent()
	}
	return sent
}

// Nothing is delivered before the first FLOW, so the consumer is attached by now.
func (k *consumer) drained() { k.attached.Drained() }

func (ks *consumerTable) acknowledge(frame wire.Frame) error {
	ack := &ks.ack
	if err := ack.Parse(frame.Body); err != nil {
		return err
	}
	var err error
	k := ks.attached(ack.Consumer)
	switch {
	case k == nil:
		err = errNoConsumer
	case ack.Transactional:
		err = errTransactions
	case ack.Unreadable && k.keepsUnreadable:
		err = errcode.NotAllowed.Errorf("the consumer has asked to keep what it cannot read (property %s)", wire.KeepUnreadable)
	case !ack.Cumulative:
		err = k.attached.Ack(ack.IDs)
	case len(ack.IDs) == 1:
		err = k.attached.AckThrough(ack.IDs[0])
	default:
		err = errcode.NotAllowed.Errorf("a cumulative ack takes one message id, and this has %d", len(ack.IDs))
	}
	if errors.Is(err, dispatch.ErrAckIgnored) {
		err = errcode.NotAllowed.Wrap(err)
	}
	if k != nil {
		k.noteAck()
		k.attached.CheckEnd()
	}
	if !ack.WantsReceipt {
		return nil
	}
	id, request := ack.Consumer, ack.Request
	answer := func(err error) {
		reply := &pb.AckReply{Consumer: &id, Request: &request}
		if err != nil {
			reply.Code, reply.Reason = codeOf(err), new(err.Error())
		}
		ks.conn.out.send(pb.Kind_ACK_RESPONSE, reply)
	}
	if err != nil {
		answer(err)
	} else {
		k.whenDurable(answer)
	}
	return nil
}

// whenDurable calls done once the consumer's acks so far are durable. Waiting
// calls count against the bytes in flight, so the read loop may pause here.
func (k *consumer) whenDurable(done func(error)) {
	if err := k.table.intake.reservePublishBuffer(&k.table.server.ackUsage, 0); err != nil {
		done(err)
		return
	}
	k.attached.Sync(func(err error) {
		if err != nil {
			err = errcode.NotSaved.Errorf("the ack could not be saved: %w", err)
		}
		done(err)
		k.table.intake.releasePublishBuffer(&k.table.server.ackUsage, 0)
	})
}

func (ks *consumerTable) redeliver(command *pb.Redeliver) {
	k := ks.attached(command.GetConsumer())
	if k == nil {
		return
	}
	ids := make([]wire.ID, len(command.Ids))
	for i, id := range command.Ids {
		ids[i] = wire.ID{Ledger: id.GetLedger(), Entry: id.GetEntry()}
	}
	k.noteReading() // it could not open the entry, and will not ack it
	k.attached.Redeliver(ids, command.GetEpoch())
}

// EndOfTopic sends REACHED_END_OF_TOPIC, once. The Go and C++ clients name a version that
// has the command, and yet drop their connection when it comes.
func (k *consumer) EndOfTopic() {
	c := k.conn
	if c.protocol >= endOfTopicSince && (c.isWebSocket() || c.uses(javaLibrary)) && !k.endOfTopicSent.Swap(true) {
		c.out.send(pb.Kind_REACHED_END_OF_TOPIC, &pb.EndOfTopic{Consumer: &k.id})
	}
}

// SEEK and GET_LAST_MESSAGE_ID.

func (ks *consumerTable) seek(command *pb.Seek) {
	k := ks.attached(command.GetConsumer())
	if k == nil {
		ks.conn.fail(command.GetRequest(), errNoConsumer)
		return
	}
	// The Go client has emptied its application's channel by now, and may pass on whatever still comes.
	k.seeks.Add(1)
	ks.requests.run(k.permission, func(err error) {
		k.seeks.Add(-1)
		k.attached.Drained()
		ks.conn.fail(command.GetRequest(), err)
	}, func(ctx context.Context) error {
		var to topic.StartPosition
		switch {
		case command.Id != nil:
			to.Position, to.BatchSize = positionOf(command.Id), batchSizeOf(command.Id)
		case command.PublishTime != nil:
			to.Time = time.UnixMilli(max(0, command.GetPublishTime()))
		default:
			return errcode.NotAllowed.Errorf("a seek needs a message id or a time")
		}
		if err := k.attached.Seek(ctx, to, command.GetId().GetRemaining()); err != nil {
			return err
		}
		ks.conn.succeed(command.GetRequest())
		return nil
	})
}

// batchSizeOf reads a field that only a seek needs, so that every other id can do without it.
func batchSizeOf(id *pb.ID) int32 {
	const batchSize = 6
	return int32(wire.Varint(id.ProtoReflect().GetUnknown(), batchSize))
}

func (ks *consumerTable) lastMessageID(command *pb.ClientRequest) {
	ks.withConsumer(command.GetClient(), command.GetRequest(), func(ctx context.Context, k *consumer) error {
		k.noteReading()
		p, err := k.attached.Progress(ctx)
		if err != nil {
			return err
		}
		ks.conn.out.send(pb.Kind_GET_LAST_MESSAGE_ID_RESPONSE, &pb.LastIDReply{
			Request:      new(command.GetRequest()),
			Last:         &pb.ID{Ledger: &p.Last.Ledger, Entry: &p.Last.Entry, Partition: &k.partition, BatchIndex: &p.BatchIndex},
			AckedThrough: &pb.ID{Ledger: &p.AckedThrough.Ledger, Entry: &p.AckedThrough.Entry},
		})
		return nil
	})
}

// readerStartGate holds back a Go reader's second entry until its application has begun to read.
//
// When a reader that has returned no message reconnects, it asks to start from the head of its queue. It forgets both
// its original start and the entry that it had already taken from the queue, which is then skipped. If it has been sent
// only one entry, the queue is empty and it names its original start again.
//
// The gate opens at the reader's first ack, which shows that it has returned a message, or at GET_LAST_MESSAGE_ID,
// which shows that it is about to.
type readerStartGate struct {
	stage atomic.Int32
	// start is the id that the reader asked to start at. Unless the start is inclusive, it acks that entry unread.
	start storage.Position
}

const (
	reading = iota
	awaitingEntry
	awaitingAckOfStart
	awaitingAck
)

func (f *readerStartGate) await(start *pb.ID) {
	f.start = positionOf(start)
	f.stage.Store(awaitingEntry)
}

func (f *readerStartGate) holdsBack() bool { return f.stage.Load() > awaitingEntry }

// sending records that an entry is about to be sent. unsent undoes that.
func (f *readerStartGate) sending(d dispatch.Delivery, id storage.Position) {
	if f.stage.Load() != awaitingEntry {
		return
	}
	// The client acks neither a batch of which it is to skip a part, nor a chunk by itself.
	if m, err := wire.ScanMetadata(d.Data); err != nil || m.Partial() || len(d.Remaining) > 0 {
		return
	}
	if id == f.start {
		f.stage.CompareAndSwap(awaitingEntry, awaitingAckOfStart)
	} else {
		f.stage.CompareAndSwap(awaitingEntry, awaitingAck)
	}
}

func (f *readerStartGate) unsent() {
	if stage := f.stage.Load(); stage > awaitingEntry {
		f.stage.CompareAndSwap(stage, awaitingEntry)
	}
}

// noteAck lets a reader that has acked have one more entry, or all.
func (k *consumer) noteAck() {
	if f := &k.startGate; f.stage.CompareAndSwap(awaitingAckOfStart, awaitingEntry) || f.stage.CompareAndSwap(awaitingAck, reading) {
		k.attached.Drained()
	}
}

func (k *consumer) noteReading() {
	if k.startGate.stage.Swap(reading) > awaitingEntry {
		k.attached.Drained()
	}
}
