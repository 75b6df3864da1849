package broker_test

import (
	"encoding/binary"
	"errors"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// raw is a client that does only what a test tells it, down to ignoring pings.
// Its producer and its consumer both have the id 1.
type raw struct {
	t      *testing.T
	socket net.Conn
	frames *wire.Reader
}

var one = new(uint64(1))

func (r *region) dial() *raw {
	socket := must(net.Dial("tcp", r.options.Pulsar.Addr().String()))
	r.t.Cleanup(func() { socket.Close() })
	check(r.t, socket.SetDeadline(time.Now().Add(2*patience)))
	return &raw{t: r.t, socket: socket, frames: wire.NewReader(socket, 8<<20)}
}

func (r *region) raw() *raw { return r.rawAs("raw") }

func (r *region) rawAs(clientVersion string) *raw {
	c := r.dial()
	c.send(pb.Kind_CONNECT, &pb.Connect{ClientVersion: &clientVersion, Protocol: new(int32(21))})
	c.expect(pb.Kind_CONNECTED, nil)
	return c
}

func (c *raw) write(frames ...[]byte) {
	c.t.Helper()
	_, err := c.socket.Write(slices.Concat(frames...))
	check(c.t, err)
}

func (c *raw) send(kind pb.Kind, body proto.Message) { c.write(wire.AppendFrame(nil, kind, body, nil)) }

// expect reads a frame of this kind, into body unless that is nil.
func (c *raw) expect(kind pb.Kind, body proto.Message) wire.Frame {
	c.t.Helper()
	frame, err := c.frames.Next()
	if err != nil || frame.Kind != kind {
		c.t.Fatalf("got %v %q and error %v, want %v", frame.Kind, frame.Body, err, kind)
	}
	if body != nil {
		check(c.t, frame.Decode(body))
	}
	return frame
}

// expectClosed waits for the broker to hang up, having sent nothing but pings.
func (c *raw) expectClosed(why string) {
	c.t.Helper()
	for {
		frame, err := c.frames.Next()
		if err == nil && frame.Kind != pb.Kind_PING || errors.Is(err, os.ErrDeadlineExceeded) {
			c.t.Fatalf("%s: got %v and error %v, want the connection closed", why, frame.Kind, err)
		}
		if err != nil {
			return
		}
	}
}

// sync returns once the broker has handled everything sent before.
func (c *raw) sync() {
	c.t.Helper()
	c.send(pb.Kind_PING, nil)
	c.expect(pb.Kind_PONG, nil)
}

func (c *raw) produce(topic, name string) *pb.ProducerOpened {
	c.t.Helper()
	var opened pb.ProducerOpened
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: &topic, Producer: one, Request: one, Name: &name})
	c.expect(pb.Kind_PRODUCER_SUCCESS, &opened)
	return &opened
}

// sendAll does what a client does: it keeps a window of messages in flight, and
// when its producer is closed it opens another and resends what has no receipt.
func (c *raw) sendAll(topic string, payloads []string) {
	c.t.Helper()
	const window = 50
	for sent, receipts, open := 0, 0, true; receipts < len(payloads); {
		for ; open && sent < min(receipts+window, len(payloads)); sent++ {
			c.write(sendOf(uint64(sent), payloads[sent]))
		}
		switch frame := must(c.frames.Next()); frame.Kind {
		case pb.Kind_SEND_RECEIPT:
			var receipt pb.Receipt
			check(c.t, frame.Decode(&receipt))
			if receipt.GetSequence() != uint64(receipts) {
				c.t.Fatalf("got %v, want a receipt for %d", &receipt, receipts)
			}
			receipts++
		case pb.Kind_PRODUCER_SUCCESS:
			sent, open = receipts, true
		case pb.Kind_ERROR:
			var failure pb.Failure
			check(c.t, frame.Decode(&failure))
			if failure.GetCode() != pb.Code_SERVICE_NOT_READY {
				c.t.Fatalf("got %v, on which a client may give up", &failure)
			}
			fallthrough
		case pb.Kind_CLOSE_PRODUCER:
			open = false
			c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: &topic, Producer: one, Request: one})
		default:
			c.t.Fatalf("got %v", frame.Kind)
		}
	}
}

func subscription(topic string, mode pb.Subscribe_Mode) *pb.Subscribe {
	return &pb.Subscribe{Topic: &topic, Subscription: new("s"), Mode: &mode, Consumer: one, Request: one, FromEarliest: new(true)}
}

func (c *raw) subscribe(command *pb.Subscribe) {
	c.t.Helper()
	c.send(pb.Kind_SUBSCRIBE, command)
	c.expect(pb.Kind_SUCCESS, nil)
}

func (c *raw) flow(permits uint32) { c.send(pb.Kind_FLOW, &pb.Flow{Consumer: one, Permits: &permits}) }

func (c *raw) delivery() *pb.Delivery {
	c.t.Helper()
	var delivery pb.Delivery
	check(c.t, wire.Verify(c.expect(pb.Kind_MESSAGE, &delivery).Message))
	return &delivery
}

func (c *raw) ack(cumulative bool, ids ...*pb.ID) {
	c.t.Helper()
	var reply pb.AckReply
	c.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Request: one, Cumulative: &cumulative, Ids: ids})
	c.expect(pb.Kind_ACK_RESPONSE, &reply)
	if reply.Code != nil {
		c.t.Fatalf("the ack failed: %v", &reply)
	}
}

func (c *raw) receipt(sequence uint64) *pb.ID {
	c.t.Helper()
	var receipt pb.Receipt
	c.expect(pb.Kind_SEND_RECEIPT, &receipt)
	if receipt.GetSequence() != sequence {
		c.t.Fatalf("got %v, want a receipt for %d", &receipt, sequence)
	}
	return receipt.Id
}

func (c *raw) sendError(sequence uint64, code pb.Code) string {
	c.t.Helper()
	var failure pb.SendFailure
	c.expect(pb.Kind_SEND_ERROR, &failure)
	if failure.GetSequence() != sequence || failure.GetCode() != code {
		c.t.Fatalf("got %v, want %v for %d", &failure, code, sequence)
	}
	return failure.GetReason()
}

// bareMessage returns a message without a checksum.
func bareMessage(sequence uint64, payload string, extra *pb.Metadata) []byte {
	metadata := &pb.Metadata{Producer: new("raw"), Sequence: &sequence, PublishTime: new(time.Now().UnixMilli())}
	proto.Merge(metadata, extra)
	encoded := must(proto.Marshal(metadata))
	return slices.Concat(binary.BigEndian.AppendUint32(nil, uint32(len(encoded))), encoded, []byte(payload))
}

func sendFrame(sequence uint64, message []byte) []byte {
	return wire.AppendFrame(nil, pb.Kind_SEND, &pb.Send{Producer: one, Sequence: &sequence}, message)
}

func sendWith(sequence uint64, payload string, extra *pb.Metadata) []byte {
	return sendFrame(sequence, wire.AppendChecksummed(nil, bareMessage(sequence, payload, extra)))
}

func sendOf(sequence uint64, payload string) []byte { return sendWith(sequence, payload, nil) }

func corrupted(frame []byte) []byte {
	frame[len(frame)-1] ^= 1
	return frame
}

// rawProducerRefusal returns why a new producer is turned away, if it is. It is for tests that wait for a refusal
// to begin: the Go client has a data race of its own if a producer is closed just as it is created.
func (r *region) rawProducerRefusal(topic string) string {
	c := r.raw()
	defer c.socket.Close()
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: &topic, Producer: one, Request: one})
	var failure pb.Failure
	if frame := must(c.frames.Next()); frame.Kind == pb.Kind_ERROR {
		check(r.t, frame.Decode(&failure))
	}
	return failure.GetReason()
}
