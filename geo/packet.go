package geo

import (
	"encoding/binary"
	"time"

	"github.com/klauspost/compress/s2"

	"github.com/geminga-mq/geminga/internal/stored"
)

// On a link of version 2, datagrams go in packets. The envelope's number is that of the stream. Numbers with no size are
// varints, and times are nanoseconds on their writer's monotonic clock.
//
//	packet:   u64 its number in the stream | u64 when it was sent | fragments
//	fragment: service | datagram's id in the stream | datagram's size | offset | length | bytes
//	ack:      packets taken | u8 this one was out of order | when it was sent | when it arrived | the node's stall
const (
	packetHeader   = 16
	fragmentHeader = 24 // at most, without the service's name
	// packetHeaders is how far a packet may go beyond the size that it is filled to.
	packetHeaders = packetHeader + fragmentHeader + maxText
)

func appendPacketHeader(dst []byte, number uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(dst, number), 0)
}

func setSentAt(headers []byte, at time.Duration) {
	binary.BigEndian.PutUint64(headers[len(headers)-8:], uint64(at))
}

func (f fragment) appendTo(dst []byte) []byte {
	dst = stored.AppendInts(stored.AppendBytes(dst, f.service), int64(f.id), int64(f.size), int64(f.offset), int64(f.length))
	return f.appendNext(dst, f.length)
}

// ack answers one packet.
type ack struct {
	stream, bootID uint64
	taken          uint64
	outOfOrder     bool
	// arrivedAt is on the receiver's clock. heardAt, when the ack came back, is not encoded.
	sentAt, arrivedAt, heardAt time.Duration
	// stall is how long the receiver has lately waited for a processor. The sender adds its own.
	stall time.Duration
}

func (a ack) encode() []byte {
	e := envelope{kind: kindAck, bootID: a.bootID, number: a.stream}
	body := stored.AppendBool(binary.AppendUvarint(make([]byte, 0, 40), a.taken), a.outOfOrder)
	return e.encode(stored.AppendInts(body, int64(a.sentAt), int64(a.arrivedAt), int64(a.stall)))
}

func parseAck(message []byte) (a ack, ok bool) {
	e, body, err := parseEnvelope(message)
	f := stored.Read(body)
	a = ack{stream: e.number, bootID: e.bootID, taken: f.Uint(), outOfOrder: f.Bool()}
	a.sentAt, a.arrivedAt, a.stall = time.Duration(f.Int()), time.Duration(f.Int()), time.Duration(min(f.Uint(), uint64(maxStalls)))
	return a, err == nil && e.kind == kindAck && f.Err() == nil
}

const (
	minCompressedLen = 512
	// After a large body that does not shrink, so many more go uncompressed.
	bodiesUncompressed = 15
)

// compressor shrinks the bodies of chunks and packets, where that saves an eighth.
type compressor struct {
	skip   int
	buffer []byte
}

// compress works in place, and changes the message's kind if it compresses.
func (c *compressor) compress(message []byte, bodyAt int) []byte {
	body := message[bodyAt:]
	if len(body) < minCompressedLen {
		return message
	}
	large := len(body) > chunkSize/2
	if large && c.skip > 0 {
		c.skip--
		return message
	}
	c.buffer = s2.Encode(c.buffer[:cap(c.buffer)], body)
	if len(c.buffer) <= len(body)-len(body)/8 {
		message[kindAt]++
		return append(message[:bodyAt], c.buffer...)
	}
	if large {
		c.skip = bodiesUncompressed
	}
	return message
}

// decompress returns a body that is valid until the next call.
func (c *compressor) decompress(body []byte) (_ []byte, err error) {
	if size, err := s2.DecodedLen(body); err != nil || size > chunkSize+packetHeaders {
		return nil, errBadBody
	}
	c.buffer, err = s2.Decode(c.buffer[:cap(c.buffer)], body)
	return c.buffer, err
}
