package geo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/url"
	"strings"
	"time"

	"github.com/klauspost/compress/s2"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Every NATS message is an envelope and a body. Numbers are big-endian.
//
//	1  version
//	4  CRC-32C of all that follows, since over a WAN TCP's checksum lets errors through
//	1  kind
//	8  boot    random for each start of the sending node
//	8  number  of the datagram or stream, growing within a boot; in a ping, a time for its pong to echo
//	4  size    of the whole datagram
//	4  offset  of this chunk in it
//	   the sender's region, its node, the region meant, the service: each a length byte and text
const (
	envelopeVersion = 1
	kindAt          = 5
	fixedSize       = 30
	maxText         = 255
	maxHeader       = fixedSize + 4*(1+maxText)

	maxDatagram = 64 << 20
	// Each chunk that arrives is a sign of life, so a link stays up while it moves one per silenceLimit.
	chunkSize = 64 << 10
)

type kind byte

const (
	kindPing kind = iota + 1
	kindPong
	kindUnknownRegionPong // from a region that has not heard of the one that pinged it
	kindChunk
	kindCompressedChunk // one S2 block
	kindRejectingPong   // from a region that takes nothing from the one that pinged it
	kindPacket
	kindCompressedPacket // its fragments are one S2 block
	kindAck
)

type envelope struct {
	kind           kind
	bootID, number uint64
	size, offset   int
	from           Address
	to             string
	service        string
}

var (
	castagnoli   = crc32.MakeTable(crc32.Castagnoli)
	errMalformed = errors.New("it is damaged, or not from a Geminga node")
)

func (e *envelope) encode(body []byte) []byte { return checksummed(append(e.appendTo(nil), body...)) }

// appendTo appends the envelope, with its checksum left blank.
func (e *envelope) appendTo(dst []byte) []byte {
	dst = append(dst, envelopeVersion, 0, 0, 0, 0, byte(e.kind))
	dst = binary.BigEndian.AppendUint64(dst, e.bootID)
	dst = binary.BigEndian.AppendUint64(dst, e.number)
	dst = binary.BigEndian.AppendUint32(dst, uint32(e.size))
	dst = binary.BigEndian.AppendUint32(dst, uint32(e.offset))
	for _, text := range [...]string{e.from.Region, e.from.Node, e.to, e.service} {
		dst = append(append(dst, byte(len(text))), text...)
	}
	return dst
}

func checksummed(message []byte) []byte {
	binary.BigEndian.PutUint32(message[1:], crc32.Checksum(message[5:], castagnoli))
	return message
}

func parseEnvelope(data []byte) (e envelope, body []byte, err error) {
	if len(data) > 0 && data[0] > envelopeVersion {
		return e, nil, fmt.Errorf("it has link format %d, which is newer than this binary's %d: upgrade this node", data[0], envelopeVersion)
	}
	if len(data) < fixedSize || data[0] != envelopeVersion || binary.BigEndian.Uint32(data[1:]) != crc32.Checksum(data[5:], castagnoli) {
		return e, nil, errMalformed
	}
	size, offset := binary.BigEndian.Uint32(data[22:]), binary.BigEndian.Uint32(data[26:])
	if size > maxDatagram || offset > size {
		return e, nil, errMalformed
	}
	e.kind, e.size, e.offset = kind(data[kindAt]), int(size), int(offset)
	e.bootID = binary.BigEndian.Uint64(data[6:])
	e.number = binary.BigEndian.Uint64(data[14:])
	f := stored.Read(data[fixedSize:])
	text := func() string { return string(f.Take(int(f.Byte()))) }
	e.from, e.to, e.service = Address{text(), text()}, text(), text()
	if f.Err() != nil {
		return e, nil, errMalformed
	}
	return e, f.Rest(), nil
}

// Subjects name the region that they lead to, so that regions can share one NATS, and the region that
// they come from, so that a NATS server's permissions can hold each to its own name:
//
//	geminga.<to>.hello.<from>        any one node
//	geminga.<to>.node.<node>.<from>  that node
//	geminga.<to>.reply.<from>.>      signs of life, back to the dialler
const anyHello = "geminga.*.hello.*"

// wildcard, in place of a name, makes a subject a pattern. No name can be spelt so.
const wildcard = "*"

func helloSubject(to, from string) string {
	return "geminga." + subjectToken(to) + ".hello." + subjectToken(from)
}

func nodeSubject(to Address, from string) string {
	return "geminga." + subjectToken(to.Region) + ".node." + subjectToken(to.Node) + "." + subjectToken(from)
}

func replyPrefix(to, from string) string {
	return "geminga." + subjectToken(to) + ".reply." + subjectToken(from)
}

// sentBy reports whether a hello's or a node's subject is that of the named sender.
func sentBy(subject, region string) bool {
	return region != wildcard && subject[strings.LastIndexByte(subject, '.')+1:] == subjectToken(region)
}

// isSendersReplySubject reports whether reply belongs to the sender of subject. No permission covers a reply
// subject, so a sender could otherwise have this node publish wherever it liked.
func isSendersReplySubject(reply, subject string) bool {
	parts := strings.Split(subject, ".")
	return strings.HasPrefix(reply, "geminga."+parts[1]+".reply."+parts[len(parts)-1]+".")
}

// subjectToken escapes a name, which may contain the dots that split a subject.
func subjectToken(name string) string {
	if name == wildcard {
		return name
	}
	return strings.ReplaceAll(url.QueryEscape(name), ".", "%2E")
}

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
