package binary

import (
	"errors"
	"fmt"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// SEND and its answers, which go out in the order of the sends.

// deliveryHeadroom is the part of a frame's overhead that a message may not use.
// It is for the MESSAGE command and replicated_from: a consumer would drop its
// connection on every attempt to deliver a frame above the limit.
const deliveryHeadroom = 2 << 10

// A consumer sets memory and permits aside by what a batch claims, before it reads it. The claims of a small one do no harm.
const (
	smallBatch            = 1000
	minBatchedMessageSize = 6 // the bytes of an empty message
	maxInflated           = 256 << 20
)

var (
	errChecksum = &protocolError{pb.Code_CHECKSUM_ERROR, wire.ErrChecksum.Error()}
	// errMarker completes the send of a marker from Pulsar's replicator, which is not stored. It gets a duplicate's
	// receipt, since after an error the replicator would resend it and all that follows.
	errMarker = errors.New("markers are not stored")
)

func (c *conn) send(frame wire.Frame) error {
	command, err := wire.ParseSend(frame.Body)
	if err != nil {
		return err
	}
	p, err := c.producerForSend(command.Producer)
	if p == nil || p.dropping.Load() {
		return err
	}

	message, intact := frame.Message, true
	if wire.HasChecksum(message) {
		intact = wire.Verify(message) == nil
	} else {
		message = wire.AppendChecksummed(nil, message)
	}
	var metadata wire.Metadata
	if intact {
		if metadata, err = wire.ScanMetadata(message); err != nil {
			return err
		}
	}

	// Storing what was sent after a corrupt message would put it ahead of that
	// message's resend. Chunks share a sequence id, and are resent from the first.
	if p.corrupt && (command.Sequence > p.corruptSeq || metadata.Chunk > 0) {
		p.attached.Evict()
		return nil
	}
	ticket := topic.SendTicket{
		Sequence: command.Sequence, HighestSequence: command.HighestSequence, Size: len(message),
		PublishTime: metadata.PublishTime,
	}
	if err := p.waitForPublishRate(); err != nil {
		return err
	}
	if err := c.reservePublishBuffer(p.publishBudget, ticket.Size); err != nil {
		return err
	}
	p.corrupt, p.corruptSeq = !intact, command.Sequence
	p.pendingSends.Add(1)
	if !p.publish(command, ticket, message, &metadata, intact) && p.stopsAtRefusal() {
		p.dropping.Store(true)
	}
	return nil
}

// publish reports false if the message is refused.
func (p *producer) publish(command wire.Send, ticket topic.SendTicket, message []byte, metadata *wire.Metadata, intact bool) bool {
	if !intact {
		p.attached.Refuse(ticket, errChecksum)
		return false
	}
	if metadata.Marker && p.isReplicator {
		p.warnedOfMarkers.Do(func() {
			p.conn.logger.Warn("a Pulsar cluster sends markers of replicated subscriptions, whose positions are not followed here",
				"producer", p.attached.Name, "topic", p.permission.subject)
		})
		p.attached.Refuse(ticket, errMarker)
		return true
	}
	if err := p.conn.checkMessage(command, metadata, len(message)); err != nil {
		p.attached.Refuse(ticket, err)
		return false
	}
	return p.attached.Publish(ticket, message, metadata)
}

// producerForSend returns the producer of a SEND. It returns nothing for one that was
// closed lately, whose client may not know that yet.
func (c *conn) producerForSend(id uint64) (*producer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch p := c.producers[id]; {
	case p != nil && p.attached != nil:
		return p, nil
	case c.closedProducers.has(id):
		return nil, nil
	}
	return nil, fmt.Errorf("%w: SEND for producer %d, which is not attached", wire.ErrMalformed, id)
}

func (c *conn) checkMessage(command wire.Send, metadata *wire.Metadata, size int) error {
	switch limit := c.server.options.MaxMessageSize; {
	case size > limit+wire.FrameOverhead-deliveryHeadroom:
		return notAllowed("the message is %d bytes long, and the limit is %d", size, limit)
	case command.Transactional:
		return errTransactions
	case metadata.Count > smallBatch && int64(metadata.Count)*minBatchedMessageSize > metadata.PlainSize:
		return notAllowed("the batch claims %d messages, which its %d bytes cannot hold", metadata.Count, metadata.PlainSize)
	case metadata.Count > 1 && metadata.PlainSize > maxInflated:
		return notAllowed("the batch claims to inflate to %d bytes, and the limit is %d", metadata.PlainSize, maxInflated)
	case len(metadata.ReplicateTo) > maxReplicateTo:
		return notAllowed("the message is addressed to %d regions, and the limit is %d", len(metadata.ReplicateTo), maxReplicateTo)
	case metadata.Marker:
		return notSupported("marker messages are")
	}
	return nil
}

// OnSendComplete answers a SEND.
func (p *producer) OnSendComplete(ticket topic.SendTicket, at storage.Position, err error) {
	suspended := p.suspension.Load() != nil
	p.pendingSends.Add(-1)
	if errors.Is(err, errMarker) {
		at, err = storage.Position{Ledger: -1, Entry: -1}, nil
	}
	switch {
	case suspended:
	case err == nil:
		at = at.WithEpoch(p.failoverEpoch)
		receipt := wire.Receipt{
			Producer: p.id, Sequence: ticket.Sequence, HighestSequence: ticket.HighestSequence,
			Ledger: at.Ledger, Entry: at.Entry,
		}
		p.conn.out.reply(receipt.Append)
	case !errors.Is(err, topic.ErrDropped):
		p.sendError(ticket, err)
	}
	if !ticket.Released {
		p.Release(ticket)
	}
}

// Release returns a message's bytes to the publish buffer.
func (p *producer) Release(ticket topic.SendTicket) {
	p.conn.releasePublishBuffer(p.publishBudget, ticket.Size)
}
