package binary

import (
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// How a client is told that a message is refused. Only the Java client fails that send on NOT_ALLOWED and goes on.
//
// The C++ client drops its connection on any SEND_ERROR but CHECKSUM_ERROR, and sends the message again without end.
// On that code it fails the one send.
//
// The Go client has no way to fail one send. On NOT_ALLOWED it stops listening for receipts, and on any other code it drops
// its connection. But if it is told, as it reconnects, that a quota is exceeded, it fails all that has no receipt and goes on.
// So its producer is suspended: what it sent after the refused message is not stored, and it is closed and then told that.
//
// Pulsar's replicator would go on after a failed send and come back to it later, when it would look like a duplicate. It is
// suspended too, but told to try again: the stream waits at that message.

// cppErrorWindow is the age up to which a C++ client is taken to be still waiting for a message's answer.
// It crashes on a CHECKSUM_ERROR for one that has timed out, if it has sent another since.
const cppErrorWindow = time.Second

// suspension is a producer that has been sent CLOSE_PRODUCER, and stays attached so that it keeps its name and its access.
type suspension struct {
	reason error // the answer to its next PRODUCER, and nil once that is given; under conn.mu
}

// sendError tells the client that a message was not taken.
func (p *producer) sendError(ticket topic.SendTicket, reason error) {
	failure := &pb.SendFailure{
		Producer: &p.id, Sequence: new(max(ticket.Sequence, ticket.HighestSequence)), Code: codeOf(reason),
		Reason: new(reason.Error()),
	}
	switch {
	case p.isReplicator:
		p.warnedOfRefusal.Do(func() {
			p.conn.logger.Warn("replication from a Pulsar cluster waits at a message that is refused", "topic", p.permission.subject, "reason", reason)
		})
		p.suspend(&protocolError{pb.Code_SERVICE_NOT_READY, reason.Error()})
	case p.conn.library == cppLibrary && time.Since(time.UnixMilli(ticket.PublishTime)) < cppErrorWindow:
		failure.Sequence, failure.Code = &ticket.Sequence, pb.Code_CHECKSUM_ERROR.Enum()
		p.conn.out.send(pb.Kind_SEND_ERROR, failure)
	case p.conn.library != cppLibrary && p.conn.library != goLibrary:
		p.conn.out.send(pb.Kind_SEND_ERROR, failure)
	case failure.GetCode() == pb.Code_CHECKSUM_ERROR: // it is to be sent again
		p.suspend(&protocolError{pb.Code_SERVICE_NOT_READY, reason.Error()})
	default:
		p.suspend(&protocolError{pb.Code_PRODUCER_BLOCKED_QUOTA_EXCEEDED_EXCEPTION, reason.Error()})
	}
}

// stopsAtRefusal reports whether a refusal goes for all that the client has sent since.
func (p *producer) stopsAtRefusal() bool { return p.isReplicator || p.conn.library == goLibrary }

func (p *producer) suspend(reason error) {
	c := p.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	p.dropping.Store(true)
	p.suspension.Store(&suspension{reason})
	if c.producers[p.id] == p {
		c.out.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: &p.id, Request: new(noRequestID)})
	}
}

// resume takes a PRODUCER for a producer that is attached, and returns why it is refused, if it is. conn.mu is held.
func (p *producer) resume() error {
	if !p.dropping.Load() {
		return nil
	}
	// Until its earlier sends are answered, the client would take those answers for the ones to its next sends.
	s := p.suspension.Load()
	if s == nil || p.pendingSends.Load() > 0 {
		return errPending
	}
	if reason := s.reason; reason != nil {
		s.reason = nil
		return reason
	}
	p.suspension.Store(nil)
	p.dropping.Store(false)
	return nil
}
