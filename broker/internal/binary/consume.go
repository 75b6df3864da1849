package binary

import (
	"errors"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// FLOW, MESSAGE, ACK and REDELIVER_UNACKNOWLEDGED_MESSAGES. A client may send them for a consumer that the broker has
// just closed, which is not an error.

func (c *conn) flow(frame wire.Frame) error {
	command, err := wire.ParseFlow(frame.Body)
	if err != nil {
		return err
	}
	c.mu.Lock()
	k := c.consumers[command.Consumer]
	ready := k != nil && k.attached != nil
	if ready && k.resubscription != nil {
		k.resubscription.noteFlow()
		ready = false
	}
	c.mu.Unlock()
	if ready {
		k.attached.Flow(command.Permits)
		k.attached.CheckEnd()
	}
	return nil
}

// Deliver sends MESSAGE.
func (k *consumer) Deliver(d dispatch.Delivery) bool {
	if k.seeks.Load() > 0 || k.startGate.holdsBack() {
		return false
	}
	id := k.attached.IDs.Sending(d.Entry)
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

func (c *conn) acknowledge(frame wire.Frame) error {
	ack := &c.ack
	if err := ack.Parse(frame.Body); err != nil {
		return err
	}
	var err error
	k := c.consumer(ack.Consumer)
	switch {
	case k == nil:
		err = errNoConsumer
	case ack.Transactional:
		err = errTransactions
	case ack.Unreadable && k.keepsUnreadable:
		err = notAllowed("the consumer has asked to keep what it cannot read (property %s)", wire.KeepUnreadable)
	case !ack.Cumulative:
		err = k.attached.Ack(ack.IDs)
	case len(ack.IDs) == 1:
		err = k.attached.AckThrough(ack.IDs[0])
	default:
		err = notAllowed("a cumulative ack takes one message id, and this has %d", len(ack.IDs))
	}
	if errors.Is(err, dispatch.ErrAckIgnored) {
		err = notAllowed("%v", err)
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
		c.out.send(pb.Kind_ACK_RESPONSE, reply)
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
	if err := k.conn.reservePublishBuffer(&k.conn.server.ackUsage, 0); err != nil {
		done(err)
		return
	}
	k.attached.Sync(func(err error) {
		if err != nil {
			err = &protocolError{pb.Code_PERSISTENCE_ERROR, "the ack could not be saved: " + err.Error()}
		}
		done(err)
		k.conn.releasePublishBuffer(&k.conn.server.ackUsage, 0)
	})
}

func (c *conn) redeliver(command *pb.Redeliver) {
	k := c.consumer(command.GetConsumer())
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
